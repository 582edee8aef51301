"""One term of a loss: which tokens it covers, and what its value and weight are on each."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm import _by_name
from jaxrl_llm._stats import Number, divide, response_means
from jaxrl_llm.errors import require
from jaxrl_llm.losses.aggregation import Aggregation
from jaxrl_llm.named_inputs import (
    BY_RESPONSE,
    BY_TOP_TOKEN,
    BY_VOCABULARY,
    FOR_TERMS,
    INPUTS,
    of_shape,
)

DISTRIBUTIONS = of_shape(BY_VOCABULARY)


class Tally(NamedTuple):
    """A sum and a count, from which a mean is taken later.

    The tallies of micro-batches can be added, which gives the mean over the whole batch.
    """

    total: Array
    tokens: Array

    @classmethod
    def of(cls, values: Array, where: Array) -> "Tally":
        """Sum and count the entries of `values` for which `where` is true."""
        return cls(jnp.where(where, values, 0).sum(dtype=float), where.sum(dtype=float))

    def mean(self) -> Array:
        return divide(self.total.sum(), self.tokens.sum())


def masked(inputs: Mapping[str, Any], mask: Array) -> dict[str, Any]:
    """Give every input the shape of `mask`, with 0 on the masked tokens.

    Whatever those tokens held, such as NaN, then cannot reach a gradient. Scalars such as `step`
    are left as they are, and so are the results of `Term.precompute`, whose names contain "/". An
    input with several values for each token, such as `top_logp`, keeps that last axis.
    """
    clean = {"mask": mask}
    for name, value in inputs.items():
        by_response = name in FOR_TERMS and INPUTS[name].shape == BY_RESPONSE
        if "/" in name or (not by_response and jnp.asarray(value).ndim == 0):
            clean[name] = value
            continue
        x, kept = jnp.asarray(value, INPUTS[name].dtype if name in INPUTS else None), mask
        if (by_response or name not in INPUTS) and x.ndim == mask.ndim - 1:
            x = x[..., None]
        elif name in of_shape(BY_TOP_TOKEN) | DISTRIBUTIONS:
            chex.assert_equal_shape([x[..., 0], mask], custom_message=f"{name} must match mask")
            kept = mask[..., None]
        else:
            chex.assert_equal_shape([x, mask], custom_message=f"{name} must match mask")
        if name in FOR_TERMS or name in DISTRIBUTIONS - {"logits"}:
            x = jax.lax.stop_gradient(x)
        clean[name] = jnp.where(kept, x, jnp.zeros_like(x))
    return clean


def _for_each_token(function: Callable[..., Any], inputs: Mapping[str, Any]) -> Array:
    """Call a function of the whole batch, and broadcast its result to the shape of the mask.

    The function may return a single value, one for each response, or one for each token.
    """
    mask, value = inputs["mask"], jnp.asarray(_by_name.call(function, inputs))
    if value.shape == mask.shape[:-1]:
        value = value[..., None]
    sizes = zip(value.shape[::-1], mask.shape[::-1], strict=False)
    require(
        value.ndim <= mask.ndim and all(size in (1, wanted) for size, wanted in sizes),
        f"{_by_name.name_of(function)} returned shape {value.shape}. Return one value, or one for "
        f"each response, {mask.shape[:-1]}, or one for each token, {mask.shape}.",
    )
    return jax.lax.stop_gradient(jnp.where(mask, value, jnp.zeros_like(value)))


class Term(NamedTuple):
    """One summand of a `Loss`.

    `own_inputs`, `conditions` and `factors` are functions of the whole batch. They run before any
    update, and so can read only the inputs that no update changes.

    Attributes:
        function: Computes the term's value for each token, or for each pair.
        aggregation: Gives each token its weight. If it is None, the loss chooses one.
        scale: The term's coefficient in the sum.
        pairwise: Whether `function` takes preference pairs.
        scaled: Whether the value is known to be 0 wherever the advantage is.
        name: The prefix of the term's metrics.
        own_inputs: The names and functions given to `Loss.with_inputs`.
        conditions: The functions given to `Loss.where`.
        factors: The functions given to `Loss.weighted`.
        place: The term's position in its loss, which tells its precomputed arrays from those of the
            other terms.
    """

    function: Callable[..., Any]
    aggregation: Aggregation | None
    scale: Number = 1.0
    pairwise: bool = False
    scaled: bool = False
    name: str = ""
    own_inputs: tuple[tuple[str, Callable[..., Array]], ...] = ()
    conditions: tuple[Callable[..., Array], ...] = ()
    factors: tuple[Callable[..., Array], ...] = ()
    place: int = 0

    @property
    def batch_inputs(self) -> set[str]:
        """The names of the inputs that the functions of the whole batch read."""
        own = dict(self.own_inputs)
        functions = (*own.values(), *self.conditions, *self.factors)
        return {name for function in functions for name in _by_name.reads(function)} - set(own)

    @property
    def inputs(self) -> set[str]:
        """The names of all the inputs that the term must be given."""
        return self.batch_inputs | (_by_name.reads(self.function) - set(dict(self.own_inputs)))

    @property
    def distributions(self) -> set[str]:
        """Those that the term names of `logits`, `ref_logits` and `teacher_logits`."""
        return self.inputs & DISTRIBUTIONS

    def precompute(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run the functions of the whole batch, unless `inputs` already holds their results.

        Each result is named "PLACE/NAME", after the term's `place`. The trainer stores the results
        with the other inputs, and splits them all into micro-batches together.
        """
        if any(name.startswith(f"{self.place}/") for name in inputs):
            return {}
        found: dict[str, Array] = {}
        for name, function in self.own_inputs:
            require(name not in inputs, f"There is an input {name} already. Choose another name.")
            found[name] = _for_each_token(function, {**inputs, **found})
        known = {**inputs, **found}
        for condition in self.conditions:
            holds = _for_each_token(condition, known).astype(bool)
            found["is covered"] = found.get("is covered", True) & holds
        for factor in self.factors:
            found["times factor"] = found.get("times factor", 1.0) * _for_each_token(factor, known)
        return {f"{self.place}/{name}": x for name, x in found.items()}

    def covered(self, inputs: Mapping[str, Array]) -> Array:
        """The mask of the tokens that the term applies to. A pair needs tokens on both sides."""
        mask = inputs["mask"] & inputs.get(f"{self.place}/is covered", True)
        if not self.pairwise:
            return mask
        require(
            mask.shape[-2:-1] == (2,),
            f"A loss on pairs takes [pairs, 2, tokens], the chosen first, not {mask.shape}.",
        )
        return mask & mask.any(-1).all(-1)[..., None, None]

    def weights(self, inputs: Mapping[str, Array], aggregate: Callable[[Array], Array]) -> Array:
        """Each token's weight in the loss."""
        weights = self.scale * aggregate(self.covered(inputs))
        return weights * inputs[f"{self.place}/times factor"] if self.factors else weights

    def evaluate(
        self, inputs: Mapping[str, Array], shared: Mapping[str, Any]
    ) -> tuple[Array, dict[str, Tally]]:
        """Compute the term's value on each token, with 0 on those not covered, and its metrics.

        A term on pairs is given each response's summed log-probs, and its value for a pair is
        copied to all of that pair's tokens. It gets a method's own input, such as a column of the
        data, as each response's mean.
        """
        mask = counted = self.covered(inputs)
        given = {name: x for name, x in inputs.items() if "/" not in name}
        for name, _ in self.own_inputs:
            given[name] = inputs[f"{self.place}/{name}"]
        shapes, each = [mask.shape, (*mask.shape[:-1], 1)], "token"
        if self.pairwise:
            counted, shapes, each = mask.any((-2, -1)), [mask.shape[:-2]], "pair"
            single = {name: x for name, x in given.items() if jnp.ndim(x) == 0}
            arrays = {name: x for name, x in given.items() if jnp.shape(x) == mask.shape}
            given = {k: response_means(x, mask) for k, x in arrays.items() if k not in INPUTS}
            summed = (x for x in arrays.keys() & {*INPUTS, *dict(self.own_inputs)} if "logp" in x)
            given |= {name: (arrays[name] * mask).sum(-1) for name in sorted(summed)}
            given |= single | {"lengths": jnp.maximum(mask.sum(-1), 1)}
        result = _by_name.call(self.function, {**shared, **given})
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


def mixes_positions(term: Term, inputs: Mapping[str, Array], shared: Mapping[str, Any]) -> Array:
    """Whether the term's values change when it is given a few scattered positions at a time.

    `inputs` are those of a whole batch `[P, G, T]`, as `masked` gives them.
    """

    def scattered(x: Array) -> Array:
        """A chunk for each of the G T positions in a group, with that one from every group."""
        return jax.lax.collapse(x, 1, 3).swapaxes(0, 1)

    whole, chunks = term.evaluate(inputs, shared)[0], jax.tree.map(scattered, dict(inputs))
    try:
        cut = jax.vmap(lambda chunk: term.evaluate(chunk, shared)[0])(chunks)
    except (IndexError, TypeError, ValueError):  # it needs an axis that a chunk lacks
        return jnp.array(True)
    return ~jnp.allclose(scattered(whole), cut, 1e-3, 1e-5, equal_nan=True)
