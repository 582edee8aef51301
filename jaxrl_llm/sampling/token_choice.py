"""Draw a token from logits, which top-k and top-p may filter. Each row has a key of its own.

A draw has two stages, each by the Gumbel-max trick: a block of 128 tokens, and then a token within
that block. That is exact, and needs far fewer random numbers than one for each token.

Top-p is exact too, by rejection sampling. Its rounds have no fixed limit, but a third is needed
only when p is near 0.

On a mesh with a tensor axis, each device holds a part of the vocabulary. It finds its own best
candidate, and only the candidates are sent between devices. The result is the token that a single
device would draw.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import Number, most_in_lanes
from jaxrl_llm.models import layout
from jaxrl_llm.rollout import Scores
from jaxrl_llm.sampling.softmax import NEVER, logit_of, moments

_BLOCK = 128  # tokens in a block of the vocabulary
_CANDIDATES = 16  # draws that top-p tests in one pass over the vocabulary


class Part(NamedTuple):
    """One device's part of a vocabulary that is cut into `parts` parts of equal size.

    The vocabulary is first padded to a multiple of `multiple`, so that each part has whole blocks.
    """

    vocabulary: int
    parts: int = 1

    @classmethod
    def on_mesh(cls, vocabulary: int) -> "Part":
        """Cut the vocabulary into one part for each device along the current mesh's tensor axis."""
        return cls(vocabulary, layout.sizes().get("tensor", 1))

    @property
    def block(self) -> int:
        return min(_BLOCK, self.vocabulary)

    @property
    def multiple(self) -> int:
        return 1 if self.parts == 1 else self.parts * self.block

    @property
    def number(self) -> Array | int:
        return 0 if self.parts == 1 else jax.lax.axis_index("tensor")

    def of_all(self, arrays: Any) -> Any:
        """Gather `arrays`, which all have one shape, from every part along a new last axis.

        They are stacked first, so that they travel in a single collective.
        """
        if self.parts == 1:
            return jax.tree.map(lambda x: x[..., None], arrays)
        leaves, structure = jax.tree.flatten(arrays)
        together = jnp.stack(leaves, dtype=jnp.float32)  # float32 holds any token id exactly
        gathered = jax.lax.all_gather(together, "tensor", axis=together.ndim)
        return jax.tree.unflatten(
            structure, [x.astype(y.dtype) for x, y in zip(gathered, leaves, strict=True)]
        )

    def blocks(self, logits: Array) -> Array:
        """Reshape logits `[..., tokens]` to `[..., blocks, block]`, padded with `NEVER`."""
        spare = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % self.block)]
        padded = jnp.pad(logits, spare, constant_values=NEVER)
        return padded.reshape(*logits.shape[:-1], -1, self.block)


class _Pick(NamedTuple):
    """One part's candidate token. Among all the parts', the one with the highest `rank` wins."""

    rank: Array
    token: Array
    logit: Array

    @classmethod
    def of(cls, part: Part, blocks: Array, ranks: Array, noise: Array | float) -> "_Pick":
        """Pick the block with the highest of `ranks` `[rows, count, blocks]`, and a token in it.

        The token is the one whose logit plus `noise` is highest.
        """
        block = ranks.argmax(-1)
        within = jnp.take_along_axis(blocks, block[..., None], -2)
        place = (within + noise).argmax(-1)
        token = (part.number * blocks.shape[-2] + block) * part.block + place
        return cls(ranks.max(-1), jnp.int32(token), logit_of(within, place))

    def winner(self) -> "_Pick":
        """The best of all the parts' candidates, which `Part.of_all` has put on the last axis."""
        best = self.rank.argmax(-1)
        return _Pick(*(logit_of(x, best) for x in self))


def _top_k(part: Part, logits: Array, k: int) -> Array:
    """Rule out every token whose logit is below the k-th highest of the whole vocabulary."""
    highest = jax.lax.top_k(logits, min(k, logits.shape[-1]))[0]
    if part.parts > 1:
        highest = jax.lax.collapse(part.of_all(highest), -2)
        highest = jax.lax.top_k(highest, min(k, highest.shape[-1]))[0]
    return jnp.where(logits >= highest[..., -1:], logits, NEVER)


def _draw(part: Part, keys: Array, logits: Array, count: int) -> _Pick:
    """Make `count` independent draws for each row, and give this part's candidates `[rows, count]`.

    Every part makes the noise of all the blocks and takes its own slice of it, so a draw does not
    depend on the number of parts.
    """
    blocks, outer = part.blocks(logits), -(-part.vocabulary // part.block)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (count, outer + part.block), jnp.float32))(
        keys
    )
    own = blocks.shape[-2]
    of_blocks = jnp.pad(noise[..., :outer], ((0, 0), (0, 0), (0, part.parts * own - outer)))
    of_blocks = jax.lax.dynamic_slice_in_dim(of_blocks, part.number * own, own, -1)
    return _Pick.of(part, blocks, moments(blocks)[0][:, None] + of_blocks, noise[..., outer:])


class _Tries(NamedTuple):
    """The state of top-p's rejection sampling."""

    rounds: Array
    pick: _Pick  # a row's token is -1 until one of its draws has been in the nucleus
    floor: Array  # the highest rejected logit. Only tokens above it can be in the nucleus


def _draw_top_p(part: Part, keys: Array, logits: Array, p: Number) -> _Pick:
    """Draw from the nucleus, the fewest likeliest tokens that hold `p` of the mass, with no sort.

    A token is in the nucleus if the tokens likelier than it hold less than `p`. This is rejection
    sampling: make 16 unfiltered draws, test them all in one pass over the vocabulary, and take the
    first that is in the nucleus.

    All 16 are rejected with a chance of at most `(1 - p) ** 16`. The row then draws and tests
    again, among only those tokens that are likelier than every rejected one.
    """
    normaliser = moments(part.of_all(moments(moments(part.blocks(logits))[0])[0]))[0]

    def test(tries: _Tries, drawn: _Pick) -> _Tries:
        candidates = part.of_all(drawn).winner()
        probability = jnp.exp(logits - normaliser[:, None])
        likelier = jnp.where(logits[:, None] > candidates.logit[..., None], probability[:, None], 0)
        inside = ~(part.of_all(likelier.sum(-1)).sum(-1) >= p)  # so that NaN ends the loop too
        is_new, first = inside.any(-1) & (tries.pick.token < 0), inside.argmax(-1)
        pick = jax.tree.map(
            lambda x, old: jnp.where(is_new, logit_of(x, first), old), candidates, tries.pick
        )
        return _Tries(tries.rounds + 1, pick, candidates.logit.max(-1))

    def again(tries: _Tries) -> _Tries:
        fresh = jax.vmap(jax.random.fold_in, (0, None))(keys, tries.rounds)
        above = jnp.where(logits > tries.floor[:, None], logits, NEVER)
        return test(tries, _draw(part, fresh, above, _CANDIDATES))

    none = _Pick(normaliser, jnp.full(keys.shape, -1, jnp.int32), normaliser)
    tries = test(_Tries(jnp.int32(0), none, normaliser), _draw(part, keys, logits, _CANDIDATES))
    pick: _Pick = jax.lax.while_loop(lambda x: most_in_lanes(x.pick.token < 0), again, tries).pick
    return pick


def choose(
    keys: Array,
    logits: Array,
    greedy: Array | bool = False,
    top_k: int | None = None,
    top_p: Number | None = None,
    part: Part | None = None,
) -> tuple[Array, Scores]:
    """Draw one token for each row of `logits`.

    Args:
        keys: A random key for each row, `[...]`.
        logits: `[..., tokens]`, for this device's part of the vocabulary, already tempered.
        greedy: The rows that take the likeliest token.
        top_k: If set, draw only among this many likeliest tokens.
        top_p: If set, draw only from the nucleus with this mass, after any `top_k`.
        part: This device's part of the vocabulary. By default it is the whole.

    Returns:
        The tokens `[...]`, and their log-probs and entropies. These ignore `top_k` and `top_p`, as
            the training pass does, so that the ratio between the two starts at 1.
    """
    shape, part = keys.shape, part or Part(logits.shape[-1])
    # On a CPU, an axis of size 1 makes some sums several times slower.
    keys, greedy = keys.ravel(), jnp.broadcast_to(greedy, shape).ravel()
    filtered = logits = logits.reshape(len(keys), -1).astype(jnp.float32)
    if top_k is not None:
        filtered = _top_k(part, logits, top_k)
    if top_p is None:
        drawn = _draw(part, keys, filtered, 1)
    else:  # a p of 0, as a sweep may give, keeps the best token
        drawn = _draw_top_p(part, keys, filtered, jnp.maximum(top_p, 1e-30))
    blocks = part.blocks(logits)
    best = _Pick.of(part, blocks, blocks.max(-1)[:, None], 0.0)
    pick = jax.tree.map(lambda x, y: jnp.where(greedy, x.ravel(), y.ravel()), best, drawn)
    own = _joined(*moments(blocks))  # without top-k, `_draw` computed the same moments
    picks, each = part.of_all((pick, own))
    pick, (normaliser, entropy) = picks.winner(), own if part.parts == 1 else _joined(*each)
    scores = Scores((pick.logit - normaliser).reshape(shape), entropy.reshape(shape))
    return pick.token.reshape(shape), scores


def likeliest(logits: Array, count: int, part: Part) -> dict[str, Array]:
    """The inputs `top_tokens` and `top_logp`, each `[..., count]`, with the likeliest first.

    `logits` and `part` are as in `choose`, and these log-probs too ignore top-k and top-p. Of equal
    logits, the lower id comes first, however the vocabulary is cut.
    """
    shape, size = (*logits.shape[:-1], count), logits.shape[-1]
    logits = logits.reshape(-1, size).astype(jnp.float32)
    highest, tokens = jax.lax.top_k(logits, min(count, size))
    normaliser = _joined(*moments(part.blocks(logits)))[0]  # as `choose` has computed it
    if part.parts > 1:
        mass = jnp.broadcast_to(normaliser[:, None], highest.shape)
        own = highest, part.number * size + tokens, mass
        highest, tokens, masses = (x.swapaxes(1, 2) for x in part.of_all(own))
        highest, places = jax.lax.top_k(jax.lax.collapse(highest, 1), count)
        tokens = jnp.take_along_axis(jax.lax.collapse(tokens, 1), places, 1)
        normaliser = moments(masses[..., 0])[0]
    logp = highest - normaliser[:, None]
    return {"top_tokens": tokens.reshape(shape), "top_logp": logp.reshape(shape)}


def _joined(masses: Array, entropies: Array) -> tuple[Array, Array]:
    """The log-normaliser and the entropy of a softmax, from those of its disjoint sets of tokens.

    `masses` and `entropies` hold each set's, along their last axis.
    """
    normaliser, between = moments(masses)
    return normaliser, between + (jnp.exp(masses - normaliser[..., None]) * entropies).sum(-1)
