"""Cut a rollout into minibatches (one update each) and micro-batches (one pass each)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models import layout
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

        def rows(x: Array) -> Array:
            wide = x.astype(jnp.int32) if x.dtype == bool else x  # or a TPU is slow to compile
            taken = jnp.take(wide, groups, 0, mode="clip")
            return taken > 0 if x.dtype == bool else taken

        rollout, extras = jax.tree.map(rows, self)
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


def _pass_shape(rollout: Rollout, settings: Settings, whole_groups: bool) -> tuple[int, int]:
    """How many groups a pass holds on each device, and how many responses of each."""
    _, group, length = rollout.tokens.shape
    if settings.micro_batch is None:
        budget = _PASS_TOKENS.get(settings.mesh.devices.flat[0].platform, _ACCELERATOR_PASS_TOKENS)
        return max(1, budget // (rollout.prompts.tokens.shape[1] + group * length)), group
    if whole_groups:
        return max(1, settings.micro_batch // group), group
    responses = max(n for n in range(1, group + 1) if group % n == 0 and n <= settings.micro_batch)
    return settings.micro_batch // responses, responses


def micro_batches(batch: Batch, settings: Settings, whole_groups: bool = False) -> Batch:
    """`batch` with a new first axis of passes. A group too big for a pass repeats its prompt."""
    groups, responses = _pass_shape(batch.rollout, settings, whole_groups)
    parts = batch.rollout.tokens.shape[1] // responses
    prompts = jax.tree.map(lambda x: jnp.repeat(x, parts, 0), batch.rollout.prompts)
    rows = Batch(batch.rollout._replace(prompts=None), batch.extras)  # type: ignore[arg-type]
    rollout, extras = jax.tree.map(lambda x: x.reshape(-1, responses, *x.shape[2:]), rows)
    shards = settings.data_shards
    passes = _ceil(len(prompts.ids), groups * shards)
    size = _ceil(len(prompts.ids), passes * shards) * shards
    indices = jnp.arange(passes * size).reshape(passes, size)
    return Batch(rollout._replace(prompts=prompts), extras).take(indices)


def each_token(function: Callable[[Rollout], Array], rollout: Rollout, settings: Settings) -> Array:
    """`function`'s `[P, G, T]` for a whole rollout, computed one micro-batch at a time."""
    passes = micro_batches(Batch(rollout, None), settings).rollout
    values = jax.lax.map(lambda part: function(layout.by_prompt(part)), passes)
    return values.ravel()[: rollout.mask.size].reshape(rollout.mask.shape)
