"""A reward that is tens of times larger than a right answer's, to train on beside that one."""

from typing import Any


def characters(prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
    return [float(len(text)) for text in completions]
