"""Name the problems of an evaluation, so that scores count each once and `compare` can pair them.

A problem is named after its prompt, which is the same in any file. Where different problems share
a prompt, each name also gets an ending that is made from the problem's other columns.
"""

import collections
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from jaxrl_llm.data.conversations import problem_id
from jaxrl_llm.evaluation.scores import Row
from jaxrl_llm.rewards.calling import BOOKKEEPING

# Columns of a file of completions. Any other may differ between the samples of one problem.
IDS = ("problem_id", "question_id", "uid", "id")
_OF_A_PROBLEM = ("answer", "reference", "rubrics", "problem_id", "question_id", "task_id")


def _endings(names: Sequence[str], contents: Sequence[Any]) -> list[str]:
    """For each name, "" if it always comes with the same content, and else a hash of that."""
    texts = [json.dumps(x, sort_keys=True, default=str).encode() for x in contents]
    kinds = collections.Counter(name for name, _ in {*zip(names, texts, strict=True)})
    return [
        f"-{hashlib.sha256(text).hexdigest()[:8]}" if kinds[name] > 1 else ""
        for name, text in zip(names, texts, strict=True)
    ]


def with_seed(prompt: Any, seed: int) -> str:
    """The name of an environment's problem, whose text alone does not say what it is."""
    return problem_id([*prompt, {"content": seed}])


def of_rows(rows: Sequence[Row], seeds: Sequence[int] | None) -> tuple[list[str], list[str]]:
    """The name that each row's prompt gives it, and the ending that sets it apart from others.

    The rows of an environment come with their `seeds`.
    """
    if seeds is None:
        names = [problem_id(row["prompt"]) for row in rows]
    else:
        names = [with_seed(row["prompt"], seed) for row, seed in zip(rows, seeds, strict=True)]
    contents = [{k: x for k, x in row.items() if k not in BOOKKEEPING} for row in rows]
    return names, _endings(names, contents)


def of_completions(rows: Sequence[Row], samples: int) -> list[str]:
    """The problem of each completion: by its prompt, or else an id column, or else its place."""
    names = []
    for i, row in enumerate(rows):
        given = next((row[name] for name in IDS if row.get(name) is not None), None)
        place = f"#{i // (samples or 1)}" if given is None else given
        name = problem_id(row.get("prompt") or f"{place} {row.get('answer')}")
        is_ours = str(given).startswith(name)  # as in an evaluation's own completions.jsonl
        names.append(str(given) if is_ours else name)
    contents = [[row.get(name) for name in _OF_A_PROBLEM] for row in rows]
    return [name + end for name, end in zip(names, _endings(names, contents), strict=True)]
