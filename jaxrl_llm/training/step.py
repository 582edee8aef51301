"""The second half of a step, the same for every method: advantages, gradients, updates."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_llm import _by_name, advantages, diagnostics
from jaxrl_llm._stats import divide, masked_mean
from jaxrl_llm.errors import require
from jaxrl_llm.losses import k3
from jaxrl_llm.losses.terms import Tally
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts, Rollout, Scores
from jaxrl_llm.training import critic, gradient_stats, pairs, reference
from jaxrl_llm.training.batches import Batch
from jaxrl_llm.training.collect import Pool
from jaxrl_llm.training.descent import Metrics, Objective
from jaxrl_llm.training.passes import Outputs
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import State

_FOR_THE_LOSS = ("old_logp", "ref_logp", "thinking")


def _advantages(
    method: Method, memory: Any, rewards: Array, inputs: dict[str, Any]
) -> tuple[Array, Any]:
    """The method's advantages as `[P, G, T]`, and its new memory."""
    function = method._advantage_function
    assert function is not None
    if isinstance(method.advantage, advantages.Stateful):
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


def prepare(method: Method, policy: Policy, memory: Any, pool: Pool) -> tuple[Batch, Any]:
    """All that the loss reads and that is fixed before the first update, and the new memory."""
    rollout, rewards, inputs = pool.inputs(policy.max_new_tokens)
    fixed = {name: inputs[name] for name in _FOR_THE_LOSS if inputs.get(name) is not None}
    fixed["rewards"] = advantages.total(rewards)
    if method.loss._pairwise:
        fixed["rewards"] = jnp.broadcast_to(jnp.array([1.0, 0.0]), rollout.finished.shape)
    if method.advantage is not None:
        fixed["advantages"], memory = _advantages(method, memory, rewards, inputs)
    if method.mask_truncated:
        rollout = rollout._replace(mask=rollout.mask & rollout.finished[..., None])
    return Batch(rollout, fixed), memory


def diagnose(method: Method, policy: Policy, state: State, pool: Pool, batch: Batch) -> Metrics:
    """Metrics of the advantages, and the method's own."""
    rollout, rewards, inputs = pool.inputs(policy.max_new_tokens)
    inputs |= {"state": state.memory, "gradients": state.gradients}
    metrics, own = {}, list(method.diagnostics)
    if "advantages" in batch.extras:
        present = rollout.mask.any(-1)
        tokens = jnp.where(rollout.mask, batch.extras["advantages"], 0)
        inputs["advantages"] = responses = divide(tokens.sum(-1), rollout.mask.sum(-1))
        mean = masked_mean(responses, present)
        metrics = {
            "advantage_mean": mean,
            "advantage_std": jnp.sqrt(masked_mean((responses - mean) ** 2, present)),
            "advantage_min": jnp.where(rollout.mask, tokens, mean).min(),
            "advantage_max": jnp.where(rollout.mask, tokens, mean).max(),
            "utilisation": (jnp.abs(tokens) > 1e-8).any(-1).mean() / pool.rounds,
        }
        own += [diagnostics.objectives] if rewards.ndim == 3 else []
    for diagnostic in own:
        metrics |= _by_name.call(diagnostic, inputs, rewards)
    return metrics


def objective(method: Method, policy: Policy, settings: Settings) -> Objective:
    def forward(policy: Policy, params: Any, rollout: Rollout) -> Outputs:
        return policy.replace(params=params).score(rollout)._asdict()

    def recorded(rollout: Rollout) -> Outputs | None:
        known = rollout.entropy is not None and not method.offline
        return Scores(rollout.logp, rollout.entropy)._asdict() if known else None

    def watch(outputs: Outputs, batch: Batch, run: Array) -> dict[str, Tally]:
        logp, mask, fixed = outputs["logp"], batch.rollout.mask, batch.extras
        tallies = {"entropy": Tally.of(outputs["entropy"], mask)}
        if not method.offline:
            tallies["kl_sampler"] = Tally.of(k3(fixed["old_logp"], logp), run)
            if "ref_logp" in fixed:
                tallies["kl_reference"] = Tally.of(k3(logp, fixed["ref_logp"]), mask)
        if method.offline or method.loss._pairwise:
            name, fit = pairs.fit(method, logp, batch)
            tallies[name] = Tally.of(fit, ~jnp.isnan(fit))
        return tallies

    return Objective(method.loss, policy, settings, forward, Scores._fields, recorded, watch)


def update(
    method: Method,
    policy: Policy,
    state: State,
    pool: Pool,
    critic_prompts: Prompts | None = None,
    *,
    settings: Settings,
) -> tuple[State, Metrics]:
    """Train on one pool. `policy` holds the starting parameters, and so is the reference."""
    metrics: Metrics = {}
    if method.rescore:
        logp = reference.logp_of(policy.replace(params=state.params), pool.rollout, settings)
        pool = pool._replace(rollout=pool.rollout._replace(logp=logp))
    state, pool = reference.add(method, policy, state, pool, settings=settings)
    if method.critic and "values" not in pool.known:
        prompts = critic_prompts or pool.rollout.prompts
        state, pool, metrics = critic.update(
            method, policy, state, pool, prompts, settings=settings
        )
    batch, memory = prepare(method, policy, state.memory, pool)
    state, goal = state._replace(memory=memory), objective(method, policy, settings)
    if method._watches_gradients:
        now = gradient_stats.measure(goal, state.params, batch)
        metrics |= now._metrics(gradient_stats.term_names(method.loss))
        state = state._replace(
            gradients=gradient_stats.running_mean(state.gradients, now, state.step)
        )
    if method.mixing:
        goal = dataclasses.replace(goal, loss=method.loss._rescaled(method.mixing(state.gradients)))

    rate = method._rate(state.step)
    moving = state.step >= method.critic.warmup_steps if method.critic else True
    (params, moments), progress = goal.descend(
        method._optimizer(rate),
        (state.params, state.optimizer),
        batch,
        state.minibatches(method, len(pool.kept)),
        moving,
    )
    if not method.offline:
        metrics |= {"clip_fraction": jnp.zeros(()), "dual_clip_fraction": jnp.zeros(())}
    metrics |= {**progress, "lr": rate * moving, **pool.metrics(method, progress)}
    metrics |= diagnose(method, policy, state, pool, batch)
    position = state.position + pool.rounds * settings.prompts
    return state._replace(
        params=params, optimizer=moments, step=state.step + 1, position=position
    ), metrics
