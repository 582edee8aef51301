"""Rollouts from a device task: many whole steps in one compiled loop."""

from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm import hosts
from jaxrl_llm._stats import most_in_lanes
from jaxrl_llm.hosts import stopping
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.rollouts.source import RolloutSource, Segment, check_range, pair_lines
from jaxrl_llm.step import learner
from jaxrl_llm.step.experience import Experience
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State

_AT_ONCE = 32  # steps between visits to the host, which collects their metrics
_SECONDS = 5.0  # after which the loop gets a turn, since a checkpoint may be due


def run(setup: Setup, state: State, count: Array) -> tuple[State, Any]:
    """Take `count` steps. Returns each one's metrics, lowest and highest reward, and any pairs.

    The count is not part of the program, so a run gives the same bits however it is cut up.
    """

    @jax.jit  # traced once, for its shapes and for the loop
    def step(state: State) -> tuple[State, Any]:
        state, experience, metrics = learner.step(setup, state)
        pairs = (experience.rollout, experience.kept) if setup.needs.pairs else None
        return state, ((metrics, experience.lowest, experience.highest), pairs)

    def logged(i: Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        state, line = step(carry[0])
        return state, jax.tree.map(lambda column, x: column.at[i].set(x), carry[1], line)

    line = jax.eval_shape(step, state)[1]
    log = jax.tree.map(lambda x: jnp.zeros((_AT_ONCE, *x.shape), x.dtype), line)
    result: tuple[State, Any] = jax.lax.fori_loop(0, most_in_lanes(count), logged, (state, log))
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
    return pair_lines(rollout, kept, written)


class DeviceSource(RolloutSource):
    def widest_prompts(self) -> Prompts:
        return learner.task_prompts(self.setup, jnp.zeros(self.setup.method.prompts, jnp.int32))

    def example(self) -> Experience:
        return learner.example(self.setup)

    def stride(self, steps: int) -> int:
        return -(-steps // 10)

    def advance(self, state: State, at_most: int) -> Segment:
        clock, lanes = self.compiler.progress.clock, state.step.shape
        start, first, done = clock(), int(np.max(state.step)) + 1, 0
        logs, saved = [], []
        while done < at_most:
            count = min(_AT_ONCE, at_most - done)
            counts = np.full(lanes, count, np.int32)
            state, out = self.compiler("the training loop", run, state, counts, donate=True)
            log, pairs = jax.device_get(out)
            logs.append(log)
            if pairs and not lanes:
                for i in range(count):
                    lines = _saved_pairs(*jax.tree.map(itemgetter(i), pairs))
                    saved += [{"step": first + done + i, **line} for line in lines]
            done += count
            seconds = hosts.first(clock() - start)
            if stopping.requested() or seconds > _SECONDS:
                break
        metrics, lowest, highest = jax.tree.map(
            lambda *parts: np.concatenate(parts, -1)[..., :done], *logs
        )
        check_range(self.compiler, lowest, highest)
        metrics["step_seconds"] = np.full(lowest.shape, (clock() - start) / done)
        return Segment(state, metrics, {"pairs": saved} if saved else {})
