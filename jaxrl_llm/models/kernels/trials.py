"""Compare a kernel with plain JAX, at the sizes that it is about to meet and at the extremes.

A trial has the model's heads and widths, and the run's longest text, slots, window and tiles. It
also has what has broken kernels elsewhere: shared pages, unequal lengths, idle and filler rows,
empty groups, NaN in spare rows, and scores near -120, which some of Qwen2.5's heads reach.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.models import blockwise, grouped
from jaxrl_llm.models.cache import Cache, Room, Rows
from jaxrl_llm.models.config import Config
from jaxrl_llm.models.kernels.catalogue import Decoding, Grouped, Kernel, Packed, Use
from jaxrl_llm.models.segments import Segments

TOLERANCE = 0.04  # bfloat16's rounding gives about 0.01, and one wrong page or tile far more
_TINY = 1e-3  # the inputs are about 1, so an array that is all below this is only rounding
_LOW_SCORE = -120
_STRETCH = 64  # rows whose error is taken together
_GROUPS, _STEPS, _FEWEST_ROWS = 8, 3, 8


def error(kernel: Kernel, use: Use, dtype: Any = jnp.bfloat16) -> float:
    """The largest `relative_error` in any output or gradient of `kernel`."""
    made = kernel.make(use, dtype)
    if isinstance(use, Packed):
        return packed_error(made, use, dtype)
    if isinstance(use, Grouped):
        return _products_error(made, use, dtype)
    widths = {use.room.slots, min(use.room.slots, _FEWEST_ROWS)}
    return float(np.max([_decoding_error(made, use, dtype, width) for width in widths]))


def problem(trial: Callable[[], float]) -> str:
    """Why what `trial` tries cannot be used, as the end of a sentence. It is empty if it can."""
    try:
        # The trial runs in another thread, to get outside the current trace and its mesh.
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(trial).result()
    except Exception as failure:  # a kernel's compiler may raise anything
        return f"failed ({type(failure).__name__}: {' '.join(str(failure).split()):.300})"
    return "" if found <= TOLERANCE else f"differs from plain JAX by {found:.1%}"


def relative_error(got: Any, wanted: Any) -> float:
    """The largest error in a stretch of rows, relative to the largest entry in that stretch.

    Late in a long text the outputs are small, and beside the first ones any error would vanish.
    """
    errors = []
    for x, y in zip(*map(jax.tree.leaves, jax.device_get((got, wanted))), strict=True):
        wrong, size = (
            np.maximum.reduceat(np.abs(z).reshape(len(z), -1).max(-1), range(0, len(z), _STRETCH))
            for z in (np.float32(x) - y, y)
        )
        errors.append((wrong / np.maximum(size, max(size.max() / 20, _TINY))).max())
    return float(np.max(errors))


def _random(dtype: Any, *shapes: tuple[int, ...]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32).astype(dtype)) for shape in shapes]


def _heads(c: Config, dtype: Any, queries: int, keys: int) -> list[Array]:
    """Queries, keys and values whose scores have a spread of about 2."""
    shape = keys, c.kv_heads, c.head_dim
    q, k, v = _random(dtype, (queries, c.kv_heads, c.heads // c.kv_heads, c.head_dim), shape, shape)
    return [q * 2 * c.head_dim**-0.5, k, v]


def _with_low_scores(q: Array, k: Array) -> tuple[Array, Array]:
    """Lower all the scores of every other query, which leaves its softmax as it is."""
    is_odd = (jnp.arange(len(q)) % 2).astype(q.dtype)[:, None, None]
    return q.at[..., 0].set(is_odd), k.at[..., 0].set(_LOW_SCORE)


def _unknown(tree: Any) -> Any:
    """Hide the values of `tree` from the compiler, as a run's are."""
    return jax.lax.optimization_barrier(jax.tree.map(jnp.asarray, tree))


def _in_float32(function: Callable[..., Any], *inputs: Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return jax.jit(function)(*map(jnp.float32, inputs))


def _packed_row(longest: int) -> Segments:
    """A common start, fillers, and two prompts with two responses each. The first is longest."""
    common = longest // 7
    longest -= common
    short, first = max(longest // 5, 1), max(longest // 3, 1)
    groups = [[1]] * 9 + [[first, longest - first, 1], [1, min(short, longest - 1), 2]] + [[1]] * 3
    rows, column = [(0, 0, 0, 0, 0)] * common, common
    for prompt, *responses in groups:
        start = column
        rows += [(start, start, start, 0, common if responses else 0)] * prompt
        column += prompt
        for length in (min(x, longest - prompt) for x in responses):
            rows += [(column, start, start + prompt, 0, common)] * length
            column += length
    return Segments(*jnp.asarray(np.array(rows, np.int32).T))


def packed_error(
    attention: Callable[..., Array], use: Packed, dtype: Any, options: Any = None
) -> float:
    """Try attention and its gradients on a packed row, compiled with the compiler's `options`."""
    segments = _packed_row(use.longest)
    qkv = _heads(use.config, dtype, len(segments.start), len(segments.start))
    d_out = qkv[0][::-1]

    def run(attention: Callable[..., Array], d_out: Array, *qkv: Array) -> Any:
        row = _unknown(segments)
        out, backward = jax.vjp(lambda q, k, v: attention(*_with_low_scores(q, k), v, row), *qkv)
        return out, backward(d_out)

    got = jax.jit(partial(run, attention), compiler_options=options)(d_out, *qkv)
    plain = partial(run, partial(blockwise.attention, window=use.window))
    return relative_error(got, _in_float32(plain, d_out, *qkv))


def _live_rows(room: Room, width: int) -> Rows:
    """Up to four rows, of which the first fills the last entry and the last slot to their ends.

    The second shares its prompt and begins its response. The others have a prompt of a few tokens.
    """
    count, late = min(4, width), max(room.length - _STEPS, 0)
    entry = np.array([room.entries - 1] * 2 + [0] * 2)
    prompt = np.where(entry == room.entries - 1, room.prompt_length, min(3, room.prompt_length))
    slot, position = np.array([room.slots - 1, 0, 1, 2]), np.array([late, 0, min(late, 12), 0])
    first: list[Any] = [x[:count] for x in (np.ones(4, bool), slot, position, entry, prompt)]
    rows = Rows(*first)
    if room.pool is None:
        return rows
    blocks = np.tile(np.arange(-1, count - 1)[:, None], room.blocks_each)
    blocks[0] = room.pool - 1 - np.arange(room.blocks_each)
    return rows._replace(blocks=blocks)


def _decoding_error(cache: Cache, use: Decoding, dtype: Any, width: int) -> float:
    """Try a few steps of `width` rows, of which all but a few are idle."""
    room, live = use.room, _live_rows(use.room, width)
    steps, count = min(_STEPS, room.length), len(live.live)
    # Each row's whole text, as numbers of keys. Rows with one entry have one prompt.
    texts = [
        np.r_[np.arange(prompt) + (entry == 0), np.arange(position + steps) + prompt + i]
        for i, (_, _, position, entry, prompt) in enumerate(zip(*live[:5], strict=True))
    ]
    q, k, v = _heads(use.config, dtype, steps * count, max(map(np.max, texts)) + 1)
    q, k = _with_low_scores(q, k)
    q = q.reshape(steps, count, *q.shape[1:])

    def run(q: Array, k: Array, v: Array) -> Array:
        memory = cache.empty(room)
        for i, text in enumerate(texts):
            prompt, known = text[: live.prompt_length[i]], text[:-steps]
            entry, position = _unknown(
                (np.full(len(prompt), live.entry[i]), np.arange(len(prompt)))
            )
            memory = cache.store(memory, (k[prompt], v[prompt]), entry, position, room)
            if live.position[i]:
                tokens = jax.tree.map(itemgetter(np.full(len(known), i)), live)
                tokens = tokens._replace(position=jnp.arange(len(known)) - len(prompt))
                memory = cache.restore(memory, (k[known], v[known]), _unknown(tokens), room)

        at = np.linspace(0, width - 1, count).astype(int)

        def spread(x: Any) -> Array:
            return jnp.zeros((width, *x.shape[1:]), jnp.result_type(x)).at[at].set(x)

        def step(memory: Any, given: tuple[Array, ...]) -> tuple[Any, Array]:
            number, queries, new = given
            rows = jax.tree.map(spread, live._replace(position=live.position + number))
            plan = cache.plan(rows, room)[0]
            out, memory = cache.step(memory, plan, *map(spread, (queries, k[new], v[new])))
            return memory, out[at]

        new = jnp.stack([text[-steps:] for text in texts], 1)
        return jax.lax.scan(step, memory, (jnp.arange(steps), q, new))[1]

    def obvious(q: Array, k: Array, v: Array) -> list[Array]:
        outs = []
        for i, text in enumerate(texts):
            distance = np.arange(len(text) - steps, len(text))[:, None] - np.arange(len(text))
            seen = (distance >= 0) & (distance < (use.window or len(text)))
            scores = jnp.einsum("tkrd,ukd->krtu", q[:, i], k[text])
            outs.append(jnp.einsum("krtu,ukd->tkrd", jax.nn.softmax(scores, where=seen), v[text]))
        return outs

    got = np.asarray(jax.jit(run)(q, k, v))
    return relative_error(list(got.swapaxes(0, 1)), _in_float32(obvious, q, k, v))


def _products_error(products: grouped.Products, use: Grouped, dtype: Any) -> float:
    """Try both of an expert's matrices, and their gradients, on large, empty and small groups."""
    c, rows = use.config, _GROUPS * use.rows_each
    sizes = np.array([0, rows // 2 + 1, 0, 1, rows // 8 - 1, rows // 4 - 1, 0, 0], np.int32)
    used = int(sizes.sum())

    def run(products: grouped.Products, x: Array, weights: Array, d_out: Array) -> Any:
        x, d_out = x.at[used:].set(jnp.nan), d_out.at[used:].set(jnp.nan)
        out, backward = jax.vjp(
            lambda *y: grouped.product(products, *y, _unknown(sizes)), x, weights
        )
        d_x, d_weights = backward(d_out)
        return out[:used], d_x[:used], d_weights

    errors = []
    for inputs, outputs in ((c.width, 2 * c.mlp_width), (c.mlp_width, c.width)):
        given = _random(dtype, (rows, inputs), (_GROUPS, outputs, inputs), (rows, outputs))
        got = jax.jit(partial(run, products))(*given)
        errors.append(relative_error(got, _in_float32(partial(run, grouped.PLAIN), *given)))
    return float(np.max(errors))
