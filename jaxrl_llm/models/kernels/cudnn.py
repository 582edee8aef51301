"""Attention on one packed row through cuDNN's flash attention.

cuDNN takes a batch of separate causal sequences with their lengths, and skips their padding. So
each prompt is copied out of the row as one sequence, and each response as another, with all that
it sees before it. The sequences are sorted by length into batches of a few sizes, and loops run as
many batches as the row needs. Only attention repeats a prompt: the projections compute it once.

Letters in shapes: N columns of the row, b sequences, n positions in one, h heads, d head size.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from jaxrl_llm._stats import apart, rows_or_zeros, with_rows
from jaxrl_llm.models.attention import KEPT
from jaxrl_llm.models.kernels import cudnn_calls
from jaxrl_llm.models.segments import Segments

T = TypeVar("T")
# A batch's sequences are padded to one of 3 sizes, each a multiple of 128 and about a quarter of
# the next larger one.
_SHORTEST, _SIZES = 128, 3
_BATCH_TOKENS = 8192


class _Limits(NamedTuple):
    longest: int  # tokens in a sequence
    window: int | None


class _Sequences(NamedTuple):
    """A batch of sequences, as columns of the packed row. A column of N marks padding."""

    seen: Array  # [b, n]: the column that each position is read from
    own: Array  # [b, n]: the column that its output goes to. N in a response's copy of its prompt
    lengths: Array  # [b]


def _each_batch(
    segments: Segments, longest: int, turn: Callable[[T, _Sequences], T], start: T
) -> T:
    """Loop `so_far = turn(so_far, batch)` over batches, beginning with `start`.

    Every sequence of two or more tokens is in exactly one batch.
    """
    count = len(segments.start)
    columns = jnp.arange(count)
    before = segments.positions  # at a sequence's own start, the tokens that it copies
    is_first = segments.start == columns
    next_first = jax.lax.cummin(jnp.append(jnp.where(is_first, columns, count)[1:], count), 0, True)
    lengths = jnp.where(is_first, before + next_first - columns, 0)

    def of_size(size: int, shorter: int, so_far: T) -> T:
        at_once = max(1, min(_BATCH_TOKENS, count) // size)
        belongs = (shorter < lengths) & (lengths <= size)
        place = jnp.where(belongs, belongs.cumsum() - 1, count + at_once)
        listed = with_rows(jnp.full(count + at_once, count), place, columns)

        def one(i: Array, so_far: T) -> T:
            first = jax.lax.dynamic_slice_in_dim(listed, i * at_once, at_once)[:, None]
            length, position = rows_or_zeros(lengths, first), jnp.arange(size)
            t = position - before[first]
            seen = jax.tree.map(lambda x: x[first], segments).column(t)
            seen = jnp.where(position < length, seen, count)
            batch = _Sequences(seen, jnp.where(t < 0, count, seen), jnp.maximum(length[:, 0], 1))
            return turn(so_far, batch)

        result: T = jax.lax.fori_loop(0, -(-belongs.sum() // at_once), one, so_far)
        return result

    sizes = sorted({-(-longest // (4**i * _SHORTEST)) * _SHORTEST for i in range(_SIZES)})
    for size, shorter in zip(sizes, [1, *sizes], strict=False):
        start = of_size(size, shorter, start)
    return start


def _is_alone(segments: Segments) -> Array:
    """`[N, 1, 1]`: the tokens that see and are seen by no other, as padding is."""
    columns = jnp.arange(len(segments.start))
    is_last = jnp.append(segments.start[1:] != segments.start[:-1], True)
    return (is_last & (segments.start == columns) & (segments.positions == 0))[:, None, None]


def _window(limits: _Limits, batch: _Sequences) -> int | None:
    return limits.window if limits.window and limits.window < batch.seen.shape[1] else None


def _added(sums: Array, batch: _Sequences, gradients: Array) -> Array:
    """Add the gradients `[b, n, h, d]` of a batch's keys, or values, to their columns' `sums`.

    Copies of a prompt's token are at one position. They are summed first, so that no column is
    written twice, for which a deterministic GPU would sort all the gradients.
    """
    same = batch.seen[:, None] == batch.seen  # [b, b, n]
    gradients = jnp.where((batch.seen < len(sums))[..., None, None], gradients, 0)
    together = jnp.einsum(
        "bcn,cnhd->bnhd", same.astype(gradients.dtype), gradients, preferred_element_type=sums.dtype
    )
    is_first = same.argmax(1) == jnp.arange(len(same))[:, None]
    columns = apart(jnp.where(is_first, batch.seen, len(sums)), len(sums))
    return sums.at[columns].add(together, mode="drop", unique_indices=True)


def _forward(
    limits: _Limits, q: Array, k: Array, v: Array, segments: Segments
) -> tuple[Array, Array]:
    def add(so_far: tuple[Array, Array], batch: _Sequences) -> tuple[Array, Array]:
        queries, keys, values = (rows_or_zeros(x, batch.seen) for x in (q, k, v))
        out, normaliser = cudnn_calls.forward(
            queries, keys, values, batch.lengths, _window(limits, batch)
        )
        return (
            with_rows(so_far[0], batch.own, out),
            with_rows(so_far[1], batch.own, normaliser.swapaxes(1, 2)),
        )

    # A token that is alone is in no batch, and its output is its own value.
    start = jnp.repeat(v, q.shape[1] // v.shape[1], 1), jnp.zeros(q.shape[:2], jnp.float32)
    return _each_batch(segments, limits.longest, add, start)


def _backward(limits: _Limits, kept: Any, d_out: Array) -> tuple[Array, ...]:
    q, k, v, segments, out, normaliser = kept

    def add(sums: tuple[Array, ...], batch: _Sequences) -> tuple[Array, ...]:
        d_q, d_k, d_v = cudnn_calls.backward(
            rows_or_zeros(q, batch.seen),
            rows_or_zeros(k, batch.seen),
            rows_or_zeros(v, batch.seen),
            batch.lengths,
            rows_or_zeros(out, batch.seen),
            rows_or_zeros(normaliser, batch.seen).swapaxes(1, 2),
            rows_or_zeros(d_out, batch.own),  # a prompt's own sequence has its queries' gradient
            window=_window(limits, batch),
        )
        return (
            with_rows(sums[0], batch.own, d_q),
            _added(sums[1], batch, d_k),
            _added(sums[2], batch, d_v),
        )

    by_head = d_out.reshape(*v.shape[:2], -1, v.shape[2]).sum(2, dtype=jnp.float32)
    d_alone = jnp.where(_is_alone(segments), by_head, 0)
    start: tuple[Array, ...] = jnp.zeros_like(q), jnp.zeros_like(d_alone), d_alone
    return tuple(x.astype(q.dtype) for x in _each_batch(segments, limits.longest, add, start))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(limits: _Limits, q: Array, k: Array, v: Array, segments: Segments) -> Array:
    return _attend_and_keep(limits, q, k, v, segments)[0]


def _attend_and_keep(limits: _Limits, *inputs: Any) -> tuple[Array, Any]:
    out, normaliser = checkpoint_name(sequential_vmap(partial(_forward, limits))(*inputs), KEPT)
    return out, (*inputs, out, normaliser)


def _attend_backward(limits: _Limits, kept: Any, d_out: Array) -> tuple[Array | None, ...]:
    return *sequential_vmap(partial(_backward, limits))(kept, d_out), None


_attend.defvjp(_attend_and_keep, _attend_backward)


def attention(
    q: Array, k: Array, v: Array, segments: Segments, longest: int, window: int | None = None
) -> Array:
    """Like `blockwise.attention`, for a row in which no text has more than `longest` tokens."""
    out: Array = _attend(
        _Limits(longest, window), q.reshape(len(q), -1, q.shape[-1]), k, v, segments
    )
    return out.reshape(q.shape)
