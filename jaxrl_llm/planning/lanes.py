"""Share the devices among a sweep's lanes: the mesh of one lane, and how many train at once.

The devices are cut into parts, each with the mesh of one lane. A part trains as many lanes at once
as fit in its memory, and the other lanes follow in further batches.
"""

import bisect
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from jaxrl_llm.errors import require
from jaxrl_llm.planning import estimates
from jaxrl_llm.planning.chips import Chip
from jaxrl_llm.planning.estimates import Layout
from jaxrl_llm.planning.mesh_choice import Hardware
from jaxrl_llm.planning.programs import Step
from jaxrl_llm.planning.timing import SPREAD, Clock, Lengths
from jaxrl_llm.policies import LanguageModel
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.tasks.columns import NamedColumns


class Batching(NamedTuple):
    """How the lanes of one compiled program are trained."""

    width: int  # lanes at once, over all the devices
    on_a_part: int
    batches: int

    @classmethod
    def of(
        cls, lanes: int, parts: int, hosts: int, fitting: int, max_lanes: int | None
    ) -> "Batching":
        """The fewest equal batches, if a part has room for `fitting` lanes."""
        teams = min(parts, hosts)  # of hosts that train lanes of their own
        require(
            (max_lanes or teams) >= teams,
            f"All {hosts} hosts need a lane to train, so max_lanes must be at least {teams}.",
        )
        most = max_lanes or lanes * parts
        used = teams * min(parts // teams, math.ceil(lanes / teams), most // teams)
        batches = math.ceil(lanes / (used * min(fitting, most // used)))
        width = used * math.ceil(lanes / (batches * used))
        return cls(width, width // parts_used(width, parts, teams), batches)


def parts_used(width: int, parts: int, teams: int) -> int:
    """The most parts that can share `width` lanes equally, with as many from each team of hosts."""
    if width % teams or parts % teams:
        return math.gcd(width, parts)
    return max(n for n in range(teams, parts + 1, teams) if width % n == 0)


def peak(step: Step, setup: Layout, chip: Chip, lanes: int = 1) -> float:
    """The most bytes on a chip, when so many lanes train on its part."""
    return max(estimates.memory(step, setup, chip, lanes).values())


def fitting(step: Step, setup: Layout, chip: Chip, room: float, most: int) -> int:
    """How many lanes, up to `most`, fit on a part whose chips each have `room` bytes. Maybe 0."""
    return bisect.bisect(range(1, most + 1), room, key=functools.partial(peak, step, setup, chip))


class PlannedGroup(NamedTuple):
    """Lanes that compile together, with the shapes of one lane's step."""

    group: LaneGroup
    step: Step

    @classmethod
    def of(
        cls,
        group: LaneGroup,
        policy: LanguageModel,
        objectives: int,
        teacher: LanguageModel | None,
        named: NamedColumns | None = None,
    ) -> "PlannedGroup":
        """The other arguments are those of `Step`."""
        policy = jax.eval_shape(group.with_adapters, policy)
        return cls(group, Step(group.general, policy, objectives, teacher, named, in_sweep=True))


@dataclasses.dataclass(frozen=True)
class SweepEstimate:
    """A sweep's batches and time on chips that each have `room` bytes for it."""

    groups: Sequence[PlannedGroup]
    hardware: Hardware
    room: float
    max_lanes: int | None = None
    lengths: Lengths | None = None  # by default a quarter of the limits

    @functools.cached_property
    def largest(self) -> PlannedGroup:
        """The group whose lanes need the most memory, such as that of the largest LoRA rank."""
        return max(self.groups, key=lambda x: peak(x.step, Layout({}), self.hardware.chip))

    def fits(self, setup: Layout) -> bool:
        """Whether there is room for one lane of each group."""
        return all(peak(x.step, setup, self.hardware.chip) <= self.room for x in self.groups)

    def batching(self, planned: PlannedGroup, setup: Layout) -> Batching:
        """With one lane on a part, if not even that fits."""
        chip, chips, hosts, _ = self.hardware
        lanes, parts = len(planned.group.lanes), chips // math.prod(setup.mesh.values())
        room_for = max(1, fitting(planned.step, setup, chip, self.room, lanes))
        return Batching.of(lanes, parts, hosts, room_for, self.max_lanes)

    def seconds(self, planned: PlannedGroup, setup: Layout) -> dict[str, float]:
        """The least seconds for the parts of one step of one batch."""
        chip, policy = self.hardware.chip, planned.step.policy
        limits = policy.longest_prompt, policy.max_new_tokens
        lengths = self.lengths or Lengths.checked(None, None, SPREAD, limits)
        sizes = setup.sizes(chip, self.batching(planned, setup).on_a_part)
        return Clock(planned.step, chip, sizes, lengths).seconds()

    def all_seconds(self, planned: PlannedGroup, setup: Layout) -> float:
        """The least seconds for one step of all the group's lanes."""
        return self.batching(planned, setup).batches * sum(self.seconds(planned, setup).values())

    def choice(self, given: Layout) -> Layout:
        """The layout for a sweep that was given no mesh. Any sizes of batches in `given` stay.

        A lane has one device if it fits there. If not, it gets the simplest mesh on which the
        sweep takes nearly the least time, or the smallest mesh if the chips' rates are not known.
        """
        alone, chip = given._replace(mesh={"data": 1}), self.hardware.chip
        if self.fits(alone):
            return alone
        meshes = [*self._meshes(given)]
        setups = [x for mesh in meshes for x in self._on_mesh(given._replace(mesh=mesh))]
        if not setups:
            return self._with_given(estimates.smallest(self.largest.step, meshes, chip, 1), given)
        if chip.has_rates:
            seconds = [self.all_seconds(self.largest, x) for x in setups]
            pairs = zip(setups, seconds, strict=True)
            setups = [x for x, time in pairs if time <= estimates.NEAR_TIE * min(seconds)]
            return min(setups, key=lambda x: estimates.complexity(x.mesh))
        return min(setups, key=lambda x: (math.prod(x.mesh.values()), estimates.complexity(x.mesh)))

    @property
    def _prompts(self) -> int:
        """What divides the number of prompts in every group."""
        return math.gcd(*(x.step.method.prompts for x in self.groups))

    def _meshes(self, given: Layout) -> Iterator[dict[str, int]]:
        """Every mesh that a lane could have, from the smallest."""
        _, chips, hosts, slices = self.hardware
        prompts = math.gcd(self._prompts, given.sample_batch or 0)
        for size in estimates.divisors(chips)[::-1]:
            parts = chips // size
            if size == chips or min(parts, hosts) <= (self.max_lanes or hosts):
                for mesh in estimates.meshes(self.largest.step.configs, size, prompts, hosts=1):
                    if parts * mesh["data"] * mesh["fsdp"] % slices == 0:
                        yield mesh

    def _on_mesh(self, given: Layout) -> list[Layout]:
        """`given` if it fits, or else one with smaller batches if that does."""
        if self.fits(given):
            return [given]
        step, chip = self.largest.step, self.hardware.chip
        found = [*estimates.fitting(step, given.mesh, chip, 1, self.room)]
        return [x for x in (self._with_given(y, given) for y in found[-1:]) if self.fits(x)]

    def _with_given(self, found: Layout, given: Layout) -> Layout:
        sample_batch = found.sample_batch and math.gcd(found.sample_batch, self._prompts)
        return Layout(
            found.mesh, given.micro_batch or found.micro_batch, given.sample_batch or sample_batch
        )
