"""The driver for device tasks: many steps in one compiled loop."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.errors import require
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.tasks import DeviceTask
from jaxrl_llm.training import collect, step
from jaxrl_llm.training.collect import Pool
from jaxrl_llm.training.driver import Driver, Segment
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import State, Use

_AT_ONCE = 32  # steps between visits to the host, which collects their metrics


def _next_ids(state: State, start: Array, count: int, size: int) -> Array:
    """Places `start` to `start + count` in an endless series of shuffled epochs."""
    if size == 1:
        return jnp.zeros(count, jnp.int32)
    epochs = start // size + jnp.arange(-(-count // size) + 1)
    orders = jax.vmap(lambda epoch: jax.random.permutation(state.key(Use.ORDER, epoch), size))
    return orders(epochs).ravel()[start % size + jnp.arange(count)]


def _collect(
    method: Method, policy: Policy, task: DeviceTask, state: State, settings: Settings
) -> Pool:
    def add_round(pool: Pool | None) -> Pool:
        attempt = jnp.int32(0) if pool is None else pool.rounds
        start = state.position + attempt * settings.prompts
        prompts = task.prompts(_next_ids(state, start, settings.prompts, task.size))
        rollout = collect.sample(method, policy, state, prompts, attempt, settings=settings)
        rewards = jnp.atleast_3d(task.rewards(rollout, state.key(Use.REWARD, start)))
        wanted = (*rollout.finished.shape, len(task.reward_names))
        require(
            rewards.shape == wanted,
            f"The task's rewards have shape {rewards.shape}, not [prompts, group, rewards] = "
            f"{wanted}. Return one for each response and each of the task's reward_names.",
        )
        graded = rollout._replace(rewards=rewards.astype(float))
        return collect.pool(method, graded, pool, settings=settings)

    def short(pool: Pool) -> Array:
        return ~pool.kept.all() & (pool.rounds < method.sampling_rounds)

    pool = add_round(None)
    return pool if method.sampling_rounds == 1 else jax.lax.while_loop(short, add_round, pool)


def run(
    method: Method, shared: tuple[Policy, DeviceTask, Array], state: State, *, settings: Settings
) -> tuple[State, Any]:
    """Take `count` steps. Returns each one's metrics, and its lowest and highest reward.

    The count is not part of the program, so a run gives the same bits however it is cut up.
    """
    policy, task, count = shared

    @jax.jit  # traced once, for its shapes and for the loop
    def advance(state: State) -> tuple[State, Any]:
        pool = _collect(method, policy, task, state, settings)
        watched = task.monitor(policy.replace(params=state.params), pool.rollout)
        state, metrics = step.update(method, policy, state, pool, settings=settings)
        metrics |= {f"monitor/{name}": value for name, value in watched.items()}
        return state, (metrics, pool.lowest, pool.highest)

    def logged(i: Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        state, line = advance(carry[0])
        return state, jax.tree.map(lambda column, x: column.at[i].set(x), carry[1], line)

    log = jax.tree.map(lambda x: jnp.zeros(_AT_ONCE, x.dtype), jax.eval_shape(advance, state)[1])
    result: tuple[State, Any] = jax.lax.fori_loop(0, count, logged, (state, log))
    return result


class DeviceDriver(Driver):
    task: DeviceTask

    @property
    def size(self) -> int:
        return self.task.size

    def widest_prompts(self) -> Prompts:
        return self.task.prompts(jnp.zeros(self.compiler.settings.prompts, jnp.int32))

    def stride(self, steps: int) -> int:
        return -(-steps // 10)

    def advance(self, state: State, at_most: int) -> Segment:
        function, logs = partial(run, settings=self.compiler.settings), []
        start = self.progress.clock()
        for done in range(0, at_most, _AT_ONCE):
            count = np.int32(min(_AT_ONCE, at_most - done))
            shared = self.policy, self.task, count
            state, log = self.compiler("the training loop", function, shared, state, donate=True)
            logs.append(jax.device_get(log))
        metrics, lowest, highest = jax.tree.map(
            lambda *parts: np.concatenate(parts, -1)[..., :at_most], *logs
        )
        self.compiler.check_rewards(lowest, highest)
        seconds = (self.progress.clock() - start) / at_most
        return Segment(state, metrics | {"step_seconds": np.full(lowest.shape, seconds)}, [])
