"""From logits to a distribution, and from that to a token."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm._stats import Number
from jaxrl_llm.models.attention import KEPT
from jaxrl_llm.models.packing import Packing
from jaxrl_llm.rollout import Scores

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


def _blocks(logits: Array) -> Array:
    spare = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % _BLOCK)]
    return jnp.pad(logits, spare, constant_values=_NEVER).reshape(*logits.shape[:-1], -1, _BLOCK)


def _draw(key: Array, logits: Array, greedy: Array, rows: Packing) -> Array:
    """An exact categorical draw: a block of tokens, then one in it, for far fewer random bits.

    The noise is drawn for every row and then packed, so that packing changes no token.
    """

    def pick(key: Array, best: Array, masses: Array) -> Array:
        noise = rows.pack(jax.random.gumbel(key, (*rows.shape, masses.shape[-1]), jnp.float32))
        return jnp.where(greedy[..., None], best, masses + noise).argmax(-1)

    blocks, (outer, inner) = _blocks(logits), jax.random.split(key)
    block = pick(outer, blocks.max(-1), _moments(blocks)[0])
    within = jnp.take_along_axis(blocks, block[..., None, None], -2)[..., 0, :]
    return jnp.int32(block * _BLOCK + pick(inner, within, within))


def _moments(logits: Array) -> tuple[Array, Array]:
    """The log of the normaliser and the entropy, from one exponential."""
    shape = logits.shape[:-1]
    logits = jnp.squeeze(logits, [i for i, size in enumerate(shape) if size == 1])  # see Norm
    top = logits.max(-1, keepdims=True)
    weights = jnp.exp(logits - top)
    total = weights.sum(-1)
    normaliser = top[..., 0] + jnp.log(total)
    entropy = jnp.maximum(normaliser - (weights * logits).sum(-1) / total, 0)
    return normaliser.reshape(shape), entropy.reshape(shape)


def _at(logits: Array, tokens: Array) -> Array:
    return jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0]


@jax.custom_jvp
def categorical_scores(logits: Array, tokens: Array) -> Scores:
    """The log-prob of `tokens` `[...]` under `logits` `[..., vocabulary]`, and the entropy."""
    normaliser, entropy = _moments(logits)
    return Scores(_at(logits, tokens) - normaliser, entropy)


@categorical_scores.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Scores, Scores]:
    """Written out, so that the backward pass is one sweep over the logits."""
    logits, tokens = primals
    normaliser, entropy = checkpoint_name(_moments(logits), KEPT)
    logp, chosen = logits - normaliser[..., None], jnp.arange(logits.shape[-1]) == tokens[..., None]
    slopes = chosen - jnp.exp(logp), -jnp.exp(logp) * (logp + entropy[..., None])
    scores = Scores(_at(logits, tokens) - normaliser, entropy)
    return scores, Scores(*((x * tangents[0]).sum(-1) for x in slopes))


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
    masses, within = _moments(_blocks(logits))  # which the draw shares, unless it is filtered
    normaliser, between = _moments(masses)
    entropy = between + (jnp.exp(masses - normaliser[..., None]) * within).sum(-1)
    return tokens, Scores(_at(logits, tokens) - normaliser, entropy)
