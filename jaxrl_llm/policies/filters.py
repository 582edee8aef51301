"""Which tokens a policy's `top_k` and `top_p` leave to draw from, worked out from log-probs.

`sampling/token_choice.py` draws from the same tokens without sorting them. A token that ties with
one that is left is left too. A policy without those two attributes has no filter.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import Number
from jaxrl_llm.errors import require
from jaxrl_llm.policies.base import Policy
from jaxrl_llm.sampling.softmax import NEVER


def _filters(policy: Policy) -> tuple[int | None, Number | None]:
    return getattr(policy, "top_k", None), getattr(policy, "top_p", None)


def has_filter(policy: Policy) -> bool:
    return any(x is not None for x in _filters(policy))


def check_kept(policy: Policy, kept: int) -> None:
    """Refuse to work out `sampling_mask` from `kept` tokens if the filters may leave more."""
    if not has_filter(policy) or kept >= policy.vocabulary:
        return
    top_k = _filters(policy)[0]
    require(
        top_k is not None,
        "This method must know every token that top_p left to draw from, and those can be any "
        "number. Set top_k too (--top-k 64), or remove top_p.",
    )
    require(
        kept >= (top_k or 0),
        f"This method must know every token that top_k left to draw from, so keep_top ({kept}) "
        f"must be at least top_k ({top_k}). Raise it, or leave it out.",
    )


def sampling_mask(policy: Policy, top_logp: Array) -> Array:
    """Which of the likeliest tokens were left, given their log-probs `[..., K]`, highest first.

    It is false throughout if the policy has no filter, and where the log-probs are unknown.
    """
    (top_k, top_p), count = _filters(policy), top_logp.shape[-1]
    left = (top_logp > NEVER / 2) & has_filter(policy)
    if top_k is not None:
        left &= top_logp >= top_logp[..., min(top_k, count) - 1, None]
    if top_p is not None:
        chances = jax.nn.softmax(jnp.where(left, top_logp, NEVER))
        is_inside = (chances.cumsum(-1) - chances < top_p) | (jnp.arange(count) == 0)
        left &= top_logp >= jnp.where(is_inside, top_logp, 0).min(-1, keepdims=True)
    return left


def filtered(policy: Policy, logits: Array) -> Array:
    """Rule out the tokens that the filters do. This sorts `logits`, so keep those short."""
    if not has_filter(policy):
        return logits
    logp = jax.lax.stop_gradient(jax.nn.log_softmax(logits))
    ordered = jnp.sort(logp, descending=True)
    lowest = jnp.where(sampling_mask(policy, ordered), ordered, 0).min(-1, keepdims=True)
    return jnp.where(logp >= lowest, logits, NEVER)
