"""Search the layouts for one that is estimated to fit in memory and to be quick."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxrl_llm.errors import InputError
from jaxrl_llm.models import Config, layout
from jaxrl_llm.planning.chips import Chip
from jaxrl_llm.planning.footprint import Footprint, abstract_mesh
from jaxrl_llm.planning.programs import Step
from jaxrl_llm.step import carry
from jaxrl_llm.step.sizes import Sizes, Target

# The share of a chip's memory that an estimate may fill. The rest is for what no program's own
# figure includes, such as held-out sampling and the gaps between arrays.
MARGIN = 0.9
# Communication is the least certain part of a time, so a mesh with more must win by more than this.
NEAR_TIE = 1.1
_MOST_TOKENS = 32_768  # in a row, unless a response needs more. More gain no speed


class Layout(NamedTuple):
    mesh: dict[str, int]
    micro_batch: int | None = None
    sample_batch: int | None = None

    def __str__(self) -> str:
        sizes = {"micro-batch": self.micro_batch, "sample-batch": self.sample_batch}
        flags = "".join(f" --{name} {size}" for name, size in sizes.items() if size)
        return f"--mesh {layout.written(self.mesh)}{flags}"

    def sizes(self, chip: Chip, lanes: int = 1) -> Sizes:
        """This set-up as the step takes it, for chips of the kind given."""
        target = Target(chip.platform, chip.bytes)
        mesh = abstract_mesh(self.mesh)
        return Sizes(self.micro_batch, self.sample_batch, mesh, target=target, lanes=lanes)


def divisors(n: int) -> list[int]:
    return [d for d in range(n, 0, -1) if n % d == 0]


def meshes(
    configs: Sequence[Config], chips: int, prompts: int | None, hosts: int
) -> Iterator[dict[str, int]]:
    """Every mesh of so many `chips` that divides the models, and the `prompts` if given."""
    for sizes in itertools.product(divisors(chips), repeat=3):
        if chips % math.prod(sizes) == 0:
            mesh = dict(zip(layout.AXES, (chips // math.prod(sizes), *sizes), strict=True))
            try:
                for config in configs:
                    layout.check(config, mesh)
            except InputError:
                continue
            if prompts is None or prompts % math.lcm(layout.batch_shards(mesh), hosts) == 0:
                yield mesh


def memory(step: Step, setup: Layout, chip: Chip, lanes: int = 1) -> dict[str, float]:
    """The bytes on a chip while each of the step's programs runs, the state included.

    In a sweep, so many `lanes` share the chip.
    """
    footprint, sizes = Footprint(step, setup.mesh, chip, lanes), setup.sizes(chip, lanes)
    return {"sampler": footprint.sampler(sizes)} | footprint.stages(sizes)


def fitting(
    step: Step, mesh: dict[str, int], chip: Chip, hosts: int, room: float
) -> Iterator[Layout]:
    """Yield a layout for each micro-batch that fits, with the largest sample batch that fits."""
    prompts, footprint = carry.groups_at_once(step.setup), Footprint(step, mesh, chip)
    multiple = math.lcm(layout.batch_shards(mesh), hosts)
    for sample in (n for n in divisors(prompts) if n % multiple == 0):
        setup = Layout(mesh, 1, None if sample == prompts else sample)
        if footprint.sampler(setup.sizes(chip)) < room:
            break
    else:
        return
    groups, group, _ = step.shape(step.minibatches)
    rows: set[int] = set()
    for micro in divisors(max(1, groups * group // layout.batch_shards(mesh)))[::-1]:
        setup = setup._replace(micro_batch=micro)
        row = step.row_length(setup.sizes(chip), step.minibatches)
        if micro > 1 and row > _MOST_TOKENS:
            return
        # A longer row may fit where a shorter one does not, as its backward pass recomputes more.
        if row not in rows and max(footprint.stages(setup.sizes(chip)).values()) < room:
            rows.add(row)
            yield setup


def smallest(step: Step, meshes: Iterable[dict[str, int]], chip: Chip, hosts: int) -> Layout:
    """The set-up with the smallest batches, on the mesh where those need the least memory."""
    setups = (Layout(x, 1, math.lcm(layout.batch_shards(x), hosts)) for x in meshes)
    return min(setups, key=lambda setup: max(memory(step, setup, chip).values()))


def complexity(mesh: dict[str, int]) -> tuple[int, ...]:
    """Orders meshes from the simplest, by the axes that communicate most often."""
    return tuple(mesh.get(axis, 1) for axis in ("tensor", "expert", "fsdp"))


def best(
    step: Step,
    meshes: Iterable[dict[str, int]],
    chip: Chip,
    hosts: int,
    room: float,
    seconds: Callable[[Layout], float],
) -> Layout | None:
    """The simplest set-up within `room` bytes that takes nearly the fewest `seconds`.

    A chip whose rates are not known is not timed. It gets the simplest mesh that fits, with the
    largest batches.
    """
    setups = [setup for mesh in meshes for setup in fitting(step, mesh, chip, hosts, room)]
    if not setups:
        return None
    if not chip.has_rates:
        return min(setups[::-1], key=lambda setup: complexity(setup.mesh))
    timed = sorted(((seconds(setup), setup) for setup in setups), key=lambda pair: pair[0])
    tied = [setup for time, setup in timed if time <= NEAR_TIE * timed[0][0]]
    return min(tied, key=lambda setup: complexity(setup.mesh))
