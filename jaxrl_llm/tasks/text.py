"""A task of text prompts, graded on the host by Python functions."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jaxrl_llm.errors import require
from jaxrl_llm.rewards import calling, math
from jaxrl_llm.rewards.calling import RewardFunction

Row: TypeAlias = Mapping[str, Any]


def prompt_problem(prompt: Any) -> str | None:
    """What is wrong with a prompt, if anything."""
    if isinstance(prompt, str):
        return None if prompt.strip() else "is empty"
    is_conversation = isinstance(prompt, list | tuple) and all(
        isinstance(m, Mapping) and all(isinstance(m.get(k), str) for k in ("role", "content"))
        for m in prompt
    )
    if is_conversation and prompt:
        return None
    return 'must be text or a list of {"role": ..., "content": ...} messages'


@dataclasses.dataclass(frozen=True, eq=False)
class TextTask:
    """Prompts with their columns, and the functions that grade responses to them.

    Attributes:
        rows: Each has a `prompt`, which is text or a list of messages. Its other entries are
            passed to the rewards by name.
        rewards: Functions in TRL's signature. Each is one objective.
        monitors: Functions like the rewards, which are logged and never trained on.
        held_out: Rows that are answered greedily before and after training.
        chat: Make each text prompt a user's message, if the model has a chat template.
        system: A system message for prompts that have none. It implies `chat`.
        name: Recorded in the run folder.
    """

    rows: Sequence[Row]
    rewards: Sequence[RewardFunction] = (math,)
    _: dataclasses.KW_ONLY
    monitors: Sequence[RewardFunction] = ()
    held_out: Sequence[Row] = ()
    chat: bool = False
    system: str | None = None
    name: str = "text"

    def __post_init__(self) -> None:
        require(len(self.rows), "The task has no rows.")
        require(
            not callable(self.rewards) and self.rewards,
            "rewards must be a list of one or more functions.",
        )
        for rows in filter(len, (self.rows, self.held_out)):
            for number, row in enumerate(rows, 1):
                problem = prompt_problem(row.get("prompt"))
                require(not problem, f"The prompt of row {number} {problem}.")
            columns = columns_of(rows)
            for function in (*self.rewards, *self.monitors):
                calling.check_signature(function, columns)

    @property
    def reward_names(self) -> tuple[str, ...]:
        return calling.names_of(self.rewards)

    def describe(self) -> dict[str, Any]:
        """The settings to record in a run folder. A run resumes only if they are unchanged."""
        content = json.dumps([list(self.rows), list(self.held_out)], sort_keys=True, default=str)
        return {
            "task": self.name,
            "data": hashlib.sha256(content.encode()).hexdigest()[:16],
            "rewards": self.reward_names,
            "monitors": calling.names_of(self.monitors),
            "chat": self.chat,
            "system": self.system,
        }


def columns_of(rows: Sequence[Row]) -> list[str]:
    """Every column that some row has, apart from the prompt."""
    return list(dict.fromkeys(name for row in rows for name in row if name != "prompt"))
