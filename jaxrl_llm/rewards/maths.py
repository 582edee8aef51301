"""Rewards for a maths answer that equals the row's `answer`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl_llm.rewards import _workers
from jaxrl_llm.rewards._reading import closing, final_answer, marked_answer, text_of
from jaxrl_llm.rewards.calling import ignore

_NUMBER, _INTEGER = re.compile(r"-?[0-9]+(\.[0-9]+)?"), re.compile(r"0|-?[1-9][0-9]*")
_readable = {"": False}


def _written(answer: Any) -> str:
    """A gold as text, which is empty if there is none."""
    if answer is None or isinstance(answer, Mapping) or answer != answer:
        return ""
    if isinstance(answer, list | tuple):
        return ", ".join(map(_written, answer))
    text = str(answer).strip()
    if "\\boxed" in text or "\\fbox" in text:
        return marked_answer(text) or ""
    return text if closing(text + " }", 0) == len(text) + 1 else ""


def _squashed(text: str) -> str:
    return re.sub(r"[\s${}]|\\left|\\right", "", text)


def readable(answers: Sequence[Any]) -> list[bool]:
    """Whether each gold answer can be graded against."""
    golds = [_written(answer) for answer in answers]
    new = (("readable", x) for x in golds if x not in _readable and not _NUMBER.fullmatch(x))
    _readable.update({gold: bool(result) for (_, gold), result in _workers.ask(new).items()})
    return [_readable.get(gold, True) for gold in golds]


def extract(completions: Sequence[Any]) -> list[str | None]:
    """Each completion's final answer, if it has one, written so that equal values match."""
    answers = [final_answer(completion) for completion in completions]
    forms = _workers.ask(("canonical", x) for x in answers if x and not _INTEGER.fullmatch(x))
    return [forms.get(("canonical", x)) or x or None for x in answers]


def math(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    answer: Sequence[Any],
    *,
    tolerance: float | Sequence[float | None] = 0.0,
    log_count: Callable[[str, int], None] = ignore,
    **columns: Any,
) -> list[float | None]:
    """1 if the completion's final answer equals `answer`, else 0. None without a readable gold.

    `tolerance` is the relative error allowed in a number: one for all rows, or a column.
    """
    limits = tolerance if isinstance(tolerance, Sequence) else [tolerance] * len(answer)
    verdicts: list[Any] = []
    rows = zip(prompts, completions, answer, readable(answer), limits, strict=True)
    for prompt, completion, given, usable, limit in rows:
        gold, got = _written(given), final_answer(completion)
        integers = _INTEGER.fullmatch(gold) and _INTEGER.fullmatch(got) and not limit
        if not usable or not got or integers:
            verdicts.append(float(gold == got) if usable else None)
        else:
            in_prompt = _squashed(got) in _squashed(text_of(prompt))
            verdicts.append(("equal", gold, got, in_prompt, float(limit or 0)))
    results = _workers.ask(x for x in verdicts if isinstance(x, tuple))
    log_count("math_timeouts", sum(results.get(x, 0) is None for x in verdicts))
    return [float(bool(results[x])) if x in results else x for x in verdicts]


def finished_math(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    answer: Sequence[Any],
    finished: Sequence[bool],
    **columns: Any,
) -> list[float | None]:
    """As `math`, but a completion that ran into the length limit earns 0."""
    ended = [text if done else "" for text, done in zip(completions, finished, strict=True)]
    return math(prompts, ended, answer, **columns)


def signed_math(
    prompts: Sequence[Any], completions: Sequence[Any], answer: Sequence[Any], **columns: Any
) -> list[float | None]:
    """DCPO's reward: 1 if right, 0 if wrong, and -1 if no answer is marked as the final one."""
    pairs = zip(math(prompts, completions, answer, **columns), completions, strict=True)
    return [score if score is None or marked_answer(text) else -1.0 for score, text in pairs]


for _reward in (math, finished_math, signed_math):
    vars(_reward)["needs_gold"] = True
