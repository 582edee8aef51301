"""How noisy each term of a loss is, and how the terms agree."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_llm._stats import divide
from jaxrl_llm.diagnostics import Gradients
from jaxrl_llm.losses import Loss
from jaxrl_llm.training.batches import Batch
from jaxrl_llm.training.descent import Objective

_DECAY = 0.9


def term_names(loss: Loss) -> list[str]:
    names = [term.name for term in loss._active]
    return [x if x and names.count(x) == 1 else f"term_{i}" for i, x in enumerate(names, 1)]


def measure(objective: Objective, params: Any, batch: Batch) -> Gradients:
    """Take each term's gradient one group at a time. Groups count as independent draws."""
    count = len(objective.loss._active)
    unscaled = dataclasses.replace(objective, loss=objective.loss._rescaled([1.0] * count))
    weights = jnp.stack(
        [jnp.broadcast_to(w, batch.rollout.mask.shape) for w in unscaled.weights(batch)]
    )

    def of_term(term: Array) -> tuple[Any, Array]:
        own = weights * (jnp.arange(count) == term)[:, None, None, None]
        present = own.any((0, 2, 3))

        def add(sums: tuple[Any, Array], group: Array) -> tuple[Any, Array]:
            grads = unscaled.gradient(params, batch.take(group), list(own[:, group]))[0]
            return optax.tree.add(sums[0], grads), sums[1] + optax.tree.vdot(grads, grads)

        order, n = jnp.argsort(~present), present.sum()
        start = optax.tree.zeros_like(params), jnp.zeros(())
        total, squares = jax.lax.fori_loop(0, n, lambda i, x: add(x, order[i, None]), start)
        return total, jnp.maximum(divide(n * squares - optax.tree.vdot(total, total), n - 1), 0)

    totals, variance = jax.lax.map(of_term, jnp.arange(count))
    rows = [x.reshape(count, -1) for x in jax.tree.leaves(totals)]
    return Gradients(variance, jnp.stack([x @ x.T for x in rows]).sum(0))


def running_mean(earlier: Gradients, now: Gradients, step: Array) -> Gradients:
    """A mean over about the last ten steps. It ignores a step whose gradient was not finite."""
    share = jnp.maximum(1 - _DECAY, 1 / (step + 1))
    mean = optax.incremental_update(now, earlier, share)
    result: Gradients = optax.tree.where(jnp.isfinite(now.products).all(), mean, earlier)
    return result
