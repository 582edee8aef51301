"""Aggregations: a mask `[..., T]` in, each token's weight in the loss out.

Below, L is a response's length and N the number of responses with any tokens. With `axis_name`
the denominators span all devices, so the devices' losses and gradients are to be summed.
"""

from collections.abc import Callable
from typing import TypeAlias

from jax import Array

from jaxrl_llm._stats import Number, batch_sum, divide

Aggregation: TypeAlias = Callable[..., Array]


def _responses(mask: Array, axis_name: str | None) -> Array:
    return batch_sum(mask.any(-1), axis_name)


def token_mean(mask: Array, axis_name: str | None = None) -> Array:
    """`1 / sum(L)`: every token of the batch counts the same (DAPO)."""
    return divide(mask, batch_sum(mask, axis_name))


def seq_sum_token_mean(mask: Array) -> Array:
    """`1 / L`: DCPO's "only token mean"."""
    return divide(mask, mask.sum(-1, keepdims=True))


def seq_mean_token_mean(mask: Array, axis_name: str | None = None) -> Array:
    """`1 / (N L)`: every response counts the same (GRPO)."""
    return divide(seq_sum_token_mean(mask), _responses(mask, axis_name))


def seq_mean_token_sum(mask: Array, axis_name: str | None = None) -> Array:
    """`1 / N`: the plain policy gradient (BNPO)."""
    return divide(mask, _responses(mask, axis_name))


def seq_mean_token_sum_norm(
    mask: Array, norm_length: Number | None = None, axis_name: str | None = None
) -> Array:
    """`1 / (N norm_length)` (Dr. GRPO). The default is the generation limit, or T outside a run."""
    length = mask.shape[-1] if norm_length is None else norm_length
    return seq_mean_token_sum(mask, axis_name) / length
