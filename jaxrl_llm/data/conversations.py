"""Conversations in the forms that data sets use, as messages that a chat template takes."""

import contextlib
import contextvars
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxrl_llm.data.cells import flag, fold, from_json
from jaxrl_llm.errors import InputError, require

Message: TypeAlias = dict[str, Any]

SHAPE = 'must be text or a list of {"role": ..., "content": ...} messages'
_CALLERS = ("function_call", "tool_call")  # roles whose content is a tool call, in JSON
_SYNONYMS = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bing", "bard", "model", "bot", "chatbot", "ai", *_CALLERS),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLES = {name: role for role, names in _SYNONYMS.items() for name in (role, *names)}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TRAINED = (
    *("loss", "weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "compute_loss"),
    *("train", "training", "trainable", "train_on_turn"),
)
_EARLIER_TRAINED = ("loss", "weight", "loss_mask", "train", "training", "trainable")
_is_earlier = contextvars.ContextVar("is_earlier", default=False)


@contextlib.contextmanager
def as_in_earlier_releases() -> Iterator[None]:
    """Meanwhile join no turns and read fewer marks, to get back the rows of a stored run."""
    token = _is_earlier.set(True)
    try:
        yield
    finally:
        _is_earlier.reset(token)


class Dropped(Exception):
    """A row that cannot be used. The message is the reason it is counted under."""


class Reply(NamedTuple):
    """A response to train on: its text, with any trace, and the tools that it calls."""

    text: str = ""
    tool_calls: Sequence[Message] = ()

    @classmethod
    def of(cls, message: Message) -> "Reply":
        """An assistant's message. Any reasoning that is stored beside it becomes its trace."""
        text = message["content"]
        thoughts = [message[name] for name in _REASONING if isinstance(message.get(name), str)]
        if thought := next(filter(None, thoughts), None):
            text = f"<think>\n{thought}\n</think>\n\n{text}"
        return cls(text, message.get("tool_calls") or ())

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.tool_calls)

    def columns(self, name: str) -> dict[str, Any]:
        """The reply as a row holds it."""
        if self.tool_calls:
            return {name: self.text, f"{name}_tool_calls": self.tool_calls}
        return {name: self.text}


def _in_part(part: Mapping[str, Any]) -> Any:
    """What a part of a turn's content holds, or 0 if that is under no known name."""
    found = [part[x] for x in ("text", "content", "value", str(part.get("type"))) if x in part]
    return next((x for x in found if x is not None), None) if found else 0


def _content(value: Any, column: str) -> str:
    """A turn's text, which may be null or in parts."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list | tuple):
        return "".join(_content(part, column) for part in value)
    is_text = isinstance(value, Mapping) and (value.get("type") or "text") in _TEXT_PARTS
    if is_text and isinstance(inner := _in_part(value), str | list | tuple | Mapping | None):
        return _content(inner, column)
    raise InputError(f"{column} {SHAPE} with only text as content, but one holds {value!r:.60}")


def _parts_apart(turn: Mapping[str, Any], column: str) -> Mapping[str, Any]:
    """The turn, with any reasoning and calls moved out of the parts of its content."""
    if not isinstance(turn.get("content"), list | tuple):
        return turn
    words, thoughts, calls = [], [], []
    for part in turn["content"]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in _REASONING and _in_part(part) != 0:
            thoughts.append(_content(_in_part(part), column))
        elif kind in _CALLERS and (called := _tool_calls(_in_part(part) or part)):
            calls += called
        else:
            words.append(part)
    apart = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {**turn, "content": words} | {name: x for name, x in apart.items() if x}


def _tool_calls(value: Any) -> list[Message] | None:
    """Calls in transformers' form, whose arguments are an object. None if these are not calls."""
    value, calls = from_json(value), []
    for call in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(call, Mapping):
            return None
        function = call.get("function") or call
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            return None
        arguments = from_json(function.get("arguments") or function.get("parameters") or {})
        called = {"name": function["name"], "arguments": arguments}
        known = {"id": call["id"]} if call.get("id") else {}
        calls.append(known | {"type": "function", "function": called})
    return calls


def is_masked(turn: Mapping[str, Any]) -> bool:
    """Whether the data says not to train on a turn."""
    if _is_earlier.get():
        return any(flag(turn.get(name)) is False for name in _EARLIER_TRAINED)
    marks = {fold(str(name)): value for name, value in turn.items()}
    if "masked" in marks and flag(marks["masked"]):
        return True
    return any(flag(value) is False for name, value in marks.items() if name in _TRAINED)


def _from_sharegpt(turn: Mapping[str, Any]) -> Message:
    kept = (*_REASONING, "tool_calls", "function_call")
    message = {"role": turn["from"]} | {name: turn[name] for name in kept if turn.get(name)}
    if "value" in turn:
        message["content"] = turn["value"]
    if is_masked(turn) and _ROLES.get(str(turn["from"]).lower()) == "assistant":
        message["loss"] = False
    return message


def _message(given: Any, column: str) -> Message:
    turn = given if isinstance(given, Mapping) else {}
    if "from" in turn and turn.get("role") is None:
        turn = _from_sharegpt(turn)
    turn = _parts_apart(turn, column)
    calls = turn.get("tool_calls") or turn.get("function_call")
    if not (isinstance(turn.get("role"), str) and ("content" in turn or calls)):
        raise InputError(f"{column} {SHAPE}, but it holds {given!r:.60}")
    speaker = turn["role"].strip().lower()
    if speaker not in _ROLES:
        raise InputError(
            f"{column} has a turn with the role {turn['role']!r:.40}, which must be system, user, "
            "assistant or tool"
        )
    message = {name: value for name, value in turn.items() if value is not None}
    message |= {"role": _ROLES[speaker], "content": _content(turn.get("content"), column)}
    if calls:
        message.pop("function_call", None)
        message["tool_calls"] = _tool_calls(calls)
        require(
            message["tool_calls"] is not None,
            f"{column} has tool calls that lack a function's name: {calls!r:.60}",
        )
    elif speaker in _CALLERS and (calls := _tool_calls(message["content"])):
        message |= {"content": "", "tool_calls": calls}
    return message


def _are_one_turn(first: Message, second: Message) -> bool:
    names = {x["name"] for x in (first, second) if isinstance(x.get("name"), str)}
    both_reply = first["role"] == second["role"] == "assistant"
    return both_reply and is_masked(first) == is_masked(second) and len(names) < 2


def _as_one_turn(first: Message, second: Message) -> Message:
    """Two of the assistant's messages as one: any reasoning, then the words, then the calls."""
    thoughts, words = [], []
    for message in (first, second):
        thought, closing, said = Reply.of(message).text.rpartition("</think>")
        thoughts.append(thought.strip().removeprefix("<think>").strip())
        words.append(said.lstrip("\n") if closing else said)
    turn = {name: x for name, x in (first | second).items() if name not in _REASONING}
    turn["content"] = "\n\n".join(x for x in words if x.strip())
    if thought := "\n\n".join(filter(None, thoughts)):
        turn["content"] = f"<think>\n{thought}\n</think>\n\n{turn['content']}"
    if calls := [call for x in (first, second) for call in x.get("tool_calls") or ()]:
        turn["tool_calls"] = calls
    return turn


def messages(turns: Sequence[Any], column: str) -> list[Message]:
    """The turns, each with one of the four roles and with text as its content.

    Some data sets store a reply's words and each of its calls as messages of their own. The model
    writes those in one turn, so they are joined.
    """
    found: list[Message] = []
    for turn in turns:
        message = _message(turn, column)
        if found and not _is_earlier.get() and _are_one_turn(found[-1], message):
            message = _as_one_turn(found.pop(), message)
        found.append(message)
    return found


def parse(value: Any, column: str) -> Any:
    """A column's value as text or as messages."""
    if value is None or isinstance(value, str):
        if value and re.match(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""", value):
            raise InputError(f"{column} holds messages written out as text, not as a JSON list")
        return value or ""
    return messages(value if isinstance(value, list) else [value], column)


def history(value: Any) -> list[Message]:
    """Earlier turns, from messages or Alpaca's [question, reply] pairs. Empty for anything else."""
    value, turns = from_json(value), []
    for item in value if isinstance(value, list) else []:
        if isinstance(item, list) and [type(x) for x in item] == [str, str]:
            turns += [*as_messages(item[0]), {"role": "assistant", "content": item[1]}]
        elif isinstance(item, dict) and ("role" in item or "from" in item):
            turns.append(_message(item, "history"))
        else:
            return []
    return turns


def as_messages(prompt: Any) -> list[Message]:
    """A text prompt as a user's message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def problem_id(prompt: Any) -> str:
    """A name for a problem that is the same in any file, as text or as a user's message."""
    turns = [turn["content"] for turn in prompt] if isinstance(prompt, list | tuple) else [prompt]
    return hashlib.sha256(json.dumps([str(x).strip() for x in turns]).encode()).hexdigest()[:12]


def is_empty(prompt: Any) -> bool:
    """Whether nothing is asked. A system message alone asks nothing."""
    return not any(m["content"].strip() for m in as_messages(prompt) if m["role"] != "system")


def ends_masked(value: Any) -> bool:
    """Whether these are messages that end in a reply which is not to be trained on."""
    last = value[-1] if isinstance(value, list) and value else None
    return last is not None and last["role"] == "assistant" and is_masked(last)


def until_last_trained(turns: list[Message]) -> list[Message]:
    """The turns up to the last reply that may be trained on, or all of them if there is none."""
    ends = [i for i, x in enumerate(turns, 1) if x["role"] == "assistant" and not is_masked(x)]
    return turns[: ends[-1]] if ends else turns


def repeats(turns: list[Message], prompt: Any) -> bool:
    """Whether the turns say the prompt again. A text prompt may be one turn, or all of them."""
    said = [x["content"].strip() for x in turns if x["role"] != "system"]
    if isinstance(prompt, str):
        asked = [x["content"] for x in turns if x["role"] == "user"]
        written_out = asked and all(text in prompt for text in said)
        return bool(written_out) or any(prompt.strip() in text for text in asked)
    wanted = [x["content"].strip() for x in prompt if x["role"] != "system"]
    return any(said[start : start + len(wanted)] == wanted for start in range(len(said) + 1))


def split(prompt: Any, response: Any) -> tuple[Any, Reply]:
    """The prompt and the final reply, where `response` may repeat or continue the conversation."""
    if isinstance(response, str):
        return prompt, Reply(response)
    if not response or response[-1]["role"] != "assistant":
        return prompt, Reply()
    *before, last = response
    given = as_messages(prompt) if prompt else []
    if not (before and repeats(before, prompt)):
        before = given + before
    elif given and given[0]["role"] == "system" != before[0]["role"]:
        before = [given[0], *before]
    return before, Reply.of(last)
