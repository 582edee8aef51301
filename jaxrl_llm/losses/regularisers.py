"""KL and entropy terms to add to a policy loss. By default they use that loss's aggregation."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxrl_llm.clipping import MAX_LOG_RATIO
from jaxrl_llm.errors import require
from jaxrl_llm.losses.aggregation import Aggregation
from jaxrl_llm.losses.algebra import Loss, per_token
from jaxrl_llm.losses.divergences import exact_kl
from jaxrl_llm.losses.surrogates import ratio


def k1(logp: Array, ref_logp: Array) -> Array:
    """The k1 estimate of KL(policy, reference): `d = logp - ref_logp`.

    On the policy's own samples, its mean is the divergence. Its gradient is not an estimate of the
    divergence's gradient.

    Args:
        logp: `[..., T]`, the log-probs of T sampled tokens under the policy.
        ref_logp: `[..., T]`, their log-probs under the reference policy.

    Returns:
        The estimate at each token, `[..., T]`.

    Examples:
        >>> print(losses.k1(jnp.array([-1.0, -2]), jnp.array([-2.0, -1])))
        [ 1. -1.]
    """
    return logp - ref_logp


def k2(logp: Array, ref_logp: Array) -> Array:
    """The k2 estimate of KL(policy, reference): `d^2 / 2`, where `d = logp - ref_logp`.

    On the policy's own samples, its gradient is an unbiased estimate of the divergence's gradient.

    Args:
        logp: `[..., T]`, the log-probs of T sampled tokens under the policy.
        ref_logp: `[..., T]`, their log-probs under the reference policy.

    Returns:
        The estimate at each token, `[..., T]`.

    Examples:
        >>> print(losses.k2(jnp.array([-1.0, -2]), jnp.array([-2.0, -1])))
        [0.5 0.5]
    """
    return (logp - ref_logp) ** 2 / 2


def k3(logp: Array, ref_logp: Array) -> Array:
    """The k3 estimate of KL(policy, reference): `exp(-d) + d - 1`, where `d = logp - ref_logp`.

    It is never negative, and is the estimate that GRPO uses (arXiv 2402.03300). To keep it finite,
    d is clamped to between -20 and 20, and the result is capped at 10.

    Args:
        logp: `[..., T]`, the log-probs of T sampled tokens under the policy.
        ref_logp: `[..., T]`, their log-probs under the reference policy.

    Returns:
        The estimate at each token, `[..., T]`.

    Examples:
        >>> print(losses.k3(jnp.array([-1.0, -2]), jnp.array([-2.0, -1])))
        [0.368 0.718]
    """
    d = jnp.clip(logp - ref_logp, -MAX_LOG_RATIO, MAX_LOG_RATIO)
    return jnp.minimum(jnp.expm1(-d) + d, 10)


def _k3_times_ratio(logp: Array, old_logp: Array, ref_logp: Array) -> Array:
    """The product of k3 and the ratio r, multiplied out.

    In this form the gradient, `(logp - ref_logp) * r`, is not computed as a difference of large
    numbers. There is no cap, because a capped k3 times r would lower the probability of a token
    that is already far less likely than under the reference.
    """
    return ratio(ref_logp, old_logp) + (logp - ref_logp - 1) * ratio(logp, old_logp)


def kl(
    estimator: str | Callable[[Array, Array], Array] = "k3",
    aggregation: Aggregation | None = None,
    *,
    corrected: bool = False,
) -> Loss:
    """A loss term that estimates KL(policy, reference) at each token, or computes it exactly.

    Args:
        estimator: "k1", "k2" or "k3", or your own function of `logp` and `ref_logp`. "exact" is
            `exact_kl`, the sum over the whole vocabulary.
        aggregation: The function that gives each token its weight. By default it is that of the
            loss that this one is added to, or else `token_mean`.
        corrected: Whether to multiply the estimate by the ratio `r = exp(logp - old_logp)`, with
            the gradient flowing through both (arXiv 2512.02556). For k1 and k3, the expected
            gradient is then that of the divergence itself, on every update of a rollout. For k2 it
            is not. The corrected k3 has no cap.

    Returns:
        A `Loss` that reads `logp` and `ref_logp`, and `old_logp` if it is corrected. Each is
            `[..., T]` for responses padded to T tokens. The exact one reads `logits` and
            `ref_logits` instead.

    Examples:
        This is the mean of k3's values, 0.368 and 0.718.

        >>> logp, ref_logp = jnp.array([-1.0, -2]), jnp.array([-2.0, -1])
        >>> print(losses.kl()(logp=logp, ref_logp=ref_logp, mask=jnp.ones(2, bool)))
        0.543
    """
    if estimator == "exact":
        require(not corrected, "The exact KL needs no correction. Remove corrected=True.")
        return per_token(exact_kl, aggregation)
    known = {"k1": k1, "k2": k2, "k3": k3}
    require(
        callable(estimator) or estimator in known,
        f"The KL estimator must be k1, k2, k3 or exact, not {estimator!r}.",
    )
    function = estimator if callable(estimator) else known[estimator]
    if corrected and function is k3:
        return per_token(_k3_times_ratio, aggregation)
    if corrected:
        return per_token(
            lambda logp, old_logp, ref_logp: function(logp, ref_logp) * ratio(logp, old_logp),
            aggregation,
        )
    return per_token(lambda logp, ref_logp: function(logp, ref_logp), aggregation)


def entropy(aggregation: Aggregation | None = None) -> Loss:
    """The policy's entropy at each token, `-sum(p * log p)` over the vocabulary.

    Subtract it from a loss to give a bonus for entropy: `loss - 0.01 * entropy()`.

    Args:
        aggregation: The function that gives each token its weight. By default it is that of the
            loss that this one is added to, or else `token_mean`.

    Returns:
        A `Loss` that reads `entropy`, `[..., T]` for responses padded to T tokens.

    Examples:
        >>> bonus = -0.01 * losses.entropy()
        >>> print(bonus(entropy=jnp.array([1.0, 3]), mask=jnp.ones(2, bool)))
        -0.02
    """
    return per_token(lambda entropy: entropy, aggregation)
