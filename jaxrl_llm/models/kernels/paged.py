"""The cache that the paged kernels of GPUs and TPUs read, on one device.

All keys are in one pool of pages, and all values in another. A kernel gets a table of each row's
pages, and reads them up to the row's length, with no gap.

A row reads its prompt's pages, which its group shares, until it writes to one. It then gets its own
copy of that page. Usually that happens only to the prompt's last, partly filled page. With a
sliding window, a text's positions form a ring, in which each new token replaces the oldest. The
row then comes to each of its prompt's pages in turn.

A page holds 16 positions on a GPU and 128 on a TPU, which also pads each head to a multiple of 128.

Letters in shapes are as in `attention.py`, with W for the rows of a step.
"""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import with_rows
from jaxrl_llm.models.cache import Room, Rows, last_position
from jaxrl_llm.models.config import Config

NAMES = "keys", "values"


class Pool(NamedTuple):
    """The layout of the pool: first the pages of each stored prompt, then those of each slot.

    If responses take blocks as they grow, those come last, and a slot owns only its first page.
    """

    page: int  # positions in a page
    ring: int  # positions that a row keeps: the window, or the longest text
    per_entry: int  # pages for each stored prompt
    per_slot: int  # pages for each response under way
    first_slot: int  # the page at which the slots begin
    pages: int  # in the whole pool
    room: Room

    @property
    def nowhere(self) -> int:
        """A position past the last, at which nothing is written."""
        return self.pages * self.page

    @property
    def per_row(self) -> int:
        return -(-self.ring // self.page)

    def own_page(self, rows: Rows, number: Array) -> Array:
        """Where a row's page `number` lies once the row has written to it."""
        later = (number - rows.prompt_length % self.ring // self.page) % self.per_row
        own = self.first_slot + rows.slot * self.per_slot + jnp.minimum(later, self.per_slot - 1)
        if self.room.pool is None:
            return own
        first_block = self.first_slot + self.room.slots
        taken = self.room.pooled_page(rows.blocks, jnp.maximum(later - 1, 0), self.page)
        return jnp.where(later == 0, own, first_block + taken)

    def first_write(self, rows: Rows, number: Array) -> Array:
        """The position in a row's response at which it first writes to its page `number`."""
        start = rows.prompt_length % self.ring
        return jnp.where(number == start // self.page, 0, (number * self.page - start) % self.ring)


class PagedPlan(NamedTuple):
    """Where one decoding step reads and writes. All but the table are `[W]`."""

    table: Array  # [W, pages]: the pages that each row reads, in order
    lengths: Array  # the positions that each row reads, its prompt's included
    page: Array  # that each row's new token is written to. Out of range for an idle row
    offset: Array  # its place in that page
    copies: Array  # whether the row must first copy a page of its prompt there
    original: Array  # that page's place among the `originals`


@dataclasses.dataclass(frozen=True)
class PagedCache(abc.ABC):
    """A `Cache` of keys and values, like `AttentionCache`. A subclass calls a kernel on it.

    The prompts' pages that rows may copy are also kept outside the pool, as `originals`. If one
    operation both read and wrote the pool, the compiler would copy all of it.
    """

    config: Config
    dtype: Any
    window: int | None = None
    page: ClassVar[int] = 16

    @property
    @abc.abstractmethod
    def head_dim(self) -> int:
        """The size of a head in the pool: the model's, padded to a size that the kernel takes."""

    @property
    def block(self) -> int:
        """The positions that the kernel reads at once."""
        return 128

    @abc.abstractmethod
    def attend(self, q: Array, keys: Array, values: Array, plan: PagedPlan) -> Array:
        """Call the kernel. `q` and the result are `[W, k, r, d]`."""

    def blocks_at_once(self, rows: int) -> int:
        """A row of the table has a multiple of this many blocks."""
        return 1

    def empty_pool(self, pages: int) -> Array:
        return jnp.zeros((1, self.config.kv_heads, pages, self.page, self.head_dim), self.dtype)

    def written(self, pool: Array, places: Array, new: Array) -> Array:
        """Write `new` `[n, k, d]` at the positions `places` `[n]`.

        The write has one flat index, so the compiler has no reason to change the pool's layout.
        """
        heads, count = pool.shape[1], pool.shape[2] * self.page
        flat = jnp.where(places < count, jnp.arange(heads)[:, None] * count + places, heads * count)
        rows, new = (x.reshape(-1, self.head_dim) for x in (pool, new.swapaxes(0, 1)))
        return with_rows(rows, flat.ravel(), new).reshape(pool.shape)

    def pool(self, room: Room) -> Pool:
        ring = self.window or room.longest
        per_entry = -(-min(room.prompt_length, ring) // self.page)
        # A response may begin anywhere in a page, and a ring's last page may be short.
        spanned = self.page - 1 + room.length + (-ring % self.page if self.window else 0)
        per_slot, prompts = -(-min(spanned, ring) // self.page), room.entries * per_entry
        if self.window:
            room = room._replace(pool=None)
        if room.pool:
            per_slot = 1
        pages = prompts + room.slots * per_slot + (room.pool or 0) * room.block // self.page
        return Pool(self.page, ring, per_entry, per_slot, prompts, pages, room)

    def empty(self, room: Room) -> dict[str, Array]:
        pool, memory = self.pool(room), {}
        originals = room.entries * (pool.per_entry if self.window else 1) * self.page
        for name in NAMES:
            memory[name] = self.empty_pool(pool.pages)
            shape = originals, self.config.kv_heads, self.head_dim
            memory[f"original_{name}"] = jnp.zeros(shape, self.dtype)
        return memory

    def store(self, memory: Any, read: Any, entry: Array, position: Array, room: Room) -> Any:
        pool, nowhere = self.pool(room), len(memory["original_keys"])
        length = last_position(entry, position, room.entries) + 1
        is_kept = (entry < room.entries) & (position >= length - pool.ring)
        place = entry * pool.per_entry * self.page + position % pool.ring
        if self.window:
            original = jnp.where(is_kept, place, nowhere)
        else:
            in_last_page = is_kept & (position // self.page == length // self.page)
            original = jnp.where(in_last_page, entry * self.page + position % self.page, nowhere)
        after = self.with_tokens(memory, jnp.where(is_kept, place, pool.nowhere), read)
        for name, new in zip(("original_keys", "original_values"), read, strict=True):
            after[name] = with_rows(memory[name], original, self.widened(new))
        return after

    def restore(self, memory: Any, read: Any, tokens: Rows, room: Room) -> Any:
        pool, slot = self.pool(room), jnp.where(tokens.live, tokens.slot, room.slots)
        last = last_position(slot, tokens.position, room.slots)
        number, offset = jnp.divmod((tokens.prompt_length + tokens.position) % pool.ring, self.page)
        is_own = pool.first_write(tokens, number) <= last
        is_kept = tokens.live & is_own & (last - tokens.position < pool.ring)
        place = pool.own_page(tokens, number) * self.page + offset
        return self.with_tokens(memory, jnp.where(is_kept, place, pool.nowhere), read)

    def plan(self, rows: Rows, room: Room) -> tuple[PagedPlan, Array, Array]:
        pool = self.pool(room)
        multiple = self.blocks_at_once(len(rows.live)) * self.block // self.page
        numbers = jnp.minimum(jnp.arange(-(-pool.per_row // multiple) * multiple), pool.per_row - 1)

        def shared_page(rows: Rows, number: Array) -> Array:
            return rows.entry * pool.per_entry + jnp.minimum(number, pool.per_entry - 1)

        each = jax.tree.map(lambda x: x[:, None], rows)
        is_own = pool.first_write(each, numbers) <= each.position
        table = jnp.where(is_own, pool.own_page(each, numbers), shared_page(each, numbers))
        seen = jnp.minimum(rows.prompt_length + rows.position + 1, pool.ring)
        number, offset = jnp.divmod((rows.prompt_length + rows.position) % pool.ring, self.page)
        is_first = rows.live & (pool.first_write(rows, number) == rows.position)
        plan = PagedPlan(
            table=jnp.int32(table),
            lengths=jnp.int32(jnp.where(rows.live, seen, 1)),
            page=jnp.where(rows.live, pool.own_page(rows, number), pool.pages),
            offset=offset,
            copies=is_first & (number * self.page < rows.prompt_length),
            original=shared_page(rows, number) if self.window else rows.entry,
        )
        own = jnp.where(rows.live, jnp.minimum(rows.position + 1, seen), 0)
        is_read = (jnp.arange(room.entries)[:, None] == rows.entry) & rows.live
        in_use = own.sum() + jnp.where(is_read, seen - own, 0).max(-1).sum()
        return plan, (-(-plan.lengths // self.block) * self.block).sum(), in_use

    def step(self, memory: Any, plan: PagedPlan, *given: Array) -> tuple[Array, Any]:
        q, *new = given
        memory = memory | {
            name: self.with_step(memory[name], memory[f"original_{name}"], plan, self.widened(x))
            for name, x in zip(NAMES, new, strict=True)
        }
        out = self.attend(self.widened(q), memory["keys"], memory["values"], plan)
        return out[..., : q.shape[-1]], memory

    def with_step(self, pool: Array, originals: Array, plan: PagedPlan, new: Array) -> Array:
        """Write each row's `new` token, and any page that it copies, in one operation."""
        offsets = jnp.arange(self.page)
        is_new = offsets == plan.offset[:, None]
        copied = originals[plan.original[:, None] * self.page + offsets]
        pages = jnp.where(is_new[..., None, None], new[:, None], copied)
        places = plan.page[:, None] * self.page + offsets
        nowhere = pool.size // new[0].size
        places = jnp.where(is_new | plan.copies[:, None], places, nowhere)
        return self.written(pool, places.ravel(), pages.reshape(-1, *new.shape[1:]))

    def widened(self, x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, self.head_dim - x.shape[-1])])

    def with_tokens(self, memory: Any, places: Array, keys_and_values: Any) -> dict[str, Array]:
        """Write keys and values `[n, k, d]` at these positions of the pool."""
        pairs = zip(NAMES, keys_and_values, strict=True)
        return memory | {x: self.written(memory[x], places, self.widened(new)) for x, new in pairs}
