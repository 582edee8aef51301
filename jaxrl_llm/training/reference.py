"""The starting policy's log-probs, which are remembered for a task's own pairs."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import most_in_lanes
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.training.collect import Pool
from jaxrl_llm.training.passes import each_token
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import State


def logp_of(policy: Policy, rollout: Rollout, settings: Settings) -> Array:
    return each_token(lambda sized, part: sized.score(part).logp, policy, rollout, settings)


def add(
    method: Method, policy: Policy, state: State, pool: Pool, *, settings: Settings
) -> tuple[State, Pool]:
    """Give the pool `ref_logp` if the method reads it."""
    if "ref_logp" in pool.known or not method._needs("ref_logp"):
        return state, pool
    rollout = pool.rollout
    if state.reference is None:
        return state, pool.knowing(ref_logp=logp_of(policy, rollout, settings))
    stored = state.reference[rollout.prompts.ids]
    sums = jax.lax.cond(
        ~most_in_lanes(jnp.isnan(stored)),
        lambda: stored,
        lambda: jnp.where(jnp.isnan(stored), logp_of(policy, rollout, settings).sum(-1), stored),
    )
    # Only sums will be read, so each is kept whole on its response's first token.
    logp = jnp.zeros_like(rollout.logp).at[..., 0].set(sums)
    cache = state.reference.at[rollout.prompts.ids].set(sums)
    return state._replace(reference=cache), pool.knowing(ref_logp=logp)
