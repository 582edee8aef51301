"""The refilling sampler against a slow obvious one, under any schedule."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import assert_close

from jaxrl_llm import Prompts
from jaxrl_llm._stats import bytes_of
from jaxrl_llm.models import Decoder, cache, layout
from jaxrl_llm.models.architecture import AttentionLayer, DeltaLayer
from jaxrl_llm.models.kernels.interpreter import interpreted
from jaxrl_llm.policies import running
from jaxrl_llm.sampling import generate, prefill, room, slots, token_choice
from jaxrl_llm.text.stop_strings import Matcher

P, G, S, T = 6, 3, 40, 36
POLICY = tiny.language_model(scale=5.0, max_new_tokens=T, stop_ids=(0, 1))
GREEDY = np.arange(G) == G - 1


def random_prompts(seed):
    rng = np.random.default_rng(seed)
    mask = np.arange(S) >= S - rng.integers(1, S + 1, (P, 1))
    return Prompts(rng.permutation(100)[:P], rng.integers(0, 24, (P, S)), mask)


@jax.jit
def next_tokens(policy, tokens, mask, t, ids, key):
    """Run every whole sequence again, with no cache, and draw with each token's own key."""
    logits = Decoder(policy.config).apply({"params": policy.params}, tokens, mask)[:, S - 1 + t]

    def key_of(id, member):
        return jax.random.fold_in(jax.random.fold_in(jax.random.fold_in(key, id), member), t)

    keys = jax.vmap(key_of)(jnp.repeat(ids, G), jnp.tile(jnp.arange(G), P))
    drawn, logp = (
        token_choice.choose(keys, logits, np.tile(GREEDY, P))[0],
        jax.nn.log_softmax(logits),
    )
    return drawn, logp[jnp.arange(P * G), drawn]


def slowly(prompts, key, observation=(), policy=POLICY):
    """Tokens, mask and log-probs. A response's first stop is followed by any `observation`."""
    tokens = np.pad(np.repeat(prompts.tokens, G, 0), ((0, 0), (0, T)))
    seen = np.pad(np.repeat(prompts.mask, G, 0), ((0, 0), (0, T)), constant_values=True)
    mask, logp = np.zeros((P * G, T), bool), np.zeros((P * G, T))
    waiting, unread, ended = [[] for _ in mask], [list(observation) for _ in mask], set()
    for t in range(T):
        drawn, own = jax.device_get(next_tokens(policy, tokens, seen, t, prompts.ids, key))
        for i in set(range(P * G)) - ended:
            if waiting[i]:
                tokens[i, S + t] = waiting[i].pop(0)
                continue
            tokens[i, S + t], mask[i, t], logp[i, t] = drawn[i], True, own[i]
            if drawn[i] in policy.stop_ids:
                waiting[i], unread[i] = unread[i], []
                if not waiting[i]:
                    ended.add(i)
    return [x.reshape(P, G, T) for x in (tokens[:, S:], mask, logp)]


def sampler(prompts, key, count, policy=POLICY, **fields):
    made = running.sampler(policy, prompts, key, G, GREEDY, count)
    return dataclasses.replace(made, limits=room.Limits(4, 64, 48, 1.0), **fields)


@functools.cache
def slow_result(seed):
    return slowly(random_prompts(seed), jax.random.key(seed))


def assert_is_slow_result(rollout, wanted):
    assert np.array_equal(rollout.tokens, wanted[0])
    assert np.array_equal(rollout.mask, wanted[1])
    assert_close(rollout.logp, wanted[2], 1e-4)


@pytest.mark.parametrize(
    ("count", "mesh"),
    [(2, {"data": 1}), (16, {"data": 1}), (8, {"data": 2, "fsdp": 2, "tensor": 2})],
)
def test_any_schedule_gives_the_tokens_and_log_probs_of_the_slow_sampler(count, mesh, monkeypatch):
    """Two slots store 2 prompts at once, 16 narrow to 8 and 4, and 4 devices share 6 prompts."""
    monkeypatch.setattr(room, "_WORTHWHILE", 0)
    grid, lengths = layout.make_mesh(mesh), set()

    @jax.jit
    def quickly(prompts, key):
        with jax.sharding.use_abstract_mesh(grid.abstract_mesh):
            made = sampler(prompts, key, count)
            return made.rollout(made.run())

    @settings(max_examples=12)
    @given(st.integers(0, 10**6))
    def check(seed):
        prompts, key = random_prompts(seed), jax.random.key(seed)
        rollout = quickly(jax.device_put(prompts, layout.shardings(prompts, grid)), key)
        assert_is_slow_result(rollout, wanted := slow_result(seed))
        assert np.array_equal(rollout.finished, (wanted[1] & (wanted[0] < 2)).any(-1))
        lengths.update(wanted[1].sum(-1).ravel())

    check()
    assert {1, 16, 17, T} <= lengths  # the ends of a page, and of the cache


def with_shared_start(seed):
    """Prompts that begin alike. One is nothing but that start."""
    rng = np.random.default_rng(seed)
    start = rng.integers(0, 24, rng.integers(1, 25))
    rests = [rng.integers(0, 24, n) for n in [0, *rng.integers(0, S - 24, P - 1)]]
    return tiny.prompts(*(np.r_[start, x] for x in rests), width=S)


FULL, RING = AttentionLayer(tiny.CONFIG.rope), AttentionLayer(tiny.CONFIG.rope, 7)
SHAPES = {
    "dense": {},
    "experts": {"experts": 4, "active_experts": 2},
    "rings and states": {"layers": 3, "pattern": (DeltaLayer(2, 4, 4, 4, 3), RING, FULL)},
}


@pytest.mark.parametrize(
    ("shape", "attention", "mesh"),
    [
        ("dense", "plain", {"data": 1}),
        ("experts", "plain", {"data": 2, "expert": 2, "tensor": 2}),
        ("rings and states", "plain", {"fsdp": 2}),
        ("dense", "cudnn", {"data": 1}),
    ],
)
def test_drafts_a_full_pool_and_a_shared_start_change_no_token(shape, attention, mesh, monkeypatch):
    """Six slots share a pool with room for two whole responses. Rings and states take no drafts."""
    config = dataclasses.replace(tiny.CONFIG, **SHAPES[shape])
    policy = tiny.language_model(config, 5.0, max_new_tokens=T, stop_ids=(0,))
    grid, shards = layout.make_mesh(mesh), mesh.get("data", 1) * mesh.get("fsdp", 1)
    monkeypatch.setattr(room, "_WORTHWHILE", 0)
    monkeypatch.setattr(room, "_WORTH_DRAFTING", 0)
    monkeypatch.setattr(room, "_pooled", lambda x, *_: x._replace(pool=6, block=16))
    read_again, read = [], generate.Sampler._read_begun

    def counted(*args):
        jax.debug.callback(lambda: read_again.append(True))
        return read(*args)

    monkeypatch.setattr(generate.Sampler, "_read_begun", counted)

    @jax.jit
    def quickly(prompts, key):
        with jax.sharding.use_abstract_mesh(grid.abstract_mesh):
            made = sampler(prompts, key, 6 * shards, policy.replace(attention=attention))
            done = made.run()
            return made.rollout(done)

    for seed in range(8):
        prompts, key = with_shared_start(seed), jax.random.key(seed)
        with interpreted() if attention != "plain" else contextlib.nullcontext():
            rollout = quickly(jax.device_put(prompts, layout.shardings(prompts, grid)), key)
        assert_is_slow_result(rollout, slowly(prompts, key, policy=policy))
    assert read_again


def test_drafts_save_steps_and_stop_at_a_stop_string(monkeypatch):
    """The group's one slot writes its responses in turn, and the later ones copy the earlier."""
    pairs = [chr(97 + i) + chr(97 + j) for i, j in np.ndindex(24, 24) if (i + j) % 23 == 0]
    matcher = Matcher.of(pairs, [bytes([97 + i]) for i in range(24)])
    prompts, key = random_prompts(3), jax.random.key(3)

    def run():
        made = sampler(
            prompts, key, 1, POLICY.replace(temperature=0.3), matcher=matcher, keep_top=2
        )
        done = jax.jit(made.run)()
        return made.rollout(done), done.steps

    wanted, steps = run()
    monkeypatch.setattr(room, "_WORTH_DRAFTING", 0)
    monkeypatch.setattr(room, "_WORTHWHILE", 0)
    got, fewer = run()
    assert steps == wanted.mask.sum() > 1.2 * fewer
    assert (wanted.finished & ~(wanted.mask & (wanted.tokens < 2)).any(-1)).any()
    jax.tree.map(lambda x, y: assert_close(np.float32(x), np.float32(y), 1e-4), got, wanted)


def test_each_lane_of_a_sweep_drafts_and_pages_as_it_would_alone(monkeypatch):
    monkeypatch.setattr(room, "_WORTH_DRAFTING", 0)
    monkeypatch.setattr(room, "_pooled", lambda x, *_: x._replace(pool=6, block=16))
    prompts, keys = with_shared_start(0), jax.random.split(jax.random.key(0), 3)

    def run(key):
        made = sampler(prompts, key, 4)
        return made.rollout(made.run())

    lanes = jax.jit(jax.vmap(run))(keys)
    for i, key in enumerate(keys):
        assert_is_slow_result(jax.tree.map(lambda x, i=i: x[i], lanes), slowly(prompts, key))


def test_a_row_of_prompts_holds_their_shared_start_once():
    prompts = tiny.prompts(*([*range(2, 12), i, i] for i in range(4)))
    sizes = room.reserved(4, 11, 4, T, 1)
    split, empty = prefill.SplitPrompts.of(prompts), slots.Slots.empty(4, sizes)
    mine, row = prefill.next_row(empty, split, True, sizes, 16)
    assert row.tokens.tolist() == [*range(2, 12), 0, 1, 2, 3, 0, 0]
    assert np.array_equal(row.tokens[row.column].reshape(4, 11), split.tokens)
    assert mine.entry.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("group", [1, 16])
def test_a_pool_serves_more_slots_in_no_more_memory(group):
    config = dataclasses.replace(tiny.CONFIG, layers=28, width=1536, mlp_width=8960, head_dim=128)
    before = room.reserved(512, 1024, 64, 3072, group)
    limits = room.Limits.of("gpu", config)
    after = room.Loops.of(before, 512, config, limits, stops=True, narrow=True).room
    kind = cache.AttentionCache(config, jnp.bfloat16)
    sizes = [bytes_of(jax.eval_shape(functools.partial(kind.empty, x))) for x in (before, after)]
    assert after.slots > 2 * before.slots
    assert 0.95 * sizes[0] < sizes[1] <= sizes[0]


def test_a_response_pauses_and_goes_on_after_appended_tokens_while_others_decode():
    prompts, key, observation = random_prompts(1), jax.random.key(1), [5, 0, 7]
    made = sampler(prompts, key, 5, pause=True)
    advance, now = jax.jit(made.advance), made.start()
    observed, ran_meanwhile = np.zeros((1, P * G), bool), False
    while not made.ended_groups(now).all():
        now = advance(now, now.slots.pauses.sum() + made.ended_groups(now).sum() + 1)
        paused = np.asarray(jax.vmap(slots.paused_responses)(now.slots))
        ran_meanwhile |= bool(paused.any() and now.slots.running.any())
        tokens, counts = np.tile(observation, (1, P * G, 1)), 3 * (paused & ~observed)
        mine = jax.jit(jax.vmap(slots.append))(now.slots, tokens, counts)
        now = now._replace(slots=jax.jit(jax.vmap(slots.end))(mine, observed))
        observed |= paused
    rollout = made.rollout(now)
    assert_is_slow_result(rollout, slowly(prompts, key, observation))
    assert ran_meanwhile
    assert (~rollout.mask[..., :-1] & rollout.mask[..., 1:]).sum() > P  # holes
    assert_close(tiny.score(POLICY, rollout).logp, rollout.logp, 1e-4)


def test_begun_responses_go_on_as_if_they_had_never_stopped():
    """Each is cut at random. A stop string of two tokens may lie across the cut."""
    prompts, key = random_prompts(2), jax.random.key(2)
    pairs = [chr(97 + i) + chr(97 + j) for i, j in np.ndindex(24, 24) if (i + j) % 9 == 0]
    matcher = Matcher.of(pairs, [bytes([97 + i]) for i in range(24)])
    made = sampler(prompts, key, 7, matcher=matcher, packs_begun=True)
    go_on = jax.jit(lambda begun: made.rollout(made.advance(made.start(begun))))
    whole = go_on(tiny.cut(made.rollout(made.start()), np.zeros((P, G), int)))
    lengths = whole.mask.sum(-1)
    assert (whole.finished & ~(whole.mask & (whole.tokens < 2)).any(-1)).any()
    for kept in (lengths - 1, np.random.default_rng(0).integers(0, lengths + 1)):
        rollout = go_on(tiny.cut(whole, kept))
        assert_is_slow_result(rollout, whole[1:4])
        assert np.array_equal(rollout.finished, whole.finished)


@dataclasses.dataclass(frozen=True)
class Dense:
    """Another kind of cache: one array with a whole copy of the prompt for every slot."""

    def empty(self, room):
        width = room.prompt_length + room.length
        return {
            "prompts": jnp.zeros((room.entries, 2, 2, width, 4)),
            "slots": jnp.zeros((room.slots, 2, 2, width, 4)),
        }

    def store(self, memory, read, entry, position, room):
        stored = memory["prompts"].at[entry, :, :, position].set(jnp.stack(read, 2), mode="drop")
        return memory | {"prompts": stored}

    def plan(self, rows, room):
        return rows, jnp.int32(1), jnp.int32(1)

    def step(self, memory, rows, q, k, v):
        is_new, at = (
            (rows.position == 0).reshape(-1, 1, 1, 1, 1),
            rows.prompt_length + rows.position,
        )
        own = jnp.where(is_new, memory["prompts"][rows.entry], memory["slots"][rows.slot])
        own = own.at[jnp.arange(len(q)), :, :, at].set(jnp.stack([k, v], 2))
        visible = jnp.arange(own.shape[3]) <= at[:, None, None, None]
        weights = jax.nn.softmax(q @ own[:, :, 0].swapaxes(-1, -2), where=visible)
        slot = jnp.where(rows.live, rows.slot, len(memory["slots"]))
        return weights @ own[:, :, 1], memory | {
            "slots": memory["slots"].at[slot].set(own, mode="drop")
        }


def test_layers_may_differ_in_what_they_cache(monkeypatch):
    monkeypatch.setattr(
        generate.kernels, "caches", lambda _, *x: [Dense(), cache.AttentionCache(*x[:2])]
    )
    prompts, key = random_prompts(2), jax.random.key(2)
    made = sampler(prompts, key, 4)
    done = jax.jit(made.run)()
    assert [len(memory) for memory in done.caches] == [2, 4]
    assert_is_slow_result(made.rollout(done), slowly(prompts, key))


def test_slots_stay_full_and_little_more_than_the_live_cache_is_read(monkeypatch):
    """Lengths are lognormal, and are forced through the keys. The counts are checked by hand."""
    monkeypatch.setattr(room, "_WORTHWHILE", 0)
    rng, key = np.random.default_rng(0), jax.random.key(0)
    lengths = np.clip(rng.lognormal(5, 0.8, (16, 8)), 1, 1024).astype(int)
    prompts = tiny.prompts(*([3] * n for n in rng.integers(20, 200, 16)))

    @functools.partial(jnp.vectorize, signature="(),(),()->()")
    def mark(*path):
        own = key
        for number in path:
            own = jax.random.fold_in(own, number)
        return jax.random.bits(own)

    last = mark(np.arange(16)[:, None], np.arange(8), lengths - 1).ravel()

    def choose(keys, logits, greedy):
        stops = jnp.isin(jax.vmap(jax.vmap(jax.random.bits))(keys), last)
        return jnp.where(stops, 0, 5), token_choice.choose(keys, logits)[1]

    config = dataclasses.replace(tiny.CONFIG, layers=1, context=2048)
    policy = tiny.language_model(config, max_new_tokens=1024, stop_ids=(0,))
    made = running.sampler(policy, prompts, key, 8, slots=32)
    made = dataclasses.replace(made, choose=choose, limits=room.Limits(8, 32, 384))
    done = jax.jit(made.run)()
    assert np.array_equal(made.rollout(done).mask.sum(-1), lengths)
    live_rows, _, live, _ = done.usage[0]
    own, prompt = (lengths * (lengths + 1) / 2).sum(), np.asarray(prompts.mask).sum(-1) - 1
    assert live_rows == lengths.sum()
    assert own + prompt @ lengths.max(-1) <= live < own + prompt @ lengths.sum(-1) / 2
    used = generate.usage(done)
    assert used["usage/slot_occupancy"] > 0.85
    assert 1 < used["usage/cache_read"] <= 1.3


def test_the_cache_is_bounded_by_the_slots_and_not_by_the_prompts():
    def size(prompts):
        many = Prompts(np.arange(prompts), np.ones((prompts, S), int), np.ones((prompts, S), bool))
        return jax.tree.map(np.shape, jax.eval_shape(sampler(many, None, 6).start).caches)

    assert size(12) == size(800)
