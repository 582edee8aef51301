"""A policy's distribution over tokens, as the sampler and the trainer both define it."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm._stats import Number
from jaxrl_llm.models import layout
from jaxrl_llm.models.attention import KEPT
from jaxrl_llm.rollout import Scores

# The logit of a token that cannot be drawn. It is finite, so that the token's term in the entropy,
# `probability * log-probability`, is 0 and not NaN.
NEVER = -1e30
_CPU_CACHED = 2**22  # about as many logits as stay in a CPU's cache


def tempered(logits: Array, temperature: Number, real_tokens: int) -> Array:
    """The logits divided by the temperature, in float32. A temperature of 0 leaves them unscaled.

    A model may have more logits than its tokenizer has tokens. Those after the first `real_tokens`
    are given a probability of 0.
    """
    scaled = logits.astype(jnp.float32) / jnp.where(temperature > 0, temperature, 1)
    if real_tokens >= logits.shape[-1]:
        return scaled
    return jnp.where(jnp.arange(logits.shape[-1]) < real_tokens, scaled, NEVER)


def moments(logits: Array) -> tuple[Array, Array]:
    """The log-sum-exp of `logits` and their softmax's entropy, exponentiating them only once."""
    if layout.sizes() or logits.size <= _CPU_CACHED:
        return _moments(logits)
    return jax.lax.platform_dependent(logits, cpu=_moments_by_slices, default=_moments)


def _moments_by_slices(logits: Array) -> tuple[Array, Array]:
    """A few positions at a time, so that a CPU never writes the exponentials to its memory."""
    *shape, vocabulary = logits.shape
    slices = logits.reshape(-1, math.gcd(math.prod(shape), 8), vocabulary)
    normaliser, entropy = jax.lax.map(_moments, slices)
    return normaliser.reshape(shape), entropy.reshape(shape)


def _moments(logits: Array) -> tuple[Array, Array]:
    shape = logits.shape[:-1]
    # On a CPU, JAX 0.10 sums several times slower if an axis has size 1.
    logits = jnp.squeeze(logits, [i for i, size in enumerate(shape) if size == 1])
    top = logits.max(-1, keepdims=True)
    weights = jnp.exp(logits - top)
    total = weights.sum(-1)
    normaliser = top[..., 0] + jnp.log(total)
    entropy = jnp.maximum(normaliser - (weights * logits).sum(-1) / total, 0)
    return normaliser.reshape(shape), entropy.reshape(shape)


def logit_of(logits: Array, tokens: Array) -> Array:
    return jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0]


@jax.custom_jvp
def categorical_scores(logits: Array, tokens: Array) -> Scores:
    """The log-prob of `tokens` `[...]` under `logits` `[..., vocabulary]`, and the entropy."""
    normaliser, entropy = moments(logits)
    return Scores(logit_of(logits, tokens) - normaliser, entropy)


@categorical_scores.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Scores, Scores]:
    """The derivative is written by hand, so that the backward pass reads the logits only once."""
    logits, tokens = primals
    normaliser, entropy = checkpoint_name(moments(logits), KEPT)
    logp, chosen = logits - normaliser[..., None], jnp.arange(logits.shape[-1]) == tokens[..., None]
    slopes = chosen - jnp.exp(logp), -jnp.exp(logp) * (logp + entropy[..., None])
    scores = Scores(logit_of(logits, tokens) - normaliser, entropy)
    return scores, Scores(*((x * tangents[0]).sum(-1) for x in slopes))
