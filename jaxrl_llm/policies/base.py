"""What the training step asks of a policy."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_llm.rollout import Prompts, Rollout, Scores


class Policy(struct.PyTreeNode, kw_only=True):
    """A pytree with two pure methods. Training changes `params` and no other field.

    Subclasses are dataclasses. Mark fields that are not arrays with
    `flax.struct.field(pytree_node=False)`, and get a changed copy with `replace`.
    """

    params: Any
    max_new_tokens: int = struct.field(pytree_node=False, default=1)

    def sample(
        self, prompts: Prompts, key: Array, group: int, greedy: Array | bool = False
    ) -> Rollout:
        """Draw `group` responses to each prompt. Those marked in `greedy` `[G]` take the best."""
        raise NotImplementedError(f"{type(self).__name__} must define sample")

    def score(self, rollout: Rollout) -> Scores:
        """The log-probs of a rollout's tokens, and the entropies, differentiable in `params`."""
        raise NotImplementedError(f"{type(self).__name__} must define score")

    @property
    def vocabulary(self) -> int:
        """How many different tokens there are. Only `exact_gradient` asks."""
        raise NotImplementedError(f"{type(self).__name__} must define vocabulary")

    def ends(self, prompts: Prompts, tokens: Array) -> Array:
        """Which of `tokens` `[P, G, T]` would end their response. Only `exact_gradient` asks."""
        return jnp.zeros(tokens.shape, bool)

    def describe(self) -> dict[str, Any]:
        """The settings to record in a run folder. A run resumes only if they are unchanged."""
        glimpses = (np.asarray(jnp.ravel(x)[:4096]).tobytes() for x in jax.tree.leaves(self))
        return {
            "policy": type(self).__name__,
            "starting_policy": hashlib.sha256(b"".join(glimpses)).hexdigest()[:16],
            "max_new_tokens": self.max_new_tokens,
        }
