"""Tokenise the responses in offline data: preference pairs, or single responses to imitate."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.data.conversations import Message, Reply, is_masked
from jaxrl_llm.data.known_columns import columns_of, is_unwanted, label_column, template_options
from jaxrl_llm.errors import require
from jaxrl_llm.policies import Policy
from jaxrl_llm.policies.prompts import bucket
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.tasks import rendering
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.text import Row, TextTask
from jaxrl_llm.text import think_tags, turns
from jaxrl_llm.text.prompts import is_prefilled
from jaxrl_llm.text.tokenizer import Piece

_EARLIER = "_earlier"  # a row's entry for the messages between its prompt and its last reply


class _Turn(NamedTuple):
    """One of the assistant's turns in a response."""

    piece: Piece
    is_trained: bool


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

    With `paired`, a row needs both `chosen` and `rejected`. A response is cut at `max_new_tokens`,
    or where it fills the model's context.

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
        self._starts: dict[int, str] = {}  # each rendered prompt, by its row's `id`
        super().__init__(task, wanted, policy, total=len(rows))
        limit, self._must_think = policy.max_new_tokens, True  # where `thinks` says so
        encoded = [*self._responses_of(self.rows)]
        self._starts.clear()
        written = [i for i, x in enumerate(encoded) if x]
        require(written, f"Every response has {rendering.UNWRITTEN}. Use a model such as Qwen3.")
        room = [min(limit, self.policy.config.context - len(x)) for x in self.tokens]
        kept = [[x[:n] for x in sides] for sides, n in zip(encoded, room, strict=True)]
        usable = [i for i in written if not paired or not np.array_equal(kept[i][0], kept[i][1])]
        require(
            usable,
            f"The two sides of every pair are identical within max_new_tokens ({limit}). "
            "Raise it, or check the data.",
        )
        same = len(written) - len(usable)
        cuts = [room[i] for i in usable for x in encoded[i] if len(x) > room[i]]
        at_limit = cuts.count(limit)
        counts = {
            "Dropped {} rows that lack a response.": len(rows) - len(whole),
            "Dropped {} rows whose response is labelled false.": len(whole) - len(wanted),
            f"Dropped {{}} rows with {rendering.UNWRITTEN}.": len(encoded) - len(written),
            f"Dropped {{}} pairs whose sides are identical within max_new_tokens ({limit}).": same,
            f"Cut {{}} responses to max_new_tokens ({limit}).": at_limit,
            "Cut {} responses to what the model's context holds.": len(cuts) - at_limit,
        }
        self.notes += [text.format(count) for text, count in counts.items() if count]
        self.rows, self.tokens = [self.rows[i] for i in usable], [self.tokens[i] for i in usable]
        self._given = [kept[i] for i in usable]
        self.longest = max(map(len, self.tokens))
        self.longest_response = max(len(x) for sides in self._given for x in sides)
        uncut = [max(map(len, encoded[i])) for i in usable]
        self.lengths = np.column_stack([[len(x) for x in self.tokens], uncut])
        self._finished = np.array([[len(x) <= room[i] for x in encoded[i]] for i in usable])

    def _piece(self, row: Row, thinking: bool) -> Piece:
        piece = super()._piece(row, thinking)
        self._starts[id(row)] = piece.text
        return piece

    def _replies(self, row: Row) -> list[str]:
        """The texts of the row's replies, in order: any earlier ones, and then each side."""
        earlier = [Reply.of(x).text for x in row.get(_EARLIER, ()) if x["role"] == "assistant"]
        return earlier + [row[side] for side in self._sides]

    def _have_room(self, row: Row, replies: Sequence[str]) -> bool:
        """Whether these replies get a header with room for a trace.

        They do if one has a trace, or if the row asks for thinking. Responses that a run sampled
        and saved keep the header that the row records.
        """
        switch = template_options(row).get("enable_thinking")
        if switch or (switch is not None and self._was_sampled(row)):
            return bool(switch)
        if switch is not None:  # the header will hold an empty trace
            replies = [think_tags.without_empty_trace(x) for x in replies]
        return any(map(think_tags.has_trace, replies))

    def _was_sampled(self, row: Row) -> bool:
        return "thinking" in row and f"{self._sides[0]}_finished" in row

    def thinks(self, row: Row) -> bool:
        """Whether any reply in the row has room for a trace."""
        return self._have_room(row, self._replies(row))

    def traced(self, row: Row, thinking: bool) -> bool:
        """Whether the first reply has room for a trace. The sides of a pair share one header."""
        replies = self._replies(row)
        return self._have_room(row, replies[:1] if _EARLIER in row else replies)

    def _fitted(self, row: Row, reply: str, has_room: bool) -> str:
        """A whole reply as it follows its header. If that has room, it holds a trace, if empty."""
        if not self.tokenizer.writes_traces or self._was_sampled(row):
            return reply
        if not has_room:
            return think_tags.without_empty_trace(reply)
        if not think_tags.has_trace(reply):
            reply = self.tokenizer.empty_trace + reply
        return think_tags.with_opening(reply)

    def _responses_of(self, rows: Sequence[Row]) -> Iterator[list[np.ndarray]]:
        """Tokenise each row's responses. A row gets `[]` if the template cannot write one."""
        written = [[self._turns_of(row, side) for side in self._sides] for row in rows]
        ids = self.tokenizer.each_ids(x.piece for sides in written for own in sides for x in own)
        for row, sides in zip(rows, written, strict=True):
            with rendering.naming(row):
                joined = [self._joined(side, ids) for side in sides]
            yield joined if all(map(len, joined)) else []

    def _turns_of(self, row: Row, side: str) -> list[_Turn]:
        last = {"role": "assistant", "content": row[side]}
        last["tool_calls"] = row.get(f"{side}_tool_calls")
        finished = row.get(f"{side}_finished") is not False
        with rendering.naming(row):
            return self._written(row, [*row.get(_EARLIER, ()), last], finished)

    def _written(self, row: Row, messages: list[Message], finished: bool) -> list[_Turn]:
        """The replies among the messages after a row's prompt. `[]` if one cannot be written."""
        tokenizer, prompt, options = self.tokenizer, self.sent(row), template_options(row)
        thinking = self.thinks(row)
        has_room = self.traced(row, thinking)
        start = self._starts[id(row)]
        asked = [] if isinstance(prompt, str) else list(prompt)
        whole = tokenizer.demands.with_ids([*asked, *messages])
        found, heard = list[_Turn](), len(asked)
        for i, message in enumerate(whole[len(asked) :], len(asked)):
            if message["role"] != "assistant":
                continue
            reply = Reply.of(dict(message))
            if (text := rendering.response(prompt, reply.columns("it"), "it", tokenizer)) is None:
                return []
            if found:
                has_room = self._have_room(row, [reply.text])
                start = turns.text_between(
                    tokenizer, whole[heard:i], thinking, options, whole[:heard], has_room
                )
            if asked and (found or not is_prefilled(asked)):  # so the reply follows a header
                text = self._fitted(row, text, has_room)
                if reply.text[:1].strip() and not start[-1:].isspace():
                    text = tokenizer.gap + text
            is_closed = finished or i < len(whole) - 1
            piece = tokenizer.response_piece(prompt, text, is_closed, start)
            found.append(_Turn(piece, not is_masked(message)))
            heard = i + 1
        return found

    def _joined(self, response: list[_Turn], each_ids: Iterator[list[int]]) -> np.ndarray:
        """A response's tokens, `[T, 2]`: each one's id, and whether it is trained on.

        `each_ids` gives the turns' own ids. What lies between them is added as in an episode.
        """
        ids, trained, reply = list[int](), list[slice](), list[int]()
        for number, turn in enumerate(response):
            header = turn.piece.start or ""
            between = turns.ids_between(self.tokenizer, reply, header) if number else []
            reply = next(each_ids)
            ids += between + reply
            if turn.is_trained:
                trained.append(slice(len(ids) - len(reply), len(ids)))
        tokens = np.zeros((len(ids), 2), np.int32)
        tokens[:, 0] = ids
        for part in trained:
            tokens[part, 1] = 1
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
