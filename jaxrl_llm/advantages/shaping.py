"""Operations on rewards that come before an advantage: summing, finding ties and shaping."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm._stats import Number, constant, divide, moments, total_reward


def total(rewards: ArrayLike) -> Array:
    """Sum each response's rewards: `R = sum_k(R_k)`.

    A missing reward is replaced by that reward's mean over the group, so that it neither helps nor
    hurts the response.

    Args:
        rewards: `[P, G, K]` for P prompts with G responses each and K rewards, or `[P, G]` for one
            reward.

    Returns:
        The sums, `[P, G]`, with NaN for a response whose rewards are all missing.

    Examples:
        The missing reward counts as 0.3, the mean of 0.5 and 0.1.

        >>> print(advantages.total(jnp.array([[[1.0, 0.5], [0, jnp.nan], [0, 0.1]]])))
        [[1.5 0.3 0.1]]
    """
    return total_reward(rewards)


def untied(rewards: ArrayLike) -> Array:
    """Find the groups whose rewards are not all equal: `max(R) > min(R)`.

    These are the groups that DAPO's dynamic sampling keeps (arXiv 2503.14476).

    Args:
        rewards: `[P, G]` for P prompts with G responses each, or `[P, G, K]` for K rewards, which
            are summed.

    Returns:
        A boolean for each group, `[P]`.

    Examples:
        >>> print(advantages.untied(jnp.array([[1.0, 0, 0, 0], [1, 1, 1, 1]])))
        [ True False]
    """
    return (moments(total(rewards)).centred != 0).any(-1)


def overlong_penalty(
    lengths: ArrayLike, max_length: Number, buffer_length: Number, factor: Number = 1.0
) -> Array:
    """DAPO's penalty for a response that comes close to the length limit (arXiv 2503.14476).

        penalty = factor * min(0, (max_length - buffer_length - length) / buffer_length)

    Args:
        lengths: The number of tokens in each response, in any shape, such as `[P, G]`.
        max_length: The most tokens that a response may have.
        buffer_length: The number of tokens before the limit over which the penalty grows. At 0
            there is no penalty.
        factor: The size of the penalty at the limit.

    Returns:
        A number to add to each reward, in the shape of `lengths`. It falls from 0 at the start of
            the buffer to `-factor` at the limit.

    Examples:
        >>> lengths = jnp.array([70, 80, 90, 100])
        >>> print(advantages.overlong_penalty(lengths, max_length=100, buffer_length=20))
        [ 0.   0.  -0.5 -1. ]
    """
    spare = max_length - buffer_length - constant(lengths)
    return factor * jnp.minimum(0, divide(spare, buffer_length))
