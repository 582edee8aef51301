"""Masked tokens inside a response are context: seen, never trained on, and taking no time."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import SGD, assert_close, take_step

from jaxrl_llm import Rollout, advantages, diagnostics, losses, methods
from jaxrl_llm.models import Decoder

FORMULAS = {
    "gae": lambda r, m, x: advantages.gae(r, m, x, lam=0.8, gamma=0.9, token_penalty=0.1 * x),
    "whitened": lambda r, m, x: advantages.gae(
        r, m, x, lam=advantages.adaptive_lambda(m), whitened=True
    ),
    "lambda_returns": lambda r, m, x: advantages.lambda_returns(r, m, x, lam=0.7, gamma=0.9),
    "token_rewards": lambda r, m, x: advantages.gae(r, m, x, gamma=0.9, token_rewards=x**2),
    "reward_to_go": lambda r, m, x: advantages.reward_to_go(x, m, 0.9),
    "reinforce_pp": lambda r, m, x: advantages.reinforce_pp(r, m, gamma=0.9, token_penalty=x),
    "baseline": lambda r, m, x: advantages.reinforce_pp_baseline(r, m),
    "gdpo": lambda r, m, x: advantages.gdpo(r, m),
    "explained_variance": lambda r, m, x: m * diagnostics.explained_variance(x, x**2, m),
    **{
        name: lambda r, m, x, loss=loss: jax.grad(
            lambda logp: loss(logp=logp, old_logp=1.1 * x, ref_logp=2 * x, advantages=r, mask=m)
        )(x)
        for name, loss in {
            "gspo": losses.gspo(eps_low=0.5, eps_high=0.5),
            "gmpo": losses.gmpo(),
            "clipped": losses.clipped() + losses.kl(),
            "simpo": losses.simpo() + losses.dpo(),
        }.items()
    },
}


@jax.jit
def every_formula(rewards, mask, values):
    return {name: formula(rewards, mask, values) for name, formula in FORMULAS.items()}


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_inserting_masked_tokens_changes_no_advantage_return_or_gradient(seed):
    rng = np.random.default_rng(seed)
    holed = rng.random((3, 2, 9)) < 0.6
    packed = np.arange(9) < holed.sum(-1, keepdims=True)
    rewards, values = rng.normal(size=(3, 2)), -rng.random(holed.sum())

    def results(mask):
        spread = np.full(mask.shape, np.nan)
        spread[mask] = values
        found = jax.device_get(every_formula(rewards, mask, spread))
        assert not any(x[~mask].any() for x in found.values())
        return {name: x[mask] for name, x in found.items()}

    assert_close(results(holed), results(packed), 1e-4)


@pytest.fixture(scope="module")
def policy():
    return tiny.language_model(scale=5.0, max_new_tokens=6)


@pytest.fixture(scope="module")
def rollout():
    """Past each response's end lie ids that no vocabulary has."""
    mask = np.array([[[1, 0, 0, 1, 1, 0], [0, 1, 0, 0, 0, 0]], [[1, 1, 0, 1, 0, 1], [0] * 6]], bool)
    tokens = np.random.default_rng(0).integers(1, 24, mask.shape)
    tokens = np.where(mask[..., ::-1].cumsum(-1)[..., ::-1] > 0, tokens, -100)
    rewards = np.float32([[1, 0], [1, 0]])[..., None]
    return Rollout(tiny.prompts([3, 4], [5, 6]), tokens, mask, 0.0 * mask, mask.any(-1), rewards)


def plain_logp(policy, rollout, params):
    """Each prompt and response as one sequence through the decoder."""
    tokens = np.maximum(rollout.tokens, 0).reshape(4, 6)
    rows = jnp.hstack([jnp.repeat(rollout.prompts.tokens, 2, 0), tokens])
    logp = jax.nn.log_softmax(Decoder(policy.config).apply({"params": params}, rows)[:, 1:-1])
    return jnp.take_along_axis(logp, tokens[..., None], -1).reshape(2, 2, 6) * rollout.mask


def test_later_tokens_are_scored_with_the_masked_ones_in_view(policy, rollout):
    assert_close(tiny.score(policy, rollout).logp, plain_logp(policy, rollout, policy.params), 1e-4)
    whole = rollout._replace(tokens=np.maximum(rollout.tokens, 0), mask=np.ones((2, 2, 6), bool))
    states = jax.jit(type(policy).states)
    assert_close(states(policy, rollout)[rollout.mask], states(policy, whole)[rollout.mask], 1e-4)


def test_a_packed_update_trains_only_the_unmasked_tokens(policy, rollout):
    logp = partial(plain_logp, policy, rollout)
    wanted = jax.jit(jax.grad(lambda x: (logp(x) * rollout.rewards).sum() / 3))(policy.params)
    change, metrics, _ = take_step(methods.reinforce(**SGD), policy, rollout, micro_batch=1)
    assert_close(change, wanted, 1e-4)
    assert (metrics["length_min"], metrics["length_max"]) == (0, 4)
