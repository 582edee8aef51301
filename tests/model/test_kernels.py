"""Each accelerator kernel against plain JAX: interpreted, unless its own device is present."""

import contextlib
import dataclasses
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from tiny import SGD, assert_close, take_step

from jaxrl_llm import Rollout, methods
from jaxrl_llm.models import blockwise, grouped, layout
from jaxrl_llm.models.architecture import AttentionLayer
from jaxrl_llm.models.cache import AttentionCache, Room, Rows
from jaxrl_llm.models.kernels import catalogue, choice, cudnn, paged, splash, stand_ins, trials
from jaxrl_llm.models.kernels.catalogue import Decoding, Grouped, Packed, TracedChip
from jaxrl_llm.models.kernels.interpreter import interpreted
from jaxrl_llm.models.kernels.tpu_paged import TpuCache
from jaxrl_llm.models.segments import Segments
from jaxrl_llm.policies import running
from jaxrl_llm.sampling import packing

SETS = {"gpu": "cudnn", "tpu": "splash"}
SPARSE = dataclasses.replace(
    tiny.CONFIG, layers=1, width=32, mlp_width=32, head_dim=128, experts=4, active_experts=2
)
WIDE = dataclasses.replace(SPARSE, width=64, mlp_width=64)
USES = {
    Packed: Packed(WIDE, 150, 40),
    Decoding: Decoding(WIDE, Room(2, 30, 5, 20, 2)),
    Grouped: Grouped(WIDE, 32),
}
KERNELS = {x.name: x for x in catalogue.KERNELS if catalogue.HAS_TRITON or "Triton" not in x.name}


def named(*works):
    return [name for name, kernel in KERNELS.items() if kernel.work in works]


@pytest.fixture(autouse=True)
def nothing_is_remembered():
    choice.first_that_works.cache_clear()
    yield
    choice.first_that_works.cache_clear()


@pytest.fixture
def kernel(request, monkeypatch):
    """It is preferred to the others, and interpreted unless its own device is here."""
    kernel = KERNELS[request.param]
    monkeypatch.setattr(catalogue, "KERNELS", (kernel, *catalogue.KERNELS))
    with interpreted() if kernel.platform != jax.default_backend() else contextlib.nullcontext():
        yield kernel


@pytest.fixture
def exactly(kernel):
    """For the tests of the code around a kernel, which run in float32."""
    if kernel.platform == jax.default_backend():
        pytest.skip("the real kernels compute in bfloat16")
    return kernel


def each(*names):
    return pytest.mark.parametrize("kernel", names, indirect=True)


def random_rollout(seed, prompts, group, prompt_length, length, common=0):
    """All the prompts begin with the same `common` tokens."""
    rng = np.random.default_rng(seed)
    own = [1, *rng.integers(1, prompt_length - common, prompts - 1)]
    texts = [[*np.arange(common) % 24, *rng.integers(0, 24, n)] for n in own]
    lengths = np.clip(rng.lognormal(np.log(length / 6), 1.5, (prompts, group)), 1, length)
    lengths[0, 0], lengths[1, 0] = 1, length
    mask = np.arange(length) < lengths.astype(int)[..., None]
    rewards, tokens = rng.uniform(size=(prompts, group, 1)), rng.integers(0, 24, mask.shape)
    made = tiny.prompts(*texts, width=prompt_length)
    return Rollout(made, tokens, mask, -3.0 * mask, ~mask[..., -1], rewards)


@each(*KERNELS)
def test_a_kernel_passes_its_trial_in_bfloat16(kernel):
    assert 0 < trials.error(kernel, USES[kernel.work]) < trials.TOLERANCE / 2


def test_a_trial_takes_its_pages_from_a_pool():
    use = Decoding(WIDE, Room(2, 30, 5, 50, 2, pool=8, block=16))
    with interpreted():
        assert 0 < trials.error(KERNELS["cuDNN paged attention"], use) < trials.TOLERANCE / 2


def test_a_trial_on_texts_of_one_token_raises_no_false_alarm():
    with interpreted():
        assert trials.error(KERNELS["cuDNN attention"], Packed(WIDE, 1)) < trials.TOLERANCE / 2


@pytest.mark.parametrize("heads", [1, 2])
def test_the_paged_kernel_shares_its_work_between_a_tpus_two_cores(heads, monkeypatch):
    """With one key head they share the rows. The table of pages is too large for one call."""
    monkeypatch.setattr("jaxrl_llm.models.kernels.tpu_paged._TABLE_ENTRIES", 8)
    config = dataclasses.replace(WIDE, heads=8 * heads, kv_heads=heads)
    two = KERNELS["TPU paged attention"]._replace(
        make=lambda *_: TpuCache(config, "bfloat16", None, 2)
    )
    with interpreted():
        assert trials.error(two, Decoding(config, Room(2, 130, 4, 3, 2))) < trials.TOLERANCE / 4


def nan_below_minus_88(right):
    def backward(*given, window):
        overflows = (given[5] < -88).swapaxes(1, 2)[..., None]
        d_q, d_k, d_v = right(*given, window=window)
        return jnp.where(overflows, jnp.nan, d_q), d_k, d_v

    return backward


def off_late_in_a_text(right):
    def forward(q, k, v, lengths, window):
        out, normaliser = right(q, k, v, lengths, window)
        return out.at[:, 900:].multiply(0.9), normaliser

    return forward


@pytest.mark.parametrize(
    ("name", "use", "module", "function", "fault"),
    [
        ("cuDNN attention", Packed(WIDE, 100), stand_ins, "backward", nan_below_minus_88),
        ("cuDNN attention", Packed(WIDE, 1000), stand_ins, "forward", off_late_in_a_text),
        (
            *("cuDNN paged attention", USES[Decoding], stand_ins, "paged"),
            lambda right: lambda q, k, v, table, n: right(q, k, v, table, n * 0 + n.max()),
        ),
        (
            *("cuDNN paged attention", Decoding(WIDE, Room(2, 30, 5, 20, 2), 24)),
            *(paged.PagedCache, "plan"),
            lambda right: lambda *x: (right(*x)[0]._replace(copies=right(*x)[0].copies & False),),
        ),
    ],
    ids=["low scores", "long texts", "unequal lengths", "shared pages"],
)
def test_a_trial_finds_a_fault_that_shows_only_at_an_extreme(
    name, use, module, function, fault, monkeypatch
):
    monkeypatch.setattr(module, function, fault(getattr(module, function)))
    with interpreted():
        assert not trials.error(KERNELS[name], use) <= trials.TOLERANCE


def test_splash_has_room_for_every_mask_that_a_row_needs():
    """Blocks of 4 stand for those of 512, in rows of the real packer and of the padded grid."""
    pack = jax.jit(lambda x: packing.pack(x, 256, False).take(0, 3, 256).segments)
    rows = [pack(random_rollout(seed, 6, 4, 70, 180, seed % 2 * seed)) for seed in range(40)]
    rows += [Segments.of_grid(np.arange(52) >= np.arange(52)[:, None], 6, 34)]
    columns, fullest = np.arange(256), 0
    for window in (None, 3, 9, 18):
        within = jax.jit(jax.vmap(lambda x, w=window: x.within(w).visible(columns, columns)))
        kinds = jax.jit(jax.vmap(lambda x, w=window: splash.kinds_of_blocks(x.within(w), 4)))
        for segments in rows:
            blocks = np.asarray(within(segments)).reshape(-1, 64, 4, 64, 4)
            wanted = 1 * blocks.any((2, 4)) + blocks.all((2, 4))
            assert np.array_equal(kinds(segments), wanted)
            needed = (wanted == splash.PARTLY).sum((1, 2)).max()
            has_common = np.any(segments.common_end)
            fullest = max(fullest, needed / splash.most_masks(256, 4, window, has_common))
    assert 0.5 < fullest <= 1
    assert splash.mask_bytes(25_600) < 0.75 * 2**30
    assert splash.mask_bytes(25_600, has_common=True) < 0.9 * 2**30


@pytest.mark.parametrize("window", [None, 50])
@each(*named(Packed))
def test_attention_on_packed_rows_of_random_lengths_is_the_plain_kind(exactly, window, monkeypatch):
    """cuDNN's batches come in two sizes, and splash's rows in three blocks."""
    monkeypatch.setattr(cudnn, "_BATCH_TOKENS", 256)
    rng = np.random.default_rng(0)
    qkv = [rng.normal(size=(380, 1, *r, 128)).astype("f") / 3 for r in ([2], [], [])]

    @partial(jax.jit, static_argnums=0)
    def with_gradients(attention, row):
        out, backward = jax.vjp(lambda *x: attention(*x, row), *qkv)
        return out, backward(jnp.cos(out))

    kernel = exactly.make(Packed(SPARSE, 200, window), None)
    plain = partial(blockwise.attention, window=window)
    for seed in range(3):
        rollout = random_rollout(seed, 4, 3, 40, 160, common=11 * seed)
        rows = packing.pack(rollout, 380, False).take(0, 2, 380)
        for row in zip(*rows.segments, strict=True):
            row = rows.segments._make(row)
            assert_close(with_gradients(kernel, row), with_gradients(plain, row), 1e-4)


@pytest.mark.parametrize("products", ["plain", *named(Grouped)])
def test_grouped_products_are_each_groups_own_and_never_read_the_spare_rows(products):
    products = grouped.PLAIN if products == "plain" else KERNELS[products].make(None, None)
    rng = np.random.default_rng(0)
    x, weights, d_out = (
        rng.normal(size=s).astype("f") for s in [(300, 96), (5, 48, 96), (300, 48)]
    )

    @jax.jit
    def with_gradients(x, d_out, sizes):
        out, backward = jax.vjp(
            lambda *y: grouped.product(products, *y, sizes), x, jnp.array(weights)
        )
        return out, *backward(d_out)

    for sizes in ([0, 1, 170, 0, 64], [300, 0, 0, 0, 0], [0, 0, 0, 0, 0], [7, 9, 128, 129, 27]):
        group, used = np.repeat(np.arange(5), sizes), sum(sizes)
        spare = np.where(np.arange(300) < used, 0, np.nan).astype("f")[:, None]
        with interpreted():
            out, d_x, d_weights = with_gradients(x + spare, d_out + spare, np.int32(sizes))
        assert_close(out[:used], np.einsum("mk,mnk->mn", x[:used], weights[group]), 1e-4)
        assert_close(d_x[:used], np.einsum("mn,mnk->mk", d_out[:used], weights[group]), 1e-4)
        wanted = np.einsum("me,mn,mk->enk", np.eye(5)[group], d_out[:used], x[:used])
        assert_close(d_weights, wanted, 1e-4)


@pytest.mark.parametrize("window", [None, 5, 16, 19, 32])
@each("cuDNN paged attention")
def test_a_paged_cache_reads_each_rows_own_last_tokens_wherever_it_starts(exactly, window):
    """Each key is a number, so that what a table points to can be read off."""
    room, config = Room(41, 40, 82, 37, 2), dataclasses.replace(WIDE, kv_heads=1, head_dim=8)
    cache = exactly.make(Decoding(config, room, window), jnp.float32)
    prompt, slot = np.arange(82) // 2, np.arange(82)[::-1]  # prompt i has i tokens
    begun = np.where(np.arange(82) % 2, np.arange(82) * 7 % 30, 0)
    texts = [np.r_[100 * p + np.arange(p), -100 * i - np.arange(37)] for i, p in enumerate(prompt)]

    def keys(numbers):
        return [jnp.broadcast_to(jnp.float32(numbers)[:, None, None], (len(numbers), 1, 8))] * 2

    @jax.jit
    def step(memory, position, new):
        rows = Rows(position < 37, slot, jnp.minimum(position, 36), prompt, prompt)
        plan = cache.plan(rows, room)[0]
        memory = cache.step(memory, plan, jnp.zeros((82, 1, 1, 8)), *keys(new))[1]
        return memory, memory["keys"][:, 0, 0].reshape(-1, 16)[plan.table], plan.lengths

    entry, place = np.nonzero(np.arange(41)[:, None] > np.arange(41))
    memory = jax.jit(cache.store, static_argnums=4)(
        cache.empty(room), keys(100 * entry + place), entry, place, room
    )
    row, place = np.nonzero((prompt + begun)[:, None] * (begun > 0)[:, None] > np.arange(80))
    tokens = Rows(row >= 0, slot[row], place - prompt[row], prompt[row], prompt[row])
    read = keys(np.array([texts[i][j] for i, j in zip(row, place, strict=True)]))
    memory = jax.jit(cache.restore, static_argnums=3)(memory, read, tokens, room)
    for position in begun + np.arange(37)[:, None]:
        ends = prompt + np.minimum(position, 36) + 1
        new = np.array([text[end - 1] for text, end in zip(texts, ends, strict=True)])
        memory, pages, lengths = step(memory, position, new)
        pages, lengths = np.asarray(pages).reshape(82, -1), np.asarray(lengths)
        for i in np.flatnonzero(position < 37):
            assert sorted(pages[i, : lengths[i]]) == sorted(texts[i][: ends[i]][-(window or 99) :])


@each(*named(Decoding))
def test_the_paged_kernels_sample_what_plain_attention_does_as_slots_refill(exactly, monkeypatch):
    """Prompts end before, at and after a page's end. The TPU's interpreter is slow."""
    monkeypatch.setattr(TpuCache, "page", 16)
    monkeypatch.setattr(TpuCache, "block", 32)
    kinds = AttentionLayer(tiny.CONFIG.rope), AttentionLayer(tiny.CONFIG.rope, 18)
    config = dataclasses.replace(tiny.CONFIG, layers=2, pattern=kinds)
    length, mesh = (20, {"data": 2, "tensor": 2}) if exactly.platform == "gpu" else (3, {"data": 1})
    policy = tiny.language_model(config, 5.0, max_new_tokens=length, stop_ids=(0, 1))
    prompts = tiny.prompts(*(np.arange(n) % 24 for n in (1, 16, 17, 35)))

    def sample(policy, begun=None):
        with jax.sharding.use_abstract_mesh(layout.make_mesh(mesh).abstract_mesh):
            sampler = running.sampler(policy, prompts, jax.random.key(0), 2, slots=3)
            sampler = dataclasses.replace(sampler, packs_begun=begun is not None)
            return sampler.rollout(sampler.advance(sampler.start(begun)))

    policy = jax.device_put(policy, layout.shardings(policy, layout.make_mesh(mesh)))
    wanted = jax.jit(sample)(policy)
    begun = tiny.cut(wanted, wanted.mask.sum(-1) // 2 * np.array([0, 1]))  # one of each group
    got = jax.jit(sample)(policy.replace(attention=SETS[exactly.platform]), begun)
    assert np.array_equal(got.tokens, wanted.tokens)
    # The TPU's kernel rounds keys and values to bfloat16, whatever their type.
    assert_close(got.logp, wanted.logp, 1e-4 if exactly.platform == "gpu" else 1e-3)


@each("cuDNN paged attention")
def test_the_lanes_of_a_sweep_share_one_call_of_cudnns_paged_attention(exactly):
    policy = tiny.language_model(dataclasses.replace(tiny.CONFIG, layers=1), 5.0, max_new_tokens=4)
    prompts, keys = tiny.prompts([1, 2, 3], np.arange(19)), jax.random.split(jax.random.key(0), 3)
    lanes = jax.jit(jax.vmap(lambda x, key: x.sample(prompts, key, 2).logp, (None, 0)))
    assert_close(lanes(policy.replace(attention="cudnn"), keys), lanes(policy, keys), 1e-4)


@each("Mosaic products", "megablox")
def test_a_step_on_a_mesh_with_all_the_kernels_is_one_devices_plain_step(exactly):
    config = dataclasses.replace(WIDE, mlp_width=128)
    policy, rollout = tiny.language_model(config, 3.0), random_rollout(0, 4, 2, 6, 8)
    method, mesh = methods.dr_grpo(**SGD | {"lr": 100.0}), {"data": 2, "expert": 2, "tensor": 2}
    got = take_step(method, policy.replace(attention=SETS[exactly.platform]), rollout, 1, mesh)[0]
    wanted = take_step(method, policy, rollout)[0]
    assert_close(
        *(jax.tree.map(lambda x, y: x / np.abs(y).max(), z, wanted) for z in (got, wanted)), 2e-3
    )


@each(*named(Packed))
def test_the_padded_scores_and_their_gradients_are_the_plain_ones(exactly):
    policy = tiny.language_model(dataclasses.replace(SPARSE, experts=0), 3.0)
    rollout = random_rollout(1, 2, 2, 6, 8)

    @jax.jit
    def with_gradient(policy):
        return jax.value_and_grad(lambda w: policy.replace(params=w).score(rollout).logp.sum())(
            policy.params
        )

    assert_close(
        with_gradient(policy.replace(attention=SETS[exactly.platform])), with_gradient(policy), 1e-4
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda right: lambda *x: 1 / 0, r"failed \(ZeroDivisionError"),
        (lambda right: lambda *x: right(*x).at[7].set(0), r"differs from plain JAX by \d"),
        (lambda right: lambda *x: right(*x) * jnp.nan, "differs from plain JAX by nan"),
    ],
)
def test_a_kernel_that_fails_its_first_use_is_named_and_replaced(monkeypatch, fault, message):
    policy, rollout = tiny.language_model(WIDE, 3.0), random_rollout(0, 2, 2, 6, 8)
    wanted, mosaic = tiny.score(policy, rollout), KERNELS["Mosaic products"]
    monkeypatch.setattr(stand_ins, "by_matrix", fault(stand_ins.by_matrix))
    monkeypatch.setattr(catalogue, "KERNELS", (KERNELS["cuDNN attention"], mosaic))
    monkeypatch.setattr(catalogue, "chip", lambda platform: TracedChip(True, 9, 1))
    with interpreted(), pytest.warns(UserWarning, match=message) as said:
        got = jax.jit(policy.replace(attention="cudnn").score)(rollout)
    (warning,) = [str(x.message) for x in said if x.category is UserWarning]
    assert warning.startswith("The GPU kernel for experts: Mosaic products")
    assert warning.endswith("Plain JAX is used, which is slower.")
    assert_close(got, wanted, 1e-4)


def test_a_kernel_is_tried_at_a_runs_own_sizes_and_again_when_they_double(monkeypatch):
    tried = []
    monkeypatch.setattr(catalogue, "chip", lambda platform: TracedChip(True, 9, 1))
    monkeypatch.setattr(choice, "_tried", {})
    monkeypatch.setattr(trials, "error", lambda kernel, use: tried.append(use) or 0.0)
    config = dataclasses.replace(WIDE, heads=8, kv_heads=4)
    with jax.sharding.use_abstract_mesh(layout.make_mesh({"tensor": 2}).abstract_mesh):
        made = [choice.packed_attention("cudnn", config, n) for n in (300, 310, 600)]
    assert [x.keywords["longest"] for x in made] == [300, 310, 600]
    assert [(x.longest, x.config.kv_heads) for x in tried] == [(300, 2), (600, 2)]


def test_the_next_kernel_takes_the_place_of_one_that_fails(monkeypatch):
    right = KERNELS["Mosaic products"]
    broken = right._replace(name="Broken", make=lambda *_: 1 / 0)
    monkeypatch.setattr(catalogue, "KERNELS", (broken, right))
    with interpreted(), pytest.warns(UserWarning, match="Broken failed .* Mosaic products is used"):
        assert choice.first_that_works("gpu", Grouped(WIDE, 8), TracedChip(True, 9, 1)) is right


@pytest.mark.filterwarnings("ignore:The GPU kernel")
@pytest.mark.parametrize(
    ("has_triton", "capability", "head_dim", "wanted"),
    [
        (True, 8, 128, ["cuDNN attention", "Triton paged attention", "Triton products"]),
        (True, 8, 256, [None, "Triton paged attention", "Triton products"]),
        (False, 9, 256, ["cuDNN attention", "cuDNN paged attention", "Mosaic products"]),
        (False, 8, 128, ["cuDNN attention", "cuDNN paged attention", None]),
        (False, 10, 256, [None, "cuDNN paged attention", None]),
    ],
)
def test_each_kernel_is_chosen_by_its_own_limits(
    has_triton, capability, head_dim, wanted, monkeypatch
):
    monkeypatch.setattr(catalogue, "HAS_TRITON", has_triton)
    config, chip = dataclasses.replace(WIDE, head_dim=head_dim), TracedChip(False, capability, 1)
    chosen = [
        choice.first_that_works("gpu", x._replace(config=config), chip) for x in USES.values()
    ]
    assert [kernel and kernel.name for kernel in chosen] == wanted


def test_a_window_that_no_text_fills_needs_no_ring():
    kinds = [AttentionLayer(WIDE.rope, window) for window in (None, 50, 49)]
    config = dataclasses.replace(WIDE, layers=3, pattern=tuple(kinds))
    for kernels, kind in (("plain", AttentionCache), ("cudnn", paged.PagedCache)):
        caches = choice.caches(kernels, config, jnp.bfloat16, USES[Decoding].room)
        assert [x.window for x in caches if isinstance(x, kind)] == [None, None, 49]


@pytest.mark.parametrize(
    ("kind", "capability", "dtype", "kernels"),
    [
        ("NVIDIA H100 80GB HBM3", "9.0", "bfloat16", "cudnn"),
        ("NVIDIA H100 80GB HBM3", "9.0", "float32", "plain"),
        ("NVIDIA A100", "8.0", "bfloat16", "cudnn"),
        ("NVIDIA T4", "7.5", "bfloat16", "plain"),
        ("AMD Instinct MI300X", "gfx942", "bfloat16", "plain"),
    ],
)
def test_cudnn_is_the_default_only_where_it_runs(kind, capability, dtype, kernels):
    device = SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    assert choice.available(device, dtype) == kernels
