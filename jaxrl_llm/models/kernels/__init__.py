"""Kernels for GPUs and TPUs, each of which replaces a piece of plain JAX.

A policy's `attention` setting chooses a whole column of this table.

| For | "plain" | "cudnn", on a GPU | "splash", on a TPU |
|-|-|-|-|
| Attention on a packed row | `blockwise.py` | `cudnn.py` | `splash.py` |
| Attention while decoding | `cache.py` | `paged.py` | `paged.py` |
| The experts' products | `grouped.py` | `triton_products.py` | `megablox.py` |

`choice.py` picks the kernels, and `platforms.py` imports them. Before a kernel's first use on a
real device, `trials.py` compares it with plain JAX, which is used in its place if the two disagree.
"""
