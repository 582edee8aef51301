"""The key-value cache for decoding, on one device.

Keys and values are stored in pages, which are runs of up to 128 positions. Each stored prompt (an
entry) owns some pages, and so does each response under way (a slot). At every decoding step a list
is made of the pages in use, and attention reads only those, in a loop that takes c pages at each
turn. A small cache is read whole instead, which spares copying the pages out of it. Other letters
in shapes are as in `attention.py`, with W for the rows of a step.

With a sliding window, no entry or slot holds more positions than the window. A slot's positions
form a ring, in which each new token replaces the oldest. A prompt is stored backwards from its last
token, so the part that is still inside the window is always at the start of its pages.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array

from jaxrl_llm._stats import most_in_lanes, with_rows
from jaxrl_llm.models.attention import HIDDEN, KeysValues, Share, scores_of, softmax
from jaxrl_llm.models.config import Config

# Reading a page where it lies is about 2.5 times as quick as picking it out. So all the pages are
# read if there are at most this many for each text that a step can use.
_FEW_PAGES = 4


class Room(NamedTuple):
    """The sizes of one device's caches. `sampling/room.py` chooses them."""

    entries: int  # prompts that are stored at once
    prompt_length: int  # the most tokens in a stored prompt
    slots: int  # responses that are under way at once
    length: int  # the most tokens in a response
    group: int  # responses to each prompt
    independent: bool = False  # whether even a row's rounding must not depend on the other rows
    # The number of blocks in a pool, from which responses take them as they grow. Without a pool,
    # and in a layer with a window, each slot has its own room for the longest response.
    pool: int | None = None
    block: int = 128  # positions in a block, which holds whole pages of every kind of cache
    drafts: int = 0  # the most rows that a slot has in a step, beyond its first

    @property
    def longest(self) -> int:
        """The most tokens in a prompt and a response together."""
        return self.prompt_length + self.length

    @property
    def blocks_each(self) -> int:
        """The blocks of the longest response."""
        return -(-self.length // self.block)

    def pooled_page(self, blocks: Array, number: Array, size: int) -> Array:
        """Where in the pool a response's page `number` lies, given its `blocks` `[..., n]`."""
        block, within = jnp.divmod(number, self.block // size)
        found = jnp.take_along_axis(blocks, block[..., None], -1, mode="clip")[..., 0]
        return jnp.maximum(found, 0) * (self.block // size) + within


class Rows(NamedTuple):
    """The rows `[W]` of one decoding step. A row that is not `live` is idle, and writes nothing.

    With drafts, a slot has several rows at consecutive positions, of which none is 0.
    """

    live: Array
    slot: Array
    position: Array  # within its response. At 0, anything in the slot is an earlier response's
    entry: Array  # where its prompt is stored
    prompt_length: Array
    blocks: Any = None  # [W, n]: with a pool, the blocks that its slot holds


class Cache(Protocol):
    """What a kind of layer keeps between decoding steps, and how it reads that.

    The object itself holds no arrays. They are in `memory`, a dict of arrays `[places, heads, ...]`
    that its methods take and return. `AttentionCache`, `DeltaCache` and `PagedCache` implement it.
    """

    def empty(self, room: Room) -> dict[str, Array]:
        """The memory before any token."""

    def store(self, memory: Any, read: Any, entry: Array, position: Array, room: Room) -> Any:
        """Store what the layer computed for a packed row of prompts, such as keys and values.

        `read` holds that for each token, `entry` the entry of the token's prompt, and `position`
        its place in that prompt. Padding has an `entry` past the last, and is dropped.
        """

    def restore(self, memory: Any, read: Any, tokens: Rows, room: Room) -> Any:
        """Store what the layer computed for a packed row of carried-over responses, in their slots.

        The arrays of `tokens` have an element for each token of the row. The tokens of a response's
        prompt have positions below 0.
        """

    def plan(self, rows: Rows, room: Room) -> tuple[Any, Array, Array]:
        """Work out where one step reads and writes, once for all the layers with an equal cache.

        Returns the plan, the number of cached positions that the step will read, and the number
        that are in use. The last two are only logged.
        """

    def step(self, memory: Any, plan: Any, *given: Array) -> tuple[Array, Any]:
        """Run the layer's mixer on one token of each row. Returns the output and the new memory.

        `given` is what the layer passes to its `block.Mix`, such as queries, keys and values.
        """


def _page_size(length: int) -> int:
    """The positions in a page, for texts of up to `length` tokens.

    Larger pages are quicker to read, but on average half of each row's last page is wasted.
    """
    return 64 if length <= 2048 else 128


class _Shelf(NamedTuple):
    """How the pages of the prompts, or those of the responses, are laid out."""

    size: int  # positions in a page
    each: int  # pages of the longest text
    pages: int  # in all
    is_pooled: bool = False

    @classmethod
    def of(cls, places: int, length: int) -> "_Shelf":
        size = min(length, _page_size(length))
        return cls(size, -(-length // size), places * -(-length // size))

    @classmethod
    def of_prompts(cls, room: Room) -> "_Shelf":
        return cls.of(room.entries, room.prompt_length)

    @classmethod
    def of_responses(cls, room: Room) -> "_Shelf":
        if room.pool is None:
            return cls.of(room.slots, room.length)
        size = min(room.block, _page_size(room.length))
        return cls(size, -(-room.length // size), room.pool * room.block // size, True)


class _Pages(NamedTuple):
    """The pages to read, as `[turns, c]`. Places after the last needed page count for nothing."""

    page: Array | None  # None for all the pages, in one turn
    owner: Array  # the text whose queries read it
    filled: Array  # the owner's positions from the start of this page on. At most 0 if it is spare
    turns: Array  # how many turns of the loop are needed. In a sweep, the most of any lane


class _Readers(NamedTuple):
    """The rows that share a text, numbered so that they can read its pages together."""

    rows: Array  # [texts, g]
    text: Array  # [W]: each row is `rows[text, member]`
    member: Array  # [W]
    lengths: Array  # [texts]: the most positions that any of its rows sees
    unseen: Array  # [texts, g]: how many of the last of those a row does not see

    @classmethod
    def of(cls, live: Array, text: Array, lengths: Array, texts: int, most: int) -> "_Readers":
        """Each row sees `lengths` positions of its `text`, which has at `most` so many rows."""
        same = (text[:, None] == text) & live
        member = jnp.where(live, jnp.tril(same, -1).sum(-1), most)
        at = jnp.where(live, text, texts), member
        rows = with_rows(jnp.zeros((texts, most), jnp.int32), at, jnp.arange(len(live)))
        longest = jnp.where((jnp.arange(texts)[:, None] == text) & live, lengths, 0).max(-1)
        unseen = jnp.maximum(longest[:, None] - lengths[rows], 0)
        return cls(rows, text, jnp.minimum(member, most - 1), longest, unseen)


class _Plan(NamedTuple):
    """Where one decoding step reads and writes, which is the same for each layer of a kind."""

    own: _Pages  # the responses' pages
    drafted: _Readers | None  # the rows of each slot, if it may have several
    shared: _Pages  # the prompts' pages
    group: _Readers  # the rows of each prompt
    page: Array  # [W]: the page that each row's new token is written to
    offset: Array  # [W]: its place in that page


_PageOf = Callable[[Array, Array], Array]
"""`page_of(owner, number)` is where on the shelf a text's page of that number lies."""


def _listed(lengths: Array, page_of: _PageOf, shelf: _Shelf, at_once: int) -> _Pages:
    """List the pages in use without gaps, `at_once` to a turn. Each owner has `lengths`."""
    most = min(len(lengths) * shelf.each, shelf.pages)
    at_once, counts = min(at_once, most), -(-lengths // shelf.size)
    ends = counts.cumsum()
    number = jnp.arange(-(-most // at_once) * at_once).reshape(-1, at_once)
    owner = jnp.minimum((ends <= number[..., None]).sum(-1), len(lengths) - 1)
    within = number - (ends - counts)[owner]
    page = page_of(owner, jnp.minimum(within, shelf.each - 1))
    turns = most_in_lanes(-(-ends[-1] // at_once))
    return _Pages(page, owner, lengths[owner] - within * shelf.size, turns)


def _side_by_side(lengths: Array, page_of: _PageOf, shelf: _Shelf) -> _Pages:
    """Like `_listed`, but each turn reads the next page of every owner, even if that is empty.

    This reads more. In return, an owner's pages are added up in the same order whatever the other
    owners hold, so its rounding does not depend on them.
    """
    turn, owner = jnp.mgrid[: shelf.each, : len(lengths)]
    turns = most_in_lanes(-(-lengths.max() // shelf.size))
    return _Pages(page_of(owner, turn), owner, lengths - turn * shelf.size, turns)


def _whole_shelf(lengths: Array, page_of: _PageOf, shelf: _Shelf) -> _Pages:
    """Like `_listed`, but all the shelf's pages are read where they lie."""
    owner, number = jnp.mgrid[: len(lengths), : shelf.each].reshape(2, -1)
    filled, blank = lengths[owner] - number * shelf.size, jnp.zeros(shelf.pages, jnp.int32)
    page = jnp.where(filled > 0, page_of(owner, number), shelf.pages)
    owner, filled = (with_rows(blank, page, x)[None] for x in (owner, filled))
    return _Pages(None, owner, filled, jnp.int32(1))


def _to_read(lengths: Array, page_of: _PageOf, shelf: _Shelf, texts: int, room: Room) -> _Pages:
    """The pages that a step reads, when it uses about so many `texts` at most."""
    if room.independent:
        return _side_by_side(lengths, page_of, shelf)
    if shelf.pages <= _FEW_PAGES * texts and not shelf.is_pooled:
        return _whole_shelf(lengths, page_of, shelf)
    return _listed(lengths, page_of, shelf, max(texts // 2, _FEW_PAGES))


def _read(q: Array, memory: KeysValues, pages: _Pages, unseen: Array | None = None) -> Share:
    """Attention of each owner's queries `[owners, k, m, d]` over that owner's pages.

    There are m queries for each key-value head. Each ignores the last `unseen` `[owners, m]` of the
    stored positions. The result is a partial softmax, which `attention.softmax` completes.
    """

    def add_pages(turn: Array | int, so_far: Share) -> Share:
        owner, filled = pages.owner[turn], pages.filled[turn]
        keys, values = (x if pages.page is None else x[pages.page[turn]] for x in memory)
        filled = filled[:, None] if unseen is None else filled[:, None] - unseen[owner]
        visible = jnp.arange(memory.keys.shape[-1]) < filled[:, None, :, None]
        scores = scores_of(q[owner], keys, visible)
        owns = jnp.arange(len(q))[:, None] == owner  # [owners, c]
        tops = jnp.where(owns[..., None, None, None], scores.max(-1, keepdims=True), HIDDEN)
        top = jnp.maximum(so_far.top, tops.max(1))
        weights, earlier = jnp.exp(scores - top[owner]), jnp.exp(so_far.top - top)
        mixed = jnp.matmul(weights.astype(q.dtype), values, preferred_element_type=jnp.float32)

        def by_owner(x: Array) -> Array:
            return jnp.tensordot(owns.astype(x.dtype), x, 1, precision="highest")

        total = earlier * so_far.total + by_owner(weights.sum(-1, keepdims=True))
        return Share(top, total, earlier * so_far.mixed + by_owner(mixed))

    if len(pages.owner) == 1:
        return add_pages(0, Share.empty(q))
    share: Share = jax.lax.fori_loop(0, pages.turns, add_pages, Share.empty(q))
    return share


def _read_together(q: Array, memory: KeysValues, pages: _Pages, readers: _Readers) -> Share:
    """Attention of the rows' queries `[W, k, r, d]`, with one reading of each shared page."""
    together, r = rearrange(q[readers.rows], "p g k r d -> p k (g r) d"), q.shape[2]
    share = _read(together, memory, pages, jnp.repeat(readers.unseen, r, 1))
    apart = (rearrange(x, "p k (g r) d -> p g k r d", r=r) for x in share)
    return Share(*(x[readers.text, readers.member] for x in apart))


@dataclasses.dataclass(frozen=True)
class AttentionCache:
    """The keys and values of the earlier tokens. A prompt's are stored once for its group."""

    config: Config
    dtype: Any
    window: int | None = None

    def _held(self, room: Room) -> Room:
        """`room`, with its lengths cut down to the sliding window."""
        if self.window is None:
            return room
        prompt, response = (min(x, self.window) for x in (room.prompt_length, room.length))
        return room._replace(prompt_length=prompt, length=response, pool=None)

    def empty(self, room: Room) -> dict[str, Array]:
        c, memory, room = self.config, {}, self._held(room)
        shelves = {"prompt": _Shelf.of_prompts(room), "response": _Shelf.of_responses(room)}
        for name, (size, _, pages, _) in shelves.items():
            memory[f"{name}_keys"] = jnp.zeros((pages, c.kv_heads, c.head_dim, size), self.dtype)
            memory[f"{name}_values"] = jnp.zeros((pages, c.kv_heads, size, c.head_dim), self.dtype)
        return memory

    def store(self, memory: Any, read: Any, entry: Array, position: Array, room: Room) -> Any:
        if self.window:
            position = last_position(entry, position, room.entries) - position
            entry = jnp.where(position < self.window, entry, room.entries)
        shelf = _Shelf.of_prompts(self._held(room))
        number, offset = jnp.divmod(position, shelf.size)
        return memory | _written(memory, "prompt", entry * shelf.each + number, offset, *read)

    def restore(self, memory: Any, read: Any, tokens: Rows, room: Room) -> Any:
        live, position = tokens.live & (tokens.position >= 0), jnp.maximum(tokens.position, 0)
        if self.window:
            last = last_position(jnp.where(live, tokens.slot, room.slots), position, room.slots)
            live &= last - position < self.window
        page, offset = self._place(tokens._replace(live=live, position=position), self._held(room))
        return memory | _written(memory, "response", page, offset, *read)

    def plan(self, rows: Rows, room: Room) -> tuple[_Plan, Array, Array]:
        width, room, each = len(rows.live), self._held(room), 1 + room.drafts
        lengths, in_prompt = jnp.where(rows.live, rows.position + 1, 0), rows.prompt_length
        if self.window:
            lengths = jnp.minimum(lengths, self.window)
            in_prompt = jnp.minimum(in_prompt, self.window - lengths)

        drafted = None
        if room.drafts:  # a slot's pages belong to the first of its rows
            first = ((rows.slot[:, None] == rows.slot) & rows.live).argmax(-1)
            drafted = _Readers.of(rows.live, first, lengths, width, min(each, width))
            lengths = drafted.lengths
        responses, prompts = _Shelf.of_responses(room), _Shelf.of_prompts(room)
        texts = min(width, room.slots)
        own = _to_read(lengths, partial(_own_page, rows, room), responses, texts, room)

        most = min(room.group * each, width)
        group = _Readers.of(rows.live, rows.entry, in_prompt, room.entries, most)
        texts = -(-texts // room.group)
        shared = _to_read(group.lengths, lambda x, n: x * prompts.each + n, prompts, texts, room)

        plan = _Plan(own, drafted, shared, group, *self._place(rows, room))
        read = _positions_read(own, responses) + _positions_read(shared, prompts)
        return plan, read, lengths.sum() + group.lengths.sum()

    def step(self, memory: Any, plan: _Plan, *given: Array) -> tuple[Array, Any]:
        q, k, v = given
        memory = memory | _written(memory, "response", plan.page, plan.offset, k, v)
        prompts, responses = (
            KeysValues(memory[f"{x}_keys"], memory[f"{x}_values"]) for x in ("prompt", "response")
        )
        if plan.drafted:
            own = _read_together(q, responses, plan.own, plan.drafted)
        else:
            own = _read(q, responses, plan.own)
        shared = _read_together(q, prompts, plan.shared, plan.group)
        return softmax(own, shared).astype(q.dtype), memory

    def _place(self, rows: Rows, room: Room) -> tuple[Array, Array]:
        """The page that each row's token is written to, and the offset within it."""
        shelf = _Shelf.of_responses(room)
        number, offset = jnp.divmod(rows.position % room.length, shelf.size)
        page = _own_page(rows, room, jnp.arange(len(number)), number)
        return jnp.where(rows.live, page, shelf.pages), offset


def last_position(owner: Array, position: Array, owners: int) -> Array:
    """For each token of a packed row, the last position of its `owner`, an entry or a slot."""
    return jnp.where(jnp.arange(owners)[:, None] == owner, position, 0).max(-1)[owner]


def _own_page(rows: Rows, room: Room, row: Array, number: Array) -> Array:
    """Where page `number` of the response in `row` lies."""
    shelf = _Shelf.of_responses(room)
    if shelf.is_pooled:
        return room.pooled_page(rows.blocks[row], number, shelf.size)
    return rows.slot[row] * shelf.each + number


def _positions_read(pages: _Pages, shelf: _Shelf) -> Array:
    turns = pages.turns if len(pages.owner) > 1 else jnp.int32(1)
    return turns * pages.owner.shape[1] * shelf.size


def _written(memory: Any, name: str, page: Array, offset: Array, k: Array, v: Array) -> Any:
    keys, values = f"{name}_keys", f"{name}_values"
    if len(page) == 1:  # XLA would copy the cache to write one row, so add one that is dropped
        page = jnp.append(page, len(memory[keys]))
        offset, k, v = (jnp.concatenate([x, x]) for x in (offset, k, v))
    return {
        keys: with_rows(memory[keys], (page, slice(None), slice(None), offset), k),
        values: with_rows(memory[values], (page, slice(None), offset), v),
    }
