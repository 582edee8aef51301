"""What the two drivers have in common."""

import dataclasses
import re
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.training.compiler import Compiler
from jaxrl_llm.training.progress import Progress
from jaxrl_llm.training.state import State, initial


class Segment(NamedTuple):
    """The outcome of one or more steps."""

    state: State
    metrics: dict[str, np.ndarray]  # each [..., steps]
    logs: dict[str, list[dict[str, Any]]]  # lines of samples or pairs, by the name of their file


@dataclasses.dataclass
class Driver:
    """Repeats the step on a task, for one run or for the lanes of a sweep."""

    compiler: Compiler
    policy: Policy
    task: Any
    progress: Progress
    _: dataclasses.KW_ONLY
    steps: int = 1  # in the whole run, which rewards may ask

    @property
    def size(self) -> int:
        """The number of prompts."""
        raise NotImplementedError

    @property
    def repeats_responses(self) -> bool:
        return False

    def widest_prompts(self) -> Prompts:
        """A batch of the largest shape that a step will see."""
        raise NotImplementedError

    def stride(self, steps: int) -> int:
        """The default number of steps between checkpoints."""
        return 20

    def advance(self, state: State, at_most: int) -> Segment:
        """Take at least one step and `at_most` that many. `state` cannot be used afterwards."""
        raise NotImplementedError

    def held_out(self, state: State, samples: int = 0) -> dict[str, Any] | None:
        """The greedy score on the task's held-out prompts, if it has any."""
        return None

    def start(self, seed: Any) -> State:
        function = partial(initial, num_prompts=self.size, repeats=self.repeats_responses)
        state: State = self.compiler("_start", function, self.policy, np.asarray(seed, np.uint32))
        return state

    def release_start(self, delete: bool) -> None:
        """Let go of the starting weights, which the state has copied, unless they are needed."""
        if not self.compiler.method._needs_start:
            weights, self.policy = self.policy.params, self.policy.replace(params=None)
            for x in jax.tree.leaves(weights) if delete else ():
                x.delete()

    def finish(self, metrics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Add the sampling speed, and put the rewards' names in place of their numbers."""
        speed = {"tokens_per_second": metrics["generated_tokens"] / metrics["step_seconds"]}
        return {
            re.sub(r"\{(\d+)\}", lambda k: self.task.reward_names[int(k[1])], name): values
            for name, values in (metrics | speed).items()
        }
