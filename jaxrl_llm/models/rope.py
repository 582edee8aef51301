"""Rotary position embeddings."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.errors import require


def parameters_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config's `rope_parameters` (transformers 5) and `rope_scaling` (4), merged.

    The result always has a `rope_type`, which older configs call `type` or leave out.
    """
    rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


@dataclasses.dataclass(frozen=True)
class Rope:
    """RoPE's settings: the base `theta` of its frequencies, and their scaling for long contexts.

    Wavelengths are stretched by `factor`. Without `bands` all of them are, which is linear scaling.
    """

    theta: float = 10_000.0
    factor: float = 1.0
    # Llama 3 stretches only slow frequencies: (original context, low factor, high factor).
    bands: tuple[int, float, float] | None = None

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> "Rope":
        """Read the RoPE keys of a parsed `config.json`."""
        rope = parameters_of(config)
        theta = float(rope.get("rope_theta") or config.get("rope_theta") or cls.theta)
        kind = rope["rope_type"]
        require(
            kind in ("default", "linear", "llama3", "yarn"),
            f"RoPE scaling of type {kind!r} is not supported (default, linear, llama3 and yarn "
            "are). If the model works without it at your lengths, remove it from config.json.",
        )
        if kind == "yarn":
            return _read_yarn(theta, rope, config)
        if kind != "llama3":
            return cls(theta, rope["factor"] if kind == "linear" else 1.0)
        original = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
        bands = original, rope["low_freq_factor"], rope["high_freq_factor"]
        return cls(theta, rope["factor"], bands)

    def to_hugging_face(self) -> dict[str, Any]:
        """The `rope_parameters` that describe these settings and no others."""
        keys: dict[str, Any] = {"rope_type": "default", "rope_theta": self.theta}
        if self.bands:
            names = "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"
            keys |= dict(zip(names, self.bands, strict=True))
            return keys | {"rope_type": "llama3", "factor": self.factor}
        return keys if self.factor == 1 else keys | {"rope_type": "linear", "factor": self.factor}

    def _unstretched(self, frequency: np.ndarray) -> np.ndarray:
        """The share of each frequency, from 0 to 1, that `factor` leaves alone."""
        if not self.bands:
            return np.zeros_like(frequency)
        original, low, high = self.bands
        turns = original * frequency / (2 * np.pi)
        return np.clip((turns - low) / (high - low), 0, 1)

    def rotation(self, positions: Array, head_dim: int) -> tuple[Array, Array]:
        """The cosines and sines `[..., head_dim / 2]` of the angles, always in float32."""
        frequency = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        unstretched = self._unstretched(frequency)
        frequency *= unstretched + (1 - unstretched) / self.factor
        angles = positions[..., None].astype(jnp.float32) * frequency.astype(np.float32)
        return jnp.cos(angles), jnp.sin(angles)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Yarn(Rope):
    """YaRN (2309.00071): stretch the slow frequencies, and scale up the queries and keys.

    A frequency that completes more than `beta_fast` turns within the original context is left
    alone. One that completes fewer than `beta_slow` is stretched in full. A linear ramp joins the
    two.
    """

    original_context: float
    attention_factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool  # whether the ramp is widened to start and end at whole indices

    def to_hugging_face(self) -> dict[str, Any]:
        """The `rope_parameters` that give these angles and this scale, in any engine."""
        keys = {
            "rope_type": "yarn",
            "rope_theta": self.theta,
            "factor": self.factor,
            "original_max_position_embeddings": int(self.original_context),
            "beta_fast": self.beta_fast,
            "beta_slow": self.beta_slow,
        }
        if not self.truncate:
            keys["truncate"] = False
        usual = 1 + _growth(self.factor)
        if self.attention_factor != usual:
            # SGLang and older vLLMs read only the second, as a factor on the usual scale.
            keys["attention_factor"] = self.attention_factor
            keys["attn_factor"] = self.attention_factor / usual
        return keys

    def _unstretched(self, frequency: np.ndarray) -> np.ndarray:
        count = len(frequency)
        start, end = (
            count * math.log(self.original_context / (2 * math.pi * turns), self.theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, 2 * count - 1)  # the bounds that transformers sets
        width = end - start or 0.001
        return 1 - np.clip((np.arange(count) - start) / width, 0, 1)

    def rotation(self, positions: Array, head_dim: int) -> tuple[Array, Array]:
        """The cosines and sines, times `attention_factor`."""
        cos, sin = super().rotation(positions, head_dim)
        return self.attention_factor * cos, self.attention_factor * sin


def _growth(factor: float) -> float:
    return 0.1 * math.log(max(factor, 1))


def _read_yarn(theta: float, rope: Mapping[str, Any], config: Mapping[str, Any]) -> Yarn:
    """Read YaRN's options as transformers does, ignoring others such as vLLM's `attn_factor`."""

    def number(name: str, value: Any, default: float) -> float:
        if value is None:
            return default
        require(
            isinstance(value, int | float) and 0 < value < math.inf,
            f"YaRN's {name} must be a positive number, not {value!r}. Correct config.json.",
        )
        return float(value)

    context, key = config["max_position_embeddings"], "original_max_position_embeddings"
    original = number(key, config.get(key, rope.get(key)), context)
    factor = number("factor", rope["factor"], context / original)

    # In these four, a zero also stands for the default.
    defaults = {"beta_fast": 32, "beta_slow": 1, "mscale": 0, "mscale_all_dim": 0}
    fast, slow, mscale, mscale_all_dim = (
        number(name, rope.get(name) or None, default) for name, default in defaults.items()
    )
    growth = _growth(factor)
    scale = 1 + growth
    if mscale and mscale_all_dim:
        scale = (1 + mscale * growth) / (1 + mscale_all_dim * growth)
    return Yarn(
        theta,
        factor,
        original_context=original,
        attention_factor=number("attention_factor", rope.get("attention_factor"), scale),
        beta_fast=fast,
        beta_slow=slow,
        truncate=bool(rope.get("truncate", True)),
    )


def rotate(x: Array, rotation: tuple[Array, Array]) -> Array:
    """Rotate heads `[P, N, ..., head_dim]` by the angles of positions `[P, N]`.

    If there are too few angles for a whole head, its last features stay as they are.
    """
    cos, sin = (jnp.expand_dims(part, tuple(range(2, x.ndim - 1))) for part in rotation)
    half = cos.shape[-1]
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    if rest.size:
        turned.append(rest)
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)
