"""The training pass: log-probs and entropies of sampled tokens, with each prompt run once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.decoder import Decoder, logits
from jaxrl_llm.rollout import Rollout, Scores

_CHUNK_LOGITS = 2**26  # 256 MiB of float32


def categorical_scores(logits: Array, tokens: Array) -> Scores:
    """The log-prob of `tokens` `[...]` under `logits` `[..., vocabulary]`, and the entropy."""
    logp = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logp, tokens[..., None], -1)[..., 0]
    return Scores(chosen, -(jnp.exp(logp) * logp).sum(-1))


def in_chunks(
    score: Callable[[Array, Array], Scores], hidden: Array, tokens: Array, chunk: int
) -> Scores:
    """Apply `score` to `chunk` of the N positions of `[P, N, ...]` at a time.

    Each chunk's logits are recomputed in the backward pass, so only one chunk's ever exist.
    """
    prompts, length = tokens.shape
    count = -(-length // chunk)
    if count == 1:
        return score(hidden, tokens)
    size = -(-length // count)

    def split(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2))
        return padded.reshape(prompts, count, size, *x.shape[2:]).swapaxes(0, 1)

    recomputed = jax.checkpoint(lambda pair: score(*pair), prevent_cse=False)
    parts = jax.lax.map(recomputed, (split(hidden), split(tokens)))
    return Scores(*(x.swapaxes(0, 1).reshape(prompts, -1)[:, :length] for x in parts))


def score(
    decoder: Decoder, variables: Any, rollout: Rollout, temper: Callable[[Array], Array]
) -> Scores:
    """Score a rollout under the logits that `temper` makes of the decoder's."""
    prompts, tokens = rollout.prompts, jnp.where(rollout.mask, rollout.tokens, 0)
    count, group, length = tokens.shape
    last = jnp.broadcast_to(prompts.tokens[:, None, -1:], (count, group, 1))
    inputs = jnp.concatenate([last, tokens[..., :-1]], -1)
    bound = decoder.bind(variables)
    hidden, _ = bound.read(prompts.tokens[:, :-1], prompts.mask[:, :-1], inputs)
    head = bound.output_weights()
    scores = in_chunks(
        lambda states, chosen: categorical_scores(temper(logits(states, head)), chosen),
        hidden[:, -group * length :],
        tokens.reshape(count, -1),
        chunk=max(1, _CHUNK_LOGITS // (count * len(head))),
    )
    return Scores(*(jnp.where(rollout.mask, x.reshape(tokens.shape), 0) for x in scores))
