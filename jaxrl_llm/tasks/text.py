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


def default_rewards(rows: Sequence[Row], offline: bool = False) -> tuple[RewardFunction, ...]:
    """None for rows that bring responses and, unless `offline`, no answers. Otherwise `math`."""
    columns = {*columns_of(rows)}
    unused = offline or "answer" not in columns
    return () if unused and {"chosen", "completion"} & columns else (math,)


@dataclasses.dataclass(frozen=True, eq=False)
class TextTask:
    """Prompts with their columns, and the functions that grade responses to them.

    Attributes:
        rows: Each has a `prompt`, which is text or a list of messages. Its other entries are
            passed to the rewards by name.
        rewards: Functions in TRL's signature. Each is one objective. By default `math`, or none
            if the rows have `chosen` or `completion` and no `answer`.
        monitors: Functions like the rewards, which are logged and never trained on.
        held_out: Rows that are answered greedily before and after training.
        chat: Make each text prompt a user's message, if the model has a chat template.
        held_out_chat: The same for the held-out rows, if they differ.
        system: A system message for prompts that have none. It implies `chat`.
        name: Recorded in the run folder.
        notes: Sentences for the user about the data, such as what was dropped.
    """

    rows: Sequence[Row]
    rewards: Sequence[RewardFunction] = None  # type: ignore[assignment]  # until __post_init__
    _: dataclasses.KW_ONLY
    monitors: Sequence[RewardFunction] = ()
    held_out: Sequence[Row] = ()
    chat: bool = False
    held_out_chat: bool | None = None
    system: str | None = None
    name: str = "text"
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        require(len(self.rows), "The task has no rows.")
        if self.rewards is None:
            object.__setattr__(self, "rewards", default_rewards(self.rows))
        require(
            not callable(self.rewards) and (self.rewards or self._has_responses),
            "rewards must be a list of one or more functions. It may be empty only if every row "
            "has chosen or completion.",
        )
        for rows in filter(len, (self.rows, self.held_out)):
            for number, row in enumerate(rows, 1):
                problem = prompt_problem(row.get("prompt"))
                require(not problem, f"The prompt of row {number} {problem}.")
            columns = columns_of(rows)
            for function in (*self.rewards, *self.monitors):
                calling.check_signature(function, columns)

    @property
    def _has_responses(self) -> bool:
        """Whether every row brings a response to learn from: `chosen` or `completion`."""
        return all("chosen" in row or "completion" in row for row in self.rows)

    @property
    def reward_names(self) -> tuple[str, ...]:
        return calling.names_of(self.rewards) or ("preferred",)

    def _for_held_out(self) -> "TextTask":
        """The task to render held-out prompts with."""
        same = self.held_out_chat is None or not self.held_out
        return self if same else dataclasses.replace(self, chat=bool(self.held_out_chat))

    def describe(self) -> dict[str, Any]:
        """The settings to record in a run folder. A run resumes only if they are unchanged."""
        digest = hashlib.sha256()
        for row in (*self.rows, {}, *self.held_out):
            content = {name: value for name, value in row.items() if name != "_row"}
            digest.update(json.dumps(content, sort_keys=True, default=str).encode())
        return {
            "task": self.name,
            "data": digest.hexdigest()[:16],
            "rewards": self.reward_names,
            "monitors": calling.names_of(self.monitors),
            "reward_settings": [calling.settings_of(function) for function in self.rewards],
            "chat": self.chat,
            "system": self.system,
        }


def columns_of(rows: Sequence[Row]) -> list[str]:
    """Every column that some row has, apart from the prompt."""
    return list(dict.fromkeys(name for row in rows for name in row if name != "prompt"))
