"""The one driver of the sampler, for training, held-out scoring, evaluation, `generate` and `chat`.

A batch takes three programs: one fills the slots, one decodes, and one reads out the rollout. A
program on a device cannot be interrupted, so the decoding is cut into parts. Between two parts a
run can stop and save, and an episode can be given what its tools have answered. A single response
is an episode in which nothing answers. Where the parts are cut changes no token.
"""

import concurrent.futures
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np
from flax import struct
from jax import Array

from jaxrl_llm import hosts
from jaxrl_llm.hosts import stopping
from jaxrl_llm.models import layout
from jaxrl_llm.models.decoder import decodes_in_place
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.sampling.carrying import Window
from jaxrl_llm.sampling.compiler import Compiler
from jaxrl_llm.sampling.generate import Sampler, SamplerState, usage
from jaxrl_llm.sampling.slots import Begun

Place: TypeAlias = tuple[int, ...]
"""A response's index in arrays `[..., P, G]`, where a sweep has a first axis of lanes."""
Meanwhile: TypeAlias = Callable[[Rollout, np.ndarray], None]
"""Is given the rollout so far and which of its groups have ended, while the devices work on."""
_static = partial(struct.field, pytree_node=False)

_ALL = 2**30  # more groups or steps than any rollout has
_SHARES = (0.25, 0.5, 0.75, 0.9)  # of the groups, at which `meanwhile` is called
# A part of single responses lasts 2 seconds. Each part starts by copying the weights into the
# layout for decoding, so it also lasts at least 30 times as long as that takes.
_PART_SECONDS, _TIMES_ITS_START, _FIRST_STEPS, _MOST_GROWTH = 2.0, 30, 16, 8
# A part of episodes is much shorter, since an observation waits for its end.
TURN_SECONDS, _TURN_TIMES_ITS_START, _MOST_TURN_STEPS = 0.05, 10, 256


class Draw(struct.PyTreeNode, kw_only=True):
    """With which weights, key and sizes a batch is drawn. A subclass holds what it takes.

    Its methods are traced, and are given the compiler's setup. Its static fields choose the
    program, and in a sweep its arrays have a first axis of lanes.

    Attributes:
        group: The number of responses to each prompt.
        in_one_call: Whether the policy has a `sample` of its own, which cannot be cut into parts.
        window: For carrying over: which groups are new, and which must end.
        packs_begun: With a `window`, whether begun responses must be read into the cache.
        pause: For episodes: a response that stops keeps its slot, and waits for an observation.
        turn_length: With `pause`, a response also waits after this many tokens in a row.
    """

    group: int = _static()
    in_one_call: bool = _static(default=False)
    window: Window | None = None
    packs_begun: bool = _static(default=False)
    pause: bool = _static(default=False)
    turn_length: int | None = _static(default=None)

    def sampler(self, setup: Any, prompts: Prompts) -> Sampler:
        """A language model's sampler for these prompts."""
        raise NotImplementedError

    def own_sample(self, setup: Any, prompts: Prompts) -> Rollout:
        """What the policy's own `sample` gives, if the draw is `in_one_call`."""
        raise NotImplementedError


class Turns(Protocol):
    """The host's side of a batch of episodes."""

    def answer(self, waiting: Any, is_idle: bool) -> dict[Place, list[int]]:
        """Hear the ended turns, as `Sampler.waiting` gives them, and return what answers are ready.

        An answer with no ids ends its episode. If the devices are idle, this may wait briefly.
        """

    def when_idle(self) -> Any:
        """Is called whenever every response is waiting for the host."""

    @property
    def are_over(self) -> bool: ...


class Engine:
    """Samples batches with `compiler`, and remembers how many decoding steps suit a part.

    A run gives its `clock`. Parts then last a few seconds, after each of which the hosts ask
    whether any has been told to stop. Without a clock, single responses are decoded in one part,
    and signals are left to the caller.
    """

    def __init__(self, compiler: Compiler[Any], clock: Callable[[], float] | None = None) -> None:
        self.compiler, self._clock = compiler, clock
        self._paces: dict[Any, _Pace] = {}
        self._turn_steps: dict[str, int] = {}

    def sample(
        self,
        name: str,
        draw: Draw,
        prompts: Prompts,
        *,
        begun: Begun | None = None,
        turns: Turns | None = None,
        meanwhile: Meanwhile | None = None,
    ) -> tuple[Rollout, dict[str, Any]]:
        """The responses to `prompts` on the host, and metrics of how well the devices were used.

        A run announces the program as `name`. The responses go on from any tokens in `begun`.
        `turns` answers them if the draw has `pause`. Otherwise, in a run, `meanwhile` is called a
        few times.
        """
        if draw.in_one_call:
            return jax.device_get(self.compiler(name, _own_sample, draw, prompts)), {}
        decoding = _Decoding(self.compiler, name, draw, prompts, begun)
        if turns:
            self._take_turns(decoding, turns)
        else:
            self._decode(decoding, meanwhile)
        rollout, _, used = decoding.report()
        return rollout, used

    def started(self, name: str, draw: Draw, prompts: Prompts, begun: Begun) -> SamplerState:
        """The sampler's state before it has read or drawn anything."""
        return _Decoding(self.compiler, name, draw, prompts, begun).now

    def renewed(
        self, now: SamplerState, draw: Draw, prompts: Prompts, donate: bool
    ) -> SamplerState:
        """`now`, with the new prompts of the draw's `window` in place of ended groups."""
        name = f"_the new prompts{' in place' * donate}"
        later: SamplerState = self.compiler(name, _renewed, now, draw, prompts, donate=donate)
        return later

    def carry_on(
        self,
        name: str,
        draw: Draw,
        prompts: Prompts,
        now: SamplerState,
        keep: Callable[[SamplerState], Any],
    ) -> tuple[Rollout, dict[str, Any]]:
        """As `sample`, from the state `now` until the draw's `window` has enough ended groups.

        That consumes `now`. `keep` is given the latest state, even if the run is stopped meanwhile.
        """
        decoding = _Decoding(self.compiler, name, draw, prompts, now)
        try:
            self._decode(decoding, None)
        finally:
            keep(decoding.now)
        rollout, _, used = decoding.report()
        return rollout, used

    def _decode(self, decoding: "_Decoding", meanwhile: Meanwhile | None) -> None:
        """Decode single responses until the draw needs no more."""
        if not self._clock:
            decoding.part()
            return
        key = decoding.name, decoding.prompts.tokens.shape
        if key not in self._paces:
            self._paces[key] = _Pace.measured(decoding, self._clock)
        _TimedParts(decoding, self._paces[key], self._clock).run(meanwhile)

    def _take_turns(self, decoding: "_Decoding", turns: Turns) -> None:
        """Alternate between decoding and handing in observations, until every episode is over.

        A response whose turn has ended keeps its slot and its cache, and the others go on. The
        result does not depend on when an observation arrives; see `Sampler.pause`.
        """
        decoding.part(steps=0, given={})  # which compiles, or waits for earlier work
        start = time.perf_counter()
        decoding.part(steps=0, given={})
        seconds = max(TURN_SECONDS, _TURN_TIMES_ITS_START * (time.perf_counter() - start))
        given: dict[Place, list[int]] = {}
        while True:
            steps = self._turn_steps.get(decoding.name, 1)
            if given or decoding.has_work:
                start = time.perf_counter()
                if decoding.part(steps=steps, given=given) == steps:
                    suitable = steps * seconds / (time.perf_counter() - start)
                    steps = int(np.clip(suitable, 1, _MOST_TURN_STEPS))
            else:
                turns.when_idle()
            with hosts.together(), self.interruptible():
                mine = turns.answer(decoding.waiting, not decoding.has_work)
            by_host = hosts.gather((mine, turns.are_over, steps))
            if all(are_over for _, are_over, _ in by_host):
                return
            given = {place: ids for found, *_ in by_host for place, ids in found.items()}
            self._turn_steps[decoding.name] = by_host[0][2]
            self.check()

    def check(self) -> None:
        """In a run, raise on every host if any has been told to stop."""
        if self._clock:
            stopping.check()

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """A context for a user's code, which may hang, and which a signal therefore interrupts."""
        return stopping.at_once() if self._clock else contextlib.nullcontext()

    @property
    def shards(self) -> int:
        """The number of parts that the mesh cuts a batch of prompts into."""
        mesh = self.compiler.mesh
        return layout.batch_shards(mesh.shape) if mesh else 1


class _Observations(NamedTuple):
    """The arguments of `Sampler.go_on`."""

    tokens: Any
    counts: Any
    ends: Any

    @classmethod
    def of(cls, shape: tuple[int, ...], given: dict[Place, list[int]]) -> "_Observations":
        """For a rollout of this `shape`. An episode that is given no ids ends."""
        each = np.zeros(shape[:-1], np.int32)
        found = cls(np.zeros(shape, np.int32), each, each > 0)
        for place, ids in given.items():
            found.tokens[place][: len(ids)], found.counts[place] = ids, len(ids)
            found.ends[place] = not ids
        return found


class _Decoding:
    """One batch under way on the devices."""

    def __init__(
        self,
        compiler: Compiler[Any],
        name: str,
        draw: Draw,
        prompts: Prompts,
        begun: Begun | SamplerState | None,
    ) -> None:
        self._compiler, self.name, self._args, self._begun = compiler, name, (draw, prompts), begun
        self.prompts = prompts
        *self._lanes, self.groups = prompts.ids.shape
        # Episodes have many parts, so they keep the weights in their layout for decoding. A sweep's
        # lanes would each keep a copy of any frozen weights, so they remake them.
        start = partial(_start, draw.pause and not self._lanes)
        if isinstance(begun, SamplerState):
            self.now = begun
        else:
            self.now = compiler(f"_the slots of {name}", start, begun, *self._args)
        self.has_work = True
        self.waiting: Any = None  # with `pause`, the result of `Sampler.waiting`

    def part(
        self,
        until: int | None = None,
        steps: int | None = None,
        given: dict[Place, list[int]] | None = None,
    ) -> int:
        """Hand in any observations, and decode as `Sampler.advance` does. Returns the steps."""
        limits = [x if x is None else np.full(self._lanes, x, np.int32) for x in (until, steps)]
        observations = None
        if given is not None:
            assert isinstance(self._begun, Begun)  # an episode has an opening, even an empty one
            observations = _Observations.of(self._begun.tokens.shape, given)
        self.now, status = self._compiler(
            self.name, _decode, self.now, observations, *limits, *self._args, donate=True
        )
        taken, has_work, self.waiting = jax.device_get(status)
        self.has_work = bool(has_work.any())
        return int(taken.max())

    def report(self) -> tuple[Rollout, np.ndarray, dict[str, Any]]:
        """The rollout so far, its ended groups and its usage, gathered from all the devices."""
        found = self._compiler(f"_the rollout of {self.name}", _report, self.now, *self._args)
        rollout, ended, used = jax.device_get(found)
        return rollout, ended, used


@dataclasses.dataclass
class _Pace:
    seconds: float  # that a part should take
    first_steps: int = _FIRST_STEPS  # in a rollout's first part, as the last rollout showed

    @classmethod
    def measured(cls, decoding: _Decoding, clock: Callable[[], float]) -> "_Pace":
        _timed_part(decoding, clock, _ALL, 0)  # a program's first call is slower than the rest
        _, start = _timed_part(decoding, clock, _ALL, 0)
        return cls(max(_PART_SECONDS, _TIMES_ITS_START * start))


def _timed_part(
    decoding: _Decoding, clock: Callable[[], float], until: int, steps: int
) -> tuple[int, float]:
    """The steps that a part took, and the first host's time for them."""
    start = clock()
    taken = decoding.part(until, steps)
    return taken, hosts.first(clock() - start)


@dataclasses.dataclass
class _TimedParts:
    """Decodes one batch of single responses in parts that keep to `pace`."""

    decoding: _Decoding
    pace: _Pace
    clock: Callable[[], float]
    _steps: int | None = None  # in the next part

    def run(self, meanwhile: Meanwhile | None) -> None:
        if meanwhile:
            stops = [max(1, int(share * self.decoding.groups)) for share in _SHARES]
            self._advance(stops[0])
            stopping.check()
            while self.decoding.has_work:
                rollout, ended, _ = self.decoding.report()
                until = next((stop for stop in stops if stop > ended.sum()), _ALL)
                with hosts.together(), beside(partial(self._advance, until)), stopping.at_once():
                    meanwhile(rollout, ended)
                stopping.check()
        self._advance(_ALL)
        stopping.check()

    def _advance(self, until: int) -> None:
        """Go on until so many groups have ended, or the run is told to stop."""
        while self.decoding.has_work and not stopping.requested():
            steps = self._steps or self.pace.first_steps
            taken, seconds = _timed_part(self.decoding, self.clock, until, steps)
            most = min(_MOST_GROWTH * steps, _ALL)
            suitable = int(np.clip(taken * self.pace.seconds / seconds, 1, most))
            if self._steps is None:
                self.pace.first_steps = suitable
            if taken < steps:
                self._steps = steps
                return
            self._steps = suitable


@contextlib.contextmanager
def beside(feed_devices: Callable[[], Any]) -> Iterator[None]:
    """Call `feed_devices` in a thread meanwhile, as a user's reward may need the main one."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        going = thread.submit(feed_devices)
        yield
        going.result()


# The programs that run on the devices.


def _sampler(setup: Any, draw: Draw, prompts: Prompts) -> Sampler:
    sampler = draw.sampler(setup, prompts)
    if draw.window:
        return dataclasses.replace(
            sampler, is_enough=draw.window.is_enough, packs_begun=draw.packs_begun
        )
    return dataclasses.replace(sampler, pause=draw.pause, turn_length=draw.turn_length)


def _start(
    keep_weights: bool, setup: Any, begun: Begun | None, draw: Draw, prompts: Prompts
) -> SamplerState:
    sampler = _sampler(setup, draw, prompts)
    keep_weights = keep_weights and not sampler.network.run(decodes_in_place)
    return sampler.start(begun)._replace(unstacked=sampler.unstacked() if keep_weights else None)


def _renewed(setup: Any, now: SamplerState, draw: Draw, prompts: Prompts) -> SamplerState:
    assert draw.window is not None
    return draw.window.opened(_sampler(setup, draw, prompts), now)


def _decode(
    setup: Any,
    now: SamplerState,
    given: _Observations | None,
    until: Array | None,
    steps: Array | None,
    draw: Draw,
    prompts: Prompts,
) -> tuple[SamplerState, Any]:
    sampler = _sampler(setup, draw, prompts)
    later = sampler.advance(sampler.go_on(now, *given) if given else now, until, steps)
    taken, has_work = later.steps - now.steps, sampler.has_work(later)
    return later, (taken, has_work, sampler.waiting(later) if draw.pause else None)


def _report(setup: Any, now: SamplerState, draw: Draw, prompts: Prompts) -> Any:
    sampler = _sampler(setup, draw, prompts)
    return sampler.rollout(now), sampler.ended_groups(now), usage(now)


def _own_sample(setup: Any, draw: Draw, prompts: Prompts) -> Rollout:
    return draw.own_sample(setup, prompts)
