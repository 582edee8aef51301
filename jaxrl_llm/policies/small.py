"""Small networks for the device tasks."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_llm.policies.base import Policy
from jaxrl_llm.rollout import Prompts, Rollout, Scores, until_first
from jaxrl_llm.sampling.score import categorical_scores

Layers = list[dict[str, Array]]


def init_layers(sizes: Sequence[int], seed: int) -> Layers:
    """A perceptron whose last layer is zero, so that it starts with no preference."""
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=(m, n)) / m**0.5 for m, n in itertools.pairwise(sizes)]
    weights[-1] *= 0
    return [{"weight": jnp.float32(w), "bias": jnp.zeros(w.shape[1], jnp.float32)} for w in weights]


def _perceptron(layers: Layers, x: Array) -> Array:
    for layer in layers[:-1]:
        x = jnp.tanh(x @ layer["weight"] + layer["bias"])
    return x @ layers[-1]["weight"] + layers[-1]["bias"]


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
        tokens = _pick(key, self.logits(prompts.ids)[:, None], shape, jnp.reshape(greedy, (-1, 1)))
        mask = until_first(self.ends(prompts, tokens))
        logp = categorical_scores(self.logits(prompts.ids)[:, None], tokens).logp
        return Rollout(prompts, tokens * mask, mask, logp * mask, mask.any(-1))

    def score(self, rollout: Rollout) -> Scores:
        scores = categorical_scores(self.logits(rollout.prompts.ids)[:, None], rollout.tokens)
        return Scores(*(jnp.where(rollout.mask, x, 0) for x in scores))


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

    def score(self, rollout: Rollout) -> Scores:
        return categorical_scores(_perceptron(self.params, rollout.observations), rollout.tokens)
