"""The driver for device tasks: many steps in one compiled loop."""

from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm import advantages
from jaxrl_llm._stats import known_mean
from jaxrl_llm.errors import require
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.tasks import DeviceTask
from jaxrl_llm.training import collect, pairs, step, stopping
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


def _prompts(method: Method, task: DeviceTask, ids: Array) -> Prompts:
    """The prompts, and after them the same with empty traces if the method tells the two apart."""
    prompts = task.prompts(ids)
    if not method._needs("thinking"):
        return prompts
    empty = task.empty_trace_prompts(ids)
    room = ((0, 0), (empty.tokens.shape[1] - prompts.tokens.shape[1], 0))
    widened = Prompts(ids, jnp.pad(prompts.tokens, room), jnp.pad(prompts.mask, room))
    return Prompts(*map(jnp.concatenate, zip(widened, empty, strict=True)))


def _graded(task: DeviceTask, rollout: Rollout, key: Array) -> Rollout:
    rewards = jnp.atleast_3d(task.rewards(rollout, key))
    wanted = (*rollout.finished.shape, len(task.reward_names))
    require(
        rewards.shape == wanted,
        f"The task's rewards have shape {rewards.shape}, not [prompts, group, rewards] = "
        f"{wanted}. Return one for each response and each of the task's reward_names.",
    )
    return rollout._replace(
        rewards=rewards.astype(float), trace_lengths=task.trace_lengths(rollout)
    )


def _monitor(
    method: Method, current: Policy, task: DeviceTask, rollout: Rollout, key: Array
) -> dict[str, Array]:
    """The task's own metrics. Offline, the policy is first given the prompts to answer itself."""
    if not method.offline:
        return task.monitor(current, rollout)
    first, second = jax.random.split(key)
    own = _graded(task, current.sample(rollout.prompts, first, 2), second)
    total, watched = advantages.total(own.rewards), task.monitor(current, own)
    if not method._needs("thinking"):
        return watched | {"reward": known_mean(total)}
    kinds = {"reward": own.trace_lengths != 0, "reward_without_trace": own.trace_lengths == 0}
    return watched | {name: known_mean(jnp.where(x, total, jnp.nan)) for name, x in kinds.items()}


def _collect(
    method: Method, policy: Policy, task: DeviceTask, state: State, settings: Settings
) -> Pool:
    def add_round(pool: Pool | None) -> Pool:
        attempt = jnp.int32(0) if pool is None else pool.rounds
        start = state.position + attempt * settings.prompts
        prompts = _prompts(method, task, _next_ids(state, start, settings.prompts, task.size))
        rollout = collect.sample(method, policy, state, prompts, attempt, settings=settings)
        return collect.pool(method, _graded(task, rollout, state.key(Use.REWARD, start)), pool)

    def short(pool: Pool) -> Array:
        return ~pool.kept.all() & (pool.rounds < method.sampling_rounds)

    pool = add_round(None)
    return pool if method.sampling_rounds == 1 else jax.lax.while_loop(short, add_round, pool)


def run(
    method: Method, shared: tuple[Policy, DeviceTask, Array], state: State, *, settings: Settings
) -> tuple[State, Any]:
    """Take `count` steps. Returns each one's metrics, lowest and highest reward, and any pairs.

    The count is not part of the program, so a run gives the same bits however it is cut up.
    """
    policy, task, count = shared

    @jax.jit  # traced once, for its shapes and for the loop
    def advance(state: State) -> tuple[State, Any]:
        pool = _collect(method, policy, task, state, settings)
        current, key = policy.replace(params=state.params), state.key(Use.MONITOR, state.step)
        watched, seen = _monitor(method, current, task, pool.rollout, key), None
        if method.critic and method.critic.privileged:
            seen = task.privileged_prompts(pool.rollout.prompts.ids)
        state, metrics = step.update(method, policy, state, pool, seen, settings=settings)
        metrics |= {f"monitor/{name}": value for name, value in watched.items()}
        made = (pool.rollout, pool.kept) if method.loss._pairwise else None
        return state, ((metrics, pool.lowest, pool.highest), made)

    def logged(i: Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        state, line = advance(carry[0])
        return state, jax.tree.map(lambda column, x: column.at[i].set(x), carry[1], line)

    line = jax.eval_shape(advance, state)[1]
    log = jax.tree.map(lambda x: jnp.zeros((_AT_ONCE, *x.shape), x.dtype), line)
    result: tuple[State, Any] = jax.lax.fori_loop(0, count, logged, (state, log))
    return result


def _saved_pairs(rollout: Rollout, kept: np.ndarray) -> list[dict[str, Any]]:
    def tokens(part: Any, *index: int) -> list[int]:
        return list(part.tokens[index][part.mask[index]].tolist())

    written = [
        {
            "prompt": tokens(rollout.prompts, i),
            "chosen": tokens(rollout, i, 0),
            "rejected": tokens(rollout, i, 1),
        }
        for i in range(len(kept))
    ]
    return pairs.lines(rollout, kept, written)


class DeviceDriver(Driver):
    task: DeviceTask

    @property
    def size(self) -> int:
        return self.task.size

    def widest_prompts(self) -> Prompts:
        ids = jnp.zeros(self.compiler.settings.prompts, jnp.int32)
        return _prompts(self.compiler.method, self.task, ids)

    def stride(self, steps: int) -> int:
        return -(-steps // 10)

    def advance(self, state: State, at_most: int) -> Segment:
        function, logs, saved = partial(run, settings=self.compiler.settings), [], []
        start, first = self.progress.clock(), int(state.step.max()) + 1
        for done in range(0, at_most, _AT_ONCE):
            count = np.int32(min(_AT_ONCE, at_most - done))
            shared = self.policy, self.task, count
            state, out = self.compiler("the training loop", function, shared, state, donate=True)
            log, made = jax.device_get(out)
            logs.append(log)
            for i in range(count if made and not state.step.shape else 0):
                lines = _saved_pairs(*jax.tree.map(itemgetter(i), made))
                saved += [{"step": first + done + i, **line} for line in lines]
            if stopping.requested():
                at_most = done + int(count)
                break
        metrics, lowest, highest = jax.tree.map(
            lambda *parts: np.concatenate(parts, -1)[..., :at_most], *logs
        )
        self.compiler.check_rewards(lowest, highest)
        seconds = (self.progress.clock() - start) / at_most
        metrics["step_seconds"] = np.full(lowest.shape, seconds)
        return Segment(state, metrics, {"pairs": saved} if saved else {})
