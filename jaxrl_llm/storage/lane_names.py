"""How a part of a sweep is written: `SWEEP:lr=0.1,seed=0`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.errors import require

BEST = "best"
"""`SWEEP:best` is the best lane of the best setting, whose name is in `BEST_FILE`."""
BEST_FILE = "best.txt"
_NAMED = re.compile(rf"(.+):({BEST}|\s*[\w-]+\s*=[^:/]*)((?:/[^:]*)?)", re.DOTALL)


def spelled(value: Any) -> str:
    """An axis's value as it stands in a name."""
    text = json.dumps(value, separators=(",", ":")) if isinstance(value, list) else str(value)
    return re.sub("[:/]", "-", text)


def name_of(place: Mapping[str, Any]) -> str:
    return ",".join(f"{axis}={spelled(value)}" for axis, value in place.items())


def split(text: str) -> tuple[str, str, str] | None:
    """The sweep, the lane and any path within it, if `text` is `SWEEP:LANE` or `SWEEP:LANE/...`."""
    found = _NAMED.fullmatch(text)
    return (found[1], found[2], found[3].strip("/")) if found else None


def parsed(name: str) -> dict[str, str]:
    """The text of each value in `AXIS=VALUE,...`, by its axis. A list in brackets is one value."""
    values: dict[str, str] = {}
    for part in re.findall(r"(?:\[[^]]*\]|[^,])+", name):
        axis, equals, value = part.partition("=")
        axis = axis.strip().replace("-", "_")
        require(equals and axis not in values, f"Write {name!r} as AXIS=VALUE,... for each axis.")
        values[axis] = value.strip()
    return values


def matches(value: Any, text: str) -> bool:
    """Whether a user who wrote `text` meant `value`, as with 1e-3 for 0.001."""

    def read(text: str) -> Any:
        text = text.lower().replace("_", "-")
        try:
            return json.loads(text) if text.startswith("[") else float(text)
        except ValueError:
            return text

    return bool(read(spelled(value)) == read(text))
