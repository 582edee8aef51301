"""Find the reply, and the final answer, in a completion's text."""

import re
from typing import Any

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*(?:(\{)|([^\s$]*))")
_JOINER = re.compile(r"(?:[\s$,;]|\\[][(),; ]|\\q?quad|\\text\{|\}|and|or)*")
_LABEL = re.compile(r"(?i:answer)\**:[\s*]*|^#### *(?=[-$\d.,/]+ *$)", re.MULTILINE)
_LABEL_OR_PHRASE = re.compile(rf"{_LABEL.pattern}|(?i:answer is)\b[\s:*]*", re.MULTILINE)
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_COMMAND = rf"\\(?:sqrt(?:\[\d\])?|[dt]?frac|pi\b)(?:{_BRACES}|\d)*"
_TERM = rf"(?:\d+(?:\.\d+)? ?)?{_COMMAND}(?: ?{_COMMAND})*(?:/\d+)?"  # LaTeX outside dollars
_VALUE = re.compile(
    r"\$\$([^$]+)\$\$|\\\[((?s:.){1,500}?)\\\]|\\\((.{1,500}?)\\\)"
    r"|(?<![\\\d])\$((?=\S)[^$\n]*[^$\s]| [^$\n]+ )\$(?!\d)"
    rf"|((?<!\d)-?(?:\d+ ?[-+] ?)?{_TERM}(?: ?[-+] ?(?:{_TERM}|\d+))*"
    r"|(?:(?<![\w)])-\$?)?(?<![\d.^])(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:e[-+]?\d+|/\d+|%)?)"
)
_TEXT = re.compile(r"\\(?:text|mbox)\{[^{}]*\}")
_NOT_BARE = re.compile(r"[\n$]|(?<!\\)\\[(\[]|(?<![\\a-zA-Z{])[a-zA-Z]{2}")
_WORD = re.compile(r"(?<![\\a-zA-Z{])(?!sqrt|sin|cos|tan|log|and)[a-zA-Z]{3}")


def text_of(value: Any) -> str:
    """Text as it is, or the content of a conversation's last message."""
    return str(value[-1]["content"] if isinstance(value, list | tuple) else value)


def reply(completion: Any) -> str:
    """What a completion says once it has stopped thinking."""
    return text_of(completion).rpartition("</think>")[2].partition("<think>")[0].strip()


def closing(text: str, start: int) -> int | None:
    """Where the brace that was opened just before `start` closes."""
    depth = 1
    for token in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return token.start()
    return None


def _boxed(text: str) -> str:
    """The last box, with any that are listed right before it. Empty if it is never closed."""
    found: list[str] = []
    following = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        end = closing(text, box.end()) if box[1] else box.end()
        if end is None or end > following or (found and not _JOINER.fullmatch(text[end:following])):
            break
        found.insert(0, text[box.end() : end].strip() if box[1] else box[2].rstrip("."))
        following = box.start()
    return ", ".join(dict.fromkeys(filter(None, found))) if found and found[-1] else ""


def _values(text: str) -> list[str]:
    return ["".join(groups).strip() for groups in _VALUE.findall(text)]


def _stated(text: str) -> str:
    """The answer in what follows a label: its first line, unless that is prose."""
    if text.startswith(("$$", "\\[")) and (display := _values(text)):
        return display[0]
    line, *rest = re.split(r"\n|\. ", text, maxsplit=1)
    line = line.strip().rstrip(".*")
    if not _WORD.search(_VALUE.sub("", _TEXT.sub("", line))):
        return re.sub(r"(?<!\\)\\[][()]", "", line).strip()
    if not _VALUE.match(line.lstrip("$")) and (later := _values("".join(rest))):
        return later[-1]  # the label opened the working
    values = _values(line) or [line]
    if re.search(r"\bor\b", line):
        return ", ".join(values)
    listed = re.search(r"\0(?:(?:,|,? and) \0)*", _VALUE.sub("\0", line))
    count = listed[0].count("\0") if listed else 1
    return values[-1] if "=" in line else ", ".join(values[:count])


def marked_answer(completion: Any, label: re.Pattern[str] = _LABEL) -> str | None:
    """The answer in a box, in answer tags or after a label. Empty if the mark is faulty."""
    text = reply(completion)
    if tagged := "<answer>" in text:
        if text.count("<answer>") != 1 or text.count("</answer>") != 1:
            return ""
        text = text.partition("<answer>")[2].rpartition("</answer>")[0].strip()
    if _BOX.search(text):
        return _boxed(text)
    *before, last = label.split(text)
    return _stated(last) if before or tagged else None


def final_answer(completion: Any) -> str:
    """The marked or announced answer, or else the last formula or number. Empty if none."""
    marked, text = marked_answer(completion, _LABEL_OR_PHRASE), reply(completion)
    if marked is not None:
        return marked
    is_formula = re.search(r"\\[a-z]|\^", text) and not _NOT_BARE.search(_TEXT.sub("", text))
    return text if is_formula else "".join(_values(text)[-1:])
