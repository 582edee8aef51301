"""`prepare`: everything between a user's settings and the first step, for every kind of job."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrl_llm import hosts, starting
from jaxrl_llm.errors import require, require_seed
from jaxrl_llm.jobs import meshes
from jaxrl_llm.jobs.job import Blaming, Job
from jaxrl_llm.jobs.models import Models
from jaxrl_llm.models import layout
from jaxrl_llm.policies import running
from jaxrl_llm.run import checks, identity, migrations
from jaxrl_llm.run.choose_source import with_limits
from jaxrl_llm.run.dry_run import OwnInputs, dry_run
from jaxrl_llm.run.forking import Fork
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.run.loop import Timetable
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.run.stored import StoredJob
from jaxrl_llm.settings import Devices, LaneLimits
from jaxrl_llm.step.setup import Needs
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.storage.paths import Place, at
from jaxrl_llm.tasks import DeviceTask, TextTask, columns


class TaskOutline(NamedTuple):
    """Stands for a task that the job never reads, as in a plan or in a user's own loop."""

    size: int  # its number of prompts
    reward_names: tuple[str, ...]  # empty if they are not known yet


def prepare(
    groups: Sequence[LaneGroup],
    models: Models,
    task: TextTask | DeviceTask | TaskOutline,
    devices: Devices,
    *,
    has_mesh: bool,
    limits: LaneLimits | None = None,
    timetable: Timetable | None = None,
    out: Place | None = None,
    fork: Place | None = None,
    progress: bool = True,
    blaming: Blaming = contextlib.nullcontext,
) -> Job:
    """Join the hosts, check the job, choose its mesh, load its models and read its folder.

    Whatever is cheap to check comes before a model is loaded. All hosts must call this together.

    Args:
        groups: The lanes to train. A run has one group of one lane.
        has_mesh: Whether one lane is spread over all the devices. If not, a job with a `timetable`
            is a sweep, whose lanes each get a part of them.
        limits: A sweep's, which count if its mesh is to be chosen.
        timetable: When to save, evaluate and stop. A learner or a plan has none, and no `out`.
        fork: Another run's checkpoint to go on from.
    """
    if timetable:
        starting.join_unless_settled()
        checks.check_timetable(task, timetable)
        require_seed(groups[0].lanes[0].seed)  # a grid has checked any others
        require(
            out or not (timetable.track or timetable.profile or timetable.keep_best),
            "track, profile and keep_best need a run folder. Give out.",
        )
        with hosts.together():
            stored = StoredJob.at(out)
            forked = Fork.of(fork, stored)
        stored, forked = hosts.first((stored, forked))
        require(
            not forked or forked.step < timetable.steps,
            f"steps counts from the parent's start, so it must be above {forked and forked.step}.",
        )
    shown, sizes = Progress(progress), Sizes(devices.micro_batch, devices.sample_batch)
    with blaming():
        for group in groups:
            _check(group, task, models.has_teacher, devices)

    if has_mesh:
        (group,) = groups
        sizes = meshes.for_training(group.fullest, models, task, devices, shown)
    elif timetable:
        sizes = meshes.for_lanes(groups, models, task, devices, limits or LaneLimits(), shown)
    policy, teacher = models.load(layout.without_parts(sizes.mesh.shape) if sizes.mesh else None)
    job = Job(groups, policy, policy, teacher, task, devices, sizes, shown, blaming=blaming)
    if timetable is None:
        return job
    if not running.has_slots(policy):
        for group in groups:
            sizes.sampler_calls(Needs.of(group.fullest).prompts)

    if forked and forked.parent and not stored.has_steps:
        stored = forked.parent  # whose rows and limits a fork keeps, as a resumed run would
    methods = [group.fullest for group in groups]
    optimizers = identity.describe_optimizers(methods, policy)
    found = migrations.upgraded(stored, groups, policy, task, optimizers, shown)
    fitted = with_limits(found.policy, teacher, found.task, methods, stored.to_resume, shown)
    return dataclasses.replace(
        job,
        groups=found.groups,
        policy=fitted,
        task=found.task,
        timetable=timetable,
        out=at(out) if out else None,
        stacked_optimizer=found.stacked_optimizer,
        more_settings=found.settings | (forked.settings if forked else {}),
        fork=forked,
    )


def _check(group: LaneGroup, task: Any, has_teacher: bool, devices: Devices) -> None:
    """Refuse a method that raises, or that cannot learn from the task."""
    method = group.fullest
    if isinstance(task, TaskOutline):
        checks.require_teacher(method, has_teacher)
        if task.reward_names and not (method.collect or Needs.of(method).own_inputs):
            dry_run(method, len(task.reward_names), task.size)
        return
    checks.check_method(method, task, has_teacher)
    checks.check_sampler_devices(devices.sampler_devices, method, task)
    if not method.collect:  # which is tried once the length of a response is known
        own = OwnInputs.of(columns.of_task(task, method).numbers)
        checks.try_group(group, len(task.reward_names), checks.size_of(task), own)
