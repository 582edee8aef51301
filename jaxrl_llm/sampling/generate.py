"""The decode loop: each prompt is read once, and its responses grow until all have stopped."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import all_lanes
from jaxrl_llm.models import layout
from jaxrl_llm.models.attention import Cache, KeysValues
from jaxrl_llm.models.decoder import Decoder, logits
from jaxrl_llm.rollout import Prompts, Rollout


class _Progress(NamedTuple):
    position: Array
    previous: Array  # [P, G]: the token to feed next
    caches: list[Cache]
    rollout: Rollout


def _caches(prompt: KeysValues, group: int, length: int) -> list[Cache]:
    """A cache for each layer, from the layers' stacked prompt keys and values."""
    _, prompts, heads, _, size = prompt.keys.shape
    empty = jnp.zeros((prompts, heads, group, length, size), prompt.keys.dtype)
    caches = [Cache(KeysValues(*kv), KeysValues(empty, empty)) for kv in zip(*prompt, strict=True)]
    return layout.by_prompt(caches, "tensor")


def generate(
    decoder: Decoder,
    variables: Any,
    prompts: Prompts,
    choose: Callable[[Array, Array], tuple[Array, Array]],
    *,
    group: int,
    length: int,
    stop_ids: Sequence[int],
) -> Rollout:
    """Sample `group` responses of at most `length` tokens to each prompt.

    `choose(position, logits)` returns tokens `[P, G]` and their log-probs. The prompt's last token
    is fed as each response's first input, so that every token is produced in the same way.
    """

    def run(method: Callable[..., Any], *args: Any) -> Any:
        return decoder.apply(variables, *args, method=method)

    shared_mask = prompts.mask[:, :-1].astype(bool)
    _, memory = run(Decoder.read, prompts.tokens[:, :-1], shared_mask)
    layers, head = run(Decoder.unstack), run(Decoder.output_weights)

    def unfinished(now: _Progress) -> Array:
        return (now.position < length) & ~all_lanes(now.rollout.finished)

    def extend(now: _Progress) -> _Progress:
        t, previous, caches, rollout = now
        hidden, caches = run(Decoder.step, layers, caches, shared_mask, previous, t)
        tokens, logp = choose(t, logits(hidden, head))
        live = ~rollout.finished
        rollout = rollout._replace(
            tokens=rollout.tokens.at[..., t].set(jnp.where(live, tokens, 0)),
            logp=rollout.logp.at[..., t].set(jnp.where(live, logp, 0)),
            mask=rollout.mask.at[..., t].set(live),
            finished=rollout.finished | jnp.isin(tokens, jnp.array(stop_ids, jnp.int32)),
        )
        return _Progress(t + 1, tokens, caches, rollout)

    rows = (len(prompts.ids), group)
    blank = jnp.zeros((*rows, length), jnp.int32)
    empty = Rollout(
        prompts, blank, blank.astype(bool), blank.astype(jnp.float32), jnp.zeros(rows, bool)
    )
    first = jnp.broadcast_to(prompts.tokens[:, -1:], rows).astype(jnp.int32)
    start = _Progress(jnp.int32(0), first, _caches(memory, group, length), empty)
    return jax.lax.while_loop(unfinished, extend, start).rollout
