"""Prefill: choose which waiting prompts to read next, and pack them into one row of N tokens.

Responses that were carried over from an earlier step are read back in the same way.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import with_rows
from jaxrl_llm.models.cache import Room, Rows
from jaxrl_llm.models.segments import Segments
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.sampling.slots import Slots, free_entries, nth_true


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
    """A packed row of prompts."""

    tokens: Array  # [N]
    segments: Segments
    entry: Array  # [N]: the cache entry of each token's prompt. Out of range for padding


def row_length(room: Room, usual: int) -> int:
    """The tokens in a packed row: `usual`, unless one prompt needs more or all of them fewer."""
    return max(room.prompt_length, min(usual, room.entries * room.prompt_length))


def next_row(slots: Slots, prompts: SplitPrompts, entries: int, length: int) -> tuple[Slots, Row]:
    """Pack the next waiting prompts into a row of `length` tokens, and give each a cache entry.

    It takes as many as both the row and the free entries have room for. Returns the slots, which
    record the entries, and the row.
    """
    count = len(prompts.lengths)
    place = nth_true(slots.unstored[slots.order], entries)
    chosen, entry = slots.order[place], nth_true(free_entries(slots, entries), entries)
    lengths = prompts.lengths[chosen]
    ends = lengths.cumsum()
    fits = (place < count) & (entry < entries) & (ends <= length)

    columns = jnp.arange(length)
    which = jnp.minimum((ends <= columns[:, None]).sum(-1), entries - 1)
    is_token = fits[which] & (columns < ends[which])
    start = jnp.where(is_token, (ends - lengths)[which], columns)
    tokens = jnp.where(is_token, prompts.tokens[chosen[which], columns - start], 0)
    row = Row(tokens, Segments(start, start, start), jnp.where(is_token, entry[which], entries))
    return slots._replace(entry=with_rows(slots.entry, jnp.where(fits, chosen, count), entry)), row


class BegunRow(NamedTuple):
    """A packed row of carried-over responses, each after its own copy of its prompt."""

    tokens: Array  # [N]
    segments: Segments
    places: Rows  # [N]: where in the slots each token belongs


def next_begun(slots: Slots, prompts: SplitPrompts, length: int) -> tuple[Slots, BegunRow]:
    """Pack as many of the `unread` responses as fit in a row of `length`, each after its prompt.

    A response's last token is left out, since it is the input of its next decoding step. Returns
    the slots, whose positions have moved past what the row holds, and the row.
    """
    prompt, known = slots.response // slots.group, slots.length[slots.response]
    lengths = jnp.where(slots.unread, prompts.lengths[prompt] + known, 0)
    ends = lengths.cumsum()
    fits = slots.unread & (ends <= length)

    columns = jnp.arange(length)
    slot = jnp.minimum((ends <= columns[:, None]).sum(-1), len(ends) - 1)
    is_token = fits[slot] & (columns < ends[slot])
    start = jnp.where(is_token, (ends - lengths)[slot], columns)
    prompt, prompt_length = prompt[slot], prompts.lengths[prompt[slot]]
    position = columns - start - prompt_length
    tokens = jnp.select(
        [~is_token, position < 0, position == 0],
        [0, prompts.tokens[prompt, columns - start], prompts.last[prompt]],
        slots.tokens[slots.response[slot], position - 1],
    )
    places = Rows(is_token, slot, position, slots.entry[prompt], prompt_length)
    slots = slots._replace(position=jnp.where(fits, known, slots.position))
    return slots, BegunRow(tokens, Segments(start, start, start), places)
