"""One term of a loss: which tokens it covers, and its value on each."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm import _by_name
from jaxrl_llm._stats import Number, divide
from jaxrl_llm.errors import require
from jaxrl_llm.losses.aggregation import Aggregation

_PER_RESPONSE = ("advantages", "rewards", "thinking")
_CONSTANT = (*_PER_RESPONSE, "old_logp", "ref_logp", "old_values", "returns")


class Tally(NamedTuple):
    """A mean in the making. Tallies of micro-batches add up to the whole batch's."""

    total: Array
    tokens: Array

    @classmethod
    def of(cls, values: Array, where: Array) -> "Tally":
        return cls(jnp.where(where, values, 0).sum(dtype=float), where.sum(dtype=float))

    def mean(self) -> Array:
        return divide(self.total.sum(), self.tokens.sum())


def masked(inputs: Mapping[str, Any], mask: Array) -> dict[str, Array]:
    """Per-token inputs with 0 at masked positions, so that nothing there reaches a gradient."""
    clean = {"mask": mask}
    for name, value in inputs.items():
        x = jnp.asarray(value, bool if name == "thinking" else float)
        if name in _PER_RESPONSE and x.ndim == mask.ndim - 1:
            x = x[..., None]
        else:
            chex.assert_equal_shape([x, mask], custom_message=f"{name} must match mask")
        if name in _CONSTANT:
            x = jax.lax.stop_gradient(x)
        clean[name] = jnp.where(mask, x, jnp.zeros_like(x))
    return clean


class Term(NamedTuple):
    function: Callable[..., Any]
    aggregation: Aggregation | None
    scale: Number = 1.0
    pairwise: bool = False
    scaled: bool = False  # by the advantage
    conditions: tuple[Callable[..., Array], ...] = ()
    name: str = ""

    @property
    def inputs(self) -> set[str]:
        return {name for f in (self.function, *self.conditions) for name in _by_name.parameters(f)}

    def covered(self, inputs: Mapping[str, Array]) -> Array:
        """The tokens that the term applies to."""
        mask = inputs["mask"]
        for condition in self.conditions:
            mask &= _by_name.call(condition, inputs)
        if not self.pairwise:
            return mask
        require(
            mask.shape[-2:-1] == (2,),
            f"A loss on pairs takes [pairs, 2, tokens], the chosen first, not {mask.shape}.",
        )
        return mask & mask.any(-1).all(-1)[..., None, None]

    def evaluate(self, inputs: Mapping[str, Array]) -> tuple[Array, dict[str, Tally]]:
        """The value on each token, 0 outside those covered, and the metrics."""
        mask = counted = self.covered(inputs)
        shapes, each = [mask.shape, (*mask.shape[:-1], 1)], "token"
        if self.pairwise:
            counted, shapes, each = mask.any((-2, -1)), [mask.shape[:-2]], "pair"
            inputs = {name: (x * mask).sum(-1) for name, x in inputs.items() if "logp" in name}
            inputs["lengths"] = jnp.maximum(mask.sum(-1), 1)
        result = _by_name.call(self.function, inputs)
        values, metrics = result if isinstance(result, tuple) else (result, {})
        require(
            jnp.shape(values) in shapes,
            f"The loss term {_by_name.name_of(self.function)} returned shape {jnp.shape(values)}. "
            f"Return a value for each {each}, {shapes[0]}, and leave the averaging to the loss.",
        )
        tallies, prefix = {}, f"{self.name}/" if self.name else ""
        for name, metric in (metrics | ({"loss": values} if self.name else {})).items():
            metric, where = metric if isinstance(metric, tuple) else (metric, True)
            tallies[prefix + name] = Tally.of(metric, counted & where)
        return jnp.where(mask, values[..., None, None] if self.pairwise else values, 0), tallies
