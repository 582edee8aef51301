"""Cut a rollout into minibatches, each of which makes one update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.rollout import Rollout


class Batch(NamedTuple):
    """A rollout with a pytree of other `[P, G, ...]` arrays, which is cut along with it."""

    rollout: Rollout
    extras: Any

    def take(self, groups: Array) -> "Batch":
        """The groups at these indices. An index past the end gives a fully masked group."""
        real = groups < len(self.rollout.mask)

        def rows(x: Array) -> Array:
            wide = x.astype(jnp.int32) if x.dtype == bool else x  # or a TPU is slow to compile
            taken = jnp.take(wide, groups, 0, mode="clip")
            return taken > 0 if x.dtype == bool else taken

        rollout, extras = jax.tree.map(rows, self)
        return Batch(rollout._replace(mask=rollout.mask & real[..., None, None]), extras)


def ceil_div(top: int, bottom: int) -> int:
    return -(-top // bottom)


def minibatch_indices(key: Array, prompts: int, minibatches: int, epochs: int) -> Array:
    """`[updates, size]` indices for `Batch.take`. Each epoch deals out every group once."""
    count = min(minibatches, prompts)
    size = ceil_div(prompts, count)

    def deal(key: Array) -> Array:
        order = jax.random.permutation(key, prompts) if count > 1 else jnp.arange(prompts)
        padded = jnp.pad(order, (0, count * size - prompts), constant_values=prompts)
        return padded.reshape(size, count).T

    return jax.vmap(deal)(jax.random.split(key, epochs)).reshape(-1, size)
