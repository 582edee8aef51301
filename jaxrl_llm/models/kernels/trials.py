"""Compare each kernel with plain JAX, on a tiny input with the model's own heads and widths.

A trial returns the largest error in any output or gradient, relative to that array's largest entry.
"""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.models import blockwise, grouped
from jaxrl_llm.models.cache import AttentionCache, Cache, Room, Rows
from jaxrl_llm.models.config import Config
from jaxrl_llm.models.kernels import platforms
from jaxrl_llm.models.segments import Segments

Trial = Callable[[str, Config, Any], float]
"""`trial(platform, config, dtype)` gives the error of that platform's kernel in that type."""
TOLERANCE = 0.04  # bfloat16's rounding gives about 0.01, and one wrong key or row far more


def _random(dtype: Any, *shapes: tuple[int, ...]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32), dtype) for shape in shapes]


def _heads(c: Config, dtype: Any, *rows: int) -> list[Array]:
    """Queries, keys and values whose scores have a spread of about 2."""
    shape = *rows, c.kv_heads, c.head_dim
    q, k, v = _random(dtype, (*shape[:-1], c.heads // c.kv_heads, c.head_dim), shape, shape)
    return [q * 2 * c.head_dim**-0.5, k, v]


def _error(run: Callable[..., Any], kernel: Any, plain: Any, inputs: list[Array]) -> float:
    """The relative error of `run(kernel, *inputs)` against `run(plain, *inputs)` in float32."""
    got = jax.jit(partial(run, kernel))(*inputs)
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(partial(run, plain))(*map(jnp.float32, inputs))
    pairs = zip(*map(jax.tree.leaves, jax.device_get((got, wanted))), strict=True)
    return float(np.max([np.abs(np.float32(x) - y).max() / np.abs(y).max() for x, y in pairs]))


def packed_attention(platform: str, config: Config, dtype: Any) -> float:
    """Try attention and its gradients on a row that holds padding, a prompt and two responses."""
    grid = Segments.of_grid(jnp.arange(50)[None] >= 9, 2, 100)
    segments = jax.tree.map(lambda x: x[0], grid)

    def run(attention: Callable[..., Array], *qkv: Array) -> Any:
        out, backward = jax.vjp(lambda *x: attention(*x, segments), *qkv)
        return out, backward(_random(out.dtype, out.shape)[0][::-1])

    return _error(
        run, platforms.packed_kernel(platform, 150), blockwise.attention, _heads(config, dtype, 250)
    )


def decoding_attention(platform: str, config: Config, dtype: Any) -> float:
    """Try 4 decoding steps after prompts of 30 and 3 tokens, with three live rows and an idle one.

    The rows of the longer prompt cross into a new page.
    """
    room, lengths = Room(2, 32, 4, 4, 2), np.array([30, 3])
    entry, live = np.array([0, 0, 1, 1]), np.array([True, True, True, False])

    def run(cache: Cache, q: Array, k: Array, v: Array) -> Array:
        owner = jnp.repeat(jnp.arange(2), lengths)
        position = jnp.concatenate([jnp.arange(n) for n in lengths])
        memory = cache.store(cache.empty(room), (k[16:], v[16:]), owner, position, room)

        def step(memory: Any, given: Any) -> tuple[Any, Array]:
            position, *qkv = given
            rows = live, np.arange(4)[::-1], jnp.full(4, position), entry, lengths[entry]
            plan = cache.plan(Rows(*map(jnp.array, rows)), room)[0]
            out, memory = cache.step(memory, plan, *qkv)
            return memory, out[:3]

        by_step = [x[:16].reshape(4, 4, *x.shape[1:]) for x in (q, k, v)]
        return jax.lax.scan(step, memory, (jnp.arange(4), *by_step))[1]

    kernel, plain = (
        platforms.decoding_kernel(platform, config, dtype),
        AttentionCache(config, jnp.float32),
    )
    return _error(run, kernel, plain, _heads(config, dtype, 16 + int(lengths.sum())))


def expert_products(platform: str, config: Config, dtype: Any) -> float:
    """Try grouped products and their gradients on large, empty and small groups and spare rows."""
    sizes, used = jnp.array([150, 0, 3, 47], jnp.int32), 200

    def run(products: grouped.Products, x: Array, weights: Array, d_out: Array) -> Any:
        out, backward = jax.vjp(lambda *y: grouped.product(products, *y, sizes), x, weights)
        d_x, d_weights = backward(d_out)
        return out[:used], d_x[:used], d_weights

    shapes = (256, config.width), (4, config.mlp_width, config.width), (256, config.mlp_width)
    return _error(run, platforms.products_kernel(platform), grouped.PLAIN, _random(dtype, *shapes))


def is_in_this_jax(trial: Trial, platform: str) -> bool:
    """Whether the installed JAX can build the kernel that `trial` tries."""
    return platform != "gpu" or trial is packed_attention or platforms.HAS_TRITON


def _problem(trial: Trial, platform: str, config: Config) -> str | None:
    """Why a kernel cannot be used, as the end of a sentence, or None if it can."""
    if not is_in_this_jax(trial, platform):
        return 'needs an older JAX (pip install "jax[cuda13]<0.12")'
    if platform != jax.default_backend():
        return None
    try:
        # The trial runs in another thread, to get outside the current trace and its mesh.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(trial, platform, config, jnp.bfloat16).result()
    except Exception as failure:  # a kernel's compiler may raise anything
        return f"failed ({type(failure).__name__}: {' '.join(str(failure).split()):.300})"
    return None if error <= TOLERANCE else f"differs from plain JAX by {error:.1%}"


@functools.cache
def passes(trial: Trial, platform: str, config: Config) -> bool:
    """Whether a kernel passes its trial, and so may be used. A failure is warned about once.

    If the platform is not the one that is running, as when `plan` compiles for it or a test
    interprets it, a kernel that this JAX can build passes without a trial.
    """
    problem = _problem(trial, platform, config)
    if problem:
        warnings.warn(
            f"The {platform.upper()} kernel for {trial.__name__.replace('_', ' ')} {problem}. "
            "Plain JAX is used in its place, which is slower.",
            stacklevel=1,
        )
    return problem is None
