"""Advantages that are whitened over all the tokens of a batch, and their building blocks."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm._stats import Number, batch_sum, constant, divide, masked_mean, unit_of
from jaxrl_llm.advantages.group import dr_grpo, mo_grpo
from jaxrl_llm.advantages.shaping import total


def whiten(values: ArrayLike, mask: ArrayLike, *, axis_name: str | None = None) -> Array:
    """Give the values a mean of 0 and a variance of 1 over all the unmasked tokens of the batch.

        whitened = (values - mean) / sqrt(variance + 1e-8)

    The variance of n tokens is their sum of squared deviations divided by `n - 1`.

    Args:
        values: `[..., T]` for responses padded to T tokens, or `[..., 1]` for one value that holds
            for all of a response's tokens.
        mask: `[..., T]`, true on the tokens that count.
        axis_name: The `pmap` or `shard_map` axis over which the prompts are split, if any.

    Returns:
        The whitened values in the shape of `mask`, with 0 on masked tokens.

    Examples:
        >>> print(advantages.whiten(jnp.array([1.0, 2, 3, 100]), jnp.array([1, 1, 1, 0], bool)))
        [-1.  0.  1.  0.]
    """
    x, valid = constant(values), jnp.asarray(mask, bool)
    unit = unit_of(jnp.where(valid, x, 0))
    if axis_name is not None:
        unit = jax.lax.pmax(unit, axis_name)
    x = x / unit
    # Subtract the largest value first. Equal values then become exactly 0, where subtracting their
    # rounded mean could leave a small error for the division to magnify.
    largest = jnp.where(valid, x, -jnp.inf).max()
    x = x - (largest if axis_name is None else jax.lax.pmax(largest, axis_name))
    centred = jnp.where(valid, x - masked_mean(x, valid, axis_name), 0)
    variance = divide(batch_sum(centred**2, axis_name), batch_sum(valid, axis_name) - 1)
    return centred * jax.lax.rsqrt(variance + jnp.where(unit > 1, 1e-36, 1e-8))


def reward_to_go(token_rewards: ArrayLike, mask: ArrayLike, gamma: Number = 1.0) -> Array:
    """The discounted sum of the rewards from each token to the end of its response.

        return_t = reward_t + gamma * return_(t+1)

    Masked tokens are skipped: they add no reward, and the return is not discounted across them.

    Args:
        token_rewards: `[..., T]`, the reward of each token, for responses padded to T tokens.
        mask: `[..., T]`, true on the tokens that count.
        gamma: The discount for each token. It is a number, or has one entry for each response.

    Returns:
        The returns, `[..., T]`, with 0 on masked tokens.

    Examples:
        >>> print(advantages.reward_to_go(jnp.array([0.0, 0, 1]), jnp.ones(3, bool), gamma=0.5))
        [0.25 0.5  1.  ]
    """
    valid = jnp.asarray(mask, bool)
    rewards = jnp.where(valid, constant(token_rewards), 0)

    def back(later: Array, token: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, counts = token
        now = jnp.where(counts, reward + gamma * later, later)
        return now, now

    tokens = (
        jnp.moveaxis(rewards, -1, 0),
        jnp.moveaxis(jnp.broadcast_to(valid, rewards.shape), -1, 0),
    )
    _, returns = jax.lax.scan(back, jnp.zeros_like(rewards[..., 0]), tokens, reverse=True)
    return jnp.where(valid, jnp.moveaxis(returns, 0, -1), 0)


def graded(rewards: ArrayLike, mask: ArrayLike) -> Array:
    """Return `mask` `[P, G, T]` with every response that has no reward masked out."""
    summed, valid = total(rewards), jnp.asarray(mask, bool)
    chex.assert_shape(valid, (*summed.shape, None))
    return valid & ~jnp.isnan(summed)[..., None]


def by_token(rewards: ArrayLike, mask: Array, token_rewards: ArrayLike | None = None) -> Array:
    """The reward of each token, `[P, G, T]`.

    This is `token_rewards` if they are given. Otherwise each response's total reward is put on its
    last unmasked token.
    """
    if token_rewards is not None:
        return jnp.where(mask, constant(token_rewards), 0)
    last = mask & (mask.cumsum(-1) == mask.sum(-1, keepdims=True))
    return jnp.where(last, total(rewards)[..., None], 0)


def reinforce_pp(
    rewards: ArrayLike,
    mask: ArrayLike,
    *,
    gamma: Number = 1.0,
    token_penalty: ArrayLike = 0.0,
    token_rewards: ArrayLike | None = None,
    axis_name: str | None = None,
) -> Array:
    """The advantage of REINFORCE++: the reward-to-go, whitened over the batch (arXiv 2501.03262).

        A = whiten(reward_to_go(token_rewards - token_penalty, gamma))

    Args:
        rewards: `[P, G]` for P prompts with G responses each, or `[P, G, K]` for K rewards, which
            are summed.
        mask: `[P, G, T]` for responses padded to T tokens. It is true on the tokens to train on.
        gamma: The discount for each token.
        token_penalty: A number or `[P, G, T]`, such as a KL penalty, that is subtracted from every
            token's reward.
        token_rewards: `[P, G, T]`, the reward of each token. By default a response's whole reward
            is given to its last unmasked token.
        axis_name: The `pmap` or `shard_map` axis over which the prompts are split, if any.

    Returns:
        The advantages, `[P, G, T]`, with 0 on masked tokens.

    Examples:
        The four tokens have returns 1, 0, 0 and 0, with mean 0.25 and standard deviation 0.5.

        >>> mask = jnp.array([[[1, 0, 0], [1, 1, 1]]], bool)
        >>> print(advantages.reinforce_pp(jnp.array([[1.0, 0]]), mask))
        [[[ 1.5  0.   0. ]
          [-0.5 -0.5 -0.5]]]
    """
    valid = graded(rewards, mask)
    returns = reward_to_go(by_token(rewards, valid, token_rewards) - token_penalty, valid, gamma)
    return whiten(returns, valid, axis_name=axis_name)


def reinforce_pp_baseline(
    rewards: ArrayLike, mask: ArrayLike, *, axis_name: str | None = None
) -> Array:
    """The advantage of REINFORCE++ with the group's mean as a baseline (arXiv 2501.03262).

        A = whiten(R - mean)

    Each token takes its response's centred reward, and the whitening is over the batch's tokens.

    Args:
        rewards: `[P, G]` for P prompts with G responses each, or `[P, G, K]` for K rewards, which
            are summed.
        mask: `[P, G, T]` for responses padded to T tokens. It is true on the tokens to train on.
        axis_name: The `pmap` or `shard_map` axis over which the prompts are split, if any.

    Returns:
        The advantages, `[P, G, T]`, with 0 on masked tokens.

    Examples:
        The centred rewards are 0.5, -0.5, 0 and 0, with standard deviation 0.408.

        >>> rewards, mask = jnp.array([[1.0, 0], [1, 1]]), jnp.ones((2, 2, 1), bool)
        >>> print(advantages.reinforce_pp_baseline(rewards, mask)[..., 0])
        [[ 1.225 -1.225]
         [ 0.     0.   ]]
    """
    return whiten(dr_grpo(rewards)[..., None], graded(rewards, mask), axis_name=axis_name)


def gdpo(
    rewards: ArrayLike,
    mask: ArrayLike,
    *,
    weights: Sequence[Number] | Array | None = None,
    ddof: Number = 1,
    eps: Number = 1e-6,
    axis_name: str | None = None,
) -> Array:
    """GDPO's advantage: standardise each reward alone, sum, and whiten (arXiv 2601.05242).

        z_k = (R_k - mean_k) / (std_k + eps)
        A = whiten(sum_k(weights[k] * z_k))

    The mean and standard deviation are those of reward k within the group. The whitening is over
    all the tokens of the batch.

    Args:
        rewards: `[P, G, K]` for P prompts with G responses each and K rewards, or `[P, G]` for one
            reward.
        mask: `[P, G, T]` for responses padded to T tokens. It is true on the tokens to train on.
        weights: `[K]`, the weight of each standardised reward. By default all are 1.
        ddof: A group's variance is its sum of squared deviations divided by `G - ddof`.
        eps: Added to each standard deviation before dividing by it.
        axis_name: The `pmap` or `shard_map` axis over which the prompts are split, if any.

    Returns:
        The advantages, `[P, G, T]`, with 0 on masked tokens.

    Examples:
        >>> accuracy = jnp.array([[1.0, 1, 0, 0]])
        >>> style = jnp.array([[100.0, 0, 100, 0]])
        >>> rewards = jnp.stack([accuracy, style], -1)
        >>> print(advantages.gdpo(rewards, jnp.ones((1, 4, 1), bool))[..., 0])
        [[ 1.225  0.     0.    -1.225]]
    """
    summed = mo_grpo(rewards, weights=weights, ddof=ddof, eps=eps, divide_by_sqrt_k=False)
    return whiten(summed[..., None], graded(rewards, mask), axis_name=axis_name)
