"""Which Hugging Face tensors make up each of the decoder's parameters."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm.models import stacks
from jaxrl_llm.models.architecture import DeltaLayer
from jaxrl_llm.models.config import Config, delta_of
from jaxrl_llm.models.decoder import Decoder

# Each module's name in a Llama's or a Qwen's layer. `Config.tensor_names` may replace any.
_NAMES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "delta": "linear_attn",
    "mlp": "mlp",
    "shared_gate": "mlp.shared_expert_gate",
}


class Source(NamedTuple):
    """The checkpoint's tensors that are fused into one of the decoder's parameters.

    For example, a layer's `qkv` holds `q_proj`, `k_proj` and `v_proj`, grouped by key-value head.

    Attributes:
        tensors: The tensors' shapes, by their names in the checkpoint.
        parts: Each tensor is cut into this many equal parts. The parameter holds the first part of
            each tensor, then the second part of each, and so on.
        seams: If the checkpoint has already concatenated several tensors into one, the rows at
            which to split that one first.
    """

    tensors: dict[str, tuple[int, ...]]
    parts: int = 1
    seams: tuple[int, ...] = ()

    def join(self, tensors: Sequence[np.ndarray]) -> np.ndarray:
        """Fuse the checkpoint's tensors into the parameter's values, for loading."""
        pieces = [x for tensor in tensors for x in np.split(tensor, self.seams)]
        return np.concatenate([x.reshape(self.parts, -1) for x in pieces], 1, dtype=np.float32)

    def split(self, joined: Any) -> dict[str, Any]:
        """Undo `join`, for a NumPy or a JAX array. Only rows move, so columns stay sharded."""
        xp, shapes = joined.__array_namespace__(), list(self.tensors.values())
        joined = joined.reshape(self.parts, -1, *shapes[0][1:])
        ends = self.seams or itertools.accumulate(shape[0] for shape in shapes[:-1])
        pieces = xp.split(joined, [rows // self.parts for rows in ends], 1)
        pieces = [x.reshape(-1, *x.shape[2:]) for x in pieces]
        if self.seams:
            pieces = [xp.concatenate(pieces)]
        return dict(zip(self.tensors, pieces, strict=True))


def name_of(c: Config, module: str) -> str:
    """What the checkpoint calls a module, within a layer."""
    return (_NAMES | dict(c.tensor_names))[module]


@functools.lru_cache(maxsize=16)
def _traced_shapes(config: Config) -> Any:
    def init() -> Any:
        return Decoder(config).init(jax.random.key(0), jnp.zeros((1, 2), jnp.int32))["params"]

    return jax.eval_shape(init)


def shapes(config: Config) -> dict[str, Any]:
    """The decoder's parameters as shapes, with no values. The tree is the caller's to change."""
    return dict(jax.tree.map(lambda x: x, _traced_shapes(config)))


def _in_attention(c: Config, path: str, shape: tuple[int, ...]) -> Source:
    (module, kind), owner = path.split("/"), name_of(c, "attention")
    if module != "qkv":
        return Source({f"{owner}.{'o_proj' if module == 'out' else module}.{kind}": shape})
    heads = {"q": c.heads * (2 if c.gated_attention else 1), "k": c.kv_heads, "v": c.kv_heads}
    tensors = {f"{owner}.{x}_proj.{kind}": (n * c.head_dim, *shape[3:]) for x, n in heads.items()}
    return Source(tensors, c.kv_heads)


def _in_delta_net(c: Config, d: DeltaLayer, path: str, shape: tuple[int, ...]) -> Source:
    """The source of a delta layer's parameter.

    The checkpoint stores all the queries, then all the keys, then all the values. The decoder
    groups them by key head.
    """
    keys, channels = d.key_heads * d.key_dim, d.key_heads * d.channels
    by_head, rates = (d.key_heads, (keys, 2 * keys)), (d.value_heads, c.width)
    source = {
        "delta_qkv/weight": Source({"in_proj_qkv.weight": (channels, c.width)}, *by_head),
        "convolution": Source({"conv1d.weight": (channels, 1, d.taps)}, *by_head),
        "delta_gate/weight": Source({"in_proj_z.weight": (d.value_heads * d.value_dim, c.width)}),
        "delta_rates/weight": Source({f"in_proj_{x}.weight": rates for x in "ba"}, d.key_heads),
        "decay_log_rate": Source({"A_log": shape}),
        "decay_bias": Source({"dt_bias": shape}),
        "delta_norm/weight": Source({"norm.weight": shape}),
        "out/weight": Source({"out_proj.weight": shape}),
    }[path]
    return _within(name_of(c, "delta"), source)


def _in_experts(c: Config, kind: str, shape: tuple[int, ...], packed: bool) -> Source:
    """The source of the experts' parameters. A `packed` checkpoint stacks all the experts."""
    if kind == "router":
        return Source({"mlp.gate.weight": shape})
    if packed:
        return Source({f"mlp.experts.{kind}_proj": (c.experts, math.prod(shape[1:-1]), shape[-1])})
    names = (f"mlp.experts.{e}.{x}_proj.weight" for e in range(c.experts) for x in kind.split("_"))
    return Source(dict.fromkeys(names, shape[-2:]))


def _in_layer(c: Config, stack: str, path: str, shape: tuple[int, ...], packed: bool) -> Source:
    module, _, kind = path.partition("/")
    if module in ("gate_up", "down"):
        names = (f"{name_of(c, 'mlp')}.{x}_proj.weight" for x in module.split("_"))
        return Source(dict.fromkeys(names, shape[-2:]))
    if module == "experts":
        return _in_experts(c, kind, shape, packed)
    if module.startswith(("attention_", "mlp_", "shared_")):
        return Source({f"{name_of(c, module)}.weight": shape})
    if stack == stacks.DELTA and (delta := delta_of(c)):
        return _in_delta_net(c, delta, path, shape)
    return _in_attention(c, path, shape)


def _within(owner: str, source: Source) -> Source:
    return source._replace(tensors={f"{owner}.{name}": x for name, x in source.tensors.items()})


def sources(
    c: Config, path: str, shape: tuple[int, ...], packed_experts: bool = False
) -> list[Source]:
    """The source of the parameter at `path`, or one for each layer if it is stacked."""
    if not stacks.is_stacked(path):
        names = {"embedding": "model.embed_tokens", "head": "lm_head", "norm/weight": "model.norm"}
        return [Source({f"{names[path]}.weight": shape})]
    stack, _, within = path.partition("/")
    source = _in_layer(c, stack, within, shape[1:], packed_experts)
    return [_within(f"model.layers.{i}", source) for i in stacks.numbers(c)[stack]]
