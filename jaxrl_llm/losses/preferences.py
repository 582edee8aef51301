"""Losses on responses that were ranked or given. Pairs are `[pairs, 2, T]`, the chosen first."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm._stats import Number, constant, divide
from jaxrl_llm.errors import require
from jaxrl_llm.losses.aggregation import Aggregation, token_mean
from jaxrl_llm.losses.algebra import Loss, per_pair, per_token

_Result = tuple[Array, dict[str, Array]]


def _check(beta: Number) -> None:
    require(not isinstance(beta, int | float) or beta > 0, f"beta must be above 0, not {beta}.")


def _gap(pair: Array) -> Array:
    return pair[..., 0] - pair[..., 1]


def _logistic(margin: Array, target: Number = 0.0) -> _Result:
    return jax.nn.softplus(target - margin), {"margin": margin, "margin_above_0": margin > 0}


def dpo(*, beta: Number = 0.1) -> Loss:
    """DPO: `softplus(-beta h)`, where h is the chosen's log-ratio to the reference minus the
    rejected's (2305.18290)."""
    _check(beta)
    return per_pair(lambda logp, ref_logp: _logistic(beta * _gap(logp - ref_logp)))


def simpo(*, beta: Number = 2.0, gamma_over_beta: Number = 0.25) -> Loss:
    """SimPO: `softplus(-beta (h - gamma_over_beta))`, where h is the chosen's mean log-prob minus
    the rejected's (2405.14734)."""
    _check(beta)
    return per_pair(
        lambda logp, lengths: _logistic(beta * _gap(logp / lengths), beta * gamma_over_beta)
    )


def bvpo(*, alpha: Number = 0.5, beta: Number = 0.1) -> Loss:
    """BVPO: `alpha DPO(pairs with traces) + (1 - alpha) DPO(empty-trace pairs)` (2510.05095).

    The input `thinking` `[pairs, 2]` says which are which. A term with no pairs is 0.
    """
    with_trace = dpo(beta=beta).where(lambda thinking: thinking, "trace")
    return alpha * with_trace + (1 - alpha) * dpo(beta=beta).where(
        lambda thinking: ~thinking, "empty"
    )


def supervised(aggregation: Aggregation = token_mean, *, min_reward: Number | None = 1.0) -> Loss:
    """`-logp` on the responses whose reward is `min_reward` or more, or with None on all.

    A pair's chosen response has reward 1 and its rejected one 0.
    """
    loss = per_token(lambda logp: -logp, aggregation)
    if min_reward is None:
        return loss
    return loss.where(lambda rewards: rewards >= min_reward, "supervised")


def optimal_alpha(
    trace_grads: ArrayLike, empty_grads: ArrayLike, marginal_grad: ArrayLike
) -> tuple[Array, Array]:
    """The alpha from 0 to 1 that minimises `E|alpha g_t + (1 - alpha) g_e - mu|^2`, and that error.

    The samples of `g_t` and `g_e` are `[samples, dim]`, paired by row. Equal ones give 0.5.
    """
    trace, empty, marginal = map(constant, (trace_grads, empty_grads, marginal_grad))
    chex.assert_equal_shape([trace, empty])
    apart, miss = trace - empty, marginal - empty
    spread = (apart**2).sum()
    alpha = jnp.where(spread > 0, jnp.clip(divide((miss * apart).sum(), spread), 0, 1), 0.5)
    return alpha, ((alpha * apart - miss) ** 2).sum(-1).mean()
