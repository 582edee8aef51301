"""The first half of a step: sample groups, and pool the graded ones that are worth training on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm import advantages
from jaxrl_llm._stats import known_mean, masked_mean
from jaxrl_llm.method import Method
from jaxrl_llm.models import layout
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.training import pairs
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import State, Use

_COUNTS = ("generated_tokens", "missing_rewards")


class Pool(NamedTuple):
    """The groups collected for one step, over one round of sampling or several."""

    rollout: Rollout
    known: dict[str, Array]  # further inputs of the method, each [P, ...]
    kept: Array  # [P]: false where there is no pair, or dynamic sampling has yet to fill a place
    rounds: Array
    sums: dict[str, Array]  # of each round's metrics, dropped groups included
    lowest: Array  # reward
    highest: Array

    def knowing(self, **inputs: Array) -> "Pool":
        return self._replace(known=self.known | inputs)

    def inputs(self, max_length: int) -> tuple[Rollout, Array, dict[str, Any]]:
        """The groups that are kept, their rewards, and what else an advantage may name."""
        kept = self.kept[:, None, None]
        rollout = self.rollout._replace(mask=self.rollout.mask & kept)
        rewards = jnp.where(kept, rollout.rewards, jnp.nan)
        greedy = self.known.get("greedy_rewards")
        if rewards.shape[-1] == 1:
            rewards, greedy = jax.tree.map(lambda x: x[..., 0], (rewards, greedy))
        inputs = {"mask": rollout.mask, "ids": rollout.prompts.ids, "old_logp": rollout.logp}
        inputs |= {"ref_logp": None, **self.known, "greedy_rewards": greedy}  # type: ignore[dict-item]
        if rollout.trace_lengths is not None:
            inputs["thinking"] = rollout.trace_lengths != 0
        return rollout, rewards, inputs | {"max_length": max_length}

    def metrics(self, method: Method, trained: dict[str, Array]) -> dict[str, Array]:
        """What was collected. Offline, that says nothing of the policy, so `reward` is its fit."""
        metrics = {name: x if name in _COUNTS else x / self.rounds for name, x in self.sums.items()}
        if method.loss._pairwise:
            metrics["pairs"] = self.kept.sum()
        if method.offline:
            metrics = {"data_reward" if k == "reward" else k: x for k, x in metrics.items()}
            metrics["reward"] = next(trained[name] for name in pairs.FITS if name in trained)
        if method.sampling_rounds > 1:
            metrics |= {"sampling_rounds": self.rounds, "shortfall": (~self.kept).sum()}
        return metrics


def sample(
    method: Method,
    policy: Policy,
    state: State,
    prompts: Prompts,
    attempt: Array,
    *,
    settings: Settings,
) -> Rollout:
    """A group for each prompt, and after it one greedy response if the method asks for that."""
    greedy = jnp.arange(method._drawn) >= method.group
    key = state.key(Use.SAMPLE, state.position + attempt * settings.prompts)
    sampler = policy if method.offline else policy.replace(params=state.params)

    def draw(part: tuple[Prompts, Array]) -> Rollout:
        return sampler.sample(layout.by_prompt(part[0]), part[1], method._drawn, greedy)

    count = len(prompts.ids) // (settings.sample_batch or len(prompts.ids))
    if count == 1:
        return draw((prompts, key))
    parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), prompts)
    drawn = jax.lax.map(draw, (parts, jax.random.split(key, count)))
    whole: Rollout = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), drawn)
    return whole


def _first_round(method: Method, graded: Rollout) -> Pool:
    known, rollout = {}, graded
    if method._needs("greedy_rewards"):
        known["greedy_rewards"] = graded.rewards[:, -1]
        rollout = graded.map_responses(lambda x: x[:, :-1])
    total = advantages.total(rollout.rewards)
    sums = {
        "reward": known_mean(total),
        "length": rollout.mask.sum(-1).mean(),
        "truncated": 1 - rollout.finished.mean(),
        "missing_rewards": jnp.isnan(rollout.rewards).sum(),
        "generated_tokens": graded.mask.sum(),
    }
    if total.shape[1] > 1:
        sums["tied_groups"] = 1 - advantages.untied(total).mean()
    if (traces := rollout.trace_lengths) is not None:
        sums["trace/length"] = masked_mean(traces, traces > 0)
        sums["trace/unclosed"] = masked_mean(traces < 0, traces != 0)
    bounded = total if method.critic else rollout.rewards
    kept = advantages.untied(rollout.rewards[..., 0]) | (method.sampling_rounds == 1)
    if method.loss._pairwise:
        rollout, kept = pairs.best_and_worst(rollout)
    return Pool(rollout, known, kept, jnp.int32(1), sums, jnp.nanmin(bounded), jnp.nanmax(bounded))


def pool(method: Method, graded: Rollout, earlier: Pool | None = None) -> Pool:
    """Add a round's groups to those of the `earlier` rounds, unless these were already enough."""
    fresh = _first_round(method, graded)
    if earlier is None:
        return fresh
    kept = jnp.concatenate([earlier.kept, fresh.kept])
    best = jnp.argsort(~kept, stable=True)[: len(fresh.kept)]
    rollout, known = jax.tree.map(
        lambda old, new: jnp.concatenate([old, new])[best], earlier[:2], fresh[:2]
    )
    merged = Pool(
        rollout,
        known,
        kept[best],
        earlier.rounds + 1,
        jax.tree.map(jnp.add, earlier.sums, fresh.sums),
        jnp.fmin(earlier.lowest, fresh.lowest),
        jnp.fmax(earlier.highest, fresh.highest),
    )
    result: Pool = jax.tree.map(lambda x, y: jnp.where(earlier.kept.all(), x, y), earlier, merged)
    return result


def given(method: Method, rollout: Rollout) -> Pool:
    """Pool a task's own responses, whose order no trace can overrule."""
    made = _first_round(method, rollout._replace(trace_lengths=None))
    sums = {name: x for name, x in made.sums.items() if name not in ("reward", "tied_groups")}
    return made._replace(rollout=rollout, sums=sums)
