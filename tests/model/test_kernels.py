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
from jaxrl_llm.models.cache import AttentionCache
from jaxrl_llm.models.kernels import choice, cudnn, platforms, splash, trials
from jaxrl_llm.models.kernels.interpreter import interpreted
from jaxrl_llm.policies import running
from jaxrl_llm.sampling import packing

KERNELS = {"gpu": "cudnn", "tpu": "splash"}
SPARSE = dataclasses.replace(
    tiny.CONFIG, layers=1, width=32, mlp_width=32, head_dim=128, experts=4, active_experts=2
)
TRIALS = trials.packed_attention, trials.decoding_attention, trials.expert_products


def scores_in_cudnn(q, k, lengths):
    position = jnp.arange(q.shape[1])
    seen = (position <= position[:, None]) & (position < lengths[:, None, None, None])
    keys = jnp.repeat(k, q.shape[2] // k.shape[2], 2)
    return jnp.where(seen, jnp.einsum("bthd,buhd->bhtu", *map(jnp.float32, (q, keys))), -1e30)


def like_cudnn_forward(q, k, v, lengths):
    """What cuDNN is documented to compute, with NaN wherever it promises nothing."""
    scores, real = scores_in_cudnn(q, k, lengths), jnp.arange(q.shape[1]) < lengths[:, None]
    values = jnp.repeat(v, q.shape[2] // v.shape[2], 2)
    out = jnp.einsum("bhtu,buhd->bthd", jax.nn.softmax(scores), values).astype(q.dtype)
    normaliser = jnp.where(real[:, None], jax.nn.logsumexp(scores, -1), jnp.nan)
    return jnp.where(real[..., None, None], out, jnp.nan), normaliser


def like_cudnn_backward(q, k, v, lengths, out, normaliser, d_out):
    """As FlashAttention's: from the output and normaliser that it is given."""
    scores, to_inputs = jax.vjp(lambda q, k: scores_in_cudnn(q, k, lengths), q, k)
    real = jnp.arange(q.shape[1]) < lengths[:, None]
    weights = jnp.where(real[:, None, :, None], jnp.exp(scores - normaliser[..., None]), 0)
    repeats, d_out = q.shape[2] // v.shape[2], jnp.float32(d_out)
    d_weights = jnp.einsum("bthd,buhd->bhtu", d_out, jnp.repeat(v, repeats, 2))
    mean = jnp.einsum("bthd,bthd->bht", d_out, out)[..., None]
    d_v = jnp.einsum("bhtu,bthd->buhd", weights, d_out).reshape(*v.shape[:3], repeats, -1).sum(3)
    gradients = *to_inputs(weights * (d_weights - mean)), d_v.astype(v.dtype)
    return tuple(jnp.where(real[..., None, None], x, jnp.nan) for x in gradients)


@pytest.fixture(params=KERNELS)
def platform(request, monkeypatch):
    """cuDNN has no interpreter, so without a GPU the two functions above stand in for it."""
    with contextlib.ExitStack() as stack:
        if request.param != jax.default_backend():
            monkeypatch.setattr(cudnn, "_call_forward", like_cudnn_forward)
            monkeypatch.setattr(cudnn, "_call_backward", like_cudnn_backward)
            stack.enter_context(interpreted())
        yield request.param


@pytest.fixture
def exactly(platform):
    """For the tests of the code around a kernel, which run in float32."""
    if platform == jax.default_backend():
        pytest.skip("the real kernels compute in bfloat16")
    return platform


def skip_without_triton(platform):
    if platform == "gpu" and not platforms.HAS_TRITON:
        pytest.skip("this JAX has no Triton kernels")


def random_rollout(seed, prompts, group, prompt_length, length):
    rng = np.random.default_rng(seed)
    texts = [rng.integers(0, 24, n) for n in [1, *rng.integers(1, prompt_length, prompts - 1)]]
    lengths = np.clip(rng.lognormal(np.log(length / 6), 1.5, (prompts, group)), 1, length)
    lengths[0, 0], lengths[1, 0] = 1, length
    mask = np.arange(length) < lengths.astype(int)[..., None]
    rewards, tokens = rng.uniform(size=(prompts, group, 1)), rng.integers(0, 24, mask.shape)
    made = tiny.prompts(*texts, width=prompt_length)
    return Rollout(made, tokens, mask, -3.0 * mask, ~mask[..., -1], rewards)


@pytest.mark.parametrize("trial", TRIALS)
def test_a_kernel_passes_its_trial_in_bfloat16(platform, trial):
    if trial is not trials.packed_attention:
        skip_without_triton(platform)
    assert 0 < trial(platform, SPARSE, jnp.bfloat16) < trials.TOLERANCE / 2


def test_attention_on_packed_rows_of_random_lengths_is_the_plain_kind(exactly, monkeypatch):
    """cuDNN's batches come in two sizes, and splash's queries in three chunks."""
    monkeypatch.setattr(splash, "_CHUNK", 128)
    monkeypatch.setattr(cudnn, "_BATCH_TOKENS", 256)
    rng = np.random.default_rng(0)
    qkv = [rng.normal(size=(380, 1, *r, 128)).astype("f") / 3 for r in ([2], [], [])]

    @partial(jax.jit, static_argnums=0)
    def with_gradients(attention, row):
        out, backward = jax.vjp(lambda *x: attention(*x, row), *qkv)
        return out, backward(jnp.cos(out))

    kernel = platforms.packed_kernel(exactly, 200)
    for seed in range(3):
        rows = packing.pack(random_rollout(seed, 4, 3, 40, 160), 380, False).take(0, 2, 380)
        for row in zip(*rows.segments, strict=True):
            row = rows.segments._make(row)
            assert_close(
                with_gradients(kernel, row), with_gradients(blockwise.attention, row), 1e-4
            )


@pytest.mark.parametrize("products", ["plain", "gpu", "tpu"])
def test_grouped_products_are_each_groups_own_and_never_read_the_spare_rows(products):
    skip_without_triton(products)
    products = grouped.PLAIN if products == "plain" else platforms.products_kernel(products)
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


def test_the_paged_kernels_sample_what_plain_attention_does_as_slots_refill(exactly):
    """Prompts end before, at and after a page's end. The TPU's interpreter is slow."""
    skip_without_triton(exactly)
    config = dataclasses.replace(tiny.CONFIG, layers=1)
    length, mesh = (20, {"data": 2, "tensor": 2}) if exactly == "gpu" else (3, {"data": 1})
    policy = tiny.language_model(config, 5.0, max_new_tokens=length, stop_ids=(0, 1))
    prompts = tiny.prompts(*(np.arange(n) % 24 for n in (1, 16, 17, 35)))

    def sample(policy, begun=None):
        with jax.sharding.use_abstract_mesh(layout.make_mesh(mesh).abstract_mesh):
            sampler = running.sampler(policy, prompts, jax.random.key(0), 2, slots=3)
            sampler = dataclasses.replace(sampler, enough=begun and 4)
            return sampler.rollout(sampler.advance(sampler.start(begun)))

    policy = jax.device_put(policy, layout.shardings(policy, layout.make_mesh(mesh)))
    wanted = jax.jit(sample)(policy)
    begun = tiny.cut(wanted, wanted.mask.sum(-1) // 2 * np.array([0, 1]))  # one of each group
    got = jax.jit(sample)(policy.replace(attention=KERNELS[exactly]), begun)
    assert np.array_equal(got.tokens, wanted.tokens)
    # The TPU's kernel rounds keys and values to bfloat16, whatever their type.
    assert_close(got.logp, wanted.logp, 1e-4 if exactly == "gpu" else 1e-3)


def test_a_step_on_a_mesh_with_all_the_kernels_is_one_devices_plain_step(exactly):
    skip_without_triton(exactly)
    policy, rollout = tiny.language_model(SPARSE, 3.0), random_rollout(0, 4, 2, 6, 8)
    method, mesh = methods.dr_grpo(**SGD | {"lr": 100.0}), {"data": 2, "expert": 2, "tensor": 2}
    got = take_step(method, policy.replace(attention=KERNELS[exactly]), rollout, 1, mesh)[0]
    wanted = take_step(method, policy, rollout)[0]
    assert_close(
        *(jax.tree.map(lambda x, y: x / np.abs(y).max(), z, wanted) for z in (got, wanted)), 2e-3
    )


def test_the_padded_scores_and_their_gradients_are_the_plain_ones(exactly):
    policy = tiny.language_model(dataclasses.replace(SPARSE, experts=0), 3.0)
    rollout = random_rollout(1, 2, 2, 6, 8)

    @jax.jit
    def with_gradient(policy):
        return jax.value_and_grad(lambda w: policy.replace(params=w).score(rollout).logp.sum())(
            policy.params
        )

    assert_close(
        with_gradient(policy.replace(attention=KERNELS[exactly])), with_gradient(policy), 1e-4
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
    skip_without_triton("gpu")
    from jaxrl_llm.models.kernels import triton_products

    policy, rollout = tiny.language_model(SPARSE, 3.0), random_rollout(0, 2, 2, 6, 8)
    wanted, right = tiny.score(policy, rollout), triton_products.PRODUCTS
    monkeypatch.setattr(
        triton_products, "PRODUCTS", right._replace(by_matrix=fault(right.by_matrix))
    )
    monkeypatch.setattr(cudnn, "_call_forward", like_cudnn_forward)
    monkeypatch.setattr(cudnn, "_call_backward", like_cudnn_backward)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    trials.passes.cache_clear()
    try:
        with interpreted(), pytest.warns(UserWarning, match=message) as said:
            got = jax.jit(policy.replace(attention="cudnn").score)(rollout)
    finally:
        trials.passes.cache_clear()
    assert [str(x.message)[:34] for x in said if x.category is UserWarning] == [
        "The GPU kernel for expert products"
    ]
    assert_close(got, wanted, 1e-4)


def test_without_triton_a_gpu_keeps_cudnn_and_is_told_which_jax_to_install(monkeypatch):
    monkeypatch.setattr(platforms, "HAS_TRITON", False)
    trials.passes.cache_clear()
    try:
        with pytest.warns(UserWarning, match=r"pip install .jax\[cuda13\]<0.12") as said:
            (cache,), products, attention = (
                choice.caches("cudnn", SPARSE, jnp.bfloat16, 64),
                choice.products("cudnn", SPARSE),
                choice.packed_attention("cudnn", SPARSE, 64),
            )
    finally:
        trials.passes.cache_clear()
    assert (type(cache), products) == (AttentionCache, grouped.PLAIN)
    assert (attention.func, len(said)) == (cudnn.attention, 2)


@pytest.mark.parametrize(
    ("kind", "capability", "dtype", "head_dim", "kernel"),
    [
        ("NVIDIA H100 80GB HBM3", "9.0", "bfloat16", 128, "cudnn"),
        ("NVIDIA H100 80GB HBM3", "9.0", "float32", 128, "plain"),
        ("NVIDIA A100", "8.0", "bfloat16", 256, "plain"),
        ("NVIDIA T4", "7.5", "bfloat16", 64, "plain"),
        ("AMD Instinct MI300X", "gfx942", "bfloat16", 64, "plain"),
    ],
)
def test_cudnn_is_the_default_only_where_it_runs(kind, capability, dtype, head_dim, kernel):
    device = SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    assert choice.available(device, dtype, head_dim) == kernel
