"""One training step, on rollouts built by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from tiny import SGD, assert_close, take_step

from jaxrl_llm import Method, Rollout, advantages, clipping, losses, methods
from jaxrl_llm.step.descent import minibatches
from jaxrl_llm.step.experience import select
from jaxrl_llm.step.metrics import of_sampling
from jaxrl_llm.step.optimizer import learning_rate
from jaxrl_llm.step.setup import Setup

AGGREGATIONS = [getattr(losses, name) for name in losses.__all__ if "token_" in name]
LENGTHS = np.array([[1, 2], [30, 60], [60, 1], [2, 2]])


@pytest.fixture(scope="module")
def policy():
    return tiny.language_model(scale=5.0, max_new_tokens=64)


@pytest.fixture(scope="module")
def rollout(policy):
    rng = np.random.default_rng(0)
    prompts = tiny.prompts([3, 4, 5], [6], [7, 8], [9, 10, 11])
    tokens, mask = rng.integers(0, 24, (4, 2, 60)), np.arange(60) < LENGTHS[..., None]
    made = Rollout(prompts, tokens, mask, None, LENGTHS < 60, rng.uniform(size=(4, 2, 1)))
    return jax.device_get(made._replace(logp=tiny.score(policy, made).logp))


def whole_batch_descent(loss, policy, rollout, advantage):
    def value(params):
        logp, entropy = policy.replace(params=params).score(rollout)
        reference, weights = policy.score(rollout).logp, loss.weights(rollout.mask, norm_length=64)
        inputs = {"old_logp": rollout.logp, "ref_logp": reference, "advantages": advantage}
        return -loss(logp=logp, entropy=entropy, mask=rollout.mask, weights=weights, **inputs)

    return jax.jit(jax.value_and_grad(value))(policy.params)


@pytest.mark.parametrize(("micro_batch", "devices"), [(8, 1), (6, 1), (1, 1), (2, 4)])
def test_micro_batches_and_devices_never_change_the_gradient(policy, rollout, micro_batch, devices):
    """All five aggregations are in one loss, each with its own weight."""
    if devices > jax.device_count():
        pytest.skip(f"needs {devices} devices")
    loss = 0.3 * losses.kl("k1") - 0.2 * losses.entropy()
    for i, aggregation in enumerate(AGGREGATIONS):
        loss += (1 + i) / 50 * losses.clipped(clipping.dynamic, aggregation)
    noise = np.random.default_rng(1).normal(0, 0.5, rollout.logp.shape).astype("f")
    rollout = rollout._replace(logp=rollout.logp + noise)
    value, wanted = whole_batch_descent(loss, policy, rollout, advantages.grpo(rollout.rewards))
    method = Method(advantages.grpo, loss, **SGD)
    change, metrics, _ = take_step(method, policy, rollout, micro_batch, devices)
    assert_close((change, metrics["loss"]), (wanted, -value))
    assert 0 < metrics["clip_fraction"] < 1
    assert_close(metrics["entropy"], tiny.score(policy, rollout).entropy[rollout.mask].mean())


def test_minibatches_and_epochs_match_a_plain_loop(policy, rollout):
    method = methods.dr_grpo(**SGD | {"lr": 0.5}, minibatches=3, epochs=2)
    change, _, state = take_step(method, policy, rollout)
    updates, current = np.asarray(minibatches(method, state._replace(step=0), 4)), policy
    assert [sorted(epoch[epoch < 4]) for epoch in updates.reshape(2, -1)] == [[0, 1, 2, 3]] * 2
    for groups in updates:
        part = jax.tree.map(lambda x, g=groups: x[g[g < 4]], rollout)
        _, descent = whole_batch_descent(
            method.loss, current, part, advantages.dr_grpo(part.rewards)
        )
        current = current.replace(params=optax.tree.add_scale(current.params, 0.5, descent))
    assert_close(change, optax.tree.sub(current.params, policy.params))


def test_on_policy_loss_is_zero_yet_it_learns_and_a_second_pass_clips(policy, rollout):
    _, once, _ = take_step(methods.grpo(kl_coef=0, lr=0.05), policy, rollout)
    assert_close((once["loss"], once["clip_fraction"], once["kl_sampler"]), (0, 0, 0))
    assert once["grad_norm"] > 0.1
    assert once["tied_groups"] == 0
    assert "kl_reference" not in once
    _, twice, _ = take_step(methods.grpo(lr=0.05, epochs=2), policy, rollout)
    assert twice["clip_fraction"] > 0.01
    assert twice["kl_sampler"] > 1e-3
    assert twice["kl_reference"] > 1e-3


def test_the_reference_shares_the_temperature(policy, rollout):
    _, metrics, _ = take_step(methods.grpo(), policy.replace(temperature=0.6), rollout)
    assert metrics["kl_sampler"] > 1e-3
    assert metrics["kl_reference"] < 1e-8


def test_truncated_responses_leave_the_loss_but_not_the_baseline(policy, rollout):
    method = methods.grpo(kl_coef=0, mask_truncated=True, **SGD)
    kept = rollout._replace(mask=rollout.mask & rollout.finished[..., None])
    _, wanted = whole_batch_descent(method.loss, policy, kept, advantages.grpo(rollout.rewards))
    assert_close(take_step(method, policy, rollout)[0], wanted)
    change, metrics, _ = take_step(method, policy, rollout._replace(finished=LENGTHS < 0))
    assert (metrics["loss"], metrics["grad_norm"], optax.tree.norm(change)) == (0, 0, 0)


def test_bfloat16_weights_move_like_float32_ones(rollout):
    half = tiny.Table(params=jnp.full((4, 24), 0.02, jnp.bfloat16))
    full = half.replace(params=half.params.astype(jnp.float32))
    change, _, state = take_step(methods.reinforce(lr=1e-6), half, rollout, steps=100)
    assert_close(change, take_step(methods.reinforce(lr=1e-6), full, rollout, steps=100)[0], 0)
    assert np.abs(change).max() == pytest.approx(1e-4, rel=0.02)
    assert {x.dtype.name for x in jax.tree.leaves(state.optimizer)} == {"float32", "int32"}


def test_missing_rewards_are_counted_and_stay_out_of_the_means(policy, rollout):
    rewards = np.stack([rollout.rewards[..., 0], np.ones((4, 2))], -1)
    rewards[0, 0] = rewards[1, 0, 1] = np.nan
    _, metrics, _ = take_step(methods.mo_grpo(), policy, rollout._replace(rewards=rewards))
    assert metrics["missing_rewards"] == 3
    assert_close(metrics["reward"], np.nanmean(rewards[..., 0]) + 1)
    assert all(np.isfinite(x) for x in metrics.values())


def test_a_round_of_missing_rewards_does_not_count_in_the_mean(policy, rollout):
    setup = Setup.of(methods.dapo(prompts=4, group=2), policy)

    @jax.jit
    def logged(rounds):
        experience = None
        for reward in rounds:
            graded = rollout._replace(rewards=jnp.full((4, 2, 1), reward))
            experience = select(setup, graded, experience)
        return of_sampling(setup, experience)

    found = logged(jnp.array([np.nan, 1, np.nan, 0]))
    assert (found["reward"], found["tied_groups"]) == (0.5, 1)
    assert np.isnan(logged(jnp.full(4, np.nan))["reward"])


def test_a_non_finite_gradient_skips_the_update(policy, rollout):
    broken = losses.per_token(lambda logp: jnp.sqrt(logp))
    method = Method(advantages.grpo, broken, lr=0.1, weight_decay=0.1, minibatches=2)
    change, metrics, state = take_step(method, policy, rollout)
    assert metrics["skipped_updates"] == 2
    assert not any(np.any(x) for x in jax.tree.leaves((change, state.optimizer)))


def test_gradient_clipping_warm_up_and_decay(policy, rollout):
    method = methods.reinforce(**SGD | {"max_grad_norm": 0.01}, warmup_steps=4)
    change, metrics, _ = take_step(method, policy, rollout)
    assert metrics["grad_norm"] > 1
    assert optax.tree.norm(change) == pytest.approx(0.01 / 4, rel=1e-3)
    decaying = methods.reinforce(lr=optax.constant_schedule(2.0), decay_steps=10)
    assert_close(learning_rate(decaying, jnp.array([0, 5, 10, 20])), np.array([2, 1, 0, 0]))


def test_dapo_shapes_the_reward_by_length(policy, rollout):
    method = methods.dapo(buffer_length=8, minibatches=1, **SGD)
    shaped = rollout.rewards[..., 0] - 0.5 * (LENGTHS == 60)
    _, wanted = whole_batch_descent(method.loss, policy, rollout, advantages.grpo(shaped))
    change, metrics, _ = take_step(method, policy, rollout)
    assert_close((change, metrics["overlong_penalty"]), (wanted, -0.125))


def test_rescoring_makes_the_first_ratio_1_whatever_the_sampler_recorded(policy, rollout):
    rounded = rollout._replace(logp=rollout.logp + 0.01 * rollout.mask)
    clipped = [
        take_step(methods.gspo(minibatches=1, rescore=x), policy, rounded)[1]["clip_fraction"]
        for x in (True, False)
    ]
    assert clipped[0] == 0 < clipped[1]


def test_kl_sampler_measures_the_sampler_even_when_old_logp_is_rescored(policy, rollout):
    off = rollout._replace(logp=rollout.logp + 0.5 * rollout.mask)
    metrics = take_step(methods.gspo(minibatches=1), policy, off)[1]
    assert_close(metrics["kl_sampler"], np.exp(-0.5) + 0.5 - 1)
