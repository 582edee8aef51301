"""Select the graded groups that a step trains on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm import advantages
from jaxrl_llm.errors import require
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.step import pairs
from jaxrl_llm.step.rounds import Metrics, of_collected, of_rollout, over_rounds
from jaxrl_llm.step.setup import Setup


class Experience(NamedTuple):
    """The groups that one step trains on, from one round of sampling or several.

    Attributes:
        rollout: The selected groups. For a loss on pairs, each is cut down to two responses.
        inputs: The named inputs computed so far, such as `ref_logp`, each `[P, ...]`.
        kept: `[P]`: whether each group is trained on. It is false for a group that gave no pair,
            and for a tied group that dynamic sampling has not replaced.
        rounds: The number of rounds of sampling so far.
        sums: The metrics of sampling, combined over the rounds. Dropped groups count too.
        lowest: The lowest reward seen, which is checked against the method's `reward_range`.
        highest: The highest reward seen.
        visited: The prompt ids and the mean rewards of every sampled group, each
            `[sampling_rounds, P]`. It is None unless the method reads `past_rewards` or `visits`.
        critic_prompts: A privileged critic's prompts, which hold text that the policy must not see.
        teacher_prompts: The same for the teacher, if the method has `teacher_sees`.
    """

    rollout: Rollout
    inputs: dict[str, Array]
    kept: Array
    rounds: Array
    sums: dict[str, Array]
    lowest: Array
    highest: Array
    visited: Any = None
    critic_prompts: Prompts | None = None
    teacher_prompts: Prompts | None = None

    def with_inputs(self, **inputs: Array) -> "Experience":
        return self._replace(inputs=self.inputs | inputs)


def select(
    setup: Setup,
    graded: Rollout,
    earlier: Experience | None = None,
    usage: Metrics | None = None,
    sampled: Rollout | None = None,
) -> Experience:
    """Choose what to train on from one round of graded responses, and merge any `earlier` rounds.

    A loss on pairs gets each group's best and worst response. Dynamic sampling keeps the groups
    whose first reward is not tied. Any other method keeps everything. `usage` holds the sampler's
    own metrics, which are logged with those of the round. If the method collects its own rollout,
    `sampled` is what the policy sampled for that, and is what the logged rewards describe.
    """
    graded = _with_token_rewards(graded)
    method, inputs, rollout = setup.method, {}, graded
    if "greedy_rewards" in setup.needs.inputs:
        inputs["greedy_rewards"] = graded.rewards[:, -1]
        rollout = graded.map_responses(lambda x: x[:, :-1])
    own = rollout if sampled is None else _with_token_rewards(sampled)
    sums = of_rollout(setup, own) | {"generated_tokens": graded.mask.sum()}
    if sampled is not None:
        sums |= of_collected(setup, own, rollout)
    sums |= usage or {}
    if earlier is not None:
        sums = over_rounds(earlier.sums, sums, earlier.rounds, own.rewards.size)
    # A critic learns the sum of the rewards, so its range applies to that sum.
    bounded = advantages.total(rollout.rewards) if method.critic else rollout.rewards

    visited = _visited(setup, own) if setup.needs.past_rewards else None

    kept = jnp.ones(len(rollout.mask), bool)
    if setup.fixed_responses:
        pass  # in offline data `chosen` stays first, even if its reasoning is unfinished
    elif setup.needs.pairs:
        rollout, kept = pairs.best_and_worst(rollout)
    elif method.sampling_rounds > 1:
        kept = advantages.untied(rollout.rewards[..., 0])
    new = Experience(
        rollout, inputs, kept, jnp.int32(1), sums, jnp.nanmin(bounded), jnp.nanmax(bounded), visited
    )
    return new if earlier is None else _filled(earlier, new)


def _with_token_rewards(rollout: Rollout) -> Rollout:
    """Add the sum of a response's token rewards to its `rewards`, so that every method counts them.

    In the result, `token_rewards` is `[P, G, T]`, summed over the K rewards.
    """
    if rollout.token_rewards is None:
        return rollout
    earned, wanted = (
        jnp.asarray(rollout.token_rewards, float),
        (*rollout.mask.shape, rollout.rewards.shape[-1]),
    )
    if earned.shape == rollout.mask.shape:
        earned = earned[..., None]
    require(
        earned.shape == wanted,
        f"token_rewards has shape {jnp.shape(rollout.token_rewards)}, not [prompts, group, tokens, "
        f"rewards] = {wanted}. With one reward, the last axis may be left out.",
    )
    earned = jnp.where(rollout.mask[..., None], earned, 0)
    return rollout._replace(rewards=rollout.rewards + earned.sum(2), token_rewards=earned.sum(-1))


def _visited(setup: Setup, rollout: Rollout) -> tuple[Array, Array]:
    """This round's prompt ids and mean rewards, as the first row of `Experience.visited`.

    Empty groups and later rounds hold an id past the end of the data, which `hooks.py` ignores.
    """
    shape, size = (setup.method.sampling_rounds, len(rollout.mask)), setup.num_prompts
    drawn = jnp.where(rollout.present.any(-1), rollout.prompts.ids % size, size)
    ids = jnp.full(shape, size).at[0].set(drawn)
    return ids, jnp.zeros(shape).at[0].set(jnp.nanmean(advantages.total(rollout.rewards), -1))


def _filled(earlier: Experience, new: Experience) -> Experience:
    """Dynamic sampling: replace the groups that `earlier` did not keep with kept ones of `new`."""
    kept = jnp.concatenate([earlier.kept, new.kept])
    chosen = jnp.argsort(~kept, stable=True)[: len(new.kept)]
    rollout, inputs = jax.tree.map(
        lambda first, second: jnp.concatenate([first, second])[chosen],
        (earlier.rollout, earlier.inputs),
        (new.rollout, new.inputs),
    )
    merged = Experience(
        rollout,
        inputs,
        kept[chosen],
        earlier.rounds + 1,
        new.sums,
        jnp.fmin(earlier.lowest, new.lowest),
        jnp.fmax(earlier.highest, new.highest),
        jax.tree.map(lambda old, x: old.at[earlier.rounds].set(x[0]), earlier.visited, new.visited),
    )
    # The lanes of a sweep sample together until all are full. One that is full ignores the round.
    full = earlier.kept.all()
    result: Experience = jax.tree.map(lambda x, y: jnp.where(full, x, y), earlier, merged)
    return result
