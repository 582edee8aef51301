"""Cut a rollout into minibatches (one update each) and micro-batches (one pass each)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.rollout import Rollout
from jaxrl_llm.training.settings import Settings

_PASS_TOKENS = {"cpu": 1024}  # for each device, when micro_batch is not set
_ACCELERATOR_PASS_TOKENS = 8192


class Batch(NamedTuple):
    """A rollout with a pytree of other `[P, G, ...]` arrays, which is cut along with it."""

    rollout: Rollout
    extras: Any

    def take(self, groups: Array) -> "Batch":
        """The groups at these indices. An index past the end gives a fully masked group."""
        real = groups < len(self.rollout.mask)
        rollout, extras = jax.tree.map(lambda x: jnp.take(x, groups, 0, mode="clip"), self)
        return Batch(rollout._replace(mask=rollout.mask & real[..., None, None]), extras)


def _ceil(top: int, bottom: int) -> int:
    return -(-top // bottom)


def minibatch_indices(key: Array, prompts: int, minibatches: int, epochs: int) -> Array:
    """`[updates, size]` indices for `Batch.take`. Each epoch deals out every group once."""
    count = min(minibatches, prompts)
    size = _ceil(prompts, count)

    def deal(key: Array) -> Array:
        order = jax.random.permutation(key, prompts) if count > 1 else jnp.arange(prompts)
        padded = jnp.pad(order, (0, count * size - prompts), constant_values=prompts)
        return padded.reshape(size, count).T

    return jax.vmap(deal)(jax.random.split(key, epochs)).reshape(-1, size)


def _pass_shape(rollout: Rollout, settings: Settings) -> tuple[int, int]:
    """How many groups a pass holds on each device, and how many responses of each."""
    _, group, length = rollout.tokens.shape
    if settings.micro_batch is None:
        budget = _PASS_TOKENS.get(jax.default_backend(), _ACCELERATOR_PASS_TOKENS)
        return max(1, budget // (rollout.prompts.tokens.shape[1] + group * length)), group
    responses = max(n for n in range(1, group + 1) if group % n == 0 and n <= settings.micro_batch)
    return settings.micro_batch // responses, responses


def micro_batches(batch: Batch, settings: Settings) -> Batch:
    """`batch` with a new first axis of passes. A group too big for a pass repeats its prompt."""
    groups, responses = _pass_shape(batch.rollout, settings)
    parts = batch.rollout.tokens.shape[1] // responses
    prompts = jax.tree.map(lambda x: jnp.repeat(x, parts, 0), batch.rollout.prompts)
    rows = Batch(batch.rollout._replace(prompts=None), batch.extras)  # type: ignore[arg-type]
    rollout, extras = jax.tree.map(lambda x: x.reshape(-1, responses, *x.shape[2:]), rows)
    shards = settings.data_shards
    passes = _ceil(len(prompts.ids), groups * shards)
    size = _ceil(len(prompts.ids), passes * shards) * shards
    indices = jnp.arange(passes * size).reshape(passes, size)
    return Batch(rollout._replace(prompts=prompts), extras).take(indices)


def rejoin(passes: Array, shape: tuple[int, ...]) -> Array:
    """Undo `micro_batches` on one array, whose original shape was `shape` `(P, G, T)`."""
    return passes.reshape(-1, shape[-1])[: shape[0] * shape[1]].reshape(shape)
