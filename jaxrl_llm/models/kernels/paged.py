"""Attention while decoding, through JAX's paged kernels for GPUs and TPUs, on one device.

All keys are in one pool of pages `[1, k, pages, page, d]`, and all values in another. The kernel
gets a table of each row's pages, and reads them up to the row's length.

The rows of a group share their prompt's full pages. The kernel allows no gap in a row's positions,
so the prompt's last, partly filled page is copied to the start of each row's own first page.
Letters in shapes are as in `attention.py`, with W for the rows of a step.
"""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas

from jaxrl_llm.models.cache import Room, Rows
from jaxrl_llm.models.config import Config
from jaxrl_llm.models.kernels import interpreter

_BLOCKS = {"gpu": 128, "tpu": 512}  # positions that a kernel reads at once
# With fewer than 512 rows, each row's positions are split into up to 16 parts to keep a GPU busy.
_GPU_PARTS, _MOST_SPLITS = 512, 16


class Pool(NamedTuple):
    """The layout of the pool: first the pages of each stored prompt, then those of each slot."""

    page: int  # positions in a page
    per_entry: int  # pages for each stored prompt
    per_slot: int  # pages for each response under way
    first_slot: int  # the page at which the slots begin
    pages: int  # in the whole pool

    @classmethod
    def of(cls, room: Room) -> "Pool":
        """Long rows get larger pages, since a TPU keeps the lists of pages in a small memory."""
        page = 16 if room.prompt_length + room.length <= 8192 else 64
        per_entry, per_slot = -(-room.prompt_length // page), -(-(page - 1 + room.length) // page)
        prompts = room.entries * per_entry
        return cls(page, per_entry, per_slot, prompts, prompts + room.slots * per_slot)

    @property
    def nowhere(self) -> int:
        """A position past the last, at which nothing is written."""
        return self.pages * self.page


class _Plan(NamedTuple):
    table: Array  # [W, pages]: the pages that each row reads, in order
    lengths: Array  # [W]: the positions that each row reads, its prompt's included
    position: Array  # [W]: where in the pool each row's new token is written
    copy_from: Array  # [W]: the prompt's last, partly filled page
    copy_to: Array  # [W]: the row's first page if it begins a response, and else out of range


def _written(pool: Array, places: Array, new: Array) -> Array:
    """Write `new` `[k, n, ...]` into `pool` `[k, places, ...]` at `places` `[n]`.

    The write uses one flat index, so that the compiler has no reason to change the pool's layout.
    """
    heads, count = pool.shape[:2]
    flat = jnp.where(places < count, jnp.arange(heads)[:, None] * count + places, heads * count)
    rows = pool.reshape(heads * count, -1)
    return rows.at[flat.ravel()].set(new.reshape(flat.size, -1), mode="drop").reshape(pool.shape)


@dataclasses.dataclass(frozen=True)
class PagedCache:
    """A `Cache` of keys and values, like `AttentionCache`, laid out for `platform`'s kernel."""

    config: Config
    dtype: Any
    platform: str

    @property
    def head_dim(self) -> int:
        """The size of a head in the pool: the model's, padded to a size that the kernel takes."""
        if self.platform == "tpu":
            return -(-self.config.head_dim // 128) * 128
        return max(16, int(pallas.next_power_of_2(self.config.head_dim)))

    def empty(self, room: Room) -> dict[str, Array]:
        pool = Pool.of(room)
        shape = 1, self.config.kv_heads, pool.pages, pool.page, self.head_dim
        return {name: jnp.zeros(shape, self.dtype) for name in ("keys", "values")}

    def store(self, memory: Any, read: Any, entry: Array, position: Array, room: Room) -> Any:
        pool = Pool.of(room)
        place = entry * pool.per_entry * pool.page + position
        return self._with_tokens(memory, jnp.where(entry < room.entries, place, pool.nowhere), read)

    def restore(self, memory: Any, read: Any, tokens: Rows, room: Room) -> Any:
        pool = Pool.of(room)
        within = tokens.prompt_length % pool.page + tokens.position  # after the prompt's rest
        place = (pool.first_slot + tokens.slot * pool.per_slot) * pool.page + within
        is_kept = tokens.live & (within >= 0)
        return self._with_tokens(memory, jnp.where(is_kept, place, pool.nowhere), read)

    def plan(self, rows: Rows, room: Room) -> tuple[_Plan, Array, Array]:
        pool, block = Pool.of(room), _BLOCKS[self.platform]
        shared, rest = jnp.divmod(rows.prompt_length, pool.page)
        prompt, own = rows.entry * pool.per_entry, pool.first_slot + rows.slot * pool.per_slot
        multiple = self._splits(len(rows.live)) * block // pool.page
        number = jnp.arange(-(-(pool.per_entry + pool.per_slot) // multiple) * multiple)
        later = number - shared[:, None]
        own_pages = own[:, None] + jnp.minimum(later, pool.per_slot - 1)
        lengths = jnp.where(rows.live, rows.prompt_length + rows.position + 1, 1)
        plan = _Plan(
            jnp.int32(jnp.where(later < 0, prompt[:, None] + number, own_pages)),
            jnp.int32(lengths),
            jnp.where(rows.live, own * pool.page + rest + rows.position, pool.nowhere),
            prompt + shared,
            jnp.where(rows.live & (rows.position == 0), own, pool.pages),
        )
        is_read = (jnp.arange(room.entries)[:, None] == rows.entry) & rows.live
        prompts = jnp.where(is_read, rows.prompt_length, 0).max(-1).sum()
        live = prompts + jnp.where(rows.live, rows.position + 1, 0).sum()
        return plan, (-(-lengths // block) * block).sum(), live

    def step(self, memory: Any, plan: _Plan, *given: Array) -> tuple[Array, Any]:
        q, k, v = given
        # The barrier keeps the read apart from the write. Fused, they would copy the whole pool.
        rest = {name: x[0][:, plan.copy_from] for name, x in memory.items()}
        rest = jax.lax.optimization_barrier(rest)
        memory = {
            name: _written(x[0], plan.copy_to, rest[name])[None] for name, x in memory.items()
        }
        memory = self._with_tokens(memory, plan.position, (k, v))
        queries = self._widened(q).reshape(len(q), -1, self.head_dim)
        kernel = self._on_tpu if self.platform == "tpu" else self._on_gpu
        out = kernel(queries, memory["keys"][0], memory["values"][0], plan)
        return out[..., : q.shape[-1]].reshape(q.shape), memory

    def _on_gpu(self, q: Array, keys: Array, values: Array, plan: _Plan) -> Array:
        from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

        out: Array = paged_attention(
            *(q, keys, values, plan.table, plan.lengths),
            pages_per_compute_block=_BLOCKS["gpu"] // keys.shape[2],
            k_splits=self._splits(len(q)),
            interpret=interpreter.is_on(),
        )
        return out

    def _on_tpu(self, q: Array, keys: Array, values: Array, plan: _Plan) -> Array:
        from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention
        from jax.experimental.pallas.tpu import force_tpu_interpret_mode

        at_once = _BLOCKS["tpu"] // keys.shape[2]
        with force_tpu_interpret_mode() if interpreter.is_on() else contextlib.nullcontext():
            out: Array = paged_attention(
                q, keys, values, plan.lengths, plan.table, pages_per_compute_block=at_once
            )
        return out

    def _splits(self, rows: int) -> int:
        if self.platform == "tpu":
            return 1
        return min(_MOST_SPLITS, int(pallas.next_power_of_2(-(-_GPU_PARTS // rows))))

    def _widened(self, x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, self.head_dim - x.shape[-1])])

    def _with_tokens(self, memory: Any, places: Array, keys_and_values: Any) -> dict[str, Array]:
        """Write keys and values `[n, k, d]` at these positions of the pool."""
        after = {}
        for name, new in zip(("keys", "values"), keys_and_values, strict=True):
            pool = memory[name].reshape(new.shape[1], -1, self.head_dim)
            pool = _written(pool, places, self._widened(new).swapaxes(0, 1))
            after[name] = pool.reshape(memory[name].shape)
        return after
