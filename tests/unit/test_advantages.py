from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from tiny import assert_close

from jaxrl_llm import InputError, advantages, diagnostics

NAN = float("nan")


def first_visit(rewards, **options):
    sas = advantages.sas(**options)
    return sas.update(rewards, sas.init(len(rewards)), jnp.arange(len(rewards)))[0]


def with_mask(function):
    return lambda rewards: function(rewards, jnp.ones((*rewards.shape[:2], 2)))[..., 0]


GROUP = {
    **{name: getattr(advantages, name) for name in ("grpo", "dr_grpo", "rloo", "mo_grpo", "bnpo")},
    "sas": first_visit,
    "gdpo": with_mask(advantages.gdpo),
    "reinforce_pp_baseline": with_mask(advantages.reinforce_pp_baseline),
}


@pytest.mark.parametrize("size", [6, 7, 8])
@pytest.mark.parametrize("name", GROUP)
def test_tied_groups_get_exactly_zero(name, size):
    rewards = jnp.repeat(jnp.array([[0.1], [0.35], [0.7], [0.9]]), size, 1)
    assert not np.any(jax.jit(GROUP[name])(rewards))
    assert not np.any(advantages.untied(rewards))


@pytest.mark.parametrize("huge", [-1e30, 1e20, float(np.finfo("f").min)])
def test_a_huge_reward_is_standardised_as_in_float64(huge):
    rewards = np.array([[huge, 0, 1, huge], [1, 0, 0, 0.5]])
    wanted, mask = stats.zscore(rewards, -1, ddof=1), jnp.ones((2, 4, 1), bool)
    for function in advantages.grpo, first_visit, partial(advantages.mo_grpo, ddof=1):
        assert_close(jax.jit(function)(rewards), wanted)
    whitened = jax.jit(advantages.reinforce_pp)(rewards, mask)[..., 0]
    assert_close(whitened, stats.zscore(rewards, None, ddof=1))
    assert_close(jax.jit(diagnostics.explained_variance)(rewards / 2, rewards, mask[..., 0]), 0.75)
    logged = jax.jit(diagnostics.objectives)(np.stack([rewards, -rewards], -1), wanted)
    assert_close(logged["objective/{0}/mean"], rewards.mean())
    assert_close(logged["objective/{0}/std"], rewards.std(-1).mean())
    assert_close(logged["objective/{0}/correlation_with/{1}"], -1)


@pytest.mark.parametrize("window", [None, 2])
def test_a_history_holds_a_huge_reward_and_a_window_forgets_it(window):
    visits = np.array([[1, 0, 0], [-1e30, 0, 1], [1, 1, 0], [0, 0.5, 1]])
    sas = advantages.sas(ddof=0, window=window, max_window=3)
    state, update = sas.init(1), jax.jit(sas.update)
    for i in range(1, 5):
        found, state = update(visits[i - 1 : i], state, jnp.array([0]))
        seen = visits[:i][-(window or i) :]
        assert_close((state.mean[0], state.std[0]), (seen.mean(), seen.std()))
        assert np.all(found != 0) or i == 4


def test_an_absent_objective_has_no_statistics():
    rewards = jnp.array([[[1.0, NAN], [0, NAN]]])
    logged = jax.jit(diagnostics.objectives)(rewards, jnp.array([[1.0, -1]]))
    assert {name for name, x in logged.items() if np.isnan(x)} == {x for x in logged if "{1}" in x}


def test_a_tied_objective_adds_nothing_and_still_counts():
    varied = jnp.arange(7.0)[None]
    both = jnp.stack([varied, jnp.full_like(varied, 0.35)], -1)
    assert_close(advantages.mo_grpo(both, eps=1e-8), advantages.mo_grpo(varied) / 2**0.5)


@pytest.mark.parametrize("window", [None, 3])
def test_a_reward_that_never_changes_has_no_history_to_act(window):
    sas = advantages.sas(window=window)
    result, _ = sas.update(jnp.full((9, 7), 0.35), sas.init(1), jnp.zeros(9, int))
    assert not np.any(result)


def test_whitening_equal_values_gives_zero():
    assert not np.any(advantages.reinforce_pp(jnp.full((3, 7), 0.35), jnp.ones((3, 7, 5))))
    assert not np.any(advantages.whiten(jnp.array([3.0, 9.0]), jnp.array([1, 0])))


@pytest.mark.parametrize("name", GROUP)
def test_a_missing_reward_is_as_if_the_response_were_absent(name):
    result = GROUP[name](jnp.array([[1, NAN, 0, 1], [0, NAN, 0, 1]]))
    assert not np.any(result[:, 1])
    assert_close(result[:, [0, 2, 3]], GROUP[name](jnp.array([[1.0, 0, 1], [0, 0, 1]])))


def test_the_baseline_is_two_thirds():
    assert_close(advantages.dr_grpo([[1, NAN, 0, 1]]), np.array([[1, 0, -2, 1]]) / 3)


def test_a_missing_objective_neither_helps_nor_hurts():
    first, second = jnp.array([[1, NAN, 0, 1]]), jnp.array([[5.0, 7, 5, 3]])
    both = jnp.stack([first, second], -1)
    assert_close(advantages.dr_grpo(both), advantages.dr_grpo(first) + advantages.dr_grpo(second))
    separate = advantages.mo_grpo(first) + advantages.mo_grpo(second)
    assert_close(advantages.mo_grpo(both), separate / 2**0.5)


@pytest.mark.parametrize("name", GROUP)
def test_a_group_with_no_rewards_changes_nothing(name):
    rewards = jnp.array([[1.0, 0, 0], [1, 1, 0], [NAN, NAN, NAN]])
    assert_close(GROUP[name](rewards), jnp.pad(GROUP[name](rewards[:2]), ((0, 1), (0, 0))))


@pytest.mark.parametrize("name", GROUP)
def test_a_group_of_one_is_refused(name):
    with pytest.raises(InputError, match="group of 1"):
        GROUP[name](jnp.ones((3, 1)))


def test_bnpo_depends_on_the_other_prompts():
    mine = [1, 0, 0, 0]
    easy, hard = jnp.array([mine, [1, 1, 1, 0], [1, 1, 0, 0]]), jnp.array([mine, [0] * 4, mine])
    assert abs(advantages.bnpo_fit(easy).alpha - advantages.bnpo_fit(hard).alpha) > 0.1
    assert abs(advantages.bnpo(easy)[0, 0] - advantages.bnpo(hard)[0, 0]) > 0.1


@pytest.mark.parametrize("spread", [0.2, 1e-2, 1e-3, 1e-4, 1e-5])
def test_bnpo_weights_match_scipy_even_when_the_means_nearly_agree(spread):
    means = 0.3 + spread * np.array([-1, -0.25, 0.5, 1])
    fit = advantages.bnpo_fit(np.stack([means - 0.05, means + 0.05], 1))
    p, alpha, beta = (np.asarray(x[0], np.float64) for x in (fit.p, fit.alpha, fit.beta))
    np.testing.assert_allclose(fit.weight[0], 1 / stats.beta.pdf(p, alpha, beta), rtol=5e-3)


def test_bnpo_treats_means_that_differ_by_rounding_as_equal():
    rewards = jnp.array([[0.1, 0.2, 0.3, 0.7], [0.7, 0.3, 0.2, 0.1], [0.3, 0.7, 0.1, 0.2]])
    assert_close(advantages.bnpo(rewards), advantages.dr_grpo(rewards))


def test_bnpo_rescales_and_refuses_rewards_outside_its_range():
    rewards = jnp.array([[1.0, -1, -1], [1, 1, -1]])
    assert_close(advantages.bnpo(rewards, reward_min=-1), advantages.bnpo((rewards + 1) / 2))
    with pytest.raises(InputError, match=r"\[0.0, 1.0\].*reward_min"):
        advantages.bnpo(rewards)
    assert np.isnan(jax.jit(advantages.bnpo)(rewards)).all()


def slow_sas(visits):
    """The last visit's advantage, from the pooled statistics of all the visits given."""
    i, last = len(visits), visits[-1]
    means = visits.mean(1)
    variance = visits.var(1, ddof=1).mean() + means.var()
    new = (last - last.mean()) / last.std(ddof=1) if last.std() else 0 * last
    pooled = (last - means.mean()) / variance**0.5 if variance else 0 * last
    return ((i - 1) * new + pooled) / i, (new + (i - 1) * pooled) / i


@jax.jit
def repeated_visits(visits, window):
    sas = advantages.sas(window=window)
    return sas.update(visits, sas.init(1), jnp.zeros(len(visits), int))[0]


@given(st.integers(0, 10**6), st.none() | st.integers(1, 8))
def test_sas_matches_pooling_the_window_directly(seed, window):
    visits = np.random.default_rng(seed).integers(-1, 2, (7, 4)).astype(float)
    for i, got in enumerate(repeated_visits(visits, window), 1):
        first, second = slow_sas(visits[max(0, i - (window or i)) : i])
        assert_close(np.abs(got), np.minimum(np.abs(first), np.abs(second)))
        assert np.all(np.minimum(np.abs(got - first), np.abs(got - second)) < 1e-5)


@given(st.integers(0, 10**6))
def test_mo_grpo_ignores_each_rewards_scale_and_obeys_weights(seed):
    rewards = np.random.default_rng(seed).normal(size=(3, 5, 2))
    assert_close(
        advantages.mo_grpo(rewards * [100, 2] + [3, -1]), advantages.mo_grpo(rewards), 1e-4
    )
    only_first = advantages.mo_grpo(rewards, weights=[2, 0], divide_by_sqrt_k=False)
    assert_close(only_first, 2 * stats.zscore(rewards[..., 0], axis=1), 1e-4)


def test_reward_to_go_discounts():
    returns = advantages.reward_to_go([[1, 0, 2, 99]], [[1, 1, 1, 0]], gamma=0.5)
    assert_close(returns, np.array([[1.5, 1, 2, 0]]))


def test_objective_diagnostics_match_numpy():
    rewards = np.random.default_rng(0).normal(size=(1, 50, 2)) * [10, 1]
    advantage = advantages.grpo(rewards)
    metrics = diagnostics.objectives(rewards, advantage)
    wanted = np.corrcoef([*rewards[0].T, advantage[0]])
    assert_close(metrics["objective/{1}/correlation"], wanted[1, 2])
    assert_close(metrics["objective/{0}/correlation_with/{1}"], wanted[0, 1])
    assert_close(metrics["objective/{0}/std"], rewards[0, :, 0].std())


def test_beta_diagnostics_report_the_fit():
    metrics = diagnostics.beta_fit(jnp.array([[1, 0, 0, 0], [1, 1, 0, 1], [1] * 4, [0, 1, 1, 0]]))
    wanted = {
        "mean": 0.625,
        "alpha": 1.2604167,
        "max_weight": 0.75457476 / 0.75,
        "p_0.8_to_1": 0.25,
    }
    assert_close({name: metrics[f"bnpo/{name}"] for name in wanted}, wanted)
