"""A method's learning rates and optimisers."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_llm._stats import Number, global_norm, is_zero
from jaxrl_llm.critic import RATE_FACTOR, Critic
from jaxrl_llm.method import Method
from jaxrl_llm.step import by_tensor
from jaxrl_llm.step.setup import Setup


def learning_rate(method: Method, step: Array, critic: Critic | None = None) -> Array:
    """The learning rate of the policy, or of `critic`, after `step` finished steps.

    A critic with an `lr` of its own uses that, without the method's warm-up or decay. Any other
    critic uses `RATE_FACTOR` times the policy's rate.
    """
    lr = method.lr if critic is None or critic.lr is None else critic.lr
    rate = jnp.asarray(lr(step) if callable(lr) else lr, jnp.float32)
    if critic and critic.lr is not None:
        return rate
    if not is_zero(method.warmup_steps):
        rate *= jnp.minimum(1, (step + 1) / jnp.maximum(method.warmup_steps, 1))
    if method.decay_steps is not None:
        rate *= optax.cosine_decay_schedule(1.0, 1)(step / method.decay_steps)
    return RATE_FACTOR * rate if critic else rate


def optimizer(
    setup: Setup, rate: Number, critic: Critic | None = None
) -> optax.GradientTransformation:
    """The optimiser of the policy, or of `critic`, with gradient clipping before it."""
    method = setup.method
    make = critic.optimizer if critic and critic.optimizer else method.optimizer
    if make:
        inner = make(rate)
    else:
        inner = optax.adamw(rate, method.b1, method.b2, weight_decay=method.weight_decay)
    if by_tensor.is_needed(make, setup.policy) and not setup.stacked_optimizer:
        split = by_tensor.of_critic if critic else by_tensor.of_policy
        inner = by_tensor.applied(inner, partial(split, setup.policy))
    return optax.chain(optax.stateless(partial(_clipped, norm_limit(method))), inner)


def norm_limit(method: Method) -> Number:
    return jnp.inf if method.max_grad_norm is None else method.max_grad_norm


def _clipped(limit: Number, grads: Any, params: Any) -> Any:
    """As `optax.clip_by_global_norm`, whose norm overflows after a huge reward and then gives 0."""
    norm = global_norm(grads)
    return jax.tree.map(lambda x: jnp.where(norm < limit, x, x / norm * limit), grads)
