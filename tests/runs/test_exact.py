import dataclasses

import jax
import numpy as np
import optax
import pytest
import tiny
from jax.flatten_util import ravel_pytree
from tiny import assert_close

from jaxrl_llm import InputError, exact_gradient, methods, sweep, tasks

SGD = {"optimizer": optax.sgd, "max_grad_norm": None, "warmup_steps": 0, "minibatches": 1}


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
    lanes = [jax.tree.leaves(lane.params) for lane in runs._policies.values()]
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
