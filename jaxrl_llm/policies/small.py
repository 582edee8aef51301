"""Small networks for the device tasks."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_llm.errors import require_counts
from jaxrl_llm.policies.base import Policy
from jaxrl_llm.policies.filters import filtered
from jaxrl_llm.rollout import Prompts, Rollout, Scores, until_first
from jaxrl_llm.sampling.softmax import categorical_scores

Layers = list[dict[str, Array]]


def init_layers(sizes: Sequence[int], seed: int) -> Layers:
    """A perceptron whose last layer is zero, so that it starts with no preference."""
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=(m, n)) / m**0.5 for m, n in itertools.pairwise(sizes)]
    weights[-1] *= 0
    return [{"weight": jnp.float32(w), "bias": jnp.zeros(w.shape[1], jnp.float32)} for w in weights]


def _hidden(layers: Layers, x: Array) -> Array:
    for layer in layers[:-1]:
        x = jnp.tanh(x @ layer["weight"] + layer["bias"])
    return x


def _perceptron(layers: Layers, x: Array) -> Array:
    return _hidden(layers, x) @ layers[-1]["weight"] + layers[-1]["bias"]


def _pick(key: Array, logits: Array, shape: tuple[int, ...], greedy: Array) -> Array:
    """Tokens of `shape`, by inverting the distribution function: one random number for each."""
    running_sum = jnp.triu(jnp.ones((logits.shape[-1],) * 2))[:, :-1]
    below = jnp.matmul(jax.nn.softmax(logits), running_sum, precision="highest")
    drawn = (jax.random.uniform(key, (*shape, 1)) >= below).sum(-1)
    return jnp.where(greedy, logits.argmax(-1), drawn)


class Choices(Policy, kw_only=True):
    """Independent tokens, with logits from a fixed prior plus a network of prompt features."""

    features: Array  # [N, F]
    prior: Array  # [N, T, vocabulary]
    lengths: Array  # [N]: of every response to the prompt
    # As in a language model, this changes which token is drawn and not its recorded log-prob.
    top_k: int | None = struct.field(pytree_node=False, default=None)

    def __post_init__(self) -> None:
        require_counts(top_k=self.top_k)

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({"top_k": self.top_k} if self.top_k else {})

    @property
    def vocabulary(self) -> int:
        return self.prior.shape[-1]

    def logits(self, ids: Array) -> Array:
        """`[P, T, vocabulary]`."""
        prior = self.prior[ids]
        return prior + _perceptron(self.params, self.features[ids]).reshape(prior.shape)

    def ends(self, prompts: Prompts, tokens: Array) -> Array:
        last = self.lengths[prompts.ids, None, None] - 1
        return jnp.broadcast_to(jnp.arange(tokens.shape[-1]) == last, tokens.shape)

    def sample(
        self, prompts: Prompts, key: Array, group: int, greedy: Array | bool = False
    ) -> Rollout:
        shape = (len(prompts.ids), group, self.max_new_tokens)
        left = filtered(self, self.logits(prompts.ids))
        tokens = _pick(key, left[:, None], shape, jnp.reshape(greedy, (-1, 1)))
        mask = until_first(self.ends(prompts, tokens))
        logp = categorical_scores(self.logits(prompts.ids)[:, None], tokens).logp
        return Rollout(prompts, tokens * mask, mask, logp * mask, mask.any(-1))

    def token_logits(self, rollout: Rollout) -> Array:
        shape = (*rollout.tokens.shape, self.vocabulary)
        return jnp.broadcast_to(self.logits(rollout.prompts.ids)[:, None], shape)

    def score(self, rollout: Rollout) -> Scores:
        scores = categorical_scores(self.logits(rollout.prompts.ids)[:, None], rollout.tokens)
        return Scores(*(jnp.where(rollout.mask, x, 0) for x in scores))

    @property
    def state_size(self) -> int:
        return len(self.params[-1]["weight"]) + 5

    def states(self, rollout: Rollout) -> Array:
        """The last hidden layer, the share of the response left, and two views of its prospects.

        One view believes the network about which tokens are right. The other believes the prompt's
        tokens after the first, which are a hint at the response, and is 0 without them.
        """
        ids, hint = rollout.prompts.ids, rollout.prompts.tokens[:, 1:]
        chances = jax.nn.softmax(self.logits(ids))
        written = jax.nn.one_hot(rollout.tokens, self.vocabulary)
        left = 1 - jnp.arange(written.shape[2]) / self.lengths[ids, None, None]

        def prospects(belief: Array) -> list[Array]:
            """The chances that the tokens so far are right, and that the whole response will be."""
            past = (belief[:, None] * written).sum(-1)
            future = jnp.where(left > 0, (belief * chances).sum(-1)[:, None], 1)
            so_far = jnp.pad(past[..., :-1], ((0, 0), (0, 0), (1, 0)), constant_values=1).cumprod(2)
            whole = so_far * jax.lax.cumprod(future, 2, reverse=True)
            return [4 * x - 2 for x in (so_far, whole)]  # a head learns from -2 to 2 much sooner

        shape = rollout.tokens.shape
        hinted = prospects(jax.nn.one_hot(hint, self.vocabulary)) if hint.size else [0.0, 0.0]
        summaries = [jnp.broadcast_to(x, shape) for x in (left, *prospects(chances), *hinted)]
        hidden = _hidden(self.params, self.features[ids])[:, None, None]
        hidden = jnp.broadcast_to(hidden, (*shape, hidden.shape[-1]))
        return jnp.concatenate([hidden, jnp.stack(summaries, -1)], -1)


class Controller(Policy, kw_only=True):
    """A network that acts in a simulation for `max_new_tokens` steps. An action is a token.

    The rollout's `observations` `[P, G, T, F]` are what it saw before each action.
    """

    reset: Callable[[Array, tuple[int, ...]], Array] = struct.field(pytree_node=False)
    observe: Callable[[Array], Array] = struct.field(pytree_node=False)
    move: Callable[[Array, Array], Array] = struct.field(pytree_node=False)

    def sample(
        self, prompts: Prompts, key: Array, group: int, greedy: Array | bool = False
    ) -> Rollout:
        rows = (len(prompts.ids), group)

        def act(world: Array, key: Array) -> tuple[Array, tuple[Array, Array, Array]]:
            seen = self.observe(world)
            logits = _perceptron(self.params, seen)
            action = _pick(key, logits, rows, jnp.asarray(greedy))
            return self.move(world, action), (seen, action, categorical_scores(logits, action).logp)

        keys = jax.random.split(key, self.max_new_tokens + 1)
        _, history = jax.lax.scan(act, self.reset(keys[0], rows), keys[1:])
        seen, actions, logp = (jnp.moveaxis(x, 0, 2) for x in history)
        mask = jnp.ones(actions.shape, bool)
        return Rollout(prompts, actions, mask, logp, mask.any(-1), observations=seen)

    @property
    def vocabulary(self) -> int:
        return len(self.params[-1]["bias"])

    def token_logits(self, rollout: Rollout) -> Array:
        return _perceptron(self.params, rollout.observations)

    def score(self, rollout: Rollout) -> Scores:
        return categorical_scores(self.token_logits(rollout), rollout.tokens)

    @property
    def state_size(self) -> int:
        return len(self.params[-1]["weight"])

    def states(self, rollout: Rollout) -> Array:
        return _hidden(self.params, rollout.observations)
