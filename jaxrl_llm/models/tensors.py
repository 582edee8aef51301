"""Which Hugging Face tensors make up each of the decoder's parameters."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.models.config import Config
from jaxrl_llm.models.decoder import Decoder


class Source(NamedTuple):
    """Tensors by name with their shapes. Each is cut into `parts`, which are interleaved."""

    tensors: dict[str, tuple[int, ...]]
    parts: int = 1

    def join(self, tensors: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([x.reshape(self.parts, -1) for x in tensors], 1, dtype=np.float32)

    def split(self, joined: np.ndarray) -> dict[str, np.ndarray]:
        ends = np.cumsum([math.prod(shape) // self.parts for shape in self.tensors.values()])
        pieces = np.split(joined.reshape(self.parts, -1), ends[:-1], 1)
        return {
            name: x.reshape(shape)
            for (name, shape), x in zip(self.tensors.items(), pieces, strict=True)
        }


def shapes(config: Config) -> dict[str, Any]:
    """The decoder's parameters as shapes, with no values."""
    blank = jnp.zeros((1, 2), jnp.int32)
    return dict(jax.eval_shape(lambda: Decoder(config).init(jax.random.key(0), blank))["params"])


def _in_layer(c: Config, path: str, shape: tuple[int, ...], packed_experts: bool) -> Source:
    module, kind = path.split("/")
    wide, narrow = (c.mlp_width, c.width), (c.width, c.mlp_width)
    if module == "qkv":
        heads = {"q": c.heads, "k": c.kv_heads, "v": c.kv_heads}
        tensors = {
            f"self_attn.{x}_proj.{kind}": (n * c.head_dim, *shape[3:]) for x, n in heads.items()
        }
        return Source(tensors, c.kv_heads)
    if module == "gate_up":
        return Source({f"mlp.{x}_proj.weight": wide for x in ("gate", "up")})
    if module == "experts" and kind != "router":
        if packed_experts:
            return Source(
                {f"mlp.experts.{kind}_proj": (c.experts, math.prod(shape[1:-1]), shape[-1])}
            )
        names = (
            f"mlp.experts.{e}.{x}_proj.weight" for e in range(c.experts) for x in kind.split("_")
        )
        return Source(dict.fromkeys(names, narrow if kind == "down" else wide))
    name = {
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "out": "self_attn.o_proj",
        "down": "mlp.down_proj",
        "experts": "mlp.gate",
    }.get(module, f"self_attn.{module}")
    return Source({f"{name}.{'weight' if kind == 'router' else kind}": shape})


def sources(
    c: Config, path: str, shape: tuple[int, ...], packed_experts: bool = False
) -> list[Source]:
    """The source of the parameter at `path`, or one for each layer if it is stacked."""
    if not path.startswith("layers/"):
        names = {"embedding": "model.embed_tokens", "head": "lm_head", "norm/weight": "model.norm"}
        return [Source({f"{names[path]}.weight": shape})]
    tensors, parts = _in_layer(c, path.removeprefix("layers/"), shape[1:], packed_experts)
    return [
        Source({f"model.layers.{i}.{name}": x for name, x in tensors.items()}, parts)
        for i in range(c.layers)
    ]
