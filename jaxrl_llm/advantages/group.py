"""Advantages that depend only on the rewards of the responses to the same prompt."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm._stats import Number, constant, divide, group_moments, objectives_first, unit_of
from jaxrl_llm.advantages.shaping import total
from jaxrl_llm.errors import require


def _standardise(rewards: Array, ddof: Number, eps: Number) -> Array:
    """`(R - mean) / (std + eps)` along the last axis. A tied group gives exactly 0."""
    unit = unit_of(rewards, -1)
    group = group_moments(rewards / unit, ddof)
    return divide(group.centred, group.std + eps / unit)


def reinforce(rewards: ArrayLike) -> Array:
    """REINFORCE's advantage: the reward itself, `A = R`, with no baseline.

    Args:
        rewards: `[P, G]` for P prompts with G responses each, or `[P, G, K]` for K rewards, which
            are summed.

    Returns:
        The advantages, `[P, G]`, with 0 where the reward is missing.

    Examples:
        >>> print(advantages.reinforce(jnp.array([[1.0, 0, 0.5, jnp.nan]])))
        [[1.  0.  0.5 0. ]]
    """
    return jnp.nan_to_num(total(rewards))


def remax(rewards: ArrayLike, greedy_rewards: ArrayLike) -> Array:
    """ReMax's advantage: the reward minus that of the greedy response (arXiv 2310.10505).

        A = R - R_greedy

    Args:
        rewards: `[P, G]` for P prompts with G responses each, or `[P, G, K]` for K rewards, which
            are summed.
        greedy_rewards: `[P]` or `[P, K]`, the rewards of the response to each prompt that takes the
            likeliest token at every position.

    Returns:
        The advantages, `[P, G]`.

    Examples:
        >>> print(advantages.remax(jnp.array([[1.0, 0, 0.5, 0]]), jnp.array([0.5])))
        [[ 0.5 -0.5  0.  -0.5]]
    """
    baseline = jnp.expand_dims(constant(greedy_rewards), 1)
    return reinforce(constant(rewards) - baseline)


def rloo(rewards: ArrayLike) -> Array:
    """RLOO's advantage, whose baseline leaves the response itself out (arXiv 2402.14740).

        A = R - (the mean reward of the group's other responses)

    Args:
        rewards: `[P, G]` for P prompts with G responses each, or `[P, G, K]` for K rewards, which
            are summed.

    Returns:
        The advantages, `[P, G]`.

    Examples:
        >>> print(advantages.rloo(jnp.array([[1.0, 0, 0, 0]])))
        [[ 1.    -0.333 -0.333 -0.333]]
    """
    group = group_moments(total(rewards))
    return group.centred * divide(group.known, group.known - 1)


def dr_grpo(rewards: ArrayLike) -> Array:
    """Dr. GRPO's advantage: the reward minus its group's mean (arXiv 2503.20783).

        A = R - mean

    Args:
        rewards: `[P, G]` for P prompts with G responses each, or `[P, G, K]` for K rewards, which
            are summed.

    Returns:
        The advantages, `[P, G]`.

    Examples:
        >>> print(advantages.dr_grpo(jnp.array([[1.0, 0, 0, 0]])))
        [[ 0.75 -0.25 -0.25 -0.25]]
    """
    return group_moments(total(rewards)).centred


def grpo(rewards: ArrayLike, *, ddof: Number = 1, eps: Number = 1e-6) -> Array:
    """GRPO's advantage: the reward standardised within its group (arXiv 2402.03300).

        A = (R - mean) / (std + eps)

    Args:
        rewards: `[P, G]` for P prompts with G responses each, or `[P, G, K]` for K rewards, which
            are summed.
        ddof: A group's variance is its sum of squared deviations divided by `G - ddof`.
        eps: Added to the standard deviation before dividing by it.

    Returns:
        The advantages, `[P, G]`. They are exactly 0 in a group whose rewards are all equal.

    Examples:
        This group has mean 0.25 and standard deviation 0.5.

        >>> print(advantages.grpo(jnp.array([[1.0, 0, 0, 0]])))
        [[ 1.5 -0.5 -0.5 -0.5]]
    """
    return _standardise(total(rewards), ddof, eps)


def maxrl(rewards: ArrayLike) -> Array:
    """MaxRL's advantage: the centred reward divided by its group's mean (arXiv 2602.02710).

        A = (R - mean) / mean

    The paper's rewards are 0 or 1. Negative rewards can bring a group's mean close to 0, where the
    advantage grows without bound.

    Args:
        rewards: `[P, G]` for P prompts with G responses each, or `[P, G, K]` for K rewards, which
            are summed.

    Returns:
        The advantages, `[P, G]`. They are 0 in a group whose mean is not positive.

    Examples:
        >>> print(advantages.maxrl(jnp.array([[1.0, 0, 0, 0]])))
        [[ 3. -1. -1. -1.]]
    """
    group = group_moments(total(rewards))
    return divide(group.centred, group.mean)


def mo_grpo(
    rewards: ArrayLike,
    *,
    weights: Sequence[Number] | Array | None = None,
    ddof: Number = 0,
    eps: Number = 1e-6,
    divide_by_sqrt_k: bool = True,
) -> Array:
    """MO-GRPO's advantage: standardise each reward alone, and then sum (arXiv 2509.22047).

        z_k = (R_k - mean_k) / (std_k + eps)
        A = sum_k(weights[k] * z_k) / sqrt(K)

    The mean and standard deviation are those of reward k within the group. Multiplying a reward by
    a positive constant changes nothing, so use `weights` to make one count for more.

    Args:
        rewards: `[P, G, K]` for P prompts with G responses each and K rewards, or `[P, G]` for one
            reward.
        weights: `[K]`, the weight of each standardised reward. By default all are 1.
        ddof: A group's variance is its sum of squared deviations divided by `G - ddof`.
        eps: Added to each standard deviation before dividing by it.
        divide_by_sqrt_k: Whether to divide the sum by `sqrt(K)`.

    Returns:
        The advantages, `[P, G]`.

    Examples:
        The two rewards count equally, although one is a hundred times as large.

        >>> accuracy = jnp.array([[1.0, 1, 0, 0]])
        >>> style = jnp.array([[100.0, 0, 100, 0]])
        >>> rewards = jnp.stack([accuracy, style], -1)
        >>> print(advantages.mo_grpo(rewards))
        [[ 1.414  0.     0.    -1.414]]
    """
    z = _standardise(objectives_first(rewards), ddof, eps)
    preference = jnp.ones(len(z)) if weights is None else constant(weights)
    require(
        preference.shape == (len(z),),
        f"There are {len(z)} rewards but {preference.size} weights. Give one weight per reward.",
    )
    summed = (jnp.moveaxis(z, 0, -1) * preference).sum(-1)
    return summed / jnp.where(divide_by_sqrt_k, len(z) ** 0.5, 1)
