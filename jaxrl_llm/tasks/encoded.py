"""Tokenise a text task's prompts for one model, and decode its responses for the rewards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_llm.data.known_columns import columns_of, template_options
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.policies import LanguageModel, Policy
from jaxrl_llm.policies.prompts import padded
from jaxrl_llm.policies.responses import Response, unmasked
from jaxrl_llm.rewards.grading import Completion
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.tasks import rendering
from jaxrl_llm.tasks.text import Row, TextTask
from jaxrl_llm.text.tokenizer import OPEN, Piece, Prompt


class Encoded:
    """The tokenised prompts of those `rows` that fit within the model's prompt limit.

    With `empty_traces`, each row is tokenised twice: the id `i` is row `i` with room for a trace,
    and the id `size + i` is the same row with its trace already closed. Arrays of ids may have
    leading axes for a sweep's lanes.

    `notes` holds sentences for the user about anything that does not reach the model. If the caller
    has already dropped some rows, `total` is the original number, for use in those notes.
    """

    def __init__(
        self,
        task: TextTask,
        rows: Sequence[Row],
        policy: Policy,
        empty_traces: bool = False,
        total: int = 0,
    ) -> None:
        if not (isinstance(policy, LanguageModel) and policy.tokenizer):
            raise InputError("A text task needs a policy from policies.language_model.")
        self.task, self.policy, self.tokenizer = task, policy, policy.tokenizer
        self.limit = policy.longest_prompt
        plain = isinstance(self.sent(rows[0]), str)
        self.has_traces = self.tokenizer.writes_traces and not plain
        self._must_think = empty_traces
        pieces = [self._piece(row, empty_traces or self.thinks(row)) for row in rows]
        encoded = [rendering.encode(rows, pieces, self.tokenizer)]
        if empty_traces:
            self.require_traces()
            closed = [self._piece(row, False) for row in rows]
            encoded.append(rendering.encode(rows, closed, self.tokenizer))
        lengths = np.max([[len(x) for x in each] for each in encoded], 0)
        fitting = np.flatnonzero(lengths <= self.limit).tolist()
        require(
            fitting,
            f"Every prompt is longer than max_prompt_tokens ({self.limit}); the shortest has "
            f"{lengths.min()} tokens. Raise max_prompt_tokens or lower max_new_tokens.",
        )
        self.rows = [rows[i] for i in fitting]
        self.tokens = [each[i] for each in encoded for i in fitting]
        self._columns = columns_of(rows)
        self.dropped, self.longest = len(rows) - len(fitting), max(map(len, self.tokens))
        self.notes = rendering.notes(task, rows, pieces, self.tokenizer, policy.thinking)
        if self.dropped:
            self.notes.append(
                f"Dropped {self.dropped} of {total or len(rows)} prompts for being longer than "
                f"max_prompt_tokens ({self.limit})."
            )
        if empty_traces and not all(map(self.thinks, rows)):
            self.notes.append(
                "This method samples every prompt with and without a trace, so it ignores the "
                "rows' own enable_thinking."
            )
        if self.tokenizer.has_chat_template and any(isinstance(self.sent(x), str) for x in rows):
            self.notes.append(
                "The prompts go to the model as plain text, without its chat template. "
                "Use --chat (chat=True) to send each as a user's message."
            )

    @property
    def size(self) -> int:
        return len(self.rows)

    def sent(self, row: Row) -> Prompt:
        return rendering.render(self.task, row["prompt"], self.tokenizer)

    def thinks(self, row: Row) -> bool:
        """Whether the row's prompt leaves room for a trace."""
        return rendering.thinks(row, self.policy.thinking)

    def thinks_in(self, id: int) -> bool:
        """Whether the replies to this prompt have room for a trace."""
        return id < self.size and (self._must_think or self.thinks(self.rows[id]))

    def traced(self, row: Row, thinking: bool) -> bool | None:
        """Whether the reply to the row must have a trace or must not, or None if that is open."""
        return thinking if self._must_think else None

    def _piece(self, row: Row, thinking: bool) -> Piece:
        return rendering.piece(self.task, row, self.tokenizer, thinking, self.traced(row, thinking))

    def require_traces(self) -> None:
        require(
            self.tokenizer.writes_traces,
            f"This method compares responses with and without a trace, but {self.policy.name} has "
            f"no thinking format: its chat template has no {OPEN}. Use a model such as Qwen3 or "
            "DeepSeek-R1-Distill, or the method dpo.",
        )
        require(self.has_traces, "A trace is opened by the chat template. Use --chat (chat=True).")
        require(self.policy.thinking, "This method needs traces. Leave thinking switched on.")

    def prompts(self, ids: np.ndarray, at_least: int = 1) -> Prompts:
        return padded(self.tokens, ids, self.limit, at_least)

    def _responses(self, rollout: Rollout) -> list[tuple[Row, Response]]:
        """Each response, with the row that it answers."""
        prompts = np.repeat(rollout.prompts.ids, rollout.tokens.shape[-2]).tolist()
        tags = {i: self.tag(i) for i in set(prompts)}
        return [
            (self.rows[i % self.size], Response(self.tokenizer, ids, tags[i], self._must_think))
            for i, ids in zip(prompts, unmasked(rollout.tokens, rollout.mask), strict=True)
        ]

    def tag(self, i: int) -> str | None:
        """`OPEN` or `CLOSE`, if the prompt with this id has opened or closed the trace."""
        prompt = self.sent(self.rows[i % self.size])
        return self.tokenizer.last_tag(prompt, self.tokens[i].tolist())

    def trace_lengths(self, rollout: Rollout) -> np.ndarray | None:
        """The value for `Rollout.trace_lengths`."""
        if not self.has_traces:
            return None
        lengths = [response.trace_length for _, response in self._responses(rollout)]
        return np.array(lengths, np.int32).reshape(rollout.finished.shape)

    def completions(self, rollout: Rollout, answers_only: bool = False) -> list[Completion]:
        """Decode each response for the rewards.

        If the prompt opened a trace, the opening tag is put back at the start of the response's
        text. `answers_only` removes the traces instead.
        """
        found, finished = [], np.ravel(rollout.finished).tolist()
        for (row, response), is_finished in zip(self._responses(rollout), finished, strict=True):
            if answers_only and self.has_traces:
                start = response.trace_length
                text, ids = response.answer, response.ids[start:] if start >= 0 else []
            else:
                text, ids = response.text, response.ids
            columns = {name: row.get(name) for name in self._columns}
            found.append(Completion(columns, row["prompt"], text, ids, is_finished))
        return found

    def written(self, pairs: Rollout) -> list[dict[str, Any]]:
        """The prompts and responses of `pairs`, as rows of preference data."""
        responses = self._responses(pairs)
        written = []
        for (row, chosen), (_, rejected) in zip(responses[::2], responses[1::2], strict=True):
            pair: dict[str, Any] = {"prompt": self.sent(row)}
            pair |= {"chosen": chosen.text, "rejected": rejected.text}
            options = template_options(row)
            if self._must_think:  # which way each pair was sampled is saved with it
                options.pop("enable_thinking", None)
            if options:
                pair["chat_template_kwargs"] = options
            written.append(pair)
        return written
