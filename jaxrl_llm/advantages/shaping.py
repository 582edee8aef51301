"""What happens to rewards before an advantage: summing objectives, and DAPO's two extras."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm._stats import Number, constant, divide, moments, objectives_first


def total(rewards: ArrayLike) -> Array:
    """Sum the objectives: `[P, G, K]` or `[P, G]` to `[P, G]`.

    A missing objective counts as its group's mean, so it neither helps nor hurts the response.
    A response that misses every objective stays missing.
    """
    each = objectives_first(rewards)
    missing = jnp.isnan(each)
    return jnp.where(missing.all(0), jnp.nan, jnp.where(missing, moments(each).mean, each).sum(0))


def untied(rewards: ArrayLike) -> Array:
    """Which groups `[P]` hold different rewards: those that dynamic sampling keeps (2503.14476)."""
    return (moments(total(rewards)).centred != 0).any(-1)


def overlong_penalty(
    lengths: ArrayLike, max_length: Number, buffer_length: Number, factor: Number = 1.0
) -> Array:
    """DAPO's term to add to the reward, falling from 0 to `-factor` over the last tokens.

    `factor * min(0, (max_length - buffer_length - length) / buffer_length)` (2503.14476).
    """
    spare = max_length - buffer_length - constant(lengths)
    return factor * jnp.minimum(0, divide(spare, buffer_length))
