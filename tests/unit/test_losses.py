from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from tiny import assert_close

from jaxrl_llm import InputError, Method, clipping, losses, methods

LOSSES = {
    "policy_gradient": losses.policy_gradient(),
    "clipped": losses.clipped(dual_clip=3.0),
    "dynamic": losses.clipped(clipping.dynamic, losses.seq_sum_token_mean),
    "gspo": losses.gspo(),
    "cispo": losses.cispo(),
    "dppo_tv": losses.dppo(),
    "dppo_kl": losses.dppo(divergence="kl"),
    **{name: losses.kl(name) for name in ("k1", "k2", "k3")},
    "entropy": losses.entropy(),
    "users": losses.per_token(lambda logp: jnp.log(-logp)),
}


def batch(seed=0):
    rng = np.random.default_rng(seed)
    names = ("logp", "old_logp", "ref_logp", "entropy")
    arrays = {name: -rng.exponential(size=(4, 5)).astype("f") for name in names}
    mask = np.arange(5) < np.array([5, 1, 3, 0])[:, None]
    return arrays | {"advantages": rng.normal(size=(4, 5)).astype("f"), "mask": mask}


def outcome(loss, inputs):
    varied = {name: inputs[name] for name in ("logp", "entropy")}
    return jax.value_and_grad(lambda x: loss(**inputs | x))(varied), loss.metrics(**inputs)


@pytest.mark.parametrize("name", LOSSES)
def test_masked_garbage_changes_nothing(name):
    clean, run = batch(), jax.jit(partial(outcome, LOSSES[name]))
    for garbage in (np.nan, -1e10, 100.0):
        dirty = {k: np.where(clean["mask"], x, garbage) for k, x in clean.items() if k != "mask"}
        assert_close(run(clean | dirty), run(clean), 0)


@pytest.mark.parametrize("name", LOSSES)
def test_masked_rows_leave_the_denominator_and_an_empty_batch_gives_zero(name):
    inputs, loss = batch(), LOSSES[name]
    assert_close(loss(**inputs), loss(**{k: x[:3] for k, x in inputs.items()}))
    empty = outcome(loss, inputs | {"mask": np.zeros((4, 5))})
    assert all(np.all(x == 0) for x in jax.tree.leaves(empty))


@pytest.mark.parametrize("log_ratio", [100.0, -100.0])
def test_a_huge_log_ratio_stays_finite(log_ratio):
    assert_close(jax.value_and_grad(losses.k3)(log_ratio, 0.0), (10.0, 0.0))
    inputs = batch()
    inputs["logp"] = inputs["old_logp"] + log_ratio
    for name in ("clipped", "gspo", "cispo", "dppo_kl", "k3"):
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(outcome(LOSSES[name], inputs)))


def test_losses_add_and_scale_and_a_regulariser_shares_the_aggregation():
    inputs, main = batch(), losses.clipped(clipping.fixed, losses.seq_mean_token_sum)
    combined = (np.float32(2) * main + losses.kl() * 0.5 - losses.entropy()) / 4
    kl, entropy = (f(aggregation=losses.seq_mean_token_sum) for f in (losses.kl, losses.entropy))
    wanted = (2 * main(**inputs) + 0.5 * kl(**inputs) - entropy(**inputs)) / 4
    assert_close(combined(**inputs), wanted)
    assert_close(losses.entropy()(**inputs), inputs["entropy"][inputs["mask"]].mean())


def test_a_term_scaled_by_zero_asks_for_nothing():
    assert "ref_logp" in (losses.clipped() + 0.1 * losses.kl()).inputs
    assert "ref_logp" not in (losses.clipped() + 0 * losses.kl()).inputs


def test_a_missing_input_is_named():
    with pytest.raises(InputError, match="ref_logp"):
        losses.kl()(logp=jnp.zeros((1, 2)), mask=jnp.ones((1, 2)))


def test_only_logp_carries_gradient():
    inputs = batch()
    fixed = {name: inputs[name] for name in ("old_logp", "ref_logp", "advantages")}
    grads = jax.grad(lambda x: (LOSSES["dynamic"] + losses.kl())(**inputs | x))(fixed)
    assert not any(np.any(x) for x in grads.values())


def test_dynamic_bounds_at_the_ends_of_the_range():
    low, high = clipping.dynamic(jnp.array([-jnp.inf, 0.0, -np.log(1.2)]))
    assert_close((low[0], high[0], low[1], high[2]), (0.5, 10.0, 0.8, 1.2))
    assert_close(clipping.higher(jnp.zeros(())), (0.8, 1.28))


def test_dppo_kl_bounds_are_where_the_divergence_reaches_delta():
    q = np.array([0.06, 0.3, 0.5, 0.9, 0.99])
    low, high = clipping.dppo(np.log(q), 0.01, "kl")
    assert np.all((low < 1) & (high > 1))
    for p in (q * np.asarray(low), q * np.asarray(high)):
        divergence = special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p)
        np.testing.assert_allclose(divergence, 0.01, rtol=1e-3)


@pytest.mark.parametrize("divergence", ["tv", "kl"])
def test_dppo_has_the_gradient_of_the_clipped_loss_with_its_bounds(divergence):
    bounded = losses.clipped(partial(clipping.dppo, divergence=divergence), losses.token_mean)
    direct = losses.dppo(losses.token_mean, divergence=divergence)
    (_, first), metrics = outcome(bounded, batch())
    assert 0 < metrics["clip_fraction"] < 1
    assert_close(first, outcome(direct, batch())[0][1])


def test_clip_fraction_is_split_by_the_sampling_probability():
    old = jnp.log(jnp.array([[0.001, 0.002, 0.1, 0.6]]))
    logp = old + jnp.array([1.0, 0, 1, 0])
    metrics = losses.clipped().metrics(logp=logp, old_logp=old, advantages=[1.0], mask=old < 0)
    assert [float(x) for x in metrics.values()] == [0.5, 0.5, 1.0, 0.0]


def test_losses_can_be_summed_and_each_keeps_its_own_metrics():
    given = {"logp": jnp.log(jnp.array([[1.3, 2.0]])), "old_logp": jnp.zeros((1, 2))}
    given |= {"advantages": jnp.ones(1), "mask": jnp.ones((1, 2), bool)}
    parts = [losses.clipped(partial(clipping.fixed, eps_high=eps)) for eps in (0.2, 0.5)]
    assert sum(parts)(**given) == pytest.approx(-(1.2 + 1.2) / 2 - (1.3 + 1.5) / 2)
    metrics = sum(parts).metrics(**given)
    assert (metrics["clip_fraction"], metrics["term_2/clip_fraction"]) == (1, 0.5)
    with pytest.raises(TypeError):
        1 + parts[0]


def test_dcpo_with_its_three_parts_off_has_grpos_gradient_unless_bounds_are_given():
    def gradient(method):
        given = {"old_logp": jnp.zeros((2, 1)), "advantages": -jnp.ones(2)}
        given["mask"] = jnp.ones((2, 1), bool)
        ratios = jnp.array([[0.82], [12.0]])
        return 2 * jax.grad(lambda logp: method.loss(logp=logp, **given))(jnp.log(ratios)).ravel()

    off = {"dynamic_clipping": False, "smoothing": False, "only_token_mean": False}
    assert gradient(methods.dcpo(**off)).tolist() == pytest.approx([0.82, 12])
    assert methods.dcpo(**off).hyperparameters["eps_low"] == 0.2
    assert gradient(methods.dcpo(**off, eps_low=0.16, dual_clip=10.0)).tolist() == [0, 0]


def test_an_advantages_first_parameter_is_the_rewards_whatever_it_is_called():
    assert Method(lambda values: values, losses.clipped()).critic is None
    with pytest.raises(InputError, match="needs a critic"):
        Method(lambda rewards, values: values, losses.clipped())
