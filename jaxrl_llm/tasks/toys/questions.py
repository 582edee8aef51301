"""Right-or-wrong questions with a chosen spread of difficulty."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.errors import require
from jaxrl_llm.policies import Policy
from jaxrl_llm.policies.small import Choices, init_layers
from jaxrl_llm.rollout import NO_TOKEN, Prompts, Rollout
from jaxrl_llm.tasks.device import DeviceTask


class Questions(DeviceTask, kw_only=True):
    """The task that `questions` returns.

    Each array has a row for each of the `size` training questions, and then one for each held-out
    question.
    """

    features: Array
    answers: Array
    lengths: Array
    prior: Array

    def policy(self, hidden: Sequence[int] = (), seed: int = 0) -> Choices:
        """Make a policy to start from, which answers each question at its chosen success rate.

        Args:
            hidden: The size of each hidden layer of the network, which sees a question's features.
                With no hidden layers, the network is linear.
            seed: Fixes the network's random starting weights.

        Returns:
            A policy that draws each token of an answer independently.
        """
        _, length, choices = self.prior.shape
        return Choices(
            params=init_layers([self.features.shape[1], *hidden, length * choices], seed),
            features=self.features,
            prior=self.prior,
            lengths=self.lengths,
            max_new_tokens=length,
        )

    def columns(self) -> dict[str, Array]:
        is_used = jnp.arange(self.answers.shape[1]) < self.lengths[:, None]
        return {"solution": jnp.where(is_used, self.answers, NO_TOKEN)}

    def privileged_prompts(self, ids: Array) -> Prompts:
        tokens = jnp.hstack([ids[:, None], self.answers[ids]])
        return Prompts(ids, tokens, jnp.ones(tokens.shape, bool))

    def rewards(self, rollout: Rollout, key: Array) -> Array:
        right = rollout.tokens == self.answers[rollout.prompts.ids, None]
        return (right | ~rollout.mask).all(-1)

    def success(self, policy: Choices) -> Array:
        """The policy's exact chance of answering each question, held-out ones last."""
        logp = jax.nn.log_softmax(policy.logits(jnp.arange(len(self.answers))))
        right = jnp.take_along_axis(logp, self.answers[..., None], -1)[..., 0]
        return jnp.exp(right.sum(-1, where=jnp.arange(right.shape[1]) < self.lengths[:, None]))

    def monitor(self, policy: Policy, rollout: Rollout) -> dict[str, Array]:
        if not isinstance(policy, Choices):
            return {}
        success = self.success(policy)
        held_out = {"held_out": success[self.size :].mean()} if len(success) > self.size else {}
        return {"accuracy": success[: self.size].mean(), **held_out}


def questions(
    size: int = 64,
    *,
    a: float = 1.0,
    b: float = 2.0,
    success: Sequence[float] | None = None,
    length: int = 1,
    choices: int = 4,
    features: int = 8,
    held_out: int = 64,
    seed: int = 0,
) -> Questions:
    """Make a task of synthetic right-or-wrong questions, with a chosen spread of difficulty.

    A question is a vector of features, and its answer follows from them by a hidden linear rule.
    What is learnt on one question therefore carries over to the others, including the held-out
    ones. The reward is 1 for the right answer and 0 for any other. The metrics `monitor/accuracy`
    and `monitor/held_out` give the policy's exact accuracy on the training and held-out questions.
    The column `solution` holds each right answer, for a method's `collect`.

    Args:
        size: The number of training questions.
        a: The first parameter of the distribution `Beta(a, b)`, from which the starting policy's
            success rate on each question is drawn.
        b: The second parameter of that distribution. A larger value makes the questions harder.
        success: The starting success rates themselves, each from 0 to 1. The list is repeated until
            every question has one. None draws them from `Beta(a, b)`.
        length: The most tokens in an answer. Each question's answer has from 1 to this many, and
            all of them must be right.
        choices: The number of possible tokens at each position.
        features: The number of features that describe a question.
        held_out: The number of further questions, which are never trained on.
        seed: Fixes the questions and their success rates.

    Returns:
        A device task. Its method `policy(hidden=(), seed=0)` makes a network with hidden layers of
            those sizes, which starts at the chosen success rates.
    """
    require(
        min(size, length, features, choices - 1, held_out + 1) >= 1 and min(a, b) > 0,
        "questions needs size, length and features from 1, choices from 2, and a and b above 0.",
    )
    rng, count = np.random.default_rng(seed), size + held_out
    rates = rng.beta(a, b, count) if success is None else np.resize(np.array(success, float), count)
    require(np.all((rates >= 0) & (rates <= 1)), "Success rates must be from 0 to 1.")
    lengths = rng.integers(1, length + 1, count)
    described = rng.normal(size=(count, features))
    rule = rng.normal(size=(features, length, choices))
    answers = np.einsum("nf,ftc->ntc", described, rule).argmax(-1)
    right = np.arange(choices) == answers[..., None]
    each = np.clip(rates, 1e-6, 1 - 1e-6)[:, None, None] ** (1 / lengths[:, None, None])
    wrong = rng.exponential(size=right.shape) * ~right
    prior = np.log(np.where(right, each, (1 - each) * wrong / wrong.sum(-1, keepdims=True)))
    return Questions(
        size=size,
        features=jnp.float32(described),
        answers=jnp.int32(answers),
        lengths=jnp.int32(lengths),
        prior=jnp.float32(prior),
    )
