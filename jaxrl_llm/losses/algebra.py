"""What a loss is: a weighted sum of per-token terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm import _by_name
from jaxrl_llm._stats import Number, divide, is_zero
from jaxrl_llm.errors import require
from jaxrl_llm.losses.aggregation import Aggregation, token_mean


class Tally(NamedTuple):
    """A mean in the making. Tallies of micro-batches add up to the whole batch's."""

    total: Array
    tokens: Array

    @classmethod
    def of(cls, values: Array, where: Array) -> "Tally":
        return cls(jnp.where(where, values, 0).sum(dtype=float), where.sum(dtype=float))

    def mean(self) -> Array:
        return divide(self.total.sum(), self.tokens.sum())


class _Term(NamedTuple):
    function: Callable[..., Any]
    aggregation: Aggregation | None
    scale: Number


def _masked(inputs: Mapping[str, Any], mask: Array) -> dict[str, Array]:
    """Per-token inputs with 0 at masked positions, so that nothing there reaches a gradient."""
    clean = {"mask": mask}
    for name, value in inputs.items():
        x = jnp.asarray(value, float)
        if name == "advantages" and x.ndim == mask.ndim - 1:
            x = x[..., None]
        else:
            chex.assert_equal_shape([x, mask], custom_message=f"{name} must match mask")
        if name in ("advantages", "old_logp", "ref_logp"):
            x = jax.lax.stop_gradient(x)
        clean[name] = jnp.where(mask, x, 0)
    return clean


@dataclass(frozen=True, eq=False)
class Loss:
    """A sum of terms, made by the functions of `losses` and combined with `+`, `-`, `*` and `/`.

    A term with no aggregation of its own takes the first one in the sum, or else `token_mean`.
    """

    _terms: tuple[_Term, ...]
    __array_ufunc__ = None  # so that `numpy_number * loss` reaches `__rmul__`

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self._terms + other._terms) if isinstance(other, Loss) else NotImplemented

    def __mul__(self, scale: Number) -> "Loss":
        return Loss(tuple(term._replace(scale=term.scale * scale) for term in self._terms))

    __rmul__ = __mul__

    def __truediv__(self, scale: Number) -> "Loss":
        return self * (1 / scale)

    def __neg__(self) -> "Loss":
        return self * -1

    def __sub__(self, other: "Loss") -> "Loss":
        return self + -other

    @property
    def _active(self) -> list[_Term]:
        return [term for term in self._terms if not is_zero(term.scale)]

    @property
    def inputs(self) -> set[str]:
        """The names of the arrays that this loss reads. A term scaled by a plain 0 reads none."""
        return {name for term in self._active for name in _by_name.parameters(term.function)}

    def weights(
        self, mask: ArrayLike, *, norm_length: Number | None = None, axis_name: str | None = None
    ) -> list[Array]:
        """Each term's token weights. Compute them on the whole batch, then slice them with it."""
        default = next((t.aggregation for t in self._terms if t.aggregation), token_mean)
        context = {"norm_length": norm_length, "axis_name": axis_name}
        valid = jnp.asarray(mask, bool)
        return [
            term.scale * _by_name.call(term.aggregation or default, context, valid)
            for term in self._active
        ]

    def _evaluate(
        self, weights: Sequence[Array], mask: Array, inputs: Mapping[str, Any]
    ) -> tuple[Array, dict[str, Tally]]:
        """The part of the loss that these rows hold, and their metrics."""
        clean = _masked(inputs, mask)
        loss, tallies = jnp.zeros(()), {}
        for term, weight in zip(self._active, weights, strict=True):
            result = _by_name.call(term.function, clean)
            values, metrics = result if isinstance(result, tuple) else (result, {})
            require(
                jnp.shape(values) in (mask.shape, (*mask.shape[:-1], 1)),
                f"The loss term {_by_name.name_of(term.function)} returned shape "
                f"{jnp.shape(values)}. Return a value for each token, {mask.shape}, and leave "
                "the averaging to the aggregation.",
            )
            loss += (weight * jnp.where(mask, values, 0)).sum()
            for name, metric in metrics.items():
                metric, where = metric if isinstance(metric, tuple) else (metric, True)
                tallies[name] = Tally.of(metric, mask & where)
        return loss, tallies

    def __call__(
        self,
        *,
        mask: ArrayLike,
        weights: Sequence[Array] | None = None,
        axis_name: str | None = None,
        **inputs: ArrayLike,
    ) -> Array:
        """The scalar to minimise. Inputs are `[..., T]` like `mask`; `advantages` may omit T."""
        weights = self.weights(mask, axis_name=axis_name) if weights is None else weights
        return self._evaluate(weights, jnp.asarray(mask, bool), inputs)[0]

    def metrics(self, *, mask: ArrayLike, **inputs: ArrayLike) -> dict[str, Array]:
        """The terms' diagnostics, such as `clip_fraction`, as means over valid tokens."""
        _, tallies = self._evaluate(self.weights(mask), jnp.asarray(mask, bool), inputs)
        return {name: tally.mean() for name, tally in tallies.items()}


def per_token(function: Callable[..., Any], aggregation: Aggregation | None = None) -> Loss:
    """Make a loss of a function that gives each token's term.

    The function names what it reads: any of `logp`, `old_logp`, `ref_logp`, `advantages`,
    `entropy` and `mask`, each `[..., T]` and 0 where masked. It returns the terms, or
    `(terms, metrics)` with a dict of per-token arrays whose means are logged. A metric given as
    `(array, where)` is averaged over those tokens only.
    """
    return Loss((_Term(function, aggregation, 1.0),))
