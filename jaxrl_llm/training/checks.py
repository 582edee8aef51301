"""Find what is wrong with a set-up, or idle in it, before anything is loaded or compiled."""

from functools import partial

import jax
import jax.numpy as jnp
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


def rehearse(method: Method, settings: Settings, objectives: int) -> None:
    """Trace the method's own code on a stand-in policy, so that it raises whatever it would."""
    rows = (settings.prompts, settings.group + method._needs("greedy_rewards"))
    policy = _StandIn(params=1.0, max_new_tokens=objectives + 1)

    def trace(seed: Array) -> None:
        ids, blank = jnp.zeros(rows[0], jnp.int32), jnp.zeros((*rows, policy.max_new_tokens))
        prompts = Prompts(ids, ids[:, None], ids[:, None] == 0)
        rewards = jnp.zeros((*rows, objectives))
        graded = Rollout(
            prompts, blank.astype(int), blank == 0, blank, jnp.ones(rows, bool), rewards
        )
        pool = collect.pool(method, graded, None, settings=settings)
        state = initial(method, policy, seed, num_prompts=1)
        rollout, fixed = step.prepare(method, policy, state.memory, pool, settings)[0]
        loss = partial(method.loss, mask=rollout.mask, **fixed)
        loss(logp=rollout.logp, entropy=rollout.logp)

    jax.eval_shape(trace, jnp.uint32(0))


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
