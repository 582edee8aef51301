"""Draw a token from logits, which top-k and top-p may filter."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import Number
from jaxrl_llm.models.packing import Packing
from jaxrl_llm.rollout import Scores
from jaxrl_llm.sampling.softmax import NEVER, logit_of, moments

_BLOCK = 128


def _top_k(logits: Array, k: int) -> Array:
    lowest = jax.lax.top_k(logits, min(k, logits.shape[-1]))[0][..., -1:]
    return jnp.where(logits >= lowest, logits, NEVER)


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
    return jnp.where(bits >= jnp.minimum(cut, bits.max(-1, keepdims=True)), logits, NEVER)


def _blocks(logits: Array) -> Array:
    spare = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % _BLOCK)]
    return jnp.pad(logits, spare, constant_values=NEVER).reshape(*logits.shape[:-1], -1, _BLOCK)


def _draw(key: Array, logits: Array, greedy: Array, rows: Packing) -> Array:
    """An exact categorical draw: a block of tokens, then one in it, for far fewer random bits.

    The noise is drawn for every row and then packed, so that packing changes no token.
    """

    def pick(key: Array, best: Array, masses: Array) -> Array:
        noise = rows.pack(jax.random.gumbel(key, (*rows.shape, masses.shape[-1]), jnp.float32))
        return jnp.where(greedy[..., None], best, masses + noise).argmax(-1)

    blocks, (outer, inner) = _blocks(logits), jax.random.split(key)
    block = pick(outer, blocks.max(-1), moments(blocks)[0])
    within = jnp.take_along_axis(blocks, block[..., None, None], -2)[..., 0, :]
    return jnp.int32(block * _BLOCK + pick(inner, within, within))


def choose(
    key: Array,
    logits: Array,
    greedy: Array | bool = False,
    top_k: int | None = None,
    top_p: Number | None = None,
    rows: Packing | None = None,
) -> tuple[Array, Scores]:
    """Draw a token from each row of `logits`, or take the best where `greedy`, with its scores.

    The scores ignore the filters, as the trainer's do, so that their ratio starts at 1.
    """
    filtered = logits = logits.astype(jnp.float32)
    if top_k is not None:
        filtered = _top_k(filtered, top_k)
    if top_p is not None:
        filtered = _top_p(filtered, top_p)
    rows = rows or Packing(logits.shape[:-1])
    tokens = _draw(key, filtered, rows.pack(jnp.broadcast_to(greedy, rows.shape)), rows)
    masses, within = moments(_blocks(logits))  # which the draw shares, unless it is filtered
    normaliser, between = moments(masses)
    entropy = between + (jnp.exp(masses - normaliser[..., None]) * within).sum(-1)
    return tokens, Scores(logit_of(logits, tokens) - normaliser, entropy)
