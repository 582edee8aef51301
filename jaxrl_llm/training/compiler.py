"""Compile the pure parts of a step, for one run or for many lanes at once."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_llm import _by_name
from jaxrl_llm.method import Method, configure
from jaxrl_llm.models import layout
from jaxrl_llm.training.grid import Program
from jaxrl_llm.training.progress import Progress
from jaxrl_llm.training.settings import Settings


class Compiler:
    """Runs functions `f(method, shared, *args)` for one run, compiling each once per shape.

    `shared` is read-only: the starting policy, and the task if it is on the device.
    """

    def __init__(self, method: Method, settings: Settings, progress: Progress) -> None:
        self.method, self.settings, self._progress = method, settings, progress
        self._numbers: dict[str, np.ndarray] = {}
        self._compiled: dict[Any, Any] = {}

    def check_rewards(self, lowest: Any, highest: Any) -> None:
        """Refuse rewards outside the method's range."""
        self.method._check_rewards(lowest, highest)

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` with the swept numbers, of which one run has none, in the method's place."""
        return lambda numbers, *args: function(self.method, *args)

    def shardings(self, tree: Any, shared: bool = False) -> Any:
        """Where the arrays of an argument or a result belong."""
        return layout.shardings(tree, self.settings.mesh)

    def _context(self) -> Any:
        """Lets `layout` see the mesh while a function is traced."""
        return jax.sharding.use_abstract_mesh(self.settings.mesh.abstract_mesh)

    def compile(
        self, name: str, function: Callable[..., Any], shared: Any, *args: Any, donate: bool = False
    ) -> Any:
        """Compile `function` for arguments, or shapes, like these. `donate` gives up `args[0]`.

        Names that start with an underscore are quick to compile and are not announced.
        """
        bound, every = self.bind(function), (self._numbers, shared, *args)
        bound.__name__ = _by_name.name_of(function)  # for profiles
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)), every
        )
        splits_weights = self.settings.mesh.size > self.settings.mesh.shape["data"]
        with self._progress.compiling(name), self._context():
            jitted = jax.jit(
                bound,
                in_shardings=tuple(self.shardings(x, i == 1) for i, x in enumerate(shapes)),
                out_shardings=self.shardings(
                    jax.eval_shape(bound, *shapes) if splits_weights else 0
                ),
                donate_argnums=(2,) if donate else (),
                keep_unused=True,
            )
            return jitted.lower(*shapes).compile()

    def __call__(
        self, name: str, function: Callable[..., Any], shared: Any, *args: Any, donate: bool = False
    ) -> Any:
        """Call `function`, which `name` must identify."""
        leaves, structure = jax.tree.flatten((shared, args))
        key = name, structure, tuple(map(np.shape, leaves))
        if key not in self._compiled:
            self._compiled[key] = self.compile(name, function, shared, *args, donate=donate)
        return self._compiled[key](self._numbers, shared, *args)


class LaneCompiler(Compiler):
    """Runs the same functions with a first axis of lanes on `args`, spread over `devices`.

    The method is built inside the `vmap`, from each lane's numbers.
    """

    def __init__(self, program: Program, progress: Progress) -> None:
        super().__init__(program.example, program.settings, progress)
        self._build = partial(configure, program.recipe, **program.fixed)
        self.spread(jax.local_devices()[:1])
        self._lanes: Sequence[Mapping[str, float]] = ()

    def spread(self, devices: Sequence[Any]) -> None:
        """Choose the devices, before anything is compiled. Their number must divide the lanes'."""
        self._mesh = Mesh(np.array(devices), "lanes")

    def shardings(self, tree: Any, shared: bool = False) -> Any:
        return NamedSharding(self._mesh, PartitionSpec() if shared else PartitionSpec("lanes"))

    def _context(self) -> Any:
        return contextlib.nullcontext()

    def load(self, lanes: Sequence[Mapping[str, float]]) -> None:
        """Give each lane its numbers. As many lanes as before reuse the compiled programs."""
        self._lanes = lanes
        self._numbers = {name: np.array([x[name] for x in lanes], np.float32) for name in lanes[0]}

    def check_rewards(self, lowest: Any, highest: Any) -> None:
        if self.method.reward_range is not None:
            for lane, *extremes in zip(self._lanes, lowest, highest, strict=True):
                self._build(**lane)._check_rewards(*extremes)

    def vmapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def lanes(numbers: Any, shared: Any, *args: Any) -> Any:
            def lane(numbers: Any, *args: Any) -> Any:
                return function(self._build(**numbers), shared, *args)

            return jax.vmap(lane)(numbers, *args)

        return lanes

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def spread(numbers: Any, shared: Any, *args: Any) -> Any:
            own = PartitionSpec("lanes")
            return jax.shard_map(
                self.vmapped(function),
                mesh=self._mesh,
                in_specs=(own, PartitionSpec(), *[own] * len(args)),
                out_specs=own,
                check_vma=False,
            )(numbers, shared, *args)

        return spread
