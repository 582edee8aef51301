"""The sizes of a run, and the devices it runs on."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrl_llm.errors import require
from jaxrl_llm.method import Method
from jaxrl_llm.models import layout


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
    sample_batch: int | None = None

    @classmethod
    def checked(
        cls,
        method: Method,
        micro_batch: int | None,
        mesh: Mapping[str, int] | None,
        sample_batch: int | None = None,
        devices: Sequence[Any] | None = None,
    ) -> "Settings":
        """Settings from a user's values. By default the prompts spread over all the devices."""
        require_counts(micro_batch=micro_batch, sample_batch=sample_batch)
        count, prompts = jax.device_count(), method.prompts
        hosts = layout.hosts_of(devices or jax.devices())
        default = count if hosts > 1 else math.gcd(count, prompts, sample_batch or prompts)
        grid = layout.make_mesh(mesh or {"data": default}, devices)
        shards = math.lcm(layout.batch_shards(grid.shape), hosts)
        require(
            prompts % shards == 0,
            f"{prompts} prompts do not divide over the mesh {layout.written(grid.shape)}. "
            f"Use a multiple of {shards} prompts.",
        )
        rows = method._asked
        require(
            sample_batch is None or (rows % sample_batch == 0 and sample_batch % shards == 0),
            f"sample_batch must divide the {rows} prompts and be a multiple of {shards}, the "
            f"number of parts that the mesh cuts them into, and {sample_batch} is not both.",
        )
        return cls(prompts, method.group, micro_batch, grid, sample_batch)

    @classmethod
    def alone(cls, method: Method, micro_batch: int | None = None) -> "Settings":
        """Settings for one device."""
        require_counts(micro_batch=micro_batch)
        return cls(method.prompts, method.group, micro_batch, Mesh(jax.local_devices()[:1], "data"))

    @property
    def data_shards(self) -> int:
        return layout.batch_shards(self.mesh.shape)
