"""Tokenise the responses in offline data: preference pairs, or single responses to imitate."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxrl_llm.data._columns import is_unwanted, label_column, template_options
from jaxrl_llm.data._turns import Message, Reply, is_masked
from jaxrl_llm.errors import require
from jaxrl_llm.models import turns
from jaxrl_llm.models.tokenizer import CLOSE, OPEN
from jaxrl_llm.policies import Policy
from jaxrl_llm.policies.prompts import bucket
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.tasks import rendering
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.text import Row, TextTask, columns_of

Token: TypeAlias = tuple[int, bool]
"""An id, and whether it is trained on."""
_EARLIER = "_earlier"  # a row's entry for the messages between its prompt and its last reply


def _from_first_reply(row: dict[str, Any]) -> dict[str, Any]:
    """Cut a row's prompt before its first reply to train on, and keep the rest in `_EARLIER`."""
    messages = [] if isinstance(row["prompt"], str) else row["prompt"]
    for i, (before, message) in enumerate(itertools.pairwise(messages), 1):
        is_reply = message["role"] == "assistant" and before["role"] in ("user", "tool")
        if is_reply and not is_masked(message):
            return {**row, "prompt": messages[:i], _EARLIER: messages[i:]}
    return row


class Given(Encoded):
    """The tokenised rows of offline data. Rows that lack a response are dropped.

    With `paired`, a row needs both `chosen` and `rejected`. Responses are cut to `max_new_tokens`.

    Attributes:
        lengths: The tokens in each row's prompt and in its longest response before any cut,
            `[rows, 2]`.
        longest_response: The most tokens in a response after the cut.
    """

    def __init__(self, task: TextTask, rows: Sequence[Row], policy: Policy, paired: bool) -> None:
        single = "chosen" if "chosen" in columns_of(rows) else "completion"
        self._sides = ("chosen", "rejected") if paired else (single,)
        rows = [{"_row": number, **row} for number, row in enumerate(rows, 1)]  # for the notes
        whole = [row for row in rows if all(_has_response(row, side) for side in self._sides)]
        require(
            whole,
            f"This method needs text under {' and '.join(self._sides)}, which no row has. Use "
            "preference data, or give a reward (--reward) to rank the model's own responses.",
        )
        labels = label_column(whole)
        wanted = [x for x in whole if "chosen" in self._sides or not is_unwanted(x, labels)]
        require(wanted, "Every response is labelled false, which leaves none to imitate.")
        if task.all_turns:
            wanted = [_from_first_reply(row) for row in wanted]
        super().__init__(task, wanted, policy, total=len(rows))
        limit, self._must_think = policy.max_new_tokens, True  # where `thinks` says so
        encoded = [self._responses_of(row) for row in self.rows]
        written = [i for i, x in enumerate(encoded) if x]
        require(written, f"Every response has {rendering.UNWRITTEN}. Use a model such as Qwen3.")
        usable = [
            i for i in written if not paired or encoded[i][0][:limit] != encoded[i][1][:limit]
        ]
        require(
            usable,
            f"The two sides of every pair are identical within max_new_tokens ({limit}). "
            "Raise it, or check the data.",
        )
        same = len(written) - len(usable)
        cut = sum(len(x) > limit for i in usable for x in encoded[i])
        counts = {
            "Dropped {} rows that lack a response.": len(rows) - len(whole),
            "Dropped {} rows whose response is labelled false.": len(whole) - len(wanted),
            f"Dropped {{}} rows with {rendering.UNWRITTEN}.": len(encoded) - len(written),
            f"Dropped {{}} pairs whose sides are identical within max_new_tokens ({limit}).": same,
            f"Cut {{}} responses to max_new_tokens ({limit}).": cut,
        }
        self.notes += [text.format(count) for text, count in counts.items() if count]
        self.rows, self.tokens = [self.rows[i] for i in usable], [self.tokens[i] for i in usable]
        self._given = [[np.array(x[:limit], np.int32) for x in encoded[i]] for i in usable]
        self.longest = max(map(len, self.tokens))
        self.longest_response = max(len(x) for sides in self._given for x in sides)
        uncut = [max(map(len, encoded[i])) for i in usable]
        self.lengths = np.column_stack([[len(x) for x in self.tokens], uncut])
        self._finished = np.array([[len(x) <= limit for x in encoded[i]] for i in usable])

    def thinks(self, row: Row) -> bool:
        """Whether the row's prompt leaves room for a trace, which by default it does if it has one.

        A response without a trace follows an empty one, as a chat template would write it.
        """
        texts = [row[side] for side in self._sides]
        texts += [Reply.of(x).text for x in row.get(_EARLIER, ()) if x["role"] == "assistant"]
        traced = any(tag in text for text in texts for tag in (OPEN, CLOSE))
        return rendering.thinks(row, traced)

    def _responses_of(self, row: Row) -> list[list[Token]]:
        """Tokenise each of a row's responses, or return `[]` if the template cannot write one."""
        sides = []
        for side in self._sides:
            last = {"role": "assistant", "content": row[side]}
            last["tool_calls"] = row.get(f"{side}_tool_calls")
            finished = row.get(f"{side}_finished") is not False
            sides.append(self._joined(row, [*row.get(_EARLIER, ()), last], finished))
        return sides if all(sides) else []

    def _joined(self, row: Row, messages: list[Message], finished: bool) -> list[Token]:
        """Tokenise the messages after a row's prompt, in the same way as an episode's turns."""
        prompt, options, tokens = self.sent(row), template_options(row), list[Token]()
        thinking, ids, others = self.thinks(row), list[int](), list[Message]()
        for message in messages:
            if message["role"] != "assistant":
                others.append(message)
                continue
            if tokens:
                joining = turns.between(self.tokenizer, ids, others, thinking, options)
                tokens, others = tokens + [(id, False) for id in joining], []
            said = Reply.of(message).columns("reply")
            if (text := rendering.response(prompt, said, "reply", self.tokenizer)) is None:
                return []
            is_closed = finished or message is not messages[-1]
            ids = self.tokenizer.encode_response(prompt, text, thinking, is_closed, options)
            tokens += [(id, not is_masked(message)) for id in ids]
        return tokens

    def rollout(self, ids: np.ndarray, widest: bool = False) -> Rollout:
        """Build a rollout from the rows `ids`. The chosen response has reward 1, any other 0.

        With `widest`, it is padded to the longest prompt and response in the whole data.
        """
        responses = [x for i in ids.flat for x in self._given[i]]
        length = self.longest_response if widest else max(map(len, responses))
        length = bucket(length, self.policy.max_new_tokens)
        shape = (*ids.shape, len(self._sides), -1)
        both = np.stack([np.pad(x, ((0, length - len(x)), (0, 0))) for x in responses])
        tokens, mask = both[..., 0].reshape(shape), both[..., 1].reshape(shape) > 0
        rewards = np.zeros((*shape[:-1], 1), np.float32)
        rewards[..., 0, :] = 1
        arrays: Any = tokens, mask, np.zeros(mask.shape, np.float32), self._finished[ids], rewards
        rollout = Rollout(self.prompts(ids, self.longest if widest else 1), *arrays)
        return rollout._replace(trace_lengths=self.trace_lengths(rollout))


def _has_response(row: Row, side: str) -> bool:
    text = row.get(side)
    return isinstance(text, str) and bool(text.strip() or row.get(f"{side}_tool_calls"))
