"""Sample a round beside the groups that are carried over. `step/carry.py` has the rules.

A kept cache is large, so a step writes into it and holds no copy. If the run stops before the
update, it saves the sampler as it then is, beside the rest of the state from before the step. Where
decoding is cut changes no token, so the resumed round ends as it would have. That works for only
one round: those after it, and those of a run with a lag, work on a copy.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.episodes.player import Sampled
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.sampling.engine import Draw, Engine
from jaxrl_llm.sampling.generate import SamplerState
from jaxrl_llm.step import carry
from jaxrl_llm.step.carry import Carried, Lineup, Places, Unfinished
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State
from jaxrl_llm.tasks.encoded import Encoded

_NAME = "the sampler"


@dataclasses.dataclass
class Carrier:
    """Drives the engine for a method with `carry`, on the rows of `data`."""

    compiler: RunCompiler
    data: Encoded
    within_round: Unfinished | None = None  # what to save, once a step has consumed its state's

    def blank(self, engine: Engine, draw: Draw, ids: np.ndarray) -> Unfinished:
        """Carried groups for the rows `ids`, with no tokens yet."""
        setup = self.compiler.setup
        carried, places = Carried.blank(setup, ids), Places.first(setup.method, ids.shape[:-1])
        if not self._keeps_cache(engine):
            return Unfinished(carried, places)
        lineup = Lineup.of(setup, carried, places, np.zeros_like(places.new_rows))
        now = engine.started(_NAME, draw, self._prompts(lineup), lineup.begun())
        return Unfinished(carried, places, now)

    def sample(
        self, engine: Engine, state: State, attempt: int, draw: Draw, ids: np.ndarray
    ) -> tuple[Sampled, Unfinished]:
        """Add the rows `ids`, and sample until as many groups have ended. Also returns the rest."""
        setup, (carried, places, now) = self.compiler.setup, self._on_host(Unfinished.of(state))
        lineup = Lineup.of(setup, carried, places, ids)
        prompts, is_resumed = self._prompts(lineup), (places.new_rows >= 0).any()
        if is_resumed and (places.new_rows != ids).any():  # as in a fork with another seed
            now = None
        draw = draw.replace(window=lineup.window(), packs_begun=now is None)
        consumes_state = now is not None and attempt == 0 and not setup.method.lag
        if now is None:
            now = engine.started(_NAME, draw, prompts, lineup.begun())
            now = engine.renewed(now, draw, prompts, donate=True)
        elif not is_resumed:
            now = engine.renewed(now, draw, prompts, donate=consumes_state)

        def keep(latest: SamplerState) -> None:
            nonlocal now
            now = latest
            if consumes_state:
                self.within_round = Unfinished(carried, places._replace(new_rows=ids), latest)

        rollout, used = engine.carry_on(_NAME, draw, prompts, now, keep)
        ended, ages, rest = lineup.split(rollout)
        used |= {"staleness": ages.mean(-1, np.float32), "staleness_max": ages.max(-1)}
        used["carried_tokens"] = rest.carried.mask.sum((-3, -2, -1), np.int32)
        kept = now if self._keeps_cache(engine) else None
        return Sampled(ended, used, {}), rest._replace(sampler=kept)

    def forget(self) -> None:
        """Let go of `within_round`, because another state follows."""
        self.within_round = None

    def unless_full(self, is_full: np.ndarray, state: State, after: Unfinished) -> State:
        """`state` with what is carried `after` a round. A lane that was full keeps what it had."""
        if after.carried is not None and is_full.any():
            after = self.compiler("_what is carried", _either, is_full, Unfinished.of(state), after)
        return after.within(state)

    def _on_host(self, unfinished: Unfinished) -> Unfinished:
        """All but the sampler. In a sweep, other hosts hold some of the lanes."""
        if not isinstance(unfinished.carried.ids, jax.Array):
            return unfinished
        found = self.compiler("_the carried groups", _same, unfinished._replace(sampler=None))
        carried, places, _ = jax.device_get(found)
        return Unfinished(carried, places, unfinished.sampler)

    def _prompts(self, lineup: Lineup) -> Prompts:
        return self.data.prompts(lineup.prompt_ids(self.data.size), self.data.longest)

    def _keeps_cache(self, engine: Engine) -> bool:
        """A checkpoint holds nothing of devices that only sample."""
        setup = self.compiler.setup
        return carry.keeps_cache(setup.method, setup.sizes) and engine.compiler is self.compiler


def _same(setup: Setup, arrays: Any) -> Any:
    return arrays


def _either(setup: Setup, is_first: Any, first: Unfinished, second: Unfinished) -> Unfinished:
    chosen: Unfinished = jax.tree.map(partial(jnp.where, is_first), first, second)
    return chosen
