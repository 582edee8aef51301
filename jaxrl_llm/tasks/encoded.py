"""A text task as one model sees it: token arrays on the way in, graded text on the way out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.models.tokenizer import Prompt, Tokenizer
from jaxrl_llm.policies import LanguageModel, Policy
from jaxrl_llm.rewards import calling
from jaxrl_llm.rewards.calling import RewardFunction
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.tasks.text import Row, TextTask, columns_of


def bucket(length: int, limit: int) -> int:
    """Round up to one of 16, 32, 48, 64, 96, 128, 192, ..., so that few shapes are compiled."""
    step = max(16, 2 ** ((length - 1).bit_length() - 2))
    return min(max(1, -(-length // step)) * step, limit)


def _render(task: TextTask, prompt: Prompt, tokenizer: Tokenizer) -> Prompt:
    if isinstance(prompt, str):
        if not (tokenizer.has_chat_template and (task.chat or task.system)):
            return f"{task.system}\n\n{prompt}" if task.system else prompt
        prompt = [{"role": "user", "content": prompt}]
    if task.system and prompt[0]["role"] != "system":
        return [{"role": "system", "content": task.system}, *prompt]
    return prompt


class Encoded:
    """Those of `rows` that fit the model's prompt limit. Arrays may have leading lane axes."""

    def __init__(self, task: TextTask, rows: Sequence[Row], policy: Policy) -> None:
        if not (isinstance(policy, LanguageModel) and policy.tokenizer):
            raise InputError("A text task needs a policy from policies.language_model.")
        self.task, self._tokenizer = task, policy.tokenizer
        self.limit = policy.max_prompt_tokens or policy.config.context - policy.max_new_tokens
        prompts = [_render(task, row["prompt"], self._tokenizer) for row in rows]
        self.untemplated = self._tokenizer.has_chat_template and isinstance(prompts[0], str)
        encoded = [self._tokenizer.encode(prompt) for prompt in prompts]
        fitting = [i for i, tokens in enumerate(encoded) if len(tokens) <= self.limit]
        require(
            fitting,
            f"Every prompt is longer than max_prompt_tokens ({self.limit}); the shortest has "
            f"{min(map(len, encoded))} tokens. Raise max_prompt_tokens or lower max_new_tokens.",
        )
        self._rows = [rows[i] for i in fitting]
        self._tokens = [np.array(encoded[i], np.int32) for i in fitting]
        self._columns = columns_of(rows)
        self.size, self.dropped = len(fitting), len(rows) - len(fitting)
        self.longest = max(map(len, self._tokens))

    def prompts(self, ids: np.ndarray, at_least: int = 1) -> Prompts:
        """The prompts numbered `ids`, padded on the left to a bucket."""
        chosen = [self._tokens[i] for i in ids.flat]
        width = bucket(max(at_least, *map(len, chosen)), self.limit)
        tokens = np.stack([np.pad(x, (width - len(x), 0)) for x in chosen])
        mask = np.stack([np.arange(width) >= width - len(x) for x in chosen])
        arrays: Any = ids.astype(np.int32), *(x.reshape(*ids.shape, -1) for x in (tokens, mask))
        return Prompts(*arrays)

    def decode(self, rollout: Rollout) -> dict[str, list[Any]]:
        """The arguments for a reward function, with an entry for each response."""
        *_, group, length = rollout.tokens.shape
        rows = [self._rows[i] for i in np.repeat(rollout.prompts.ids, group)]
        tokens, mask = (np.reshape(x, (-1, length)) for x in (rollout.tokens, rollout.mask))
        ids = [response[valid].tolist() for response, valid in zip(tokens, mask, strict=True)]
        texts = map(self._tokenizer.decode, ids)
        return {name: [row.get(name) for row in rows] for name in self._columns} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": [
                text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
                for row, text in zip(rows, texts, strict=True)
            ],
            "completion_ids": ids,
            "finished": np.ravel(rollout.finished).tolist(),
        }


def grade(
    functions: Sequence[RewardFunction], responses: dict[str, list[Any]], shape: tuple[int, ...]
) -> np.ndarray:
    """Each function's scores for decoded responses, as `[*shape, len(functions)]`.

    Each lane is graded by calls of its own, since a reward may compare a batch's completions.
    """
    size = shape[-2] * shape[-1]
    lanes = [
        {name: column[start : start + size] for name, column in responses.items()}
        for start in range(0, len(responses["completions"]), size)
    ]
    scores = [np.concatenate([calling.call(f, lane) for lane in lanes]) for f in functions]
    return np.array(scores, np.float32).T.reshape(*shape, len(functions))


def mean_score(scores: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """The mean along `axis` of the scores that are not missing, and 0 where all are."""
    return np.asarray(np.nansum(scores, axis) / np.maximum((~np.isnan(scores)).sum(axis), 1))
