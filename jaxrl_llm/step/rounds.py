"""The metrics of a round of sampling, and how those of a step's several rounds combine."""

import re
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from jaxrl_llm import advantages
from jaxrl_llm._stats import known_mean, masked_mean
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.step import mixture
from jaxrl_llm.step.setup import Setup

Metrics: TypeAlias = dict[str, Array]
# How these combine over a step's rounds of sampling. All other metrics are averaged.
NOT_AVERAGED: dict[str, Any] = {
    "generated_tokens": jnp.add,
    "missing_rewards": jnp.add,
    "length_min": jnp.minimum,
    "length_max": jnp.maximum,
    "staleness_max": jnp.maximum,
    mixture.TOTALS: jnp.add,
}
_COUNTS = re.compile(r"sampled_responses|(collect/\d+/)responses")
_OF_KNOWN_REWARDS = ("reward", "tied_groups")


def of_rollout(setup: Setup, rollout: Rollout) -> Metrics:
    """The rewards and lengths of one round of sampling. Its empty places do not count."""
    lengths, present, total = (
        rollout.mask.sum(-1),
        rollout.present,
        advantages.total(rollout.rewards),
    )
    metrics = {
        "length": jnp.mean(lengths, where=present),
        "length_min": jnp.min(lengths, where=present, initial=lengths.max()),
        "length_max": lengths.max(),
        "truncated": 1 - jnp.mean(rollout.finished, where=present),
        "missing_rewards": (jnp.isnan(rollout.rewards) & present[..., None]).sum(),
    }
    if setup.mixture:
        metrics[mixture.TOTALS] = setup.mixture.totals(rollout.prompts.ids, present, lengths, total)
    if setup.fixed_responses or setup.ungraded:
        return metrics
    metrics["reward"] = known_mean(total)
    if total.shape[1] > 1:
        metrics["tied_groups"] = _tied_share(total)
    if (traces := rollout.trace_lengths) is not None:
        metrics["trace/length"] = masked_mean(traces, traces > 0)
        metrics["trace/unclosed"] = masked_mean(traces < 0, traces != 0)
    return metrics


def of_collected(setup: Setup, sampled: Rollout, trained: Rollout) -> Metrics:
    """More metrics for a method whose `collect` made the rollout `trained` of `sampled` ones."""
    metrics: Metrics = {"sampled_responses": sampled.present.sum(dtype=float)}
    if trained.mask.shape[1] > 1 and not setup.ungraded:
        metrics["tied_groups"] = _tied_share(advantages.total(trained.rewards))
    if len(setup.reward_names) > 1:
        for k, name in enumerate(setup.reward_names):
            metrics[f"objective/{name}/mean"] = known_mean(sampled.rewards[..., k])
    return metrics


def _tied_share(total: Array) -> Array:
    return known_mean(jnp.where(jnp.isnan(total).all(-1), jnp.nan, ~advantages.untied(total)))


def over_rounds(earlier: Metrics, new: Metrics, rounds: Array, rewards_each: int) -> Metrics:
    """Combine a round's metrics with those of the `rounds` before it, as sums over the rounds.

    In the metrics of rewards, a round counts by how many of its `rewards_each` are not missing.
    """
    sums = {name: NOT_AVERAGED.get(name, jnp.add)(x, new[name]) for name, x in earlier.items()}
    known = jnp.stack([rounds * rewards_each, rewards_each])
    known -= jnp.stack([earlier["missing_rewards"], new["missing_rewards"]])
    for name in sums.keys() & _OF_KNOWN_REWARDS:
        means = jnp.nan_to_num(jnp.stack([earlier[name] / rounds, new[name]]))
        weighted = (rounds + 1) * (known / known.sum() * means).sum()
        sums[name] = jnp.where(sums["missing_rewards"] > 0, weighted, sums[name])
    # With `collect`, rounds differ in size. Their counts add up, and weight their means.
    for found in filter(None, map(_COUNTS.fullmatch, new)):
        count, call = found[0], found[1] or ""
        counts = jnp.stack([earlier[count] / rounds, new[count]])
        sums[count] = (rounds + 1) * counts.sum()
        for name in new.keys() & {call + x for x in ("reward", "length", "truncated")}:
            means = jnp.stack([earlier[name] / rounds, new[name]])
            weights = jnp.where(jnp.isnan(means), 0, counts)
            sums[name] = (rounds + 1) * jnp.average(jnp.nan_to_num(means), weights=weights)
    return sums
