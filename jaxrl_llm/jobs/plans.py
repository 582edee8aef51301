"""`plan`: a run's memory and time on TPUs or GPUs, and the quickest set-up that fits."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import require, require_counts
from jaxrl_llm.jobs.models import LoadedModels
from jaxrl_llm.jobs.prepare import TaskOutline, prepare
from jaxrl_llm.models import layout
from jaxrl_llm.models.kernels.choice import for_platform
from jaxrl_llm.planning import estimates, footprint
from jaxrl_llm.planning.chips import Chip, Topology
from jaxrl_llm.planning.estimates import Layout
from jaxrl_llm.planning.programs import Program, Step, blank_policy, blank_teacher
from jaxrl_llm.planning.timing import SPREAD, Clock, Lengths
from jaxrl_llm.planning.topology import INSTALL, devices_of, without_devices
from jaxrl_llm.recipes import Recipe
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.settings import Devices
from jaxrl_llm.step.sizes import check_shares

_MARGINS = (estimates.MARGIN, 0.65, 0.45)  # of a chip's memory, for each estimate in turn


@dataclasses.dataclass(frozen=True)
class Plan:
    """One way to lay out a run on the devices, with its memory use and a floor under its time.

    `plan` returns a list of these. Print one to see a summary, with the flags that select it.

    Attributes:
        mesh: The size of each mesh axis, to pass to `train`.
        micro_batch: The value to pass to `train`, where None means its default.
        sample_batch: The value to pass to `train`, where None means its default.
        limit: The bytes that a program may use on each chip.
        state: The bytes on each chip that are held throughout the run: the weights, the optimiser's
            state, and any critic or reference policy.
        memory: The bytes on each chip while each of the step's programs runs, by the program's
            name, such as `"sampler"` or `"update"`. These include `state`.
        fits: Whether every program stays within `limit`.
        compiled: True if `memory` comes from the chips' compiler, and False if it is an estimate.
        seconds: The least seconds that each part of one step should take, by the part's name.
        hours: The least hours for the whole run, or None if `plan` was not given `steps`.
    """

    mesh: dict[str, int]
    micro_batch: int | None
    sample_batch: int | None
    limit: float  # bytes on each chip, like the next two
    state: float  # weights, optimiser, critic and any reference
    memory: dict[str, float]  # while each program runs, the state included
    fits: bool
    _programs: list[Program] = dataclasses.field(repr=False)
    compiled: bool = True  # whether `memory` is the compiler's. If not, it is an estimate
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # of a step, at least
    hours: float | None = None  # for all the steps, if their number was given

    def __str__(self) -> str:
        lines = [
            str(Layout(self.mesh, self.micro_batch, self.sample_batch)),
            f"  Memory, {'compiled' if self.compiled else 'estimated'}:",
        ]
        sizes = {f"with the {name}": x for name, x in self.memory.items()}
        for name, x in ({"weights and optimiser": self.state} | sizes).items():
            lines.append(
                f"    {name:22}" + (f"{x / 2**30:7.2f} GiB" if x < math.inf else "too much")
            )
        if self.compiled:
            verdict = "Fits" if self.fits else "Does not fit"
        else:
            verdict = "Should fit" if self.fits else "Should not fit"
        lines.append(f"  {verdict} in {self.limit / 2**30:.2f} GiB a device.")
        if self.seconds and self.fits:
            parts = ", ".join(f"{name} {_rounded(x)}" for name, x in self.seconds.items())
            run = "" if self.hours is None else f", and {_rounded(self.hours)} hours for the run"
            lines.append(
                f"  Time, at least: {_rounded(sum(self.seconds.values()))} s a step ({parts}){run}."
            )
        return "\n".join(lines)


def _rounded(x: float) -> str:
    """To two figures, which is more than the estimate is good for."""
    return f"{float(f'{x:.2g}'):,g}"


@without_devices()
def plan(
    method: Recipe | str,
    model: str | Path,
    topology: str,
    *,
    max_prompt_tokens: int | None = None,
    max_new_tokens: int | None = None,
    mesh: Mapping[str, int] | None = None,
    micro_batch: int | None = None,
    sample_batch: int | None = None,
    lora_rank: int | None = None,
    rewards: int = 1,
    teacher: str | Path | None = None,
    policy_options: Mapping[str, Any] | None = None,
    mean_prompt_tokens: float | None = None,
    mean_new_tokens: float | None = None,
    length_spread: float = SPREAD,
    steps: int | None = None,
    compile: bool = True,
    progress: bool = True,
    **settings: Any,
) -> list[Plan]:
    """Predict a run's memory and time on TPUs or GPUs, and find the fastest layout that fits.

    ```python
    from jaxrl_llm import plan

    for layout in plan("grpo", "Qwen/Qwen3-8B", "v5e:4x4", max_new_tokens=1024, prompts=64):
        print(layout)
    ```

    It needs neither the devices nor the model's weights, only the model's config. The times are
    floors, computed from the chips' published speeds, so expect a real run to take longer. Of the
    layouts within 10% of the fastest, the one that splits the model least is chosen.

    Args:
        method: The training algorithm, as a name, a function that builds a `Method`, or a `Method`.
        model: A Hugging Face Hub id or a folder, as `policies.language_model` takes it.
        topology: The devices to plan for: a TPU slice such as `"v5e:4x4"`, or a number of GPUs such
            as `"h100:8"`. The known chips are v4, v5e, v5p, v6e, tpu7x, a100, h100, h200 and
            b200.
        max_prompt_tokens: The most tokens in a prompt. None means 1,024, or less if the model's
            context has no room for that.
        max_new_tokens: The most tokens in a response. None means 1,024, or 4,096 for a model that
            writes a reasoning trace. A plan reads no data, so give both limits if your prompts or
            responses are longer.
        mesh: A mesh to try first, as `train` takes it. If it does not fit, other layouts are tried.
            None searches from the start.
        micro_batch: As in `train`. With None, the search chooses it. A `mesh` that you give is
            tried with the default of `train`.
        sample_batch: As in `train`. None is treated as it is for `micro_batch`.
        lora_rank: The rank of the LoRA adapters. None plans for training all the weights.
        rewards: The number of reward functions in the run.
        teacher: The Hub id or the folder of the teacher, for a method that distils from one.
        policy_options: A dict with any of the arguments `dtype`, `attention`, `shapes`, `top_k` and
            `top_p` of `policies.language_model`. The `dtype` is bfloat16 unless you give it.
        mean_prompt_tokens: The mean length of a prompt, for the estimate of time. None means a
            quarter of `max_prompt_tokens`.
        mean_new_tokens: The mean length of a response, for the estimate of time. None means a
            quarter of `max_new_tokens`.
        length_spread: How much the responses' lengths vary, as the standard deviation of their
            logarithm, from 0 to 3.
        steps: The number of steps in the run. With None, the plans have no `hours`.
        compile: Whether to take the memory from the chips' own compiler, which is slower and more
            accurate. With False, or if that compiler is not installed, the memory is estimated.
        progress: Whether to print progress to standard error.
        **settings: Values for any of the method's hyperparameters, such as `prompts` or `group`.

    Returns:
        A `Plan` for each layout that was tried, in order, starting with your `mesh` if you gave
            one. The search stops at the first that fits, so check `fits` on the last. If none is
            estimated to fit and you gave no mesh, the one that comes nearest is tried. The list is
            empty if no mesh divides the model and the prompts.

    Raises:
        InputError: If the topology is unknown, a setting cannot be used, or `mesh` does not suit
            the model or the devices.
    """
    require_counts(
        max_prompt_tokens=max_prompt_tokens, max_new_tokens=max_new_tokens, rewards=rewards
    )
    require_counts(steps=steps)
    group, chips = LaneGroup.of_one(method, settings), Topology.named(topology)
    chip = chips.chip
    options = {"dtype": "bfloat16", **(policy_options or {})}
    options |= {"max_prompt_tokens": max_prompt_tokens, "max_new_tokens": max_new_tokens}
    policy = blank_policy(model, chip.platform, lora_rank=lora_rank, **options)
    kernels = for_platform(chip.platform, policy.dtype)
    require(
        policy.attention in ("plain", kernels),
        f"attention={policy.attention!r} does not run on {chips.name} in {policy.dtype}. "
        f"Use {kernels}.",
    )
    limits = policy.longest_prompt, policy.max_new_tokens
    typical = Lengths.checked(mean_prompt_tokens, mean_new_tokens, length_spread, limits)
    frozen = None if teacher is None else blank_teacher(teacher, policy)
    method, models = group.example, LoadedModels(policy, frozen)
    outline = TaskOutline(method.prompts, tuple(map(str, range(rewards))))
    given = Devices(micro_batch=micro_batch, sample_batch=sample_batch)
    # The chips are not here, so the mesh is left to the search below.
    shown = prepare([group], models, outline, given, has_mesh=False, progress=progress).progress
    for each in filter(None, (policy, frozen)):
        layout.check(each.config, mesh or {})
    if mesh:
        layout.check_mesh(mesh, chips.chips, chips.hosts, seen_by=f"{chips.name} has")
        check_shares(method.prompts, sample_batch, mesh, chips.hosts)
    step, devices = Step(method, policy, rewards, frozen), devices_of(chips) if compile else None
    if compile and devices is None:
        shown.say(
            "There is no compiler for these chips here, so the memory is only estimated. "
            f"On Linux, {INSTALL[chip.platform]} adds one."
        )
    count, responses = method.prompts, step.setup.needs.responses
    if method.collect:
        shown.say(
            "A plan has no data, so collect gets each column as text unless its parameter is "
            "annotated as float. The time is for sampling one group for each prompt."
        )
        count, responses, _ = step.shape(1)
    shown.say(
        f"Memory is for {count} prompts of up to {limits[0]:,} tokens, each with {responses} "
        f"responses of up to {limits[1]:,}."
    )
    shown.say(
        f"Times are floors, for {typical}. They leave out compiling, rewards and held-out "
        "evaluation."
    )

    def seconds(setup: Layout) -> dict[str, float]:
        return Clock(step, chip, setup.sizes(chip), typical).seconds()

    def attempt(setup: Layout) -> Plan:
        state, programs = footprint.on_a_chip((step.state, step.setup), setup.mesh), []
        if devices is None:
            memory = estimates.memory(step, setup, chip)
        else:
            shown.say(f"Trying {setup}")
            if state < chip.bytes:
                programs = _compiled(step, setup, chip, devices, shown)
            memory = {program.name: program.bytes for program in programs}
        fits = max([state, *memory.values()]) <= chip.bytes
        fits &= all(program.compiled is not None for program in programs)
        times = seconds(setup)
        hours = None if steps is None else steps * sum(times.values()) / 3600
        return Plan(*setup, chip.bytes, state, memory, fits, programs, bool(devices), times, hours)

    tried = [attempt(Layout(dict(mesh), micro_batch, sample_batch))] if mesh else []
    meshes = [*estimates.meshes(step.configs, chips.chips, method.prompts, chips.hosts)]
    for margin in _MARGINS:
        if tried and tried[-1].fits:
            break
        room = margin * chip.bytes
        estimate = estimates.best(
            step, meshes, chip, chips.hosts, room, lambda x: sum(seconds(x).values())
        )
        if meshes and not (estimate or tried):
            estimate = estimates.smallest(step, meshes, chip, chips.hosts)
        if estimate:
            if not mesh:
                sample = sample_batch or estimate.sample_batch
                check_shares(method.prompts, sample, estimate.mesh, chips.hosts)
                estimate = Layout(estimate.mesh, micro_batch or estimate.micro_batch, sample)
            if estimate not in [(x.mesh, x.micro_batch, x.sample_batch) for x in tried]:
                tried.append(attempt(estimate))
    return tried


def _compiled(
    step: Step, setup: Layout, chip: Chip, devices: Sequence[Any], progress: Progress
) -> list[Program]:
    """The step's programs, up to the first that does not fit."""
    sizes = dataclasses.replace(setup.sizes(chip), mesh=layout.make_mesh(setup.mesh, devices))
    programs = []
    for program in step.programs(sizes, progress):
        program = program._replace(bytes=program.bytes + footprint.for_lag(step, setup.mesh))
        programs.append(program)
        if program.compiled is None or program.bytes > chip.bytes:
            break
    return programs
