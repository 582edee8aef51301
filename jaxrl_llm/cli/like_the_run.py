"""Evaluate a run as it was trained: with its rewards, its tools and its held-out problems."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl_llm import rewards, settings, tasks
from jaxrl_llm.cli import inputs
from jaxrl_llm.cli.episodes import Episodes
from jaxrl_llm.cli.flags import Train
from jaxrl_llm.cli.rewards import Grading
from jaxrl_llm.errors import require
from jaxrl_llm.policies.origins import run_settings
from jaxrl_llm.run import earlier_rows
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.run.stored import StoredJob
from jaxrl_llm.storage.formats import read_flags, run_folder
from jaxrl_llm.tasks.text import for_held_out

_GRADING = (*settings.names(Grading), "raw_columns")
GRADING_AND_EPISODES = (*settings.names(Episodes), *_GRADING)
_NO_REWARD_OF_ITS_OWN = ("preferred", "right_sum")  # of given responses, and of the built-in sums


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A run's settings, and its command's flags, which are None if Python started it."""

    model: str
    settings: Mapping[str, Any]
    flags: Mapping[str, Any] | None

    @classmethod
    def of(cls, model: str) -> "TrainedRun | None":
        stored = run_settings(model)
        return cls(model, stored, read_flags(run_folder(model))) if stored else None

    def _require(self, is_known: Any, what: str, flag: str) -> None:
        require(
            is_known,
            f"{self.model} was trained from Python with {what}, and does not say where that is. "
            f"Give {flag} FILE.py:NAME, or add --no-inherit to evaluate it in another way.",
        )

    def grading(self, has_rewards: bool) -> dict[str, Any]:
        """The flags that grade as the run did, for a command that `has_rewards` or has none."""
        if self.flags is not None:
            return {name: self.flags[name] for name in _GRADING if name in self.flags}
        if has_rewards:
            return {}
        implied = (*_NO_REWARD_OF_ITS_OWN, self.settings.get("environment"))
        names = [name for name in self.settings["rewards"] if name not in implied]
        own = [name for name in names if name not in rewards.__all__]
        is_plain = not (own or any(self.settings.get("reward_settings", ())))
        self._require(is_plain, f"the reward {', '.join(own or names)}", "--reward")
        return {"reward": [x.replace("_", "-") for x in names]} if names else {}

    def episodes(self, names: list[str], has_own: bool) -> dict[str, Any]:
        """Those of the flags `names` that give the run's tools and environment."""
        if self.flags is not None:
            return {name: self.flags[name] for name in names if name in self.flags}
        environment, tools = self.settings.get("environment"), self.settings.get("tools")
        if environment and "env" in names:
            self._require(has_own, f"the environment {environment}", "--env")
        elif tools and not environment:
            self._require(has_own, f"the tool {', '.join(tools)}", "--tools")
        return {}

    def limit_applies(self, to_its_own_data: bool) -> bool:
        """Whether to take its `max_new_tokens`. One that nobody set suits only its own data."""
        if to_its_own_data and not (self.settings.get("offline") and self._has_no_reward):
            return True
        if self.flags is None:
            return not self.settings.get("fitted_limit")
        return "max_new_tokens" in self.flags

    @property
    def _has_no_reward(self) -> bool:
        return bool(self.settings["rewards"] == ["preferred"])

    def _task(self, changed: Mapping[str, Any]) -> tasks.TextTask:
        """The run's task, with some of its flags `changed`."""
        known = settings.names(Train)
        given: dict[str, Any] = {k: x for k, x in (self.flags or {}).items() if k in known}
        given |= {name: self.settings.get(name) for name in ("system", "instruction")}
        flags, resuming = (
            Train(**given | {**changed}),
            StoredJob.at(run_folder(self.model)).has_steps,
        )
        task = inputs.task(flags, [inputs.method(flags)], resuming)
        found: tasks.TextTask = earlier_rows.restored(task, self.settings, Progress())
        return found

    def held_out(self, grading: Mapping[str, Any]) -> tasks.TextTask:
        """A task of the problems that the run held out, with these flags in place of the run's."""
        require(
            self.flags is not None or self.settings["task"] == "arithmetic",
            f"{self.model} was trained from Python, and does not name its data. Give --data.",
        )
        task = with_its_rows = self._task(grading)
        if task.describe()["data"] != self.settings["data"]:  # other rewards may keep other rows
            with_its_rows = self._task({k: x for k, x in grading.items() if k.startswith("judge")})
        require(with_its_rows.held_out, f"{self.model} held out no problems. Give --data.")
        require(
            with_its_rows.describe()["data"] == self.settings["data"],
            f"The data of {self.model} has changed, so the problems that it held out are not "
            "known. Restore the data, or give --data.",
        )
        rows, chat = with_its_rows.held_out, for_held_out(with_its_rows).chat
        if with_its_rows.chat != self.settings["chat"]:  # an earlier release inherited it
            chat = self.settings["chat"]
        return dataclasses.replace(task, rows=rows, held_out=(), chat=chat, data_weights=None)
