"""Sampling that goes on from round to round, with new prompts in the places of ended groups.

The sampler holds a window of N prompts, and a round ends long before all of them have. The host
takes some ended ones out and chooses what replaces them, in `step/carry.py`. The others stay where
they are, with their slots and their caches.

A prompt may have several groups side by side in the batch, as when it is sampled both with and
without a reasoning trace. They come and go together.
"""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_llm.sampling.generate import Sampler, SamplerState


class Window(struct.PyTreeNode):
    """What one round does with each of the N places.

    Attributes:
        is_new: `[N]`: the places that get a new prompt.
        rank: `[N]`: the order in which the places get free slots, lowest first.
        is_due: `[N]`: the places that the round must wait for.
        wanted: How many places must end in all.
    """

    is_new: Array
    rank: Array
    is_due: Array
    wanted: int = struct.field(pytree_node=False)

    def opened(self, sampler: Sampler, now: SamplerState) -> SamplerState:
        """The state in which the round starts, given that in which the last one ended."""
        each = len(sampler.prompts.ids) // len(self.rank)
        return sampler.renewed(now, jnp.repeat(self.is_new, each), jnp.repeat(self.rank, each))

    def is_enough(self, ended_groups: Array) -> Array:
        """Whether the round is over."""
        ended = ended_groups.reshape(len(self.rank), -1).all(-1)
        return (ended.sum() >= self.wanted) & (ended | ~self.is_due).all()
