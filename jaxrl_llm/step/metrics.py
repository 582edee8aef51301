"""What a step logs. Nothing here changes what is learnt. A score of nothing is NaN, and not 0."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm import _by_name, advantages
from jaxrl_llm._stats import known_mean, masked_mean, moments
from jaxrl_llm.data import source_names
from jaxrl_llm.diagnostics import objectives
from jaxrl_llm.losses import k3
from jaxrl_llm.losses.terms import Tally
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.step import mixture, pairs
from jaxrl_llm.step.experience import Experience
from jaxrl_llm.step.micro_batches import Batch, Outputs
from jaxrl_llm.step.order import curriculum_weights
from jaxrl_llm.step.rounds import NOT_AVERAGED
from jaxrl_llm.step.rounds import Metrics as Metrics
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State, Use
from jaxrl_llm.tasks.device import graded


def of_minibatch(setup: Setup, outputs: Outputs, batch: Batch, scored: Array) -> dict[str, Tally]:
    """The policy's entropy, KL estimates and fit to fixed responses, just before one update.

    `scored` masks the tokens that the network was run on, which leaves out skipped responses.
    """
    logp, mask, ids = outputs["logp"], batch.rollout.mask, batch.rollout.prompts.ids
    tallies = {"entropy": Tally.of(outputs["entropy"], mask)}
    if not setup.method.offline:
        tallies["kl_sampler"] = Tally.of(k3(batch.rollout.logp, logp), scored)
        for name, other in (("kl_reference", "ref_logp"), ("kl_teacher", "teacher_logp")):
            if other in batch.inputs:
                kl = k3(logp, batch.inputs[other]), mask
            elif other in outputs:  # from the logits that a term named
                kl = k3(logp, outputs[other]), scored
            else:
                continue
            tallies[name] = Tally.of(*kl)
            if setup.mixture and name == "kl_teacher":
                tallies |= setup.mixture.tallies(name, ids, *kl)
    if setup.method.offline or setup.needs.pairs:
        name, fit = pairs.fit(setup, logp, batch)
        tallies[name] = Tally.of(fit, ~jnp.isnan(fit))
        if setup.mixture:
            tallies |= setup.mixture.tallies(name, ids, fit, ~jnp.isnan(fit))
    return tallies


def of_tallies(tallies: dict[str, Tally]) -> Metrics:
    """The means over a step's updates."""
    means = {name: tally.mean() for name, tally in tallies.items()}
    for name in (x for x in tallies if x in pairs.FITS or x.startswith(source_names.PREFIX)):
        means[name] = jnp.where(tallies[name].tokens.any(), means[name], jnp.nan)
    return means


def of_sampling(setup: Setup, experience: Experience) -> Metrics:
    """The metrics of everything that the step sampled, over all its rounds."""
    rounds = experience.rounds
    metrics = {
        name: x if name in NOT_AVERAGED else x / rounds for name, x in experience.sums.items()
    }
    if setup.mixture and mixture.TOTALS in metrics:  # a batch that waited in a queue has none
        metrics |= setup.mixture.means(metrics.pop(mixture.TOTALS), "reward" in metrics)
    if setup.method.collect:
        metrics["responses"] = (experience.rollout.present & experience.kept[:, None]).sum()
    if setup.needs.pairs:
        metrics["pairs"] = experience.kept.sum()
    if setup.method.sampling_rounds > 1:
        metrics |= {"sampling_rounds": rounds, "shortfall": (~experience.kept).sum()}
    return metrics


def of_step(setup: Setup, state: State, experience: Experience, trained: Metrics) -> Metrics:
    """A step's metrics: those of sampling, together with those of its updates, `trained`."""
    method, metrics = setup.method, of_sampling(setup, experience)
    for prefix in ("", *(setup.mixture.prefixes if setup.mixture else ())):
        reward = f"{prefix}reward"
        if method.offline:
            # The data's reward says nothing of the policy, so `reward` is how well that fits it.
            if reward in metrics:
                metrics[f"{prefix}data_reward"] = metrics[reward]
            metrics[reward] = next(trained[prefix + x] for x in pairs.FITS if x in trained)
        if setup.ungraded:  # with no reward to log, `reward` is minus the KL to the teacher
            metrics[reward] = -trained.get(f"{prefix}kl_teacher", jnp.zeros(()))
    if not method.offline:
        trained = {"clip_fraction": jnp.zeros(()), "dual_clip_fraction": jnp.zeros(())} | trained
    if method.curriculum:
        metrics["curriculum/prompts"] = (curriculum_weights(setup, state) > 0).sum()
    return trained | metrics


def diagnostics(
    setup: Setup, rewards: Array, inputs: dict[str, Any], batch: Batch, experience: Experience
) -> Metrics:
    """Metrics of the advantages, and those of the method's own diagnostics.

    In a metric's name, `{0}`, `{1}` and so on are replaced by the names of the task's rewards.
    """
    metrics, functions = {}, list(setup.method.diagnostics)
    if "advantages" in inputs:
        mask, responses = inputs["mask"], inputs["advantages"]
        tokens = jnp.where(mask, batch.inputs["advantages"], 0)
        spread = moments(jnp.where(mask.any(-1), responses, jnp.nan).ravel(), ddof=0)
        mean, used = spread.mean[0], (jnp.abs(tokens) > 1e-8).any(-1)
        metrics = {
            "advantage_mean": mean,
            "advantage_std": spread.std[0],
            "advantage_min": jnp.where(mask, tokens, mean).min(),
            "advantage_max": jnp.where(mask, tokens, mean).max(),
            "utilisation": masked_mean(used, experience.rollout.present) / experience.rounds,
        }
        if rewards.ndim == 3:
            functions.append(objectives)
    for function in functions:
        metrics |= _by_name.call(function, inputs, rewards)
    for number, reward in enumerate(setup.reward_names):
        metrics = {name.replace(f"{{{number}}}", reward): x for name, x in metrics.items()}
    return metrics


def monitors(setup: Setup, state: State, rollout: Rollout) -> Metrics:
    """A device task's `monitor/` metrics.

    An offline method's rollout does not come from the current policy. For such a method, the policy
    first answers the same prompts itself, and those responses are measured.
    """
    task, current = setup.task, setup.policy.replace(params=state.params)
    assert task is not None
    metrics = {}
    if setup.method.offline:
        first, second = jax.random.split(state.key(Use.MONITOR, state.step))
        rollout = graded(task, current.sample(rollout.prompts, first, 2), second)
        total = advantages.total(rollout.rewards)
        if "thinking" in setup.needs.inputs:
            traced = rollout.trace_lengths != 0
            metrics["reward_without_trace"] = known_mean(jnp.where(traced, jnp.nan, total))
            total = jnp.where(traced, total, jnp.nan)
        metrics["reward"] = known_mean(total)
    return {f"monitor/{name}": x for name, x in (task.monitor(current, rollout) | metrics).items()}
