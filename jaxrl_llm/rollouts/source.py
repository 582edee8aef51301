"""What the loop asks of a source of rollouts."""

import dataclasses
import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl_llm.errors import require
from jaxrl_llm.method import check_rewards
from jaxrl_llm.models import frozen
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.rollouts.timing import Stopwatch
from jaxrl_llm.step import learner
from jaxrl_llm.step.experience import Experience
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State

Logs: TypeAlias = dict[str, list[dict[str, Any]]]
"""Lines to append, by the name of their file. In a sweep, each has its `lane`'s number."""


def of_each_lane(lanes: tuple[int, ...], logs_of: Callable[..., Logs], *arrays: Any) -> Logs:
    """The lines of `logs_of(lane, *parts)`, which gets each lane's index and part of `arrays`."""
    if not lanes:
        return logs_of((), *arrays)
    found: Logs = {}
    for lane in np.ndindex(lanes):
        for log, lines in logs_of(lane, *jax.tree.map(itemgetter(lane), arrays)).items():
            found.setdefault(log, []).extend(line | {"lane": lane[0]} for line in lines)
    return found


class Segment(NamedTuple):
    """The outcome of one or more steps."""

    state: State
    metrics: dict[str, np.ndarray]  # each [..., steps]
    logs: Logs

    @classmethod
    def of_one_step(
        cls, state: State, metrics: dict[str, Any], logs: Logs, watch: Stopwatch
    ) -> "Segment":
        """With the times that `watch` took, and the step's number on each line of the logs."""
        metrics = metrics | watch.seconds | {"step_seconds": sum(watch.seconds.values())}
        if "critic/seconds" in metrics:
            metrics["critic/time_share"] = metrics["critic/seconds"] / metrics["step_seconds"]
        lanes, step = state.step.shape, {"step": int(np.max(state.step))}
        return cls(
            state,
            {name: np.broadcast_to(x, lanes)[..., None] for name, x in metrics.items()},
            {log: [step | line for line in lines] for log, lines in logs.items()},
        )


@dataclasses.dataclass
class RolloutSource:
    """Feeds the step with rollouts, for one run or for the lanes of a sweep."""

    compiler: RunCompiler

    @property
    def setup(self) -> Setup:
        return self.compiler.setup

    def advance(self, state: State, at_most: int) -> Segment:
        """Take at least one step and `at_most` that many. `state` cannot be used afterwards."""
        raise NotImplementedError

    def to_save(self, state: State) -> State:
        """What to save if `advance` has raised when it was given `state`."""
        return state

    def widest_prompts(self) -> Prompts:
        """A batch of the largest shape that a step will see."""
        raise NotImplementedError

    def example(self) -> Experience:
        """The shapes of what one lane's step trains on. This traces the method's `collect`."""
        raise NotImplementedError

    @functools.cached_property
    def collected(self) -> Experience | None:
        """The `example`, if the method has a `collect` of its own."""
        return self.example() if self.setup.method.collect else None

    def stride(self, steps: int) -> int:
        """The default number of steps between checkpoints."""
        return 20

    def held_out(self, state: State, samples: int = 0) -> list[dict[str, Any]]:
        """Each lane's score on the task's held-out prompts, or no score if it has none."""
        return []

    @property
    def is_pass_or_fail(self) -> bool:
        """Whether the reward is known to be always 0 or 1, so that its mean is an accuracy."""
        return False

    def load_rewards(self, mesh: Mesh | None) -> None:
        """Load the task's reward models, which the hosts then share."""

    def start(self, seed: Any) -> State:
        """The state before any step."""
        self.compiler.place_setup()
        placed, self.compiler.setup = self.setup, self.setup.unrounded()
        state: State = self.compiler("_start", learner.start, np.asarray(seed, np.uint32))
        self.compiler.setup = placed
        return state

    def with_new_queues(self, state: State) -> State:
        """`state` with any queue of batches or of carried groups begun anew, from where it is."""
        after: State = self.compiler("_the queue", learner.with_queue, state, donate=True)
        return after

    def release_start(self, delete: bool) -> None:
        """Let go of the starting weights, which the state has copied, unless they are needed.

        `delete` frees them even though the caller still holds them.
        """
        if not self.setup.needs.start_weights:
            policy = self.setup.policy
            self.compiler.setup = self.setup.replace(policy=policy.replace(params=None))
            if delete:
                frozen.delete(policy.params)


def check_range(compiler: RunCompiler, lowest: Any, highest: Any) -> None:
    """Refuse rewards outside the range of their lane's method."""
    for lane, method in compiler.methods().items():
        require(
            not (method.collect and np.isinf(np.append(lowest[lane], highest[lane])).any()),
            "collect joined responses to different prompts in one group, used a prompt's or a "
            "token's id that does not exist, or returned an infinite reward. For groups of other "
            "prompts, use join(..., axis=0).",
        )
        check_rewards(method, lowest[lane], highest[lane])


def stacked(trees: list[Any], lanes: tuple[int, ...]) -> Any:
    """One tree with a first axis of lanes, or the only tree of a single run."""
    return jax.tree.map(lambda *parts: np.stack(parts), *trees) if lanes else trees[0]


def pair_lines(pairs: Rollout, kept: Any, written: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The kept pairs as they are saved, given each one's prompt and responses as `written`."""
    for i, row in enumerate(written):
        row["chosen_finished"], row["rejected_finished"] = pairs.finished[i].tolist()
        row["scores"] = pairs.rewards[i].tolist()
        if pairs.trace_lengths is not None:
            row["thinking"] = bool(pairs.trace_lengths[i].any())
    return [row for row, wanted in zip(written, kept, strict=True) if wanted]
