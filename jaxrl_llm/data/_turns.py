"""Conversations, and the prompt that a pair of responses shares."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.errors import InputError

_ROLES = {"human": "user", "gpt": "assistant"}
_SHAPE = 'must be text or a list of {"role": ..., "content": ...} messages'
_SCORES = ("score_{}", "{}_score", "{}_rating")


class Dropped(Exception):
    """A row that cannot be used. The message is the reason it is counted under."""


def _message(turn: Any, column: str) -> dict[str, Any]:
    if isinstance(turn, dict) and "from" in turn:
        turn = {"role": turn["from"], "content": turn.get("value")}
    if not (
        isinstance(turn, dict) and all(isinstance(turn.get(k), str) for k in ("role", "content"))
    ):
        raise InputError(f"{column} {_SHAPE}, but it holds {turn!r:.60}")
    role = turn["role"].lower()
    return {k: x for k, x in turn.items() if x is not None} | {"role": _ROLES.get(role, role)}


def parse(value: Any, column: str) -> Any:
    """Text, or `{role, content}` messages. ShareGPT's `{from, value}` turns are converted."""
    if value is None or isinstance(value, str):
        if value and re.match(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""", value):
            raise InputError(f"{column} holds messages written out as text, not as a JSON list")
        return value or ""
    return [_message(turn, column) for turn in (value if isinstance(value, list) else [value])]


def as_messages(prompt: Any) -> list[dict[str, Any]]:
    """A text prompt as a user's message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def problem_id(prompt: Any) -> str:
    """A name for a problem that is the same in any file, as text or as a user's message."""
    turns = [turn["content"] for turn in prompt] if isinstance(prompt, list | tuple) else [prompt]
    return hashlib.sha256(json.dumps([str(x).strip() for x in turns]).encode()).hexdigest()[:12]


def is_empty(prompt: Any) -> bool:
    """Whether nothing is asked. A system message alone asks nothing."""
    return not any(m["content"].strip() for m in as_messages(prompt) if m["role"] != "system")


def split(prompt: Any, response: Any) -> tuple[Any, str]:
    """The prompt and the final reply, where `response` may repeat or continue the conversation."""
    if isinstance(response, str) or not response or response[-1]["role"] != "assistant":
        return prompt, response if isinstance(response, str) else ""
    *before, reply = response
    given = as_messages(prompt) if prompt else []
    if not before or before[0]["role"] == "assistant":
        before = given + before
    elif given and given[0]["role"] == "system" != before[0]["role"]:
        before = [given[0], *before]
    thought = reply.get("reasoning_content")
    return before, (f"<think>\n{thought}\n</think>\n\n" if thought else "") + reply["content"]


def _shared(chosen: str, rejected: str) -> str:
    """The common start, up to the last `Assistant:` as in HH-RLHF, or else the last whole word."""
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    found = re.match(r"(?s).*\nAssistant:", common) or re.match(r"(?s).*\S(?=\s)", common)
    return found[0] if found else ""


def by_vote(row: Mapping[str, Any], vote: str) -> dict[str, Any]:
    """AlpacaFarm's two outputs as chosen and rejected."""
    if vote not in ("1", "2"):
        raise Dropped("a preference other than 1 or 2")
    return {"chosen": row.get(f"output_{vote}"), "rejected": row.get(f"output_{3 - int(vote)}")}


def pair(prompt: Any, row: Mapping[str, Any], implicit: bool) -> tuple[Any, str, str]:
    """The prompt, and the chosen and rejected replies. An `implicit` prompt is inside both."""
    (first, chosen), (second, rejected) = (
        split(prompt, parse(row.get(side), side)) for side in ("chosen", "rejected")
    )
    if implicit and first == "" and chosen != rejected:
        first = second = _shared(chosen, rejected)
        chosen, rejected = chosen[len(first) :], rejected[len(first) :]
    scores = [[row.get(x.format(side)) for side in ("chosen", "rejected")] for x in _SCORES]
    if not (chosen.strip() and rejected.strip()):
        raise Dropped("a missing response")
    if first != second:
        raise Dropped("responses to different prompts")
    if chosen == rejected:
        raise Dropped("identical responses")
    if any(a == b and a not in (None, "") for a, b in scores):
        raise Dropped("tied scores")
    return first, chosen, rejected
