"""Pack a rollout's responses into rows of one length, with no padding between them.

A row holds a prompt, then some of its responses, then the next prompt, and so on. A group that
does not fit in one row has a copy of its prompt in each. The tokens that all the prompts begin
with are stored once, at the start of each row. A column is a position within a row.

`pack` decides where each response goes, and `Packing.take` then builds a few rows at a time. A
prompt is stored without its last token, which is the first input of each of its responses.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import with_rows
from jaxrl_llm.models import layout
from jaxrl_llm.models.segments import Segments
from jaxrl_llm.rollout import Prompts, Rollout, lengths_of
from jaxrl_llm.sampling.prefill import SplitPrompts
from jaxrl_llm.sampling.repeats import common_start

_OPEN_ROWS = 16  # how many partly filled rows are kept as candidates for the next response


class PackedRows(NamedTuple):
    """Packed rows of N columns, ready for the decoder. Every array is `[rows, N]`."""

    tokens: Array  # the decoder's input
    segments: Segments  # which columns each token attends to
    targets: Array  # the token that was drawn next
    # The target's index in the flattened `[P, G, T]`. It is out of range if it is not trained on.
    places: Array

    def to_grid(self, values: Array, shape: tuple[int, ...]) -> Array:
        """Move `values` `[rows, N]` to their targets' places in `[P, G, T]`, with 0 elsewhere."""
        flat = jnp.zeros(shape, values.dtype).ravel()
        # Gather the rows first, or each device would fill a whole grid and these would be summed.
        places, values = layout.everywhere((self.places, values))
        return with_rows(flat, places, values).reshape(shape)

    def from_grid(self, values: Array, shape: tuple[int, ...]) -> Array:
        """Each target's entry of `values`, which are `[P, G]` or `[P, G, T, ...]`.

        A column that is not trained on gets some other token's entry.
        """
        values = values if values.ndim > 2 else values[..., None]
        values = jnp.broadcast_to(values, (*shape, *values.shape[3:]))
        # Gathering booleans is slow to compile for a TPU.
        wide = values.astype(jnp.int32) if values.dtype == bool else values
        return wide[jnp.unravel_index(self.places, shape)].astype(values.dtype)


class _Common(NamedTuple):
    """The start that all the prompts share, which is the first `length` of these `tokens`."""

    tokens: Array
    length: Array


class Packing(NamedTuple):
    """The row and the columns that each response of a rollout is packed into.

    The arrays from `response` on have one entry for each response. They list the responses group by
    group, and within a group from the longest to the shortest.
    """

    rollout: Rollout
    prompts: SplitPrompts  # without their common start
    common: _Common | None
    response: Array  # the response's index in the flattened `[P, G]`
    length: Array
    row: Array  # -1 for a response with no token to train on
    start: Array  # the response's first column
    prompt_start: Array  # the first column of its prompt's copy in the same row

    @property
    def rows(self) -> Array:
        return self.row.max() + 1

    @property
    def _begins(self) -> Array:
        """Each response's first column, or its prompt's if the prompt lies directly before it."""
        prompt = self.prompts.lengths[self.response // self.rollout.mask.shape[1]]
        return jnp.where(self.prompt_start + prompt == self.start, self.prompt_start, self.start)

    @property
    def tokens(self) -> Array:
        """The number of tokens in all the rows together, not counting padding."""
        own = jnp.where(self.row >= 0, self.start + self.length - self._begins, 0).sum()
        return own + self.rows * self.common.length if self.common else own

    @property
    def most_targets(self) -> Array:
        """The most tokens of responses that any one row holds."""
        return jax.ops.segment_sum(self.length, self.row, len(self.row)).max()

    def after(self, prompts: Prompts) -> "Packing":
        """The responses in the same columns, after other `prompts` for which `pack` left room."""
        new = SplitPrompts.of(prompts)
        spare = (self.prompts.lengths - new.lengths)[self.response // self.rollout.mask.shape[1]]
        return self._replace(prompts=new, prompt_start=self.prompt_start + spare)

    def take(self, first: Array, count: int, width: int) -> PackedRows:
        """Build `count` rows of `width` columns, starting at row number `first`.

        Any row beyond the last one that holds a response is all padding.
        """
        tokens, mask = jnp.asarray(self.rollout.tokens), jnp.asarray(self.rollout.mask, bool)
        _, group, limit = mask.shape
        # Find the response that each column belongs to. Each response's index in the list is marked
        # at its first column. The indices rise along a row, so a running maximum fills in the rest.
        row = jnp.where(self.row >= first, self.row - first, count)
        marks = with_rows(jnp.full((count, width), -1), (row, self._begins), jnp.arange(len(row)))
        listed = jax.lax.cummax(marks, 1)
        prompt, member = jnp.divmod(self.response[listed], group)
        start, prompt_start = self.start[listed], self.prompt_start[listed]

        columns = jnp.arange(width)
        t = columns - start
        in_prompt = (listed >= 0) & (t < 0)
        in_response = (listed >= 0) & (t >= 0) & (t < self.length[listed])
        before = jnp.where(t > 0, tokens[prompt, member, t - 1], self.prompts.last[prompt])
        inputs = jnp.where(in_prompt, self.prompts.tokens[prompt, columns - prompt_start], 0)
        trained = in_response & mask[prompt, member, t]
        segments = Segments(
            jnp.where(in_response, start, jnp.where(in_prompt, prompt_start, columns)),
            prompt_start,
            prompt_start + jnp.where(in_response, self.prompts.lengths[prompt], 0),
        )
        if self.common:
            is_used = (first + jnp.arange(count) < self.rows)[:, None]
            in_common = is_used & (columns < self.common.length)
            inputs = jnp.where(in_common, self.common.tokens[columns], inputs)
            segments = segments._replace(
                start=jnp.where(in_common, 0, segments.start),
                common_start=jnp.zeros_like(start),
                common_end=jnp.where(in_prompt | in_response, self.common.length, 0),
            )
        return PackedRows(
            jnp.where(in_response, before, inputs),
            segments,
            jnp.where(trained, tokens[prompt, member, t], 0),
            jnp.where(trained, self.response[listed] * limit + t, mask.size),
        )


class _Open(NamedTuple):
    """The rows that may still be added to. Every array but `rows` is `[_OPEN_ROWS]`."""

    row: Array  # the row's number
    used: Array  # how many of its columns are filled
    prompt: Array  # the index of the last prompt that it holds
    prompt_start: Array  # that prompt's first column
    rows: Array  # how many rows have been opened so far


def first_fit(
    prompt: Array, prompt_length: Array, length: Array, width: Array | int
) -> list[Array]:
    """Place items, which are responses or whole groups, one by one into rows of `width` columns.

    The three arrays give each item's prompt, that prompt's length and its own length. An item goes
    into a row whose last prompt is its own, if one has room. Otherwise it goes, after a copy of its
    prompt, into the fullest open row that can take both, or else into a new row.

    Returns each item's row, its first column and its prompt's first column. An item of length 0
    gets the row -1.
    """

    def place(rows: _Open, item: tuple[Array, Array, Array]) -> tuple[_Open, list[Array]]:
        prompt, prompt_length, length = item
        has_prompt = rows.prompt == prompt
        fits = rows.used + jnp.where(has_prompt, 0, prompt_length) + length <= width
        best = jnp.where(fits, rows.used + width * has_prompt, -1).argmax()
        is_new = ~fits.any()
        at = jnp.where(is_new, rows.used.argmax(), best)  # a new row replaces the fullest
        used, shares = jnp.where(is_new, 0, rows.used[at]), has_prompt[at] & ~is_new
        row = jnp.where(is_new, rows.rows, rows.row[at])
        prompt_start = jnp.where(shares, rows.prompt_start[at], used)
        start = jnp.where(shares, used, used + prompt_length)

        here = (jnp.arange(_OPEN_ROWS) == at) & (length > 0)
        new = row, start + length, prompt, prompt_start
        after = (jnp.where(here, x, old) for x, old in zip(new, rows[:4], strict=True))
        opened = rows.rows + (is_new & (length > 0))
        return _Open._make([*after, opened]), [jnp.where(length > 0, row, -1), start, prompt_start]

    none = jnp.full(_OPEN_ROWS, -1, jnp.int32)
    closed = _Open(none, jnp.full_like(none, width + 1), none, none, jnp.int32(0))
    items = jax.tree.map(jnp.int32, (prompt, prompt_length, length))
    placed: list[Array] = jax.lax.scan(place, closed, items)[1]
    return placed


def pack(
    rollout: Rollout, width: int, whole_groups: bool, others: Prompts | None = None
) -> Packing:
    """Decide where each of the rollout's responses goes, in rows of `width` columns.

    A row must have room for a prompt and one response. With `whole_groups`, a group is never split
    between rows, so a row must have room for a prompt and all its responses. With `others`,
    each prompt gets the room of the longer of its two forms, and `Packing.after` chooses one. The
    prompts are then stored whole, with no common start.
    """
    prompts, lengths = SplitPrompts.of(rollout.prompts), lengths_of(jnp.asarray(rollout.mask, bool))
    if others is None:
        common = _Common(*common_start(prompts.tokens, prompts.lengths, lengths.any(-1)))
        rest = jnp.roll(prompts.tokens, -common.length, 1)
        prompts = SplitPrompts(rest, prompts.lengths - common.length, prompts.last)
    else:
        longer = jnp.maximum(prompts.lengths, SplitPrompts.of(others).lengths)
        common, prompts = None, prompts._replace(lengths=longer)
    taken = common.length if common else 0
    count, group = lengths.shape
    numbers = jnp.arange(count)
    members = jnp.argsort(-lengths, axis=-1)
    lengths = jnp.take_along_axis(lengths, members, -1)
    if whole_groups:
        placed = first_fit(numbers, prompts.lengths, lengths.sum(-1), width - taken)
        row, start, prompt_start = (jnp.repeat(x, group) for x in placed)
        start += (lengths.cumsum(-1) - lengths).ravel()
        row = jnp.where(lengths.ravel() > 0, row, -1)
    else:
        prompt = jnp.repeat(numbers, group)
        row, start, prompt_start = first_fit(
            prompt, prompts.lengths[prompt], lengths.ravel(), width - taken
        )
    response = (numbers[:, None] * group + members).ravel()
    places = row, taken + start, taken + prompt_start
    return Packing(rollout, prompts, common, response, lengths.ravel(), *places)
