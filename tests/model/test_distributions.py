"""Loss terms that name logits, against plain versions over the whole vocabulary."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from jax.extend import core
from tiny import SGD, assert_close

import jaxrl_llm
from jaxrl_llm import InputError, Method, Prompts, Rollout, Variable, losses
from jaxrl_llm.models import frozen, layout
from jaxrl_llm.policies import LanguageModel
from jaxrl_llm.run.dry_run import terms_that_compare
from jaxrl_llm.step import distributions, learner
from jaxrl_llm.step.experience import select
from jaxrl_llm.step.setup import Setup, on_mesh
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.step.state import REFERENCE, initial

P, G, S, T = 4, 3, 6, 20
V, HEAD, CHUNK = 101, 106, 7  # no other axis has these sizes


class Short(LanguageModel, kw_only=True):
    """A model whose tokenizer lacks the last ids of its head."""

    @property
    def vocabulary(self):
        return self.config.vocab_size - (HEAD - V)


class Padded(Short, kw_only=True):
    def score(self, rollout):
        return super().score(rollout)


def model(scale, **changes):
    config = dataclasses.replace(tiny.CONFIG, **{"layers": 1, "vocab_size": HEAD} | changes)
    return Short(**vars(tiny.language_model(config, scale, max_new_tokens=T, temperature=0.8)))


POLICY, TEACHER = model(5), model(8, width=24, vocab_size=HEAD + 12, tied=False)


def random_prompts(rng, width):
    mask = np.arange(width) >= width - rng.permutation([1, 2, width - 1, width])[:, None]
    return Prompts(np.arange(P), rng.integers(0, V, (P, width)), mask)


def random_rollout():
    """With an empty response and holes. The first group's rewards are 0."""
    rng = np.random.default_rng(0)
    lengths = rng.permutation([0, 1, T, T, *rng.integers(2, T, P * G - 4)]).reshape(P, G, 1)
    mask = (np.arange(T) < lengths) & (rng.random((P, G, T)) < 0.9)
    rewards = rng.normal(size=(P, G, 1)).astype("f") * (np.arange(P) > 0)[:, None, None]
    tokens, logp = rng.integers(0, V, mask.shape), -4 - rng.random(mask.shape, "f")
    top = {"top_tokens": rng.integers(0, V, (P, G, T, 2)), "top_logp": -rng.random((P, G, T, 2))}
    made = Rollout(random_prompts(rng, S), tokens, mask, logp, mask[..., 0], rewards, entropy=-logp)
    return made._replace(inputs=top | {"level": rng.random((P, G), "f")})


ROLLOUT, INFORMED = random_rollout(), random_prompts(np.random.default_rng(1), 2 * S)
MASK, REWARDS = ROLLOUT.mask, ROLLOUT.rewards


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(distributions, "_CPU_POSITIONS", CHUNK)


def moved(params):
    return jax.tree.map(lambda x: x + 0.05 * jnp.sin(1e3 * x + jnp.arange(x.shape[-1])), params)


def stepper(make, policy, teacher=None, mesh=None, informed=None):
    """A jitted step from moved weights, so that they are not the reference's, and its arguments."""
    sizes = Sizes.on_devices(P, 2, mesh or tiny.ONE)

    @jax.jit
    def step(policy, teacher, number):
        method = dataclasses.replace(make(number), prompts=P, group=G, **SGD)
        setup = Setup.of(method, policy, teacher=teacher, sizes=sizes, num_prompts=P)
        with on_mesh(setup):
            start = initial(setup, jnp.uint32(0))
            start = start._replace(params=moved(start.params), step=jnp.int32(2))
            if setup.needs.moving_reference:
                start.own[REFERENCE] = moved(start.params)
            experience = select(setup, jax.tree.map(jnp.asarray, ROLLOUT))
            experience = experience._replace(teacher_prompts=informed)
            end, _, metrics = learner.learn(setup, start, experience)
        return jax.tree.map(jnp.subtract, start.params, end.params), metrics

    models = policy, teacher
    return step, jax.device_put(models, layout.shardings(models, sizes.mesh))


def stepped(method, *args, **options):
    """The gradient and the metrics."""
    step, models = stepper(lambda _: method, *args, **options)
    return jax.device_get(step(*models, 0.0))


def plain(function, policy):
    """The value and the gradient of `function(logits)` at the moved weights."""

    def of(params):
        return function(policy.replace(params=params).token_logits(ROLLOUT))

    return jax.jit(jax.value_and_grad(of))(moved(policy.trainable().params))


def logits_of(policy, prompts=ROLLOUT.prompts):
    return jax.jit(type(policy).token_logits)(policy, ROLLOUT._replace(prompts=prompts))


def mean(values, mask=MASK):
    return jnp.where(mask, values, 0).sum() / mask.sum()


def chosen(logits):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), ROLLOUT.tokens[..., None], -1)[..., 0]


def kl(logits, ref_logits):
    """Written so that a probability of 0 would give NaN."""
    p, q = jax.nn.softmax(logits), jax.nn.softmax(ref_logits)
    return (p * jnp.log(p) - p * jnp.log(q)).sum(-1)


def forward_kl(logits, teacher_logits):
    return kl(teacher_logits, logits)


def as_they_are(rewards):
    return rewards


def with_everything(logits, logp, entropy, tokens, top_tokens, top_logp, level, step, c, typical):
    head = (jnp.exp(top_logp) * jnp.take_along_axis(logits, top_tokens, -1)).sum(-1)
    values = level * head + c * entropy * logp / typical + step * (tokens % 2) * logits.mean(-1)
    return values, {"largest": (logits.max(-1), tokens > 50)}


def by_response(logp, mask):
    return jnp.sin((logp * mask).sum(-1, keepdims=True))


EVERYTHING = Method(
    as_they_are,
    losses.per_token(by_response)
    + losses.per_token(kl).where(lambda old_logp: old_logp < -4.3, "rare") * (lambda n: 1 + n)
    + losses.per_token(forward_kl).weighted(lambda rewards: 1 + rewards**2)
    + losses.per_token(with_everything).with_inputs(typical=lambda old_logp: old_logp.min()),
    variables={"c": Variable(0.3, lambda c: c)},
)


@pytest.mark.parametrize(
    ("mesh", "teacher"),
    [
        (None, TEACHER),
        ({"data": 2, "fsdp": 2, "tensor": 2}, TEACHER),
        (None, Padded(**vars(TEACHER))),
    ],
    ids=["one device", "mesh", "not packed"],
)
def test_terms_have_the_value_gradient_and_metrics_of_plain_ones(mesh, teacher):
    ref, taught, rare = logits_of(POLICY), logits_of(TEACHER, INFORMED), ROLLOUT.logp < -4.3
    given = ROLLOUT.inputs | {"level": ROLLOUT.inputs["level"][..., None], "step": 2, "c": 0.3}
    given |= {"tokens": ROLLOUT.tokens, "typical": ROLLOUT.logp[MASK].min()}

    def loss(logits):
        logp, every = chosen(logits), jax.nn.log_softmax(logits)
        entropy = -(jnp.exp(every) * every).sum(-1)
        values = by_response(logp, MASK) + with_everything(logits, logp, entropy, **given)[0]
        values += (1 + REWARDS**2) * forward_kl(logits, taught[..., :V])
        return mean(values) + 3 * mean(kl(logits, ref), MASK & rare)

    grads, metrics = stepped(EVERYTHING, POLICY, teacher, mesh, INFORMED)
    assert_close((metrics["loss"], grads), plain(loss, POLICY), 1e-4)
    now = logits_of(POLICY.replace(params=moved(POLICY.params)))
    wanted = {
        "rare/loss": mean(kl(now, ref), MASK & rare),
        "largest": mean(now.max(-1), MASK & (ROLLOUT.tokens > 50)),
        "kl_reference": mean(losses.k3(chosen(now), chosen(ref))),
        "kl_teacher": mean(losses.k3(chosen(now), chosen(taught))),
    }
    assert min(wanted.values()) > 1e-3
    assert_close({name: metrics[name] for name in wanted}, wanted)


def avals_in(jaxpr):
    for equation in jaxpr.eqns:
        yield from (x.aval for x in equation.outvars)
        for inner in core.jaxprs_in_params(equation.params):
            yield from avals_in(inner)


def test_no_program_holds_more_than_a_chunk_of_logits_or_gathers_the_vocabulary():
    """Weights and their gradients have the vocabulary first, and logits have it last."""
    step, models = stepper(lambda _: EVERYTHING, POLICY, TEACHER, {"tensor": 2}, INFORMED)
    traced, sizes = step.trace(*models, 0.0), {V, HEAD, TEACHER.config.vocab_size}
    shapes = {x.shape for x in avals_in(traced.jaxpr.jaxpr) if sizes & {*x.shape[-1:]}}
    widths = {POLICY.config.width, TEACHER.config.width}
    assert max({math.prod(x[:-1]) for x in shapes} - widths) == CHUNK

    on_a_device = re.findall(r"f32\[([\d,]+)\]", traced.lower().compile().as_text())
    shapes = {tuple(map(int, x.split(","))) for x in on_a_device}
    assert (CHUNK, HEAD // 2) in shapes
    assert [x for x in shapes if sizes & {*x}] == []


@pytest.mark.parametrize(("other", "products"), [(0, 4), (1, 5)])
def test_a_head_is_multiplied_once_unless_another_term_reads_the_log_probs(other, products):
    """The policy's takes two more products for its gradient. The teacher has no pass of its own."""
    method = Method(None, losses.per_token(forward_kl) - other * losses.entropy())
    step, models = stepper(lambda _: method, POLICY, TEACHER)
    dots = re.findall(r"stablehlo.dot_general.*", step.lower(*models, 0.0).as_text())
    assert sum(bool(re.search(rf"[<x]({HEAD}|{HEAD + 12})x", x)) for x in dots) == products


def test_lanes_with_experts_adapters_and_a_moving_reference_get_their_own_gradients():
    policy = model(5, experts=4, active_experts=2).with_lora(2)

    def make(least):
        term = losses.per_token(kl).where(lambda rewards: rewards > least)
        return Method(None, term, reference_share=0.5)

    step, models = stepper(make, policy)
    grads, _ = jax.vmap(step, (None, None, 0))(*models, jnp.array([-9, 0.5]))
    ref = logits_of(policy.replace(params=moved(moved(policy.params))))
    for lane, covered in enumerate([MASK, MASK & (REWARDS > 0.5)]):
        _, wanted = plain(lambda logits, covered=covered: mean(kl(logits, ref), covered), policy)
        assert optax.tree.norm(wanted) > 1e-3
        assert_close(jax.tree.map(lambda x, lane=lane: x[lane], grads), wanted)


def test_a_frozen_bfloat16_teacher():
    teacher = TEACHER.replace(params=frozen.of(TEACHER.params, "bfloat16"), dtype="bfloat16")
    grads, _ = stepped(Method(None, losses.per_token(forward_kl)), POLICY, teacher)
    taught = logits_of(teacher)[..., :V]
    _, wanted = plain(lambda logits: mean(forward_kl(logits, taught)), POLICY)
    assert optax.tree.norm(optax.tree.sub(grads, wanted)) < 0.02 * optax.tree.norm(wanted)


def test_a_policy_teaches_itself_with_the_weights_of_the_steps_start():
    """In the second epoch, the policy has moved and its teacher has not."""
    method = Method(None, losses.per_token(forward_kl), teacher_sees=True, epochs=2)
    change, _ = stepped(method, POLICY, informed=INFORMED)
    start = moved(POLICY.params)
    taught = logits_of(POLICY.replace(params=start), INFORMED)

    @jax.jit
    @jax.grad
    def gradient(params):
        return mean(forward_kl(POLICY.replace(params=params).token_logits(ROLLOUT), taught))

    first = gradient(start)
    assert_close(change, optax.tree.add(first, gradient(optax.tree.sub(start, first))), 1e-4)


def test_stale_tokens_are_weighted_and_responses_with_no_advantage_are_skipped():
    def scaled(logits, ref_logits, advantages):
        return advantages * kl(logits, ref_logits), {"advantage": jnp.abs(advantages)}

    loss = losses.per_token(scaled, scaled_by_advantage=True)
    grads, metrics = stepped(Method(as_they_are, loss, lag=1, gradient_stats=True), POLICY)
    ref = logits_of(POLICY)

    def weighted(logits):
        rho = jnp.exp(jax.lax.stop_gradient(chosen(logits)) - ROLLOUT.logp)
        return mean(jnp.minimum(rho, 2) * REWARDS * kl(logits, ref))

    value, wanted = plain(weighted, POLICY)
    assert_close((metrics["loss"], grads), (value, wanted))
    assert_close(metrics["gradient/term_1/norm"], optax.tree.norm(wanted))
    assert_close(metrics["advantage"], mean(np.abs(REWARDS), MASK & (REWARDS != 0)))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.sum(-1, keepdims=True),
        lambda x: x.cumsum(-1),
        lambda x: x - x.mean(),
        lambda x: x - x.mean(-2, keepdims=True),
        lambda x: x * jnp.arange(x.shape[-1]),
    ],
    ids=["sum", "cumsum", "batch", "group", "by position"],
)
def test_a_term_that_mixes_positions_is_refused(change):
    def mixing(logits):
        return change(jax.nn.logsumexp(logits, -1))

    with pytest.raises(InputError, match="mixing names logits and mixes positions"):
        jaxrl_llm.learner(Method(None, losses.per_token(mixing)), POLICY)


def test_a_term_on_the_likeliest_tokens_is_not_refused():
    term = losses.per_token(
        lambda logits, top_logp: jax.lax.top_k(logits, 32)[0] * top_logp @ jnp.ones(32)
    )
    assert terms_that_compare(Method(None, term), 1, 2) == {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: losses.per_pair(kl),
        lambda: losses.kl().where(kl),
        lambda: losses.kl().weighted(kl),
        lambda: losses.kl().with_inputs(far=kl),
        lambda: Method(lambda rewards, logits=None, ref_logits=None: rewards, losses.kl()),
    ],
    ids=["pairs", "where", "weighted", "with_inputs", "advantage"],
)
def test_a_function_of_whole_responses_cannot_name_logits(make):
    with pytest.raises(InputError, match=r"name logits and ref_logits.* some positions at a time"):
        make()
