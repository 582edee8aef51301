"""Tokenise the prompts of a task that has tools or an environment, for one model."""

from collections.abc import Sequence

import numpy as np

from jaxrl_llm.data.conversations import as_messages
from jaxrl_llm.episodes.resources import EpisodeResources
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.policies import LanguageModel, Policy, running
from jaxrl_llm.tasks import environments, rendering
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.text import Row, TextTask
from jaxrl_llm.text import tool_calls
from jaxrl_llm.text.tokenizer import Tokenizer


def checked_form(task: TextTask, tokenizer: Tokenizer | None, name: str) -> tool_calls.Form | None:
    """Check that a model can play the task, and return the format in which it writes tool calls.

    The result is None if the task has no tools. `name` is the model's name, for error messages.
    Only the tokenizer is needed, so a command can check this before it loads the weights.
    """
    if not (tokenizer and tokenizer.has_chat_template):
        raise InputError(
            f"Episodes are conversations, and {name} has no chat template. Use an "
            "instruction-tuned model."
        )
    if not (tools := task.tool_schemas):
        return None
    shown = tokenizer.text(as_messages("(user)"), options={"tools": tools})
    require(
        all(tool["function"]["name"] in shown for tool in tools),
        f"The chat template of {name} ignores tools, so the model would never see them. Use a "
        "model such as Qwen2.5-Instruct, Qwen3, Qwen3.5 or Llama 3.1, or an environment with a "
        "method step, which takes plain replies.",
    )
    form = tool_calls.form_of(tokenizer, tools)
    require(
        form,
        f"The chat template of {name} writes tool calls in a form that cannot be read here. Those "
        "of Qwen2.5, Qwen3, Qwen3.5, Llama 3 and Mistral-7B-Instruct-v0.3 can.",
    )
    return form


class EpisodeData(Encoded):
    """A task's rows as tokenised conversations that offer its tools to the model.

    An environment's opening text is not known until an episode starts, so `opening` adds it.
    `resources` holds what the episodes on these rows share.
    """

    def __init__(
        self, task: TextTask, rows: Sequence[Row], policy: Policy, empty_traces: bool = False
    ) -> None:
        tokenizer = policy.tokenizer if isinstance(policy, LanguageModel) else None
        self.form = checked_form(task, tokenizer, getattr(policy, "name", "") or "This policy")
        require(
            running.has_slots(policy) and running.packs(policy),
            "Episodes need a language model's own sample and score, which this policy replaces.",
        )
        offered = {"tools": task.tool_schemas} if self.form else {}
        rows = [
            {"_row": number, **row, "prompt": as_messages(row["prompt"]), **offered}
            for number, row in enumerate(rows, 1)
        ]
        super().__init__(task, rows, policy, empty_traces)
        self.resources = EpisodeResources(task)
        if task.environment:  # a typical length, by which memory is estimated
            first = environments.Environment(task.environment, self.rows[0], 0)
            self.resources.inspect(first)
            first.close()
            self.longest = max(self.longest, len(self.opening(0, first)))

    def opening(self, id: int, environment: environments.Environment | None) -> np.ndarray:
        """Return the token ids of prompt `id`, with any text from the environment's `reset`."""
        if environment is None:
            return self.tokens[id]
        row = {**self.rows[id % self.size], "prompt": environment.prompt}
        (ids,) = rendering.encode([row], [self._piece(row, self.thinks_in(id))], self.tokenizer)
        require(
            len(ids) <= self.limit,
            f"With the environment's text, the prompt of row {row['_row']} has {len(ids)} tokens, "
            f"and max_prompt_tokens is {self.limit}. Raise it.",
        )
        return ids


def encoded(
    task: TextTask, rows: Sequence[Row], policy: Policy, empty_traces: bool = False
) -> Encoded:
    """Tokenise the rows for a model that samples its own responses, with or without episodes."""
    kind = EpisodeData if task.has_episodes else Encoded
    return kind(task, rows, policy, empty_traces)
