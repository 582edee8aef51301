"""Trust regions: the sampler's log-probs in, `(low, high)` bounds on the probability ratio out.

Bounds have the shape of `old_logp` and carry no gradient. Below, q is `exp(old_logp)`.
The dual clip is an argument of `losses.clipped`, so that it combines with any of these.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm._stats import Number, constant
from jaxrl_llm.errors import require

__all__ = ["dppo", "dynamic", "fixed", "higher"]

MAX_LOG_RATIO = 20.0
Divergence = Literal["tv", "kl"]


def _probability(logp: ArrayLike) -> Array:
    """`exp(logp)`, kept just above 0 so that it can be divided by."""
    return jnp.maximum(jnp.exp(constant(logp)), 1e-30)


def fixed(
    old_logp: ArrayLike, eps_low: Number = 0.2, eps_high: Number = 0.2
) -> tuple[Array, Array]:
    """PPO's bounds: `1 - eps_low` and `1 + eps_high`."""
    ones = jnp.ones_like(constant(old_logp))
    return ones - eps_low, ones + eps_high


def higher(
    old_logp: ArrayLike, eps_low: Number = 0.2, eps_high: Number = 0.28
) -> tuple[Array, Array]:
    """DAPO's clip-higher: fixed bounds with more room above (2503.14476)."""
    return fixed(old_logp, eps_low, eps_high)


def dynamic(
    old_logp: ArrayLike, eps_low: Number = 0.16, eps_high: Number = 0.2, max_ratio: Number = 10.0
) -> tuple[Array, Array]:
    """DCPO's bounds, wider for rarer tokens: the solutions of `|(r - 1) r q| <= eps` (2509.02333).

    `low = (1 + sqrt(max(1 - 4 eps_low / q, 0))) / 2` and
    `high = min(max_ratio, (1 + sqrt(1 + 4 eps_high / q)) / 2)`.
    """
    q = _probability(old_logp)
    low = 0.5 + 0.5 * jnp.sqrt(jnp.maximum(1 - 4 * eps_low / q, 0))
    high = jnp.minimum(0.5 + 0.5 * jnp.sqrt(1 + 4 * eps_high / q), max_ratio)
    return low, high


def _binary_kl(old_logp: Array, logp: Array) -> Array:
    """The KL divergence between two policies' chances of this token against all others."""
    old_rest, rest = -jnp.expm1(old_logp), -jnp.expm1(logp)
    others = old_rest * jnp.log((old_rest + 1e-8) / (rest + 1e-8))
    return jnp.exp(old_logp) * (old_logp - logp) + others


def dppo(
    old_logp: ArrayLike, delta: Number | None = None, divergence: Divergence = "tv"
) -> tuple[Array, Array]:
    """DPPO's bounds: the ratios at which a token's divergence reaches `delta` (2602.04879).

    For "tv" (`delta` 0.15 by default) they are `1 -+ delta / q`, and `low` may be negative.
    For "kl" (0.05) they have no closed form and are found by bisection.
    """
    require(divergence in ("tv", "kl"), f'divergence must be "tv" or "kl", not {divergence!r}.')
    limit = {"tv": 0.15, "kl": 0.05}[divergence] if delta is None else delta
    q = _probability(old_logp)
    if divergence == "tv":
        return 1 - limit / q, 1 + limit / q
    logq = jnp.log(q)

    def edge(reach: Array) -> Array:
        def halve(i: Array, inside: Array) -> Array:
            further = inside + reach * 0.5 ** (i + 1)
            return jnp.where(_binary_kl(logq, logq + further) > limit, inside, further)

        return jnp.exp(jax.lax.fori_loop(0, 32, halve, jnp.zeros_like(logq * limit)))

    return edge(jnp.full_like(logq, -2 * MAX_LOG_RATIO)), edge(-logq)
