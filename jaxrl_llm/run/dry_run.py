"""Run a method's own code on a made-up rollout, with a stand-in for the policy."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxrl_llm import _by_name
from jaxrl_llm.critic import Critic
from jaxrl_llm.errors import require
from jaxrl_llm.losses import algebra
from jaxrl_llm.losses.terms import Term, masked, mixes_positions
from jaxrl_llm.method import Method, loss_of
from jaxrl_llm.named_inputs import OF_TEACHER
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts, Rollout, Scores
from jaxrl_llm.run import user_code
from jaxrl_llm.step import learner, responding, update
from jaxrl_llm.step.experience import Experience, select
from jaxrl_llm.step.micro_batches import Batch
from jaxrl_llm.step.optimizer import learning_rate, optimizer
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State, initial, shared_inputs

_FEW_TOKENS = 2**18  # a made-up rollout that is larger has only four groups


class OwnInputs(NamedTuple):
    """The shapes of what the data and a method's `collect` give to the rest of the method."""

    columns: Mapping[str, Any] = MappingProxyType({})
    collected: Rollout | None = None

    @classmethod
    def of(cls, columns: Mapping[str, Any], collected: Experience | None = None) -> "OwnInputs":
        return cls(jax.eval_shape(lambda: dict(columns)), collected and collected.rollout)


NO_OWN_INPUTS = OwnInputs()


class _StandIn(Policy, kw_only=True):
    def score(self, rollout: Rollout) -> Scores:
        return Scores(rollout.logp * self.params, rollout.logp)

    @property
    def vocabulary(self) -> int:
        return 256  # enough for a term that takes the likeliest few

    def token_logits(self, rollout: Rollout) -> Array:
        return (rollout.logp * self.params)[..., None] * _made_up(self.vocabulary)

    def states(self, rollout: Rollout) -> Array:
        return self.score(rollout).logp[..., None]

    @property
    def state_size(self) -> int:
        return 1


def _made_up(*shape: int) -> Array:
    """Scattered numbers from 0 to 1, which are the same in every release."""
    return jnp.float32(np.sin(np.arange(1.0, 1 + np.prod(shape)) ** 2).reshape(shape) ** 2)


def _made_up_like(array: Any, *first: int) -> Array:
    """An array of this type, whose `first` axes have these sizes. Numbers are from 1 to 2."""
    values = _made_up(*first, *array.shape[len(first) :])
    return values > 0.5 if array.dtype == bool else (1 + values).astype(array.dtype)


def _made_up_rollout(
    setup: Setup, objectives: int, lowest_logp: float, collected: Rollout | None
) -> Rollout:
    """Some groups of responses of unequal lengths, with rewards in the method's range."""
    rows, length = (4, setup.needs.responses), setup.policy.max_new_tokens
    if collected:
        count, group, _ = collected.mask.shape
        greedy = setup.needs.responses - setup.method.group
        rows = count if collected.mask.size <= _FEW_TOKENS else 4, group + greedy
    low, high = setup.method.reward_range or (0, 1)
    ids, mask = jnp.arange(rows[0]) % 2, _made_up(*rows, 1) * length >= jnp.arange(length)
    rollout = Rollout(
        prompts=Prompts(ids, ids[:, None], ids[:, None] >= 0),
        tokens=mask.astype(int),
        mask=mask,
        logp=lowest_logp * _made_up(*rows, length),
        finished=~mask[..., -1],
        rewards=low + (high - low) * _made_up(*rows, objectives),
        trace_lengths=ids[:, None] * mask.sum(-1),
    )
    rollout = responding.with_top(setup.policy, rollout, setup.top_kept)
    attached = {
        k: _made_up_like(x, *rows) for k, x in ((collected and collected.inputs) or {}).items()
    }
    return rollout._replace(inputs=attached | (rollout.inputs or {}) or None)


class _Prepared(NamedTuple):
    """A step on the made-up rollout, just before the policy's update."""

    setup: Setup
    state: State
    batch: Batch
    of_critic: list[Array]

    def logits(self, logp: Array) -> dict[str, Array]:
        """Whichever whole distributions the loss names, for a policy with these log-probs."""
        rollout, policy = self.batch.rollout, self.setup.policy
        of = {"logits": logp, "ref_logits": rollout.logp, "teacher_logits": 0.6 * rollout.logp}
        named = of.keys() & self.setup.needs.inputs
        return {name: policy.token_logits(rollout._replace(logp=of[name])) for name in named}

    def loss(self, logp: Array) -> Array:
        method, (rollout, inputs) = self.setup.method, self.batch
        loss = loss_of(method, method.mixing(self.state.gradients) if method.mixing else None)
        weights = loss.weights(rollout.mask, **inputs)
        inputs = inputs | {"logp": logp, "entropy": -rollout.logp} | self.logits(logp)
        return algebra.evaluate(loss, weights, rollout.mask, inputs, shared_inputs(self.state))[0]


def _for_one_number(make: Any) -> Any:
    """The user's optimiser, or SGD if it needs the model's own tensors, as a mask by name does."""
    if make is None:
        return None
    descent = make(jnp.float32(0))
    try:
        jax.eval_shape(lambda x: descent.update(x, descent.init(x), x), jnp.float32(0))
    except (AttributeError, LookupError, TypeError, ValueError):
        return optax.sgd
    return make


def _start(
    method: Method,
    objectives: int,
    length: int,
    lowest_logp: float,
    num_prompts: int,
    own: OwnInputs,
) -> tuple[Setup, State, Experience]:
    # What goes with a `collect`, such as a buffer of responses, may depend on their true length.
    limit = own.collected.mask.shape[-1] if own.collected else objectives + length
    policy = _StandIn(params=jnp.float32(0.9), max_new_tokens=limit)
    critic = method.critic
    if critic:
        critic = dataclasses.replace(critic, optimizer=_for_one_number(critic.optimizer))
    method = dataclasses.replace(
        method, rescore=False, optimizer=_for_one_number(method.optimizer), critic=critic
    )
    columns = {name: _made_up_like(x, num_prompts) for name, x in own.columns.items()}
    setup = Setup.of(method, policy, num_prompts=num_prompts, columns=columns)
    if setup.needs.inputs & OF_TEACHER:
        setup = setup.replace(teacher=policy.replace(params=jnp.float32(0.6)))
    state = initial(setup, jnp.uint32(0))
    if method.critic:
        state = state._replace(critic=(state.critic[0] | {"weight": jnp.ones(1)}, state.critic[1]))
    rollout = _made_up_rollout(setup, objectives, lowest_logp, own.collected)
    return setup, state, select(setup, rollout)


def _prepared(setup: Setup, state: State, experience: Experience) -> _Prepared:
    state, experience, logged = learner.learn(setup, state, experience, update=False)
    state, batch = update.prepare(setup, state, experience)
    figures = []
    if critic := setup.method.critic:
        figures = [logged["critic/loss"], logged["critic/lr"], jnp.float32(critic.warmup_steps)]
    return _Prepared(setup, state, batch, figures)


# Run folders record the numbers of the two probes, so those must never change.


def probe(
    method: Method, objectives: int, num_prompts: int = 2, own: OwnInputs = NO_OWN_INPUTS
) -> Array:
    """Some losses and rates of the method, and one change that its optimiser makes."""
    made = _prepared(*_start(method, objectives, 5, -3, num_prompts, own))
    rates = [learning_rate(method, jnp.int32(done)) for done in (0, 10, 100, 1000)]
    losses = [made.loss(made.batch.rollout.logp * scale) for scale in (0.2, 1.5)]
    descent = optimizer(made.setup, rates[0])
    change, _ = descent.update(losses[0], made.state.optimizer, made.state.params)
    return jnp.stack([*losses, *rates, *made.of_critic, change])


def wide_probe(
    method: Method, objectives: int, num_prompts: int, own: OwnInputs = NO_OWN_INPUTS
) -> Array:
    """The loss on rare tokens and at later steps, and how far each optimiser moves in many."""
    setup, state, experience = _start(method, objectives, 32, -16, num_prompts, own)

    def losses_at(step: Array) -> list[Array]:
        made = _prepared(setup, state._replace(step=step), experience)
        return [made.loss(made.batch.rollout.logp * scale) for scale in (0.7, 1.05)]

    def distance(critic: Critic | None) -> Array:
        def one(carry: tuple[Any, Any], step: Array) -> tuple[tuple[Any, Any], Array]:
            weight, moments = carry
            descent = optimizer(setup, learning_rate(method, step, critic), critic)
            change, moments = descent.update(8 / (1.0 + step), moments, weight)
            return (weight, moments), change

        start = jnp.float32(0.9), optimizer(setup, 0.0, critic).init(jnp.float32(0.9))
        return jnp.abs(jax.lax.scan(one, start, jnp.arange(2000))[1]).sum()

    critics = dict.fromkeys([None, setup.method.critic])
    distances = jnp.stack([distance(critic) for critic in critics])
    return jnp.concatenate([*jax.lax.map(losses_at, jnp.array([3, 50, 700])), distances])


def dry_run(
    method: Method, objectives: int, num_prompts: int, own: OwnInputs = NO_OWN_INPUTS
) -> None:
    """Trace a step of the method, so that its own code raises whatever it would in training."""

    def step() -> Any:
        return learner.learn(*_start(method, objectives, 5, -3, num_prompts, own))

    jax.eval_shape(step)


def terms_that_compare(
    method: Method, objectives: int, num_prompts: int, own: OwnInputs = NO_OWN_INPUTS
) -> dict[str, str]:
    """The user's loss terms whose value on one response depends on others, by name.

    For each, those others are in the same "group", or anywhere in the "batch". It is "unknown" if
    the method's numbers are being traced. Built-in terms never do this and are not tried. A
    term that names logits is refused if its value at one position depends on any other.
    """
    terms = [x for x in algebra.active_terms(method.loss) if user_code.sources(x.function)]

    def differences() -> list[list[Array]]:
        made = _prepared(*_start(method, objectives, 32, -5, num_prompts, own))
        (rollout, inputs), shared = made.batch, shared_inputs(made.state)
        noise = _made_up(2, *rollout.mask.shape)[1]
        current = {"logp": rollout.logp * (0.8 + 0.4 * noise), "entropy": 3 * noise}
        clean = masked(inputs | current | made.logits(current["logp"]), rollout.mask)

        def differs(term: Term, rows: tuple[int, int]) -> Array:
            """Whether the term changes when it sees only so many prompts and responses."""
            whole = term.evaluate(clean, shared)[0]
            parts = jax.tree.map(lambda x: x.reshape(-1, *rows, *x.shape[2:]), clean)
            cut = jax.lax.map(lambda part: term.evaluate(part, shared)[0], parts)
            return ~jnp.allclose(whole, cut.reshape(whole.shape), 1e-3, 1e-5, equal_nan=True)

        group = rollout.mask.shape[1]
        return [
            [mixes_positions(x, clean, shared)] * 2
            if x.distributions
            else [differs(x, (1, group)), differs(x, (1, 2 if x.pairwise else 1))]
            for x in terms
        ]

    if not terms:
        return {}
    with jax.ensure_compile_time_eval():
        results = jax.jit(differences)()
    found = {}
    for term, (across_groups, within_group) in zip(terms, results, strict=True):
        if isinstance(across_groups, jax.core.Tracer):  # under the user's own vmap of a number
            found[_by_name.name_of(term.function)] = "unknown"
        elif across_groups or within_group:
            require(
                not term.distributions,
                f"The loss term {_by_name.name_of(term.function)} names logits and mixes "
                "positions, as a sum, a mean or a cumsum over tokens does. Such a term sees only "
                "some positions at a time, so it may reduce only the last axis of the logits. Put "
                "the rest in a term of its own, in with_inputs, or in the aggregation.",
            )
            found[_by_name.name_of(term.function)] = "batch" if across_groups else "group"
    return found


def as_if_graded(setup: Setup, rollout: Rollout, collected: Experience | None = None) -> Experience:
    """An experience of the right shapes, for working out how much memory a step takes.

    `collected` has those shapes, if the method's `collect` decides them.
    """
    if collected:
        any_value = rollout.logp[0, 0, 0]  # so that it seems to differ between a sweep's lanes
        filled: Experience = jax.tree.map(
            lambda x: jnp.full(x.shape, any_value, x.dtype), collected
        )
        return filled
    rewards = jnp.stack([rollout.logp[..., 0]] * len(setup.reward_names), -1)
    return select(setup, rollout._replace(rewards=rewards, trace_lengths=rollout.tokens[..., 0]))
