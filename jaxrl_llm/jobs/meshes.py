"""The mesh of a job that was given none: one that should fit, which is then printed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxrl_llm import hosts
from jaxrl_llm.jobs.models import Models
from jaxrl_llm.method import Method
from jaxrl_llm.models import layout
from jaxrl_llm.planning import estimates, mesh_choice
from jaxrl_llm.planning.estimates import Layout
from jaxrl_llm.planning.lanes import PlannedGroup, SweepEstimate
from jaxrl_llm.planning.programs import Step, prompt_without_data
from jaxrl_llm.policies import LanguageModel, running
from jaxrl_llm.rewards.calling import device_bytes
from jaxrl_llm.run.choose_source import with_limits
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.settings import Devices, LaneLimits
from jaxrl_llm.step.sizes import Sizes, training_devices
from jaxrl_llm.tasks import TextTask, columns, limits


def _lengths(policy: Any, task: TextTask, methods: list[Method]) -> dict[str, int]:
    """The longest that the task's prompts and responses may be."""
    policy = with_limits(policy, None, task, methods, {}, Progress(False))
    new, prompt = int(policy.max_new_tokens), policy.max_prompt_tokens
    if not task.environment:  # whose prompts are not known yet
        room = min(policy.longest_prompt, policy.config.context - new)
        prompt = limits.longest_prompt(policy, task, room) or room
    prompt = prompt or prompt_without_data(policy.config, new)
    running.check_context(policy.config, prompt, new)
    return {"max_new_tokens": new, "max_prompt_tokens": prompt}


def _announce(setup: Layout, progress: Progress, what: str = "") -> None:
    devices = jax.devices()
    where = f"{len(devices)} x {devices[0].device_kind}"
    if hosts.count() > 1:
        where += f" on {hosts.count()} hosts"
    progress.say(f"Chose {setup} for {what}{where}.")


def _shapes(models: Models, task: TextTask, methods: list[Method]) -> tuple[Any, Any] | None:
    """The policy and the teacher as shapes with the task's lengths, if they are language models."""
    if (shapes := models.shapes()) is None:
        return None
    policy, teacher = shapes
    lengths = _lengths(policy, task, methods)
    return policy.replace(**lengths), teacher and teacher.replace(**lengths)


def _hardware(
    models: Models, task: TextTask, devices: Devices
) -> tuple[mesh_choice.Hardware, float]:
    """The devices that train, and the bytes that other things take of them in all."""
    chips = len(training_devices(devices.sampler_devices))
    others = device_bytes((*task.rewards, *task.monitors)) + chips * models.held_bytes
    return mesh_choice.Hardware.here()._replace(chips=chips), others


def _estimated(
    method: Method, models: Models, task: TextTask, devices: Devices
) -> tuple[Layout, bool]:
    """The set-up that `plan` would choose here, and whether it should fit."""
    given = Layout({}, devices.micro_batch, devices.sample_batch)
    if (shapes := _shapes(models, task, [method])) is None:
        return given, True
    policy, teacher = shapes
    step = Step(method, policy, len(task.reward_names), teacher, columns.of_task(task, method))
    hardware, others = _hardware(models, task, devices)
    return mesh_choice.for_training(step, hardware, given, others)


def _estimated_for_lanes(
    groups: Sequence[LaneGroup], models: Models, task: TextTask, devices: Devices, most: LaneLimits
) -> Layout:
    given = Layout({}, devices.micro_batch, devices.sample_batch)
    if (shapes := _shapes(models, task, [group.fullest for group in groups])) is None:
        return given
    (policy, teacher), rewards = shapes, len(task.reward_names)
    planned = [
        PlannedGroup.of(x, policy, rewards, teacher, columns.of_task(task, x.general))
        for x in groups
    ]
    hardware, others = _hardware(models, task, devices)
    room = estimates.MARGIN * hardware.chip.bytes - others / hardware.chips
    room = room if most.memory_gb is None else most.memory_gb * 1e9
    return SweepEstimate(planned, hardware, room, most.max_lanes).choice(given)


def _has_choice() -> bool:
    return jax.device_count() > 1 or jax.default_backend() != "cpu"


def for_training(
    method: Method, models: Models, task: Any, devices: Devices, progress: Progress
) -> Sizes:
    """The mesh, micro-batch and sample batch to train with. Those that were given stay."""
    mesh = devices.mesh or models.mesh
    setup = Layout(dict(mesh or {}), devices.micro_batch, devices.sample_batch)
    chooses = not mesh and _has_choice()
    if chooses and isinstance(task, TextTask):
        with hosts.together():
            found = _estimated(method, models, task, devices)
        setup, fits = hosts.first(found)
        if not fits:
            progress.warn(
                "By the estimate, which errs on the high side, this run does not fit. If memory "
                "runs out, use more devices, --lora-rank or shorter lengths."
            )
    sizes = Sizes.on_devices(
        method.prompts, setup.micro_batch, setup.mesh, setup.sample_batch, devices.sampler_devices
    )
    assert sizes.mesh is not None
    if chooses:
        _announce(setup._replace(mesh=dict(sizes.mesh.shape)), progress)
    return sizes


def for_lanes(
    groups: Sequence[LaneGroup],
    models: Models,
    task: Any,
    devices: Devices,
    most: LaneLimits,
    progress: Progress,
) -> Sizes:
    """As `for_training`, for a sweep. The mesh has all the parts, each with a lane's mesh.

    Unless a mesh was given, a lane has one device if it should fit there.
    """
    devices = dataclasses.replace(devices, mesh=devices.mesh or models.mesh)
    if not devices.mesh and _has_choice() and isinstance(task, TextTask):
        with hosts.together():
            found = _estimated_for_lanes(groups, models, task, devices, most)
        setup = hosts.first(found)
        if str(setup) != str(Layout({}, devices.micro_batch, devices.sample_batch)):
            _announce(setup, progress, "each lane on ")
        devices = dataclasses.replace(devices, **setup._asdict())
    for group in groups:
        sizes = Sizes.in_parts(group.example.prompts, devices)
    return sizes


def for_evaluation(
    shapes: Callable[[], LanguageModel], task: TextTask, slots: int
) -> dict[str, int]:
    if jax.device_count() == 1:
        return {"data": 1}
    with hosts.together():
        policy = shapes()
        policy = policy.replace(**_lengths(policy, task, []))
        hardware, others = mesh_choice.Hardware.here(), device_bytes(task.rewards)
        mesh = mesh_choice.for_evaluation(policy, hardware, slots, others)
    mesh = hosts.first(mesh)
    if layout.written(mesh) != "data=1":
        _announce(Layout(mesh), Progress())
    return mesh
