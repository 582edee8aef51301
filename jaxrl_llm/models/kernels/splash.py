"""Attention on one packed row through a TPU's splash kernel, which never stores all the scores.

The kernel cuts the scores into square blocks. It skips a block that is all hidden, and reads a mask
only for one that is partly hidden. Given a whole mask, JAX would store every block of it, 4 bytes
for each score. So the tables of blocks are made here, with room for only the masks that are read.
For a row of 25,600 tokens, those take 0.7 GiB at a time, or 0.9 with a common start.

Letters in shapes: N columns of the row, and B blocks along it of n columns each.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from jaxrl_llm.models.attention import KEPT
from jaxrl_llm.models.kernels import interpreter
from jaxrl_llm.models.segments import Segments

HIDDEN, PARTLY, SEEN = 0, 1, 2  # what the kernel's table says of a block


def _block_size(row: int) -> int:
    return 512 if row > 1024 else 128


def most_masks(row: int, size: int, window: int | None, has_common: bool = False) -> int:
    """The most blocks that can be partly hidden, in a row where responses follow their prompt.

    With no window, a block of queries needs masks for its own block of keys, and for those in which
    its first text starts, and that text's prompt starts and ends. Any other block of keys lies
    within one text. It needs a mask only once, where the last text that sees it ends.

    With a window, a block of queries sees only a window's worth of its text and of its prompt.

    If the row `has_common` tokens at its start, add the block where they end, or a window of them.
    """
    blocks = -(-row // size)
    each = 5 + has_common if window is None else (2 + has_common) * (window // size + 2)
    return min(blocks * each, blocks * (blocks + 1) // 2)


def mask_bytes(row: int, window: int | None = None, has_common: bool = False) -> int:
    """What a layer's masks take: a copy for each of the three kernels, at 4 bytes a score."""
    size = _block_size(row)
    return 3 * 4 * most_masks(row, size, window, has_common) * size**2


def kinds_of_blocks(segments: Segments, size: int) -> Array:
    """`[B, B]`: `HIDDEN`, `PARTLY` or `SEEN`, for each block of queries and block of keys."""
    columns = jnp.arange(len(segments.start))
    first = columns[::size]

    def inside(start: Array, end: Array) -> Array:
        return jnp.clip(end[:, None] - first, 0, size) - jnp.clip(start[:, None] - first, 0, size)

    seen = inside(segments.start, columns + 1) + sum(inside(*x) for x in segments.shared)
    seen = seen.reshape(len(first), size, -1).sum(1)
    return jnp.select([seen == 0, seen == size**2], [HIDDEN, SEEN], PARTLY)


def _tables(segments: Segments, size: int, window: int | None) -> tuple[MaskInfo, MaskInfo]:
    """For the kernels that go through the queries, and for the one that goes through the keys."""
    kinds = kinds_of_blocks(segments, size)
    needs_mask = (kinds == PARTLY).ravel()
    room = most_masks(len(segments.start), size, window, segments.common_end is not None)
    so_far = needs_mask.cumsum()
    places = jnp.minimum((so_far <= jnp.arange(room)[:, None]).sum(-1), kinds.size - 1)
    queries, keys = (x[:, None] * size + jnp.arange(size) for x in jnp.divmod(places, len(kinds)))
    masks = jax.tree.map(lambda x: x[queries], segments).visible(queries, keys[:, None])
    numbers = jnp.where(needs_mask, so_far - 1, 0).reshape(kinds.shape)

    def table(to_read: Array, masks: Array) -> MaskInfo:
        tables = jnp.where(kinds == HIDDEN, 0, to_read), numbers, kinds
        data_next, mask_next, block_mask = (jnp.int32(x)[None] for x in tables)
        return MaskInfo(data_next, mask_next, block_mask, masks, q_sequence=None)

    blocks = jnp.arange(len(kinds))
    return table(blocks, masks), table(blocks[:, None], masks.swapaxes(1, 2))


def attention(q: Array, k: Array, v: Array, segments: Segments, window: int | None = None) -> Array:
    """The same function as `blockwise.attention`, with the same shapes."""
    size = _block_size(len(q))
    by_queries, by_keys = _tables(segments.within(window).padded(size), size, window)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: dict[str, Any] = {f"block_{name}": size for name in names}
    kernel = splash.SplashAttentionKernel(
        *(by_queries, by_queries, by_keys),
        block_sizes=splash.BlockSizes(**sizes),
        is_mqa=False,
        save_residuals=False,
        mask_value=splash.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=KEPT,
        mask_function=None,
        interpret=interpreter.is_on(),
    )
    by_head = (x.reshape(len(x), -1, x.shape[-1]).swapaxes(0, 1) for x in (q, k, v))
    out: Any = kernel(*(jnp.pad(x, ((0, 0), (0, -len(q) % size), (0, 0))) for x in by_head))
    return out[:, : len(q)].swapaxes(0, 1).reshape(q.shape)
