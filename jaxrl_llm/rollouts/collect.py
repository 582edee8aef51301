"""How a text task's rollout is chosen, sampled and graded. Read `Collector` from top to bottom.

A device task does the same inside JAX, in `step/learner.py`. In a sweep, every array here has a
first axis of lanes.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.episodes import player
from jaxrl_llm.episodes.player import Sampled
from jaxrl_llm.errors import require
from jaxrl_llm.hosts import stopping
from jaxrl_llm.models import layout
from jaxrl_llm.policies import running
from jaxrl_llm.rewards.calling import grades_by_group
from jaxrl_llm.rewards.grading import Grader
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.rollouts import padding, replaying
from jaxrl_llm.rollouts.carrier import Carrier
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.rollouts.source import Logs, check_range, of_each_lane, pair_lines, stacked
from jaxrl_llm.rollouts.step_rewards import StepRewards
from jaxrl_llm.rollouts.timing import Stopwatch
from jaxrl_llm.sampling.engine import Draw, Engine, Meanwhile, Place
from jaxrl_llm.sampling.generate import Sampler
from jaxrl_llm.step import order, responding
from jaxrl_llm.step.carry import Unfinished
from jaxrl_llm.step.experience import Experience, select
from jaxrl_llm.step.requests import Answer, EngineCall, Lookup, ResponseRequest
from jaxrl_llm.step.responding import written
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State
from jaxrl_llm.tasks.columns import TextColumns
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.environments import seed_of

# Seconds of grading in a round that repay a few more parts, each of which unstacks the weights.
_CPU_OVERLAP, _ACCELERATOR_OVERLAP = 5.0, 0.2


class Round(NamedTuple):
    """One round of responses, not yet graded. Only dynamic sampling takes several in a step."""

    sampled: Sampled
    unfinished: Unfinished = Unfinished()  # what is carried over to the next round


class Collected(NamedTuple):
    """A step's groups, with the metrics and the lines of text that the host has for them."""

    experience: Experience
    metrics: dict[str, Any]
    logs: Logs
    unfinished: Unfinished


@dataclasses.dataclass
class _Grading:
    """One round under way, whose batches are graded as they are sampled."""

    state: State
    attempt: int
    rewards: StepRewards
    watch: Stopwatch
    is_full: np.ndarray  # whether each lane ignores this round
    while_grading: Callable[[], Any] | None  # feeds the devices while the first batch is graded
    _openings: dict[Any, bytes] = dataclasses.field(default_factory=dict)

    def graded(self, sampled: Sampled) -> Rollout:
        self.watch.lap("sample_seconds")
        stopping.check()
        meanwhile, self.while_grading = self.while_grading, None
        rollout = self.rewards.grade(sampled, self.is_full, meanwhile)
        stopping.check()
        return rollout

    def with_same_openings(self, data: Encoded, sampled: Sampled, wanted: np.ndarray) -> Sampled:
        """Widen the prompts of episodes, which must open alike in each call so as to be joined."""
        prompts = padding.at_full_width(data, sampled.rollout.prompts)
        for at in map(tuple, np.argwhere(wanted.any(-1)) if data.task.environment else ()):
            text = np.asarray(prompts.tokens[at]).tobytes()
            require(
                self._openings.setdefault((at, int(prompts.ids[at])), text) == text,
                "collect plays a prompt in several calls, and the environment opened it with "
                "different texts. Have reset use its seed.",
            )
        return sampled._replace(rollout=sampled.rollout._replace(prompts=prompts))


@dataclasses.dataclass
class Collector:
    """Makes each step's graded groups from the rows of `data`."""

    compiler: RunCompiler
    engine: Engine  # which has a compiler of its own if other devices sample
    grader: Grader
    data: Encoded
    texts: TextColumns
    steps: int  # in the whole run, which rewards may ask
    _grading_is_slow: bool = True  # as the last round showed

    def __post_init__(self) -> None:
        self.carrier = Carrier(self.compiler, self.data)

    def collect(
        self,
        state: State,
        watch: Stopwatch,
        first: Round | None = None,
        while_grading: Callable[[], Any] | None = None,
    ) -> Collected:
        """Choose, sample, grade and select, in as many rounds as it takes.

        With a lag, the `first` round may have been sampled already, and `while_grading` feeds the
        devices while that round is graded.
        """
        firsts = iter([first])  # if episodes have to start again, they sample their own
        return player.attempt(
            self.data, lambda: self._collect(state, watch, next(firsts, None), while_grading)
        )

    def _collect(
        self,
        state: State,
        watch: Stopwatch,
        first: Round | None,
        while_grading: Callable[[], Any] | None,
    ) -> Collected:
        setup, experience, first_graded = self.compiler.setup, None, None
        rewards = StepRewards(self.grader, self.compiler, self.data, state.step, self.steps)
        for attempt in range(setup.method.sampling_rounds):
            # A sweep's lane that is full samples on only because others do, and ignores the round.
            is_full = np.full(state.step.shape, experience.kept.all(-1) if experience else False)
            now = _Grading(state, attempt, rewards, watch, is_full, while_grading)
            if setup.method.collect:
                experience = self._own_round(now, experience)
            else:
                rewards.begin(attempt, np.ones((*is_full.shape, *setup.needs.shape), bool))
                new = first or self.sample(state, attempt, self._meanwhile(now))
                state = self.carrier.unless_full(is_full, state, new.unfinished)
                graded = now.graded(new.sampled)
                experience = selected(
                    self.compiler, self.data, graded, experience, new.sampled.metrics
                )
                first_graded = first_graded or graded
            watch.lap("reward_seconds")
            first = while_grading = None
            if experience.kept.all():
                break

        assert experience is not None
        check_range(self.compiler, experience.lowest, experience.highest)
        if not state.step.shape:
            slow = _CPU_OVERLAP if setup.sizes.platform == "cpu" else _ACCELERATOR_OVERLAP
            self._grading_is_slow = max(hosts.gather(rewards.seconds)) > slow
        shown = experience.rollout, experience.kept, first_graded if setup.needs.pairs else None
        logs = of_each_lane(state.step.shape, partial(self._logs, rewards), *shown)
        return Collected(experience, rewards.metrics(), logs, Unfinished.of(state))

    def _logs(
        self, rewards: StepRewards, lane: Place, trained: Rollout, kept: Any, whole: Rollout | None
    ) -> Logs:
        """A lane's samples and pairs. A pair is shown with the `whole` group that it came from."""
        setup = self.compiler.setup
        shown = whole.map_responses(lambda x: x[:, : setup.method.group]) if whole else trained
        logs = rewards.samples[lane].logs(shown)
        if setup.needs.pairs and not self.data.task.has_episodes:
            logs["pairs"] = pair_lines(trained, kept, self.data.written(trained))
        return logs

    def sample(
        self,
        state: State,
        attempt: int,
        meanwhile: Meanwhile | None = None,
        when_idle: Callable[[], Any] = lambda: None,
    ) -> Round:
        """Choose a round's prompts and sample their responses. `player.respond` has the rest."""
        setup, ids = self.compiler.setup, chosen_rows(self.compiler, state, attempt)
        draw = self._draw(state, attempt, setup.needs.responses)
        if setup.method.carry:
            return Round(*self.carrier.sample(self.engine, state, attempt, draw, ids))
        prompts = self.prompts(ids, padding.is_free(self.data))
        options = {"meanwhile": meanwhile, "when_idle": when_idle}
        return Round(self._respond(state, attempt, draw, prompts, **options))

    def nothing_carried(self, state: State) -> Unfinished:
        """What a run starts to carry: the next prompts, with no tokens yet."""
        draw = self._draw(state, 0, self.compiler.setup.needs.responses)
        return self.carrier.blank(self.engine, draw, _first_carried_rows(self.compiler, state))

    def _own_round(self, now: _Grading, earlier: Experience | None) -> Experience:
        """A round that the method's `collect` makes. `replaying.py` explains the loop."""
        state, attempts = now.state, np.full(now.state.step.shape, now.attempt, np.int32)
        ids, answers = chosen_rows(self.compiler, state, now.attempt), list[Answer]()
        prompts = padding.at_full_width(self.data, self.prompts(ids, widest=True))
        given = replaying.small(state), prompts, self.texts.at(np.asarray(prompts.ids)), attempts
        while True:
            found = self.compiler("_collect", replaying.next_request, *given, answers, earlier)
            found = jax.device_get(found)
            if isinstance(found, Experience):
                return found
            answers.append(self._answer(now, found))

    def _answer(self, now: _Grading, request: ResponseRequest | Lookup) -> Answer:
        """Sample or score the responses that `collect` asks for, and grade them."""
        data, known = self.data, len(self.data.tokens)
        ids = np.asarray(request.ids if isinstance(request, Lookup) else request.prompts.ids)
        require(
            ids.min() >= 0 and ids.max() < known,
            f"collect asked for prompts with ids from {ids.min()} to {ids.max()}, and the data's "
            f"run from 0 to {known - 1}. Start a buffer's ids at 0, and skip its unused places.",
        )
        if isinstance(request, Lookup):
            return Answer(padding.at_full_width(data, data.prompts(ids, data.longest)))

        call, prompts, wanted, begun = request
        now.rewards.begin(now.attempt, wanted, call.rank)
        if call.is_given:
            assert begun is not None
            request = request._replace(begun=self.texts.with_traces(ids, begun))
            args = self.for_sampler(now.state), request, self.texts.endings(ids)
            scored = self.engine.compiler("the pass over given responses", written, *args)
            sampled = Sampled(jax.device_get(scored), {}, {})
        else:
            draw = self._draw(now.state, now.attempt, call.group)
            draw = draw.replace(call=call)
            options = {"begun": begun, "meanwhile": self._meanwhile(now)}
            sampled = self._respond(now.state, now.attempt, draw, prompts, **options)
            sampled = now.with_same_openings(data, sampled, wanted)
        graded = now.graded(sampled)
        now.watch.lap("reward_seconds")
        return Answer(graded.prompts, graded, sampled.metrics)

    def greedy(self, state: State, prompts: Prompts) -> Rollout:
        """Each prompt's greedy response, from the program of a plain round of this shape."""
        draw = self._draw(state, 0, self.compiler.setup.needs.responses)
        draw = draw.replace(all_greedy=np.full(state.step.shape, True))
        rollout = self._respond(state, 0, draw, prompts).rollout
        return rollout.map_responses(lambda x: x.take(np.zeros(1, int), prompts.ids.ndim))

    def _draw(self, state: State, attempt: int, group: int) -> "_RoundDraw":
        return _RoundDraw(
            group=group,
            in_one_call=not running.has_slots(self.data.policy),
            state=self.for_sampler(state),
            attempt=np.full(state.step.shape, attempt, np.int32),
            all_greedy=np.full(state.step.shape, False),
        )

    def _respond(
        self, state: State, attempt: int, draw: Draw, prompts: Prompts, **options: Any
    ) -> Sampled:
        name, seeds = "the sampler", partial(self._seeds, state, attempt)
        if self.compiler.setup.method.collect:
            name += f" of {prompts.ids.shape[-1]} groups of {draw.group}"
        elif not self.data.task.has_episodes:  # whose prompts are not known until they start
            name += f" for prompts of {prompts.tokens.shape[-1]} tokens"
        return player.respond(self.engine, name, draw, self.data, prompts, seeds, **options)

    def prompts(self, ids: np.ndarray, widest: bool) -> Prompts:
        """If the method reads `thinking`, each of these rows comes again with an empty trace."""
        if "thinking" in self.compiler.setup.needs.inputs:
            ids = np.concatenate([ids, ids + self.data.size], -1)
        return self.data.prompts(ids, self.data.longest if widest else 1)

    def _seeds(self, state: State, attempt: int, ids: np.ndarray) -> np.ndarray:
        """For episodes. A row without a seed of its own gets a new one each time it is drawn."""
        setup = self.compiler.setup
        seed, start = jax.device_get((state.seed, order.position(setup, state, attempt)))
        seeds = np.zeros(ids.shape, np.int64)
        for *lane, i in np.ndindex(ids.shape):
            place = start[*lane] + i % setup.method.prompts
            row = self.data.rows[ids[*lane, i] % self.data.size]
            seeds[*lane, i] = seed_of(row, int(seed[*lane]), int(place))
        return seeds

    def for_sampler(self, state: State) -> State:
        """The part of the state that sampling reads, on the devices that sample."""
        state = State(state.params, None, None, state.seed, state.step, state.position)
        return layout.put(state, self.engine.compiler.shardings(state)) if self.is_apart else state

    @property
    def is_apart(self) -> bool:
        """Whether other devices sample than those that train."""
        return self.engine.compiler is not self.compiler

    def _meanwhile(self, now: _Grading) -> Meanwhile | None:
        """What grades a run's ended groups while it samples the others, if that is worth it."""
        overlaps = self._grading_is_slow and any(map(grades_by_group, self.grader.functions))
        return now.rewards.grade_ended if overlaps and not now.state.step.shape else None


def chosen_rows(compiler: RunCompiler, state: State, attempt: int) -> np.ndarray:
    """The rows `[..., P]` of a round's prompts: by the curriculum, or next in shuffled epochs."""
    return _rows_after(compiler, state, attempt, compiler.setup.method.carry)


def _first_carried_rows(compiler: RunCompiler, state: State) -> np.ndarray:
    """The C rows before those of the first round, or a curriculum's next after a step's own."""
    method = compiler.setup.method
    first = method.sampling_rounds if method.curriculum else 0
    rounds = range(first, first + order.rounds_to_fill(compiler.setup))
    rows = np.concatenate([_rows_after(compiler, state, x, skipped=0) for x in rounds], -1)
    return rows[..., : method.carry]


def _rows_after(compiler: RunCompiler, state: State, attempt: int, skipped: int) -> np.ndarray:
    setup = compiler.setup
    if setup.method.curriculum:
        attempts = np.full(state.step.shape, attempt, np.int32)
        return np.asarray(compiler("_curriculum", order.next_on_device, state, attempts))
    state = jax.device_get(State(None, None, None, state.seed, state.step, state.position))
    starts = order.position(setup, state, attempt) + skipped
    lanes = zip(np.ravel(state.seed).tolist(), np.ravel(starts).tolist(), strict=True)
    return np.asarray(stacked([order.next_on_host(setup, *x) for x in lanes], state.step.shape))


def selected(
    compiler: RunCompiler,
    data: Encoded,
    graded: Rollout,
    earlier: Experience | None = None,
    usage: dict[str, Any] | None = None,
) -> Experience:
    """The groups to train on, from a round and any `earlier` ones, as `select` chooses them."""
    bare = graded._replace(prompts=padding.for_selection(data, graded.prompts))
    experience: Experience = jax.device_get(compiler("_select", select, bare, earlier, usage))
    return experience


class _RoundDraw(Draw, kw_only=True):
    """A round is drawn as the pure step draws it, with keys that follow from the state."""

    state: State
    attempt: Any
    all_greedy: Any  # an array, so that held-out prompts can use training's program
    call: EngineCall | None = None

    def sampler(self, setup: Setup, prompts: Prompts) -> Sampler:
        made = responding.sampler(setup, self.state, prompts, self.attempt, self.call)
        return dataclasses.replace(made, greedy=made.greedy | self.all_greedy)

    def own_sample(self, setup: Setup, prompts: Prompts) -> Rollout:
        return responding.sample(setup, self.state, prompts, self.attempt, self.call)[0]
