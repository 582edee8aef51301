"""Compile pure functions for a mesh, once for each shape that they are called with."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax.sharding import Mesh

from jaxrl_llm import _by_name
from jaxrl_llm.models import Config, layout
from jaxrl_llm.models.kernels import graphs

S = TypeVar("S")
_TINY = 100_000  # weights, as in a random model for trying out a reward or a method
# On a CPU these halve the time of compiling, and make the program up to a fifth slower.
_QUICKLY = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}


def _options_for(models: Sequence[Any], device: Any) -> dict[str, Any]:
    """Tiny language models take far longer to compile than to run, so they are optimised less.

    Other versions of XLA have other options. Any that `XLA_FLAGS` names are left alone.
    """
    configs = [getattr(model, "config", None) for model in models if model is not None]
    are_tiny = all(isinstance(x, Config) and x.active_weights <= _TINY for x in configs)
    if not (are_tiny and device.platform == "cpu" and jaxlib.__version__.startswith("0.10.")):
        return {}
    return {name: x for name, x in _QUICKLY.items() if name not in os.environ.get("XLA_FLAGS", "")}


class Compiler(Generic[S]):
    """Runs functions `f(setup, *args)` on a mesh.

    `setup` is the pytree of what stays the same from call to call, such as a model's weights. A
    subclass says what it is: a policy in `PolicyCompiler`, and a run's `Setup` in `RunCompiler`.
    Compilers that are given the same `programs` share what they have compiled.
    """

    def __init__(self, setup: S, programs: dict[Any, Any] | None = None) -> None:
        self.setup = setup
        self.numbers: dict[str, Any] = {}  # a method's, which its programs take as arguments
        self._programs = {} if programs is None else programs

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the programs run on. It is None only if a subclass has its `shardings`."""
        raise NotImplementedError

    @property
    def models(self) -> Sequence[Any]:
        """The policies in the setup, each of which may be None."""
        return [self.setup]

    def tracing(self, setup: S) -> contextlib.AbstractContextManager[Any]:
        """The context in which a function is traced."""
        raise NotImplementedError

    def compiling(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """The context in which the program `name` is compiled."""
        return contextlib.nullcontext()

    def program(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What is compiled: a function of the numbers, the setup and the arguments."""

        def traced(numbers: Any, setup: S, *args: Any) -> Any:
            with self.tracing(setup):
                return function(setup, *args)

        return traced

    def shardings(self, tree: Any) -> Any:
        """Where the arrays of the setup, an argument or a result belong."""
        assert self.mesh is not None
        return layout.shardings(tree, self.mesh)

    def traced(
        self,
        function: Callable[..., Any],
        *args: Any,
        donate: bool = False,
        keep_unused: bool = False,
    ) -> Any:
        """Trace `function` for arguments, or shapes, like these. `donate` gives up `args[0]`.

        With `keep_unused`, the program's memory includes the arguments that it never reads, which
        is what `plan` needs. A run must not set it, since JAX 0.12 never frees such a program.
        """
        program, mesh = self.program(function), self.mesh
        program.__name__ = _by_name.name_of(function)  # for profiles
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)),
            (self.numbers, self.setup, *args),
        )
        if mesh is not None and mesh.size > 1:
            program = jax.jit(program)  # so that it is traced once, for its shapes and for itself
            results = jax.eval_shape(program, *shapes)
        else:
            results = 0  # on one device, every result lies as a plain number does
        jitted = jax.jit(
            program,
            in_shardings=tuple(map(self.shardings, shapes)),
            out_shardings=self.shardings(results),
            donate_argnums=(2,) if donate else (),
            keep_unused=keep_unused,
        )
        return jitted.trace(*shapes)

    def compile(
        self, function: Callable[..., Any], *args: Any, donate: bool = False
    ) -> Callable[..., Any]:
        """The compiled program for arguments like these, which it takes as `program` does."""
        traced, device = self.traced(function, *args, donate=donate), jax.local_devices()[0]
        return graphs.compiled(traced, device, **_options_for(self.models, device))

    def __call__(
        self, name: str, function: Callable[..., Any], *args: Any, donate: bool = False
    ) -> Any:
        """Call `function`, which `name` must identify.

        Names that start with an underscore are quick to compile, and a run does not announce them.
        """
        leaves, structure = jax.tree.flatten((self.setup, args))
        key = name, structure, tuple(map(np.shape, leaves))
        if key not in self._programs:
            with self.compiling(name):
                self._programs[key] = self.compile(function, *args, donate=donate)
        return self._programs[key](self.numbers, self.setup, *args)
