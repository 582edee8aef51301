"""What a row's other columns mean for the model, and which of them it never sees."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jaxrl_llm.data import _golds, pairing
from jaxrl_llm.data.cells import column, flag, fold, from_json, printable, texts
from jaxrl_llm.rewards.calling import BOOKKEEPING, ORIGINAL

Row: TypeAlias = Mapping[str, Any]

ANSWERS = ("answer", "final_answer", "expected_answer", "ground_truth", "gold")
RESPONSES = ("completion", *pairing.SIDES)
UNSENT = "These columns hold something that is not sent to the model:"
ID = re.compile(r"(?i)(.*_)?(id|idx|index|uu?id)|extra_info|unnamed: 0")
_SENT = ("prompt", *RESPONSES, *(f"{side}_tool_calls" for side in RESPONSES))
_LABELS = ("label", "kto_tag")
_SWITCHES = ("enable_thinking", "thinking")
_FOR_GRADING = frozenset(
    [*ANSWERS, "solution", "reward_model", "rubric", "rubrics", "reference", "preference", "scores"]
    + [name for names in pairing.SCORES for name in names]
    + [f"{side}_finished" for side in RESPONSES]
)


def columns_of(rows: Sequence[Row]) -> list[str]:
    """Every column that some row has, apart from the prompt."""
    return list(dict.fromkeys(name for row in rows for name in row if name != "prompt"))


@functools.lru_cache(maxsize=256)
def _for_the_template(names: tuple[str, ...]) -> list[str]:
    return [x for x in names if fold(str(x)) in (*_SWITCHES, "chat_template_kwargs", "tools")]


def template_options(row: Row) -> dict[str, Any]:
    """What a row passes to the chat template: TRL's `tools` and `chat_template_kwargs`."""
    given = {fold(str(name)): row[name] for name in _for_the_template(tuple(row))}
    if not given:
        return {}
    options: dict[str, Any] = {}
    for name in _SWITCHES:
        if name in given and (thinks := flag(given[name])) is not None:
            options.setdefault("enable_thinking", thinks)
    if isinstance(keywords := from_json(given.get("chat_template_kwargs")), Mapping):
        options |= {name: value for name, value in keywords.items() if value is not None}
    tools = from_json(given.get("tools"))
    if isinstance(tools, list | tuple):
        tools = [from_json(tool) for tool in tools]
        if tools and all(isinstance(tool, Mapping) for tool in tools):
            return options | {"tools": tools}
    return options


def label_column(rows: Sequence[Row]) -> str | None:
    """Find the column that says whether each response is a good one, as in KTO's data.

    Its values must all be true or false, so a column of classes or scores does not count.
    """
    for name in _LABELS:
        labels = [x for row in rows if not _is_blank(x := column(row, name))]
        if labels and all(flag(x) is not None for x in labels):
            return name
    return None


def is_unwanted(row: Row, labels: str | None) -> bool:
    """Whether a row's response is labelled false, in the column `labels` or with JSON's false."""
    return row.get("label") is False or (labels is not None and flag(column(row, labels)) is False)


def _is_setting(name: str, value: Any, row: Row) -> bool:
    """Whether a column is read for something other than its text."""
    if fold(name) in _FOR_GRADING or (name == "language" and "source" in row):
        return True
    if fold(name) in _LABELS:
        return flag(value) is not None and "completion" in (*row, *row.get(ORIGINAL, ()))
    if name == "extra_info":
        return not any(texts(value))
    return bool(ID.fullmatch(name) or template_options({name: value}))


def _is_within(text: str, whole: str) -> bool:
    """Whether `whole` has the text or, if that is JSON, each text inside it."""
    if text.strip() in whole:
        return True
    parsed = from_json(text)
    return parsed is not text and all(_is_within(x, whole) for x in texts(parsed))


def _is_target(value: Any, row: Row) -> bool:
    """Whether the row's answer or completion was taken from this value."""
    if isinstance(value, Mapping):
        return all(_is_target(x, row) for x in value.values())
    parts = value if isinstance(value, list) else [value]
    if not all(isinstance(x, str | int | float) for x in parts):
        return False
    targets = [row.get(name) for name in ("answer", "completion", "reference")]
    return _golds.gold(value) in [x for x in targets if isinstance(x, str)]


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or (isinstance(value, list | tuple | Mapping) and not value)


def _is_used(name: str, value: Any, row: Row) -> bool:
    if _is_setting(name, value, row) or _is_blank(value):
        return True
    if isinstance(value, str) and value is row.get("prompt"):
        return True
    pieces, sent = list(texts(value)), "\n".join(texts([row[x] for x in _SENT if x in row]))
    return (bool(pieces) and all(_is_within(x, sent) for x in pieces)) or _is_target(value, row)


def unsent(rows: Sequence[Row]) -> list[str]:
    """List the columns that hold something which appears in neither the prompt nor a response.

    The source's original columns are checked too. The check compares the texts themselves, so it
    also finds a column of which only a part was used.
    """
    names: dict[str, None] = {}
    for row in rows:
        others = [(k, x) for k, x in row.items() if k not in _SENT and k not in BOOKKEEPING]
        for name, value in (*others, *row.get(ORIGINAL, {}).items()):
            if name not in names and not _is_used(str(name), value, row):
                names[name] = None
    return list(names)


def unsent_notes(names: Sequence[str]) -> list[str]:
    return [printable(f"{UNSENT} {', '.join(map(str, names))}.")] if names else []
