"""Gradient descent on a rollout, for the policy and the critic alike."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_llm.losses import Loss
from jaxrl_llm.losses.terms import Tally
from jaxrl_llm.models import layout
from jaxrl_llm.training.batches import Batch, micro_batches
from jaxrl_llm.training.settings import Settings

Metrics = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss on the outputs of a network.

    `forward(params, batch)` returns the loss's inputs that depend on `params`, and tallies to log.
    """

    loss: Loss
    forward: Callable[[Any, Batch], tuple[Mapping[str, Array], dict[str, Tally]]]
    norm_length: int
    settings: Settings

    def weights(self, batch: Batch) -> list[Array]:
        return self.loss.weights(batch.rollout.mask, norm_length=self.norm_length, **batch.extras)

    def gradient(
        self, params: Any, batch: Batch, weights: Sequence[Array] | None = None
    ) -> tuple[Any, Array, dict[str, Tally]]:
        """The gradient on a minibatch, with the loss and its metrics, summed over passes."""

        def loss_of(params: Any, part: Batch) -> tuple[Array, dict[str, Tally]]:
            rollout, (fixed, weights) = layout.by_prompt(part)
            outputs, watched = self.forward(params, Batch(rollout, fixed))
            loss, tallies = self.loss._evaluate(weights, rollout.mask, {**outputs, **fixed})
            return loss, tallies | watched

        def accumulate(total: Any, part: Batch) -> tuple[Any, Any]:
            results, grads = jax.value_and_grad(loss_of, has_aux=True)(params, part)
            return layout.as_weights(optax.tree.add(total, grads)), results

        weighted = batch._replace(extras=(batch.extras, weights or self.weights(batch)))
        passes = micro_batches(weighted, self.settings, whole_groups=self.loss._pairwise)
        grads, (losses, tallies) = jax.lax.scan(accumulate, optax.tree.zeros_like(params), passes)
        return grads, losses.sum(), tallies

    def descend(
        self,
        optimizer: optax.GradientTransformation,
        start: tuple[Any, Any],
        batch: Batch,
        updates: Array,
        moving: Array | bool = True,
    ) -> tuple[tuple[Any, Any], Metrics]:
        """Update `start`, the parameters and the optimiser's state, on each row of `updates`."""

        def one(before: tuple[Any, Any], groups: Array) -> tuple[tuple[Any, Any], Any]:
            params, moments = before
            minibatch = batch.take(groups)
            grads, loss, tallies = self.gradient(params, minibatch)
            changes, moments = optimizer.update(grads, moments, params)
            after = optax.apply_updates(params, changes), moments
            norm, filled = optax.tree.norm(grads), minibatch.rollout.mask.any()
            usable = jnp.isfinite(norm) & filled & moving
            return optax.tree.where(usable, after, before), (loss, norm, filled, tallies)

        end, (losses, norms, filled, tallies) = jax.lax.scan(one, start, updates)
        count = jnp.maximum(filled.sum(), 1)
        return end, {
            "loss": losses.sum() / count,
            "grad_norm": norms.sum() / count,
            "skipped_updates": (~jnp.isfinite(norms)).sum(),
            **{name: tally.mean() for name, tally in tallies.items()},
        }
