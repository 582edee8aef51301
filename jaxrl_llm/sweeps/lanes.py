"""A run's compiler, for many lanes at once. Arrays gain a first axis of lanes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_llm import hosts
from jaxrl_llm.errors import require
from jaxrl_llm.method import Method
from jaxrl_llm.policies import LanguageModel
from jaxrl_llm.recipes import configure
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.run.lane_groups import Lane, LaneGroup
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.sampling import generate
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State

_TEMPERATURE = "policy.temperature"  # a name that no method's parameter can have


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


def _mesh(width: int) -> Mesh:
    """As many devices as can share `width` lanes equally, with the same number from each host."""
    require(
        width % hosts.count() == 0,
        f"This sweep was started with {width} lanes at once, which {hosts.count()} hosts cannot "
        "share equally. Resume it on as many hosts as before.",
    )
    each = width // hosts.count()
    used = max(n for n in range(1, jax.local_device_count() + 1) if each % n == 0)
    by_host = [[x for x in jax.devices() if x.process_index == i] for i in range(hosts.count())]
    return Mesh(np.array([x for own in by_host for x in own[:used]]), "lanes")


class LaneCompiler(RunCompiler):
    """Builds each lane's method from its numbers inside a `vmap`, and spreads lanes on devices."""

    progress: Progress

    def __init__(
        self, setup: Setup, progress: Progress, program: LaneGroup, width: int | None = None
    ) -> None:
        super().__init__(setup, progress)
        self._build = partial(configure, program.recipe, **program.fixed)
        self._methods: dict[tuple[int, ...], Method] = {}
        self._mesh = _mesh(width or hosts.count())

    def load(self, lanes: Sequence[Lane]) -> None:
        """Set each lane's swept numbers. With the same number of lanes, nothing recompiles."""
        each = [swept_numbers(lane) for lane in lanes]
        self.swept = {name: np.array([x[name] for x in each], np.float32) for name in each[0]}
        self.swept = self._spread(self.swept)
        distinct = {repr(x.numbers): x.numbers for x in lanes}  # a setting's seeds share its method
        built = {key: self._build(**numbers) for key, numbers in distinct.items()}
        self._methods = {(i,): built[repr(lane.numbers)] for i, lane in enumerate(lanes)}

    def methods(self) -> dict[tuple[int, ...], Method]:
        return self._methods

    def shardings(self, tree: Any) -> Any:
        shared = isinstance(tree, Setup)
        return NamedSharding(self._mesh, PartitionSpec() if shared else PartitionSpec("lanes"))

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
        place = self.shardings(None)

        def spread(x: Any) -> Any:
            if isinstance(x, jax.Array):
                return jax.device_put(x, place)
            return jax.make_array_from_callback(x.shape, place, x.__getitem__)

        return jax.tree.map(spread, tree)

    def _readable(self, result: Any) -> Any:
        if isinstance(result, generate.SamplerState):
            return result
        if not isinstance(result, State):
            return hosts.whole(result)
        counters = {name: getattr(result, name) for name in ("seed", "step", "position")}
        return result._replace(**jax.device_put(counters, self.shardings(self.setup)))

    def vmapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def lanes(swept: Any, setup: Setup, *args: Any) -> Any:
            def lane(numbers: Any, *args: Any) -> Any:
                own = {name: x for name, x in numbers.items() if name != _TEMPERATURE}
                models = _at_temperature(setup, numbers.get(_TEMPERATURE))
                return function(models.replace(method=self._build(**own)), *args)

            return jax.vmap(lane)(swept, *args)

        return lanes

    def program(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def spread(swept: Any, setup: Setup, *args: Any) -> Any:
            own = PartitionSpec("lanes")
            return jax.shard_map(
                self.vmapped(function),
                mesh=self._mesh,
                in_specs=(own, PartitionSpec(), *[own] * len(args)),
                out_specs=own,
                check_vma=False,
            )(swept, setup, *args)

        return spread
