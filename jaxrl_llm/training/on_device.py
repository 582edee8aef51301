"""The driver for device tasks: many steps in one `lax.scan`."""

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
    method: Method,
    shared: tuple[Policy, DeviceTask],
    state: State,
    *,
    steps: int,
    settings: Settings,
) -> tuple[State, Any]:
    """Take `steps` steps. Returns each one's metrics, and its lowest and highest reward."""
    policy, task = shared

    def advance(state: State, _: None) -> tuple[State, Any]:
        pool = _collect(method, policy, task, state, settings)
        watched = task.monitor(policy.replace(params=state.params), pool.rollout)
        state, metrics = step.update(method, policy, state, pool, settings=settings)
        metrics |= {f"monitor/{name}": value for name, value in watched.items()}
        return state, (metrics, pool.lowest, pool.highest)

    return jax.lax.scan(advance, state, length=steps)


class DeviceDriver(Driver):
    task: DeviceTask

    def widest_prompts(self) -> Prompts:
        return self.task.prompts(jnp.zeros(self.compiler.settings.prompts, jnp.int32))

    def stride(self, steps: int) -> int:
        """Up to ten equal parts, so that one compiled program serves and progress shows."""
        return steps // max(parts for parts in range(1, 11) if steps % parts == 0)

    @property
    def size(self) -> int:
        return self.task.size

    def advance(self, state: State, at_most: int) -> Segment:
        function = partial(run, steps=at_most, settings=self.compiler.settings)
        name, shared = f"a run of {at_most} steps", (self.policy, self.task)
        start = self.progress.clock()
        state, results = self.compiler(name, function, shared, state, donate=True)
        metrics, lowest, highest = jax.device_get(results)
        self.compiler.check_rewards(lowest, highest)
        seconds = (self.progress.clock() - start) / at_most
        return Segment(state, metrics | {"step_seconds": np.full(lowest.shape, seconds)}, [])
