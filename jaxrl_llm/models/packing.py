"""Leave out padding and finished responses, without moving anything between devices."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_llm.models import layout

T = TypeVar("T")


@jax.custom_vjp
def _move(x: Array, there: Array, back: Array) -> Array:
    """Gather at `there`. No entry is read twice, so the gradient is a gather too, at `back`."""
    moved: Array = jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))(x, there)
    return moved


_move.defvjp(
    lambda x, there, back: (_move(x, there, back), (back, there)),
    lambda indices, cotangent: (_move(cotangent, *indices), None, None),
)


def by_device(x: Array) -> Array:
    """`[P, N, ...]` as `[devices, entries, ...]`: a row for each part that the mesh cuts P into."""
    devices = math.gcd(len(x), layout.batch_shards(layout.sizes()))
    return x.reshape(devices, len(x) // devices * x.shape[1], *x.shape[2:])


@struct.dataclass
class Packing:
    """A way between arrays `[P, N, ...]` and `[devices, capacity, ...]`. What is left out is 0."""

    shape: tuple[int, ...] = struct.field(pytree_node=False)
    sources: Any = None  # [devices, capacity], or None if everything stays where it is
    places: Any = None  # [devices, entries]

    @classmethod
    def of(cls, used: Array, capacity: int | None) -> "Packing":
        """Keep the `used` `[P, N]` entries in order. No device may have more than `capacity`."""
        rows = by_device(used)
        if capacity is None or capacity >= rows.shape[1]:
            return cls(used.shape)
        counts = rows.cumsum(-1)
        sources = jax.vmap(lambda row: jnp.searchsorted(row, jnp.arange(capacity) + 1))(counts)
        return cls(used.shape, sources, jnp.where(rows, counts - 1, capacity))

    def pack(self, tree: T) -> T:
        def one(x: Array) -> Array:
            return _move(by_device(x), self.sources, self.places)

        return tree if self.sources is None else jax.tree.map(one, tree)

    def unpack(self, tree: T) -> T:
        def one(x: Array) -> Array:
            return _move(x, self.places, self.sources).reshape(*self.shape, *x.shape[2:])

        return tree if self.sources is None else jax.tree.map(one, tree)
