"""Each setting's mean over its seeds, with an interval: at the end, and as a curve."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxrl_llm.errors import require
from jaxrl_llm.evaluation.lane_table import HELD_OUT, LaneTable

_PREFERRED = ("held_out", "monitor/held_out")


class Band(NamedTuple):
    """A mean, and Student's 95% interval from `low` to `high`."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def default_metric(lanes: LaneTable) -> str:
    """What lanes are ranked by: any metric that `decide` used, a held-out score, or the reward."""
    preferred = (lanes.rule or {}).get("metric") or "", *_PREFERRED
    return next((name for name in preferred if lanes.has(name)), "reward")


def band(values: np.ndarray, diverged: np.ndarray) -> Band:
    """The band of `values`, whose last axis is the seeds.

    A lane that has no value is left out, unless it `diverged`. Then the mean has no value either,
    since that of the other lanes would flatter the setting. The interval needs two values.
    """
    known = np.isfinite(values)
    count, is_whole = known.sum(-1), ~(~known & diverged).any(-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.where(is_whole, np.where(known, values, 0).sum(-1, dtype=float) / count, np.nan)
        squares = np.where(known, values - mean[..., None], 0) ** 2
        error = np.sqrt(squares.sum(-1) / (count - 1) / count)
    half = np.where(
        count > 1, error * scipy.special.stdtrit(np.maximum(count - 1, 1), 0.975), np.nan
    )
    return Band(mean, mean - half, mean + half)


def _by_setting(lanes: LaneTable, values: np.ndarray) -> np.ndarray:
    """`[lanes, ...]` as `[settings, ..., seeds]`, with NaN where a setting has fewer seeds."""
    index = np.full((len(lanes.by_setting), max(len(x) for _, x in lanes.by_setting)), -1)
    for row, (_, seeds) in zip(index, lanes.by_setting, strict=True):
        row[: len(seeds)] = seeds
    padded = np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])
    return np.moveaxis(padded[index], 1, -1)


def finals(lanes: LaneTable, metric: str, share: float = 0.1) -> Band:
    """The band of each setting's final value."""
    diverged = _by_setting(lanes, lanes.diverged) == 1
    return band(_by_setting(lanes, lanes.final(metric, share)), diverged)


def counts(lanes: LaneTable) -> dict[str, list[int]]:
    """How many seeds each setting has, and how many of them diverged."""
    return {
        "diverged": [int(lanes.diverged[seeds].sum()) for _, seeds in lanes.by_setting],
        "seeds": [len(seeds) for _, seeds in lanes.by_setting],
    }


def curve_of(lanes: LaneTable, metric: str) -> str | None:
    """The name under which a metric has a curve, if it has one."""
    name = f"{HELD_OUT}reward" if metric == "held_out" else metric
    return name if name in lanes.metrics and lanes.metrics[name].ndim == 2 else None


def lane_curves(lanes: LaneTable, metric: str, points: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps, and each lane's values. More than `points` steps are averaged in blocks."""
    name = curve_of(lanes, metric)
    if name is None:
        lanes.values(metric)  # which explains a wrong name
    require(name, f"{metric} has no curve. Use plot_grid.")
    values = lanes.values(str(name))
    if str(name).startswith(HELD_OUT):
        return lanes.eval_steps, values
    if len(lanes.steps) <= points:
        return lanes.steps, values
    starts = np.arange(0, len(lanes.steps), math.ceil(len(lanes.steps) / points))

    def means(x: np.ndarray) -> Any:
        known = ~np.isnan(x)
        sums = np.add.reduceat(np.where(known, x, 0), starts, -1, float)
        return sums / np.add.reduceat(known, starts, -1, int)

    with np.errstate(invalid="ignore"):
        return means(lanes.steps), means(values)


def curves(lanes: LaneTable, metric: str, points: int = 100) -> tuple[np.ndarray, Band]:
    """The steps, and a band `[settings, steps]`, which is NaN where a setting has no value.

    A lane that stopped early keeps its last held-out score, since its policy no longer changes.
    A setting has a held-out point only where all its seeds do, so each is a mean of them all.
    """
    steps, values = lane_curves(lanes, metric, points)
    name, needed = str(curve_of(lanes, metric)), lanes.diverged
    if name.startswith(HELD_OUT):
        scored = np.isfinite(_by_setting(lanes, values)).any(-1)
        values = np.where(steps > lanes.last_steps[:, None], lanes.final(name)[:, None], values)
        needed = needed | np.isfinite(values).any(1)
    found = band(_by_setting(lanes, values), (_by_setting(lanes, needed) == 1)[:, None])
    if name.startswith(HELD_OUT):
        return steps, Band(*(np.where(scored, x, np.nan) for x in found))
    return steps, found


def best_setting(lanes: LaneTable, metric: str, share: float = 0.1) -> list[int]:
    """The lanes of the setting with the highest mean. There are none if no mean is finite."""
    means = finals(lanes, metric, share).mean
    return lanes.by_setting[int(np.nanargmax(means))][1] if np.isfinite(means).any() else []


def best_lane(lanes: LaneTable, metric: str, share: float = 0.1) -> int | None:
    """The best seed of the best setting. A lane that diverged comes after every other."""
    values = lanes.final(metric, share)
    scored = [i for i in best_setting(lanes, metric, share) if np.isfinite(values[i])]
    return max(scored, key=lambda i: (not lanes.diverged[i], values[i]), default=None)
