"""Advantages and targets `[P, G, T]` from a critic's values (1506.02438).

`values[..., t]` is the value of the prefix before token t. After the last token it is 0, whether
or not the response was cut off.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm._stats import Number, constant, divide
from jaxrl_llm.advantages.tokenwise import graded, reward_to_go, token_rewards, whiten


def adaptive_lambda(mask: ArrayLike, kappa: Number = 0.4) -> Array:
    """`clamp(1 - 1 / (kappa L), 0, 1)` for each response of L tokens (2504.05118)."""
    reach = kappa * jnp.asarray(mask, bool).sum(-1)
    return jnp.maximum(divide(reach - 1, reach), 0)


def gae(
    rewards: ArrayLike,
    mask: ArrayLike,
    values: ArrayLike,
    *,
    lam: Number = 0.95,
    gamma: Number = 1.0,
    token_penalty: ArrayLike = 0.0,
    whitened: bool = False,
    axis_name: str | None = None,
) -> Array:
    """GAE: `A_t = reward_t + gamma V_(t+1) - V_t + gamma lam A_(t+1)`.

    The reward sits on the last valid token, and `token_penalty` is taken from every token.
    `lam` may be `[P, G]`.
    """
    valid = graded(rewards, mask)
    now = jnp.where(valid, constant(values), 0)
    later = jnp.concatenate([now[..., 1:], jnp.zeros_like(now[..., :1])], -1)
    errors = token_rewards(rewards, valid) - token_penalty + gamma * later - now
    result = reward_to_go(errors, valid, gamma * lam)
    return whiten(result, valid, axis_name=axis_name) if whitened else result


def lambda_returns(
    rewards: ArrayLike,
    mask: ArrayLike,
    values: ArrayLike,
    *,
    lam: Number = 1.0,
    gamma: Number = 1.0,
    token_penalty: ArrayLike = 0.0,
) -> Array:
    """A critic's target, `gae + values`. With `lam` and `gamma` at 1 it is the reward itself."""
    options: dict[str, Any] = {"lam": lam, "gamma": gamma, "token_penalty": token_penalty}
    targets = gae(rewards, mask, values, **options) + constant(values)
    return jnp.where(graded(rewards, mask), targets, 0)
