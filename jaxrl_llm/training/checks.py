"""Find what is wrong with a set-up, or idle in it, before anything is loaded or compiled."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.advantages import Stateful
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts, Rollout, Scores
from jaxrl_llm.training import collect, step
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import initial


class _StandIn(Policy, kw_only=True):
    def score(self, rollout: Rollout) -> Scores:
        return Scores(rollout.logp * self.params, rollout.logp)


def _probe(method: Method, settings: Settings, objectives: int) -> Array:
    """What the method's own code makes of a fixed, made-up rollout: some losses and some rates."""
    settings = Settings.checked(4, settings.group, None, {"data": 1})
    rows = (settings.prompts, settings.group + method._needs("greedy_rewards"))
    policy = _StandIn(params=jnp.float32(0.9), max_new_tokens=objectives + 5)
    shape = (*rows, policy.max_new_tokens)

    def made_up(*shape: int) -> Array:
        return jnp.float32(np.sin(np.arange(1.0, 1 + np.prod(shape)) ** 2).reshape(shape) ** 2)

    low, high = method.reward_range or (0, 1)
    rewards = low + (high - low) * made_up(*rows, objectives)
    ids, mask = jnp.arange(rows[0]) % 2, made_up(*rows, 1) * shape[-1] >= jnp.arange(shape[-1])
    prompts = Prompts(ids, ids[:, None], ids[:, None] >= 0)
    graded = Rollout(prompts, mask.astype(int), mask, -3 * made_up(*shape), ~mask[..., -1], rewards)
    pool = collect.pool(method, graded, None, settings=settings)
    state = initial(method, policy, jnp.uint32(0), num_prompts=2)
    rollout, fixed = step.prepare(method, policy, state.memory, pool, settings)[0]
    loss = partial(method.loss, mask=rollout.mask, entropy=-rollout.logp, **fixed)
    losses = [loss(logp=rollout.logp * scale) for scale in (0.2, 1.5)]
    rates = [method._rate(jnp.int32(done)) for done in (0, 10, 100, 1000)]
    change, _ = method._optimizer(rates[0]).update(losses[0], state.optimizer, state.params)
    return jnp.stack([*losses, *rates, change])


def rehearse(method: Method, settings: Settings, objectives: int) -> None:
    """Trace the method's own code on a stand-in policy, so that it raises whatever it would."""
    jax.eval_shape(partial(_probe, method, settings, objectives))


def fingerprint(method: Method, settings: Settings, objectives: int) -> list[float]:
    """Numbers that change with the method's advantage, loss or schedule, however it is named."""
    return list(jax.jit(partial(_probe, method, settings, objectives))().tolist())


def idle_parts(method: Method, settings: Settings, steps: int, size: int) -> list[str]:
    """Notes on parts of the method that cannot act in this run."""
    notes = []
    updates = min(method.minibatches, settings.prompts) * method.epochs
    if updates == 1 and "old_logp" in method.loss.inputs:
        notes.append(
            "Note: with one update per rollout the ratio is always 1, so clipping cannot act. "
            "Raise minibatches or epochs to study it."
        )
    drawn = steps * settings.prompts * method.sampling_rounds
    if isinstance(method.advantage, Stateful) and drawn <= size:
        notes.append(
            f"Note: this run draws at most {drawn} of {size} prompts and so repeats none; the "
            "advantage's history cannot act. Train for longer or on fewer rows to study it."
        )
    return notes
