"""SAPO, GMPO, MaxRL, token weights, the corrected KL and the moving reference, against peers.

The numbers are what TRL 1.20.0 and verl 0.9.1 returned for these inputs, in float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from peer_batch import BATCH, LOGP, MASK, assert_loss
from tiny import SGD, FirstToken, assert_close

from jaxrl_llm import InputError, Method, Scores, advantages, learner, losses, methods

PEERS = {
    "sapo: TRL and verl": (
        methods.sapo().loss,
        -0.375307,
        "-.103324 -.144925 -.043726 -.080301 .022892 .043771 .061306 "
        "-.122754 -.084637 .120155 .075757 .064072",
    ),
    "gmpo: TRL and verl": (
        methods.gmpo().loss,
        -0.159239,
        "-.085896 0 -.085896 -.085896 0 .043803 .043803 -.10361 -.10361 .086718 .086718 0",
    ),
    "gmpo with uneven bounds: TRL": (
        methods.gmpo(eps_low=0.5, eps_high=0.2).loss,
        -0.140985,
        "-.081706 0 -.081706 -.081706 0 .042367 .042367 0 -.098557 .085284 .085284 .085284",
    ),
    "top entropy: TRL": (
        losses.clipped().weighted(losses.top_entropy(0.4)),
        0.029086,
        "0 0 -.046555 0 0 .043803 0 0 -.084829 0 0 0",
    ),
    "corrected kl: TRL": (
        losses.kl("k3", losses.seq_mean_token_mean, corrected=True),
        0.224621,
        "-.013815 .091106 -.046555 .024207 -.031251 .091986 .013739 "
        ".101239 -.067863 -.053251 -.030867 .018597",
    ),
    "truncated by token: TRL and verl": (
        losses.clipped().weighted(losses.truncated_importance()),
        0.088035,
        "-.126549 0 -.09311 -.089178 0 .059128 .056244 0 -.056862 .109507 0 0",
    ),
    "truncated by response: TRL and verl": (
        losses.clipped().weighted(losses.truncated_importance(by_response=True)),
        0.274593,
        "-.154568 0 -.069452 -.120377 0 .087606 .137393 0 -.034489 .242049 0 0",
    ),
    "masked by token: TRL and verl": (
        losses.clipped().weighted(losses.masked_importance()),
        0.033668,
        "-.126549 0 -.126549 -.089178 0 .059128 .056244 0 -.056862 .109507 0 0",
    ),
    "masked by response: TRL and verl": (
        losses.clipped().weighted(losses.masked_importance(by_response=True)),
        0.195379,
        "-.154568 0 -.069452 -.120377 0 0 0 0 0 .297672 0 0",
    ),
}


@pytest.mark.parametrize("name", PEERS)
def test_a_loss_has_its_peers_value_and_gradient(name):
    assert_loss(*PEERS[name])


def test_maxrl_has_its_authors_advantages():
    """From tajwarfahim/maxrl at c0698eb, which adds 1e-6 to the mean."""
    rewards = np.array([[1, 0, 0, 0], [1, 1, 0, 1], [0, 0, 0, 0], [0.2, 0.9, 0.5, 0]])
    wanted = [
        [2.999988, -0.999996, -0.999996, -0.999996],
        [0.333333, 0.333333, -0.999999, 0.333333],
        [0, 0, 0, 0],
        [-0.499999, 1.249997, 0.249999, -0.999998],
    ]
    assert_close(jax.jit(methods.maxrl().advantage)(rewards), np.array(wanted))


def test_maxrl_leaves_out_missing_rewards_and_groups_with_a_negative_mean():
    got = jax.jit(advantages.maxrl)(np.array([[1, 0, np.nan], [1, -1, -1]]))
    assert got.tolist() == [[1, -1, 0], [0, 0, 0]]


def test_the_reference_moves_as_trls_does():
    """TRL's callback with alpha 0.6 and a period of 3, on a weight that rises by 1 in each step."""

    class Rising(tiny.Table, kw_only=True):
        def score(self, rollout):
            return Scores(*[jnp.full(rollout.mask.shape, self.params[0, 0])] * 2)

    loss = losses.per_token(lambda logp, ref_logp: (-logp, {"reference": ref_logp}))
    method = Method(None, loss, reference_share=0.6, reference_every=3, **SGD)
    mine = learner(method, Rising(params=jnp.zeros((1, 3)), max_new_tokens=1), FirstToken())
    state, metrics = jax.lax.scan(mine.step, mine.init(), length=8)
    assert_close(state.params[0, 0], 8)
    assert_close(metrics["reference"][1:], np.array([0, 0, 1.8, 1.8, 1.8, 4.32, 4.32]))


@pytest.mark.parametrize(("estimator", "unbiased"), [("k1", True), ("k2", False), ("k3", True)])
def test_the_corrected_kl_has_the_divergences_gradient_off_policy(estimator, unbiased):
    """The first token is far below the reference, where plain k3 is capped."""
    sampler, reference = np.log([[[0.2], [0.5], [0.3]], [[0.7], [0.1], [0.2]]])
    loss = losses.kl(estimator, corrected=True)

    def expected(logits):
        given = {"old_logp": sampler, "ref_logp": reference, "mask": np.ones((3, 1), bool)}
        return loss(logp=jax.nn.log_softmax(logits, 0), weights=[np.exp(sampler)], **given)

    policy = np.array([[0.01], [0.6], [0.39]])
    log_ratio = np.log(policy) - reference
    wanted = policy * (log_ratio - (policy * log_ratio).sum())
    assert np.allclose(jax.jit(jax.grad(expected))(np.log(policy)), wanted, 0, 1e-6) == unbiased


def test_a_weight_on_gmpo_acts_on_its_own_token_alone():
    loss, _, gradient = PEERS["gmpo: TRL and verl"]
    weighted = loss.weighted(lambda old_entropy: old_entropy > 1)
    got = jax.jit(jax.grad(lambda logp: weighted(logp=logp, **BATCH)))(LOGP)
    wanted = np.array(gradient.split(), float) * (BATCH["old_entropy"][MASK] > 1)
    assert_close(got[MASK], wanted)


def test_top_entropy_keeps_every_tied_token():
    entropies = np.linspace(0.1, 3, 200, dtype=np.float32)[:, None, None] * np.ones(MASK.shape[1:])
    kept = jax.jit(jax.vmap(losses.top_entropy(0.2), (0, None)))(entropies, MASK[0])
    assert (kept == MASK[0]).all()


def test_a_long_responses_importance_weight_is_not_lost_to_rounding():
    old = np.random.default_rng(0).uniform(-9, -1, (1, 30_000)).astype(np.float32)
    sampler = old - np.float32(1e-5)
    got = jax.jit(losses.truncated_importance(by_response=True))(old, sampler)
    assert_close(got.item(), np.exp((np.float64(old) - sampler).sum()), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: losses.sapo(tau_neg=0), "tau_neg must be above 0"),
        (lambda: losses.top_entropy(20), "at most 1"),
        (lambda: losses.truncated_importance(0), "cap must be above 0"),
        (lambda: losses.masked_importance(5, 0.5), "low must be below high"),
    ],
)
def test_a_senseless_setting_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
