"""Divergences between whole distributions over the vocabulary, and the losses of distillation.

In the formulas, p is the softmax of the policy's `logits`, and q that of the other model's. Only
the policy's logits get a gradient. Everything here is elementwise or a sum over the vocabulary, so
a vocabulary that is sharded stays so.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxrl_llm._stats import Number
from jaxrl_llm.errors import require
from jaxrl_llm.losses.aggregation import Aggregation
from jaxrl_llm.losses.algebra import Loss, per_token
from jaxrl_llm.losses.surrogates import ratio

_Formula = Callable[..., tuple[Array, Array]]
"""Takes log p and log q. Gives a divergence `[...]`, and its gradient by p's logits `[..., V]`."""
_LOWEST = -1e30  # stands for a logit of minus infinity, at which `p * log p` would be NaN


def _log_softmax(logits: Array) -> Array:
    wide = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    return jax.nn.log_softmax(jnp.maximum(wide, _LOWEST))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _divergence(formula: _Formula, logits: Array, other: Array, *numbers: Array) -> Array:
    return formula(_log_softmax(logits), _log_softmax(other), *numbers)[0]


@_divergence.defjvp
def _(
    formula: _Formula, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """The derivative is written by hand, so that the backward pass is one product."""
    logits, other, *numbers = primals
    value, slope = formula(_log_softmax(logits), _log_softmax(stop_gradient(other)), *numbers)
    return value, (slope * tangents[0]).sum(-1)


def _reverse_kl(log_p: Array, log_q: Array) -> tuple[Array, Array]:
    p, gap = jnp.exp(log_p), log_p - log_q
    value = (p * gap).sum(-1)
    return value, p * (gap - value[..., None])


def _forward_kl(log_p: Array, log_q: Array) -> tuple[Array, Array]:
    q = jnp.exp(log_q)
    return (q * (log_q - log_p)).sum(-1), jnp.exp(log_p) - q


def _jsd(log_p: Array, log_q: Array, beta: Array) -> tuple[Array, Array]:
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    log_m = jnp.log(jnp.maximum((1 - beta) * p + beta * q, jnp.finfo(p.dtype).tiny))
    log_m = jnp.where(beta == 0, log_p, jnp.where(beta == 1, log_q, log_m))
    share = jnp.where((beta == 0) | (beta == 1), 1 - beta, beta)  # of q's divergence from m
    of_p, slope = _reverse_kl(log_p, log_m)
    value = share * (q * (log_q - log_m)).sum(-1) + (1 - share) * of_p
    return value, jnp.where(beta == 0, p - q, (1 - share) * slope)


def exact_kl(logits: Array, ref_logits: Array) -> Array:
    """KL(policy, reference) over the whole vocabulary: `sum(p * (log p - log q))`.

    p is the softmax of `logits`, and q that of `ref_logits`, which get no gradient.

    Args:
        logits: `[..., V]`, the policy's logits over V tokens.
        ref_logits: `[..., V]`, the reference's.

    Returns:
        The divergence at each position, `[...]`.

    Examples:
        >>> print(losses.exact_kl(jnp.log(jnp.array([0.5, 0.5])), jnp.log(jnp.array([0.9, 0.1]))))
        0.511
    """
    return _divergence(_reverse_kl, logits, ref_logits)


def jsd(logits: Array, teacher_logits: Array, beta: Number = 0.5) -> Array:
    """The generalised Jensen-Shannon divergence of GKD (arXiv 2306.13649).

        m = beta * q + (1 - beta) * p
        jsd = beta * KL(q, m) + (1 - beta) * KL(p, m)

    p is the softmax of `logits`, and q that of `teacher_logits`, which get no gradient. That
    formula is 0 if beta is 0 or 1. As in TRL, the result is then the divergence whose direction it
    takes near there: the forward KL(q, p) at 0, and the reverse KL(p, q) at 1.

    Args:
        logits: `[..., V]`, the policy's logits over V tokens.
        teacher_logits: `[..., V]`, the teacher's.
        beta: The teacher's share of the mixture m, from 0 to 1.

    Returns:
        The divergence at each position, `[...]`.

    Examples:
        >>> p, q = jnp.log(jnp.array([0.5, 0.5])), jnp.log(jnp.array([0.9, 0.1]))
        >>> print(jnp.stack([losses.jsd(p, q, beta) for beta in (0, 0.5, 1)]))
        [0.368 0.102 0.511]
    """
    if isinstance(beta, int | float) and beta in (0, 1):  # which saves a logarithm of each entry
        return _divergence(_reverse_kl if beta else _forward_kl, logits, teacher_logits)
    return _divergence(_jsd, logits, teacher_logits, stop_gradient(jnp.asarray(beta, float)))


def _sampled(logp: Array, sampler_logp: Array, teacher_logp: Array) -> Array:
    return (sampler_logp - teacher_logp) * ratio(logp, sampler_logp)


def distill(
    aggregation: Aggregation | None = None,
    *,
    divergence: str | None = None,
    beta: Number | None = None,
) -> Loss:
    """The loss of distillation, from a teacher's log-prob of each token or its whole distribution.

    By default the teacher grades only the sampled token:

        loss = (sampler_logp - teacher_logp) * exp(logp - sampler_logp)

    This is a policy-gradient loss with the advantage `teacher_logp - sampler_logp` and no clipping.
    While the policy is still the one that sampled, the expected gradient is that of KL(policy,
    teacher) at each sampled prefix.

    With a `divergence`, the loss at each position is that divergence over the whole vocabulary
    (arXiv 2306.13649). It does not matter then who wrote the responses.

    Args:
        aggregation: The function that gives each token its weight. By default it is that of the
            loss that this one is added to, or else `token_mean`.
        divergence: "forward_kl" for KL(teacher, policy), "reverse_kl" for KL(policy, teacher), or
            "jsd" for `jsd`. None uses the sampled token, unless `beta` is given.
        beta: The `beta` of `jsd`, by default 0.5. Giving it chooses that divergence.

    Returns:
        A `Loss` that reads `logp`, `sampler_logp` and `teacher_logp`, each `[..., T]` for responses
            padded to T tokens. With a divergence, it reads `logits` and `teacher_logits` instead.

    Examples:
        >>> logp, teacher_logp = jnp.array([-1.0, -1]), jnp.array([-2.0, -0.5])
        >>> loss, mask = losses.distill(), jnp.ones(2, bool)
        >>> print(loss(logp=logp, sampler_logp=logp, teacher_logp=teacher_logp, mask=mask))
        0.25
        >>> p, q = jnp.log(jnp.array([[0.5, 0.5]])), jnp.log(jnp.array([[0.9, 0.1]]))
        >>> loss = losses.distill(divergence="forward_kl")
        >>> print(loss(logits=p, teacher_logits=q, mask=jnp.ones(1, bool)))
        0.368
    """
    if divergence is None and beta is None:
        return per_token(_sampled, aggregation)
    name = "jsd" if divergence is None else str(divergence).replace("-", "_")
    betas = {"forward_kl": 0, "reverse_kl": 1, "jsd": 0.5 if beta is None else beta}
    require(name in betas, f"divergence must be one of {', '.join(betas)}, not {divergence!r}.")
    require(beta is None or name == "jsd", f"beta belongs to jsd, and not to {name}. Remove one.")
    if isinstance(beta, int | float):
        require(0 <= beta <= 1, f"beta must be from 0 to 1, not {beta}.")
    return per_token(partial(jsd, beta=betas[name]), aggregation)
