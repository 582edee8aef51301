"""The decoder's linear projection and RMS normalisation, for activations `[P, N, ...]`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models import layout

INIT = nn.initializers.normal(0.02)


def thin_product(x: Array, matrix: Array, dtype: Any = None) -> Array:
    """`x @ matrix.T` for a thin `x`, one with only a few rows, as in a decoding step.

    On a single CPU device it is computed as `(matrix @ x.T).T`, which is about 1.5 times as fast.
    The optimisation barriers keep the compiler from rewriting that into the plain form.
    """

    def plain(x: Array, matrix: Array) -> Array:
        return jnp.tensordot(x, matrix, (-1, -1), preferred_element_type=dtype)

    def by_columns(x: Array, matrix: Array) -> Array:
        columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
        y = jax.lax.optimization_barrier(jnp.matmul(matrix, columns, preferred_element_type=dtype))
        return y.T.reshape(*x.shape[:-1], -1)

    if layout.sizes():
        return plain(x, matrix)
    return jax.lax.platform_dependent(x, matrix, cpu=by_columns, default=plain)


class Linear(nn.Module):
    """A linear projection of the last axis of its input to the axes `features`.

    The weight is stored as `[*features, inputs]`, the layout in which `thin_product` is fastest.
    `thin` selects that product, and is for decoding steps.
    """

    features: tuple[int, ...]
    use_bias: bool = False
    thin: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        weight = self.param("weight", INIT, (*self.features, x.shape[-1]))
        # Flatten the weight to a matrix, or XLA's CPU backend would transpose it on every call.
        # A weight that is sharded over the tensor axis stays as it is, since flattening it would
        # move its shards between devices.
        flat = layout.sizes().get("tensor", 1) == 1
        matrix = (weight.reshape(-1, x.shape[-1]) if flat else weight).astype(x.dtype)
        if not (flat or self.thin):  # decoding has gathered its weights already
            matrix = layout.for_product(str(self.name), matrix)
        y = thin_product(x, matrix) if self.thin else jnp.tensordot(x, matrix, (-1, -1))
        y = y.reshape(*x.shape[:-1], *self.features)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, self.features).astype(x.dtype)
        return y


class Norm(nn.Module):
    """RMS normalisation, computed in float32. It scales by `offset` plus its weight."""

    eps: float
    offset: float = 0.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        weight = self.param("weight", nn.initializers.constant(1 - self.offset), x.shape[-1:])
        if self.offset:
            weight = self.offset + weight
        # On a CPU, JAX 0.10 sums several times slower if an axis has size 1.
        wide = jnp.squeeze(x, [i for i in (0, 1) if x.shape[i] == 1]).astype(jnp.float32)
        scale = jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + self.eps)
        return (wide * scale * weight).astype(x.dtype).reshape(x.shape)
