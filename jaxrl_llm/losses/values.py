"""What a critic is trained with."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm._stats import Number
from jaxrl_llm.losses.aggregation import Aggregation, token_mean
from jaxrl_llm.losses.algebra import Loss, per_token


def bounded_value(x: ArrayLike, reward_min: Number = 0.0, reward_max: Number = 1.0) -> Array:
    """BPCO's value for a head's output x: `1/2 + atan(x) / pi` of the way across the range."""
    return reward_min + (reward_max - reward_min) * (0.5 + jnp.arctan(x) / jnp.pi)


def value(aggregation: Aggregation = token_mean, *, clip: Number | None = None) -> Loss:
    """`(values - returns)^2 / 2`.

    With `clip`, the larger of that and the same for `values` held within `clip` of `old_values`.
    """
    if clip is None:
        return per_token(lambda values, returns: (values - returns) ** 2 / 2, aggregation)

    def term(values: Array, old_values: Array, returns: Array) -> Array:
        held = old_values + jnp.clip(values - old_values, -clip, clip)
        return jnp.maximum((values - returns) ** 2, (held - returns) ** 2) / 2

    return per_token(term, aggregation)
