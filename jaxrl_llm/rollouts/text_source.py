"""Steps on a text task: sample on the devices, grade in Python, and update on the devices."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl_llm.episodes.data import EpisodeData
from jaxrl_llm.episodes.resources import ON_MAIN_THREAD
from jaxrl_llm.rewards import maths
from jaxrl_llm.rewards.grading import Grader
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.rollouts import held_out, padding, replaying
from jaxrl_llm.rollouts.ahead import Ahead
from jaxrl_llm.rollouts.collect import Collector
from jaxrl_llm.rollouts.source import RolloutSource, Segment
from jaxrl_llm.rollouts.step_rewards import places_rewards
from jaxrl_llm.rollouts.timing import Stopwatch
from jaxrl_llm.rollouts.updating import Updater
from jaxrl_llm.sampling.engine import Engine
from jaxrl_llm.step import lag
from jaxrl_llm.step.experience import Experience, select
from jaxrl_llm.step.requests import blank
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.step.state import State
from jaxrl_llm.tasks.columns import TextColumns
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.environments import CLOSE_SECONDS
from jaxrl_llm.tasks.privileged import Privileged
from jaxrl_llm.tasks.toys.arithmetic import right_sum

_PASS_OR_FAIL = (maths.math, maths.finished_math, maths.marked_math, right_sum)


@dataclasses.dataclass
class TextSource(RolloutSource):
    """For a task whose responses the model writes, be they single ones or episodes."""

    data: Encoded
    held_out_data: Encoded | None
    steps: int  # in the whole run, which rewards may ask
    informed: Mapping[str, Privileged]  # the prompts of a privileged "critic" or "teacher"
    texts: TextColumns
    held_out_informed: Privileged | None = None  # the teacher's

    def __post_init__(self) -> None:
        task, self._engine = self.data.task, Engine(self.compiler, self.compiler.progress.clock)
        grader = Grader(task.rewards, task.monitors, self._engine.interruptible)
        self._collector = Collector(
            self.compiler, self._engine, grader, self.data, self.texts, self.steps
        )
        self._updater = Updater(self.compiler, self.data, self.informed)
        self._ahead = Ahead(self._collector, self._updater)
        self._warned_of: set[str] = set()

    def advance(self, state: State, at_most: int) -> Segment:
        watch = Stopwatch(self.compiler.progress)
        with self._closing_environments(self.data):
            if self.setup.method.lag:
                state, metrics, logs = self._ahead.step(state, watch)
            else:
                experience, of_host, logs, unfinished = self._collector.collect(state, watch)
                self._collector.carrier.forget()
                learnt = self._updater.learn(state, experience, watch)
                logs |= learnt.logs(int(np.max(learnt.state.step)))
                state = self._updater.with_carried(learnt.state, unfinished)
                metrics = jax.device_get(learnt.metrics) | of_host
        return Segment.of_one_step(state, metrics, logs, watch)

    def to_save(self, state: State) -> State:
        unfinished = self._collector.carrier.within_round
        return self._updater.with_carried(state, unfinished) if unfinished else state

    def held_out(self, state: State, samples: int = 0) -> list[dict[str, Any]]:
        if self.held_out_data is None:
            return []
        with self._closing_environments(self.held_out_data):
            data, informed = self.held_out_data, self.held_out_informed
            return held_out.evaluate(
                self._engine,
                state,
                data,
                samples,
                informed,
                collector=self._collector,
                is_start=not np.max(state.step),
            )

    def start(self, seed: Any) -> State:
        return self.with_new_queues(super().start(seed))

    def with_new_queues(self, state: State) -> State:
        method = self.setup.method
        self._ahead.forget()  # any responses of a sweep's earlier lanes
        self._collector.carrier.forget()
        if method.lag:
            example = jax.tree.map(
                lambda x: np.zeros((*state.step.shape, *x.shape), x.dtype),
                self.collected or self.example(),
            )
            state = self.compiler("_room", lag.with_room, state, example, donate=True)
        if method.carry:
            state = self._updater.with_carried(state, self._collector.nothing_carried(state))
        return state

    def sample_apart(self, sizes: Sizes) -> None:
        """Sample on the devices of `sizes`, which get only the weights that sampling reads."""
        policy, progress = self.setup.policy.replace(params=None), self.compiler.progress
        apart = self.compiler.elsewhere(
            self.setup.replace(sizes=sizes, policy=policy, teacher=None)
        )
        apart.place_setup()
        self._collector.engine = Engine(apart, progress.clock)

    def stop_sampling_apart(self) -> None:
        """Let go of the weights on the devices that only sample."""
        self._collector.engine = self._engine

    def load_rewards(self, mesh: Mesh | None) -> None:
        self._collector.grader.load(mesh)

    def widest_prompts(self) -> Prompts:
        return self._collector.prompts(np.zeros(self.setup.method.prompts, int), widest=True)

    @property
    def is_pass_or_fail(self) -> bool:
        rewards = self.data.task.rewards
        return len(rewards) == 1 and rewards[0] in _PASS_OR_FAIL

    def example(self) -> Experience:
        setup, data, prompts = self.setup, self.data, self.widest_prompts()
        parts = {"has_traces": data.has_traces, "has_token_rewards": places_rewards(setup.needs)}

        def plain() -> Experience:
            bare = padding.for_selection(data, prompts)
            return select(setup, blank(setup, bare, setup.needs.responses, **parts))

        def own(prompts: Prompts, texts: dict[str, Any]) -> Experience:
            has_episodes = data.task.has_episodes
            return replaying.with_blank_answers(setup, prompts, texts, has_episodes, **parts)

        found: Experience
        if setup.method.collect:
            wide = padding.at_full_width(data, prompts)
            found = jax.eval_shape(own, wide, self.texts.at(np.asarray(prompts.ids)))
        else:
            found = jax.eval_shape(plain)
        return found

    @contextlib.contextmanager
    def _closing_environments(self, data: Encoded) -> Iterator[None]:
        """Close any environments however the block ends, and say what is wrong with the tools."""
        if not isinstance(data, EpisodeData):
            yield
            return
        try:
            yield
        except BaseException:
            data.resources.close(CLOSE_SECONDS)
            raise
        data.resources.close()
        if data.resources.on_main_thread:
            self.compiler.progress.once(ON_MAIN_THREAD)
        for subject, warning in data.resources.warnings.items():
            if subject not in self._warned_of:
                self._warned_of.add(subject)
                self.compiler.progress.warn(warning)
