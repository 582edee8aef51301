"""The sizes of a run, and the devices it runs on."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrl_llm.errors import require


def require_counts(**counts: int | None) -> None:
    """Refuse any of `counts` that is neither None nor a whole number from 1."""
    for name, count in counts.items():
        require(
            count is None or (isinstance(count, numbers.Integral) and count >= 1),
            f"{name} must be a whole number from 1, not {count!r}.",
        )


def require_seed(seed: int) -> None:
    require(
        isinstance(seed, numbers.Integral) and 0 <= seed < 2**32,
        f"A seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.",
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    """What fixes the shapes of a compiled step. `train` explains the fields."""

    prompts: int
    group: int
    micro_batch: int | None
    mesh: Mesh

    @classmethod
    def checked(
        cls, prompts: int, group: int, micro_batch: int | None, mesh: Mapping[str, int] | None
    ) -> "Settings":
        """Settings from a user's values. By default the prompts spread over all the devices."""
        require_counts(prompts=prompts, group=group, micro_batch=micro_batch)
        available = jax.device_count()
        mesh = mesh or {"data": math.gcd(available, prompts)}
        require(list(mesh) == ["data"], f"The mesh's one axis is data, not {', '.join(mesh)}.")
        size = mesh["data"]
        require(
            1 <= size <= available,
            f"The mesh asks for {size} devices and JAX sees {available}. Change data={size}.",
        )
        require(
            prompts % size == 0,
            f"{prompts} prompts do not divide over data={size}. Use a multiple of {size} prompts.",
        )
        devices = jax.devices()[:size]
        grid = jax.make_mesh((size,), ("data",), (AxisType.Auto,), devices=devices)
        return cls(prompts, group, micro_batch, grid)

    @property
    def data_shards(self) -> int:
        return int(self.mesh.shape["data"])

    def by_prompt(self, tree: Any) -> Any:
        """Spread the first axis of every array in `tree` over the mesh's data axis."""
        if self.data_shards == 1:
            return tree
        sharding = NamedSharding(self.mesh, PartitionSpec("data"))
        return jax.lax.with_sharding_constraint(tree, sharding)
