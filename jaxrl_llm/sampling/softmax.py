"""A policy's distribution over tokens, as the sampler and the trainer both define it."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm._stats import Number
from jaxrl_llm.models.attention import KEPT
from jaxrl_llm.rollout import Scores

NEVER = -1e30  # finite, so that `probability * log-probability` stays 0


def tempered(logits: Array, temperature: Number, real_tokens: int) -> Array:
    """The float32 logits of the policy.

    Temperature 0 leaves them unscaled. Rows of the head past `real_tokens` get no probability.
    """
    scaled = logits.astype(jnp.float32) / jnp.where(temperature > 0, temperature, 1)
    if real_tokens >= logits.shape[-1]:
        return scaled
    return jnp.where(jnp.arange(logits.shape[-1]) < real_tokens, scaled, NEVER)


def moments(logits: Array) -> tuple[Array, Array]:
    """The log of the normaliser and the entropy, from one exponential."""
    shape = logits.shape[:-1]
    logits = jnp.squeeze(logits, [i for i, size in enumerate(shape) if size == 1])  # see Norm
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
    """Written out, so that the backward pass is one sweep over the logits."""
    logits, tokens = primals
    normaliser, entropy = checkpoint_name(moments(logits), KEPT)
    logp, chosen = logits - normaliser[..., None], jnp.arange(logits.shape[-1]) == tokens[..., None]
    slopes = chosen - jnp.exp(logp), -jnp.exp(logp) * (logp + entropy[..., None])
    scores = Scores(logit_of(logits, tokens) - normaliser, entropy)
    return scores, Scores(*((x * tangents[0]).sum(-1) for x in slopes))
