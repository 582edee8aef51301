"""Numbers, messages and other values as the report writes them. The template escapes the result."""

import json
import math
from typing import Any

_CHARACTERS = 3000
_CONTROLS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}
_CONTROLS |= {0x202D: 0xFFFD, 0x202E: 0xFFFD}  # these would reorder the text that follows


def number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "missing"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def text(content: Any, characters: int = _CHARACTERS) -> str:
    """Text, messages or any JSON value, without its middle if it is long."""
    if isinstance(content, list) and content and all(isinstance(m, dict) for m in content):
        role = "{}: " if len(content) > 1 else ""
        content = "\n\n".join(f"{role.format(m.get('role'))}{m.get('content', m)}" for m in content)
    whole = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    if (extra := len(whole) - characters) > 0:
        half = characters // 2
        whole = f"{whole[:half]}\n[… {extra:,} characters left out …]\n{whole[-half:]}"
    return whole.translate(_CONTROLS)


def turns(completion: Any) -> list[tuple[str, str]]:
    """The role and the text of each turn, with its tool calls. A lone reply needs no role."""
    messages = completion if isinstance(completion, list) else []
    if not (messages and all(isinstance(x, dict) for x in messages)):
        return [("", text(completion))]
    found = []
    for message in messages:
        parts = [message.get("content", message), *(message.get("tool_calls") or ())]
        role = text(message.get("role")) if len(messages) > 1 else ""
        calls = (x.get("function", x) if isinstance(x, dict) else x for x in parts if x)
        found.append((role, "\n".join(map(text, calls))))
    return found
