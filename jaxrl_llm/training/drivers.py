"""Choose the driver that a task and a method need."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_llm.errors import require
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.tasks import DeviceTask, TextTask
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.given import Given
from jaxrl_llm.tasks.privileged import Privileged
from jaxrl_llm.training.compiler import Compiler
from jaxrl_llm.training.driver import Driver
from jaxrl_llm.training.on_device import DeviceDriver
from jaxrl_llm.training.on_given import GivenDriver
from jaxrl_llm.training.on_host import HostDriver
from jaxrl_llm.training.progress import Progress


def check_task(method: Method, task: TextTask | DeviceTask) -> None:
    """Refuse a method that cannot learn from the task. This needs no model."""
    if isinstance(task, TextTask) and not task.rewards:
        sampled = [name for name in ("old_logp", "greedy_rewards", "values") if method._needs(name)]
        require(
            method.offline and not sampled,
            f"{method.name} learns from the rewards of its own samples, and this data has "
            "responses but no answers. Give a reward (--reward), or use dpo, "
            "simpo, bvpo or sft.",
        )
    else:
        require(
            method.group > 1 or not method.loss._pairwise,
            "A pair is the best and the worst of a group, so group must be 2 or more.",
        )


def _reachable(x: Any) -> Any:
    """An array on one host's devices reaches the other hosts' only as a copy that each has."""
    return (
        np.asarray(x) if jax.process_count() > 1 and getattr(x, "is_fully_addressable", True) else x
    )


def _tell(progress: Progress, counts: Mapping[str, int], about: str = "") -> None:
    for sentence, count in counts.items():
        if count:
            progress.once(about + sentence.format(count))


def drivers_for(
    policy: Policy, task: TextTask | DeviceTask, progress: Progress
) -> Callable[[Compiler], Driver]:
    """A maker of drivers. A text task is tokenised once for all that read it in the same way."""
    require(isinstance(policy, Policy), f"policy must be a Policy, not {type(policy).__name__}.")
    require(
        isinstance(task, TextTask | DeviceTask),
        f"task must come from jaxrl_llm.tasks, not be a {type(task).__name__}.",
    )

    @functools.cache
    def encoded(held_out: bool, paired: bool, traces: bool) -> Any:
        assert isinstance(task, TextTask)
        if not (rows := task.held_out if held_out else task.rows):
            return None
        own = task._for_held_out() if held_out else task
        data = (
            Encoded(own, rows, policy, traces) if task.rewards else Given(own, rows, policy, paired)
        )
        if data.dropped:
            progress.once(
                f"Dropped {data.dropped} of {len(rows)} {'held-out ' * held_out}prompts for being "
                f"longer than max_prompt_tokens ({data.limit})."
            )
        if data.untemplated:
            progress.once(
                "Note: the prompts go to the model as plain text, without its chat template. "
                "Use --chat (chat=True) to send each as a user's message."
            )
        if isinstance(data, Given):
            _tell(progress, data.counts, "Held out: " * held_out)
            if traces:
                data.require_traces()
        return data

    @functools.cache
    def privileged(data: Encoded, column: str | bool) -> Privileged:
        made = Privileged(data, "answer" if column is True else str(column))
        _tell(progress, made.counts)
        return made

    def make(compiler: Compiler) -> Driver:
        method = compiler.method
        check_task(method, task)
        placed = jax.tree.map(_reachable, policy)
        placed = jax.device_put(placed, compiler.shardings(placed, shared=True))
        if isinstance(task, DeviceTask):
            return DeviceDriver(compiler, placed, task, progress)
        for note in task.notes:
            progress.once(note)
        paired = method.loss._pairwise and not task.rewards
        data = encoded(False, paired, method._needs("thinking"))
        common = compiler, placed, task, progress, data, encoded(True, paired, False)
        if not task.rewards:
            return GivenDriver(*common)
        column = method.critic and method.critic.privileged
        return HostDriver(*common, privileged(data, column) if column else None)

    return make
