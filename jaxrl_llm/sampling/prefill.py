"""Prefill: choose which waiting prompts to read next, and pack them into one row of N tokens.

The start that the prompts share, such as a system message, is in the row only once. Responses that
have tokens but no cache are read back in rows too.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import with_rows
from jaxrl_llm.models.cache import Room, Rows
from jaxrl_llm.models.segments import Segments
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.sampling.repeats import common_start
from jaxrl_llm.sampling.slots import Slots, free_entries, nth_true

_MOST_STORED = 3  # times the tokens in a row, once each prompt has its copy of the shared start


class SplitPrompts(NamedTuple):
    """Prompts with their last token split off.

    The last token is the input of each response's first decoding step. A response's first token is
    then drawn in the same way as all its others, and prefill needs no logits.
    """

    tokens: Array  # [P, S - 1], with the padding on the right. It has at least one column
    lengths: Array  # [P], without the last token
    last: Array  # [P]

    @classmethod
    def of(cls, prompts: Prompts) -> "SplitPrompts":
        tokens = jnp.asarray(prompts.tokens, jnp.int32)
        mask, width = jnp.asarray(prompts.mask, bool)[:, :-1], max(tokens.shape[1] - 1, 1)
        rows = jnp.where(mask, jnp.arange(len(mask))[:, None], len(mask))
        moved = jnp.zeros((len(mask), width), jnp.int32)
        moved = with_rows(moved, (rows, mask.cumsum(-1) - 1), tokens[:, :-1])
        return cls(moved, mask.sum(-1), tokens[:, -1])


class Row(NamedTuple):
    """A packed row of prompts, and the M tokens that they have when each is written out whole."""

    tokens: Array  # [N]
    segments: Segments
    column: Array  # [M]: where in the row each of those tokens is
    entry: Array  # [M]: the cache entry of its prompt. Out of range for padding
    position: Array  # [M]: its place in that prompt


def row_length(room: Room, usual: int) -> int:
    """The tokens in a packed row: `usual`, unless one prompt needs more or all of them fewer."""
    return max(room.prompt_length, min(usual, room.entries * room.prompt_length))


def stored_length(room: Room, row: int) -> int:
    """The most tokens that a packed row puts into the cache, where each prompt is stored whole."""
    return min(_MOST_STORED * row, room.entries * room.prompt_length)


def next_row(
    slots: Slots, prompts: SplitPrompts, is_wanted: Array | bool, room: Room, length: int
) -> tuple[Slots, Row]:
    """Pack the next waiting prompts into a row of `length` tokens, and give each a cache entry.

    It takes as many as both the row and the free entries have room for, or none unless it
    `is_wanted`. Returns the slots, which record the entries, and the row.
    """
    count, entries, most = len(prompts.lengths), room.entries, stored_length(room, length)
    place = nth_true(slots.unstored[slots.order], entries)
    chosen, entry = slots.order[place], nth_true(free_entries(slots, entries), entries)
    waits = is_wanted & (place < count) & (entry < entries)
    tokens, lengths = prompts.tokens[chosen], prompts.lengths[chosen]
    shared = jnp.where(waits[0], common_start(tokens, lengths, waits, shortest=1)[1], 0)
    rests = jnp.where(waits, lengths - shared, 0)
    fits = waits & (shared + rests.cumsum() <= length) & (lengths.cumsum() <= most)

    # The row is the shared start and then the rest of each prompt, which sees it as a response
    # sees its prompt.
    columns = jnp.arange(length)
    which, within, is_rest = _laid_out(rests * fits, columns - shared)
    is_shared = columns < shared
    start = jnp.select([is_shared, is_rest], [0, columns - within], columns)
    seen = jnp.where(is_rest, 0, start), jnp.where(is_rest, shared, start)
    row = jnp.where(is_shared | is_rest, tokens[which, shared + within], 0)

    which, position, is_token = _laid_out(lengths * fits, jnp.arange(most))
    column = position + jnp.where(position < shared, 0, (rests.cumsum() - rests)[which])
    stored = column, jnp.where(is_token, entry[which], entries), position
    slots = slots._replace(entry=with_rows(slots.entry, jnp.where(fits, chosen, count), entry))
    return slots, Row(row, Segments(start, *seen), *stored)


def _laid_out(lengths: Array, columns: Array) -> tuple[Array, Array, Array]:
    """Lay texts end to end. Gives each column's text, its place there, and whether it has one."""
    ends = lengths.cumsum()
    which = jnp.minimum((ends <= columns[:, None]).sum(-1), len(ends) - 1)
    is_token = (columns >= 0) & (columns < ends[-1])
    which = jnp.where(is_token, which, 0)
    return which, jnp.where(columns < ends[-1], columns - (ends - lengths)[which], 0), is_token


class BegunRow(NamedTuple):
    """A packed row of begun responses, each after its own copy of its prompt."""

    tokens: Array  # [N]
    segments: Segments
    places: Rows  # [N]: where in the slots each token belongs


def begun_length(room: Room, usual: int) -> int:
    """The tokens in a packed row of begun responses, which has room for the longest."""
    return max(room.longest, usual)


def next_begun(
    slots: Slots, prompts: SplitPrompts, is_wanted: Array | bool, length: int
) -> tuple[Slots, BegunRow]:
    """Pack as many of the `unread` responses as fit in a row of `length`, each after its prompt.

    A response's last token is left out, since it is the input of its next decoding step. Returns
    the slots, whose positions have moved past what the row holds, and the row.
    """
    prompt, known = slots.response // slots.group, slots.length[slots.response]
    lengths = jnp.where(slots.unread, prompts.lengths[prompt] + known, 0)
    fits = is_wanted & slots.unread & (lengths.cumsum() <= length)

    columns = jnp.arange(length)
    slot, within, is_token = _laid_out(lengths * fits, columns)
    start = columns - within
    prompt, prompt_length = prompt[slot], prompts.lengths[prompt[slot]]
    position = columns - start - prompt_length
    tokens = jnp.select(
        [~is_token, position < 0, position == 0],
        [0, prompts.tokens[prompt, columns - start], prompts.last[prompt]],
        slots.tokens[slots.response[slot], position - 1],
    )
    blocks = None if slots.blocks is None else slots.blocks[slot]
    places = Rows(is_token, slot, position, slots.entry[prompt], prompt_length, blocks)
    slots = slots._replace(position=jnp.where(fits, known, slots.position))
    return slots, BegunRow(tokens, Segments(start, start, start), places)
