"""What the training step asks of a task that is pure JAX."""

import dataclasses
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts, Rollout


class DeviceTask(struct.PyTreeNode, kw_only=True):
    """The base class of tasks that are written in JAX, so that a whole run on one can be compiled.

    To make your own, subclass this and define `rewards` as a pure JAX function. The other methods
    are optional. A task is a frozen dataclass and a JAX pytree, and so are its subclasses. Declare
    any field that is not an array with `flax.struct.field(pytree_node=False)`.

    In the shapes below, `P` is the number of prompts in a batch, `G` the responses to each prompt,
    `S` the tokens in a prompt, `T` the tokens in a response and `K` the number of rewards.

    Attributes:
        size: The number of prompts in the task. Their ids run from 0 to `size - 1`.
        reward_names: A name for each of the `K` rewards, as it appears in the metrics.
    """

    size: int = struct.field(pytree_node=False, default=1)
    reward_names: tuple[str, ...] = struct.field(pytree_node=False, default=("reward",))

    def prompts(self, ids: Array) -> Prompts:
        """Look up a batch of prompts by their ids.

        Args:
            ids: The prompts' ids, as an integer array `[P]`.

        Returns:
            `Prompts` with tokens `[P, S]`. By default a prompt has one token, which is its id.
        """
        return Prompts(ids, ids[:, None], jnp.ones((len(ids), 1), bool))

    def rewards(self, rollout: Rollout, key: Array) -> Array:
        """Grade each response of a rollout. A subclass must define this.

        Args:
            rollout: The responses, with tokens `[P, G, T]`. `rollout.prompts.ids` says which
                prompts they answer.
            key: A JAX random key, for rewards that are noisy.

        Returns:
            An array `[P, G]` for one reward, or `[P, G, K]` in the order of `reward_names`. NaN
                marks a missing reward.
        """
        raise NotImplementedError(f"{type(self).__name__} must define rewards")

    def token_rewards(self, rollout: Rollout, key: Array) -> Array | None:
        """Give rewards to individual tokens, in addition to the `rewards` of whole responses.

        Args:
            rollout: The responses, with tokens `[P, G, T]`.
            key: A JAX random key, for rewards that are noisy.

        Returns:
            An array `[P, G, T]`, or `[P, G, T, K]` for several rewards. The default is None, which
                gives no such rewards.
        """
        return None

    def monitor(self, policy: Policy, rollout: Rollout) -> dict[str, Array]:
        """Compute extra metrics, which are logged at each step and never trained on.

        Args:
            policy: The policy that sampled the rollout.
            rollout: The step's responses, with tokens `[P, G, T]`. If the method has a `collect`,
                they are the first that it sampled, and `rollout.present` marks those it asked for.

        Returns:
            A dict of scalars, each of which is logged as `monitor/NAME`. By default it is empty.
        """
        return {}

    def columns(self) -> dict[str, Array]:
        """Give arrays that a method can name, as it names the columns of a text task's data.

        Returns:
            A dict of arrays with a row for each prompt. A text, such as an expert's response for
                `collect`, is token ids `[size, T]` padded with -1. By default it is empty.
        """
        return {}

    def privileged_prompts(self, ids: Array) -> Prompts:
        """Return the prompts with added information that only a critic or a teacher may see.

        Define this to train with a privileged critic or with `teacher_sees`, for example by adding
        the answer to each prompt.

        Args:
            ids: The prompts' ids, as an integer array `[P]`.

        Returns:
            `Prompts` with the same ids. They may be longer than the policy's prompts.

        Raises:
            InputError: If the subclass does not define this method.
        """
        raise InputError(
            f"The task {type(self).__name__} has nothing privileged to show a critic or a "
            "teacher. Define privileged_prompts, or leave privileged and teacher_sees off."
        )

    def empty_trace_prompts(self, ids: Array) -> Prompts:
        """Return the prompts with an empty reasoning trace, so that the policy answers at once.

        Define this and `trace_lengths` for a method that compares responses with and without a
        trace, as BVPO does.

        Args:
            ids: The prompts' ids, as an integer array `[P]`.

        Returns:
            `Prompts` with the same ids, each ending with a trace that is already closed.

        Raises:
            InputError: If the subclass does not define this method.
        """
        raise InputError(
            f"This method needs a policy that writes traces, and the task {type(self).__name__} "
            "has none. Use the task running-sum, define empty_trace_prompts, or use dpo."
        )

    def trace_lengths(self, rollout: Rollout) -> Array | None:
        """Count the tokens in each response's reasoning trace, for `Rollout.trace_lengths`.

        Args:
            rollout: The responses, with tokens `[P, G, T]`.

        Returns:
            An integer array `[P, G]` of the tokens up to and including the one that closes the
                trace. It holds 0 where the prompt already closed the trace, and -1 where the trace
                was never closed. The default is None, for a task without traces.
        """
        return None

    def describe(self) -> dict[str, Any]:
        """Describe the task for a run folder, so that a run cannot resume with a different one.

        Returns:
            A dict with the name of the class, the fields that are not arrays, and a hash of the
                arrays.
        """
        content = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(self))
        fields = dataclasses.fields(self)
        static = {
            f.name: getattr(self, f.name) for f in fields if f.metadata.get("pytree_node") is False
        }
        return {
            "task": type(self).__name__,
            "task_settings": static,
            "data": hashlib.sha256(content).hexdigest()[:16],
        }


def graded(task: DeviceTask, rollout: Rollout, key: Array) -> Rollout:
    """`rollout` with the task's rewards `[P, G, K]`, and the lengths of any traces."""
    rewards = jnp.atleast_3d(task.rewards(rollout, key))
    wanted = (*rollout.finished.shape, len(task.reward_names))
    require(
        rewards.shape == wanted,
        f"The task's rewards have shape {rewards.shape}, not [prompts, group, rewards] = "
        f"{wanted}. Return one for each response and each of the task's reward_names.",
    )
    return rollout._replace(
        rewards=rewards.astype(float),
        token_rewards=task.token_rewards(rollout, jax.random.fold_in(key, 1)),
        trace_lengths=task.trace_lengths(rollout),
    )
