"""The forward pass of training, which gives the log-probs and entropies of sampled tokens.

These two numbers are a token's scores. A prompt is run once for all the responses that share its
row. `packed_scores` reads the rows that `packing.py` makes, and `score` reads a padded rollout.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models import layout
from jaxrl_llm.models.attention import KEPT
from jaxrl_llm.models.decoder import logits, output_weights, read_grid, read_packed
from jaxrl_llm.rollout import Rollout, Scores, lengths_of
from jaxrl_llm.sampling.network import Network
from jaxrl_llm.sampling.packing import PackedRows
from jaxrl_llm.sampling.softmax import categorical_scores


def in_chunks(
    score: Callable[[Array, Array], Scores], hidden: Array, tokens: Array, chunk: int
) -> Scores:
    """Compute `score(hidden, tokens)` for at most `chunk` of the N positions at a time.

    `hidden` is `[P, N, width]` and `tokens` is `[P, N]`. The backward pass recomputes each chunk's
    logits, so only one chunk's logits are in memory at once.
    """
    prompts, length = tokens.shape
    count = -(-length // chunk)
    if count == 1:
        return score(hidden, tokens)
    size = -(-length // count)

    def split(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2))
        return padded.reshape(prompts, count, size, *x.shape[2:]).swapaxes(0, 1)

    keep = jax.checkpoint_policies.save_only_these_names(KEPT)
    recomputed = jax.checkpoint(lambda pair: score(*pair), prevent_cse=False, policy=keep)
    parts = jax.lax.map(recomputed, (split(hidden), split(tokens)))
    return Scores(*(x.swapaxes(0, 1).reshape(prompts, -1)[:, :length] for x in parts))


@jax.custom_jvp
def _logits(hidden: Array, head: Array, exact_head: Array) -> Array:
    """The logits of `hidden`, computed with `head` but differentiated with respect to `exact_head`.

    Both are the output weights. `head` is in the decoder's dtype, to which it is cast once for all
    the chunks. `exact_head` is in float32, so the chunks' gradients are summed in float32. It may
    have a first axis with a copy for each row, so that each device sums its own row's gradients.
    """
    return logits(hidden, head)


@_logits.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """The derivative multiplies in the decoder's dtype, so the backward pass does too."""
    hidden, head, exact_head = primals
    d_head = tangents[2].astype(hidden.dtype)
    change = jnp.einsum("pnd,vd->pnv", tangents[0], head) + _through_head(hidden, d_head)
    return _logits(hidden, head, exact_head), change.astype(jnp.float32)


def _through_head(hidden: Array, d_head: Array) -> Array:
    """The change in the logits that a change in the head makes.

    For the head's gradient, a CPU would transpose all the logits' gradients. The optimisation
    barriers make it transpose the hidden states and the result, which are smaller.
    """

    def plain(hidden: Array, d_head: Array) -> Array:
        return jnp.einsum("pnd,pvd->pnv" if d_head.ndim == 3 else "pnd,vd->pnv", hidden, d_head)

    def by_columns(hidden: Array, d_head: Array) -> Array:
        columns = jax.lax.optimization_barrier(jax.lax.collapse(hidden, 0, 2).T)
        change = columns.T @ jax.lax.optimization_barrier(d_head.T)
        return change.reshape(*hidden.shape[:2], -1)

    positions, width = hidden.shape[0] * hidden.shape[1], hidden.shape[2]
    if layout.sizes() or positions <= width:
        return plain(hidden, d_head)
    return jax.lax.platform_dependent(hidden, d_head, cpu=by_columns, default=plain)


def heads(network: Network, rows: int) -> tuple[Array, Array]:
    """The `head` and the `exact_head` that `_logits` takes, for so many rows of hidden states."""
    sizes, head = layout.sizes(), network.run(output_weights)
    if not sizes:
        return head, network.run(output_weights, jnp.float32)
    if rows != layout.batch_shards(sizes):
        return head, head.astype(jnp.float32)
    # Give each device's row its own copy of the head. The devices then add their gradients
    # together only once, after the last chunk, and send them in the decoder's dtype.
    copies = layout.by_prompt(jnp.broadcast_to(head, (rows, *head.shape)), "tensor")
    return head, copies.astype(jnp.float32)


def tempered_logits(network: Network, hidden: Array, head: Array, exact_head: Array) -> Array:
    """The logits `[rows, N, V]` that tokens are drawn from. The tensor axis splits V."""
    return network.temper(layout.by_prompt(_logits(hidden, head, exact_head), None, "tensor"))


def positions_at_once(network: Network, rows: int, logits_each: int) -> int:
    """How many positions of each row have logits that fit in `network.logits_bytes` on a device."""
    sizes = layout.sizes()
    devices = layout.batch_shards(sizes) * sizes.get("tensor", 1)
    return max(1, int(network.logits_bytes * devices // (4 * rows * logits_each)))


def _scores(network: Network, hidden: Array, tokens: Array) -> Scores:
    """The scores of `tokens` `[rows, N]`, given the `hidden` state that each was drawn from."""
    head, exact_head = heads(network, len(hidden))

    def of_chunk(states: Array, chosen: Array) -> Scores:
        return categorical_scores(tempered_logits(network, states, head, exact_head), chosen)

    return in_chunks(of_chunk, hidden, tokens, positions_at_once(network, len(hidden), len(head)))


def packed_states(network: Network, packed: PackedRows, longest: int) -> Array:
    """The hidden state `[rows, N, width]` from which each of `packed.targets` was drawn.

    `longest` is an upper bound on the tokens in a prompt and one of its responses together.
    """
    hidden: Array = network.run(read_packed, packed.tokens, packed.segments, longest)[0]
    return hidden


def packed_scores(network: Network, packed: PackedRows, longest: int) -> Scores:
    """The scores `[rows, N]` of `packed.targets`. `longest` is as in `packed_states`."""
    return _scores(network, packed_states(network, packed, longest), packed.targets)


def states(network: Network, rollout: Rollout) -> Array:
    """The hidden state `[P, G, T, width]` from which each token was drawn, without packing."""
    prompts, (count, group, length) = rollout.prompts, rollout.tokens.shape
    is_context = jnp.arange(length) < lengths_of(jnp.asarray(rollout.mask, bool))[..., None]
    last = jnp.broadcast_to(prompts.tokens[:, None, -1:], (count, group, 1))
    inputs = jnp.concatenate([last, jnp.where(is_context, rollout.tokens, 0)[..., :-1]], -1)
    hidden: Array = network.run(read_grid, prompts.tokens[:, :-1], prompts.mask[:, :-1], inputs)
    return hidden[:, -group * length :].reshape(count, group, length, -1)


def score(network: Network, rollout: Rollout) -> Scores:
    """The scores `[P, G, T]` of a whole rollout in one unpacked pass, with 0 outside its mask."""
    mask, hidden = rollout.mask, jax.lax.collapse(states(network, rollout), 1, 3)
    scores = _scores(network, hidden, jnp.where(mask, rollout.tokens, 0).reshape(len(mask), -1))
    return Scores(*(jnp.where(mask, x.reshape(mask.shape), 0) for x in scores))
