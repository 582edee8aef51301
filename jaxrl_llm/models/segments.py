"""The attention mask of a packed row, which holds prompts and responses one after another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Segments(NamedTuple):
    """Which columns of a packed row each of its N tokens sees. Each field is `[..., N]`.

    A token sees the columns from its `start` up to its own. A response's token also sees its
    prompt, from `prompt_start` up to `prompt_end`. For a prompt's token that range is empty.
    Padding starts at its own column, and so sees only itself.

    A row may begin with the tokens that all its prompts have in common, which are then left out of
    the prompts. The prompts and responses see those too, from `common_start` up to `common_end`.
    """

    start: Array
    prompt_start: Array
    prompt_end: Array  # one past the last
    common_start: Array | None = None
    common_end: Array | None = None

    @property
    def shared(self) -> list[tuple[Array, Array]]:
        """The start and end of each range that a token sees before its own, the nearest first."""
        prompt = self.prompt_start, self.prompt_end
        if self.common_start is None or self.common_end is None:
            return [prompt]
        return [prompt, (self.common_start, self.common_end)]

    @property
    def positions(self) -> Array:
        """Each token's position as RoPE counts it, from the start of its prompt."""
        own = jnp.arange(self.start.shape[-1]) - self.start
        return own + sum(end - start for start, end in self.shared)

    def visible(self, queries: Array, keys: Array) -> Array:
        """The mask `[..., queries, keys]` between the columns `queries` and the columns `keys`.

        `self` must have been sliced to those queries.
        """
        seen = (self.start[..., None] <= keys) & (keys <= queries[..., None])
        for start, end in self.shared:
            seen |= (start[..., None] <= keys) & (keys < end[..., None])
        return seen

    def within(self, window: int | None) -> "Segments":
        """These segments under a sliding window of `window` tokens, the query's own included.

        Use the result only as a mask. Its `positions` are not the tokens' real ones.
        """
        if window is None:
            return self
        after = jnp.arange(self.start.shape[-1]) + 1
        fields, left = [jnp.maximum(self.start, after - window)], window - (after - self.start)
        for start, end in self.shared:
            fields += [jnp.clip(end - left, start, end), end]
            left -= end - start
        return Segments(*fields)

    def column(self, offset: Array) -> Array:
        """The column of the token `offset` places after `start`, or before it if that is negative.

        Those before it are in the shared ranges. The result means nothing if there are too few.
        """
        column, first = self.start + offset, self.start
        for start, end in self.shared:
            is_before = column < first
            column = jnp.where(is_before, end - (first - column), column)
            first = jnp.where(is_before, start, first)
        return column

    def earlier(self, distance: int) -> Array:
        """The column of the token that comes `distance` before each token, or N if there is none.

        Near the start of a response, that token is in its prompt.
        """
        count = self.start.shape[-1]
        column = self.column(jnp.arange(count) - self.start - distance)
        return jnp.where(self.positions >= distance, column, count)

    def padded(self, multiple: int) -> "Segments":
        """These segments, with padding added until the columns are a multiple of `multiple`."""
        length = self.start.shape[-1]
        room = [(0, 0)] * (self.start.ndim - 1) + [(0, -length % multiple)]
        wider: Segments = jax.tree.map(lambda x: jnp.pad(x, room), self)
        columns = jnp.arange(wider.start.shape[-1])
        return wider._replace(start=jnp.where(columns < length, wider.start, columns))

    @classmethod
    def of_grid(cls, prompt_mask: Array, group: int, length: int) -> "Segments":
        """The segments of rows with a left-padded prompt and then `group` responses of `length`."""
        width, padding = prompt_mask.shape[1], (prompt_mask.cumsum(-1) == 0).sum(-1, keepdims=True)
        columns = jnp.arange(width + group * length)
        in_response = columns >= width
        response_start = columns - (columns - width) % max(length, 1)
        start = jnp.where(in_response, response_start, jnp.minimum(columns, padding))
        return cls(start, padding + 0 * columns, jnp.where(in_response, width, padding))
