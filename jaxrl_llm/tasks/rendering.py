"""Render a row's prompt for the model, and find any text that the chat template leaves out."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.data.cells import count, printable, some
from jaxrl_llm.data.known_columns import RESPONSES, template_options
from jaxrl_llm.errors import InputError
from jaxrl_llm.tasks import instruction
from jaxrl_llm.tasks.text import Row, TextTask
from jaxrl_llm.text.tokenizer import CLOSE, Piece, Prompt, Tokenizer

UNWRITTEN = "tool calls that the model's chat template cannot write"
_TAG = re.compile(r"(</?\w+>)")  # templates cut text at tags such as </think>
_NOT_TEXT = ("role", "content", "tool_calls", "tool_call_id", "id", "type")


def render(task: TextTask, prompt: Prompt, tokenizer: Tokenizer) -> Prompt:
    """A row's prompt as the task sends it, with any instruction and system message."""
    return tokenizer.as_sent(instruction.appended(prompt, task.instruction), task.chat, task.system)


def thinks(row: Row, default: bool) -> bool:
    """Whether the row's prompt leaves room for a trace."""
    return bool(template_options(row).get("enable_thinking", default))


@contextlib.contextmanager
def naming(row: Row) -> Iterator[None]:
    """Put the row's number in front of any error about its text."""
    try:
        yield
    except InputError as error:
        place = f"Row {row['_row']}: " if "_row" in row else ""
        raise InputError(printable(f"{place}{error}")) from None


def piece(
    task: TextTask, row: Row, tokenizer: Tokenizer, thinking: bool, traced: bool | None = None
) -> Piece:
    """A row's prompt as the model reads it. `thinking` and `traced` are as in `Tokenizer.text`."""
    prompt = render(task, row["prompt"], tokenizer)
    with naming(row):
        text = tokenizer.text(prompt, thinking, template_options(row), traced)
    return Piece(text, isinstance(prompt, str))


def encode(rows: Sequence[Row], pieces: Sequence[Piece], tokenizer: Tokenizer) -> list[np.ndarray]:
    """The ids of each row's piece."""
    found, ids = [], tokenizer.each_ids(pieces)
    for row in rows:
        with naming(row):
            found.append(np.array(next(ids), np.int32))
    return found


def response(prompt: Prompt, row: Row, side: str, tokenizer: Tokenizer) -> str | None:
    """A row's own response to `prompt`, with any tool calls. None if those cannot be written."""
    if not (calls := row.get(f"{side}_tool_calls")):
        return str(row[side])
    return None if isinstance(prompt, str) else tokenizer.with_tool_calls(row[side], calls)


class _Marks:
    """Append a unique marker to each piece of text, to see which pieces the template keeps."""

    def __init__(self) -> None:
        self.pieces: list[tuple[str, str]] = []

    def text(self, text: str, kind: str) -> str:
        parts = _TAG.split(text)
        for i in range(0, len(parts), 2):
            if words := parts[i].rstrip():
                mark = f"_piece{len(self.pieces)}_"
                self.pieces.append((kind, mark))
                parts[i] = words + mark + parts[i][len(words) :]
        return "".join(parts)

    def value(self, value: Any, kind: str) -> Any:
        if isinstance(value, Mapping):
            return {k: x if k in _NOT_TEXT else self.value(x, kind) for k, x in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(x, kind) for x in value]
        return self.text(value, kind) if isinstance(value, str) else value

    def function(self, described: Mapping[str, Any], kind: str) -> dict[str, Any]:
        """A tool or a call to one, of which only the name is marked."""
        if isinstance(described.get("function"), Mapping):
            return {**described, "function": self.function(described["function"], kind)}
        return {**described, "name": self.text(str(described.get("name") or "tool"), kind)}

    def turn(self, turn: Mapping[str, Any]) -> dict[str, Any]:
        role, marked = turn["role"], dict(turn)
        trace, close, rest = turn["content"].rpartition(CLOSE)
        before = "earlier reasoning" if role == "assistant" else f"text in {role} turns"
        marked["content"] = self.text(trace, before) + close + self.text(rest, f"{role} turns")
        for name, value in turn.items():
            if name == "tool_calls" and value:
                marked[name] = [self.function(call, "tool calls") for call in value]
            elif name not in _NOT_TEXT and (name, role) != ("name", "tool"):
                is_trace = name in ("reasoning_content", "reasoning", "thinking")
                marked[name] = self.value(value, before if is_trace else f"the turns' {name}")
        return marked


def _left_out(prompt: Prompt, row: Row, tokenizer: Tokenizer, thinking: bool) -> list[str]:
    """The kinds of text in a row that are missing from its rendered prompt."""
    options, marks = template_options(row), _Marks()
    if isinstance(prompt, str):
        return ["tools" if name == "tools" else f"the option {name}" for name in options]
    turns = [marks.turn(turn) for turn in prompt]
    if isinstance(options.get("tools"), list):
        options["tools"] = [marks.function(tool, "tools") for tool in options["tools"]]
    text = tokenizer.text(turns, thinking, options)
    missing = [kind for kind, mark in marks.pieces if mark not in text]
    for name, value in options.items():
        if name == "tools" or (name == "enable_thinking" and tokenizer.writes_traces):
            continue
        if isinstance(value, int | float) and tokenizer.template_names(name):
            continue  # it may change nothing, by being the template's default
        others = {k: x for k, x in options.items() if k != name}
        if tokenizer.text(turns, thinking, others) == text:
            missing.append(f"the option {name}")
    return list(dict.fromkeys(missing))


def _is_all_in(text: str, prompt: Prompt) -> bool:
    """Whether a conversation has only its turns' words, which `text` has whole and in order."""
    if isinstance(prompt, str):
        return False
    for turn in prompt:
        if turn.keys() != {"role", "content"}:
            return False
        if words := turn["content"].strip():
            _, found, text = text.partition(words)
            if not found:
                return False
    return True


def notes(
    task: TextTask,
    rows: Sequence[Row],
    pieces: Sequence[Piece],
    tokenizer: Tokenizer,
    thinking: bool,
) -> list[str]:
    """A sentence for each kind of text that the rows hold and their rendered `pieces` do not."""
    found: dict[str, list[int]] = {}
    for place, (row, rendered) in enumerate(zip(rows, pieces, strict=True), 1):
        prompt = render(task, row["prompt"], tokenizer)
        if _is_all_in(rendered.text, prompt) and not template_options(row):
            continue  # which saves rendering it again with marks
        cause = "The model's chat template leaves out"
        if isinstance(prompt, str):
            cause = "A plain-text prompt, which no chat template sees, leaves out"
        for kind in _left_out(prompt, row, tokenizer, thinks(row, thinking)):
            found.setdefault(f"{cause} {kind}", []).append(row.get("_row", place))
    return [
        printable(f"{what} in {count(len(numbers), 'row')} (row {some(numbers)}).")
        for what, numbers in found.items()
    ]


def response_notes(task: TextTask, rows: Sequence[Row], tokenizer: Tokenizer) -> list[str]:
    """A sentence on the rows whose own responses cannot be trained on with this template."""
    numbers = []
    for place, row in enumerate(rows, 1):
        prompt = render(task, row["prompt"], tokenizer)
        if any(response(prompt, row, side, tokenizer) is None for side in RESPONSES if side in row):
            numbers.append(row.get("_row", place))
    if not numbers:
        return []
    rows_left = count(len(numbers), "row")
    return [
        f"Training on the responses would drop {rows_left} with {UNWRITTEN} (row {some(numbers)})."
    ]
