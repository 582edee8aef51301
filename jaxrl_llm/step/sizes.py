"""How a step's work is divided among the devices, and into micro-batches that fit in memory."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxrl_llm.errors import require, require_counts
from jaxrl_llm.models import layout
from jaxrl_llm.settings import Devices

# The tokens in a micro-batch on one device, when micro_batch is not set.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1280, 8192
# A CPU's rows are made shorter for a small rollout, but they keep room for as many whole groups as
# fit in this many tokens.
_CPU_FEWEST = 320


def ceil_div(top: int, bottom: int) -> int:
    return -(-top // bottom)


def check_shares(
    prompts: int, sample_batch: int | None, mesh: Mapping[str, int], hosts: int
) -> None:
    """Refuse a `prompts` or `sample_batch` that the devices and hosts cannot share equally."""
    shards = math.lcm(layout.batch_shards(mesh), hosts)
    require(
        prompts % shards == 0,
        f"{prompts} prompts do not divide over the mesh {layout.written(mesh)}. "
        f"Use a multiple of {shards} prompts.",
    )
    require(
        sample_batch is None or sample_batch % shards == 0,
        f"sample_batch must be a multiple of {shards}, the number of parts that the mesh cuts "
        f"the prompts into, and {sample_batch} is not.",
    )


def training_devices(sampler_devices: int | None) -> list[Any]:
    """The devices that train: all but the last `sampler_devices`, which only sample."""
    devices = list(jax.devices())
    if sampler_devices is None:
        return devices
    require_counts(sampler_devices=sampler_devices)
    require(layout.hosts_of(devices) == 1, "sampler_devices works on one host only. Remove it.")
    require(
        sampler_devices < len(devices),
        f"sampler_devices is {sampler_devices} and JAX sees {len(devices)} device(s), which leaves "
        "none to train on.",
    )
    return devices[:-sampler_devices]


class Target(NamedTuple):
    """The kind of device that a plan is made for, which need not be present on this machine."""

    platform: str
    bytes: float  # the memory that a program may use on one such device


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The settings that divide a step's work, and the sizes that follow from them.

    `train` documents `micro_batch`, `sample_batch` and `mesh`. With no mesh, the step runs on one
    device.
    """

    micro_batch: int | None = None
    sample_batch: int | None = None
    mesh: Mesh | None = None
    # Keep each group in one micro-batch, because a term of the loss compares its responses.
    whole_groups: bool = False
    target: Target | None = None  # if set, choose sizes for this device and not for those present
    lanes: int = 1  # of a sweep, that share each device's memory

    def __post_init__(self) -> None:
        require_counts(micro_batch=self.micro_batch, sample_batch=self.sample_batch)

    @classmethod
    def on_devices(
        cls,
        prompts: int,
        micro_batch: int | None,
        mesh: Mapping[str, int] | None,
        sample_batch: int | None = None,
        sampler_devices: int | None = None,
    ) -> "Sizes":
        """Check a user's settings, and build the mesh from the devices that are present.

        With no `mesh`, the prompts are spread over as many devices as can share them equally, or
        over all the devices if there are several hosts. The last `sampler_devices` devices are
        left out of the mesh.
        """
        require_counts(sample_batch=sample_batch)
        devices = training_devices(sampler_devices)
        count, hosts = len(devices), layout.hosts_of(devices)
        default = count if hosts > 1 else math.gcd(count, prompts, sample_batch or prompts)
        grid = layout.make_mesh(mesh or {"data": default}, devices)
        check_shares(prompts, sample_batch, grid.shape, hosts)
        return cls(micro_batch, sample_batch, grid)

    @classmethod
    def in_parts(cls, prompts: int, devices: Devices) -> "Sizes":
        """As `on_devices`, for a sweep. `devices.mesh` is that of one lane, by default one device.

        The devices that train are cut into as many such parts as there is room for.
        """
        require_counts(sample_batch=devices.sample_batch)
        grid = layout.in_parts(devices.mesh or {}, training_devices(devices.sampler_devices))
        check_shares(prompts, devices.sample_batch, layout.of_one_lane(grid.shape), hosts=1)
        return cls(devices.micro_batch, devices.sample_batch, grid)

    def for_sampler(self, count: int) -> "Sizes":
        """These sizes, with a mesh of the last `count` devices, which only sample.

        That mesh has the training mesh's `expert` and `tensor` axes, and as much of its `fsdp` axis
        as divides the devices. The remaining devices go to its `data` axis, or in a sweep to more
        parts.
        """
        assert self.mesh is not None
        split = {axis: self.mesh.shape[axis] for axis in ("expert", "tensor")}
        each = math.prod(split.values())
        require(
            count % each == 0,
            f"sampler_devices must be a multiple of {each}, the devices that hold one copy of the "
            f"model under the mesh {layout.written(layout.of_one_lane(self.mesh.shape))}.",
        )
        split["fsdp"] = math.gcd(count // each, self.mesh.shape["fsdp"])
        if layout.LANES in self.mesh.shape:
            return dataclasses.replace(self, mesh=layout.in_parts(split, jax.devices()[-count:]))
        split["data"] = count // math.prod(split.values())
        return dataclasses.replace(self, mesh=layout.make_mesh(split, jax.devices()[-count:]))

    def sampler_calls(self, prompts: int) -> int:
        """How many calls it takes to sample `prompts` prompts, `sample_batch` at a time.

        This is for a policy without the language model's sampler, which takes all the prompts in
        one call and feeds them through its own slots.
        """
        at_once = self.sample_batch or prompts
        require(
            prompts % at_once == 0,
            f"sample_batch must divide the {prompts} prompts, and {at_once} does not.",
        )
        return prompts // at_once

    def grid(self, prompt_length: int, shape: Sequence[int], whole_groups: bool) -> tuple[int, int]:
        """How many prompts fit in a micro-batch on one device, and how many responses to each.

        The rollout has the `shape` `[P, G, T]`. Every prompt is taken to have `prompt_length`
        tokens, and every response T. With `whole_groups`, a group is never split.
        """
        _, group, length = shape
        if self.micro_batch is None:
            return max(1, self._tokens // (prompt_length + group * length)), group
        if whole_groups:
            return max(1, self.micro_batch // group), group
        responses = max(n for n in range(1, group + 1) if group % n == 0 and n <= self.micro_batch)
        return self.micro_batch // responses, responses

    def row_length(self, prompt_length: int, shape: Sequence[int], whole_groups: bool) -> int:
        """The number of tokens in a packed row, which is one device's part of a micro-batch.

        It starts from the prompts and responses that `grid` allows, and shrinks so that they are
        shared evenly among the rows. The arguments are those of `grid`.
        """
        count, group, length = shape
        prompts, responses = self.grid(prompt_length, shape, whole_groups)
        if self.micro_batch is None and not whole_groups:  # a large group may span rows
            responses = min(group, max(1, (self._tokens - prompt_length) // length))
            if self.platform == "cpu":  # short rows cost little here, and leave less padding
                prompts = min(
                    prompts, max(count // 4, _CPU_FEWEST // (prompt_length + group * length), 1)
                )
        # Even out the rows, so that none is half empty when every response has the greatest length.
        # Each group is split into `parts`, and each part needs its own copy of the prompt.
        parts = ceil_div(group, responses)
        micro_batches = ceil_div(count * parts, prompts * self.data_shards)
        prompts = ceil_div(count * parts, micro_batches * self.data_shards)
        multiple = 8 if self.platform == "cpu" else 128
        tokens = prompts * (prompt_length - 1 + ceil_div(group, parts) * length)
        return ceil_div(tokens, multiple) * multiple

    @property
    def _tokens(self) -> int:
        return _CPU_TOKENS if self.platform == "cpu" else _ACCELERATOR_TOKENS

    @property
    def data_shards(self) -> int:
        return layout.batch_shards(self.mesh.shape) if self.mesh else 1

    @property
    def platform(self) -> str:
        return self.target.platform if self.target else jax.default_backend()

    @property
    def device_bytes(self) -> float | None:
        """The memory that a lane may use on one device, or None if unreported, as on a CPU."""
        if self.target:
            return self.target.bytes / self.lanes
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        # Round down to whole GiB, so that hosts whose limits differ a little compile one program.
        return limit and limit // 2**30 * 2**30 / self.lanes
