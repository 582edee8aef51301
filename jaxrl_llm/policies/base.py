"""What the training step asks of a policy."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_llm import hosts
from jaxrl_llm.errors import InputError
from jaxrl_llm.models import frozen, stacks
from jaxrl_llm.rollout import Prompts, Rollout, Scores


def corner(x: Any) -> Any:
    """A small part of an array, which is enough to tell two models apart."""
    return x[(slice(4),) * (x.ndim - 1) + (slice(256),)] if np.ndim(x) else x


def _exact_corner(x: Any) -> np.ndarray:
    if stacks.is_split(x):
        return np.stack([_exact_corner(layer) for layer in x.by_layer[:4]])
    return np.asarray(hosts.whole(corner(frozen.unrounded(x))), np.float32)


def digest(tree: Any) -> str:
    """Hash a small part of each array in `tree`, as a cheap fingerprint of a model's weights.

    Weights have the same fingerprint whether or not they are frozen.
    """
    corners = map(_exact_corner, jax.tree.leaves(tree, is_leaf=stacks.is_split))
    return hashlib.sha256(b"".join(x.tobytes() for x in corners)).hexdigest()[:16]


class Policy(struct.PyTreeNode, kw_only=True):
    """The base class of everything that can be trained: parameters, with ways to sample and score.

    To train a network of your own, subclass this and define `sample` and `score` as pure JAX
    functions. A critic also needs `states` and `state_size`. `exact_gradient` also needs
    `vocabulary`, and `ends` if responses can end early. A token may stand for any discrete action.

    A policy is a frozen dataclass and a JAX pytree, and so are its subclasses. Declare any field
    that is not an array with `flax.struct.field(pytree_node=False)`. To change a field, make a
    copy, as in `policy.replace(max_new_tokens=8)`.

    In the shapes below, `P` is the number of prompts, `G` the responses to each prompt and `T` the
    tokens in a response.

    Attributes:
        params: The trainable parameters, as any pytree of arrays. Training changes no other field.
        max_new_tokens: The most tokens in a response.
    """

    params: Any
    max_new_tokens: int = struct.field(pytree_node=False, default=1)

    def sample(
        self, prompts: Prompts, key: Array, group: int, greedy: Array | bool = False
    ) -> Rollout:
        """Sample a group of responses to each prompt. A subclass must define this.

        Args:
            prompts: A batch of `P` prompts.
            key: The JAX random key for the draws.
            group: `G`, the number of responses to each prompt.
            greedy: Which responses take the likeliest token at every position instead of sampling.
                Give one boolean for all of them, or a boolean array `[G]`.

        Returns:
            A `Rollout` without rewards. Its `tokens`, `mask` and `logp` are `[P, G, T]`, and its
                `finished` is `[P, G]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define sample")

    def score(self, rollout: Rollout) -> Scores:
        """Compute the log-probs of a rollout's tokens. A subclass must define this.

        Args:
            rollout: Prompts and their responses, with tokens `[P, G, T]`.

        Returns:
            `Scores` with each token's `logp` and the `entropy` of the distribution at its position.
                Both are `[P, G, T]`, and must be differentiable with respect to `params`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define score")

    def token_logits(self, rollout: Rollout) -> Array:
        """Compute the logits from which each of a rollout's tokens is drawn.

        Only a method that names `logits`, `top_logp` or their like needs this.

        Args:
            rollout: Prompts and their responses, with tokens `[P, G, T]`.

        Returns:
            An array `[P, G, T, vocabulary]`, whose softmax is the distribution that `score` uses.
        """
        name = type(self).__name__
        raise InputError(f"This method reads whole distributions, so {name} needs token_logits.")

    def states(self, rollout: Rollout) -> Array:
        """Compute the network's hidden state just before each token. Only a critic needs this.

        A critic has its own copy of `params`, and predicts values with a linear head on these
        states.

        Args:
            rollout: Prompts and their responses, with tokens `[P, G, T]`.

        Returns:
            An array `[P, G, T, state_size]`. The state at a position must not depend on the token
                at that position or on later ones.
        """
        raise NotImplementedError(f"{type(self).__name__} must define states")

    @property
    def state_size(self) -> int:
        """The size of the last axis of `states`. Only a critic needs this."""
        raise InputError(f"For a critic, {type(self).__name__} must define states and state_size.")

    @property
    def vocabulary(self) -> int:
        """The number of different tokens. Only `exact_gradient` and `exact_mixing` need this."""
        raise NotImplementedError(f"{type(self).__name__} must define vocabulary")

    def ends(self, prompts: Prompts, tokens: Array) -> Array:
        """Mark the tokens that would end a response, for `exact_gradient` and `exact_mixing`.

        Args:
            prompts: A batch of `P` prompts.
            tokens: Possible responses to them, as token ids `[P, G, T]`.

        Returns:
            A boolean array `[P, G, T]`. A response ends with its first True. By default all are
                False, so every response has `max_new_tokens` tokens.
        """
        return jnp.zeros(tokens.shape, bool)

    def describe(self) -> dict[str, Any]:
        """Describe the policy for a run folder, so that a run cannot resume with a different one.

        Returns:
            A dict of settings that can be written as JSON. By default it holds the name of the
                class, a hash of a small part of each of the policy's arrays, and `max_new_tokens`.
        """
        return {
            "policy": type(self).__name__,
            "starting_policy": digest(self),
            "max_new_tokens": self.max_new_tokens,
        }
