"""BNPO: divide the centred reward by a Beta density fitted to the batch (2506.02864)."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betaln, xlog1py, xlogy
from jax.typing import ArrayLike

from jaxrl_llm._stats import Number, divide, group_moments, moments, objectives_first
from jaxrl_llm.errors import InputError


class BetaFit(NamedTuple):
    """BNPO's working for each of K objectives. Fields without a shape are `[K]`."""

    advantages: Array  # [K, P, G]
    p: Array  # [K, P]: each group's mean reward, rescaled to [0, 1]
    weight: Array  # [K, P]
    mean: Array  # of p
    variance: Array  # of p
    a: Array  # p is modelled as Beta(a, b)
    b: Array
    alpha: Array  # weight is 1 / BetaPdf(p; alpha, beta)
    beta: Array


def _log_density(p: Array, alpha: Array, beta: Array) -> Array:
    """The Beta log-density, with `0 * log 0 = 0`."""
    x, y = alpha - 1, beta - 1
    direct = xlogy(x, p) + xlog1py(y, -p) - betaln(alpha, beta)
    # Nearly equal group means make alpha and beta huge, and `direct` then cancels to noise in
    # float32. Measuring from the mode, whose height comes from Stirling's series, does not.
    n = x + y
    mode = x / n
    peak = jnp.log1p(n) - jnp.log(2 * jnp.pi * x * (y / n)) / 2 + (1 / n - 1 / x - 1 / y) / 12
    fall = x * jnp.log1p((p - mode) / mode) + y * jnp.log1p((mode - p) / (1 - mode))
    return jnp.where(jnp.minimum(x, y) > 100, peak + fall, direct)


def _rescale(rewards: Array, low: Number, high: Number) -> tuple[Array, Array]:
    """Rewards mapped to [0, 1], and whether any lay outside the range."""
    outside = ((rewards < low) | (rewards > high)).any()
    if not isinstance(outside, jax.core.Tracer) and outside:
        raise InputError(
            f"BNPO needs rewards in [{low}, {high}] but got {jnp.nanmin(rewards):g} to "
            f"{jnp.nanmax(rewards):g}. Set reward_min and reward_max to the reward's true range."
        )
    return (rewards - low) / (high - low), outside


def bnpo_fit(
    rewards: ArrayLike,
    *,
    reward_min: Number = 0.0,
    reward_max: Number = 1.0,
    max_weight: Number = 1e6,
    alpha: Number | None = None,
    beta: Number | None = None,
    axis_name: str | None = None,
) -> BetaFit:
    """Every intermediate value of `bnpo`, which describes the arguments."""
    scaled, outside = _rescale(objectives_first(rewards), reward_min, reward_max)
    chex.assert_rank(scaled, 3)
    group = group_moments(scaled)
    p = jnp.where(group.known > 0, group.mean, jnp.nan)[..., 0]
    batch = moments(
        p if axis_name is None else jax.lax.all_gather(p, axis_name, axis=1, tiled=True)
    )
    m, v = batch.mean, batch.variance
    differ = jnp.abs(batch.centred).max(-1, keepdims=True) > 4 * jnp.finfo(p.dtype).eps * m
    k = jnp.where(differ, divide(m * (1 - m), v) - 1, 0)
    a, b = k * m, k * (1 - m)
    alphas = jnp.maximum(1, 1 + a / 3) if alpha is None else jnp.full_like(a, alpha)
    betas = jnp.maximum(1, 1 + b / 3) if beta is None else jnp.full_like(b, beta)
    weight = jnp.minimum(jnp.exp(-_log_density(p, alphas, betas)), max_weight)
    advantages = jnp.where(group.centred == 0, 0, weight[..., None] * group.centred)
    summary = (x[:, 0] for x in (m, v, a, b, alphas, betas))
    return BetaFit(jnp.where(outside, jnp.nan, advantages), p, weight, *summary)


def bnpo(
    rewards: ArrayLike,
    *,
    reward_min: Number = 0.0,
    reward_max: Number = 1.0,
    max_weight: Number = 1e6,
    alpha: Number | None = None,
    beta: Number | None = None,
    axis_name: str | None = None,
) -> Array:
    """`A = (R - p) * min(1 / BetaPdf(p; alpha, beta), max_weight)`, with p the group's mean.

    Unless they are given, `alpha = max(1, 1 + a/3)` and `beta = max(1, 1 + b/3)`, where Beta(a, b)
    matches the mean and variance of p over the batch; equal means give `alpha = beta = 1`.
    Rewards `[P, G, K]` are decomposed: the result `[P, G]` is the mean of K separate advantages.

    A reward outside `[reward_min, reward_max]` raises, or gives NaN where the call is traced.
    """
    return bnpo_fit(
        rewards,
        reward_min=reward_min,
        reward_max=reward_max,
        max_weight=max_weight,
        alpha=alpha,
        beta=beta,
        axis_name=axis_name,
    ).advantages.mean(0)
