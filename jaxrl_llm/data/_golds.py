"""The gold answer as text, however a data set stores it."""

import json
import re
from decimal import Decimal
from typing import Any

from jaxrl_llm.rewards._reading import marked_answer


def marked(text: Any) -> str | None:
    """The last box of a worked solution, or what follows GSM8K's `####`. None if it has neither."""
    if not isinstance(text, str):
        return None
    if re.search(r"\\(boxed|fbox)(?![a-zA-Z])", text):
        return marked_answer(text) or ""
    final = re.search(r"####([^#\n]*)\s*\Z", text) if "####" in text else None
    return final and re.sub(r"(?<=\d),(?=\d{3}\b)", "", final[1].strip())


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
