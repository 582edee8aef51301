"""After each step, update what a method keeps for itself in `State.own`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm import _by_name
from jaxrl_llm._stats import divide
from jaxrl_llm.errors import require
from jaxrl_llm.step.experience import Experience
from jaxrl_llm.step.metrics import Metrics
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import REFERENCE, State, Use


def after_step(
    setup: Setup, state: State, experience: Experience, inputs: dict[str, Any]
) -> tuple[State, Metrics]:
    """Update the method's variables, each prompt's past reward and visits, and a moving reference.

    `state` already has the step's new weights. `inputs` holds the named inputs that the step read,
    and its `metrics`. Returns the state, and a metric for each variable that is a single number.
    """
    if state.own is None:
        return state, {}
    method, own, metrics = setup.method, dict(state.own), {}
    rollout = experience.rollout._replace(token_rewards=None)  # which its rewards include by now
    inputs = inputs | {"key": state.key(Use.AFTER_STEP, state.step), "rollout": rollout}

    for name, variable in method.variables.items():
        if isinstance(own[name], jax.Array) and own[name].ndim == 0:
            metrics[f"variable/{name}"] = own[name]
        new = _by_name.call(variable.update, inputs, own[name])
        new = _like(own[name], new, name)
        if "metrics" in _by_name.reads(variable.update, 1):  # which are NaN in a step of no rewards
            new = jax.tree.map(lambda x, old: jnp.where(jnp.isnan(x), old, x), new, own[name])
        own[name] = new

    if setup.needs.past_rewards:
        own |= _remembered(own["past_rewards"], own["visits"], *experience.visited)

    if setup.needs.moving_reference:
        share: Any = method.reference_share
        if callable(share):
            share = jnp.nan_to_num(jnp.asarray(_by_name.call(share, inputs), jnp.float32))
        if method.reference_every is not None:
            share = jnp.where((state.step + 1) % method.reference_every < 1, share, 0)
        own[REFERENCE] = jax.tree.map(
            lambda old, new: share * new + (1 - share) * old, own[REFERENCE], state.params
        )
    return state._replace(own=own), metrics


def _like(old: Any, new: Any, name: str) -> Any:
    """Cast a variable's `new` value to the types of its `old` one, and refuse another shape.

    A compiled loop needs the state to keep its shapes and types from step to step.
    """
    before, after = (jax.tree.map(jnp.shape, x) for x in (old, new))
    require(
        before == after,
        f"The variable {name} starts with shape {before}, but its update returned {after}. "
        "Return a value like the first.",
    )

    def cast(first: Array, later: Any) -> Array:
        require(
            jnp.result_type(first, later) == first.dtype,
            f"The variable {name} starts as {first.dtype}, which cannot hold the "
            f"{jnp.result_type(later)} that its update returned. Start it in that type.",
        )
        return jnp.asarray(later, first.dtype)

    return jax.tree.map(cast, old, new)


def _remembered(past: Array, visits: Array, ids: Array, rewards: Array) -> dict[str, Array]:
    """Update each prompt's last mean reward and its count of visits with the step's groups.

    `ids` and `rewards` are the groups' prompts and mean rewards. A prompt that came up twice gets
    the mean of both groups, and one whose reward is missing keeps its earlier value.
    """
    known = ~jnp.isnan(rewards)
    groups = jnp.zeros_like(past).at[ids].add(known, mode="drop")
    total = jnp.zeros_like(past).at[ids].add(jnp.where(known, rewards, 0), mode="drop")
    return {
        "past_rewards": jnp.where(groups > 0, divide(total, groups), past),
        "visits": visits.at[ids].add(1, mode="drop"),
    }
