"""The compiler of a run, whose functions take the run's `Setup`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.sharding import Mesh

from jaxrl_llm import hosts
from jaxrl_llm.method import Method
from jaxrl_llm.models import frozen, layout
from jaxrl_llm.rollouts.timing import Observer
from jaxrl_llm.sampling.compiler import Compiler
from jaxrl_llm.step.numbers import numbers_of, with_numbers
from jaxrl_llm.step.setup import Setup, on_mesh


class RunCompiler(Compiler[Setup]):
    """Runs functions `f(setup, *args)` for one run. A sweep's subclass runs them for many lanes."""

    lanes: tuple[int, ...] = ()  # the shape that a sweep puts before each array's own

    def __init__(self, setup: Setup, progress: Observer) -> None:
        super().__init__(setup)
        self.progress, self.numbers = progress, numbers_of(setup.method)

    @property
    def mesh(self) -> Mesh | None:
        return self.setup.sizes.mesh

    @property
    def models(self) -> Sequence[Any]:
        return self.setup.policy, self.setup.teacher

    def tracing(self, setup: Setup) -> contextlib.AbstractContextManager[Any]:
        return on_mesh(setup)

    def program(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def traced(numbers: Any, setup: Setup, *args: Any) -> Any:
            with self.tracing(setup):
                return function(setup.replace(method=with_numbers(setup.method, numbers)), *args)

        return traced

    @contextlib.contextmanager
    def compiling(self, name: str) -> Iterator[None]:
        with self.progress.compiling(name):
            yield
            hosts.meet()

    def methods(self) -> dict[tuple[int, ...], Method]:
        """Each lane's method, by the lane's index. A single run has the one index `()`."""
        return {(): self.setup.method}

    def elsewhere(self, setup: Setup) -> "RunCompiler":
        """A compiler of the same lanes, for a setup on other devices."""
        return RunCompiler(setup, self.progress)

    def place_setup(self) -> None:
        """Put the setup's arrays on their devices once, and not at every call."""
        self.setup = frozen.follow(self.setup, layout.put(self.setup, self.shardings(self.setup)))
