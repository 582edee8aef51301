"""The section and the order in which a page shows each metric."""

from typing import Any

_FIRST = ("reward", "margin", "preferred", "length", "truncated", "tied_groups", "entropy", "loss")
SPEED = "/speed"  # no prefix has a slash
IN_PARTS = {"source": "{}", "collect": "Engine call {}"}  # metrics named PREFIX/PART/NAME


def place(name: str, prefixes: set[str]) -> tuple[str, str]:
    """The section of a metric, and the heading of its part if that section has parts."""
    prefix, _, rest = name.partition("/")
    if prefix == "usage" or (prefix not in prefixes and "second" in name):
        return SPEED, ""
    if prefix in IN_PARTS and "/" in rest:
        return prefix, IN_PARTS[prefix].format(rest.partition("/")[0])
    return prefix if prefix in prefixes else "", ""


def in_order(name: str) -> tuple[Any, ...]:
    """Sorts the main metrics first, and then by name, with `collect/2` before `collect/10`."""
    prefix, _, rest = name.partition("/")
    part, _, own = rest.partition("/") if prefix in IN_PARTS else ("", "", name)
    first = _FIRST.index(own) if own in _FIRST else len(_FIRST)
    part = part.zfill(9) if part.isdecimal() else part
    return part, first, not name.endswith("/mean"), name.count("/"), name
