"""Policy-gradient losses.

In the formulas, A is the advantage, r is the probability ratio `exp(logp - old_logp)`, and `sg(x)`
is x with its gradient stopped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxrl_llm import clipping
from jaxrl_llm._stats import Number
from jaxrl_llm.errors import require
from jaxrl_llm.losses import aggregation as aggregate
from jaxrl_llm.losses.aggregation import Aggregation
from jaxrl_llm.losses.algebra import Loss, per_token

_Result = tuple[Array, dict[str, Any]]
_surrogate = partial(per_token, scaled_by_advantage=True)


def _log_ratio(logp: Array, old_logp: Array) -> Array:
    return jnp.clip(logp - old_logp, -clipping.MAX_LOG_RATIO, clipping.MAX_LOG_RATIO)


def ratio(logp: Array, old_logp: Array) -> Array:
    """The probability ratio of the policy to the old policy: `r = exp(logp - old_logp)`.

    The exponent is clamped to between -20 and 20, so that the ratio stays finite.

    Args:
        logp: `[..., T]`, the log-probs of T sampled tokens under the policy being trained.
        old_logp: `[..., T]`, their log-probs under the old policy.

    Returns:
        The ratios, `[..., T]`.

    Examples:
        >>> print(losses.ratio(jnp.log(jnp.array([0.6, 0.2])), jnp.log(jnp.array([0.4, 0.4]))))
        [1.5 0.5]
    """
    return jnp.exp(_log_ratio(logp, old_logp))


def _outside(r: Array, advantages: Array, low: Number, high: Number) -> Array:
    """Whether each token's ratio is already past its bound, in the direction that A pushes it."""
    return ((advantages > 0) & (r > high)) | ((advantages < 0) & (r < low))


def _clip(r: Array, advantages: Array, low: Number, high: Number) -> tuple[Array, Array]:
    """PPO's loss for each token, and whether the token is clipped and so has no gradient."""
    outside = _outside(r, advantages, low, high)
    return -advantages * jnp.where(outside, stop_gradient(jnp.clip(r, low, high)), r), outside


def _clip_metrics(outside: Array, old_logp: Array) -> dict[str, Any]:
    """The share of tokens that are clipped, overall and by their old probability q."""
    q = jnp.exp(old_logp)
    return {
        "clip_fraction": outside,
        "clip_fraction/q_under_0.01": (outside, q < 0.01),
        "clip_fraction/q_0.01_to_0.5": (outside, (q >= 0.01) & (q < 0.5)),
        "clip_fraction/q_over_0.5": (outside, q >= 0.5),
    }


def policy_gradient(aggregation: Aggregation = aggregate.seq_mean_token_sum) -> Loss:
    """REINFORCE's loss, `-A * logp`, where A is the advantage.

    Args:
        aggregation: The function that gives each token its weight, such as `token_mean`.

    Returns:
        A `Loss` that reads `logp` and `advantages`.

    Examples:
        >>> loss, logp = losses.policy_gradient(), jnp.array([-1.0, -3])
        >>> print(loss(logp=logp, advantages=0.5, mask=jnp.ones(2, bool)))
        2.0
    """
    return _surrogate(lambda logp, advantages: -advantages * logp, aggregation)


def clipped(
    bounds: Callable[[Array], tuple[Array, Array]] = clipping.fixed,
    aggregation: Aggregation = aggregate.seq_mean_token_mean,
    *,
    dual_clip: Number | None = None,
) -> Loss:
    """PPO's clipped loss, with any of the bounds in `clipping` (arXiv 1707.06347).

        loss = max(-A * r, -A * clip(r, low, high))

    A is the advantage and r is the probability ratio. A token has no gradient once its ratio has
    passed the bound in the direction that its advantage pushes it.

    Args:
        bounds: A function that takes `old_logp` and returns `(low, high)`. To change its widths,
            use `functools.partial(clipping.fixed, eps_high=0.3)`, for example.
        aggregation: The function that gives each token its weight, such as `token_mean`.
        dual_clip: If given, the loss of a token with a negative advantage is at most
            `-A * dual_clip`.

    Returns:
        A `Loss` that reads `logp`, `old_logp` and `advantages`. It logs `clip_fraction`, and with a
            dual clip also `dual_clip_fraction`.

    Examples:
        The ratio of 1.5 is clipped to 1.2 if the advantage is positive, and not if it is negative.

        >>> old_logp = jnp.log(jnp.array([0.4, 0.4]))
        >>> logp = jnp.log(jnp.array([0.6, 0.4]))  # the ratios are 1.5 and 1
        >>> given = {"old_logp": old_logp, "mask": jnp.ones(2, bool)}
        >>> print(losses.clipped()(logp=logp, advantages=1.0, **given))
        -1.1
        >>> print(losses.clipped()(logp=logp, advantages=-1.0, **given))
        1.25
    """

    def term(logp: Array, old_logp: Array, advantages: Array) -> _Result:
        r = ratio(logp, old_logp)
        loss, outside = _clip(r, advantages, *bounds(old_logp))
        metrics = _clip_metrics(outside, old_logp)
        if dual_clip is None:
            return loss, metrics
        capped = (advantages < 0) & (r > dual_clip)
        metrics["dual_clip_fraction"] = capped
        return jnp.where(capped, -advantages * dual_clip, loss), metrics

    return _surrogate(term, aggregation)


def gspo(
    aggregation: Aggregation = aggregate.seq_mean_token_mean,
    *,
    eps_low: Number = 3e-4,
    eps_high: Number = 4e-4,
) -> Loss:
    """GSPO's loss, which clips one ratio for the whole response (arXiv 2507.18071).

        s = exp(min(mean(log r), 10))
        loss = max(-A * s, -A * clip(s, 1 - eps_low, 1 + eps_high))

    A is the advantage, and s is the geometric mean of the ratios r of the response's tokens.

    Args:
        aggregation: The function that gives each token its weight, such as `token_mean`.
        eps_low: How far s may fall below 1.
        eps_high: How far s may rise above 1.

    Returns:
        A `Loss` that reads `logp`, `old_logp` and `advantages`. It logs `clip_fraction`, which
            counts every token of a clipped response.

    Examples:
        Here s is 1.5, which is clipped only if the advantage is positive.

        >>> old_logp = jnp.log(jnp.array([0.4, 0.4]))
        >>> logp = jnp.log(jnp.array([0.9, 0.4]))  # the ratios are 2.25 and 1
        >>> given = {"old_logp": old_logp, "mask": jnp.ones(2, bool)}
        >>> print(losses.gspo(eps_high=0.2)(logp=logp, advantages=1.0, **given))
        -1.2
        >>> print(losses.gspo(eps_high=0.2)(logp=logp, advantages=-1.0, **given))
        1.5
    """

    def term(logp: Array, old_logp: Array, advantages: Array, mask: Array) -> _Result:
        weighted = _log_ratio(logp, old_logp) * aggregate.seq_sum_token_mean(mask)
        # The second summand is 0 in value. So every token has its response's mean log-ratio, and
        # the gradient flows only through the token's own log-prob.
        log_s = stop_gradient(weighted.sum(-1, keepdims=True)) + (logp - stop_gradient(logp))
        s = jnp.exp(jnp.minimum(log_s, 10))
        loss, outside = _clip(s, advantages, 1 - eps_low, 1 + eps_high)
        return loss, {"clip_fraction": outside}

    return _surrogate(term, aggregation)


def cispo(
    aggregation: Aggregation = aggregate.token_mean,
    *,
    eps_low: Number = 1.0,
    eps_high: Number = 0.2,
) -> Loss:
    """CISPO's loss, which clips the importance weight and not the gradient (arXiv 2506.13585).

        loss = -sg(clip(r, 1 - eps_low, 1 + eps_high)) * A * logp

    A is the advantage, r is the probability ratio, and `sg` stops the gradient. Unlike in PPO, a
    clipped token still has a gradient.

    Args:
        aggregation: The function that gives each token its weight, such as `token_mean`.
        eps_low: How far the weight may fall below 1. At the default of 1 there is no lower bound.
        eps_high: How far the weight may rise above 1.

    Returns:
        A `Loss` that reads `logp`, `old_logp` and `advantages`. It logs `clip_fraction`, the share
            of tokens whose weight was clipped and whose advantage is not 0.

    Examples:
        The weights are 1.2 and 1, and the loss is a mean over the two tokens.

        >>> old_logp = jnp.log(jnp.array([0.4, 0.4]))
        >>> logp = jnp.log(jnp.array([0.6, 0.4]))  # the ratios are 1.5 and 1
        >>> given = {"old_logp": old_logp, "mask": jnp.ones(2, bool)}
        >>> print(jax.grad(lambda x: losses.cispo()(logp=x, advantages=1.0, **given))(logp))
        [-0.6 -0.5]
    """

    def term(logp: Array, old_logp: Array, advantages: Array) -> _Result:
        r = ratio(logp, old_logp)
        weight = stop_gradient(jnp.clip(r, 1 - eps_low, 1 + eps_high))
        changed = ((r < 1 - eps_low) | (r > 1 + eps_high)) & (advantages != 0)
        return -weight * advantages * logp, _clip_metrics(changed, old_logp)

    return _surrogate(term, aggregation)


def dppo(
    aggregation: Aggregation = aggregate.seq_mean_token_sum_norm,
    *,
    delta: Number | None = None,
    divergence: clipping.Divergence = "tv",
    max_ratio: Number | None = None,
) -> Loss:
    """DPPO's loss, which drops the tokens whose probability has moved too far (arXiv 2602.04879).

        loss = -sg(min(r, max_ratio)) * A * logp

    A is the advantage, r is the probability ratio, and `sg` stops the gradient. A token's loss is 0
    if its ratio has passed the bound of `clipping.dppo` in the direction that A pushes it. Such a
    token still counts in the aggregation's denominator.

    Args:
        aggregation: The function that gives each token its weight, such as `token_mean`.
        delta: The largest divergence allowed. By default it is 0.15 for "tv" and 0.05 for "kl".
        divergence: "tv" for the total variation, or "kl" for the KL divergence.
        max_ratio: If given, the importance weight is capped at this value.

    Returns:
        A `Loss` that reads `logp`, `old_logp` and `advantages`. It logs the share of tokens that
            were dropped as `clip_fraction`.

    Examples:
        The first token's probability has risen by 0.2, which is more than 0.15, so it is dropped.

        >>> old_logp = jnp.log(jnp.array([0.4, 0.4]))
        >>> logp = jnp.log(jnp.array([0.6, 0.4]))  # the ratios are 1.5 and 1
        >>> given = {"old_logp": old_logp, "mask": jnp.ones(2, bool)}
        >>> print(jax.grad(lambda x: losses.dppo()(logp=x, advantages=1.0, **given))(logp))
        [ 0.  -0.5]
    """

    def term(logp: Array, old_logp: Array, advantages: Array) -> _Result:
        r = stop_gradient(ratio(logp, old_logp))
        outside = _outside(r, advantages, *clipping.dppo(old_logp, delta, divergence))
        weight = jnp.where(outside, 0, jnp.clip(r, max=max_ratio))
        return -weight * advantages * logp, _clip_metrics(outside, old_logp)

    return _surrogate(term, aggregation)


def sapo(
    aggregation: Aggregation = aggregate.seq_mean_token_mean,
    *,
    tau_pos: Number = 1.0,
    tau_neg: Number = 1.05,
) -> Loss:
    """SAPO's loss, which has a smooth gate in place of clipping (arXiv 2511.20347).

        loss = -A * (4 / tau) * sigmoid(tau * (r - 1))

    A is the advantage and r is the probability ratio. At `r = 1` the gradient is the same as PPO's,
    and it fades as r moves away in either direction.

    Args:
        aggregation: The function that gives each token its weight, such as `token_mean`.
        tau_pos: The value of tau where A is positive. The higher it is, the sooner the gradient
            fades.
        tau_neg: The value of tau where A is negative.

    Returns:
        A `Loss` that reads `logp`, `old_logp` and `advantages`.

    Examples:
        This is the mean of `-4 * sigmoid(0.5)` and `-4 * sigmoid(0)`.

        >>> old_logp = jnp.log(jnp.array([0.4, 0.4]))
        >>> logp = jnp.log(jnp.array([0.6, 0.4]))  # the ratios are 1.5 and 1
        >>> given = {"old_logp": old_logp, "mask": jnp.ones(2, bool)}
        >>> print(losses.sapo()(logp=logp, advantages=1.0, **given))
        -2.245
    """
    for name, tau in (("tau_pos", tau_pos), ("tau_neg", tau_neg)):
        if isinstance(tau, int | float):
            require(tau > 0, f"{name} must be above 0, not {tau}.")

    def term(logp: Array, old_logp: Array, advantages: Array) -> Array:
        tau = jnp.where(advantages > 0, tau_pos, tau_neg)
        return -advantages * 4 / tau * jax.nn.sigmoid(tau * (ratio(logp, old_logp) - 1))

    return _surrogate(term, aggregation)


def gmpo(
    aggregation: Aggregation = aggregate.seq_mean_token_mean,
    *,
    eps_low: Number = 0.4,
    eps_high: Number = 0.4,
) -> Loss:
    """GMPO's loss: the geometric mean of a response's clipped ratios (arXiv 2507.20673).

        loss = -A * exp(mean(clipped log r))

    A is the advantage, r is a token's probability ratio, and the mean is over the response.

    Args:
        aggregation: The function that gives each token its weight, such as `token_mean`.
        eps_low: Where A is negative, a token's `log r` is clipped to at least `-eps_low`.
        eps_high: Where A is positive, a token's `log r` is clipped to at most `eps_high`.

    Returns:
        A `Loss` that reads `logp`, `old_logp` and `advantages`. It logs `clip_fraction`.

    Examples:
        The log-ratios 0.811 and 0 are clipped to 0.4 and 0, so the loss is `-exp(0.2)`.

        >>> old_logp = jnp.log(jnp.array([0.4, 0.4]))
        >>> logp = jnp.log(jnp.array([0.9, 0.4]))  # the ratios are 2.25 and 1
        >>> given = {"old_logp": old_logp, "mask": jnp.ones(2, bool)}
        >>> print(losses.gmpo()(logp=logp, advantages=1.0, **given))
        -1.221
    """

    def term(logp: Array, old_logp: Array, advantages: Array, mask: Array) -> _Result:
        log_r = _log_ratio(logp, old_logp)
        outside = _outside(log_r, advantages, -eps_low, eps_high)
        held = jnp.where(outside, stop_gradient(jnp.clip(log_r, -eps_low, eps_high)), log_r)
        mean = (held * aggregate.seq_sum_token_mean(mask)).sum(-1, keepdims=True)
        # As in GSPO, every token has its response's value, and the gradient flows only through the
        # token's own log-prob. A weight on one token then scales that token's gradient alone.
        s = jnp.exp(stop_gradient(mean) + (held - stop_gradient(held)))
        return -advantages * s, _clip_metrics(outside, old_logp)

    return _surrogate(term, aggregation)
