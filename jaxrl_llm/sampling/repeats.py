"""Find the text that a rollout repeats, so that a packed pass computes it once.

That is the start that all the prompts share, identical responses to a prompt, and a response that
is the beginning of a longer one. Responses that only begin alike are not merged.

No responses are merged if the loss names logits. Such a loss is computed on the packed row, where
each response needs tokens of its own to hold its advantages. No start is shared if a teacher's
logits come from prompts of its own.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl_llm.rollout import Rollout, lengths_of

# A shorter start, such as a first token alone, saves less than attention pays to visit it.
_SHORTEST_START = 8


class Repeats(NamedTuple):
    """Which response of its group is run in place of each response.

    That is the longest one which begins with all its tokens, and usually the response itself. The
    loss still sees every response, with its own mask and inputs, and their gradients add up.
    """

    stands_for: Array  # [P, G, G]: at (p, i, j), whether response i is run in place of j

    @classmethod
    def of(cls, rollout: Rollout) -> "Repeats":
        tokens, lengths = jnp.asarray(rollout.tokens), lengths_of(jnp.asarray(rollout.mask, bool))
        has_ended = jnp.arange(tokens.shape[2]) >= lengths[..., None]
        begins_with = ((tokens[:, :, None] == tokens[:, None]) | has_ended[:, None]).all(-1)
        longest = jnp.where(begins_with, lengths[..., None], -1).argmax(1)
        return cls(jnp.arange(tokens.shape[1])[:, None] == longest[:, None])

    def merged(self, mask: Array) -> Array:
        """`mask` `[P, G, T]`, with each response's part moved to the one that is run for it."""
        return (self.stands_for[..., None] & jnp.asarray(mask, bool)[:, None]).any(2)

    def spread(self, values: Array) -> Array:
        """Give each response the `values` `[P, G, T]` of the one that was run for it."""
        # By a mask, since the gradient of indexing is a scatter, which a deterministic GPU sorts.
        return jnp.where(self.stands_for[..., None], values[:, :, None], 0).sum(1)


def common_start(
    tokens: Array, lengths: Array, used: Array, shortest: int = _SHORTEST_START
) -> tuple[Array, Array]:
    """One of the `used` prompts, and how many of its first tokens all of those begin with.

    `tokens` `[P, S]` is padded on the right, and `lengths` and `used` are `[P]`. A common start
    of fewer than `shortest` tokens counts as none.
    """
    first = tokens[used.argmax()]
    agrees = (tokens == first) & (jnp.arange(len(first)) < lengths[:, None])
    length = jnp.append((agrees | ~used[:, None]).all(0), False).argmin()
    return first, jnp.where(length >= shortest, length, 0)
