"""The numbers that each paper says to watch. Give them to `Method(diagnostics=...)`.

A diagnostic takes rewards first, names what else it reads (`advantages`, `state`, `ids`, `mask`
and the other inputs of an advantage) and returns a dict of scalars. A `{k}` in a metric's name
is replaced with the name of reward k.
"""

import itertools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import divide, known_mean, masked_mean, moments, objectives_first
from jaxrl_llm.advantages import History, bnpo_fit, total

__all__ = ["beta_fit", "history", "objectives"]

_BINS = 5


def beta_fit(rewards: Array, **options: Any) -> dict[str, Array]:
    """BNPO's fit, its largest weight that matters, and a histogram of the groups' mean rewards.

    `options` are those of `advantages.bnpo`.
    """
    fit = bnpo_fit(rewards, **options)
    metrics = {}
    for k, p in enumerate(fit.p):
        prefix = "bnpo/" if len(fit.p) == 1 else f"bnpo/{{{k}}}/"
        for name in ("mean", "variance", "a", "b", "alpha", "beta"):
            metrics[prefix + name] = getattr(fit, name)[k]
        untied = (fit.advantages[k] != 0).any(-1)
        metrics[prefix + "max_weight"] = fit.weight[k].max(where=untied, initial=0)
        bins = jnp.minimum(jnp.floor(p * _BINS), _BINS - 1)
        for i in range(_BINS):
            name = f"p_{i / _BINS:g}_to_{(i + 1) / _BINS:g}"
            metrics[prefix + name] = masked_mean(bins == i, ~jnp.isnan(p))
    return metrics


def history(rewards: Array, state: History, ids: Array) -> dict[str, Array]:
    """DCPO's visit counts, and how far each group's mean is from its history's, in deviations."""
    group = moments(total(rewards))
    drift = divide(group.mean[:, 0] - state.mean[ids], jnp.sqrt(state.variance[ids]))
    return {
        "sas/visits": state.visits[ids].mean(),
        "sas/max_visits": state.visits[ids].max(),
        "sas/drift": masked_mean(drift, group.known[:, 0] > 0),
    }


def _correlation(x: Array, y: Array) -> Array:
    """The mean within-group correlation of centred `[P, G]` arrays, over groups where both vary."""
    scale = jnp.sqrt((x**2).sum(-1) * (y**2).sum(-1))
    return masked_mean(divide((x * y).sum(-1), scale), scale > 0)


def objectives(rewards: Array, advantages: Array) -> dict[str, Array]:
    """MO-GRPO's view of each reward: its mean, spread, ties and pull on the advantage."""
    each = objectives_first(rewards)
    group = moments(each, ddof=0)
    metrics: dict[str, Array] = {}
    for k, centred in enumerate(group.centred):
        graded = group.known[k, :, 0] > 0
        metrics |= {
            f"objective/{{{k}}}/mean": known_mean(each[k]),
            f"objective/{{{k}}}/std": masked_mean(jnp.sqrt(group.variance[k, :, 0]), graded),
            f"objective/{{{k}}}/tied": masked_mean((centred == 0).all(-1), graded),
            f"objective/{{{k}}}/correlation": _correlation(centred, moments(advantages).centred),
        }
    for j, k in itertools.combinations(range(len(each)), 2):
        pair = _correlation(group.centred[j], group.centred[k])
        metrics[f"objective/{{{j}}}/correlation_with/{{{k}}}"] = pair
    return metrics
