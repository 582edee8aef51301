"""Hand the blocks of one device's cache to responses as they grow.

Most responses end long before the limit, so a pool serves more slots than it could hold at full
length. If it runs out, the responses that are last in the queue give up their slots and blocks.
They keep their tokens, which are read again when there is room, so a full pool changes no token.

Shapes are as in `slots.py`, with n for the blocks of the longest response.
"""

import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import with_rows
from jaxrl_llm.models.cache import Room
from jaxrl_llm.sampling import slots as plain
from jaxrl_llm.sampling.slots import FREE, Slots


def refill(slots: Slots, room: Room) -> Slots:
    """Fill the free slots as far as the pool allows, and give each the blocks for its next step."""
    if room.pool is None:
        return plain.refill(slots)
    place = _place_in_queue(slots)
    needed_so_far = ((place <= place[:, None]) * _needed(slots, room)).sum(-1)
    slots = _without(slots, (slots.response == FREE) | (needed_so_far > room.pool))

    # A response starts only if that leaves a free block for each of the others. Otherwise it would
    # soon have to give up its slot again.
    offered = plain.refill(slots)
    is_new = offered.response != slots.response
    wanted = _needed(offered, room) + (offered.response != FREE)
    total = (wanted * ~is_new).sum() + (wanted * is_new).cumsum() - 1
    return _with_blocks(_without(offered, is_new & (total > room.pool)), room.pool, room)


def _place_in_queue(slots: Slots) -> Array:
    """`[K]`: the place of each slot's response."""
    places = jnp.arange(len(slots.queue))
    return with_rows(places, slots.queue, places)[slots.response]


def _needed(slots: Slots, room: Room) -> Array:
    """`[K]`: the blocks that hold each slot's tokens so far, its next one, and any drafts."""
    blocks = (slots.length[slots.response] + room.drafts) // room.block + 1
    return jnp.where(slots.response == FREE, 0, jnp.minimum(blocks, room.blocks_each))


def _without(slots: Slots, freed: Array) -> Slots:
    return slots._replace(
        response=jnp.where(freed, FREE, slots.response),
        blocks=jnp.where(freed[:, None], FREE, slots.blocks),
    )


def _with_blocks(slots: Slots, size: int, room: Room) -> Slots:
    """Give the slots what they lack, from the list of the free blocks in a pool of `size`."""
    held, numbers = slots.blocks.ravel(), jnp.arange(size, dtype=jnp.int32)
    is_free = with_rows(numbers >= 0, jnp.where(held == FREE, size, held), False)
    free_list = with_rows(numbers, jnp.where(is_free, is_free.cumsum() - 1, size), numbers)
    is_needed = jnp.arange(room.blocks_each) < _needed(slots, room)[:, None]
    lacks = is_needed.ravel() & (held == FREE)
    held = jnp.where(lacks, free_list[lacks.cumsum() - 1], held)
    return slots._replace(blocks=held.reshape(slots.blocks.shape))
