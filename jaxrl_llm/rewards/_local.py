"""Put two-way questions to a language model in this process."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jaxrl_llm.policies import LanguageModel
from jaxrl_llm.rollout import Prompts, Rollout


@jax.jit
def _first_option(policy: LanguageModel, rollout: Rollout) -> Array:
    return jax.nn.softmax(policy.score(rollout).logp.sum(-1, where=rollout.mask))[0, 0]


def choose(
    policy: LanguageModel, questions: Sequence[str], options: tuple[str, str]
) -> list[float | None]:
    """How likely the reply is to open with the first option of the two. None if too long."""
    tokenizer = policy.tokenizer
    assert tokenizer is not None
    start = len(tokenizer.encode(""))  # skips a beginning-of-text token
    replies = [tokenizer.encode(option)[start:] for option in options]
    length = max(map(len, replies))
    tokens = np.array([[x + [0] * (length - len(x)) for x in replies]])
    mask = np.array([[np.arange(length) < len(x) for x in replies]])
    limit = policy.config.context - length

    def ask(question: str) -> float | None:
        turn = [{"role": "user", "content": question}]
        prompt = turn if tokenizer.has_chat_template else question + "\n"
        ids = tokenizer.encode(prompt, thinking=False)  # the option is the reply's first word
        if len(ids) > limit:
            return None
        padding = min(max(256, 2 ** (len(ids) - 1).bit_length()), limit) - len(ids)
        padded = (np.pad(x, (padding, 0))[None] for x in (ids, np.ones(len(ids), bool)))
        prompts = Prompts(np.zeros(1, int), *padded)  # type: ignore[arg-type]
        return float(_first_option(policy, Rollout(prompts, tokens, mask, None, None)))  # type: ignore[arg-type]

    return [ask(question) for question in questions]
