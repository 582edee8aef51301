"""Lay out small line charts, as coordinates from 0 to 100 for the report's template to draw."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_POINTS = 80


class Curve(NamedTuple):
    """One run's line, inside a band from `low` to `high`."""

    run: int
    steps: np.ndarray
    values: np.ndarray
    low: np.ndarray
    high: np.ndarray


def curve(run: int, steps: np.ndarray, values: np.ndarray, band: Any = None) -> Curve:
    """The finite values. Many are averaged in stretches, whose extremes make the band."""
    finite = np.isfinite(values)
    low, high = (values, values) if band is None else band
    steps, values, low, high = (x[finite] for x in (steps, values, low, high))
    starts = np.unique(np.arange(_POINTS) * len(values) // _POINTS)
    sizes = np.diff(starts, append=len(values))
    steps, values = (np.add.reduceat(x, starts) / sizes for x in (steps, values))
    return Curve(run, steps, values, np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts))


def _ticks(low: float, high: float, finest: float = 0) -> list[float]:
    """Two to six round numbers from `low` to `high`."""
    least = max((high - low) / 5.5, finest)
    unit = 10.0 ** math.floor(math.log10(least))
    gap = next(unit * k for k in (1, 2, 5, 10) if unit * k >= least)
    return [k * gap for k in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def chart(
    title: str,
    curves: Sequence[Curve],
    last_step: float,
    alongside: Sequence[Curve] = (),
    cut_bands: bool = False,
) -> dict[str, Any]:
    """The curves on axes from step 0 to `last_step`, which have room for those `alongside`.

    With `cut_bands`, a band so wide that it would flatten the lines runs off the chart.
    """
    scaled = (*curves, *alongside)
    every = np.concatenate([x for each in scaled for x in (each.values, each.low, each.high)])
    low, high = float(np.nanmin(every)), float(np.nanmax(every))
    lines = np.concatenate([each.values for each in scaled])
    if cut_bands and (span := float(np.ptp(lines))):
        low, high = max(low, lines.min() - span), min(high, lines.max() + span)
    margin = max(0.06 * (high - low), 1e-3 * abs(high)) if high > low else 0.1 * abs(high) or 1.0
    low, high, right = low - margin, high + margin, max(last_step, 1)

    def down(value: Any) -> Any:
        return 100 * (high - value) / (high - low)

    def points(steps: np.ndarray, values: np.ndarray) -> list[str]:
        pairs = zip((100 * steps / right).tolist(), down(values).clip(0, 100).tolist(), strict=True)
        return [f"{x:.1f},{y:.1f}" for x, y in pairs if math.isfinite(y)]

    def drawn(each: Curve) -> dict[str, Any]:
        band = []
        if (each.high > each.low).any():
            band = points(each.steps, each.low) + points(each.steps, each.high)[::-1]
        line = points(each.steps, each.values)
        return {"run": each.run, "line": line, "band": band, "last": each.values[-1]}

    return {
        "title": title,
        "curves": [drawn(each) for each in curves],
        "x": [(100 * tick / right, f"{tick:,.0f}") for tick in _ticks(0, right, max(1, right / 4))],
        "y": [(down(tick), f"{tick:.6g}") for tick in _ticks(low, high)],
    }
