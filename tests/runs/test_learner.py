"""The pure learner, under JAX's transforms and in a loop of the user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from tiny import ONE, SGD, FirstToken, assert_close, untimed

from jaxrl_llm import (
    InputError,
    Method,
    Variable,
    advantages,
    learner,
    losses,
    methods,
    tasks,
    train,
)

TASK = FirstToken(size=8, hopeless=2)


class Traced(FirstToken, kw_only=True):
    """Has traces, and suits the table policy, which is quick to compile."""

    def empty_trace_prompts(self, ids):
        return self.prompts(ids)

    def trace_lengths(self, rollout):
        return rollout.tokens[..., 0]


def small(name):
    if name == "bvpo":
        return tiny.table(), Traced(size=8)
    task = tasks.questions(8, length=2)
    return task.policy(), task


@pytest.mark.parametrize(
    ("name", "settings"), [("dcpo", {}), ("bpco", {"privileged": True}), ("bvpo", {})]
)
def test_a_vmapped_scan_of_steps_equals_train(name, settings):
    (policy, task), seeds = small(name), [3, 2**32 - 1]
    mine = learner(name, policy, task, lr=0.003, **settings)
    runs = jax.vmap(lambda seed: jax.lax.scan(mine.step, mine.init(seed), length=4))
    states, metrics = runs(jnp.array(seeds, jnp.uint32))
    options = {"steps": 4, "lr": 0.003, "mesh": ONE, "progress": False}
    alone = train(name, policy, task, seed=seeds[1], **options, **settings)
    wanted = untimed(alone.metrics)
    assert wanted.pop("step").tolist() == [1, 2, 3, 4]
    assert_close({name: x[1] for name, x in untimed(metrics).items()}, wanted, 1e-4)
    assert_close(jax.tree.map(lambda x: x[1], states.params), alone.policy.params, 1e-4)
    assert wanted["grad_norm"].max() > 0
    assert not np.array_equal(*metrics["grad_norm"])


@pytest.mark.parametrize("name", methods.__all__)
def test_every_method_can_sample_update_and_step_under_vmap(name):
    policy, task = tiny.table(), Traced(size=8)
    teacher = policy if name == "distill" else None

    def one(lr, seed):
        mine = learner(name, policy, task, teacher=teacher, lr=lr, prompts=2)
        state, _ = mine.step(mine.init(seed))
        rollout = mine.sample(state, task.prompts(jnp.arange(2)))
        return mine.update(state, rollout._replace(rewards=rollout.finished))

    state, metrics = jax.eval_shape(jax.vmap(one), jnp.ones(3), jnp.arange(3))
    assert state.step.shape == metrics["loss"].shape == metrics["reward"].shape == (3,)


def test_hyperparameters_can_be_vmapped_and_the_learner_can_be_an_argument():
    def last(mine):
        return jax.lax.scan(mine.step, mine.init(0), length=3)[0].params

    def at_rate(lr):
        return last(learner("grpo", tiny.table(), TASK, **SGD | {"lr": lr}))

    lanes = jax.vmap(at_rate)(jnp.array([0.0, 0.5]))
    assert not lanes[0].any()
    assert_close(lanes[1], jax.jit(last)(learner("grpo", tiny.table(), TASK, **SGD | {"lr": 0.5})))
    assert lanes[1].any()


def test_sample_and_update_take_the_step_that_the_formula_gives():
    mine = learner(methods.rloo(**SGD), tiny.table())
    start = mine.init(7)
    rollout = mine.sample(start, TASK.prompts(jnp.array([1, 5, 6])))
    scores = np.asarray(rollout.tokens[..., 0] == 1).tolist()
    scores[0][0] = None
    state, metrics = mine.update(start, rollout._replace(rewards=scores))

    def gain(params):
        logp = tiny.table().replace(params=params).score(rollout).logp * rollout.mask
        return (advantages.rloo(np.array(scores, float)) * logp.sum(-1)).mean()

    assert_close(mine.policy(state).params, jax.grad(gain)(start.params))
    assert (state.step, metrics["missing_rewards"]) == (1, 1)
    again = [mine.sample(start, rollout.prompts, attempt).tokens for attempt in (0, 1)]
    assert [np.array_equal(x, rollout.tokens) for x in again] == [True, False]


def test_a_learner_on_a_mesh_matches_one_device_and_spreads_its_state():
    policy, task = tiny.language_model(scale=5.0, max_new_tokens=3), FirstToken(size=8)
    rewards = np.random.default_rng(0).random((4, 8))

    def trained(mesh):
        mine = learner("dr-grpo", policy, task, mesh=mesh, **SGD)
        state, _ = jax.jit(lambda x: jax.lax.scan(x.step, x.init(0), length=1))(mine)
        rollout = mine.sample(state, task.prompts(jnp.arange(4)))
        return mine.update(state, rollout._replace(rewards=rewards))[0].params

    spread = trained({"fsdp": 2, "tensor": 2})
    assert spread["embedding"].addressable_shards[0].data.shape == (12, 8)
    assert_close(jax.device_get(spread), trained(None), 1e-4)


def test_a_method_that_remembers_prompts_keeps_them_apart_by_id():
    mine = learner("dcpo", tiny.table(), num_prompts=8)
    state = mine.init(0)
    rollout = mine.sample(state, TASK.prompts(jnp.array([2, 7, 2])))
    state, _ = mine.update(state, rollout._replace(rewards=rollout.finished))
    assert state.memory.visits.tolist() == [0, 0, 2, 0, 0, 0, 0, 1]
    outside = rollout._replace(prompts=TASK.prompts(jnp.array([2, 8, 2])), rewards=rollout.finished)
    with pytest.raises(InputError, match="ids must be from 0 to 7"):
        mine.update(state, outside)
    with pytest.raises(InputError, match="dcpo remembers each prompt"):
        learner("dcpo", tiny.table())


@pytest.mark.parametrize(
    ("name", "settings", "rewards", "message"),
    [
        ("bnpo", {}, None, "has no rewards"),
        ("bnpo", {}, np.ones(16), r"shape \(16,\), not \[prompts, group, rewards\]"),
        ("bnpo", {}, [[1] * 8, [1] * 7], "must be numbers"),
        ("bnpo", {}, 2 * np.ones((2, 8)), "outside the range"),
        ("bvpo", {"group": 8}, np.ones((2, 8)), "needs trace_lengths"),
        ("bpco", {"group": 8, "privileged": True}, np.ones((2, 8)), "needs its critic_prompts"),
    ],
)
def test_a_rollout_that_cannot_be_used_is_explained(name, settings, rewards, message):
    mine = learner(name, tiny.table(), **settings)
    rollout = tiny.sample(tiny.table(), TASK.prompts(jnp.arange(2)), group=8)
    with pytest.raises(InputError, match=message):
        mine.update(mine.init(0), rollout._replace(rewards=rewards))


def test_other_mistakes_are_explained():
    mine = learner("grpo", tiny.table())
    with pytest.raises(InputError, match="step needs a device task"):
        mine.step(mine.init(0))
    with pytest.raises(InputError, match=r"policy\.encode"):
        mine.sample(mine.init(0), ["2 + 2?"])
    with pytest.raises(InputError, match="needs a teacher"):
        learner("distill", tiny.table())
    centred = losses.per_token(lambda logp: logp - logp.mean())
    with pytest.raises(InputError, match="compares responses across the batch"):
        learner(Method(advantages.grpo, centred), tiny.table())


def graded_by_hand(method, **settings):
    """A learner, its first state, and a function from rewards `[2, 4]` to a rollout."""
    mine = learner(method, tiny.table(), prompts=2, group=4, **settings)
    state = mine.init()
    rollout = mine.sample(state, TASK.prompts(jnp.arange(2)))
    return mine, state, lambda rewards: rollout._replace(rewards=rewards)


def test_a_huge_reward_gives_a_clipped_update_and_an_infinite_one_is_refused():
    mine, state, graded = graded_by_hand("rloo", **SGD | {"max_grad_norm": 0.5})
    rewards = np.array([[-1e30, 0, 1, 0], [1, 0, 0, 0]])
    after, metrics = mine.update(state, graded(rewards))
    assert metrics["skipped_updates"] == 0
    assert_close(np.linalg.norm(after.params), 0.5)
    assert_close(metrics["advantage_std"], (4 / 3 * (rewards.T - rewards.mean(1))).std())
    for bad in np.inf, -1e39, 10**400:
        with pytest.raises(InputError, match="float32"):
            mine.update(state, graded([[0, 0, bad, 0], [1, 0, 0, 0]]))
    earned = jnp.zeros((2, 4, 3)).at[1, 2, 0].set(jnp.inf)
    with pytest.raises(InputError, match=r"token_rewards\[1, 2, 0\] is infinite"):
        mine.update(state, graded(None)._replace(token_rewards=earned))


def test_a_step_without_rewards_logs_nan_and_a_traced_infinity_is_skipped():
    best = Variable(0.25, lambda old, metrics: jnp.maximum(old, metrics["reward"]))
    method = Method(advantages.grpo, losses.clipped(), variables={"best": best}, lr=0.1)
    mine, state, graded = graded_by_hand(method)
    after, metrics = mine.update(state, graded(np.full((2, 4), np.nan)))
    assert {name for name, x in metrics.items() if np.isnan(x)} == {"reward", "tied_groups"}
    assert (metrics["skipped_updates"], after.own["best"]) == (0, 0.25)
    _, metrics = mine.update(state, graded([[None] * 4, [1, 0, 0, 0]]))
    assert (metrics["reward"], metrics["tied_groups"]) == (0.25, 0)
    after, metrics = jax.jit(mine.update)(state, graded(jnp.zeros((2, 4)).at[0, 0].set(jnp.inf)))
    assert metrics["skipped_updates"] == 1
    assert not after.params.any()
