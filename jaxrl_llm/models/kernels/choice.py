"""Which set of kernels a device can run, and which kernel each part of the model gets."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from jax import Array

from jaxrl_llm.models import blockwise, grouped, layout
from jaxrl_llm.models.architecture import DeltaLayer, Kind, window_in_effect
from jaxrl_llm.models.cache import AttentionCache, Cache, Room
from jaxrl_llm.models.config import Config, layer_kinds
from jaxrl_llm.models.delta_cache import DeltaCache
from jaxrl_llm.models.kernels import catalogue, trials
from jaxrl_llm.models.kernels.catalogue import Decoding, Grouped, Kernel, Packed, TracedChip, Use
from jaxrl_llm.models.segments import Segments

Attention: TypeAlias = Literal["plain", "cudnn", "splash"]
_PLATFORMS = {"cudnn": "gpu", "splash": "tpu"}
_LARGEST_TILE = 512  # rows, in any kernel for experts
_tried: dict[tuple[Any, ...], Use] = {}  # the first use of each class of sizes


def for_platform(platform: str, dtype: str) -> Attention:
    """The fastest kernels for a platform. A GPU is assumed to be NVIDIA's Ampere or later."""
    if dtype == "bfloat16" and platform == "tpu":
        return "splash"
    if dtype == "bfloat16" and platform == "gpu":
        return "cudnn"
    return "plain"


def available(device: Any, dtype: str) -> Attention:
    """The fastest kernels that `device` can run."""
    ampere = device.device_kind.startswith("NVIDIA") and float(device.compute_capability) >= 8
    if device.platform == "gpu" and not ampere:
        return "plain"
    return for_platform(device.platform, dtype)


@functools.cache
def first_that_works(platform: str, use: Use, chip: TracedChip) -> Kernel | None:
    """The first kernel that suits `use` and passes its trial. An absent chip has no trials."""
    chosen, problems = None, []
    for kernel in catalogue.KERNELS:
        if kernel.platform == platform and isinstance(use, kernel.work) and kernel.fits(use, chip):
            trial = functools.partial(trials.error, kernel, use)
            problem = trials.problem(trial) if chip.is_here else ""
            if not problem:
                chosen = kernel
                break
            problems.append(f"{kernel.name} {problem}.")
    if problems or not chosen:
        cause = " ".join(problems) or "None suits this chip, this JAX and the model's sizes."
        instead = f"{chosen.name} is used." if chosen else "Plain JAX is used, which is slower."
        work = catalogue.WORK[type(use)]
        warnings.warn(f"The {platform.upper()} kernel for {work}: {cause} {instead}", stacklevel=1)
    return chosen


def _size_class(use: Use) -> tuple[Any, ...]:
    """Sizes within one power of 2 share a trial, since a chat has a new length at every turn."""
    if isinstance(use, Packed):
        return use._replace(longest=use.longest.bit_length())
    if isinstance(use, Decoding):
        return use.config, use.window, use.room.slots.bit_length(), use.room.longest.bit_length()
    return use


def _chosen(kernels: Attention, use: Use) -> Kernel | None:
    """None means plain JAX."""
    if kernels == "plain":
        return None
    c, sizes, platform = use.config, layout.sizes(), _PLATFORMS[kernels]
    parts = {x: getattr(c, x) // sizes.get("tensor", 1) for x in ("heads", "kv_heads", "mlp_width")}
    on_one_device = use._replace(config=dataclasses.replace(c, **parts))
    chip = catalogue.chip(platform)
    if chip.is_here:
        on_one_device = _tried.setdefault(_size_class(on_one_device), on_one_device)
    return first_that_works(platform, on_one_device, chip)


def packed_attention(
    kernels: Attention, config: Config, longest: int, window: int | None = None
) -> Callable[[Array, Array, Array, Segments], Array]:
    """The attention function for packed rows in which no text has more than `longest` tokens."""
    use = Packed(config, longest, window_in_effect(window, longest))
    kernel = _chosen(kernels, use)
    if kernel is None:
        return functools.partial(blockwise.attention, window=use.window)
    return kernel.make(use, None)


def caches(kernels: Attention, config: Config, dtype: Any, room: Room) -> list[Cache]:
    """Each layer's cache. Layers whose caches compare equal share one plan at each step."""

    def cache(kind: Kind) -> Cache:
        if isinstance(kind, DeltaLayer):
            return DeltaCache(kind, dtype)
        use = Decoding(config, room, window_in_effect(kind.window, room.longest))
        kernel = _chosen(kernels, use)
        return kernel.make(use, dtype) if kernel else AttentionCache(config, dtype, use.window)

    return [cache(kind) for kind in layer_kinds(config)]


def products(kernels: Attention, config: Config, copies: int) -> grouped.Products:
    """The grouped matrix products for a device's experts, given so many `copies` of tokens."""
    experts = config.experts // layout.sizes().get("expert", 1)
    use = Grouped(config, grouped.tile_size(copies, experts, 2, _LARGEST_TILE) // 2)
    kernel = _chosen(kernels, use)
    return kernel.make(use, None) if kernel else grouped.PLAIN
