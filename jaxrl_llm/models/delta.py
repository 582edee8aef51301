"""The gated delta rule (2412.06464) on a packed row, a chunk of tokens at a time.

Each head has a state S, a matrix that maps keys to values. A token first lets it decay, by
S ← exp(g) S. It then writes the correction u = β (v - Sᵀk), by S ← S + k uᵀ, and reads Sᵀq.

A packed row holds several prompts and responses. The state that a token sees must be written only
by its ancestors, which are the tokens that attention would see: its prompt and its own response so
far. Each correction depends on those of the token's ancestors, so a chunk's corrections are found
together, by solving a triangular system.

Two states pass from one chunk to the next: the state after the chunk's last token, and the state at
the end of the latest prompt. So a prompt is computed once, each of its responses starts from the
prompt's state, and nothing passes from one response to another. If the prompts have a common start,
the state at its end is a third.

Letters in shapes:
    N: the tokens in the row
    b: the chunks
    i, j: the tokens in a chunk
    k: the key heads
    r: the value heads for each key head
    h: all the value heads, k times r
    d, e: the size of a key, and of a value
    s, t: the states that pass between chunks
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array

from jaxrl_llm._stats import rows_or_zeros
from jaxrl_llm.models.architecture import DeltaLayer
from jaxrl_llm.models.attention import HIDDEN
from jaxrl_llm.models.segments import Segments

CHUNK = 64


class Heads(NamedTuple):
    """Each token's query, key, value, β and g, which are the delta rule's inputs, in float32."""

    q: Array  # [N, k, d]
    k: Array  # [N, k, d]
    v: Array  # [N, k, r, e]
    strength: Array  # [N, k, r]: β
    decay: Array  # [N, k, r]: g, which is negative

    @classmethod
    def of(cls, layer: DeltaLayer, recent: Sequence[Array], taps: Array, rates: Array) -> "Heads":
        """Make the queries, keys and values by a short causal convolution of the inputs.

        `recent` has an array `[N, k, channels]` for each tap of the convolution. These hold the
        inputs of the tokens just before each token, oldest first, and last the token's own. `taps`
        `[taps, k, channels]` holds the convolution's weights, and `rates` `[N, k, 2, r]` β and g.
        """
        mixed = jax.nn.silu(sum(jnp.float32(x) * tap for x, tap in zip(recent, taps, strict=True)))
        q, k, v = jnp.split(mixed, [layer.key_dim, 2 * layer.key_dim], -1)
        q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        v = v.reshape(*v.shape[:-1], -1, layer.value_dim)
        return cls(q * layer.key_dim**-0.5, k, v, rates[:, :, 0], rates[:, :, 1])


class Read(NamedTuple):
    """What reading a row leaves behind, from which the state after any of its texts is rebuilt."""

    inputs: Array  # [N, k, channels]: the convolution's inputs
    k: Array  # [N, k, d]
    corrections: Array  # [N, k, r, e]: u
    decay: Array  # [N, k, r]: g


def precision_for(dtype: Any) -> str:
    """The precision of matrix products with the state, for a model that computes in `dtype`.

    At the default precision, a TPU would round the float32 state to bfloat16 in every product.
    """
    return "highest" if dtype == jnp.float32 else "high"


class _Ancestry(NamedTuple):
    """Where the tokens of each chunk get their state from."""

    sees: Array  # [b, i, j]: whether token j is token i itself, or one of its ancestors
    # [b, i, s]: whether token i continues from incoming state s. It continues from none if it
    # has no ancestor before the chunk.
    origin: Array
    # [b, s, i]: whether outgoing state s is the state after token i. If no prompt ends in the
    # chunk, no token is marked for the prompt's state.
    ends: Array

    @classmethod
    def of(cls, segments: Segments, size: int) -> "_Ancestry":
        columns = jnp.arange(len(segments.start)).reshape(-1, size)
        own: Segments = jax.tree.map(lambda x: x.reshape(-1, size), segments)
        first = columns[:, :1]
        goes_on = has_ancestor = own.start < first
        forked, ends = [], [columns == columns[:, -1:]]
        for start, end in own.shared:
            is_nearest = (start < jnp.minimum(end, first)) & ~has_ancestor
            goes_on |= is_nearest & (end >= first)
            forked.append(is_nearest & (end < first))
            has_ancestor |= is_nearest
            is_last = jnp.roll((start < end) & (end == columns), -1)  # as the next token tells
            ends.append(columns == jnp.where(is_last, columns, -1).max(-1, keepdims=True))
        sees = own.visible(columns, columns[:, None])
        return cls(sees, jnp.stack([goes_on, *forked], -1), jnp.stack(ends, 1))


class _Chunk(NamedTuple):
    """The parts of a chunk's computation that do not depend on the incoming states."""

    q: Array  # [h, i, d]
    k: Array  # [h, i, d]
    v: Array  # [h, i, e]
    from_state: Array  # [h, s, i]: how much of incoming state s is left at token i
    # [h, i, j]: gives the corrections, when multiplied by the values minus what the incoming
    # states predict for them.
    solver: Array
    reads: Array  # [h, i, j]: how much of token j's correction is read by token i's query
    to_state: Array  # [h, s, j]: how much of token j's correction is left in outgoing state s
    kept: Array  # [h, s, t]: how much of incoming state t is left in outgoing state s


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """The inverse of I + L, where L is the part of `lower` `[..., i, j]` below the diagonal.

    The inverses of small blocks on the diagonal give those of blocks twice the size. On a CPU,
    `solve_triangular` would call LAPACK, which can deadlock when several calls run at once.
    """
    size = lower.shape[-1]
    row, column = np.ogrid[:size, :size]

    def joining(block: int) -> Array:
        """The entries of L that join each odd-numbered diagonal block to the block before it."""
        joins = (row // block % 2 == 1) & (column // block == row // block - 1)
        return jnp.where(joins, lower, 0)

    inverse, block = jnp.eye(size, dtype=lower.dtype) - joining(1), 2
    while block < size:
        inverse, block = inverse - _between(inverse, joining(block)), 2 * block
    return inverse


@_inverse.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The derivative is written in terms of the inverse, so it takes only two matrix products."""
    inverse = _inverse(*primals)
    return inverse, -_between(inverse, jnp.tril(tangents[0], -1))


def _between(outer: Array, inner: Array) -> Array:
    return jnp.matmul(jnp.matmul(outer, inner, precision="highest"), outer, precision="highest")


def _chunks(heads: Heads, ancestry: _Ancestry, precision: str) -> _Chunk:
    """Compute the `_Chunk` of all the chunks at once. Each of its arrays gets a first axis b."""
    size = ancestry.sees.shape[-1]
    product, exact = (partial(jnp.einsum, precision=x) for x in (precision, "highest"))
    q, k = (rearrange(x, "(b i) k d -> b k i d", i=size) for x in heads[:2])
    v = rearrange(heads.v, "(b i) k r e -> b (k r) i e", i=size)
    strength, decay = (rearrange(x, "(b i) k r -> b (k r) i", i=size) for x in heads[3:])
    sees, origin, ends = (jnp.float32(x) for x in ancestry)

    def for_each_value_head(x: Array) -> Array:
        return jnp.repeat(x, heads.v.shape[2], 1)

    total = exact("bij,bhj->bhi", sees, decay)  # the decay since the start of the chunk
    gaps = total[..., :, None] - total[..., None, :]
    # How much of what token j wrote is left at token i. It is 0 unless i sees j.
    left = jnp.exp(jnp.where(ancestry.sees[:, None], gaps, HIDDEN))
    overlaps = for_each_value_head(product("bkid,bkjd->bkij", k, k)) * left
    inverse = _inverse(strength[..., None] * overlaps)
    from_state = jnp.exp(total)[..., None, :] * rearrange(origin, "b i s -> b 1 s i")
    # A chunk in which no prompt ends passes the prompt's state on as it is.
    same = jnp.eye(ends.shape[1], dtype=jnp.float32)
    unchanged = rearrange(1 - ends.sum(-1), "b s -> b 1 s 1") * same
    return _Chunk(
        *(for_each_value_head(q), for_each_value_head(k), v, from_state),
        solver=inverse * strength[..., None, :],
        reads=for_each_value_head(product("bkid,bkjd->bkij", q, k)) * left,
        to_state=exact("bsi,bhij->bhsj", ends, left),
        kept=exact("bsi,bhti->bhst", ends, from_state) + unchanged,
    )


def _one_chunk(
    precision: str, states: list[Array], chunk: _Chunk
) -> tuple[list[Array], tuple[Array, Array]]:
    """Advance the `states`, each `[h, d, e]`, over one chunk.

    Returns the outgoing states, and the outputs and corrections `[h, i, e]` of the chunk's tokens.
    """
    product = partial(jnp.matmul, precision=precision)
    # What each token's query and key read from the states before the chunk.
    asked, shares = jnp.concatenate([chunk.q, chunk.k], 1), jnp.tile(chunk.from_state, 2)
    answers = [shares[:, s, :, None] * product(asked, state) for s, state in enumerate(states)]
    recalled, predicted = jnp.split(sum(answers[1:], answers[0]), 2, 1)
    corrections = product(chunk.solver, chunk.v - predicted)
    outputs = recalled + product(chunk.reads, corrections)

    def next_state(s: int) -> Array:
        keys = chunk.to_state[:, s, :, None] * chunk.k
        kept = [chunk.kept[:, s, t, None, None] * state for t, state in enumerate(states)]
        return sum(kept[1:], kept[0]) + product(keys.swapaxes(1, 2), corrections)

    return [next_state(s) for s in range(len(states))], (outputs, corrections)


def on_row(
    layer: DeltaLayer, inputs: Array, taps: Array, rates: Array, segments: Segments
) -> tuple[Array, Read]:
    """Run the convolution and the delta rule over one packed row of `inputs` `[N, k, channels]`.

    `taps` and `rates` are as in `Heads.of`. A prompt's responses must come before the next prompt,
    because only the latest prompt's state is kept. Returns the outputs `[N, k, r, e]`, and the
    `Read` from which a cache can be filled.
    """
    length, size, precision = len(inputs), min(CHUNK, len(inputs)), precision_for(inputs.dtype)
    earlier = [rows_or_zeros(inputs, segments.earlier(n)) for n in range(layer.taps - 1, 0, -1)]
    heads = Heads.of(layer, [*earlier, inputs], taps, rates)
    padded = (jnp.pad(x, [(0, -length % size)] + [(0, 0)] * (x.ndim - 1)) for x in heads)
    chunks = _chunks(Heads(*padded), _Ancestry.of(segments.padded(size), size), precision)
    key_heads, per_key = heads.decay.shape[1:]
    none = jnp.zeros((key_heads * per_key, layer.key_dim, layer.value_dim), jnp.float32)
    states = [none] * (1 + len(segments.shared))
    _, results = jax.lax.scan(partial(_one_chunk, precision), states, chunks)
    outputs, corrections = (
        rearrange(x, "b (k r) i e -> (b i) k r e", k=key_heads)[:length].astype(inputs.dtype)
        for x in results
    )
    return outputs, Read(inputs, heads.k.astype(inputs.dtype), corrections, heads.decay)
