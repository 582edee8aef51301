"""The first half of a step: sample groups, and pool the graded ones that are worth training on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm import advantages
from jaxrl_llm._stats import known_mean
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import State, Use


class Pool(NamedTuple):
    """The groups collected for one step, over one round of sampling or several."""

    rollout: Rollout
    greedy_rewards: Array | None  # [P, K], if the method asks for them
    kept: Array  # [P]: false where dynamic sampling has yet to fill a place
    rounds: Array
    sums: dict[str, Array]  # of each round's metrics, dropped groups included
    lowest: Array  # reward
    highest: Array

    def metrics(self) -> dict[str, Array]:
        counts = ("generated_tokens", "missing_rewards")
        return {name: x if name in counts else x / self.rounds for name, x in self.sums.items()}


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
    rows = settings.group + method._needs("greedy_rewards")
    greedy = jnp.arange(rows) >= settings.group
    key = state.key(Use.SAMPLE, state.position + attempt * settings.prompts)
    current = policy.replace(params=state.params)
    return current.sample(settings.by_prompt(prompts), key, rows, greedy)


def _first_round(method: Method, graded: Rollout, group: int) -> Pool:
    rollout = jax.tree.map(lambda x: x[:, :group], graded._replace(prompts=None))  # type: ignore[arg-type]
    rollout = rollout._replace(prompts=graded.prompts)
    untied = advantages.untied(rollout.rewards)
    sums = {
        "reward": known_mean(advantages.total(rollout.rewards)),
        "length": rollout.mask.sum(-1).mean(),
        "truncated": 1 - rollout.finished.mean(),
        "tied_groups": 1 - untied.mean(),
        "missing_rewards": jnp.isnan(rollout.rewards).sum(),
        "generated_tokens": graded.mask.sum(),
    }
    greedy_rewards = graded.rewards[:, group] if method._needs("greedy_rewards") else None
    kept = advantages.untied(rollout.rewards[..., 0]) | (method.sampling_rounds == 1)
    extremes = jnp.nanmin(rollout.rewards), jnp.nanmax(rollout.rewards)
    return Pool(rollout, greedy_rewards, kept, jnp.int32(1), sums, *extremes)


def pool(method: Method, graded: Rollout, earlier: Pool | None, *, settings: Settings) -> Pool:
    """Add a round's groups to those of the `earlier` rounds, unless these were already enough."""
    fresh = _first_round(method, graded, settings.group)
    if earlier is None:
        return fresh
    kept = jnp.concatenate([earlier.kept, fresh.kept])
    best = jnp.argsort(~kept, stable=True)[: settings.prompts]
    rollout, greedy_rewards = jax.tree.map(
        lambda old, new: jnp.concatenate([old, new])[best], earlier[:2], fresh[:2]
    )
    merged = Pool(
        rollout,
        greedy_rewards,
        kept[best],
        earlier.rounds + 1,
        jax.tree.map(jnp.add, earlier.sums, fresh.sums),
        jnp.fmin(earlier.lowest, fresh.lowest),
        jnp.fmax(earlier.highest, fresh.highest),
    )
    result: Pool = jax.tree.map(lambda x, y: jnp.where(earlier.kept.all(), x, y), earlier, merged)
    return result
