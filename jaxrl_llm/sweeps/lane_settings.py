"""The settings that a sweep stores. A lane has those that `train` would store for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl_llm import hosts
from jaxrl_llm.jobs.job import Job
from jaxrl_llm.policies import LanguageModel
from jaxrl_llm.recipes import configure
from jaxrl_llm.rollouts.source import RolloutSource
from jaxrl_llm.run import folder, identity
from jaxrl_llm.run.lane_groups import Lane, LaneGroup
from jaxrl_llm.settings import Devices, Schedule, stored
from jaxrl_llm.sweeps.grid import Grid


class LaneSettings:
    """Describes the lanes of a job. What is slow to work out is remembered."""

    def __init__(self, job: Job, source_of: Callable[[LaneGroup], RolloutSource]) -> None:
        self._job, self._source_of = job, source_of
        self._of_models: dict[str, dict[str, Any]] = {}
        self._of_methods: dict[str, dict[str, Any]] = {}
        self._of_code: dict[str, dict[str, Any]] = {}
        self.with_code = True  # which takes a compilation, and is needed only to store or to fork

    def of(self, group: LaneGroup, lane: Lane) -> dict[str, Any]:
        """All but the record of its code."""
        job, key = self._job, repr((group.program, lane.numbers, lane.temperature))
        if key not in self._of_methods:
            method = configure(group.recipe, **group.fixed, **lane.numbers)
            found = {"kind": "run"} | identity.describe(method) | self._models(group, lane)
            found |= {"steps": job.timetable.steps, "seed": None}
            found |= {name: getattr(job.timetable, name) for name in stored(Schedule)}
            found |= {name: getattr(job.devices, name) for name in stored(Devices)}
            found |= identity.describe_for_evaluation(method, job.given_policy)
            if found.pop("optimizer_by_tensor", False):  # which some method of the sweep needs
                found |= identity.describe_optimizers([method], job.policy)
            self._of_methods[key] = folder.plain(found)
        return self._of_methods[key] | {"seed": lane.seed}

    def _models(self, group: LaneGroup, lane: Lane) -> dict[str, Any]:
        job, key = self._job, repr((group.adapters, lane.temperature))
        if key not in self._of_models:
            policy, teacher = job.policy_of(group).replace(**lane.of_policy), job.teacher
            if isinstance(teacher, LanguageModel):
                teacher = teacher.replace(**lane.of_policy)
            self._of_models[key] = job.described(policy, teacher)
        return self._of_models[key]

    def code(self, group: LaneGroup, numbers: Mapping[str, Any]) -> dict[str, Any]:
        """The record of the code of a group's method, with these swept `numbers`."""
        if not self.with_code:
            return {}
        if (key := repr((group.program, numbers))) not in self._of_code:
            method = configure(group.recipe, **group.fixed, **numbers)
            self._of_code[key] = folder.plain(self._job.code([method], [self._source_of(group)]))
        return self._of_code[key]

    def of_sweep(self, layout: Grid, groups: Sequence[LaneGroup]) -> dict[str, Any]:
        """What a sweep's config.json says, apart from code. All hosts must agree on it."""
        job, axes = self._job, layout.axes
        described = {group.name: identity.describe(group.example) for group in groups}
        methods = [
            {k: x for k, x in each.items() if k not in layout.own_axes[name]}
            for name, each in described.items()
        ]
        found = {"kind": "sweep", "axes": axes, "sweep_steps": job.timetable.steps}
        found["method_labels"] = list(described)
        found = folder.plain(found | {"methods": methods} | job.described(job.policy, job.teacher))
        hosts.require_same(found)
        return dict(found)

    def code_of_all(self, groups: Sequence[LaneGroup]) -> dict[str, Any]:
        """The one record of all the groups' code that format 1 kept."""
        methods, sources = [x.fullest for x in groups], [*map(self._source_of, groups)]
        return dict(folder.plain(self._job.code(methods, sources)))
