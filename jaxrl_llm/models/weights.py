"""Read Hugging Face safetensors into the decoder's parameter tree."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.models.config import Config
from jaxrl_llm.models.hub import read_json

Read = Callable[[str, tuple[int, ...]], np.ndarray]
"""Gives the tensor of that name, which must have that shape, in float32."""


def _layer(c: Config, read: Read) -> dict[str, np.ndarray]:
    """One block's parameters by "module/name", with q, k, v fused and gate, up fused."""

    def qkv(kind: str, *inputs: int) -> np.ndarray:
        heads = {"q": c.heads, "k": c.kv_heads, "v": c.kv_heads}
        parts = [
            read(f"self_attn.{name}_proj.{kind}", (count * c.head_dim, *inputs))
            for name, count in heads.items()
        ]
        return np.concatenate([x.reshape(c.kv_heads, -1, c.head_dim, *inputs) for x in parts], 1)

    gate_up = [read(f"mlp.{name}_proj.weight", (c.mlp_width, c.width)) for name in ("gate", "up")]
    layer = {
        "attention_norm/weight": read("input_layernorm.weight", (c.width,)),
        "qkv/weight": qkv("weight", c.width),
        "out/weight": read("self_attn.o_proj.weight", (c.width, c.heads * c.head_dim)),
        "mlp_norm/weight": read("post_attention_layernorm.weight", (c.width,)),
        "gate_up/weight": np.stack(gate_up),
        "down/weight": read("mlp.down_proj.weight", (c.width, c.mlp_width)),
    }
    if c.qkv_bias:
        layer["qkv/bias"] = qkv("bias")
    if c.out_bias:
        layer["out/bias"] = read("self_attn.o_proj.bias", (c.width,))
    if c.qk_norm:
        for name in ("q_norm", "k_norm"):
            layer[f"{name}/weight"] = read(f"self_attn.{name}.weight", (c.head_dim,))
    return layer


def convert(c: Config, read: Read) -> dict[str, Any]:
    """The decoder's parameters, from tensors under their Hugging Face names."""
    layers = [
        _layer(c, lambda name, shape, i=i: read(f"model.layers.{i}.{name}", shape))  # type: ignore[misc]
        for i in range(c.layers)
    ]
    stacked: dict[str, Any] = {}
    for path in list(layers[0]):
        module, name = path.split("/")
        stacked.setdefault(module, {})[name] = jnp.asarray(np.stack([x.pop(path) for x in layers]))
    params = {
        "embedding": jnp.asarray(read("model.embed_tokens.weight", (c.vocab_size, c.width))),
        "layers": stacked,
        "norm": {"weight": jnp.asarray(read("model.norm.weight", (c.width,)))},
    }
    if not c.tied:
        params["head"] = jnp.asarray(read("lm_head.weight", (c.vocab_size, c.width)))
    return params


def _open(folder: Path) -> dict[str, Any]:
    """Map each tensor's name to the open file that holds it."""
    index = folder / "model.safetensors.index.json"
    sharded = read_json(index)["weight_map"].values() if index.exists() else []
    files: dict[str, Any] = {}
    for path in (folder / name for name in sorted(set(sharded)) or ["model.safetensors"]):
        require(
            path.is_file(),
            f"{folder} has no {path.name}. Weights must be safetensors, as save_pretrained writes.",
        )
        try:
            file = safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}). Download it again.") from None
        files |= dict.fromkeys(file.keys(), file)
    return files


def load(folder: Path, config: Config) -> dict[str, Any]:
    """Float32 parameters from a folder. A missing, misshapen or unknown tensor is an error."""
    files = _open(folder)
    mismatch = "config.json and the weights must come from the same model."

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        require(name in files, f"The weights in {folder} have no tensor {name}. {mismatch}")
        tensor = files.pop(name).get_tensor(name)
        require(tensor.shape == shape, f"{name} is {tensor.shape}, not {shape}. {mismatch}")
        return np.asarray(tensor, np.float32)

    params = convert(config, read)
    unknown = [name for name in files if not name.endswith(("lm_head.weight", "inv_freq"))]
    require(not unknown, f"The weights in {folder} hold unknown tensors {unknown[:3]}. {mismatch}")
    return params
