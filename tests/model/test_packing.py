"""The packed update against the padded one."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import SGD, assert_close, take_step

from jaxrl_llm import (
    Method,
    Prompts,
    Rollout,
    Scores,
    advantages,
    learner,
    losses,
    methods,
    policies,
    tasks,
    train,
)
from jaxrl_llm.models import blockwise, delta, layout
from jaxrl_llm.models.architecture import AttentionLayer, DeltaLayer
from jaxrl_llm.models.segments import Segments
from jaxrl_llm.policies import LanguageModel, running
from jaxrl_llm.rollouts.compiler import RunCompiler
from jaxrl_llm.sampling import packing, score, softmax
from jaxrl_llm.step import micro_batches, update
from jaxrl_llm.step.micro_batches import Batch
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.step.state import initial

P, G, S, T = 4, 4, 30, 110
CONFIG = dataclasses.replace(tiny.CONFIG, layers=1)
POLICY = tiny.language_model(CONFIG, 5, max_new_tokens=T)


class Padded(LanguageModel, kw_only=True):
    """A policy with a `score` of its own is given the padded grid."""

    def score(self, rollout):
        return super().score(rollout)


def random_rollout(seed, policy=POLICY, repeats=False):
    """With empty responses, holes and prompts of one token. The first group is tied.

    With `repeats`, the prompts begin alike, and some are no more than that start. Many responses
    are then copies of another, whole, cut short or with a different last token.
    """
    rng = np.random.default_rng(seed)
    lengths = np.minimum(rng.lognormal(3, 1.5, (P, G, 1)), T).astype(int)
    tokens, prompt_tokens = rng.integers(0, 24, (P, G, T)), rng.integers(0, 24, (P, S))
    prompt_lengths = rng.choice([1, 2, 17, S], P)
    if repeats:
        common = rng.integers(0, 24, rng.integers(8, S - 2))
        prompt_lengths = rng.choice([len(common) + 1, len(common) + 2, S], P)
        for row, length in zip(prompt_tokens, prompt_lengths, strict=True):
            row[-length:][: len(common)] = common
        for p, g in np.ndindex(P, G):
            other, kind = rng.integers(G), rng.choice(["whole", "other length", "other end"])
            tokens[p, g] = tokens[p, other]
            if kind != "other length":
                lengths[p, g] = lengths[p, other]
            if kind == "other end":
                tokens[p, g, lengths[p, g] - 1] = rng.integers(0, 24)
    mask = (np.arange(T) < lengths) & (rng.random((P, G, T)) < 0.9)
    prompts = Prompts(np.arange(P), prompt_tokens, np.arange(S) >= S - prompt_lengths[:, None])
    rewards = rng.random((P, G, 1), "f") * (np.arange(P) > 0)[:, None, None]
    made = Rollout(prompts, tokens, mask, None, mask[..., 0], rewards)
    return jax.device_get(made._replace(**tiny.score(policy, made)._asdict()))


@pytest.mark.parametrize(
    ("method", "micro_batch", "mesh"),
    [
        (methods.gspo(minibatches=2, **SGD | {"lr": 0.01}), 1, None),
        (
            methods.ppo(critic_warmup=0, critic_lr=0.05, minibatches=1, **SGD),
            2,
            {"fsdp": 2, "tensor": 2},
        ),
        (methods.dpo(**SGD), 2, {"data": 2}),
        (methods.grpo(kl_coef=0.5, kl_estimator="exact", **SGD | {"lr": 0.1}), 2, None),
    ],
    ids=["whole responses", "critic", "pairs", "logits"],
)
def test_a_packed_update_has_the_gradient_of_the_padded_one(method, micro_batch, mesh):
    packed = learner(method, POLICY, group=G, prompts=P, micro_batch=micro_batch, mesh=mesh)
    padded = learner(method, Padded(**vars(POLICY)), group=G, prompts=P)

    def trained(mine, rollout):
        """Twice, since a critic's head starts at 0 and passes no gradient on at first."""
        state, metrics = mine.update(mine.update(mine.init(0), rollout)[0], rollout)
        return jax.device_get(((state.params, state.critic), metrics))

    @settings(max_examples=10)
    @given(st.integers(0, 10**6), st.booleans())
    def check(seed, repeats):
        rollout = random_rollout(seed, repeats=repeats)
        (got, logged), (wanted, plain) = (trained(x, rollout) for x in (packed, padded))
        assert plain["grad_norm"] > 1e-3
        assert_close(got, wanted, 1e-4)
        assert_close({name: logged[name] for name in plain}, plain, 2e-4)

    check()


@pytest.mark.parametrize("mesh", [None, {"data": 2, "tensor": 2}], ids=["one device", "mesh"])
def test_repeated_text_has_the_padded_gradient_in_every_kind_of_layer(mesh, monkeypatch):
    """A delta layer and a sliding window, each with experts. Texts cross the chunks' edges."""
    monkeypatch.setattr(delta, "CHUNK", 8)
    pattern = DeltaLayer(2, 2, 4, 4, taps=4), AttentionLayer(CONFIG.rope, window=25)
    config = dataclasses.replace(CONFIG, layers=2, pattern=pattern, experts=4, active_experts=2)
    policy = tiny.language_model(config, 5, max_new_tokens=T)
    policy.params["delta_layers"]["decay_log_rate"] -= 4  # so that an old state still matters
    sizes = Sizes.on_devices(P, 2, mesh or tiny.ONE)

    def total(params, part):
        scores = part.scores(policy.replace(params=params))
        return (jnp.stack(scores, -1) * part.inputs).sum(), scores._asdict()

    @jax.jit
    def packed(params, batch):
        def add(sums, part):
            grads, scores = jax.grad(total, has_aux=True)(params, part)
            return optax.tree.add(sums, grads), scores

        zeros = optax.tree.zeros_like(params)
        with running.tracing(policy, sizes.mesh):
            return micro_batches.fold(add, zeros, Scores._fields, policy, batch, sizes)[:2]

    padded = jax.jit(jax.grad(total, has_aux=True))
    placed = jax.device_put(policy.params, layout.shardings(policy.params, sizes.mesh))
    for seed in range(12):
        rollout = random_rollout(seed, repeats=True)
        slopes = np.random.default_rng(seed).normal(size=(P, G, T, 2)).astype("f") / 10
        wanted = padded(policy.params, micro_batches.MicroBatch(rollout, slopes))
        assert_close(packed(placed, Batch(rollout, slopes)), wanted, 1e-4)


def test_a_common_start_and_identical_responses_are_packed_once():
    start = [*range(10)]
    prompts = tiny.prompts([*start, 1, 2, 3], [*start, 2, 3], [5])  # the last has no response
    tokens = np.array([[[1, 2, 3], [1, 2, 3], [1, 2, 4], [1, 2, 9]]] * 3)
    mask = np.arange(3) < np.array([[3, 3, 3, 2], [1, 1, 1, 1], [0, 0, 0, 0]])[..., None]
    batch = Batch(Rollout(prompts, tokens, mask, None, mask[..., 0]), None)
    fill = jax.jit(
        lambda: micro_batches.fold(lambda *_: (None, {}), None, [], POLICY, batch, Sizes())
    )
    assert fill()[2][0] == len(start) + (2 + 3 + 3) + (1 + 1)


@pytest.mark.parametrize("whole_groups", [False, True])
def test_every_token_is_packed_once_after_its_own_text(whole_groups):
    width = S - 1 + (G if whole_groups else 1) * T

    @jax.jit
    def rows(rollout):
        made = packing.pack(rollout, width, whole_groups)
        packed = made.take(0, P * G, width)
        return packed, packed.segments.visible(*[jnp.arange(width)] * 2), made.tokens

    @given(st.integers(0, 10**6), st.booleans())
    def check(seed, repeats):
        rollout = random_rollout(seed, repeats=repeats)
        packed, visible, count = jax.device_get(rows(rollout))
        trained = packed.places < rollout.mask.size
        assert sorted(packed.places[trained]) == np.flatnonzero(rollout.mask).tolist()
        assert (
            count
            == visible[trained.nonzero()]
            .astype(int)
            .T.dot(np.eye(P * G)[trained.nonzero()[0]])
            .astype(bool)
            .sum()
        )
        homes = set()
        for row, column in zip(*trained.nonzero(), strict=True):
            p, g, t = np.unravel_index(packed.places[row, column], rollout.mask.shape)
            prompt = rollout.prompts.tokens[p][rollout.prompts.mask[p]]
            text = [*prompt, *rollout.tokens[p, g, :t]]
            assert packed.tokens[row][visible[row, column]].tolist() == text
            assert packed.targets[row, column] == rollout.tokens[p, g, t]
            homes.add((p, 0 if whole_groups else g, row))
        assert len(homes) == len({home[:2] for home in homes})

    check()


def test_lognormal_lengths_fill_nine_tenths_of_the_micro_batches():
    rng = np.random.default_rng(0)
    mask = np.arange(1024) < rng.lognormal(5, 0.8, (16, 8, 1))
    prompts = tiny.prompts(*(rng.integers(0, 24, n) for n in rng.integers(20, 200, 16)))
    tokens = rng.integers(0, 24, mask.shape)
    rollout = Rollout(prompts, tokens, mask, 0.0 * mask, mask[..., 0], rng.random((16, 8, 1)))
    policy = POLICY.replace(max_new_tokens=1024)
    assert take_step(methods.rloo(), policy, rollout)[1]["usage/micro_batch_fill"] >= 0.9


@pytest.fixture
def tokens_run(monkeypatch):
    """How many trained tokens each micro-batch held."""
    counts, scores = [], micro_batches.packed_scores

    def watched(network, packed, longest):
        jax.debug.callback(lambda x: counts.append(int(x)), (packed.places < P * G * T).sum())
        return scores(network, packed, longest)

    monkeypatch.setattr(micro_batches, "packed_scores", watched)
    return counts


@pytest.mark.parametrize(("bonus", "first"), [(0.0, 1), (0.1, 0)])
def test_a_tied_group_runs_only_if_a_term_needs_it(tokens_run, bonus, first):
    rollout = random_rollout(0)
    take_step(
        Method(advantages.grpo, losses.clipped() - bonus * losses.entropy()), POLICY, rollout, 1
    )
    jax.effects_barrier()
    assert sum(tokens_run) == rollout.mask[first:].sum()


def test_the_policy_is_not_run_while_its_critic_warms_up(tokens_run):
    rollout, method = random_rollout(0), methods.ppo(critic_warmup=2, minibatches=1, kl_coef=0)
    change, metrics, _ = take_step(method, POLICY, rollout, steps=3)
    jax.effects_barrier()
    assert sum(tokens_run) == rollout.mask.sum()  # of the third step alone
    assert metrics["grad_norm"] > 0
    assert change["embedding"].any()


def test_a_term_that_compares_a_groups_responses_gets_them_together(monkeypatch):
    monkeypatch.setattr("jaxrl_llm.step.sizes._CPU_TOKENS", 150)
    term = losses.per_token(lambda logp: (logp - logp.mean(-2, keepdims=True)) ** 2)

    def params(policy):
        mine = learner(Method(advantages.grpo, term, **SGD), policy, group=G, prompts=P)
        return mine.update(mine.init(0), random_rollout(3))[0].params

    assert_close(params(POLICY), params(Padded(**vars(POLICY))), 1e-4)


def test_lanes_that_pack_differently_get_their_own_gradients():
    rollout = random_rollout(1)

    def gradients(policy):
        setup = Setup.of(methods.dr_grpo(group=G), policy, sizes=Sizes(micro_batch=1))
        goal = update.objective(setup, initial(setup, 0))

        def gradient(advantage):
            fixed = {"advantages": advantage * rollout.mask, "old_logp": rollout.logp}
            fixed["old_entropy"] = rollout.entropy
            return goal.gradient(policy.params, Batch(rollout, fixed))[0]

        return jax.jit(jax.vmap(gradient))(
            np.float32([[1, 0, 0, 0], [0, 1, 1, -1]])[..., None, None]
        )

    assert_close(gradients(POLICY), gradients(Padded(**vars(POLICY))))


@pytest.mark.parametrize(
    ("experts", "dtype", "tolerance"), [(4, "float32", 1e-4), (0, "bfloat16", 0.02)]
)
def test_packing_suits_experts_adapters_and_bfloat16(experts, dtype, tolerance):
    config = dataclasses.replace(CONFIG, experts=experts, active_experts=2)
    policy, rollout = tiny.language_model(config, 5, dtype=dtype).with_lora(2), random_rollout(2)

    @partial(jax.jit, static_argnums=0)
    def scores_and_gradient(is_packed):
        packed = packing.pack(rollout, 300, False).take(0, 4, 300) if is_packed else None
        part = micro_batches.MicroBatch(rollout, None, packed)
        scores, backward = jax.vjp(lambda x: part.scores(policy.replace(params=x)), policy.params)
        return scores, backward(scores)

    for got, wanted in zip(
        *(jax.tree.leaves(scores_and_gradient(x)) for x in (True, False)), strict=True
    ):
        assert np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max()


def test_attention_visits_only_the_blocks_that_a_response_sees():
    """A prompt of two blocks, then three responses of two blocks each."""
    row = jax.tree.map(lambda x: x[0], Segments.of_grid(np.ones((1, 8), bool), 3, 8))
    assert blockwise._visits(row, 4, 1).needed.tolist() == [1, 2, 3, 4, 3, 4, 3, 4]


def test_the_heads_gradient_is_summed_over_chunks_in_float32(monkeypatch):
    """In bfloat16, a sum of 600 equal parts would stop growing at about 256 of them."""
    policy = tiny.language_model(dataclasses.replace(CONFIG, tied=False), 5, dtype="bfloat16")
    hidden = jnp.ones((1, 600, 16), jnp.bfloat16)

    def gradient(hidden):
        def total(params):
            network = running.network(policy.replace(params=params))
            return score._scores(network, hidden, jnp.zeros(hidden.shape[:2], int)).logp.sum()

        return jax.jit(jax.grad(total))(policy.params)["head"]

    monkeypatch.setattr(running, "_CPU_LOGITS_BYTES", 0)  # a token in each chunk
    np.testing.assert_allclose(gradient(hidden), 600 * gradient(hidden[:, :1]), 1e-3)


def test_many_logits_have_the_scores_and_gradients_of_a_plain_softmax(monkeypatch):
    """A CPU takes these in slices, and transposes the product that gives the head's gradient."""
    monkeypatch.setattr(softmax, "_CPU_CACHED", 0)
    rng = np.random.default_rng(0)
    hidden, tokens = rng.normal(size=(2, 18, 16)).astype("f"), rng.integers(0, 24, (2, 18))

    def ours(params, hidden):
        return tuple(score._scores(running.network(POLICY.replace(params=params)), hidden, tokens))

    def plain(params, hidden):
        logp = jax.nn.log_softmax(hidden @ params["embedding"].T)
        return (logp * jax.nn.one_hot(tokens, 24)).sum(-1), -(jnp.exp(logp) * logp).sum(-1)

    @partial(jax.jit, static_argnums=0)
    def with_gradients(scores):
        out, backward = jax.vjp(scores, POLICY.params, hidden)
        return out, backward(jax.tree.map(jnp.cos, out))

    assert_close(with_gradients(ours), with_gradients(plain))


def test_prompts_of_any_length_share_one_compilation_of_each_program(model_folder, monkeypatch):
    compiled, trace = [], RunCompiler.traced
    monkeypatch.setattr(
        RunCompiler, "traced", lambda *x, **k: compiled.append(x[1]) or trace(*x, **k)
    )
    rows = [{"prompt": "x" * int(n)} for n in np.geomspace(5, 950, 40)]
    task = tasks.TextTask(rows, [lambda completion_ids: [x[0] / 261 for x in completion_ids]])
    policy = policies.language_model(model_folder, max_new_tokens=48).replace(
        stop_ids=(*range(30),)
    )
    run = train("rloo", policy, task, steps=50, prompts=2, group=2, mesh=tiny.ONE, progress=False)
    assert len(compiled) == len(set(compiled)) == 6  # the sampler has a start, a loop and an end
    assert np.ptp(run.metrics["length_max"]) > 16
    assert {"usage/slot_occupancy", "usage/cache_read", "usage/micro_batch_fill"} <= {*run.metrics}
