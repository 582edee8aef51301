"""One layer of the decoder, on activations `[P, N, width]`: P rows of N tokens each.

The layer does not know how its tokens are arranged. The caller's `Mix` does, so the same code
serves packed rows, the padded grid and decoding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm.models import layout
from jaxrl_llm.models.architecture import DeltaLayer
from jaxrl_llm.models.config import Config
from jaxrl_llm.models.experts import Experts
from jaxrl_llm.models.kernels.choice import Attention
from jaxrl_llm.models.layers import INIT, Linear, Norm

Mix = Callable[[Array, Array, Array], tuple[Array, Any]]
"""The part of a layer that combines tokens, and so decides which tokens each one sees.

An attention layer calls it with queries, keys and values, and a delta layer with the arrays that
`delta.on_row` takes. It returns the outputs, and what the layer's cache is to keep.
"""
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": nn.silu,
    "gelu": partial(nn.gelu, approximate=True),
}


class Block(nn.Module):
    """Grouped-query attention or a gated delta layer, followed by a gated MLP or by experts."""

    config: Config
    delta: DeltaLayer | None = None  # None for attention
    thin: bool = False  # whether it is given few rows, as in decoding
    kernel: Attention = "plain"

    @nn.compact
    def __call__(self, x: Array, mix: Mix) -> tuple[Array, Any]:
        c = self.config
        x = layout.by_prompt(x)  # each device has all features, so a norm needs no collective
        h = self._norm("attention_norm", x)
        h, memory = self._delta_net(self.delta, h, mix) if self.delta else self._attention(h, mix)
        h = jax.lax.collapse(h, 2)
        h = self._adapted(
            "o", h, self._linear("out", h, c.width, bias=c.out_bias and not self.delta)
        )
        x = layout.by_prompt(x + self._output_norm("attention_output_norm", h))

        h = self._norm("mlp_norm", x)
        h = self._experts(h) if c.experts else self._mlp(h, c.mlp_width)
        x += self._output_norm("mlp_output_norm", h)
        if self.thin:
            return layout.by_prompt(x), memory
        # The backward pass keeps each layer's input, so it is split over the tensor axis as well.
        return layout.by_prompt(x, None, "tensor"), memory

    def _attention(self, x: Array, mix: Mix) -> tuple[Array, Any]:
        c = self.config
        # One matrix projects to q, k and v. Its rows are grouped by key-value head, so that
        # splitting that one axis over devices splits all three.
        queries = c.heads // c.kv_heads * (2 if c.gated_attention else 1)
        qkv = self._linear("qkv", x, c.kv_heads, queries + 2, c.head_dim, bias=c.qkv_bias)
        q, k, v = jnp.split(layout.by_prompt(qkv, None, "tensor"), [queries, queries + 1], -2)
        q = self._adapted("q", x, q)
        k, v = self._adapted("k", x, k[..., 0, :]), self._adapted("v", x, v[..., 0, :])
        if c.gated_attention:  # each query head is followed by its gate
            q, gate = jnp.unstack(q.reshape(*q.shape[:3], -1, 2, c.head_dim), axis=-2)
        if c.qk_norm:
            q, k = self._norm("q_norm", q), self._norm("k_norm", k)
        out, memory = mix(q, k, v)
        return out * nn.sigmoid(gate) if c.gated_attention else out, memory

    def _delta_net(self, d: DeltaLayer, x: Array, mix: Mix) -> tuple[Array, Any]:
        def by_key_head(name: str, *features: int) -> Array:
            return layout.by_prompt(self._linear(name, x, d.key_heads, *features), None, "tensor")

        inputs = by_key_head("delta_qkv", d.channels)
        # The adapter has the checkpoint's order: all the queries, then the keys, then the values.
        if self.has_variable("lora", "qkv"):
            keys = d.key_heads * d.key_dim
            parts = jnp.split(self._adapter("qkv", x), [keys, 2 * keys], -1)
            inputs += jnp.concatenate([y.reshape(*inputs.shape[:3], -1) for y in parts], -1)
        gate = self._adapted("z", x, by_key_head("delta_gate", d.values_per_key, d.value_dim))

        b, a = jnp.unstack(jnp.float32(by_key_head("delta_rates", 2, d.values_per_key)), axis=-2)
        log_rate, bias = (
            self.param(name, nn.initializers.zeros, (d.value_heads,)).reshape(d.key_heads, -1)
            for name in ("decay_log_rate", "decay_bias")
        )
        rates = jnp.stack([nn.sigmoid(b), -jnp.exp(log_rate) * nn.softplus(a + bias)], -2)
        taps = jnp.moveaxis(
            self.param("convolution", INIT, (d.key_heads, d.channels, d.taps)), -1, 0
        )

        out, memory = mix(
            inputs, jnp.broadcast_to(taps.astype(x.dtype), (len(x), *taps.shape)), rates
        )
        return Norm(self.config.norm_eps, name="delta_norm")(out) * nn.silu(gate), memory

    def _mlp(self, x: Array, width: int) -> Array:
        both = layout.by_prompt(self._linear("gate_up", x, 2, width), None, None, "tensor")
        gate, up = both[..., 0, :], both[..., 1, :]  # `unstack` has a slower gradient on a CPU
        activation = _ACTIVATIONS[self.config.activation]
        h = activation(self._adapted("gate", x, gate)) * self._adapted("up", x, up)
        return self._adapted("down", h, self._linear("down", h, self.config.width))

    def _experts(self, x: Array) -> Array:
        out = Experts(self.config, self.kernel, name="experts")(x)
        if width := self.config.shared_expert_width:
            out += nn.sigmoid(self._linear("shared_gate", x, 1)) * self._mlp(x, width)
        return out

    def _linear(self, name: str, x: Array, *features: int, bias: bool = False) -> Array:
        return Linear(features, bias, thin=self.thin, name=name)(x)

    def _norm(self, name: str, x: Array) -> Array:
        return Norm(self.config.norm_eps, self.config.norm_offset, name=name)(x)

    def _output_norm(self, name: str, x: Array) -> Array:
        return self._norm(name, layout.by_prompt(x)) if self.config.output_norms else x

    def _adapter(self, name: str, x: Array) -> Array:
        adapter = jax.tree.map(lambda w: w.astype(x.dtype), self.get_variable("lora", name))
        out: Array = x @ adapter["a"].T @ adapter["b"].T
        return out

    def _adapted(self, name: str, x: Array, y: Array) -> Array:
        """Given `y`, the projection `name` of `x`, add its LoRA adapter's output if it has one."""
        if not self.has_variable("lora", name):
            return y
        return y + self._adapter(name, x).reshape(y.shape)
