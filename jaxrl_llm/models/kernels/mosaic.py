"""Grouped matrix products on a Hopper GPU, through JAX's Mosaic kernels. See `grouped.py`.

They also spend time on the copies of tokens whose experts are on another device.
"""

import contextlib
import math
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu, transposed_ragged_dot_mgpu

from jaxrl_llm.models.grouped import Products, in_whole_tiles, tile_size
from jaxrl_llm.models.kernels import interpreter, stand_ins

_SIDE, _DEPTH = 128, 64  # as in `triton_products.py`. Four such tiles in flight take 128 KiB
_H100_CORES = 132


def _tiling(height: int, columns: int) -> dict[str, Any]:
    width = math.gcd(columns, _SIDE)
    blocks = {"block_m": height, "block_n": width, "block_k": _DEPTH}
    return blocks | {"max_concurrent_steps": 4, "grid_block_n": math.gcd(columns // width, 8)}


def _by_matrix(x: Array, matrices: Array, sizes: Array, transposed: bool) -> Array:
    height = tile_size(len(x), len(sizes), 64, _SIDE)

    @sequential_vmap
    def call(x: Array, matrices: Array, sizes: Array) -> Array:
        if interpreter.is_on():
            return stand_ins.by_matrix(x, matrices, sizes, transposed)
        tiling = _tiling(height, matrices.shape[1 if transposed else 2])
        return ragged_dot_mgpu.ragged_dot(
            x, matrices, group_sizes=sizes, transpose_rhs=transposed, **tiling
        )

    out: Array = call(in_whole_tiles(x, height), matrices, jnp.int32(sizes))
    return out[: len(x)]


def _with_a_card() -> Any:
    """A context in which `transposed_ragged_dot` can be traced on a machine with no GPU.

    That kernel asks `jax.devices()[0]` how many cores it has, so it is shown an H100's number.
    """
    if jax.default_backend() == "gpu":
        return contextlib.nullcontext()
    card = SimpleNamespace(core_count=_H100_CORES)
    seen = SimpleNamespace(**vars(jax) | {"devices": lambda: [card]})
    return mock.patch.object(transposed_ragged_dot_mgpu, "jax", seen)


def _outer(y: Array, x: Array, sizes: Array) -> Array:
    @sequential_vmap
    def call(y: Array, x: Array, sizes: Array) -> Array:
        if interpreter.is_on():
            return stand_ins.outer(y, x, sizes)
        tiling = _tiling(math.gcd(y.shape[1], _SIDE), x.shape[1])
        with _with_a_card():
            return transposed_ragged_dot_mgpu.transposed_ragged_dot(
                y, x, group_sizes=sizes, **tiling
            )

    # The kernel leaves the spare rows out by multiplying them by 0, so they must hold no NaN.
    is_used = (jnp.arange(len(x)) < sizes.sum())[:, None]
    y, x = (in_whole_tiles(jnp.where(is_used, z, 0), _DEPTH) for z in (y, x))
    out: Array = call(y, x, jnp.int32(sizes))
    return out


PRODUCTS = Products(_by_matrix, _outer)
