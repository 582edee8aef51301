"""Read a JSON Lines file of prompts into a task."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.rewards import math
from jaxrl_llm.rewards.calling import RewardFunction
from jaxrl_llm.tasks.text import Row, TextTask, prompt_problem

_PROMPT_COLUMNS = ("prompt", "question", "problem")
_EXAMPLE = 'Each line must be one JSON object, such as {"question": "1 + 1?", "answer": "2"}.'


def _objects(path: Path) -> dict[int, dict[str, Any]]:
    """The file's objects by line number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as JSON Lines in UTF-8.") from None
    objects = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            objects[number] = json.loads(line)
        except json.JSONDecodeError as error:
            place = f"{path}, line {number}, column {error.colno}"
            raise InputError(f"{place}: {error.msg}. {_EXAMPLE}") from None
        require(isinstance(objects[number], dict), f"{path}, line {number}: {_EXAMPLE}")
    require(objects, f"{path} is empty. {_EXAMPLE}")
    return objects


def _gold(answer: Any) -> dict[str, Any]:
    """An answer's columns. GSM8K's gold follows `####`, and what precedes it is the solution."""
    if answer is None or not str(answer).strip():
        return {}
    if not isinstance(answer, str) or "####" not in answer:
        return {"answer": answer}
    final = answer.rpartition("####")[2].strip()
    return {"answer": re.sub(r"(?<=\d),(?=\d{3}\b)", "", final), "solution": answer}


def _rows(path: Path) -> tuple[list[Row], str]:
    """The rows, with columns `prompt` and `answer`, and the column that the prompts came from."""
    objects = _objects(path)
    known = {name: name.strip().lower() for row in objects.values() for name in row}
    column = next((name for name in _PROMPT_COLUMNS if name in known.values()), "")
    require(
        column,
        f"{path} has no prompt column: it has {', '.join(known) or 'no columns'}. "
        f"Name the prompts' column one of: {', '.join(_PROMPT_COLUMNS)}.",
    )
    renamed = {column: "prompt", "answer": "answer"}
    rows: list[Row] = []
    for number, original in objects.items():
        row = {renamed.get(known[name], name): value for name, value in original.items()}
        twice = column if sum(known[name] == column for name in original) > 1 else "answer"
        require(len(row) == len(original), f"{path}, line {number} has {twice} twice. Keep one.")
        problem = prompt_problem(row["prompt"]) if "prompt" in row else "is missing"
        require(not problem, f"{path}, line {number}: {column} {problem}. Fix or remove the line.")
        if "answer" in row:
            gold = _gold(row.pop("answer"))
            row = gold | row
        rows.append(row)
    return rows, column


def from_file(
    path: str | Path,
    rewards: Sequence[RewardFunction] = (math,),
    *,
    monitors: Sequence[RewardFunction] = (),
    held_out: str | Path | None = None,
    chat: bool | None = None,
    system: str | None = None,
) -> TextTask:
    """A task from JSON Lines with a `prompt`, `question` or `problem`, and perhaps an `answer`.

    Unless `chat` says otherwise, text under `prompt` is used as it is, as in TRL, and a `question`
    or `problem` becomes a user's message. `held_out` is a second file. See `TextTask` for the rest.
    """
    rows, column = _rows(Path(path).expanduser())
    return TextTask(
        rows,
        rewards,
        monitors=monitors,
        held_out=_rows(Path(held_out).expanduser())[0] if held_out else (),
        chat=column != "prompt" if chat is None else chat,
        system=system,
        name=Path(path).name,
    )
