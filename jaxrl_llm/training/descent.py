"""Gradient descent on a rollout, for the policy and the critic alike."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_llm.losses import Loss
from jaxrl_llm.losses.terms import Tally
from jaxrl_llm.models import layout
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.training.batches import Batch
from jaxrl_llm.training.passes import Outputs, each_pass
from jaxrl_llm.training.settings import Settings

Metrics = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss on the outputs of a network.

    Attributes:
        forward: From the policy, the trained parameters and a rollout to the loss's other inputs.
        outputs: Their names.
        recorded: Their values as the sampler saw them, if it did. Responses that cannot change the
            gradient then take these, and are not run.
        watch: From those values, the batch and the mask of what was run, to tallies to log.
    """

    loss: Loss
    policy: Policy
    settings: Settings
    forward: Callable[[Policy, Any, Rollout], Outputs]
    outputs: Sequence[str]
    recorded: Callable[[Rollout], Outputs | None] = lambda rollout: None
    watch: Callable[[Outputs, Batch, Array], dict[str, Tally]] = lambda *seen: {}

    def weights(self, batch: Batch) -> list[Array]:
        length = self.policy.max_new_tokens
        return self.loss.weights(batch.rollout.mask, norm_length=length, **batch.extras)

    def gradient(
        self, params: Any, batch: Batch, weights: Sequence[Array] | None = None
    ) -> tuple[Any, Array, dict[str, Tally]]:
        """The gradient on a minibatch, summed over passes, with the loss and its metrics."""

        def loss_of(params: Any, policy: Policy, part: Batch) -> tuple[Array, Outputs]:
            rollout, (fixed, weights) = part
            outputs = self.forward(policy, params, rollout)
            return self.loss._evaluate(weights, rollout.mask, outputs | fixed)[0], outputs

        def accumulate(policy: Policy, total: Any, part: Batch) -> tuple[Any, Outputs]:
            grads, outputs = jax.grad(loss_of, has_aux=True)(params, policy, part)
            return layout.as_weights(optax.tree.add(total, grads)), outputs

        (rollout, fixed), weights = batch, weights or self.weights(batch)
        run, recorded = rollout.mask, self.recorded(rollout)
        if recorded:
            run &= self.loss._moving(weights, fixed)
        wanted = Batch(rollout._replace(mask=run), (fixed, weights))
        zeros = optax.tree.zeros_like(params)
        grads, outputs = each_pass(
            accumulate, zeros, self.outputs, self.policy, wanted, self.settings, self.loss._pairwise
        )
        outputs = optax.tree.where(run, outputs, recorded) if recorded else outputs
        loss, tallies = self.loss._evaluate(weights, rollout.mask, outputs | fixed)
        return grads, loss, tallies | self.watch(outputs, batch, run)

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
