"""Tell a small number from a rounding error.

A float32 result is only as exact as the numbers that it was computed from. So what counts as
rounding is a share of *their* size, and no fixed threshold. A mean of 1e-9 over advantages of
size 1 is rounding. A learning rate of 1e-7 comes from nothing larger, and is not.
"""

import functools
import re
from collections.abc import Mapping

import numpy as np

SHARE = 1e-5  # about a hundred times the gap between two float32 numbers
_LOG_PROBS = 10.0  # nats, about the size of the logits from which a log-prob is computed


def _floor(name: str, metrics: Mapping[str, np.ndarray]) -> np.ndarray | float:
    """How far from 0 rounding may leave a metric whose terms cancel. It is 0 for any other."""

    def largest(*names: str) -> np.ndarray:
        sizes = (np.abs(metrics[x]) for x in names if x in metrics)
        return np.nan_to_num(functools.reduce(np.fmax, sizes, np.zeros(())), posinf=0)

    if name in ("loss", "advantage_mean", "advantage_std"):
        return SHARE * largest("advantage_min", "advantage_max", "advantage_std")
    if re.fullmatch(r"(source/[^/]*/)?kl_(sampler|reference|teacher)", name):
        return (SHARE * _LOG_PROBS) ** 2 / 2  # k3 is half the square of a small gap in log-probs
    if spread := re.fullmatch(r"(objective/.*)/std", name):
        return SHARE * largest(f"{spread[1]}/mean")
    if re.fullmatch(r"objective/.*/correlation(_with/.*)?|sas/drift", name):
        return SHARE  # in standard deviations
    return 0.0


def without_noise(metrics: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The metrics, with 0 for each value that is 0 up to rounding."""
    return {
        name: np.where(np.abs(values) <= _floor(name, metrics), 0.0, values)
        for name, values in metrics.items()
    }


def is_constant(values: np.ndarray) -> bool:
    return bool(np.allclose(values, values[0], rtol=SHARE, atol=0))
