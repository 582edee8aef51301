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
from jaxrl_llm.training import collect, critic, reference, step
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import initial


class _StandIn(Policy, kw_only=True):
    def score(self, rollout: Rollout) -> Scores:
        return Scores(rollout.logp * self.params, rollout.logp)

    def states(self, rollout: Rollout) -> Array:
        return self.score(rollout).logp[..., None]

    @property
    def state_size(self) -> int:
        return 1


def _probe(method: Method, objectives: int) -> Array:
    """What the method's own code makes of a fixed, made-up rollout: some losses and some rates."""
    settings = Settings.alone(method)
    rows = (4, method._drawn)
    policy = _StandIn(params=jnp.float32(0.9), max_new_tokens=objectives + 5)
    shape = (*rows, policy.max_new_tokens)

    def made_up(*shape: int) -> Array:
        return jnp.float32(np.sin(np.arange(1.0, 1 + np.prod(shape)) ** 2).reshape(shape) ** 2)

    low, high = method.reward_range or (0, 1)
    rewards = low + (high - low) * made_up(*rows, objectives)
    ids, mask = jnp.arange(rows[0]) % 2, made_up(*rows, 1) * shape[-1] >= jnp.arange(shape[-1])
    prompts = Prompts(ids, ids[:, None], ids[:, None] >= 0)
    graded = Rollout(prompts, mask.astype(int), mask, -3 * made_up(*shape), ~mask[..., -1], rewards)
    pool = collect.pool(method, graded._replace(trace_lengths=ids[:, None] * mask.sum(-1)))
    state = initial(method, policy, jnp.uint32(0), num_prompts=2)
    state, pool = reference.add(method, policy, state, pool, settings=settings)
    figures = [method._rate(jnp.int32(done)) for done in (0, 10, 100, 1000)]
    if method.critic:
        state = state._replace(critic=(state.critic[0] | {"weight": jnp.ones(1)}, state.critic[1]))
        state, pool, fitted = critic.update(method, policy, state, pool, prompts, settings=settings)
        figures += [
            fitted["critic/loss"],
            fitted["critic/lr"],
            jnp.float32(method.critic.warmup_steps),
        ]
    batch, memory = step.prepare(method, policy, state.memory, pool)
    step.diagnose(method, policy, state._replace(memory=memory), pool, batch)
    rollout, fixed = batch
    loss = method.loss._rescaled(method.mixing(state.gradients)) if method.mixing else method.loss
    scored = partial(loss, mask=rollout.mask, entropy=-rollout.logp, **fixed)
    losses = [scored(logp=rollout.logp * scale) for scale in (0.2, 1.5)]
    change, _ = method._optimizer(figures[0]).update(losses[0], state.optimizer, state.params)
    return jnp.stack([*losses, *figures, change])


def rehearse(method: Method, objectives: int) -> None:
    """Trace the method's own code on a stand-in policy, so that it raises whatever it would."""
    jax.eval_shape(partial(_probe, method, objectives))


def fingerprint(method: Method, objectives: int) -> list[float]:
    """Numbers that change with the method's advantage, loss or schedule, however it is named."""
    return list(jax.jit(partial(_probe, method, objectives))().tolist())


def idle_parts(method: Method, steps: int, size: int) -> list[str]:
    """Notes on parts of the method that cannot act in this run."""
    notes = []
    updates = min(method.minibatches, method.prompts) * method.epochs
    if updates == 1 and "old_logp" in method.loss.inputs:
        notes.append(
            "Note: with one update per rollout the ratio is 1 up to rounding, so clipping cannot "
            "act. Raise minibatches or epochs to study it."
        )
    drawn = steps * method.prompts * method.sampling_rounds
    if isinstance(method.advantage, Stateful) and drawn <= size:
        notes.append(
            f"Note: this run draws at most {drawn} of {size} prompts and so repeats none; the "
            "advantage's history cannot act. Train for longer or on fewer rows to study it."
        )
    if method.critic and method.critic.warmup_steps >= steps:
        notes.append(
            f"Note: the critic warms up for {method.critic.warmup_steps:g} steps, so the policy "
            "will not change in this run. Train for longer, or lower critic_warmup."
        )
    return notes
