"""The critic's part of a step. Its prompts, which may be privileged, go nowhere else."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl_llm import _by_name, advantages
from jaxrl_llm._stats import bytes_of
from jaxrl_llm.advantages.tokenwise import graded
from jaxrl_llm.critic import RATE_FACTOR, Critic
from jaxrl_llm.diagnostics import explained_variance
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.training.batches import Batch
from jaxrl_llm.training.collect import Pool
from jaxrl_llm.training.descent import Metrics, Objective
from jaxrl_llm.training.passes import Outputs, each_token
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import State


def values_of(critic: Critic, policy: Policy, params: Any, rollout: Rollout) -> Array:
    """The value `[P, G, T]` of the prefix before each token."""
    states = policy.replace(params=params["body"]).states(rollout)
    x = states.astype(jnp.float32) @ params["weight"] + params["bias"]
    return jnp.where(rollout.mask, critic.head(x) if critic.head else x, 0)


def _rate(method: Method, critic: Critic, step: Array) -> Array:
    if critic.lr is None:
        return RATE_FACTOR * method._rate(step)
    return jnp.asarray(critic.lr(step) if callable(critic.lr) else critic.lr, jnp.float32)


def update(
    method: Method,
    policy: Policy,
    state: State,
    pool: Pool,
    prompts: Prompts,
    *,
    settings: Settings,
) -> tuple[State, Pool, Metrics]:
    """Give the pool its `values`, and then train the critic on it."""
    critic = method.critic
    assert critic is not None
    rollout, rewards, inputs = pool.inputs(policy.max_new_tokens)
    rollout = rollout._replace(prompts=prompts, mask=graded(rewards, rollout.mask))
    values = each_token(
        lambda sized, part: values_of(critic, sized, state.critic[0], part),
        policy,
        rollout,
        settings,
    )
    returns = _by_name.call(critic.target, inputs | {"values": values}, rewards)
    if method.mask_truncated:
        rollout = rollout._replace(mask=rollout.mask & rollout.finished[..., None])

    def forward(sized: Policy, params: Any, part: Rollout) -> Outputs:
        return {"values": values_of(critic, sized, params, part)}

    rate, mask = _rate(method, critic, state.step), rollout.mask
    trained, metrics = Objective(critic.loss, policy, settings, forward, ["values"]).descend(
        method._optimizer(rate, critic),
        state.critic,
        Batch(rollout, {"old_values": values, "returns": returns}),
        state.minibatches(method, len(mask)),
    )
    outcome = advantages.total(rewards)[..., None]
    metrics |= {
        "lr": rate,
        "explained_variance": explained_variance(values, returns, mask),
        "explained_variance_of_return": explained_variance(values, outcome, mask),
        "value_min": jnp.where(mask.any(), values.min(where=mask, initial=jnp.inf), 0),
        "value_max": jnp.where(mask.any(), values.max(where=mask, initial=-jnp.inf), 0),
        "memory_share": jnp.float32(bytes_of(state.critic) / bytes_of((state, policy))),
    }
    named = {f"critic/{name}": value for name, value in metrics.items()}
    return state._replace(critic=trained), pool.knowing(values=values), named
