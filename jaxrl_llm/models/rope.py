"""Rotary position embeddings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.errors import require


@dataclasses.dataclass(frozen=True)
class Rope:
    """The base wavelength, and by what `factor` wavelengths are stretched for long contexts."""

    theta: float = 10_000.0
    factor: float = 1.0
    # Llama 3 stretches only slow frequencies: (original context, low factor, high factor).
    bands: tuple[int, float, float] | None = None

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> "Rope":
        """Read `rope_theta` and `rope_scaling` (version 4) or `rope_parameters` (version 5)."""
        rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
        theta = float(rope.get("rope_theta") or config.get("rope_theta") or cls.theta)
        kind = rope.get("rope_type") or rope.get("type") or "default"
        require(
            kind in ("default", "linear", "llama3"),
            f"RoPE scaling of type {kind!r} is not supported (default, linear and llama3 are). "
            "If the model works without it at your lengths, remove it from config.json.",
        )
        if kind != "llama3":
            return cls(theta, rope["factor"] if kind == "linear" else 1.0)
        original = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
        bands = original, rope["low_freq_factor"], rope["high_freq_factor"]
        return cls(theta, rope["factor"], bands)

    def rotation(self, positions: Array, head_dim: int) -> tuple[Array, Array]:
        """The cosines and sines `[..., head_dim / 2]` of the angles, always in float32."""
        frequency = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        unstretched = np.zeros_like(frequency)
        if self.bands:
            original, low, high = self.bands
            turns = original * frequency / (2 * np.pi)
            unstretched = np.clip((turns - low) / (high - low), 0, 1)
        frequency *= unstretched + (1 - unstretched) / self.factor
        angles = positions[..., None].astype(jnp.float32) * frequency.astype(np.float32)
        return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Array, rotation: tuple[Array, Array]) -> Array:
    """Rotate heads `[P, N, ..., head_dim]` by the angles of positions `[P, N]`."""
    cos, sin = (jnp.expand_dims(part, tuple(range(2, x.ndim - 1))) for part in rotation)
    first, second = jnp.split(x, 2, axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)
