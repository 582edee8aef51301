"""What the training step asks of a policy."""

from typing import Any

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

    def describe(self) -> dict[str, Any]:
        """The settings to record in a run folder. A run resumes only if they are unchanged."""
        return {"policy": type(self).__name__, "max_new_tokens": self.max_new_tokens}
