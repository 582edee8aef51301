"""One transformer block, on activations `[P, N, width]` whatever the N tokens are."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models.config import Config
from jaxrl_llm.models.rope import rotate

Attend = Callable[[Array, Array, Array], tuple[Array, Any]]
INIT = nn.initializers.normal(0.02)


class Linear(nn.Module):
    """A projection whose weight is `[*features, inputs]`, the layout that thin products prefer."""

    features: tuple[int, ...]
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        weight = self.param("weight", INIT, (*self.features, x.shape[-1]))
        # With more than two axes, XLA's CPU backend would transpose the weight on every call.
        matrix = weight.astype(x.dtype).reshape(-1, x.shape[-1])
        y = jnp.einsum("...i,oi->...o", x, matrix).reshape(*x.shape[:-1], *self.features)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, self.features).astype(x.dtype)
        return y


class Norm(nn.Module):
    """RMS normalisation, computed in float32."""

    eps: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + self.eps)
        return (wide * scale * weight).astype(x.dtype)


class Block(nn.Module):
    """Grouped-query attention and a gated MLP. `attend` decides which tokens see which."""

    config: Config

    @nn.compact
    def __call__(
        self, x: Array, rotation: tuple[Array, Array], attend: Attend
    ) -> tuple[Array, Any]:
        c = self.config
        # Each key-value head sits beside its query heads, so one axis splits all three.
        shape = (c.kv_heads, c.heads // c.kv_heads + 2, c.head_dim)
        qkv = Linear(shape, c.qkv_bias, name="qkv")(Norm(c.norm_eps, name="attention_norm")(x))
        q, k, v = qkv[..., :-2, :], qkv[..., -2, :], qkv[..., -1, :]
        if c.qk_norm:
            q, k = Norm(c.norm_eps, name="q_norm")(q), Norm(c.norm_eps, name="k_norm")(k)
        mixed, memory = attend(rotate(q, rotation) * c.head_dim**-0.5, rotate(k, rotation), v)
        x += Linear((c.width,), c.out_bias, name="out")(mixed.reshape(*x.shape[:2], -1))

        both = Linear((2, c.mlp_width), name="gate_up")(Norm(c.norm_eps, name="mlp_norm")(x))
        x += Linear((c.width,), name="down")(nn.silu(both[..., 0, :]) * both[..., 1, :])
        return x, memory
