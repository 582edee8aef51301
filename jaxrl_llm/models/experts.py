"""Qwen3's mixture of experts, at a cost that follows the experts that the tokens choose.

Each expert's tokens run in blocks, by a loop with as many turns as there are blocks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as Spec

from jaxrl_llm.models import layout
from jaxrl_llm.models.config import Config

_SMALLEST_BLOCK, _LARGEST_BLOCK = 8, 512


def _expert(x: Array, gates: Array, gate_up: Array, down: Array) -> Array:
    gate, up = jnp.split(x @ gate_up.reshape(-1, x.shape[-1]).T, 2, -1)
    return gates[:, None] * (nn.silu(gate) * up @ down.T)


def _each_block(gates: Array, size: int, turn: Callable[..., Any], start: Any) -> Any:
    """Fold `turn(carry, expert, tokens, real)` over blocks of the tokens that chose one expert."""
    # Counting finds an expert's nth token. Sorting would take minutes to compile for a TPU.
    counts = (gates > 0).cumsum(0).T
    blocks = -(-counts[:, -1] // size)
    ends = blocks.cumsum()

    def one(block: Array, carry: Any) -> Any:
        e = (ends <= block).sum()
        places = (block - ends[e] + blocks[e]) * size + jnp.arange(size)
        tokens = jnp.minimum(jnp.searchsorted(counts[e], places + 1), len(gates) - 1)
        return turn(carry, e, tokens, places < counts[e, -1])

    return jax.lax.fori_loop(0, ends[-1], one, start)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix(size: int, x: Array, gates: Array, gate_up: Array, down: Array) -> Array:
    def add(out: Array, e: Array, tokens: Array, real: Array) -> Array:
        return out.at[tokens].add(_expert(x[tokens], gates[tokens, e] * real, gate_up[e], down[e]))

    mixed: Array = _each_block(gates, size, add, jnp.zeros(x.shape, jnp.float32))
    return mixed


def _mix_backward(size: int, inputs: Any, cotangent: Array) -> Any:
    """Written out, because JAX cannot reverse a loop of unknown length."""

    def add(sums: Any, e: Array, tokens: Array, real: Array) -> Any:
        places = tokens, (tokens, e), e, e
        _, backward = jax.vjp(_expert, *(x[at] for x, at in zip(inputs, places, strict=True)))
        grads = backward(cotangent[tokens] * real[:, None])
        return [x.at[at].add(g) for x, at, g in zip(sums, places, grads, strict=True)]

    sums = _each_block(inputs[1], size, add, [jnp.zeros(x.shape, jnp.float32) for x in inputs])
    return tuple(total.astype(x.dtype) for total, x in zip(sums, inputs, strict=True))


_mix.defvjp(lambda size, *args: (_mix(size, *args), args), _mix_backward)


def route(x: Array, router: Array, c: Config) -> Array:
    """Each token's gates `[..., experts]`, mostly 0, in float32 so that near ties stay decided."""
    scores = jax.nn.softmax(jnp.matmul(x.astype(jnp.float32), router.T, precision="highest"))
    chosen = jax.lax.top_k(scores, c.active_experts)[1]
    gates = scores * (chosen[..., None] == jnp.arange(c.experts)).any(-2)
    return gates / gates.sum(-1, keepdims=True) if c.normalise_gates else gates


class Experts(nn.Module):
    """Each device runs its own experts on the tokens of all the devices along the expert axis."""

    config: Config

    @nn.compact
    def __call__(self, x: Array) -> Array:
        c, init = self.config, nn.initializers.normal(0.02)
        router = self.param("router", init, (c.experts, c.width))
        gate_up = self.param("gate_up", init, (c.experts, 2, c.mlp_width, c.width))
        down = self.param("down", init, (c.experts, c.width, c.mlp_width))

        def run(x: Array, gates: Array, gate_up: Array, down: Array) -> Array:
            rows, gates = x.reshape(-1, c.width), gates.reshape(-1, len(down))
            each = 1 << (len(rows) * c.active_experts // c.experts).bit_length()
            size = min(max(each, _SMALLEST_BLOCK), _LARGEST_BLOCK)
            return _mix(size, rows, gates, gate_up, down).astype(x.dtype).reshape(1, *x.shape)

        prompts, weights = ("data", "fsdp"), Spec("expert", None, "tensor")
        inputs = Spec(prompts), Spec(prompts, None, "expert"), weights, weights
        spread = layout.on_each_device(run, inputs, Spec(("expert", "tensor"), prompts))
        parts: Array = spread(x, route(x, router, c), gate_up.astype(x.dtype), down.astype(x.dtype))
        return parts.sum(0)
