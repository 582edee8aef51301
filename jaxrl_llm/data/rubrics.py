"""Split a rubric that is written as text, as OpenRubrics' are, into criteria for the judge."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_llm import _by_name
from jaxrl_llm.data.cells import column, from_json
from jaxrl_llm.rewards import calling

NOTE = (
    "Rubrics written as text are split into their listed criteria. These count equally, except "
    "that those tagged [Principle] together weigh as much as the others together."
)
# An item starts a line, or follows a tag such as [Hard Rule] at the end of the one before.
_NUMBER = re.compile(r"(?m)(?:^ ?|(?<=[A-Za-z]\]) +)\d+[.)]\s+")
_BULLET = re.compile(r"(?m)^[-*•]\s+")


def _weighted(criteria: list[str]) -> list[dict[str, Any]]:
    """As in BPCO's code, the score is the mean of the shares of principles and of rules met."""
    are_principles = ["[principle]" in criterion.lower() for criterion in criteria]
    return [
        {"criterion": criterion, "points": are_principles.count(not is_principle) or 1}
        for criterion, is_principle in zip(criteria, are_principles, strict=True)
    ]


def _criteria(text: str) -> list[Any]:
    """Any words before the first item lead into each one. Text with no list is one criterion."""
    if isinstance(listed := from_json(text), list):
        return listed
    text = textwrap.dedent(text)
    # The kind of marker that comes first lists the criteria. The other lists their details.
    lead, *items = min(_NUMBER.split(text), _BULLET.split(text), key=lambda parts: len(parts[0]))
    whole = [f"{lead.strip()} {item}".strip() for item in items if item.strip()] or [text.strip()]
    return _weighted([criterion for criterion in whole if criterion])


def _with_criteria(row: Mapping[str, Any]) -> Mapping[str, Any]:
    own = row.get("rubrics")
    if isinstance(own, str):
        original = {**row.get(calling.ORIGINAL, {}), "rubrics": own}
        return {**row, "rubrics": _criteria(own), calling.ORIGINAL: original}
    if own is None and isinstance(text := column(row, "rubric"), str):
        return {**row, "rubrics": _criteria(text)}
    return row


def for_rewards(
    rows: Sequence[Mapping[str, Any]], functions: Sequence[calling.RewardFunction]
) -> Sequence[Mapping[str, Any]]:
    """Rows with a list under `rubrics` if the built-in reward reads it, or else `rows` itself."""
    built_in = [x for x in functions if callable(x) and calling.settings_of(x) is not None]
    if not any("rubrics" in _by_name.parameters(function) for function in built_in):
        return rows
    split = [_with_criteria(row) for row in rows]
    return rows if all(a is b for a, b in zip(split, rows, strict=True)) else split
