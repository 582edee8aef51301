"""The training pass: log-probs and entropies of sampled tokens, with each prompt run once."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models import layout
from jaxrl_llm.models.decoder import Decoder, logits
from jaxrl_llm.rollout import Rollout, Scores

_CHUNK_LOGITS = 2**26  # 256 MiB of float32 on each device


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


def states(decoder: Decoder, variables: Any, rollout: Rollout) -> Array:
    """The hidden state `[P, G, T, width]` from which each token was drawn."""
    prompts, tokens = rollout.prompts, jnp.where(rollout.mask, rollout.tokens, 0)
    count, group, length = tokens.shape
    last = jnp.broadcast_to(prompts.tokens[:, None, -1:], (count, group, 1))
    inputs = jnp.concatenate([last, tokens[..., :-1]], -1)
    hidden, _ = decoder.bind(variables).read(prompts.tokens[:, :-1], prompts.mask[:, :-1], inputs)
    return hidden[:, -group * length :].reshape(count, group, length, -1)


def score(
    decoder: Decoder, variables: Any, rollout: Rollout, temper: Callable[[Array], Array]
) -> Scores:
    """Score a rollout under the logits that `temper` makes of the decoder's."""
    hidden, head = states(decoder, variables, rollout), decoder.bind(variables).output_weights()
    count, width = len(hidden), hidden.shape[-1]

    def of_chunk(states: Array, chosen: Array) -> Scores:
        return categorical_scores(
            temper(layout.by_prompt(logits(states, head), None, "tensor")), chosen
        )

    scores = in_chunks(
        of_chunk,
        hidden.reshape(count, -1, width),
        jnp.where(rollout.mask, rollout.tokens, 0).reshape(count, -1),
        chunk=max(1, _CHUNK_LOGITS * math.prod(layout.sizes().values()) // (count * len(head))),
    )
    return Scores(*(jnp.where(rollout.mask, x.reshape(rollout.mask.shape), 0) for x in scores))
