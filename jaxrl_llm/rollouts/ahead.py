"""A text task's step with a lag, in which the host's work and the devices' overlap.

The step updates on the oldest pending batch, and collects the newest with the weights from before
that update. Neither needs the other, so the update is sent to the devices at the first moment that
would leave them idle. Overlap changes when things happen, and never what is computed.

The state before the step is kept until both have ended. If a reward or an environment raises, or
the run is told to stop, that state is saved.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxrl_llm.rewards.calling import are_collective
from jaxrl_llm.rollouts.collect import Collected, Collector, Round
from jaxrl_llm.rollouts.source import Logs
from jaxrl_llm.rollouts.timing import Stopwatch
from jaxrl_llm.rollouts.updating import Learnt, Updater
from jaxrl_llm.step import lag, metrics
from jaxrl_llm.step.carry import Unfinished
from jaxrl_llm.step.experience import Experience
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State


def _queue(setup: Setup, state: State) -> tuple[Experience, Any, Any]:
    later = lag.ahead(setup, state)
    return lag.oldest(state), later.step, later.position


def _pushed(setup: Setup, state: State, newest: Experience) -> tuple[State, metrics.Metrics]:
    return lag.pushed(state, newest), metrics.of_sampling(setup, newest)


@dataclasses.dataclass
class Ahead:
    collector: Collector
    updater: Updater
    _early: Round | None = None  # the next step's responses, if they have been sampled already

    def forget(self) -> None:
        """Drop the responses that were sampled early, because another state follows."""
        self._early = None

    def step(self, state: State, watch: Stopwatch) -> tuple[State, dict[str, Any], Logs]:
        collector, number = self.collector, int(np.max(state.step))
        method = collector.compiler.setup.method
        oldest, ahead = self._look(state)
        while not oldest.rounds.all():  # the queue is new, and has yet to be filled
            state, _ = self._push(state, collector.collect(ahead, watch))
            oldest, ahead = self._look(state)

        @functools.cache
        def update() -> Learnt:
            """Returns at once, with arrays that the devices are still computing."""
            return self.updater.learn(state, oldest, None)

        def sample_next(this: Round) -> None:
            position = ahead.position + method.prompts
            later = update().state._replace(step=ahead.step + 1, position=position)
            self._early = collector.sample(this.unfinished.within(later), 0)

        if collector.is_apart:
            # The weights are sent first, or their copying would wait for the update.
            ahead = ahead._replace(params=collector.for_sampler(ahead).params)
            update()
        if method.collect:  # which samples and grades in an order of its own
            is_free = not are_collective(collector.grader.functions)
            collected = collector.collect(ahead, watch, None, update if is_free else None)
        else:
            early, self._early = self._early, None
            first = early or collector.sample(ahead, 0, when_idle=update)
            update()
            goes_on = self._samples_early and number + 1 < collector.steps
            meanwhile = functools.partial(sample_next, first) if goes_on else None
            collected = collector.collect(ahead, watch, first, meanwhile)
        learnt = update()
        logs = collected.logs | learnt.logs(number + 1 - method.lag)
        updated, sampled = self._push(learnt.state, collected)
        watch.lap("update_seconds", updated)
        return updated, jax.device_get(learnt.metrics | sampled) | collected.metrics, logs

    @property
    def _samples_early(self) -> bool:
        """Whether to go on from the update to the next step's sampling, while rewards are computed.

        That needs the next prompts to be known and the devices to be free. An environment's code
        is not run beside a reward's, and devices that only sample are busy enough already.
        """
        collector = self.collector
        needs_devices = are_collective(collector.grader.functions)
        has_rounds = collector.compiler.setup.method.sampling_rounds > 1
        has_episodes = collector.data.task.has_episodes
        return not (needs_devices or has_rounds or has_episodes or collector.is_apart)

    def _look(self, state: State) -> tuple[Experience, State]:
        """The oldest batch, and the state to sample the newest with."""
        queue = State(None, None, None, state.seed, state.step, state.position)
        found = self.updater.compiler("_queue", _queue, queue._replace(pending=state.pending))
        oldest, step, position = jax.device_get(found)
        return oldest, state._replace(step=step, position=position)

    def _push(self, state: State, collected: Collected) -> tuple[State, metrics.Metrics]:
        compiler, state = self.updater.compiler, Unfinished().within(state)
        state, sampled = compiler("_push", _pushed, state, collected.experience, donate=True)
        return self.updater.with_carried(state, collected.unfinished), sampled
