"""What a family reads from a checkpoint: the kinds of its layers, and the fields of a `Config`."""

import dataclasses
from typing import Literal, TypeAlias

from jaxrl_llm.models.rope import Rope


@dataclasses.dataclass(frozen=True)
class AttentionLayer:
    """A layer in which a token attends to earlier ones."""

    rope: Rope | None  # None if queries and keys are not rotated
    window: int | None = None  # a sliding window's tokens, the query's own included. None for all


@dataclasses.dataclass(frozen=True)
class DeltaLayer:
    """A gated delta layer: linear attention, which keeps a state of fixed size. See `delta.py`."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # how many tokens the causal convolution before it reads

    @property
    def values_per_key(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The features of one key head: its query, its key and the values that share that key."""
        return 2 * self.key_dim + self.values_per_key * self.value_dim


Kind: TypeAlias = AttentionLayer | DeltaLayer


def window_in_effect(window: int | None, longest: int) -> int | None:
    """A sliding `window`, or None if texts of up to `longest` tokens never outgrow it."""
    return window if window is not None and window < longest else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The sizes and switches of a decoder. `Config` describes each of them."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float = 1e-6
    rope: Rope = Rope()  # noqa: RUF009 (frozen)
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    tied: bool = True
    experts: int = 0
    active_experts: int = 0
    normalise_gates: bool = True
    shared_expert_width: int = 0
    pattern: tuple[Kind, ...] = ()
    rotated_share: float = 1.0
    query_scale: float | None = None
    gated_attention: bool = False
    norm_offset: float = 0.0
    output_norms: bool = False
    activation: Literal["silu", "gelu"] = "silu"
    embedding_scale: float = 1.0
    tensor_names: tuple[tuple[str, str], ...] = ()
