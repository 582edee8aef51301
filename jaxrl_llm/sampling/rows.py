"""Fill the W rows of one device's decoding step from its running slots."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.cache import Rows
from jaxrl_llm.sampling.drafts import Drafted, Guesses
from jaxrl_llm.sampling.prefill import SplitPrompts
from jaxrl_llm.sampling.slots import Slots, nth_true
from jaxrl_llm.text.stop_strings import Matcher


class RowInputs(NamedTuple):
    """What each row starts from, `[W]`."""

    tokens: Array
    keys: Array  # its response's random key
    greedy: Array
    matched: Array  # the stop strings' matcher's state after its token
    expects: Any = None  # with drafts, as in `Drafted`


def gathered(
    width: int, greedy: Array, slots: Slots, prompts: SplitPrompts, keys: Array
) -> tuple[Rows, RowInputs]:
    """A row for each running slot, and then idle ones. `greedy` is `[G]`, and `keys` `[R]`."""
    slot, count = nth_true(slots.running, width), len(slots.response)
    live, slot = slot < count, jnp.minimum(slot, count - 1)
    response = jnp.where(live, slots.response[slot], 0)
    position = jnp.where(live, slots.position[slot], 0)
    prompt, member = jnp.divmod(response, slots.group)
    blocks = None if slots.blocks is None else slots.blocks[slot]
    rows = Rows(live, slot, position, slots.entry[prompt], prompts.lengths[prompt], blocks)
    tokens = jnp.where(position > 0, slots.tokens[response, position - 1], prompts.last[prompt])
    return rows, RowInputs(tokens, keys[response], greedy[member], slots.matched[response])


def with_drafts(
    matcher: Matcher | None,
    least_chance: float,
    slots: Slots,
    prompts: SplitPrompts,
    rows: Rows,
    given: RowInputs,
) -> tuple[Rows, RowInputs]:
    """Give the idle `rows` to the likeliest guesses at the others' next tokens."""
    guesses = Guesses.of(slots, prompts, rows.slot, rows.live, least_chance)
    live, source, depth, expects = Drafted.of(rows.live, guesses)
    tokens = jnp.concatenate([given.tokens[:, None], guesses.tokens], 1)[source, depth]
    rows, given = jax.tree.map(lambda x: x[source], (rows, given))
    matched = given.matched
    if matcher:
        for ahead, guess in enumerate(guesses.tokens[source].T):
            matched = jnp.where(ahead < depth, matcher.step(matched, guess)[0], matched)
    rows = rows._replace(live=live, position=jnp.where(live, rows.position + depth, 0))
    return rows, given._replace(tokens=tokens, matched=matched, expects=expects)
