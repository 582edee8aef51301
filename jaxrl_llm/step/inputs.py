"""What provides each named input. `named_inputs.py` has their table.

`by_name` gathers the inputs. Most come from `PROVIDERS`. One that costs a pass of a network comes
from a stage of `learner.STAGES`, such as `add_teacher`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm import advantages
from jaxrl_llm._stats import most_in_lanes
from jaxrl_llm.advantages.tokenwise import by_token, graded
from jaxrl_llm.method import rescores
from jaxrl_llm.named_inputs import INPUTS
from jaxrl_llm.policies import LanguageModel, Policy, filters
from jaxrl_llm.rollout import Rollout, Scores
from jaxrl_llm.step.experience import Experience
from jaxrl_llm.step.metrics import Metrics
from jaxrl_llm.step.micro_batches import Batch, MicroBatch, Outputs, fold, map_tokens
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.step.state import REFERENCE, State, Use, shared_inputs


def reads(name: str) -> Callable[[Setup, Experience], bool]:
    """The condition for a stage that provides the input `name`."""
    return lambda setup, _: name in setup.needs.inputs


def has_teacher(setup: Setup, experience: Experience) -> bool:
    """Whether a teacher needs a pass of its own. For its logits, it runs within the update."""
    if "teacher_logits" in setup.needs.inputs:
        return "teacher_logp" in setup.needs.inputs
    return setup.teacher is not None or bool(setup.method.teacher_sees)


def current(setup: Setup, state: State) -> Policy:
    """The policy with the weights that it has now."""
    return setup.policy.replace(params=state.params)


def logp_of(policy: Policy, rollout: Rollout, sizes: Sizes) -> Array:
    """The log-probs `[P, G, T]` of a rollout's tokens under `policy`."""
    return map_tokens(lambda part: part.scores(policy).logp, policy, rollout, sizes)


def scores_of(policy: Policy, rollout: Rollout, sizes: Sizes) -> Scores:
    """The log-probs and the entropies of a rollout's tokens under `policy`."""

    def scored(_: None, part: MicroBatch) -> tuple[None, Outputs]:
        return None, part.scores(policy)._asdict()

    _, scores, _ = fold(scored, None, Scores._fields, policy, Batch(rollout, None), sizes)
    return Scores(*(scores[name] for name in Scores._fields))


def rescore(
    setup: Setup, state: State, experience: Experience
) -> tuple[State, Experience, Metrics]:
    """Score the rollout with the current weights, in the forward pass that training uses.

    This adds `old_entropy`, and also `old_logp` if the method has `rescore` or corrects for stale
    tokens with a pass of its own. Without this stage both come from the sampler, which rounds
    differently and, with a lag, used older weights.
    """
    scores = scores_of(current(setup, state), experience.rollout, setup.sizes)
    if rescores(setup.method):
        experience = experience.with_inputs(old_logp=scores.logp)
    return state, experience.with_inputs(old_entropy=scores.entropy), {}


def needs_rescoring(setup: Setup, experience: Experience) -> bool:
    """Whether the method rescores, or reads an entropy that the sampler did not record."""
    unrecorded = experience.rollout.entropy is None
    return rescores(setup.method) or (unrecorded and "old_entropy" in setup.needs.inputs)


def reference_of(setup: Setup, state: State) -> Policy:
    """The reference policy, which is the starting policy unless the method moves its reference."""
    if setup.needs.moving_reference:
        return setup.policy.replace(params=state.own[REFERENCE])
    return setup.policy


def teacher_of(setup: Setup, state: State) -> Policy:
    """The run's teacher. Without one, a policy that is shown more than its prompt is its own."""
    teacher, policy = setup.teacher, setup.policy
    if teacher is None:
        own = reference_of if setup.method.teacher_is_reference else current
        return own(setup, state)
    are_language_models = isinstance(teacher, LanguageModel) and isinstance(policy, LanguageModel)
    if are_language_models and "teacher_logits" in setup.needs.inputs:
        return teacher.replace(temperature=cast(LanguageModel, policy).temperature)
    return teacher


def frozen_models(setup: Setup, state: State) -> dict[str, Policy]:
    """The models that the update runs beside the policy, by the input that holds their logits."""
    models = {"ref_logits": reference_of, "teacher_logits": teacher_of}
    return {name: of(setup, state) for name, of in models.items() if name in setup.needs.inputs}


def add_reference(
    setup: Setup, state: State, experience: Experience
) -> tuple[State, Experience, Metrics]:
    """Add `ref_logp`, the reference's log-probs of the rollout's tokens.

    For preference pairs that come with the data, each response's sum is computed the first time
    that the pair is drawn and then kept in `State.reference`.
    """
    rollout = experience.rollout

    def computed() -> Array:
        return logp_of(reference_of(setup, state), rollout, setup.sizes)

    if state.reference is None:
        return state, experience.with_inputs(ref_logp=computed()), {}
    stored = state.reference[rollout.prompts.ids]
    unseen = jnp.isnan(stored)
    sums = jax.lax.cond(
        most_in_lanes(unseen), lambda: jnp.where(unseen, computed().sum(-1), stored), lambda: stored
    )
    # Only each response's sum will be read, so the whole of it is put on the first token.
    logp = jnp.zeros_like(rollout.logp).at[..., 0].set(sums)
    state = state._replace(reference=state.reference.at[rollout.prompts.ids].set(sums))
    return state, experience.with_inputs(ref_logp=logp), {}


def add_teacher(
    setup: Setup, state: State, experience: Experience
) -> tuple[State, Experience, Metrics]:
    """Add `teacher_logp`. The teacher reads the policy's responses, perhaps after other prompts."""
    rollout = experience.rollout
    rollout = rollout._replace(prompts=experience.teacher_prompts or rollout.prompts)
    logp = logp_of(teacher_of(setup, state), rollout, setup.sizes)
    return state, experience.with_inputs(teacher_logp=logp), {}


class Selected(NamedTuple):
    """What a provider is given. A group that was not kept is masked, and has rewards of NaN."""

    setup: Setup
    state: State
    rollout: Rollout
    rewards: Array  # [P, G, K]


def _thinking(given: Selected) -> Array | None:
    lengths = given.rollout.trace_lengths
    return None if lengths is None else lengths != 0


def _token_rewards(given: Selected) -> Array:
    """What each token earned. Whatever a response earned as a whole is placed on its last token."""
    _, _, rollout, rewards = given
    if rollout.token_rewards is None:
        return jnp.nan_to_num(by_token(rewards, rollout.mask))
    rest = advantages.total(rewards) - rollout.token_rewards.sum(-1)
    placed = rollout.token_rewards + by_token(rest, rollout.mask)
    return jnp.where(graded(rewards, rollout.mask), placed, 0)


def _sampling_mask(given: Selected) -> Array | None:
    top_logp = (given.rollout.inputs or {}).get("top_logp")
    return None if top_logp is None else filters.sampling_mask(given.setup.policy, top_logp)


# Each gives its input, or None if this rollout has none.
PROVIDERS: dict[str, Callable[[Selected], Any]] = {
    "mask": lambda given: given.rollout.mask,
    "tokens": lambda given: given.rollout.tokens,
    "ids": lambda given: given.rollout.prompts.ids,
    "max_length": lambda given: given.setup.policy.max_new_tokens,
    "key": lambda given: given.state.key(Use.ADVANTAGE, given.state.step),
    "sampler_logp": lambda given: given.rollout.logp,
    "old_logp": lambda given: given.rollout.logp,  # `rescore` may replace this and the next
    "old_entropy": lambda given: given.rollout.entropy,
    "thinking": _thinking,
    "token_rewards": _token_rewards,
    "sampling_mask": _sampling_mask,
}


def by_name(
    setup: Setup, state: State, experience: Experience
) -> tuple[Rollout, Array, dict[str, Any]]:
    """Gather what an advantage is called with: the rewards, and the inputs that it may name.

    Returns the rollout, the rewards and the inputs by name. The rewards are `[P, G, K]`, or
    `[P, G]` if there is only one reward. In a group that was not kept, every token is masked and
    every reward is NaN.
    """
    kept = experience.kept[:, None, None]
    rollout = experience.rollout._replace(mask=experience.rollout.mask & kept)
    rewards = jnp.where(kept, rollout.rewards, jnp.nan)
    inputs = {
        name: provide(Selected(setup, state, rollout, rewards))
        for name, provide in PROVIDERS.items()
        if INPUTS[name].always or name in setup.needs.inputs
    }
    inputs = {name: x for name, x in inputs.items() if x is not None}
    inputs |= setup.columns_at(rollout.prompts.ids) | (rollout.inputs or {})
    inputs |= shared_inputs(state) | experience.inputs
    if rewards.shape[-1] == 1:
        rewards = rewards[..., 0]
        if "greedy_rewards" in inputs:
            inputs["greedy_rewards"] = inputs["greedy_rewards"][..., 0]
    return rollout, rewards, inputs
