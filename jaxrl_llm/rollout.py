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
from jax.typing import ArrayLike

from jaxrl_llm._stats import total_reward
from jaxrl_llm.errors import require
from jaxrl_llm.named_inputs import INPUTS

NO_TOKEN = -1
"""What pads a text that is given as an array of token ids."""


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

        An empty place has no token to train on, and no reward. Giving it one does not fill it.
        """
        is_blank = ~jnp.logical_or(self.finished, self.tokens.any(-1))
        return self.mask.any(-1) | ~(is_blank | jnp.isnan(jnp.atleast_3d(self.rewards)).all(-1))

    @property
    def total(self) -> Array:
        """`[P, G]`: the sum of each response's rewards, or NaN if it has none."""
        rewards = jnp.atleast_3d(self.rewards)
        if self.token_rewards is not None:
            earned = jnp.reshape(self.token_rewards, (*self.mask.shape, -1))
            rewards += earned.sum(2, where=self.mask[..., None])
        return total_reward(jnp.where(self.present[..., None], rewards, jnp.nan))

    @property
    def lengths(self) -> Array:
        """`[P, G]`: the tokens in each response, with any prefix or tool's output."""
        return jnp.asarray(lengths_of(self.mask))

    @property
    def responses(self) -> Array:
        """`[P, G, T]`: the tokens padded with -1, as `RolloutEngine.given` takes them."""
        is_written = jnp.arange(self.tokens.shape[-1]) < self.lengths[..., None]
        return jnp.where(is_written, self.tokens, NO_TOKEN)

    def prefixes(self, lengths: ArrayLike) -> Array:
        """Cut each response short, for `RolloutEngine.sample` to go on from.

        Args:
            lengths: How many tokens to keep. Give one number, `[C]` for C cuts of each response, or
                `[P, G, C]` for each response's own.

        Returns:
            Token ids `[P, G, C, T]`, padded with -1.
        """
        is_kept = jnp.arange(self.tokens.shape[-1]) < jnp.atleast_1d(lengths)[..., None]
        require(
            is_kept.ndim in (2, 4),
            f"prefixes takes a number, [cuts] or [prompts, group, cuts], not {jnp.shape(lengths)}.",
        )
        return jnp.where(is_kept, self.responses[:, :, None], NO_TOKEN)

    def with_inputs(self, **inputs: ArrayLike) -> "Rollout":
        """Attach arrays, which the method's advantage, loss and variables can then name.

        Args:
            **inputs: Each is one value, or has one for each prompt `[P]`, response `[P, G]` or
                token `[P, G, T]`. Of the built-in inputs, only `values` can be attached.

        Returns:
            The rollout with these in its `inputs`, each as `[P, G]` or `[P, G, T]`.
        """
        added = {}
        for name, value in inputs.items():
            require(
                name not in INPUTS or name == "values",
                f"There is an input {name} already. Give with_inputs another name.",
            )
            by_token = name == "values" or np.ndim(value) > 2
            shape = self.mask.shape if by_token else self.mask.shape[:2]
            added[name] = spread(value, shape, f"The input {name}")
        return self._replace(inputs=(self.inputs or {}) | added)

    def with_rewards(self, rewards: ArrayLike) -> "Rollout":
        """Replace each response's rewards, and those of its tokens.

        Args:
            rewards: `[P, G]`, or `[P, G, K]` if the task has K rewards.

        Returns:
            The rollout with these rewards. Its empty places stay empty.
        """
        given = jnp.atleast_3d(jnp.asarray(rewards, float))
        require(
            given.shape[:2] == self.mask.shape[:2] and np.ndim(rewards) > 1,
            f"with_rewards takes [prompts, group] = {self.mask.shape[:2]},"
            f" not {np.shape(rewards)}.",
        )
        kept = jnp.where(self.present[..., None], given, jnp.nan)
        return self._replace(rewards=kept, token_rewards=None)

    def where(self, condition: ArrayLike) -> "Rollout":
        """Keep some responses, and leave the others' places empty.

        An empty place counts in no advantage and no loss, and the network is not run on it.

        Args:
            condition: True for the prompts `[P]` or the responses `[P, G]` to keep.

        Returns:
            A rollout of the same shape.
        """
        kept = spread(condition, self.mask.shape[:2], "The condition").astype(bool)

        def emptied(x: Array, empty: Any = 0) -> Array:
            return jnp.where(spread(kept, x.shape), x, jnp.full_like(x, empty))

        rewards = None if self.rewards is None else emptied(jnp.float32(self.rewards), jnp.nan)
        return self.map_responses(emptied)._replace(rewards=rewards)

    def take(self, indices: ArrayLike, axis: int = 1) -> "Rollout":
        """Choose responses within each group, or whole groups, by their places.

        Args:
            indices: For n responses of each group, `[P, n]`, or `[n]` for the same places in all.
                With `axis=0`, `[n]` for n groups.
            axis: 1 to choose responses, or 0 to choose groups.

        Returns:
            A rollout that holds only those.
        """
        places, count = jnp.asarray(indices), len(self.mask)
        fits = places.ndim == 1 or (axis == 1 and places.ndim == 2 and len(places) == count)
        require(
            axis in (0, 1) and fits and jnp.issubdtype(places.dtype, jnp.integer),
            f"take needs whole numbers [n] or, along axis 1, [{count}, n]. It was given "
            f"{places.dtype}{list(places.shape)} and axis {axis}. For a condition, use where.",
        )
        if axis == 0:
            groups: Rollout = jax.tree.map(lambda x: jnp.asarray(x)[places], self)
            return groups
        return self.map_responses(lambda x: jnp.asarray(x)[jnp.arange(count)[:, None], places])

    def best(self, count: int = 1) -> "Rollout":
        """Choose the responses with the highest `total` in each group.

        Args:
            count: How many to keep. Among equals, the earlier come first.

        Returns:
            A rollout with groups of `count`, from the best down.
        """
        return self.take(jnp.argsort(-self.total, axis=1, stable=True)[:, :count])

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


def spread(value: Any, shape: tuple[int, ...], name: str = "") -> Array:
    """Repeat `value` along the last axes of `shape`, so that `[P]` is one value for each prompt."""
    x = jnp.asarray(value)
    require(
        x.ndim <= len(shape) and all(a in (1, b) for a, b in zip(x.shape, shape, strict=False)),
        f"{name} has shape {x.shape}, which does not fit {shape}. Its first axis is the prompts.",
    )
    return jnp.broadcast_to(x.reshape(*x.shape, *[1] * (len(shape) - x.ndim)), shape)


def lengths_of(mask: Any) -> Any:
    """Each response's length up to its last unmasked token, given a mask `[..., T]`.

    Masked tokens before that one, such as a tool's output, count towards the length.
    """
    return (mask * (1 + np.arange(mask.shape[-1]))).max(-1)


def until_first(ends: Array) -> Array:
    """A mask that is true up to and including each response's first true entry in `ends`."""
    return ends.cumsum(-1) - ends == 0
