"""The training pass through a fused kernel, which never holds a `[length, length]` array.

The kernels are given plain causal attention: each response follows a copy of its prompt's queries,
keys and values, with the padding moved to the end. The prompt's projections and MLP still run once.
"""

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from einops import rearrange, repeat
from jax import Array
from jax.sharding import PartitionSpec as Spec

from jaxrl_llm.models import layout
from jaxrl_llm.models.attention import KeysValues

Attention: TypeAlias = Literal["plain", "cudnn", "splash"]


def available(device: Any, dtype: str, head_dim: int) -> Attention:
    """The fastest kernel that `device` can run."""
    if dtype == "bfloat16" and device.platform == "tpu":
        return "splash"
    ampere = device.device_kind.startswith("NVIDIA") and float(device.compute_capability) >= 8
    return "cudnn" if dtype == "bfloat16" and ampere and head_dim in range(8, 129, 8) else "plain"


def _block(length: int) -> int:
    return 512 if length > 1024 else 128


def _splash(q: Array, k: Array, v: Array) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{name}": _block(length) for name in names}
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([splash.CausalMask((length, length))] * heads),
            block_sizes=splash.BlockSizes(**blocks),
        )
    out: Array = jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v)))
    return out.swapaxes(1, 2)


def _cudnn(q: Array, k: Array, v: Array) -> Array:
    return jax.nn.dot_product_attention(q, k, v, scale=1.0, is_causal=True, implementation="cudnn")


def grouped(
    q: Array, k: Array, v: Array, *, prompt_mask: Array, group: int, kernel: Attention
) -> tuple[Array, KeysValues]:
    """As `attention.grouped`."""
    s, copies = prompt_mask.shape[1], max(group, 1)
    length = s + (q.shape[1] - s) // copies

    def attend(q: Array, k: Array, v: Array, padding: Array) -> Array:
        roll = jax.vmap(lambda rows, shift: jnp.roll(rows, shift, 1))

        def rows(x: Array) -> Array:
            x = x.reshape(*x.shape[:2], -1, x.shape[-1])
            own = x[:, s:].reshape(len(x), copies, length - s, *x.shape[2:])
            spare = jnp.zeros((len(x), copies, -length % _block(length), *x.shape[2:]), x.dtype)
            joined = [repeat(x[:, :s], "p s h d -> p g s h d", g=copies), own, spare]
            return rearrange(roll(jnp.concatenate(joined, 2), -padding), "p g n h d -> (p g) n h d")

        out = {"splash": _splash, "cudnn": _cudnn}[kernel](rows(q), rows(k), rows(v))
        out = roll(rearrange(out, "(p g) n h d -> p g n h d", g=copies), padding)
        own = out[:, :, s:length].reshape(len(q), copies * (length - s), *out.shape[3:])
        return jnp.concatenate([out[:, 0, :s], own], 1).reshape(q.shape)

    heads = Spec(layout.BATCH, None, "tensor")
    spread = layout.on_each_device(attend, (heads, heads, heads, Spec(layout.BATCH)), heads)
    prompt = KeysValues.of_prompt(k[:, :s], v[:, :s])
    return spread(q, k, v, (~prompt_mask).sum(-1)), prompt
