"""The step as users call it: `init`, `sample`, `update` and `step`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm import advantages
from jaxrl_llm.errors import InputError, require, require_seed
from jaxrl_llm.method import check_rewards
from jaxrl_llm.models import layout
from jaxrl_llm.models.kernels import graphs
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.step import learner
from jaxrl_llm.step.experience import select
from jaxrl_llm.step.metrics import Metrics
from jaxrl_llm.step.setup import Setup, on_mesh
from jaxrl_llm.step.state import State


class Learner(struct.PyTreeNode):
    """One method's training step, as pure functions of an explicit state.

    Make one with `jaxrl_llm.learner`. The state holds everything that training changes, including
    the trained weights (`state.params`), the optimiser's state and the number of finished steps
    (`state.step`).

    The functions are already compiled, and they also work under `jit`, `scan` and `vmap`. If you
    wrap them in your own `jit`, pass the learner in as an argument. Otherwise a large model's
    weights become constants of the compiled program.

    In the shapes below, `P` is the number of prompts, `G` the responses to each prompt, `T` the
    tokens in a response and `K` the number of rewards.
    """

    _setup: Setup

    def init(self, seed: ArrayLike = 0) -> State:
        """Create the training state as it is before the first step.

        Args:
            seed: Fixes every later random draw. It is a whole number from 0 to `2**32 - 1`, and may
                be traced, so that `vmap` can run several seeds at once.

        Returns:
            The state, whose `params` are a float32 copy of the policy's.
        """
        if isinstance(seed, int):
            require_seed(seed)
            seed = np.uint32(seed)
        state: State = _init(self._setup, jnp.asarray(seed).astype(jnp.uint32))
        return state

    def sample(self, state: State, prompts: Prompts, attempt: ArrayLike = 0) -> Rollout:
        """Sample a group of responses to each prompt, without grading them.

        The responses come from the weights in `state`, except that an offline method, such as
        `dpo`, samples from the starting policy.

        Args:
            state: The state from `init`, `update` or `step`. The random draws follow from it, so
                they change after each update.
            prompts: `P` prompts, as `policy.encode(texts)` or `task.prompts(ids)` returns them.
            attempt: Give a different whole number to draw different responses from the same state.

        Returns:
            A `Rollout` with tokens `[P, G, T]` and no rewards. Add those with
                `rollout._replace(rewards=scores)`. If the method reads `greedy_rewards`, as ReMax
                does, each group ends with one extra, greedy response, which needs a reward too.
        """
        require(
            isinstance(prompts, Prompts),
            "sample takes Prompts, as policy.encode(texts) and task.prompts(ids) give them.",
        )
        rollout: Rollout = _sample(self._setup, state, prompts, jnp.asarray(attempt, jnp.int32))
        return rollout

    def update(
        self,
        state: State,
        rollout: Rollout,
        critic_prompts: Prompts | None = None,
        teacher_prompts: Prompts | None = None,
    ) -> tuple[State, Metrics]:
        """Train on one graded rollout, with all of the method's minibatches and epochs.

        Args:
            state: The state from `init` or an earlier update. It is not changed, and stays usable.
            rollout: The responses to train on. Its `rewards` have the shape `[P, G]`, or
                `[P, G, K]` if there are several rewards. NaN or None marks a missing reward.
            critic_prompts: The `P` prompts that a privileged critic reads in place of the
                rollout's, for example with the reference answer added. Leave it None if the critic
                is not privileged, or if the learner has a device task, which supplies its own.
            teacher_prompts: The same for the teacher, if the method has `teacher_sees`.

        Returns:
            The pair `(state, metrics)`, which holds the new state and a dict of the training
                metrics that `train` would log.

        Raises:
            InputError: If the rollout lacks something that the method needs, such as rewards, or if
                its rewards are infinite, have the wrong shape or lie outside the method's range.
        """
        setup, rollout = _checked(self._setup, rollout)
        result: tuple[State, Metrics] = _update(
            setup, state, rollout, critic_prompts, teacher_prompts
        )
        return result

    def step(self, state: State, _: None = None) -> tuple[State, Metrics]:
        """Take one step of `train` on a device task: choose prompts, sample, grade and update.

        Args:
            state: The state from `init` or an earlier step. It is not changed, and stays usable.
            _: Ignored. It lets you write `jax.lax.scan(learner.step, state, length=100)`.

        Returns:
            The pair `(state, metrics)`, which holds the new state and a dict of the step's metrics.

        Raises:
            InputError: If the learner was not given a device task.
        """
        require(
            self._setup.task is not None,
            "step needs a device task, since it grades inside JAX. For text, call sample, give "
            "the rollout its rewards, and call update.",
        )
        result: tuple[State, Metrics] = _step(self._setup, state)
        return result

    def policy(self, state: State) -> Policy:
        """Return the policy as it has been trained so far.

        Args:
            state: The state whose weights to use.

        Returns:
            A copy of the starting policy whose `params` are `state.params`.
        """
        return self._setup.policy.replace(params=state.params)


def _require_finite(name: str, rewards: Any) -> None:
    if (infinite := jnp.isinf(rewards)).any():
        raise InputError(
            f"The {name} must be finite in float32, but {name}{jnp.argwhere(infinite)[0].tolist()} "
            "is infinite. Use None or NaN for no reward."
        )


def _checked(setup: Setup, rollout: Rollout) -> tuple[Setup, Rollout]:
    """Check a user's rollout, reshape its rewards to `[P, G, K]` and name them in the setup."""
    method, shape = setup.method, rollout.finished.shape
    rewards = rollout.rewards
    if rewards is None:
        require(
            rollout.token_rewards is not None or not setup.needs.rewards,
            "The rollout has no rewards. Give them as in rollout._replace(rewards=scores).",
        )
        setup = setup.replace(ungraded=rollout.token_rewards is None)
        rewards = np.zeros(shape + getattr(rollout.token_rewards, "shape", ())[3:])
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(rewards)):
        try:
            with np.errstate(over="ignore"):
                rewards = np.asarray(rewards, np.float32)  # which makes NaN of None
        except (TypeError, ValueError, OverflowError):
            raise InputError(
                f"The rewards must be numbers in float32, of shape [prompts, group] = {shape}."
            ) from None
        _require_finite("rewards", rewards)
    earned = rollout.token_rewards
    if isinstance(earned, np.ndarray | Array) and not isinstance(earned, jax.core.Tracer):
        _require_finite("token_rewards", jnp.asarray(earned, float))
    rewards = jnp.asarray(rewards, float)
    count = len(setup.reward_names) or (rewards.shape[2] if rewards.ndim == 3 else 1)
    require(
        rewards.shape == (*shape, count) or (rewards.shape, count) == (shape, 1),
        f"The rewards have shape {rewards.shape}, not [prompts, group, rewards] = "
        f"{(*shape, count)}. With one reward, the last axis may be left out.",
    )
    require(
        rollout.trace_lengths is not None or "thinking" not in setup.needs.inputs,
        f"{method.name} tells responses with a trace from those without, so the rollout needs "
        "trace_lengths: rollout._replace(trace_lengths=policy.trace_lengths(rollout)).",
    )
    rollout = rollout._replace(
        rewards=rewards.reshape(*shape, count), mask=jnp.asarray(rollout.mask, bool)
    )

    ids, span = rollout.prompts.ids, method.reward_range
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((rewards, ids, span))):
        bounded = advantages.total(rewards) if method.critic else rewards
        check_rewards(method, jnp.nanmin(bounded), jnp.nanmax(bounded))
        if (
            setup.needs.by_prompt or setup.columns
        ) and not 0 <= ids.min() <= ids.max() < setup.num_prompts:
            raise InputError(
                f"The prompts' ids must be from 0 to {setup.num_prompts - 1}, since {method.name} "
                "tells the prompts apart. Raise num_prompts, or correct the ids."
            )
    names = setup.reward_names or tuple(f"reward_{k}" for k in range(1, count + 1))
    return setup.replace(reward_names=names), rollout


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function(setup, ...)`. Any weights that it returns are sharded like the policy's."""

    @functools.wraps(function)
    def placed(setup: Setup, *args: Any) -> Any:
        with on_mesh(setup):
            result = function(setup, *args)
        if setup.sizes.mesh is None:
            return result
        return jax.lax.with_sharding_constraint(result, layout.shardings(result, setup.sizes.mesh))

    return graphs.jit(placed)


_init = _compiled(learner.start)


@_compiled
def _sample(setup: Setup, state: State, prompts: Prompts, attempt: Array) -> Rollout:
    rollout, _ = learner.sample(setup, state, prompts, attempt)
    return (
        rollout._replace(trace_lengths=setup.task.trace_lengths(rollout)) if setup.task else rollout
    )


@_compiled
def _update(
    setup: Setup,
    state: State,
    rollout: Rollout,
    critic_prompts: Prompts | None,
    teacher_prompts: Prompts | None,
) -> tuple[State, Metrics]:
    given = select(setup, rollout)._replace(
        critic_prompts=critic_prompts, teacher_prompts=teacher_prompts
    )
    experience = learner.informed(setup, given)
    state, _, metrics = learner.learn(setup, state, experience)
    return state, metrics


@_compiled
def _step(setup: Setup, state: State) -> tuple[State, Metrics]:
    state, _, metrics = learner.step(setup, state)
    return state, metrics
