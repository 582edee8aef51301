"""The gold answer as text, however a data set stores it."""

import functools
import json
from decimal import Decimal
from typing import Any

from jaxrl_llm.rewards.final_answers import marked_gold

_marked_gold = functools.lru_cache(maxsize=16)(marked_gold)  # one row is asked several times


def marked(text: Any) -> str | None:
    """The answer in a worked solution's last box, tags or closing label. None if it has none."""
    return _marked_gold(text) if isinstance(text, str) else None


def gold(value: Any) -> str:
    """Empty if there is none. A list's parts are joined by commas, and a struct becomes JSON."""
    if value is None or value != value:
        return ""
    if isinstance(value, dict):
        given = {name: x for name, x in value.items() if x is not None}
        return json.dumps(given, default=str) if len(given) > 1 else gold([*given.values()])
    if isinstance(value, list):
        return ", ".join(filter(None, map(gold, value)))
    if isinstance(value, float):
        return f"{Decimal(repr(value)).normalize():f}"
    final = marked(value)
    return str(value).strip() if final is None else final
