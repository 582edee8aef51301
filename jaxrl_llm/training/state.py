"""Everything that changes during a run, which is also everything that a checkpoint holds."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.advantages import Stateful
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy


class Use(enum.IntEnum):
    """The independent streams of random numbers."""

    ORDER = 0
    SAMPLE = 1
    REWARD = 2
    SHUFFLE = 3


class State(NamedTuple):
    params: Any
    optimizer: Any
    memory: Any  # a stateful advantage's
    seed: Array
    step: Array  # rollouts trained on
    position: Array  # prompts drawn

    def key(self, use: Use, index: Array | int) -> Array:
        """Keys follow from the seed and the counters, so a resumed run draws the same ones."""
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), use), index)


def initial(method: Method, policy: Policy, seed: Array, *, num_prompts: int) -> State:
    """The state before any step, with a float32 copy of the policy's parameters."""
    params = jax.tree.map(lambda x: jnp.array(x, jnp.float32, copy=True), policy.params)
    remembers = method.advantage
    memory = remembers.init(num_prompts) if isinstance(remembers, Stateful) else None
    optimizer = method._optimizer(0.0).init(params)
    return State(params, optimizer, memory, seed, jnp.int32(0), jnp.int32(0))
