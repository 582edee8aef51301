"""A run's compiler and record, for many lanes at once. Arrays gain a first axis of lanes."""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_llm import hosts
from jaxrl_llm.errors import require
from jaxrl_llm.method import Method
from jaxrl_llm.recipes import configure
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.run.folder import Folder
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.run.record import Record
from jaxrl_llm.sampling import generate
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State
from jaxrl_llm.storage.formats import replace_file, writing
from jaxrl_llm.storage.paths import AnyPath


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

    def load(self, lanes: Sequence[Mapping[str, float]]) -> None:
        """Set each lane's swept numbers. With the same number of lanes, nothing recompiles."""
        self.swept = {name: np.array([x[name] for x in lanes], np.float32) for name in lanes[0]}
        self.swept = self._spread(self.swept)
        distinct = {repr(lane): lane for lane in lanes}  # the seeds of a setting share its method
        built = {key: self._build(**lane) for key, lane in distinct.items()}
        self._methods = {(i,): built[repr(lane)] for i, lane in enumerate(lanes)}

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
                return function(setup.replace(method=self._build(**numbers)), *args)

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


class LaneRecord(Record):
    """Keeps the metrics `[lanes, steps]` in one file, which is written with each checkpoint.

    In a fork, they begin after the step `first`.
    """

    def __init__(
        self, path: AnyPath | None, folder: Folder | None, progress: Progress, first: int = 0
    ) -> None:
        super().__init__(path, folder, progress)
        self._first = first

    def begin_after_first(self) -> None:
        """Count the steps before a fork as done. The sweep keeps that checkpoint itself."""
        self.step = self.saved_step = self._first

    def reopen_logs(self, path: AnyPath) -> None:
        if self.saved_step:
            self.progress.say(f"Resuming these lanes after step {self.saved_step}.")
            with np.load(io.BytesIO((path / "metrics.npz").read_bytes())) as saved:
                count = self.saved_step - self._first
                self.parts = [{name: x[:, :count] for name, x in saved.items()}]

    def before_checkpoint(self, path: AnyPath) -> None:
        if self.folder:
            self.folder.output.require_held()
            np.savez(buffer := io.BytesIO(), **self.metrics())
            with writing(path):
                path.mkdir(parents=True, exist_ok=True)
            replace_file(path / "metrics.npz", buffer.getvalue())
