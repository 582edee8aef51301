"""A critic's or a teacher's prompts, which also hold a reference answer, a solution or a rubric."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from jaxrl_llm.data.cells import printable
from jaxrl_llm.data.known_columns import columns_of, template_options
from jaxrl_llm.errors import require
from jaxrl_llm.policies.prompts import padded
from jaxrl_llm.policies.responses import unmasked
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.instruction import question, with_question
from jaxrl_llm.text.tokenizer import Piece, Prompt


def _closing_instruction(questions: Sequence[str]) -> str:
    """The whole sentences with which all the questions end, if they are not all the same."""
    if len(set(questions)) < 2:
        return ""
    backwards = zip(*map(reversed, questions), strict=False)
    shared = "".join(x[0] for x in takewhile(lambda x: len(set(x)) == 1, backwards))[::-1]
    found = re.search(r"(?:(?<=[.?!])\s+|\s*\n|(?<!\S)\s+(?=[A-Z]))\S.*", shared, re.DOTALL)
    return found[0] if found else ""


def _closings(prompts: Sequence[Prompt], instruction: str | None) -> list[str]:
    """Find the closing instruction of each question, with the whitespace before it.

    The privileged text is inserted just before that instruction.
    """
    questions = [question(prompt) for prompt in prompts]
    if not instruction:
        return [_closing_instruction(questions)] * len(questions)
    return [x[len(x.rstrip().removesuffix(instruction.strip()).rstrip()) :] for x in questions]


def _written(value: Any) -> str:
    if isinstance(value, Mapping) and "criterion" in value:
        return f"- {value['criterion']} ({value.get('points', 1)} points)"
    if isinstance(value, list | tuple):
        return "\n".join(map(_written, value))
    return "" if value is None else str(value).strip()


def has_text(rows: Sequence[Mapping[str, Any]], column: str) -> bool:
    return any(_written(row.get(column)) for row in rows)


def _informed(prompt: Prompt, column: str, text: str, closing: str) -> Prompt:
    """Add privileged text to a prompt: a rubric as a system message, else after the question."""
    rubric = "rubric" in column.lower()
    note = f"Rubric for the response:\n{text}" if rubric else f"Reference {column}: {text}"
    gap = "\n\n" if closing[:1].strip() else ""
    inserted = f"{question(prompt).removesuffix(closing)}\n\n{note}{gap}{closing}"
    if isinstance(prompt, str):
        return f"{note}\n\n{prompt}" if rubric else inserted + "\n" * (not closing)
    if not rubric:
        return with_question(prompt, inserted)
    turns = list(prompt)
    system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*system, note])}, *turns]


class Privileged:
    """The prompts of `who`, the "critic" or the "teacher": `data`'s, with `column`'s text added.

    A row keeps its plain prompt if that column is empty, or if the result would leave no room for a
    response in that model's `context`.
    """

    def __init__(self, data: Encoded, column: str, who: str = "critic", context: int = 0) -> None:
        self.settings = column, who, context
        texts = [_written(row.get(column)) for row in data.rows]
        columns = printable(", ".join(x for x in columns_of(data.rows) if not x.startswith("_")))
        require(
            any(texts),
            f"The {who} is to see the column {column}, in which the data has no text. Set "
            f"{'privileged' if who == 'critic' else 'teacher_sees'} to one of: {columns}.",
        )
        self._notes = [f"Reference {column}: {text}\n\n" if text else "" for text in texts]
        self._tokenizer = data.tokenizer
        prompts = [data.sent(row) for row in data.rows]
        closings = _closings(prompts, data.task.instruction)
        self._limit = (context or data.policy.config.context) - data.policy.max_new_tokens
        self._tokens, too_long = list(data.tokens), 0
        pieces = {}
        for i, (row, prompt, text) in enumerate(zip(data.rows, prompts, texts, strict=True)):
            if text:
                informed = _informed(prompt, column, text, closings[i])
                whole = data.tokenizer.text(informed, data.thinks(row), template_options(row))
                pieces[i] = Piece(whole, isinstance(informed, str))
        for i, ids in zip(pieces, data.tokenizer.each_ids(pieces.values()), strict=True):
            if len(ids) <= self._limit:
                self._tokens[i] = np.array(ids, np.int32)
            too_long += len(ids) > self._limit
        self._longest = max(map(len, self._tokens))
        self.counts = {
            f"The {who} sees the plain prompt for {{}} rows with no {column}.": texts.count(""),
            f"The {who} sees the plain prompt for {{}} rows that exceed the context.": too_long,
        }
        self.notes = [text.format(count) for text, count in self.counts.items() if count]

    def prompts(self, ids: np.ndarray, widest: bool = False) -> Prompts:
        """Return the prompts for `ids`. `widest` pads them to the longest in the data."""
        return padded(self._tokens, ids, self._limit, self._longest if widest else 1)

    def before(self, prompts: Prompts) -> Prompts:
        """Put the privileged text in front of prompts that an environment has already extended."""
        table = []
        for id, own in zip(np.ravel(prompts.ids), unmasked(*prompts[1:]), strict=True):
            informed = self._tokenizer.ids(self._notes[id % len(self._notes)]) + own
            table.append(np.array(informed if len(informed) <= self._limit else own, np.int32))
        places = np.arange(len(table)).reshape(prompts.ids.shape)
        return padded(table, places, self._limit, self._longest)._replace(ids=prompts.ids)
