"""The trained positions of packed rows, in chunks whose logits fit in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import most_in_lanes
from jaxrl_llm.models import layout
from jaxrl_llm.sampling.packing import PackedRows

T = TypeVar("T")


class Chunks(NamedTuple):
    """An order of each row's columns, cut into equal chunks. Arrays in it are `[rows, chunks, n]`.

    The columns that are trained on come first, so prompts and padding cost no logits.
    """

    order: Array  # the column that each position is, which is past the end for a spare one
    packed: PackedRows  # whose `targets` and `places` are in this order
    shape: tuple[int, ...]  # of the rollout, `[P, G, T]`
    used: Array  # the later chunks hold no token to train on

    @classmethod
    def of(cls, packed: PackedRows, shape: tuple[int, ...], trained: Array, most: int) -> "Chunks":
        """Chunks of at `most` so many columns, for rows that have up to `trained` targets each."""
        (rows, width), nowhere = packed.places.shape, shape[0] * shape[1] * shape[2]
        count = -(-width // most)
        spare = (0, 0), (0, -width % count)
        places = jnp.pad(packed.places, spare, constant_values=nowhere)
        columns = jnp.broadcast_to(jnp.arange(places.shape[1]), places.shape)
        arrays = jax.lax.sort((places, jnp.pad(packed.targets, spare), columns), num_keys=1)
        places, targets, order = layout.by_prompt([x.reshape(rows, count, -1) for x in arrays])
        used = -(-most_in_lanes(trained) // order.shape[2])
        return cls(order, packed._replace(targets=targets, places=places), shape, used)

    @property
    def mask(self) -> Array:
        return self.packed.places < self.shape[0] * self.shape[1] * self.shape[2]

    def from_rows(self, hidden: Array) -> Array:
        """Put `hidden` `[rows, N, width]` in this order."""

        def of_row(x: Array, order: Array) -> Array:
            return x.at[order].get(mode="fill", fill_value=0, unique_indices=True)

        return layout.by_prompt(jax.vmap(of_row)(hidden, self.order))

    def from_grid(self, tree: T) -> T:
        return layout.by_prompt(jax.tree.map(lambda x: self.packed.from_grid(x, self.shape), tree))

    def to_grid(self, tree: T) -> T:
        placed: T = jax.tree.map(lambda x: self.packed.to_grid(x, self.shape), tree)
        return placed

    def scan(
        self, function: Callable[[T, Any], tuple[T, Any]], total: T, arrays: Any, zeros: Any
    ) -> tuple[T, Any]:
        """As `lax.scan` over the used chunks of `arrays`, with the outputs written into `zeros`."""

        def one(i: Array, carry: tuple[T, Any]) -> tuple[T, Any]:
            chunk = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, i, 1, False), arrays)
            total, new = function(carry[0], chunk)
            outputs = jax.tree.map(
                lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, i, 1), carry[1], new
            )
            return total, layout.by_prompt(outputs)

        end: tuple[T, Any] = jax.lax.fori_loop(0, self.used, one, (total, zeros))
        return end
