import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from jax.flatten_util import ravel_pytree
from tiny import assert_close

from jaxrl_llm import InputError, Method, Rollout, exact_gradient, losses, methods, sweep, tasks

SGD = {"optimizer": optax.sgd, "max_grad_norm": None, "warmup_steps": 0, "minibatches": 1}


def trained(runs):
    return [runs.policy(seed=seed) for seed in runs.axes["seed"]]


def assert_matches_samples(exact, samples):
    """The mean and the variance are each within four standard errors of the samples'."""
    error = samples.std(0) / len(samples) ** 0.5
    assert np.all(np.abs(samples.mean(0) - exact.mean) <= 4 * error + 1e-6)
    squares = ((samples - exact.mean) ** 2).sum(1)
    assert abs(squares.mean() - exact.variance) < 4 * squares.std() / len(samples) ** 0.5
    assert np.linalg.norm(exact.mean) > 10 * np.linalg.norm(error)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("bnpo", {}), ("dcpo", {}), ("remax", {}), ("dapo", {"sampling_rounds": 2})],
)
def test_exact_statistics_match_real_training_steps(name, settings):
    """One step of SGD at rate 1, from 4,000 seeds, is a Monte Carlo sample of the gradient."""
    task = tasks.questions(1, success=[0.2], choices=3, features=1, held_out=0)
    policy, method = task.policy(), getattr(methods, name)(**SGD, **settings)
    sizes = {"prompts": 2, "group": 3}
    runs = sweep(method, policy, task, steps=1, grid={"lr": [1.0]}, seeds=4000, **sizes)
    lanes = [jax.tree.leaves(lane.params) for lane in trained(runs)]
    steps = np.array([np.concatenate([np.ravel(x) for x in lane]) for lane in lanes])
    assert_matches_samples(exact_gradient(method, policy, task, **sizes), steps)


def test_exact_statistics_match_a_plain_simulation_over_several_prompts():
    rates, rng = np.array([0.1, 0.5, 0.8]), np.random.default_rng(0)
    task = tasks.questions(3, success=rates, choices=2, features=1, held_out=0)
    ids = rng.integers(0, 3, (200_000, 2))
    right = rng.random((*ids.shape, 4)) < rates[ids, None]
    z = (right - right.mean(-1, keepdims=True)) / (right.std(-1, ddof=1, keepdims=True) + 1e-6)
    push = (z * (right - rates[ids, None])).sum(-1) / 8  # on the right answer's logit
    logits = push[..., None] * (2 * np.eye(2)[np.asarray(task.answers)[ids, 0]] - 1)
    samples = np.hstack([logits.sum(1), (logits * np.asarray(task.features)[ids]).sum(1)])
    assert_matches_samples(exact_gradient(methods.grpo, task.policy(), task, prompts=2), samples)


def test_baselines_bias_a_transformers_gradient_as_theory_says():
    config = dataclasses.replace(tiny.CONFIG, vocab_size=3, layers=1)
    policy = tiny.language_model(config, 3, max_new_tokens=2, stop_ids=(0,))
    task, options = tiny.FirstToken(size=2), {"group": 3}
    rloo = exact_gradient(methods.rloo, policy, task, **options)
    assert np.abs(rloo.true).max() > 0.01
    assert len(rloo.true) == len(ravel_pytree(policy.params)[0])
    assert_close((rloo.bias, rloo.cosine), (0 * rloo.true, 1.0))
    # The group's own mean shrinks the step by (G - 1) / G, and Dr. GRPO divides by its constant.
    scaled = exact_gradient(methods.dr_grpo, policy, task, grid={"norm_length": [1, 4]}, **options)
    assert_close(scaled.mean, np.outer([2 / 3, 2 / 3 / 4], rloo.true))
    assert_close(scaled.relative_variance, np.full(2, rloo.relative_variance), 1e-3)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (tasks.bandit(3), {}, "without noise"),
        (tasks.questions(2, length=8), {}, "limit of 4,096 responses"),
        (tasks.questions(), {"prompts": 8}, "limit of 2,000,000 rollouts"),
        (tasks.questions(2), {"grid": {"group": [2, 3]}}, "only numbers"),
        (tasks.questions(2), {"collect": lambda engine, prompts: 0}, "takes no collect"),
        (tasks.questions(2), {"sampler": tasks.questions(choices=3).policy()}, "same vocabulary"),
        (tasks.questions(2), {"distill_coef": 1}, "needs a teacher"),
    ],
)
def test_what_cannot_be_listed_is_refused(task, options, message):
    with pytest.raises(InputError, match=message):
        exact_gradient(methods.grpo, task.policy(), task, **options)


def test_a_language_model_has_an_exact_gradient():
    policy = tiny.language_model(scale=5.0, max_new_tokens=1)
    exact = exact_gradient(methods.rloo, policy, tiny.FirstToken(), group=2)
    np.testing.assert_allclose(exact.mean, exact.true, atol=1e-6)
    assert np.abs(exact.true).max() > 1e-3


class Rising(tasks.DeviceTask, kw_only=True):
    """Rewards both of a response's tokens. The column `worth` differs between the prompts."""

    def rewards(self, rollout, key):
        return 1.0 + jnp.sin(rollout.tokens[..., 0] + 2.0 * rollout.tokens[..., 1])

    def columns(self):
        return {"worth": jnp.array([1.0, 3.0])}


RISING = Rising(size=2)
WRITER = tiny.language_model(
    dataclasses.replace(tiny.CONFIG, vocab_size=4, layers=1), 6, max_new_tokens=2
)
STALE = WRITER.replace(params=jax.tree.map(lambda x: x + 0.1 * np.sin(1e3 * x), WRITER.params))
_TOKENS = np.array([list(itertools.product(range(4), repeat=2))] * 2)
EVERY = Rollout(RISING.prompts(jnp.arange(2)), _TOKENS, _TOKENS >= 0, None, None)
REWARDS = RISING.rewards(EVERY, None)


def by_hand(function):
    """The gradient of a sum over all the responses, given their log-probs `[2, 16, 2, 4]`."""

    def mean(params):
        logp = jax.nn.log_softmax(WRITER.replace(params=params).token_logits(EVERY))
        return function(logp).sum(-1).mean()

    return np.asarray(ravel_pytree(jax.jit(jax.grad(mean))(WRITER.params))[0])


def chance(probabilities):
    return jnp.take_along_axis(probabilities, EVERY.tokens[..., None], -1).prod((-2, -1))


def test_the_truncated_gradient_is_that_of_the_expected_reward_under_top_k():
    def reward(logp):
        left = jnp.exp(logp) * (logp >= jnp.sort(logp)[..., -2:-1])
        return REWARDS * chance(left / left.sum(-1, keepdims=True))

    wanted, policy = by_hand(reward), WRITER.replace(top_k=2)
    right = exact_gradient(methods.rloo, policy, RISING, group=2, truncated_softmax=True)
    assert_close((right.mean, right.true), (wanted, wanted))
    usual = exact_gradient(methods.rloo, policy, RISING, group=2)
    assert np.linalg.norm(usual.bias) > 0.05 * np.linalg.norm(wanted) > 0.01
    with pytest.raises(InputError, match=r"keep_top \(1\) must be at least top_k \(2\)"):
        exact_gradient(methods.rloo, policy, RISING, truncated_softmax=True, keep_top=1)
    with pytest.raises(InputError, match="Set top_k too"):
        exact_gradient(
            methods.rloo, WRITER.replace(top_p=0.5), RISING, score_centring=True, keep_top=3
        )


def test_score_centring_removes_a_pull_to_the_sampler_that_a_group_baseline_leaves():
    """The pull is the sampler's mean score at each prefix, times the mean advantage there."""
    q = jax.nn.softmax(jax.jit(type(STALE).token_logits)(STALE, EVERY))
    advantages = REWARDS - (chance(q) * REWARDS).sum(-1, keepdims=True)
    drift = by_hand(lambda logp: chance(q) * advantages * (q * logp).sum((-2, -1)))
    usual, centred = (
        exact_gradient(methods.rloo, WRITER, RISING, group=2, sampler=STALE, score_centring=on)
        for on in (False, True)
    )
    assert_close(usual.mean - centred.mean, drift)
    assert np.linalg.norm(drift) > 0.02 * np.linalg.norm(usual.mean) > 0.002


@pytest.mark.parametrize(("lag", "top_k"), [(0, None), (1, None), (0, 2)])
def test_with_score_centring_a_reward_that_says_nothing_moves_nothing(lag, top_k):
    """With a lag, both have truncated importance weights, which leave some drift."""
    task = tasks.questions(2, length=2, choices=3, features=1, held_out=0)
    policy = task.policy()
    stale = policy.replace(prior=policy.prior + 2 * jnp.arange(3), top_k=top_k)
    method = Method(lambda rewards: 1 + 0 * rewards, losses.policy_gradient(), lag=lag)
    usual, centred = (
        exact_gradient(method, policy, task, group=1, sampler=stale, score_centring=on)
        for on in (False, True)
    )
    assert np.abs(centred.mean).max() < 1e-6 < 0.05 < np.abs(usual.mean).max()


def test_exact_statistics_match_real_steps_that_sample_with_top_k():
    task = tasks.questions(1, success=[0.3], choices=4, features=1, held_out=0)
    policy, sizes = task.policy().replace(top_k=3), {"prompts": 1, "group": 3}
    method = methods.grpo(**SGD, truncated_softmax=True)
    runs = sweep(method, policy, task, steps=1, grid={"lr": [1.0]}, seeds=2000, **sizes)
    steps = np.array([ravel_pytree(lane.params)[0] for lane in trained(runs)])
    assert_matches_samples(exact_gradient(method, policy, task, **sizes), steps)


def test_a_teachers_logits_give_the_sampled_losss_mean_gradient_with_less_variance():
    task = tasks.questions(2, choices=3, features=1, held_out=0)
    policy = task.policy()
    options = {"teacher": policy.replace(prior=-policy.prior), "group": 2}
    sampled = exact_gradient(methods.distill, policy, task, **options)
    whole = exact_gradient(methods.distill, policy, task, grid={"beta": [1, 0]}, **options)
    assert_close(whole.mean[0], sampled.mean)
    assert np.abs(whole.mean[1] - sampled.mean).max() > 0.01
    assert whole.variance[0] < 0.9 * sampled.variance


def test_a_term_may_name_tokens_and_columns():
    def term(logp, tokens, worth):
        return -worth * (tokens == 1) * logp

    method = Method(None, losses.per_token(term, losses.seq_mean_token_sum))

    def expected(logp):
        chances = jax.lax.stop_gradient(chance(jnp.exp(logp)))
        return jnp.array([[1], [3]]) * chances * ((EVERY.tokens == 1) * logp[..., 1]).sum(-1)

    assert_close(exact_gradient(method, WRITER, RISING, group=1).mean, by_hand(expected))
