"""Grade maths answers with math-verify."""

import functools
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any


def _written(answer: Any) -> str:
    if isinstance(answer, Mapping):
        raise TypeError(f"an answer must be text, a number or a list of those, not {answer}")
    if isinstance(answer, list | tuple):
        return ", ".join(map(_written, answer))
    return f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer)


@functools.lru_cache(maxsize=4096)
def _gold(answer: str) -> Any:
    from math_verify import parse

    # Outside maths delimiters, `1 - \sqrt{2}` would be read as 1.
    delimited = answer.count("$") - answer.count("\\$") >= 2
    return parse(answer if delimited else f"\\boxed{{{answer}}}")


def _grade(completion: Any, answer: Any) -> float | None:
    from math_verify import parse, verify

    if answer is None or not (gold := _gold(_written(answer))):
        return None
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return float(verify(gold, parse(text)))


def math(
    prompts: Sequence[Any], completions: Sequence[Any], answer: Sequence[Any], **columns: Any
) -> list[float | None]:
    """1 if the completion's final answer equals `answer`, else 0. None without a gold answer."""
    return [_grade(*pair) for pair in zip(completions, answer, strict=True)]


def finished_math(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    answer: Sequence[Any],
    finished: Sequence[bool],
    **columns: Any,
) -> list[float | None]:
    """As `math`, but a completion that ran into the length limit earns 0."""
    ended = [text if done else "" for text, done in zip(completions, finished, strict=True)]
    return math(prompts, ended, answer)
