"""Masked statistics and other small functions of arrays. NaN marks a missing reward."""

import math
from typing import Any, NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.errors import require

Number: TypeAlias = float | Array
"""A hyperparameter: a Python number, or a tracer when it is swept."""


def is_zero(number: Any) -> bool:
    """Whether `number` is the Python number 0, so that the term it scales can be left out.

    This is never true of a traced value, which may differ between the runs of a sweep.
    """
    return isinstance(number, int | float) and number == 0


def constant(x: Any) -> Array:
    """`x` as a float array that carries no gradient."""
    return jax.lax.stop_gradient(jnp.asarray(x, float))


def divide(top: Any, bottom: Any) -> Array:
    """`top / bottom`, and 0 where `bottom` is not positive."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), 0)


def rows_or_zeros(x: Array, rows: Array) -> Array:
    """`x[rows]`, with zeros wherever an index is past the last row."""
    return x.at[rows].get(mode="fill", fill_value=0)


def apart(rows: Array, count: int) -> Array:
    """`rows`, with each index from `count` on replaced by a different one that is out of range."""
    return jnp.where(rows < count, rows, count + jnp.arange(rows.size).reshape(rows.shape))


def with_rows(x: Array, rows: Array | tuple[Any, ...], new: Any) -> Array:
    """`x` with `x[rows] = new`. An index past the last row writes nothing.

    `rows` may be a tuple, with indices for further axes after the first. The caller must not write
    one place twice, since the compiler is promised that all places differ. Without that promise, a
    GPU under `--deterministic` would sort the indices.
    """
    first, *others = rows if isinstance(rows, tuple) else (rows,)
    return x.at[apart(first, len(x)), *others].set(new, mode="drop", unique_indices=True)


def batch_sum(x: Array, axis_name: str | None = None) -> Array:
    """The sum of `x`, over all devices of `axis_name` if one is given."""
    return x.sum() if axis_name is None else jax.lax.psum(x.sum(), axis_name)


def masked_mean(x: Array, mask: Array, axis_name: str | None = None) -> Array:
    """The mean of `x` where `mask` holds; 0 if it holds nowhere."""
    return divide(batch_sum(jnp.where(mask, x, 0), axis_name), batch_sum(mask, axis_name))


def response_means(x: Array, mask: Array) -> Array:
    """The mean of `x` `[..., T]` over each response's unmasked tokens; 0 if it has none."""
    return divide(jnp.where(mask, x, 0).sum(-1), mask.sum(-1))


def unit_of(x: Array, axis: int | None = None) -> Array:
    """What to divide `x` by, so that a sum of its squares along `axis` does not overflow float32.

    It is 1 unless an entry is above 3e14, and then a power of 2, so dividing rounds nothing.
    """
    is_huge = (jnp.abs(x) > 2.0**48).any(axis, keepdims=axis is not None)
    return jnp.where(is_huge, 2.0**80, 1.0)


def known_mean(x: Array) -> Array:
    """The mean of the entries of `x` that are not missing; NaN if all are."""
    known, unit = ~jnp.isnan(x), unit_of(x)
    return jnp.where(known.any(), masked_mean(x / unit, known) * unit, jnp.nan)


def global_norm(tree: Any) -> Array:
    """The norm of all the numbers in `tree`, even if its square is too large for float32."""

    def norm(unit: float) -> Array:
        return unit * jnp.sqrt(sum(jnp.square(x / unit).sum() for x in jax.tree.leaves(tree)))

    return jnp.where(jnp.isinf(plain := norm(1.0)), norm(2.0**80), plain)


def objectives_first(rewards: Any) -> Array:
    """Move the axis of the K rewards to the front, so that `[P, G, K]` becomes `[K, P, G]`.

    A single reward, `[P, G]`, becomes `[1, P, G]`.
    """
    rewards = constant(rewards)
    chex.assert_rank(rewards, {1, 2, 3})
    return jnp.moveaxis(rewards, -1, 0) if rewards.ndim == 3 else rewards[None]


class Moments(NamedTuple):
    """Statistics over the last axis of an array. All but `centred` keep that axis with size 1.

    Attributes:
        centred: The entries minus their mean, with 0 for a missing entry.
        mean: The mean of the entries that are not missing.
        variance: Their variance, which is infinite if it is too large for float32.
        std: Their standard deviation, which is right even then.
        known: How many entries are not missing.
    """

    centred: Array
    mean: Array
    variance: Array
    std: Array
    known: Array


def moments(x: Array, ddof: Number = 1) -> Moments:
    """The mean and variance over the last axis of `x`, leaving out the missing entries.

    The variance of n entries divides by `n - ddof`. A row of equal entries centres to exactly 0.
    """
    known, unit = ~jnp.isnan(x), unit_of(x, -1)
    x = x / unit
    count = known.sum(-1, keepdims=True)
    high = jnp.max(x, -1, keepdims=True, where=known, initial=-jnp.inf)
    low = jnp.min(x, -1, keepdims=True, where=known, initial=jnp.inf)
    # The computed mean of equal numbers can differ from them by rounding. Dividing by the equally
    # tiny standard deviation would turn that error into a large advantage, so use the number.
    mean = jnp.where(high == low, high, divide(jnp.sum(x, -1, keepdims=True, where=known), count))
    centred = jnp.where(known, x - mean, 0)
    variance = divide((centred**2).sum(-1, keepdims=True), count - ddof)
    std = jnp.sqrt(variance) * unit
    return Moments(centred * unit, mean * unit, jnp.where(unit > 1, std**2, variance), std, count)


def total_reward(rewards: Any) -> Array:
    """`advantages.total`, which documents it."""
    each = objectives_first(rewards)
    missing = jnp.isnan(each)
    return jnp.where(missing.all(0), jnp.nan, jnp.where(missing, moments(each).mean, each).sum(0))


def group_moments(rewards: Array, ddof: Number = 1) -> Moments:
    """The `moments` of each group's rewards. A group of 1 has nothing to compare, so is refused."""
    require(
        rewards.shape[-1] > 1,
        "This method compares the responses within a group, so a group of 1 gives it no signal. "
        "Use a group of 2 or more, or a method that needs none (bpco, ppo, reinforce, remax).",
    )
    return moments(rewards, ddof)


@jax.custom_batching.custom_vmap
def most_in_lanes(counts: Array) -> Array:
    """The maximum of `counts`, also taken over the lanes (the runs) of a vmapped sweep.

    Use it for the condition of a loop or a branch, so that the condition is the same in all lanes.
    Under `vmap`, a loop whose condition differs between lanes copies its whole state on every
    iteration, and such a branch runs both of its sides.
    """
    return counts.max()


@most_in_lanes.def_vmap
def _(size: int, batched: Any, counts: Array) -> tuple[Array, bool]:
    return most_in_lanes(counts), False


def bytes_of(tree: Any) -> int:
    """The total size in bytes of the arrays in `tree`, which may also be `ShapeDtypeStruct`s."""
    arrays = [x for x in jax.tree.leaves(tree) if hasattr(x, "dtype")]
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)
