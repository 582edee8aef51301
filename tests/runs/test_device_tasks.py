import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from scipy import stats
from tiny import ONE, assert_close

from jaxrl_llm import Rollout, methods, tasks, train
from jaxrl_llm.tasks.toys import reacher
from jaxrl_llm.tasks.toys.running_sum import ANSWER, STOP, ZERO


def graded(task, policy, ids, group):
    rollout = tiny.sample(policy, task.prompts(jnp.array(ids)), group=group)
    assert_close(tiny.score(policy, rollout).logp, rollout.logp, 1e-4)
    return rollout, np.asarray(task.rewards(rollout, jax.random.key(1)))


@pytest.mark.parametrize(
    ("name", "lr", "metric", "gain"),
    [
        ("bandit", 3e-3, "monitor/expected_reward", 3.0),
        ("questions", 3e-2, "monitor/held_out", 0.2),
        ("reacher", 3e-3, "reward", 0.1),
    ],
)
def test_each_task_can_be_learnt(name, lr, metric, gain):
    task = getattr(tasks, name)()
    run = train(methods.mo_grpo, task.policy(), task, steps=100, lr=lr, mesh=ONE, kl_coef=0)
    assert run.metrics[metric][-10:].mean() > run.metrics[metric][:3].mean() + gain


def test_the_bandits_rewards_have_the_papers_moments():
    task = tasks.bandit()
    rollout, rewards = graded(task, task.policy(), [0], 40_000)
    assert stats.chisquare(np.bincount(rollout.tokens.ravel())).pvalue > 0.01
    noise = rewards[0] - np.outer(task.means[rollout.tokens.ravel()], [1, 0.9, 1])
    np.testing.assert_allclose(noise.std(0), [10, 2**0.5, 0.1], rtol=0.02)
    assert np.all(np.abs(noise.mean(0) / noise.std(0)) < 0.02)
    assert np.corrcoef(noise.T)[0, 1] == pytest.approx(-(0.5**0.5), abs=0.01)


def test_questions_start_at_the_chosen_difficulty():
    task = tasks.questions(6, success=[0.05, 0.5, 0.9], length=4, held_out=0)
    assert len(np.unique(task.lengths)) > 1
    assert_close(task.success(task.policy()), np.array([0.05, 0.5, 0.9] * 2))
    _, rewards = graded(task, task.policy(), range(6), 5000)
    np.testing.assert_allclose(rewards.mean(1), [0.05, 0.5, 0.9] * 2, atol=0.02)
    spread = tasks.questions(500, a=2, b=5)
    assert stats.kstest(spread.success(spread.policy()), stats.beta(2, 5).cdf).pvalue > 0.01


@pytest.mark.parametrize("style", ["random", "into-the-limit", "full-torque"])
def test_the_reacher_follows_mo_gymnasium(style):
    import mo_gymnasium
    import mujoco

    env, rng = mo_gymnasium.make("mo-reacher-v5"), np.random.default_rng(0)
    actions = {"into-the-limit": [5] * 50, "full-torque": [6] * 50}.get(style, rng.choice(9, 50))
    model, data, move = env.unwrapped.model, env.unwrapped.data, jax.jit(reacher.move)
    # MuJoCo leaves the tip where the last Runge-Kutta stage put it, until it is refreshed.
    for refresh in (True, False):
        theirs, _ = env.reset(seed=0)
        assert_close(reacher.observe(reacher.reset(jax.random.key(0), ())), theirs, 1e-3)
        state, furthest, errors = jnp.array([*data.qpos[:2], *data.qvel[:2]]), 0, []
        for action in actions:
            if refresh:
                mujoco.mj_forward(model, data)
            theirs, rewards, _, truncated, _ = env.step(action)
            errors.append(reacher.step_rewards(reacher.observe(state)) - rewards)
            state = move(state, action)
            assert_close(reacher.observe(state), theirs, 1e-4)
            furthest = max(furthest, abs(state[1]))
        assert truncated
        assert np.abs(errors).max() < 1e-4 if refresh else np.abs(np.mean(errors, 0)).max() < 1e-3
    assert style == "random" or furthest > 3


def test_only_a_right_answer_in_its_place_is_rewarded():
    task = tasks.running_sum(1, terms=2)
    right = ZERO + int(task.digits.sum()) % 5
    wrong = ZERO + (right + 1 - ZERO) % 5
    responses = [
        ([ANSWER, right, STOP], 1),
        ([wrong, wrong, ANSWER, right, STOP], 1),
        ([right, ANSWER, wrong, STOP], 0),
        ([right, right, STOP], 0),
        ([right, STOP], 0),
        ([STOP], 0),
        ([wrong, wrong, ANSWER, right, right], 0),
    ]
    tokens = np.array([[row + [right] * (5 - len(row)) for row, _ in responses]])
    mask = np.array([[np.arange(5) < len(row) for row, _ in responses]])
    rollout = Rollout(task.prompts(jnp.array([0])), tokens, mask, None, (tokens == STOP).any(-1))
    assert task.rewards(rollout, None)[0].tolist() == [reward for _, reward in responses]


def test_a_trace_helps_the_tiny_transformer_and_training_finds_that_out():
    task = tasks.running_sum()
    policy = task.policy()
    rollout, rewards = graded(task, policy, range(64), 16)
    traced = np.asarray(rollout.tokens[..., 0] != ANSWER)
    assert rewards[traced].mean() > 0.8
    assert rewards[~traced].mean() < 0.3
    metrics = train(methods.dr_grpo, policy, task, steps=30, lr=1e-3, mesh=ONE).metrics
    assert metrics["monitor/traced"][:2].mean() < 0.6 < 0.9 < metrics["monitor/traced"][-5:].mean()


def test_on_its_own_top_k_samples_score_centring_trains_as_the_truncated_softmax_does():
    """The truncated distribution's score is the whole one's, less its mean over the top k."""
    task = tasks.questions()
    policy, options = task.policy().replace(top_k=3), {"steps": 10, "mesh": ONE, **tiny.SGD}
    centred, truncated = (
        train("rloo", policy, task, progress=False, **options, **{name: True}).policy.params
        for name in ("score_centring", "truncated_softmax")
    )
    assert_close(centred, truncated, 1e-4)
    assert np.abs(centred[0]["weight"]).max() > 0.1
