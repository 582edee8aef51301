"""Attention on one packed row, in plain JAX and in blocks, as in flash attention.

A block of queries visits only the blocks of keys that it sees. The work therefore grows with the
responses' own lengths, and not with the square of the row's. Letters in shapes are as in
`attention.py`, with N for the row's positions, b for blocks and n for the positions in a block.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl_llm._stats import most_in_lanes
from jaxrl_llm.models.attention import KEPT, KeysValues, Share, scores_of
from jaxrl_llm.models.segments import Segments

_BLOCK, _LONG_BLOCK, _LONG_ROW = 64, 256, 4096  # rows of 4096 or more get the longer blocks
_WHOLE = 128  # a row of up to this many positions is one block


class _Visits(NamedTuple):
    """Which blocks of keys each block of queries must visit."""

    segments: Segments  # [b, n r]: an entry for each query
    columns: Array  # [b, n r]: each query's position in the row
    blocks: Array  # [b, b]: the blocks of keys to visit, followed by padding
    needed: Array  # [b]: how many of those are not padding
    turns: Array  # [b]: the most that any lane of a sweep needs

    def visit(self, turn: Array, size: int) -> tuple[Array, Array]:
        """For one block of queries: the block of keys of this `turn`, and which keys each sees."""
        block = self.blocks[turn]
        visible = self.segments.visible(self.columns, block * size + jnp.arange(size))
        return block, visible & (turn < self.needed)


def _visits(segments: Segments, size: int, heads: int) -> _Visits:
    columns = jnp.arange(len(segments.start))
    first = jnp.arange(0, len(columns), size)  # column of each block
    ranges = [(segments.start, columns + 1), *segments.shared]
    overlaps = [
        jnp.maximum(x[:, None], first) < jnp.minimum(y[:, None], first + size) for x, y in ranges
    ]
    seen_so_far = (
        jnp.stack(overlaps).reshape(-1, len(first), size, len(first)).any((0, 2)).cumsum(-1)
    )
    blocks = (seen_so_far[:, None] <= jnp.arange(len(first))[:, None]).sum(-1)
    count = seen_so_far[:, -1]
    segments, columns = jax.tree.map(
        lambda x: jnp.repeat(x, heads).reshape(len(first), -1), (segments, columns)
    )
    blocks = jnp.minimum(blocks, len(first) - 1)
    return _Visits(segments, columns, blocks, count, jax.lax.map(most_in_lanes, count))


@jax.custom_vjp
def _in_blocks(q: Array, k: Array, v: Array, visits: _Visits) -> Array:
    """`q` is `[b, k, n r, d]`, as is the result. `k` and `v` are `[b, k, n, d]`."""
    return _forward(q, k, v, visits)[0]


def _forward(q: Array, k: Array, v: Array, visits: _Visits) -> tuple[Array, Any]:
    keys = k.swapaxes(-1, -2)

    def of_block(given: tuple[Array, _Visits]) -> tuple[Array, Array]:
        queries, own = given

        def add_keys(turn: Array, so_far: Share) -> Share:
            block, visible = own.visit(turn, k.shape[-2])
            scores = scores_of(queries, keys[block], visible)
            top = jnp.maximum(so_far.top, scores.max(-1, keepdims=True))
            weights, earlier = jnp.exp(scores - top), jnp.exp(so_far.top - top)
            total = earlier * so_far.total + weights.sum(-1, keepdims=True)
            return Share(top, total, earlier * so_far.mixed + _product(weights, v[block]))

        top, total, mixed = jax.lax.fori_loop(0, own.turns, add_keys, Share.empty(queries))
        return (mixed / total).astype(q.dtype), top + jnp.log(total)

    out, normaliser = (checkpoint_name(x, KEPT) for x in jax.lax.map(of_block, (q, visits)))
    return out, (q, k, v, visits, out, normaliser)


def _product(weights: Array, x: Array) -> Array:
    return jnp.matmul(weights.astype(x.dtype), x, preferred_element_type=jnp.float32)


def _backward(kept: Any, d_out: Array) -> tuple[Array, Array, Array, None]:
    """The backward pass, which recomputes the scores.

    It is written out because JAX cannot differentiate in reverse through a loop of unknown length.
    """
    q, k, v, visits, out, normaliser = kept
    keys, values = k.swapaxes(-1, -2), v.swapaxes(-1, -2)
    # A score's gradient is its weight times the weight's gradient minus this weighted mean.
    mean = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def of_block(sums: KeysValues, given: Any) -> tuple[KeysValues, Array]:
        queries, own, d_own, own_normaliser, own_mean = given
        queries_t, d_own_t = queries.swapaxes(-1, -2), d_own.swapaxes(-1, -2)

        def add_keys(turn: Array, so_far: tuple[Array, KeysValues]) -> tuple[Array, KeysValues]:
            d_queries, (d_keys, d_values) = so_far
            block, visible = own.visit(turn, k.shape[-2])
            weights = jnp.exp(scores_of(queries, keys[block], visible) - own_normaliser)
            d_scores = weights * (_product(d_own, values[block]) - own_mean)
            d_keys = _added(d_keys, block, _product(queries_t, d_scores.astype(q.dtype)))
            d_values = _added(d_values, block, _product(d_own_t, weights.astype(q.dtype)))
            return d_queries + _product(d_scores, k[block]), KeysValues(d_keys, d_values)

        start = jnp.zeros(queries.shape, jnp.float32), sums
        d_queries, sums = jax.lax.fori_loop(0, own.turns, add_keys, start)
        return sums, d_queries.astype(q.dtype)

    zeros = KeysValues(*(jnp.zeros(x.shape, jnp.float32) for x in (keys, values)))
    sums, d_q = jax.lax.scan(of_block, zeros, (q, visits, d_out, normaliser, mean))
    d_k, d_v = (x.swapaxes(-1, -2).astype(k.dtype) for x in sums)
    return d_q, d_k, d_v, None


def _added(sums: Array, block: Array, x: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(sums, sums[block] + x, block, 0)


_in_blocks.defvjp(_forward, _backward)


def attention(q: Array, k: Array, v: Array, segments: Segments, window: int | None = None) -> Array:
    """Attention over one packed row, in which `segments` says which tokens each one sees.

    `q` is `[N, k, r, d]`, as is the result. `k` and `v` are `[N, k, d]`.
    """
    length, _, heads, _ = q.shape
    size = length if length <= _WHOLE else _LONG_BLOCK if length >= _LONG_ROW else _BLOCK
    q, k, v = (jnp.pad(x, [(0, -length % size)] + [(0, 0)] * (x.ndim - 1)) for x in (q, k, v))
    q = rearrange(q, "(b n) k r d -> b k (n r) d", n=size)
    k, v = (rearrange(x, "(b n) k d -> b k n d", n=size) for x in (k, v))
    out = _in_blocks(q, k, v, _visits(segments.within(window).padded(size), size, heads))
    return rearrange(out, "b k (n r) d -> (b n) k r d", r=heads)[:length]
