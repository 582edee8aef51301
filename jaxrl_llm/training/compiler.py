"""Compile the pure parts of a step, and say so while it happens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from jaxrl_llm.method import Method
from jaxrl_llm.training.progress import Progress
from jaxrl_llm.training.settings import Settings


class Compiler:
    """Runs functions `f(method, shared, *args)` for one run, compiling each once per shape.

    `shared` is read-only: the starting policy, or the task too.
    """

    def __init__(self, method: Method, settings: Settings, progress: Progress) -> None:
        self.method, self.settings, self._progress = method, settings, progress
        self._compiled: dict[Any, Any] = {}

    def check_rewards(self, lowest: Any, highest: Any) -> None:
        """Refuse rewards outside the method's range."""
        self.method._check_rewards(lowest, highest)

    def _jit(self, function: Callable[..., Any], donate: bool) -> Any:
        return jax.jit(
            partial(function, self.method),
            in_shardings=self.settings.replicated,
            out_shardings=self.settings.replicated,
            donate_argnums=(1,) if donate else (),
        )

    def __call__(
        self, name: str, function: Callable[..., Any], *args: Any, donate: bool = False
    ) -> Any:
        """Call `function`, which `name` must identify. `donate` gives up the first of its `args`.

        Names that start with an underscore are quick to compile and are not announced.
        """
        leaves, structure = jax.tree.flatten(args)
        key = name, structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        if key not in self._compiled:
            with self._progress.compiling(name):
                self._compiled[key] = self._jit(function, donate).lower(*args).compile()
        return self._compiled[key](*args)
