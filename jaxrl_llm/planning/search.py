"""Try layouts for `plan`, from the one that is estimated to be best, until one fits."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_llm.models import layout
from jaxrl_llm.planning import estimates, footprint
from jaxrl_llm.planning.chips import Topology
from jaxrl_llm.planning.estimates import Layout
from jaxrl_llm.planning.lanes import Batching, PlannedGroup, SweepEstimate
from jaxrl_llm.planning.mesh_choice import Hardware
from jaxrl_llm.planning.programs import MakeCompiler, Program, Step
from jaxrl_llm.planning.result import Plan
from jaxrl_llm.planning.timing import Clock, Lengths
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.settings import LaneLimits
from jaxrl_llm.step.sizes import check_shares

_MARGINS = (estimates.MARGIN, 0.65, 0.45)  # of a chip's memory, for each estimate in turn


@dataclasses.dataclass(frozen=True)
class Search:
    """Plans for `chips`. Memory comes from their compiler if there are `devices` to compile for."""

    chips: Topology
    devices: Sequence[Any] | None
    given: Layout  # whose mesh may be empty
    lengths: Lengths
    steps: int | None
    progress: Progress

    def for_run(self, step: Step) -> list[Plan]:
        (_, chip, count), hosts, given = self.chips, self.chips.hosts, self.given

        def seconds(setup: Layout) -> dict[str, float]:
            return Clock(step, chip, setup.sizes(chip), self.lengths).seconds()

        def attempt(setup: Layout) -> Plan:
            times = seconds(setup)
            hours = self._hours(sum(times.values()))
            return dataclasses.replace(self._memory(step, setup), seconds=times, hours=hours)

        tried = [attempt(given)] if given.mesh else []
        meshes = [*estimates.meshes(step.configs, count, step.method.prompts, hosts)]
        for margin in _MARGINS:
            if tried and tried[-1].fits:
                break
            room = margin * chip.bytes
            best = estimates.best(
                step, meshes, chip, hosts, room, lambda x: sum(seconds(x).values())
            )
            if meshes and not (best or tried):
                best = estimates.smallest(step, meshes, chip, hosts)
            if best:
                if not given.mesh:
                    sample = given.sample_batch or best.sample_batch
                    check_shares(step.method.prompts, sample, best.mesh, hosts)
                    best = Layout(best.mesh, given.micro_batch or best.micro_batch, sample)
                if best not in [(x.mesh, x.micro_batch, x.sample_batch) for x in tried]:
                    tried.append(attempt(best))
        return tried

    def for_sweep(
        self, groups: Sequence[PlannedGroup], limits: LaneLimits, make: Callable[..., RunCompiler]
    ) -> list[Plan]:
        """First what `sweep` would do with these settings. `make` is a sweep's compiler."""
        chip, tried, seen = self.chips.chip, list[Plan](), []
        hardware = Hardware(chip, self.chips.chips, self.chips.hosts, slices=1)
        most = estimates.MARGIN * chip.bytes if limits.memory_gb is None else limits.memory_gb * 1e9
        for margin in (estimates.MARGIN, *_MARGINS):  # a given mesh has the first try to itself
            room = most * margin / estimates.MARGIN
            estimate = SweepEstimate(groups, hardware, room, limits.max_lanes, self.lengths)
            setup = self.given
            if not setup.mesh or (tried and not estimate.fits(setup)):
                setup = estimate.choice(setup)
            if tried and not estimate.fits(setup):
                break
            batching = estimate.batching(estimate.largest, setup)
            if (setup, batching) not in seen:
                seen.append((setup, batching))
                found = self._of_sweep(estimate, setup, batching, make)
                max_lanes = limits.max_lanes if margin == estimates.MARGIN else batching.width
                limit = found.limit if limits.memory_gb is None else min(found.limit, most)
                fits = found.fits and max(found.memory.values()) <= limit
                tried.append(
                    dataclasses.replace(found, max_lanes=max_lanes, limit=limit, fits=fits)
                )
            if tried[-1].fits:
                break
        return tried

    def _of_sweep(
        self,
        estimate: SweepEstimate,
        setup: Layout,
        batching: Batching,
        make: Callable[..., RunCompiler],
    ) -> Plan:
        largest, groups = estimate.largest, estimate.groups
        compiler = functools.partial(make, program=largest.group, width=batching.width)
        found = self._memory(largest.step, setup, batching.on_a_part, compiler)
        each = [estimate.batching(x, setup) for x in groups]
        return dataclasses.replace(
            found,
            seconds=estimate.seconds(largest, setup),
            hours=self._hours(sum(estimate.all_seconds(x, setup) for x in groups)),
            lanes=sum(len(x.group.lanes) for x in groups),
            lanes_at_once=batching.width,
            batches=sum(x.batches for x in each),
            _groups=[_described(*pair, setup) for pair in zip(groups, each, strict=True)],
        )

    def _hours(self, seconds: float) -> float | None:
        return None if self.steps is None else self.steps * seconds / 3600

    def _memory(
        self, step: Step, setup: Layout, lanes: int = 1, make: MakeCompiler = RunCompiler
    ) -> Plan:
        """A plan with no times, for so many lanes on a chip."""
        chip, programs = self.chips.chip, list[Program]()
        state = lanes * footprint.on_a_chip(step.state, setup.mesh)
        state += footprint.on_a_chip(step.setup, setup.mesh)
        if self.devices is None:
            memory = estimates.memory(step, setup, chip, lanes)
        else:
            self.progress.say(f"Trying {setup}")
            if state < chip.bytes:
                programs = self._compiled(step, setup, lanes, make)
            memory = {program.name: program.bytes for program in programs}
        fits = max([state, *memory.values()]) <= chip.bytes
        fits &= all(program.compiled is not None for program in programs)
        return Plan(*setup, chip.bytes, state, memory, fits, programs, bool(self.devices))

    def _compiled(self, step: Step, setup: Layout, lanes: int, make: MakeCompiler) -> list[Program]:
        """The step's programs, up to the first that does not fit."""
        assert self.devices is not None
        chip, programs = self.chips.chip, []
        on_devices = layout.in_parts if step.in_sweep else layout.make_mesh
        sizes = dataclasses.replace(setup.sizes(chip), mesh=on_devices(setup.mesh, self.devices))
        for_lag = lanes * footprint.for_lag(step, setup.mesh)
        for program in step.programs(sizes, self.progress, make):
            for_carry = lanes * footprint.for_carry(step, sizes, setup.mesh, program.name)
            programs.append(program._replace(bytes=program.bytes + for_lag + for_carry))
            if program.compiled is None or programs[-1].bytes > chip.bytes:
                break
        return programs


def _described(planned: PlannedGroup, batching: Batching, setup: Layout) -> str:
    """Such as "lora_rank=8: 12 lanes in 2 batches of 6, with 3 on each part of 4 devices"."""
    label = ", ".join(f"{name}={x}" for name, x in planned.group.label.items())
    lanes, size = len(planned.group.lanes), math.prod(setup.mesh.values())
    parts = batching.width // batching.on_a_part
    return (
        f"{label and label + ': '}{lanes} {'lane' if lanes == 1 else 'lanes'} in "
        f"{batching.batches} {'batch' if batching.batches == 1 else 'batches'} of "
        f"{batching.width}, with {batching.on_a_part} on "
        f"{'one part' if parts == 1 else f'each of {parts} parts'} of "
        f"{size} {'device' if size == 1 else 'devices'}."
    )
