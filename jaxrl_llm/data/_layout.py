"""Work out which column is which from the first records, and give every record one shape."""

import functools
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl_llm.data import _golds, _translation, _turns
from jaxrl_llm.errors import InputError, require

_QUESTIONS = ("question", "problem", "instruction", "query")
_DIALOGUES = ("messages", "conversations")
_ANSWERS = ("answer", "final_answer", "expected_answer", "ground_truth", "gold")
_COMPLETIONS = ("completion", "prediction", "response", "output")
_OTHERS = (
    *("prompt", "input", "system", "solution", "rubrics", "reward_model", "chosen", "rejected"),
    *("output_1", "output_2", "preference", "translation", "source", "reference"),
)
_FOOTER = re.compile(r"(?i)(grand )?totals?:?|```")
_KNOWN = frozenset(_QUESTIONS + _DIALOGUES + _ANSWERS + _COMPLETIONS + _OTHERS)


class NoPrompts(InputError):
    """The data has completions and gold answers but no prompts."""


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A column's name without regard to letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def is_column(name: str, *named: str | None) -> bool:
    """Whether this is a column that has a meaning here, or one that the user `named`."""
    return fold(name) in _KNOWN or fold(name) in [fold(x) for x in named if x]


def tidy(record: dict[str, Any]) -> dict[str, Any]:
    """The record with known columns in their usual spelling, and None for NaN."""
    row = {(fold(k) if fold(k) in _KNOWN else k): x if x == x else None for k, x in record.items()}
    if len(row) < len(record):
        names = [fold(name) for name in record]
        raise InputError(f"it has the column {max(names, key=names.count)} twice")
    return row


def _get(row: Any, column: str | None) -> Any:
    """A column's value. Dots reach into structs."""
    if column is None or column in row:
        return row.get(column)
    for part in column.split("."):
        row = row.get(part) if isinstance(row, dict) else None
    return row


class Layout:
    """The roles of a source's columns. Calling it on a record gives the row."""

    def __init__(
        self,
        name: str,
        head: Sequence[dict[str, Any]],
        prompt_column: str | None,
        answer_column: str | None,
        completion_column: str | None,
        language: str | None,
        chat: bool,
        for_grading: bool,
    ) -> None:
        self._head, self._for_grading = head, for_grading
        self._columns = list(dict.fromkeys(column for row in head for column in row))
        self._has = f"{name} has the columns {', '.join(self._columns) or '(none)'}"
        self.notes: list[str] = []
        self._language = language and _translation.code(language)
        self._reference = self._language if self._language in self._columns else "reference"
        self._prompt = self._named(prompt_column)
        sides = next((x for row in head if isinstance(x := row.get("translation"), dict)), None)
        if sides and not self._prompt:
            source, self._language = _translation.direction(list(sides), language)
            self._prompt, self._reference = (f"translation.{x}" for x in (source, self._language))
            self.notes.append(f"Translating {source} into {self._language}. --language chooses.")
        self._prompt = self._prompt or self._find_prompt()
        self._answer = self._find_answer() if answer_column is None else self._named(answer_column)
        self._completion = self._named(completion_column) or self._find_completion()
        self._voted = {"output_1", "output_2", "preference"} <= set(self._columns)
        self._pairs = self._voted or bool(self._present(["chosen", "rejected"]))
        chat = chat or all(isinstance(row.get("prompt"), list) for row in head)
        self.chat = chat or bool(self._language) or self._prompt not in ("prompt", None)
        self._check()

    def _present(self, names: Sequence[str]) -> list[str]:
        return [x for x in names if any(_get(row, x) not in (None, "") for row in self._head)]

    def _named(self, wanted: str | None) -> str | None:
        if not wanted:
            return None
        found = self._present([wanted]) or [x for x in self._columns if fold(x) == fold(wanted)]
        require(found, f"{self._has}, and no {wanted}. Name one of those.")
        return found[0]

    def _only(self, names: Sequence[str], role: str, read: Callable[[Any], str]) -> str | None:
        """The column among `names` that plays `role`. There may be several only if they agree."""
        found = self._present(names)
        require(
            all(len({read(_get(row, x) or "") for x in found} - {""}) < 2 for row in self._head),
            f"{self._has}, and the {role} could be {' or '.join(found)}, which differ. "
            f"Choose with --{role}-column.",
        )
        return next(iter(found), None)

    def _find_prompt(self) -> str | None:
        if self._present(["prompt"]):
            return "prompt"
        others = (*_DIALOGUES, *["source"] * bool(self._language), "input")
        question = self._only(_QUESTIONS, "prompt", lambda x: str(x).strip())
        empty = [x for x in ("prompt", *_QUESTIONS) if x in self._columns]
        return question or next(iter(self._present(others) + empty), None)

    def _find_answer(self) -> str | None:
        column = self._only((*_ANSWERS, "reward_model.ground_truth"), "answer", _golds.gold)
        solutions = [str(x) for row in self._head if (x := row.get("solution")) is not None]
        bare = any(solutions) and statistics.median(map(len, solutions)) <= 30
        marked = any(_golds.marked(text) for text in solutions)
        return column or ("solution" if bare and not marked else None)

    def _find_completion(self) -> str | None:
        """An `output` or `response` that is a list or a struct is left to the user's reward."""
        nested = {k for row in self._head for k, x in row.items() if isinstance(x, list | dict)}
        found = self._present(_COMPLETIONS) + [x for x in _COMPLETIONS if x in self._columns]
        found = [x for x in dict.fromkeys(found) if x == "completion" or x not in nested]
        if self._for_grading and found[:1] != ["completion"]:
            self._only(found, "completion", str)
        return next(iter(found), None)

    def _check(self) -> None:
        if self._for_grading:
            require(self._completion, f"{self._has}. Each row needs one text, as completion.")
        elif not (self._prompt or self._pairs):
            raise (NoPrompts if self._completion and self._answer else InputError)(
                f"{self._has}, and none is known to hold prompts. Name one with --prompt-column. "
                "A table's first line must name its columns."
            )

    def _gold(self, row: dict[str, Any]) -> dict[str, Any]:
        given = _get(row, self._answer or "answer")
        answer = _golds.gold(given)
        if not (answer or self._answer):
            answer = _golds.marked(row.get("solution")) or ""
        worked = _golds.marked(given) is not None and not row.get("solution")
        return ({"answer": answer} if answer else {}) | ({"solution": given} if worked else {})

    def _exchange(self, row: dict[str, Any]) -> dict[str, Any]:
        """The prompt, and any responses to it."""
        prompt = _turns.parse(_get(row, self._prompt), self._prompt or "prompt")
        extra = self._prompt == "instruction" and str(row.get("input") or "").strip()
        if extra and isinstance(prompt, str):
            prompt = f"{prompt}\n\n{row['input']}"
        if self._language:
            return _translation.columns(prompt, _get(row, self._reference), self._language)
        if self._pairs and not self._for_grading:
            row = _turns.by_vote(row, _golds.gold(row.get("preference"))) if self._voted else row
            found = _turns.pair(prompt, row, implicit=self._prompt is None)
            return dict(zip(("prompt", "chosen", "rejected"), found, strict=True))
        response = row.get(self._completion or "completion")
        response = _golds.gold(response) if isinstance(response, int | float) else response
        if self._prompt in _DIALOGUES and not response and isinstance(prompt, list):
            prompt, completion = _turns.split(prompt, prompt)
        elif self._for_grading and isinstance(response, str):  # a model may write anything
            completion = response
        else:
            prompt, completion = _turns.split(prompt, _turns.parse(response, "completion"))
        wanted = self._for_grading or (completion.strip() and row.get("label") is not False)  # KTO
        return {"prompt": prompt} | ({"completion": completion} if wanted else {})

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        row = self._exchange(record)
        if isinstance(row["prompt"], str) and _FOOTER.fullmatch(row["prompt"].strip()):
            raise _turns.Dropped("a table's footer for a prompt")
        if _turns.is_empty(row["prompt"]):
            if not self._for_grading:
                raise _turns.Dropped("an empty prompt")
            del row["prompt"]
        elif record.get("system") and (self.chat or isinstance(row["prompt"], list)):
            messages = _turns.as_messages(row["prompt"])
            if messages[0]["role"] != "system":
                row["prompt"] = [{"role": "system", "content": str(record["system"])}, *messages]
        row |= self._gold(record)
        if rubrics := _get(record, "reward_model.rubrics"):
            row["rubrics"] = rubrics
        used = (self._prompt, "prompt", "answer", "completion")
        return row | {k: x for k, x in record.items() if k not in row and k not in used}
