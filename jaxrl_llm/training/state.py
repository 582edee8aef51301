"""Everything that changes during a run, which is also everything that a checkpoint holds."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.advantages import Stateful
from jaxrl_llm.diagnostics import Gradients
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.training.batches import minibatch_indices


class Use(enum.IntEnum):
    """The independent streams of random numbers."""

    ORDER = 0
    SAMPLE = 1
    REWARD = 2
    SHUFFLE = 3
    MONITOR = 4
    HELD_OUT = 5


class State(NamedTuple):
    params: Any
    optimizer: Any
    memory: Any  # a stateful advantage's
    seed: Array
    step: Array  # rollouts trained on
    position: Array  # prompts drawn
    critic: Any = None  # its parameters and its optimiser's state
    reference: Any = None  # [prompts, 2]: the log-probs of a task's own pairs, NaN until seen
    gradients: Any = None  # a running mean of the loss terms' `Gradients`

    def key(self, use: Use, index: Array | int) -> Array:
        """Keys follow from the seed and the counters, so a resumed run draws the same ones."""
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), use), index)

    def minibatches(self, method: Method, groups: int) -> Array:
        key = self.key(Use.SHUFFLE, self.step)
        return minibatch_indices(key, groups, method.minibatches, method.epochs)


def _copy(params: Any) -> Any:
    return jax.tree.map(lambda x: jnp.array(x, jnp.float32, copy=True), params)


def initial(
    method: Method, policy: Policy, seed: Array, *, num_prompts: int, repeats: bool = False
) -> State:
    """The state before any step, with a float32 copy of the policy's parameters.

    `repeats` says that a prompt always comes with the same responses.
    """
    params, remembers = _copy(policy.params), method.advantage
    memory = remembers.init(num_prompts) if isinstance(remembers, Stateful) else None
    state = State(
        params, method._optimizer(0.0).init(params), memory, seed, jnp.int32(0), jnp.int32(0)
    )
    if method.critic:
        head = {"weight": jnp.zeros(policy.state_size, jnp.float32), "bias": jnp.float32(0)}
        own = {"body": _copy(policy._state_params), **head}
        state = state._replace(critic=(own, method._optimizer(0.0, method.critic).init(own)))
    if repeats and method._needs("ref_logp") and not method._needs("ref_logp", by_token=True):
        state = state._replace(reference=jnp.full((num_prompts, 2), jnp.nan, jnp.float32))
    if method._watches_gradients:
        terms = len(method.loss._active)
        state = state._replace(gradients=Gradients(jnp.zeros(terms), jnp.zeros((terms, terms))))
    return state


def is_intact(state: State) -> bool:
    """False once an update has begun to overwrite it."""
    return not any(x.is_deleted() for x in jax.tree.leaves(state))


def restored(checkpoints: Any, blank: State) -> State:
    """The newest saved state, laid out on the devices like `blank`, which is given up."""
    target = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), blank
    )
    jax.tree.map(lambda x: x.delete(), blank)
    return State(**checkpoints.restore(target._asdict()))
