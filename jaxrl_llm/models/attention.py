"""Attention in which a group of responses shares one copy of its prompt's keys and values.

Letters in shapes: p prompts, g group, s prompt positions, t and u response positions, k key-value
heads, r query heads per key-value head, d head size. Queries arrive scaled.
"""

import functools
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm.models.packing import Packing

_HIDDEN = -1e30  # finite, so that a row of padding alone still has a softmax
KEPT = "softmax"  # names the results that a backward pass need not recompute
_BLOCK, _MOST_BLOCKS = 64, 4


class KeysValues(NamedTuple):
    """Keys `[..., d, positions]` and values `[..., positions, d]`, as their products read them."""

    keys: Array
    values: Array

    @classmethod
    def of_prompt(cls, k: Array, v: Array) -> "KeysValues":
        return cls(rearrange(k, "p s k d -> p k d s"), rearrange(v, "p s k d -> p k s d"))


class Cache(NamedTuple):
    """One layer's memory while decoding."""

    prompt: KeysValues  # for each [p, k]
    responses: KeysValues  # for each [row, k]


class _Share(NamedTuple):
    """A softmax over some of a query's keys, not yet normalised."""

    top: Array  # [..., 1]: the highest score
    total: Array  # [..., 1]: the sum of exp(score - top)
    mixed: Array  # [..., d]: the values, weighted in the same way


def _attend(q: Array, memory: KeysValues, visible: Array) -> _Share:
    scores = jnp.matmul(q, memory.keys, preferred_element_type=jnp.float32)
    scores = jnp.where(visible, scores, _HIDDEN)
    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=_HIDDEN))
    top = checkpoint_name(top, KEPT)
    weights = jnp.exp(scores - top)
    return _Share(top, weights.sum(-1, keepdims=True), weights.astype(q.dtype) @ memory.values)


@jax.custom_jvp
def _normalised(mixed: Array, total: Array) -> Array:
    return mixed / total


@_normalised.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """In terms of the result, so that `mixed` is neither kept nor recomputed."""
    out, total = (checkpoint_name(x, KEPT) for x in (_normalised(*primals), primals[1]))
    return out, (tangents[0] - out * tangents[1]) / total


def _softmax(*shares: _Share) -> Array:
    top = functools.reduce(jnp.maximum, [share.top for share in shares])
    scaled = [[jnp.exp(x.top - top) * part for part in (x.mixed, x.total)] for x in shares]
    return _normalised(*map(sum, zip(*scaled, strict=True))).astype(shares[0].mixed.dtype)


def _causal(q: Array, memory: KeysValues, mask: Array) -> _Share:
    """Queries `[..., t r, d]` see the keys up to their own, in blocks that skip the later ones."""
    length = memory.keys.shape[-1]
    heads, blocks = q.shape[-2] // max(length, 1), min(max(length // _BLOCK, 1), _MOST_BLOCKS)
    shares = []
    for start, end in pairwise(length * i // blocks for i in range(blocks + 1)):
        earlier = jnp.arange(end) <= jnp.repeat(jnp.arange(start, end), heads)[:, None]
        seen = KeysValues(memory.keys[..., :end], memory.values[..., :end, :])
        own = q[..., start * heads : end * heads, :]
        shares.append(_attend(own, seen, earlier & mask[..., :end]))
    return _Share(*(jnp.concatenate(parts, -2) for parts in zip(*shares, strict=True)))


def grouped(
    q: Array, k: Array, v: Array, *, prompt_mask: Array, group: int
) -> tuple[Array, KeysValues]:
    """Causal attention over rows that hold a prompt and then `group` responses (0 for none).

    `q` is `[p, s + g t, k, r, d]`, as is the output, which comes with the prompt's keys and values.
    """
    s, r, visible = prompt_mask.shape[1], q.shape[3], prompt_mask[:, None, None]
    prompt = KeysValues.of_prompt(k[:, :s], v[:, :s])
    out = _softmax(_causal(rearrange(q[:, :s], "p s k r d -> p k (s r) d"), prompt, visible))
    if group:
        q = rearrange(q[:, s:], "p n k r d -> p k (n r) d")
        keys = rearrange(k[:, s:], "p (g u) k d -> p k g d u", g=group)
        values = rearrange(v[:, s:], "p (g u) k d -> p k g u d", g=group)
        each = rearrange(q, "p k (g m) d -> p k g m d", g=group)
        own = _causal(each, KeysValues(keys, values), jnp.ones(keys.shape[-1], bool))
        own = _Share(*(rearrange(x, "p k g m d -> p k (g m) d") for x in own))
        out = jnp.concatenate([out, _softmax(_attend(q, prompt, visible), own)], 2)
    return rearrange(out, "p k (n r) d -> p n k r d", r=r), prompt


def cached(
    q: Array, k: Array, v: Array, *, prompt_mask: Array, cache: Cache, index: Array, rows: Packing
) -> tuple[Array, Cache]:
    """Attention for token `index` of every response, `[p, g, k, r, d]`, which joins the cache.

    The responses, and their part of the cache, are packed as `rows`.
    """
    write, (keys, values) = jax.lax.dynamic_update_index_in_dim, cache.responses
    each, k, v = (jax.lax.collapse(x, 0, 2) for x in (q, k, v))
    memory = KeysValues(write(keys, k, index, 3), write(values, v, index, 2))
    own = _attend(each, memory, jnp.arange(keys.shape[-1]) <= index)
    own = _Share(*(x.reshape(*q.shape[:-1], -1) for x in own))
    together = rearrange(rows.unpack(q), "p g k r d -> p k (g r) d")
    shared = _attend(together, cache.prompt, prompt_mask[:, None, None])
    shared = _Share(*(rearrange(x, "p k (g r) d -> p g k r d", r=q.shape[3]) for x in shared))
    return _softmax(rows.pack(shared), own), Cache(cache.prompt, memory)
