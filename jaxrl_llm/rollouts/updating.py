"""Train on a text rollout, with one program for each stage of the step."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.rollouts import padding
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.rollouts.samples import advantage_lines
from jaxrl_llm.rollouts.source import Logs, of_each_lane
from jaxrl_llm.rollouts.timing import Stopwatch
from jaxrl_llm.step import learner
from jaxrl_llm.step.carry import Unfinished
from jaxrl_llm.step.experience import Experience
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.privileged import Privileged


class Learnt(NamedTuple):
    state: State
    metrics: dict[str, Any]
    rollout: Rollout
    advantages: Any  # [P, G, T], if the method has them

    def logs(self, of_step: int) -> Logs:
        """The advantages of the samples that were logged at the step `of_step`."""
        if self.advantages is None or of_step < 1:
            return {}

        def lines(lane: Any, rollout: Rollout, advantages: np.ndarray) -> Logs:
            return {"advantages": advantage_lines(rollout, advantages, of_step)}

        return of_each_lane(self.state.step.shape, lines, self.rollout, np.asarray(self.advantages))


@dataclasses.dataclass
class Updater:
    """Changes the state, given what was collected from the rows of `data`."""

    compiler: RunCompiler
    data: Encoded
    informed: Mapping[str, Privileged] = dataclasses.field(
        default_factory=dict
    )  # by whom it is for

    def learn(self, state: State, experience: Experience, watch: Stopwatch | None) -> Learnt:
        """As `learner.learn`, with a program for each stage so that `watch` can time each.

        Without a watch this does not wait for the devices, and `state` stays usable.
        """
        setup, metrics = self.compiler.setup, dict[str, Any]()
        state = Unfinished().within(state)  # which `with_carried` replaces anyway
        is_stored = bool(setup.method.variables and setup.needs.inputs & {"tokens", "rollout"})
        rollout = padding.for_update(self.data, experience.rollout, keeps_length=is_stored)
        experience = experience._replace(rollout=rollout)
        if "teacher" in self.informed:
            prompts = self._informed_prompts("teacher", rollout.prompts)
            experience = experience._replace(teacher_prompts=prompts)
        for number, stage in enumerate(learner.stages(setup, experience)):
            prompts = rollout.prompts
            if stage.name == "critic" and "critic" in self.informed:
                prompts = self._informed_prompts("critic", prompts)
                experience = experience._replace(critic_prompts=prompts)
            shape = f"{prompts.tokens.shape[-1]} + {rollout.tokens.shape[-1]} tokens"
            name, donate = f"the {stage.name} for {shape}", watch is not None or number > 0
            state, experience, own = self.compiler(
                name, stage.run, state, experience, donate=donate
            )
            if watch:
                watch.lap("critic/seconds" if stage.name == "critic" else "update_seconds", state)
            metrics |= own
        advantages = None if setup.needs.pairs else experience.inputs.get("advantages")
        return Learnt(state, metrics, rollout, advantages)

    def _informed_prompts(self, who: str, prompts: Prompts) -> Prompts:
        privileged = self.informed[who]
        if self.data.task.environment:  # which has written part of each prompt
            return privileged.before(prompts)
        return privileged.prompts(np.asarray(prompts.ids), padding.is_free(self.data))

    def with_carried(self, state: State, unfinished: Unfinished) -> State:
        """The state with any groups that are carried over to the next step, all on the devices."""
        if unfinished.carried is None:
            return state
        given = Unfinished().within(state), unfinished._replace(sampler=None)
        after: State = self.compiler("_carry", _with_carried, *given, donate=True)
        return after._replace(sampler=unfinished.sampler)


def _with_carried(setup: Setup, state: State, unfinished: Unfinished) -> State:
    return unfinished.within(state)
