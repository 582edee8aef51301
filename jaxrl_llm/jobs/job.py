"""A job that is ready to start, and what a run and a sweep then do alike."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.rollouts.source import RolloutSource
from jaxrl_llm.run import checks, folder, identity
from jaxrl_llm.run.choose_source import Sources
from jaxrl_llm.run.dry_run import OwnInputs
from jaxrl_llm.run.forking import Fork
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.run.loop import Timetable
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.settings import Devices
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.storage.paths import AnyPath, Place

Blaming = Callable[[], contextlib.AbstractContextManager[Any]]
"""Makes a context for running the methods' own code, which explains what that raises."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What `prepare` has checked, chosen and loaded."""

    groups: Sequence[LaneGroup]
    given_policy: Policy  # as the user gave it, and gets it back with new weights
    policy: Policy  # with the length limits that suit the task, and those of a resumed run
    teacher: Policy | None
    task: Any
    devices: Devices  # as they were given
    sizes: Sizes  # as they were chosen
    progress: Progress
    timetable: Timetable = dataclasses.field(default_factory=Timetable)
    out: AnyPath | None = None
    stacked_optimizer: bool = False
    more_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # to store
    fork: Fork | None = None
    blaming: Blaming = contextlib.nullcontext
    _adapted: dict[str, Policy] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _sources(self) -> Sources:
        return Sources(self.policy, self.teacher, self.task, self.timetable.steps, self.progress)

    def policy_of(self, group: LaneGroup) -> Policy:
        """The policy with a group's swept LoRA adapters."""
        if (key := repr(group.adapters)) not in self._adapted:
            self._adapted[key] = group.with_adapters(self.policy)
        return self._adapted[key]

    def source(self, group: LaneGroup, compiler: Callable[..., RunCompiler]) -> RolloutSource:
        """The source of rollouts for one group of lanes."""
        source = self._sources.make(group.general, self.policy_of(group), self.sizes, compiler)
        fullest = source.setup.replace(method=group.fullest)
        width = source.widest_prompts().tokens.shape[-1]
        with self.blaming():
            own = _own_inputs(source)
            if own.collected:  # whose shapes `prepare` could not know
                checks.try_group(group, len(fullest.reward_names), fullest.num_prompts, own)
        sizes = checks.for_terms(fullest, width, self.progress, own).sizes
        stacked = self.stacked_optimizer
        source.compiler.setup = source.setup.replace(sizes=sizes, stacked_optimizer=stacked)
        return source

    def described(self, policy: Policy, teacher: Policy | None) -> dict[str, Any]:
        """The settings to store of these models and of the task."""
        found = policy.describe() | self._of_task | identity.describe_teacher(teacher)
        return found | dict(self.more_settings)

    @functools.cached_property
    def _of_task(self) -> dict[str, Any]:
        return dict(self.task.describe())

    def code(self, methods: Sequence[Method], sources: Sequence[RolloutSource]) -> dict[str, Any]:
        """The record of the code of these methods, each with its source, and of the rewards'."""
        own, num_prompts = [*map(_own_inputs, sources)], sources[0].setup.num_prompts
        return identity.describe_code(methods, self.task, num_prompts, own)

    def claim(
        self, out: Place | None, described: Mapping[str, Any]
    ) -> contextlib.AbstractContextManager[tuple[AnyPath | None, folder.Folder | None]]:
        """Hold `out`, if there is one. Every host gets its path, and the first host its files."""
        if not out:
            return contextlib.nullcontext((None, None))
        return folder.claim(out, described, self.progress)


def _own_inputs(source: RolloutSource) -> OwnInputs:
    return OwnInputs.of(source.setup.columns, source.collected)
