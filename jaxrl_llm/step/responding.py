"""Make a round's responses, not yet graded: sample them, go on from prefixes, or score given ones.

Shapes: P prompts, G responses to each, T tokens in a response.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.errors import require
from jaxrl_llm.models import layout
from jaxrl_llm.policies import LanguageModel, Policy, running
from jaxrl_llm.policies.filters import filtered
from jaxrl_llm.rollout import NO_TOKEN, Prompts, Rollout, until_first
from jaxrl_llm.sampling.generate import Sampler, usage
from jaxrl_llm.sampling.slots import Begun, no_top
from jaxrl_llm.step import carry, order
from jaxrl_llm.step.inputs import scores_of
from jaxrl_llm.step.requests import EngineCall, ResponseRequest
from jaxrl_llm.step.rounds import Metrics
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State, Use


def respond(
    setup: Setup, state: State, request: ResponseRequest, attempt: Array
) -> tuple[Rollout, Metrics]:
    """The responses that a method's `collect` asks for, on a device task."""
    call, prompts, _, begun = request
    if call.is_given:
        stop = getattr(setup.policy, "stop_ids", ())[:1] or [NO_TOKEN]
        return written(setup, state, request, jnp.full((len(prompts.ids), 1), stop[0])), {}
    if call.has_prefixes and not running.has_slots(setup.policy):
        return _continued(setup, state, request, attempt), {}
    return sample(setup, state, prompts, attempt, call, begun)


def sample(
    setup: Setup,
    state: State,
    prompts: Prompts,
    attempt: Array,
    call: EngineCall | None = None,
    begun: Begun | None = None,
) -> tuple[Rollout, Metrics]:
    """Sample a group for each prompt, and one more greedy response if the method asks for it.

    `attempt` numbers the rounds of sampling within this step, so that each round draws different
    random numbers. A `call` by the method's `collect` has its own size and random numbers. Returns
    the rollout, without rewards, and metrics of how well a language model's sampler used the
    device. Other policies have no such metrics.
    """
    if running.has_slots(setup.policy):
        slots = sampler(setup, state, prompts, attempt, call)
        done = slots.advance(slots.start(begun))
        return slots.rollout(done), usage(done)

    policy, key, responses, greedy = _what_to_draw(setup, state, attempt, call)

    def draw(part: tuple[Prompts, Array]) -> Rollout:
        rollout: Rollout = policy.sample(layout.by_prompt(part[0]), part[1], responses, greedy)
        return with_top(policy, rollout, setup.top_kept)

    calls = setup.sizes.sampler_calls(len(prompts.ids))
    if calls == 1:
        return draw((prompts, key)), {}
    parts = jax.tree.map(lambda x: x.reshape(calls, -1, *x.shape[1:]), prompts)
    drawn = jax.lax.map(draw, (parts, jax.random.split(key, calls)))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), drawn), {}


def sampler(
    setup: Setup, state: State, prompts: Prompts, attempt: Array, call: EngineCall | None = None
) -> Sampler:
    """A language model's sampler for one round, with slots for `sample_batch` groups.

    However many responses a `call` asks for, it gets no more slots than a plain round would.
    """
    policy, key, responses, greedy = _what_to_draw(setup, state, attempt, call)
    groups = setup.sizes.sample_batch
    if setup.sizes.platform != "cpu":
        groups = groups or carry.groups_at_once(setup)
    slots = groups and groups * setup.needs.responses
    made = running.sampler(policy, prompts, key, responses, greedy, slots, setup.sizes.platform)
    sparse, has_prefixes = (call.is_sparse, call.has_prefixes) if call else (False, False)
    # With carrying over, drafts would let a sweep's other lanes change which groups end first.
    drafted = not setup.method.carry
    return dataclasses.replace(
        made, keep_top=setup.top_kept, sparse=sparse, packs_begun=has_prefixes, drafted=drafted
    )


def _sampling_policy(setup: Setup, state: State) -> Any:
    return setup.policy if setup.method.offline else setup.policy.replace(params=state.params)


def _what_to_draw(
    setup: Setup, state: State, attempt: Array, call: EngineCall | None
) -> tuple[Any, Array, int, Array]:
    """The policy that samples, its key, the responses to each prompt, and which are greedy."""
    policy = _sampling_policy(setup, state)
    key = state.key(Use.SAMPLE, order.position(setup, state, attempt))
    if call:
        return policy, call.own(key), call.group, jnp.full(call.group, call.greedy)
    responses = setup.needs.responses
    return policy, key, responses, jnp.arange(responses) >= setup.method.group


def with_top(policy: Policy, rollout: Rollout, count: int) -> Rollout:
    """Add the `count` likeliest tokens at each position, for a policy with its own `sample`."""
    if not count:
        return rollout
    logp, tokens = jax.lax.top_k(jax.nn.log_softmax(policy.token_logits(rollout)), count)
    return rollout._replace(inputs={"top_tokens": tokens, "top_logp": logp})


def begun_of(policy: Policy, prompts: Prompts, texts: Array) -> Begun:
    """Responses that hold `texts` `[P, G, T]`, each up to its first -1 or until it ends."""
    is_text = (texts >= 0).cumprod(-1) > 0
    tokens = jnp.where(is_text, texts, 0).astype(jnp.int32)
    ends = policy.ends(prompts, tokens) & is_text
    mask, zeros = is_text & until_first(ends), jnp.zeros(texts.shape, jnp.float32)
    return Begun(tokens * mask, mask, zeros, zeros, mask.sum(-1, dtype=jnp.int32), ends.any(-1))


def written(setup: Setup, state: State, request: ResponseRequest, ending: Array) -> Rollout:
    """The request's given responses, with the log-probs that the policy has for them.

    One that has not ended gets its prompt's `ending` `[P, E]`, which is padded with -1.
    """
    policy, prompts, begun = _sampling_policy(setup, state), request.prompts, request.begun
    assert begun is not None
    _require_plain_tokens(policy, prompts)
    beyond = jnp.arange(begun.tokens.shape[-1]) - begun.length[..., None]
    padded = jnp.pad(ending, ((0, 0), (0, 1)), constant_values=NO_TOKEN)
    appended = jax.vmap(jnp.take)(padded, jnp.clip(beyond, 0, ending.shape[1]))
    texts = jnp.where(beyond < 0, begun.tokens, appended)
    closed = begun_of(policy, prompts, jnp.where(request.wanted[..., None], texts, NO_TOKEN))
    finished = closed.finished if isinstance(policy, LanguageModel) else request.wanted
    rollout = Rollout(prompts, closed.tokens, closed.mask, closed.logp, finished)
    logp, entropy = (jnp.where(closed.mask, x, 0) for x in scores_of(policy, rollout, setup.sizes))
    top = no_top(closed.mask.shape, setup.top_kept, jnp)
    return rollout._replace(logp=logp, entropy=entropy, inputs=top)


def _continued(setup: Setup, state: State, request: ResponseRequest, attempt: Array) -> Rollout:
    """Go on from prefixes with a policy whose own `sample` cannot. It runs once for each token."""
    call, prompts, _, begun = request
    assert begun is not None
    policy, key, _, _ = _what_to_draw(setup, state, attempt, call)
    _require_plain_tokens(policy, prompts)
    require(
        type(policy).token_logits is not Policy.token_logits,
        f"To go on from prefixes, {type(policy).__name__} must define token_logits and ends.",
    )
    so_far = Rollout(prompts, begun.tokens, jnp.ones_like(begun.mask), begun.logp, begun.finished)

    def add_token(t: Array, tokens: Array) -> Array:
        logits = policy.token_logits(so_far._replace(tokens=tokens))[:, :, t]
        drawn = jax.random.categorical(jax.random.fold_in(key, t), filtered(policy, logits))
        new = logits.argmax(-1) if call.greedy else drawn
        return tokens.at[..., t].set(jnp.where(begun.mask[..., t], tokens[..., t], new))

    tokens = jax.lax.fori_loop(0, begun.tokens.shape[-1], add_token, begun.tokens)
    whole = begun_of(policy, prompts, tokens)
    rollout = Rollout(prompts, whole.tokens, whole.mask, whole.logp, whole.finished)
    rollout = rollout._replace(logp=jnp.where(whole.mask, policy.score(rollout).logp, 0))
    return with_top(policy, rollout, setup.top_kept)


def _require_plain_tokens(policy: Policy, prompts: Prompts) -> None:
    if isinstance(policy, LanguageModel):
        return
    drawn = jax.eval_shape(lambda x: x.sample(prompts, jax.random.key(0), 1), policy)
    require(
        drawn.observations is None,
        f"{type(policy).__name__} scores its actions by what it observed, so it takes no "
        "prefixes and no given responses.",
    )
