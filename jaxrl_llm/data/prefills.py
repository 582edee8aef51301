"""Find a prompt whose last turn, which the model is to continue, already gives the gold answer."""

import collections
import re
from collections.abc import Sequence

from jaxrl_llm.data import _golds
from jaxrl_llm.data._wording import plain_gold
from jaxrl_llm.data.problems import Row

_CLOSING = r"(?:[\s.!$*)}\]\"']|</\w+>)*$"


def _prefill(row: Row) -> str:
    prompt = row["prompt"]
    is_prefilled = not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"
    return prompt[-1]["content"].strip() if is_prefilled else ""


def _alone(gold: str) -> str:
    """A pattern for the gold answer where it is no part of another word or number."""
    return rf"(?i:(?<![\w.,/-]){re.escape(gold)}(?![\w/]|[.,]\d))"


def _states(text: str, gold: str) -> bool:
    """Whether the text says in so many words that the answer is `gold`."""
    if (marked := _golds.marked(text)) and plain_gold(marked) == plain_gold(gold):
        return True
    return bool(re.search(rf"(?i:answer(?: is|:|>))[\s:$*(]*{_alone(gold)}{_CLOSING}", text))


def _mentions(row: Row, text: str, gold: str) -> bool:
    """Whether the text ends with `gold`, or has it although the earlier turns do not."""
    if re.search(_alone(gold) + _CLOSING, text):
        return True
    earlier = "\n".join(turn["content"] for turn in row["prompt"][:-1])
    return bool(re.search(_alone(gold), text) and not re.search(_alone(gold), earlier))


def given_away(rows: Sequence[Row]) -> str | None:
    """The message for refusing the rows, if a prefill gives its row's answer.

    One row that states its answer is enough. A mere mention may be chance, as in "Step 1", so it
    counts only if most prefills have one.
    """
    prefilled = [
        (row.get("_row", number), row, text, gold)
        for number, row in enumerate(rows, 1)
        if (text := _prefill(row)) and (gold := _golds.gold(row.get("answer")))
    ]
    golds = collections.defaultdict(set)
    for _, _, text, gold in prefilled:
        golds[text].add(gold)
    # A prefill that comes with several answers gives away none.
    suspects = [x for x in prefilled if len(golds[x[2]]) == 1 and x[3].lower() in x[2].lower()]
    found = [x for x in suspects if _states(*x[2:])]
    if not found:
        found = [x for x in suspects if _mentions(*x[1:])]
        if 2 * len(found) <= len(prefilled):
            return None
    number, row, text, gold = found[0]
    return (
        f"The prompt of row {number} ends with an assistant's turn (turn {len(row['prompt'])}) "
        f"that gives the gold answer {gold!r:.40}: {text[-60:]!r}. The model would continue that "
        "turn, and so be told the answer. Remove the turn, or move it to a column `completion`."
    )
