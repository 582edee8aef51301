"""The arrays that flow through a training step.

In the shapes, P is the number of prompts, G the number of responses to each, S the padded length of
a prompt, T the padded length of a response, and K the number of rewards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Prompts(NamedTuple):
    """A batch of P prompts, padded on the left to S tokens.

    Attributes:
        ids: `[P]`, each prompt's position in its data set.
        tokens: `[P, S]`, the prompts' token ids.
        mask: `[P, S]`, true on a prompt's tokens and false on the padding.
    """

    ids: Array
    tokens: Array
    mask: Array


class Rollout(NamedTuple):
    """A group of G responses to each of P prompts, padded on the right to T tokens.

    A token may be any discrete action. A masked token that comes before a response's last unmasked
    token is context, such as a tool's output: later tokens see it, but it is not trained on. The
    masked tokens after the last unmasked one are padding.

    Attributes:
        prompts: The prompts that were answered.
        tokens: `[P, G, T]`, the responses' token ids.
        mask: `[P, G, T]`, true on the tokens to train on, which include the stop token.
        logp: `[P, G, T]`, the tokens' log-probs under the policy that sampled them.
        finished: `[P, G]`, true if the response ended by itself and was not cut off.
        rewards: `[P, G, K]` for K rewards, with NaN where one is missing. It is None until the
            rollout has been graded.
        observations: `[P, G, ...]`, anything else that the policy needs to score its actions.
        trace_lengths: `[P, G]`, if the model writes reasoning traces. Each is the number of tokens
            in the trace, up to and including its closing mark. It is 0 if the prompt had already
            closed the trace, and -1 if the trace was never closed.
        entropy: `[P, G, T]`, the policy's entropy at each token, if the sampler recorded it. The
            trainer can then skip the responses that give no gradient, such as those of tied groups,
            and still log the entropy.
        token_rewards: `[P, G, T]`, or `[P, G, T, K]` with several rewards. These are rewards that
            single tokens earn, in addition to `rewards`.
        inputs: A dict of further arrays `[P, G]` or `[P, G, T]`, which a method's functions can
            name. `with_inputs` adds to it.
    """

    prompts: Prompts
    tokens: Array
    mask: Array
    logp: Array
    finished: Array
    rewards: Any = None
    observations: Any = None
    trace_lengths: Any = None
    entropy: Any = None
    token_rewards: Any = None
    inputs: Any = None

    @property
    def present(self) -> Array:
        """`[P, G]`: which places of a graded rollout hold a response. Groups may differ in size.

        An empty place has no token to train on, and no reward.
        """
        return self.mask.any(-1) | ~jnp.isnan(self.rewards).all(-1)

    def map_responses(self, function: Callable[[Array], Array]) -> "Rollout":
        """Apply a function to every array that has an entry for each response.

        Args:
            function: Takes an array `[P, G, ...]` and returns the array to put in its place.

        Returns:
            A rollout with the new arrays and the same prompts.
        """
        return Rollout(self.prompts, *jax.tree.map(function, self[1:]))


class Scores(NamedTuple):
    """What a policy computes for a rollout of P prompts, each with G responses of T tokens.

    Attributes:
        logp: `[P, G, T]`, the log-prob of each token.
        entropy: `[P, G, T]`, the entropy of the distribution over tokens at each position.
    """

    logp: Array
    entropy: Array


def lengths_of(mask: Any) -> Any:
    """Each response's length up to its last unmasked token, given a mask `[..., T]`.

    Masked tokens before that one, such as a tool's output, count towards the length.
    """
    return (mask * (1 + np.arange(mask.shape[-1]))).max(-1)


def until_first(ends: Array) -> Array:
    """A mask that is true up to and including each response's first true entry in `ends`."""
    return ends.cumsum(-1) - ends == 0
