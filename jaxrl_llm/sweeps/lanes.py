"""A run's compiler, for many lanes at once. Arrays gain a first axis of lanes."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrl_llm import hosts
from jaxrl_llm.method import Method
from jaxrl_llm.models import frozen, layout
from jaxrl_llm.planning.lanes import parts_used
from jaxrl_llm.policies import LanguageModel
from jaxrl_llm.recipes import configure
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.run.lane_groups import Lane, LaneGroup
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.sampling import generate
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State

_TEMPERATURE = "policy.temperature"  # a name that no method's parameter can have
_COPIES = "copies"  # a mesh axis over which nothing is spread


def swept_numbers(lane: Lane) -> dict[str, Any]:
    """All the numbers that a lane's program takes as arguments."""
    return lane.numbers | ({} if lane.temperature is None else {_TEMPERATURE: lane.temperature})


def _at_temperature(setup: Setup, temperature: Any) -> Setup:
    """The setup with a lane's temperature, at which a teacher is scored too."""
    if temperature is None:
        return setup
    teacher = setup.teacher
    if isinstance(teacher, LanguageModel):
        teacher = teacher.replace(temperature=temperature)
    return setup.replace(policy=setup.policy.replace(temperature=temperature), teacher=teacher)


def _mesh(every: Mesh, width: int) -> Mesh:
    """As many of the parts of `every` as can share `width` lanes equally.

    Each host must take part. If the lanes are too few for that, several parts train the same ones.
    """
    parts = every.devices
    by_host = collections.defaultdict(list)
    for part in parts:
        by_host[frozenset(x.process_index for x in part.flat)].append(part)
    used, teams = parts_used(width, len(parts), len(by_host)), len(by_host)
    names: tuple[str, ...] = (layout.LANES,)
    if used % teams or len(parts) % teams:
        grid, names = parts.reshape(used, -1, *parts.shape[1:]), (*names, _COPIES)
    else:
        grid = np.array([x for own in by_host.values() for x in own[: used // teams]])
    if parts[0].size == 1:
        return Mesh(grid.reshape(grid.shape[: len(names)]), names)
    return Mesh(grid, (*names, *layout.AXES), (AxisType.Auto,) * grid.ndim)


class LaneCompiler(RunCompiler):
    """Builds each lane's method from its numbers inside a `vmap`, and spreads lanes on devices.

    The mesh of `setup.sizes` has all the parts of the devices, as `layout.in_parts` makes it. The
    models in `setup` are held once by each part, for all of its lanes. If a part is one device, it
    runs its lanes without ever waiting for another. Larger parts run as one sharded program.
    """

    progress: Progress

    def __init__(
        self, setup: Setup, progress: Progress, program: LaneGroup, width: int | None = None
    ) -> None:
        self.parts = setup.sizes.mesh or layout.in_parts({}, jax.devices())
        width = width or self.parts.shape[layout.LANES]
        self.lanes, self._mesh = (width,), _mesh(self.parts, width)
        self._is_sharded = layout.AXES[0] in self._mesh.shape
        sizes = dataclasses.replace(
            setup.sizes,
            mesh=self._mesh if self._is_sharded else None,
            lanes=width // self._mesh.shape[layout.LANES],
        )
        super().__init__(setup.replace(sizes=sizes), progress)
        self._build = partial(configure, program.recipe, **program.fixed)
        self._methods: dict[tuple[int, ...], Method] = {}
        self._program, self._programs_elsewhere = program, dict[Any, Any]()
        first = swept_numbers(program.lanes[0])  # which gives the shapes until lanes are loaded
        self.numbers = {name: np.array([x] * width, np.float32) for name, x in first.items()}

    def load(self, lanes: Sequence[Lane]) -> None:
        """Set each lane's swept numbers. With the same number of lanes, nothing recompiles."""
        each = [swept_numbers(lane) for lane in lanes]
        self.numbers = {name: np.array([x[name] for x in each], np.float32) for name in each[0]}
        self.numbers = self._spread(self.numbers)
        distinct = {repr(x.numbers): x.numbers for x in lanes}  # a setting's seeds share its method
        built = {key: self._build(**numbers) for key, numbers in distinct.items()}
        self._methods = {(i,): built[repr(lane.numbers)] for i, lane in enumerate(lanes)}

    def elsewhere(self, setup: Setup) -> "LaneCompiler":
        other = LaneCompiler(setup, self.progress, self._program, *self.lanes)
        other._programs, other._methods = self._programs_elsewhere, self._methods
        other.numbers = other._spread(self.numbers)
        return other

    def methods(self) -> dict[tuple[int, ...], Method]:
        return self._methods

    def shardings(self, tree: Any) -> Any:
        shared = isinstance(tree, Setup)
        if self._is_sharded:
            return (layout.shardings if shared else layout.lane_shardings)(tree, self._mesh)
        return NamedSharding(self._mesh, PartitionSpec() if shared else PartitionSpec(layout.LANES))

    def place_setup(self) -> None:
        if hosts.count() == 1 or self._mesh.size == self.parts.size:
            return super().place_setup()

        # JAX cannot move an array of several hosts to fewer devices, so its shards are picked.
        def on_used_parts(x: jax.Array, place: NamedSharding) -> jax.Array:
            own = [shard.data for shard in x.addressable_shards if shard.device in place.device_set]
            return jax.make_array_from_single_device_arrays(x.shape, place, own)

        on_all = layout.put(self.setup, layout.shardings(self.setup, self.parts))
        placed = jax.tree.map(on_used_parts, on_all, layout.shardings(self.setup, self._mesh))
        self.setup = frozen.follow(self.setup, placed)

    def __call__(
        self, name: str, function: Callable[..., Any], *args: Any, donate: bool = False
    ) -> Any:
        """Compile and call `function` for all the lanes.

        With several hosts, each lane's weights and caches stay on the host that trains it. All
        other results are made readable on every host.
        """
        if hosts.count() == 1:
            return super().__call__(name, function, *args, donate=donate)
        results = super().__call__(name, function, *self._spread(args), donate=donate)
        return jax.tree.map(
            self._readable, results, is_leaf=lambda x: isinstance(x, State | generate.SamplerState)
        )

    def _spread(self, tree: Any) -> Any:
        """Give each device its lanes of the arrays in `tree`."""

        def spread(x: Any, place: NamedSharding) -> Any:
            if isinstance(x, jax.Array):
                return jax.device_put(x, place)
            return jax.make_array_from_callback(x.shape, place, x.__getitem__)

        return jax.tree.map(spread, tree, layout.lane_shardings(tree, self._mesh))

    def _readable(self, result: Any) -> Any:
        if isinstance(result, generate.SamplerState):
            return result
        if not isinstance(result, State):
            return hosts.whole(result)
        counters = {name: getattr(result, name) for name in ("seed", "step", "position")}
        everywhere = NamedSharding(self._mesh, PartitionSpec())
        return result._replace(**jax.device_put(counters, everywhere))

    def vmapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def lanes(swept: Any, setup: Setup, *args: Any) -> Any:
            def lane(numbers: Any, *args: Any) -> Any:
                own = {name: x for name, x in numbers.items() if name != _TEMPERATURE}
                models = _at_temperature(setup, numbers.get(_TEMPERATURE))
                return function(models.replace(method=self._build(**own)), *args)

            with self.tracing(setup):
                spread_over = layout.LANES if setup.sizes.mesh else None
                return jax.vmap(lane, spmd_axis_name=spread_over)(swept, *args)

        return lanes

    def program(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._is_sharded:
            return self.vmapped(function)

        def spread(swept: Any, setup: Setup, *args: Any) -> Any:
            own = PartitionSpec(layout.LANES)
            return jax.shard_map(
                self.vmapped(function),
                mesh=self._mesh,
                in_specs=(own, PartitionSpec(), *[own] * len(args)),
                out_specs=own,
                check_vma=False,
            )(swept, setup, *args)

        return spread
