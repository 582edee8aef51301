"""LoRA adapters (2106.09685), stacked over layers like the weights that they adapt."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_llm.errors import require
from jaxrl_llm.models.config import Config


def check(rank: int | None, alpha: float | None) -> None:
    require(isinstance(rank, int) and rank >= 1, f"lora_rank must be 1 or more, not {rank}.")
    require(alpha is None or alpha > 0, f"lora_alpha must be above 0, not {alpha}.")


def init(c: Config, rank: int, seed: int) -> dict[str, Any]:
    """Adapters that change nothing yet: `a` `[layers, rank, inputs]` is random and `b` is 0."""
    queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
    sizes = {
        "q": (c.width, queries),
        "k": (c.width, keys),
        "v": (c.width, keys),
        "o": (queries, c.width),
    }
    if not c.experts:
        wide = c.width, c.mlp_width
        sizes |= {"gate": wide, "up": wide, "down": wide[::-1]}
    rng = np.random.default_rng(seed)
    return {
        name: {
            "a": jnp.float32(rng.uniform(-1, 1, (c.layers, rank, inputs)) / inputs**0.5),
            "b": jnp.zeros((c.layers, outputs, rank), jnp.float32),
        }
        for name, (inputs, outputs) in sizes.items()
    }


def rank_of(adapters: dict[str, Any]) -> int:
    return int(adapters["q"]["b"].shape[-1])


def collection(adapters: dict[str, Any], alpha: float) -> dict[str, Any]:
    """The decoder's "lora" variables, with the scale folded into `a`."""
    scale = alpha / rank_of(adapters)
    return {"layers": {name: {"a": scale * x["a"], "b": x["b"]} for name, x in adapters.items()}}
