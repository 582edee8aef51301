"""The built-in losses on whole distributions, through the trainer, against plain versions."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from jax.lax import stop_gradient
from tiny import SGD, assert_close

from jaxrl_llm import InputError, Method, Prompts, Rollout, losses
from jaxrl_llm.models import layout
from jaxrl_llm.policies import filters
from jaxrl_llm.sampling import token_choice
from jaxrl_llm.step import learner
from jaxrl_llm.step.experience import select
from jaxrl_llm.step.setup import Setup, on_mesh
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.step.state import initial

P, G, T, K, TOP_K = 4, 3, 5, 6, 4
V = 106  # no other axis has this size
CONFIG = dataclasses.replace(tiny.CONFIG, layers=1, vocab_size=V)
REFERENCE = tiny.language_model(CONFIG, 15, max_new_tokens=T, temperature=0.8)
TEACHER = tiny.language_model(dataclasses.replace(CONFIG, width=24), 10, max_new_tokens=T)
PARAMS = jax.tree.map(lambda x: x + 0.05 * np.sin(1e3 * x), REFERENCE.params)
BETA, CAP = 0.3, 1.1
logits_of = jax.jit(type(REFERENCE).token_logits)


@functools.cache
def sampled():
    """A rollout of the reference, and its whole log-probs.

    The first group was drawn with top-k, the second was given, and the others had no filter.
    """
    rng = np.random.default_rng(0)
    prompts = Prompts(np.arange(P), rng.integers(0, V, (P, 3)), np.ones((P, 3), bool))
    tokens, mask = np.zeros((P, G, T), int), np.arange(T) < rng.integers(1, T + 1, (P, G, 1))
    rollout = Rollout(prompts, tokens, mask, None, mask[..., 0], rng.normal(size=(P, G, 1)))
    for t in range(T):
        logp = np.asarray(jax.nn.log_softmax(logits_of(REFERENCE, rollout)))
        order, ranks = np.argsort(-logp), rng.integers(0, 2 * K, (P, G, 1))
        ranks[0] %= TOP_K
        tokens[..., t] = np.take_along_axis(order[:, :, t], ranks, -1)[..., 0]
    top_tokens, top_logp = order[..., :K].copy(), -np.sort(-logp)[..., :K]
    top_tokens[1], top_logp[1] = 0, -1e30
    left = np.zeros(top_tokens.shape, bool)
    left[0, ..., :TOP_K] = True
    inputs = {"top_tokens": top_tokens, "top_logp": top_logp, "sampling_mask": left}
    drawn = np.take_along_axis(logp, tokens[..., None], -1)[..., 0]
    return rollout._replace(logp=drawn, inputs=inputs), logp


def built_in(beta):
    clipped = losses.clipped(aggregation=losses.token_mean)
    reinforce = losses.policy_gradient(losses.token_mean)
    return {
        "exact KL": losses.kl("exact"),
        "forward KL": losses.distill(divergence="forward_kl"),
        "reverse KL": losses.distill(divergence="reverse_kl"),
        "JSD": losses.distill(beta=beta),
        "truncated": losses.truncated_softmax(clipped),
        "centred PPO": losses.score_centred(clipped),
        "centred TIS": losses.score_centred(reinforce, losses.truncated_importance(CAP)),
    }


NAMES = list(built_in(BETA))


def plain(logits, teacher_logits, sampler_logp, rollout):
    """Each loss's value at each token, with every sum taken over the whole vocabulary."""
    p, q, sampler = jax.nn.softmax(logits), jax.nn.softmax(teacher_logits), jnp.exp(sampler_logp)
    drawn, advantages = jax.nn.one_hot(rollout.tokens, V), rollout.rewards[..., None]
    rank, group = jnp.argsort(jnp.argsort(-sampler)), jnp.arange(P)[:, None, None, None]
    is_left = (rank < TOP_K) | (group > 0)

    def kl(a, b):
        return (a * jnp.log(a / b)).sum(-1)

    def ppo(r):
        return jnp.maximum(-advantages * r, -advantages * jnp.clip(r, 0.8, 1.2))

    def cut(x):
        return x / (x * is_left).sum(-1, keepdims=True)

    def centred(loss):
        tails = [(x * (rank >= K)).sum(-1, keepdims=True) for x in (sampler, p)]
        modelled = stop_gradient(jnp.where(rank < K, sampler, p * tails[0] / tails[1]))
        mean = (is_left * cut(modelled) * (group != 1) * loss(modelled)).sum(-1)
        return (drawn * loss(sampler)).sum(-1) - mean + stop_gradient(mean)

    def tis(q):
        return -advantages * stop_gradient(jnp.minimum(p / q, CAP)) * jnp.log(p)

    m = BETA * q + (1 - BETA) * p
    return {
        "exact KL": kl(p, sampler),
        "forward KL": kl(q, p),
        "reverse KL": kl(p, q),
        "JSD": BETA * kl(q, m) + (1 - BETA) * kl(p, m),
        "truncated": (drawn * ppo(cut(p) / cut(sampler))).sum(-1),
        "centred PPO": centred(lambda q: ppo(p / q)),
        "centred TIS": centred(tis),
    }


@jax.jit
@jax.value_and_grad
def plain_loss(params, shares, rollout, sampler_logp):
    logits = REFERENCE.replace(params=params).token_logits(rollout)
    values = plain(
        logits, TEACHER.replace(temperature=0.8).token_logits(rollout), sampler_logp, rollout
    )
    total = sum(share * values[name] for share, name in zip(shares, NAMES, strict=True))
    return (total * rollout.mask).sum() / rollout.mask.sum()


@pytest.mark.parametrize("mesh", [{"data": 1}, {"data": 2, "tensor": 2}], ids=["one", "mesh"])
def test_each_loss_has_the_value_and_gradient_of_a_plain_one(mesh):
    """All are terms of one program, whose coefficients choose each in turn."""
    (rollout, sampler_logp), sizes = sampled(), Sizes.on_devices(P, 2, mesh)

    def step(reference, teacher, params, shares, beta):
        loss = sum(x * y for x, y in zip(built_in(beta).values(), shares, strict=True))
        method = Method(lambda rewards: rewards, loss, prompts=P, group=G, **SGD)
        setup = Setup.of(method, reference, teacher=teacher, sizes=sizes, num_prompts=P)
        with on_mesh(setup):
            start = initial(setup, jnp.uint32(0))._replace(params=params)
            experience = select(setup, jax.tree.map(jnp.asarray, rollout))
            end, _, metrics = learner.learn(setup, start, experience)
        return metrics, jax.tree.map(jnp.subtract, params, end.params)

    models = REFERENCE, TEACHER, PARAMS
    models = jax.device_put(models, layout.shardings(models, sizes.mesh))
    choices = np.eye(len(NAMES), dtype="f")
    compiled = jax.jit(step).lower(*models, choices[0], BETA).compile()
    for name, shares in zip(NAMES, choices, strict=True):
        metrics, grads = jax.device_get(compiled(*models, shares, BETA))
        wanted = plain_loss(PARAMS, shares, rollout, sampler_logp)
        assert_close((metrics["loss"], grads), wanted, 2e-5)
        assert metrics["grad_norm"] > 0.02, name
    assert 0.05 < metrics["clip_fraction"] < 0.95
    if "tensor" in mesh:  # no device holds anything over the whole vocabulary
        shapes = re.findall(r"\w+\[([\d,]+)\]", compiled.as_text())
        sizes = {int(size) for shape in shapes for size in shape.split(",")}
        assert V // 2 in sizes
        assert V not in sizes


@pytest.mark.parametrize("ruled_out", [-1e30, -np.inf])
def test_ruled_out_tokens_change_no_divergence_and_get_no_gradient(ruled_out):
    p, q = np.random.default_rng(0).normal(size=(2, 3, 5)).astype("f")

    @jax.jit
    def every(p, q):
        def at(beta):
            return jax.value_and_grad(lambda x: losses.jsd(x, q, beta).sum())(p)

        return [at(0), at(1), *(at(jnp.float32(beta)) for beta in (0, 0.4, 1))]

    wide = every(*(np.pad(x, ((0, 0), (0, 2)), constant_values=ruled_out) for x in (p, q)))
    assert_close(wide, [(x, np.pad(y, ((0, 0), (0, 2)))) for x, y in every(p, q)])


@pytest.mark.parametrize(("top_k", "top_p"), [(2, None), (5, 0.6), (4, 0.0), (None, 0.75)])
def test_the_sampling_mask_holds_the_tokens_that_the_sampler_draws(top_k, top_p):
    """The second and third likeliest tokens are tied."""
    logp = jnp.log(jnp.array([0.3, 0.2, 0.2, 0.15, 0.1, 0.05]))
    keys = jax.random.split(jax.random.key(0), 400)
    choose = jax.jit(functools.partial(token_choice.choose, top_k=top_k, top_p=top_p))
    drawn = np.unique(choose(keys, jnp.tile(logp, (400, 1)))[0])
    policy = REFERENCE.replace(top_k=top_k, top_p=top_p)
    assert np.array_equal(np.flatnonzero(filters.sampling_mask(policy, logp)), drawn)
    assert not filters.sampling_mask(policy, jnp.full(6, -1e30)).any()
    assert not filters.sampling_mask(REFERENCE, logp).any()


def test_a_drawn_token_that_tied_with_the_last_kept_one_joins_the_support():
    logp, ids = jnp.log(jnp.array([[0.4, 0.2, 0.2, 0.2]])), jnp.array([[0, 1]])
    given = {"top_tokens": ids, "top_logp": logp[:, :2], "sampling_mask": ids >= 0}
    given |= {"tokens": jnp.array([3]), "logp": logp[:, 3], "old_logp": logp[:, 3]}
    given |= {"logits": logp, "advantages": -1.0, "mask": jnp.ones(1, bool)}
    assert_close(losses.truncated_softmax(losses.policy_gradient())(**given), np.log(0.2 / 0.8))
    assert_close(losses.truncated_softmax(losses.clipped())(**given), 1.0)


def with_reference(logp, ref_logp, advantages):
    return advantages * (ref_logp - logp)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: losses.kl("exact", corrected=True), "needs no correction"),
        (lambda: losses.distill(divergence="kl"), "one of forward_kl, reverse_kl, jsd"),
        (lambda: losses.distill(divergence="forward_kl", beta=0.5), "beta belongs to jsd"),
        (lambda: losses.distill(beta=1.5), "from 0 to 1"),
        (lambda: losses.truncated_softmax(losses.gspo()), "reads whole responses"),
        (lambda: losses.score_centred(losses.gmpo()), "reads whole responses"),
        (lambda: losses.score_centred(losses.dpo()), "names logp and advantages"),
        (lambda: losses.score_centred(losses.per_token(with_reference)), "cannot name ref_logp"),
        (lambda: losses.score_centred(losses.truncated_softmax(losses.clipped())), "Use one of"),
        (
            lambda: losses.score_centred(losses.clipped().weighted(losses.truncated_importance())),
            r"Write score_centred\(loss, weight\)",
        ),
    ],
)
def test_a_loss_that_cannot_be_right_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
