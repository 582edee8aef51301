"""Which response each slot is writing, and what has been written. All of it is for one device.

A response waits if it has not ended and no slot holds it. A slot takes the next waiting one as soon
as its own has ended, provided that the next one's prompt is stored in the cache. A stored prompt
occupies one of the cache's entries until its whole group has ended.

Shapes: P prompts, G responses to each, R = P G responses, T tokens, K slots, E entries, and W rows
in a decoding step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm._stats import with_rows
from jaxrl_llm.models.cache import Room
from jaxrl_llm.named_inputs import INPUTS
from jaxrl_llm.rollout import Scores

FREE = -1


def no_top(shape: tuple[int, ...], count: int, arrays: Any = np) -> dict[str, Any] | None:
    """`top_tokens` and `top_logp` `[*shape, count]` where nothing was drawn, or None for 0."""
    kinds = {"top_tokens": np.int32, "top_logp": np.float32}
    blank = {k: arrays.full((*shape, count), INPUTS[k].unknown, x) for k, x in kinds.items()}
    return blank if count else None


class Begun(NamedTuple):
    """What responses already hold when sampling starts. The fields are the first of `Slots`."""

    tokens: Array
    mask: Array
    logp: Array
    entropy: Array
    length: Array
    finished: Array
    top: Any = None  # None if the likeliest tokens at these positions are unknown, or not wanted


class Slots(NamedTuple):
    """The sampler's bookkeeping. Appended tokens come from outside, such as a tool's output."""

    tokens: Array  # [R, T], like the next three
    mask: Array  # false at appended tokens, and past the end
    logp: Array
    entropy: Array
    length: Array  # [R]: how many tokens are known, appended ones included
    finished: Array  # [R]: whether its last token was a stop token, or completed a stop string
    top: Any  # any `top_tokens` and `top_logp`, each [R, T, keep_top]
    ended: Array  # [R]: whether it is over, by finishing or by reaching the length limit
    turn_start: Array  # [R]: the position after the last appended token
    matched: Array  # [R]: its state in the stop strings' matcher
    response: Array  # [K]: the response that the slot is writing, or FREE
    position: Array  # [K]: the place in that response of the token that the next step gives
    paused: Array  # [K]: whether the slot's response is waiting for `append` or `end`
    blocks: Any  # [K, n]: with a pool, the blocks of the cache that the slot holds, and then FREE
    entry: Array  # [P]: the prompt's entry in the cache, or FREE until it has been stored
    order: Array  # [P]: the groups, in the order in which they get entries and slots
    pauses: Array  # how many times a response has paused

    @classmethod
    def empty(cls, prompts: int, room: Room, keep_top: int = 0) -> "Slots":
        count, zero = prompts * room.group, jnp.int32(0)
        grid, each = jnp.zeros((count, room.length), jnp.float32), jnp.zeros(count, jnp.int32)
        slot = jnp.zeros(room.slots, jnp.int32)
        top = no_top(grid.shape, keep_top, jnp)
        written = Begun(jnp.int32(grid), grid > 0, grid, grid, each, each > 0, top)
        blocks = jnp.full((room.slots, room.blocks_each), FREE, jnp.int32) if room.pool else None
        by_response, by_slot = (each > 0, each, each), (slot + FREE, slot, slot > 0)
        by_group = each[:prompts] + FREE, jnp.arange(prompts, dtype=jnp.int32)
        return cls(*written, *by_response, *by_slot, blocks, *by_group, zero)

    def with_begun(self, begun: Begun, matched: Array) -> "Slots":
        """Continue from the tokens in `begun`. A response that has ended gets no slot."""
        ended = begun.finished | (begun.length == self.tokens.shape[1])
        more = {"ended": ended, "turn_start": begun.length, "matched": matched}
        return self._replace(**begun._replace(top=begun.top or self.top)._asdict(), **more)

    @property
    def group(self) -> int:
        return len(self.ended) // len(self.entry)

    @property
    def running(self) -> Array:
        """`[K]`: the slots that take part in the next step."""
        return (self.response != FREE) & ~self.paused

    @property
    def unread(self) -> Array:
        """`[K]`: the slots whose responses have tokens that are not in the cache yet."""
        return self.running & (self.position == 0) & (self.length[self.response] > 0)

    @property
    def ended_groups(self) -> Array:
        """`[P]`: whether all the responses to each prompt have ended."""
        return self.ended.reshape(-1, self.group).all(-1)

    @property
    def unstored(self) -> Array:
        """`[P]`: the prompts that have yet to be read into the cache."""
        return (self.entry == FREE) & ~self.ended_groups

    @property
    def queue(self) -> Array:
        """`[R]`: all the responses, in the order in which they get slots."""
        return (self.order[:, None] * self.group + jnp.arange(self.group)).ravel()

    @property
    def ready(self) -> Array:
        """`[R]`: the responses that wait for a slot, and whose prompts are stored."""
        is_stored = jnp.repeat(self.entry != FREE, self.group)
        return is_stored & ~self.ended & ~self.of_responses(self.response != FREE)

    def of_responses(self, chosen: Array) -> Array:
        """`[R]`: whether each response is in one of the `chosen` `[K]` slots."""
        held = jnp.where(chosen, self.response, len(self.ended))
        return with_rows(jnp.zeros_like(self.ended), held, True)


def renewed(slots: Slots, groups: Array, rank: Array) -> Slots:
    """Blank the `groups` `[P]`, which have ended, so that new prompts can take their places.

    All the groups then get their slots in the order of `rank` `[P]`, lowest first.
    """
    length, is_new = slots.tokens.shape[1], jnp.repeat(groups, slots.group)
    keep_top = slots.top["top_logp"].shape[-1] if slots.top else 0
    blank = Slots.empty(len(groups), Room(0, 0, 0, length, slots.group), keep_top)
    cleared = {
        name: jax.tree.map(
            lambda x, y: jnp.where(is_new, x.T, y.T).T, getattr(blank, name), getattr(slots, name)
        )
        for name in (*Begun._fields, "ended", "turn_start", "matched")
    }
    entry, order = jnp.where(groups, FREE, slots.entry), jnp.int32(jnp.argsort(rank))
    return slots._replace(**cleared, entry=entry, order=order)


def nth_true(flags: Array, count: int) -> Array:
    """The indices of the first `count` true `flags`, padded with `len(flags)` if too few."""
    return (flags.cumsum() <= jnp.arange(count)[:, None]).sum(-1)


def free_entries(slots: Slots, entries: int) -> Array:
    """`[E]`: the cache entries that are free, because no unfinished group's prompt is in them."""
    return ~((slots.entry == jnp.arange(entries)[:, None]) & ~slots.ended_groups).any(-1)


def can_store(slots: Slots, entries: int) -> Array:
    """Whether a prompt is waiting to be stored and an entry is free for it."""
    return slots.unstored.any() & free_entries(slots, entries).any()


def wants_prompts(slots: Slots, entries: int) -> Array:
    """Whether a slot is idle only because the next prompt has yet to be stored."""
    return (slots.response == FREE).any() & ~slots.ready.any() & can_store(slots, entries)


def refill(slots: Slots) -> Slots:
    """Give each free slot the next response whose prompt is stored."""
    free, is_ready = slots.response == FREE, slots.ready[slots.queue]
    place = (is_ready.cumsum() < free.cumsum()[:, None]).sum(-1)
    takes = free & (place < len(is_ready))
    return slots._replace(
        response=jnp.where(takes, slots.queue[place], slots.response),
        position=jnp.where(takes, 0, slots.position),
    )


class NewTokens(NamedTuple):
    """What one decoding step gave for each of its rows, `[W]`."""

    slot: Array  # the row's slot, or K for a row that does not count, so that it writes nothing
    position: Array
    is_last: Array  # whether it is the last row of its slot that counts
    tokens: Array
    scores: Scores
    stops: Array  # whether the token is a stop token, or completes a stop string
    matched: Array  # the stop strings' matcher's state after the token
    top: Any = None  # any `top_tokens` and `top_logp`, each [W, keep_top]


def record(slots: Slots, drawn: NewTokens, pause: bool, turn_length: int | None = None) -> Slots:
    """Write a decoding step's tokens, and free the slots whose responses have ended.

    With `pause`, a response that stops keeps its slot and waits for `append` or `end`. A response
    also pauses once it has drawn `turn_length` tokens in its current turn.
    """
    count, limit = slots.tokens.shape
    live = drawn.slot < len(slots.response)
    response, position = slots.response[drawn.slot], drawn.position
    # While a row reads appended tokens, its next token is known and what it draws is not used.
    is_new = live & (position >= slots.length[response])
    stops = is_new & drawn.stops
    is_cut = is_new & (position + 1 - slots.turn_start[response] == (turn_length or limit))
    pauses = (stops | is_cut) & (position + 1 < limit) & pause
    ends = live & ~pauses & (stops | (position + 1 == limit))
    at, at_last = (jnp.where(x, response, count) for x in (is_new, is_new & drawn.is_last))

    def written(old: Array, new: Array | bool) -> Array:
        return with_rows(old, (at, position), new)

    def by_slot(old: Array, new: Array) -> Array:
        return with_rows(old, jnp.where(drawn.is_last, drawn.slot, len(old)), new)

    return slots._replace(
        tokens=written(slots.tokens, drawn.tokens),
        mask=written(slots.mask, True),
        logp=written(slots.logp, drawn.scores.logp),
        entropy=written(slots.entropy, drawn.scores.entropy),
        top=jax.tree.map(written, slots.top, drawn.top),
        length=with_rows(slots.length, at_last, position + 1),
        finished=with_rows(slots.finished, at_last, stops),
        ended=with_rows(slots.ended, jnp.where(ends, response, count), True),
        response=by_slot(slots.response, jnp.where(ends, FREE, response)),
        position=by_slot(slots.position, position + 1),
        paused=by_slot(slots.paused, pauses),
        matched=with_rows(slots.matched, at_last, jnp.where(pauses, 0, drawn.matched)),
        pauses=slots.pauses + pauses.sum(),
    )


def paused_responses(slots: Slots) -> Array:
    """`[R]`: whether each response is paused."""
    return slots.of_responses(slots.paused)


def append(slots: Slots, tokens: Array, counts: Array) -> Slots:
    """Append the first `counts` `[R]` of `tokens` `[R, N]` to paused responses, and resume them.

    The appended tokens stay masked, so the model reads them and is not trained on them. A count of
    0 leaves a response paused. Tokens beyond the limit T are cut off, and that response ends there.
    """
    limit = slots.tokens.shape[1]
    counts = jnp.where(paused_responses(slots), counts, 0)
    offset = jnp.arange(limit) - slots.length[:, None]
    given = jnp.take_along_axis(tokens, jnp.clip(offset, 0, tokens.shape[1] - 1), 1)
    return slots._replace(
        tokens=jnp.where((offset >= 0) & (offset < counts[:, None]), given, slots.tokens),
        length=jnp.minimum(slots.length + counts, limit),
        finished=slots.finished & (counts == 0),
        turn_start=jnp.where(counts > 0, slots.length + counts, slots.turn_start),
        paused=slots.paused & (counts[slots.response] == 0),
    )


def end(slots: Slots, responses: Array) -> Slots:
    """End those of `responses` `[R]` that are paused, and free their slots."""
    leaving = slots.paused & responses[slots.response]
    return slots._replace(
        ended=slots.ended | (responses & paused_responses(slots)),
        response=jnp.where(leaving, FREE, slots.response),
        paused=slots.paused & ~leaving,
    )
