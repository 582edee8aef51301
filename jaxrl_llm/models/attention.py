"""Attention in which a group of responses shares one copy of its prompt's keys and values.

Letters in the einsums: p prompts, g group, s prompt positions, t and u response positions,
k key-value heads, r query heads per key-value head, d head size. Queries arrive scaled.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array

_HIDDEN = -1e30  # finite, so that a row of padding alone still has a softmax


class KeysValues(NamedTuple):
    """`[p, k, s, d]` for a prompt, `[p, k, g, u, d]` for responses."""

    keys: Array
    values: Array


class Cache(NamedTuple):
    """One layer's memory while decoding."""

    prompt: KeysValues
    responses: KeysValues


def _scores(pattern: str, queries: Array, keys: Array, visible: Array) -> Array:
    scores = jnp.einsum(pattern, queries, keys, preferred_element_type=jnp.float32)
    return jnp.where(visible, scores, _HIDDEN)


def _respond(q: Array, cache: Cache, prompt_mask: Array, visible: Array) -> Array:
    """Queries `[p, k, g, t, r, d]` attend to the prompt and to their `visible` `[t, u]` own."""
    prompt, own = cache
    shared = _scores("pkgtrd,pksd->pkgtrs", q, prompt.keys, prompt_mask[:, None, None, None, None])
    private = _scores("pkgtrd,pkgud->pkgtru", q, own.keys, visible[:, None])
    # One softmax over both sets of keys, without joining them.
    top = jnp.maximum(shared.max(-1, initial=_HIDDEN), private.max(-1))[..., None]
    shared, private = (jnp.exp(x - jax.lax.stop_gradient(top)) for x in (shared, private))
    mixed = jnp.einsum("pkgtrs,pksd->pkgtrd", shared.astype(q.dtype), prompt.values)
    mixed += jnp.einsum("pkgtru,pkgud->pkgtrd", private.astype(q.dtype), own.values)
    return (mixed / (shared.sum(-1) + private.sum(-1))[..., None]).astype(q.dtype)


def packed(
    q: Array, k: Array, v: Array, *, prompt_mask: Array, group: int
) -> tuple[Array, KeysValues]:
    """Causal attention over rows that hold a prompt and then `group` responses (0 for none).

    `q` is `[p, s + g t, k, r, d]`, as is the output, which comes with the prompt's keys and values.
    """
    s = prompt_mask.shape[1]
    prompt = KeysValues(*(rearrange(x[:, :s], "p s k d -> p k s d") for x in (k, v)))
    visible = prompt_mask[:, None, None, None] & jnp.tri(s, dtype=bool)[:, None]
    scores = _scores("ptkrd,pksd->pktrs", q[:, :s], prompt.keys, visible)
    out = jnp.einsum("pktrs,pksd->ptkrd", jax.nn.softmax(scores).astype(q.dtype), prompt.values)
    if not group:
        return out, prompt
    q, k, v = (rearrange(x[:, s:], "p (g t) k ... -> p k g t ...", g=group) for x in (q, k, v))
    causal = jnp.tri(q.shape[3], dtype=bool)
    responses = _respond(q, Cache(prompt, KeysValues(k, v)), prompt_mask, causal)
    return jnp.concatenate([out, rearrange(responses, "p k g t r d -> p (g t) k r d")], 1), prompt


def cached(
    q: Array, k: Array, v: Array, *, prompt_mask: Array, cache: Cache, index: Array
) -> tuple[Array, Cache]:
    """Attention for token `index` of every response, `[p, g, k, r, d]`, which joins the cache."""
    q, k, v = (rearrange(x, "p g k ... -> p k g 1 ...") for x in (q, k, v))
    written = (
        jax.lax.dynamic_update_slice_in_dim(buffer, new, index, axis=3)
        for buffer, new in zip(cache.responses, (k, v), strict=True)
    )
    cache = cache._replace(responses=KeysValues(*written))
    visible = jnp.arange(cache.responses.keys.shape[3])[None] <= index
    return rearrange(_respond(q, cache, prompt_mask, visible), "p k g 1 r d -> p g k r d"), cache
