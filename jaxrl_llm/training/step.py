"""The second half of a step, the same for every method: advantages, gradients, updates."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_llm import _by_name, diagnostics
from jaxrl_llm._stats import divide, masked_mean
from jaxrl_llm.advantages import Stateful
from jaxrl_llm.errors import require
from jaxrl_llm.losses import k3
from jaxrl_llm.losses.algebra import Tally
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.training.batches import Batch, micro_batches, minibatch_indices, rejoin
from jaxrl_llm.training.collect import Pool
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import State, Use

Metrics = dict[str, Array]


def _reference_logp(reference: Policy, rollout: Rollout, settings: Settings) -> Array:
    passes = micro_batches(Batch(rollout, None), settings).rollout
    logp = jax.lax.map(lambda part: reference.score(settings.by_prompt(part)).logp, passes)
    return rejoin(logp, rollout.tokens.shape)


def _advantages(
    method: Method, memory: Any, rewards: Array, inputs: dict[str, Any]
) -> tuple[Array, Any]:
    """The method's advantages as `[P, G, T]`, and its new memory."""
    function = method._advantage_function
    if isinstance(method.advantage, Stateful):
        values, memory = _by_name.call(function, inputs, rewards, memory)
    else:
        values = _by_name.call(function, inputs, rewards)
    shape, given = inputs["mask"].shape, jnp.shape(values)
    require(
        given == shape[:2] or (given == shape and "mask" in _by_name.parameters(function)),
        f"Given rewards of shape {rewards.shape}, the advantage returned shape {given}. It must "
        f"return [prompts, group] = {shape[:2]}, or read `mask` and return its shape. "
        "Several rewards arrive on a third axis; advantages.total sums them.",
    )
    return jnp.broadcast_to(values.reshape(*shape[:2], -1), shape), memory


def prepare(
    method: Method, reference: Policy, memory: Any, pool: Pool, settings: Settings
) -> tuple[Batch, Any, Metrics]:
    """All that is fixed before the first update: the batch, the method's memory and metrics."""
    kept = pool.kept[:, None, None]
    rollout = pool.rollout._replace(mask=pool.rollout.mask & kept)
    rewards, greedy_rewards = jnp.where(kept, rollout.rewards, jnp.nan), pool.greedy_rewards
    if rewards.shape[-1] == 1:
        rewards, greedy_rewards = jax.tree.map(lambda x: x[..., 0], (rewards, greedy_rewards))
    fixed = {"old_logp": rollout.logp}
    if method._needs("ref_logp"):
        fixed["ref_logp"] = _reference_logp(reference, rollout, settings)
    inputs = {
        "mask": rollout.mask,
        "ids": rollout.prompts.ids,
        "ref_logp": None,
        "greedy_rewards": greedy_rewards,
        "max_length": reference.max_new_tokens,
        **fixed,
    }
    fixed["advantages"], memory = _advantages(method, memory, rewards, inputs)

    present = rollout.mask.any(-1)
    tokens = jnp.where(rollout.mask, fixed["advantages"], 0)
    responses = divide(tokens.sum(-1), rollout.mask.sum(-1))
    mean = masked_mean(responses, present)
    metrics = {
        "advantage_mean": mean,
        "advantage_std": jnp.sqrt(masked_mean((responses - mean) ** 2, present)),
        "utilisation": (jnp.abs(tokens) > 1e-8).any(-1).mean() / pool.rounds,
    }
    inputs |= {"advantages": responses, "state": memory}
    per_objective = [diagnostics.objectives] if rewards.ndim == 3 else []
    for diagnostic in (*per_objective, *method.diagnostics):
        metrics |= _by_name.call(diagnostic, inputs, rewards)
    if method.mask_truncated:
        rollout = rollout._replace(mask=rollout.mask & rollout.finished[..., None])
    return Batch(rollout, fixed), memory, metrics


def gradient(
    method: Method, policy: Policy, batch: Batch, settings: Settings
) -> tuple[Any, Array, dict[str, Tally]]:
    """The loss's gradient on a minibatch, with the loss and its metrics, summed over passes."""
    weights = method.loss.weights(batch.rollout.mask, norm_length=policy.max_new_tokens)

    def loss_of(params: Any, part: Batch) -> tuple[Array, dict[str, Tally]]:
        rollout, (fixed, part_weights) = settings.by_prompt(part)
        logp, entropy = policy.replace(params=params).score(rollout)
        inputs = {"logp": logp, "entropy": entropy, **fixed}
        loss, tallies = method.loss._evaluate(part_weights, rollout.mask, inputs)
        watched = {"entropy": entropy, "kl_sampler": k3(fixed["old_logp"], logp)}
        if "ref_logp" in fixed:
            watched["kl_reference"] = k3(logp, fixed["ref_logp"])
        return loss, tallies | {name: Tally.of(x, rollout.mask) for name, x in watched.items()}

    def accumulate(total: Any, part: Batch) -> tuple[Any, Any]:
        results, grads = jax.value_and_grad(loss_of, has_aux=True)(policy.params, part)
        return optax.tree.add(total, grads), results

    passes = micro_batches(Batch(batch.rollout, (batch.extras, weights)), settings)
    grads, (losses, tallies) = jax.lax.scan(
        accumulate, optax.tree.zeros_like(policy.params), passes
    )
    return grads, losses.sum(), tallies


def update(
    method: Method, policy: Policy, state: State, pool: Pool, *, settings: Settings
) -> tuple[State, Metrics]:
    """Train on one pool. `policy` holds the starting parameters, and so is the reference."""
    batch, memory, metrics = prepare(method, policy, state.memory, pool, settings)
    rate = method._rate(state.step)
    optimizer = method._optimizer(rate)

    def descend(before: tuple[Any, Any], groups: Array) -> tuple[tuple[Any, Any], Any]:
        params, moments = before
        minibatch = batch.take(groups)
        grads, loss, tallies = gradient(method, policy.replace(params=params), minibatch, settings)
        changes, moments = optimizer.update(grads, moments, params)
        after = optax.apply_updates(params, changes), moments
        norm = optax.tree.norm(grads)
        usable = jnp.isfinite(norm) & minibatch.rollout.mask.any()
        return optax.tree.where(usable, after, before), (loss, norm, tallies)

    key = state.key(Use.SHUFFLE, state.step)
    updates = minibatch_indices(key, settings.prompts, method.minibatches, method.epochs)
    (params, moments), (losses, norms, tallies) = jax.lax.scan(
        descend, (state.params, state.optimizer), updates
    )
    metrics = {
        "loss": losses.mean(),
        "grad_norm": norms.mean(),
        "skipped_updates": (~jnp.isfinite(norms)).sum(),
        "lr": rate,
        "clip_fraction": jnp.zeros(()),
        "dual_clip_fraction": jnp.zeros(()),
        **{name: tally.mean() for name, tally in tallies.items()},
        **pool.metrics(),
        **metrics,
    }
    if method.sampling_rounds > 1:
        metrics |= {"sampling_rounds": pool.rounds, "shortfall": (~pool.kept).sum()}
    position = state.position + pool.rounds * settings.prompts
    return State(params, moments, memory, state.seed, state.step + 1, position), metrics
