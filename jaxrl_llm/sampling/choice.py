"""From logits to a distribution, and from that to a token."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import Number

_NEVER = -1e30  # finite, so that `probability * log-probability` stays 0
_BLOCK = 128


def tempered(logits: Array, temperature: Number, real_tokens: int) -> Array:
    """The float32 logits of the policy, as both the sampler and the trainer define it.

    Temperature 0 leaves them unscaled. Rows of the head past `real_tokens` get no probability.
    """
    scaled = logits.astype(jnp.float32) / jnp.where(temperature > 0, temperature, 1)
    if real_tokens >= logits.shape[-1]:
        return scaled
    return jnp.where(jnp.arange(logits.shape[-1]) < real_tokens, scaled, _NEVER)


def _top_k(logits: Array, k: int) -> Array:
    lowest = jax.lax.top_k(logits, min(k, logits.shape[-1]))[0][..., -1:]
    return jnp.where(logits >= lowest, logits, _NEVER)


def _top_p(logits: Array, p: Number) -> Array:
    """Keep the fewest likeliest tokens that hold `p` of the mass, found without a sort."""
    probability = jax.nn.softmax(logits)
    # Non-negative floats order as their bit patterns do, so the cut-off is built bit by bit.
    bits = jax.lax.bitcast_convert_type(probability, jnp.int32)

    def refine(i: Array, cut: Array) -> Array:
        higher = cut | (1 << (29 - i)).astype(jnp.int32)
        enough = jnp.sum(probability, -1, keepdims=True, where=bits >= higher) >= p
        return jnp.where(enough, higher, cut)

    cut = jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[..., :1]))
    return jnp.where(bits >= jnp.minimum(cut, bits.max(-1, keepdims=True)), logits, _NEVER)


def _draw(key: Array, logits: Array) -> Array:
    """An exact categorical draw: a block of tokens, then one in it, for far fewer random bits."""
    spare = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % _BLOCK)]
    blocks = jnp.pad(logits, spare, constant_values=_NEVER).reshape(*logits.shape[:-1], -1, _BLOCK)
    outer, inner = jax.random.split(key)
    block = jax.random.categorical(outer, jax.nn.logsumexp(blocks, -1))
    within = jnp.take_along_axis(blocks, block[..., None, None], -2)[..., 0, :]
    return block * _BLOCK + jax.random.categorical(inner, within)


def choose(
    key: Array,
    logits: Array,
    greedy: Array | bool = False,
    top_k: int | None = None,
    top_p: Number | None = None,
) -> tuple[Array, Array]:
    """Draw a token from each row of `logits`, or take the best where `greedy`, with its log-prob.

    The log-prob ignores the filters, as the trainer's does, so that their ratio starts at 1.
    """
    filtered = logits = logits.astype(jnp.float32)
    if top_k is not None:
        filtered = _top_k(filtered, top_k)
    if top_p is not None:
        filtered = _top_p(filtered, top_p)
    tokens = jnp.where(greedy, logits.argmax(-1), _draw(key, filtered)).astype(jnp.int32)
    chosen = jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0]
    return tokens, chosen - jax.nn.logsumexp(logits, -1)
