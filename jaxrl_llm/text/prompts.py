"""What a prompt itself says about its reply, which needs no tokenizer to tell."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jaxrl_llm.text import think_tags
from jaxrl_llm.text.think_tags import CLOSE, OPEN

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
"""Plain text, or a conversation of `{"role": ..., "content": ...}` messages."""


def is_prefilled(prompt: Prompt) -> bool:
    """Whether a conversation ends with the start of the reply. A call to a tool ends its turn."""
    if isinstance(prompt, str):
        return False
    return prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")


def written_tag(prompt: Prompt) -> str | None:
    """Whether the prompt's own text has opened the reply's trace (`OPEN`) or closed it (`CLOSE`).

    It is None if the text does neither. Tags that the chat template adds are not considered.
    """
    if isinstance(prompt, str):
        return OPEN if think_tags.is_left_open(prompt) else None
    prefill = prompt[-1]["content"] if is_prefilled(prompt) else ""
    tags = re.findall(f"{OPEN}|{CLOSE}", str(prefill))
    return str(tags[-1]) if tags else None
