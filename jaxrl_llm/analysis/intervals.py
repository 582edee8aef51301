"""Means with confidence intervals."""

import numpy as np
import xarray as xr
from scipy import stats


def over_seeds(values: xr.DataArray) -> xr.Dataset:
    """The `mean` over the `seed` axis, and Student's 95% interval from `low` to `high`.

    Values that are not finite are left out, and the interval needs two that are.
    """
    known = values.astype(float).where(np.isfinite(values))
    count = known.count("seed")
    mean = known.sum("seed") / count.where(count > 0)
    freedom = (count - 1).where(count > 1)
    error = (((known - mean) ** 2).sum("seed") / freedom / count) ** 0.5
    half = error * freedom.copy(data=stats.t.ppf(0.975, freedom))
    return xr.Dataset({"mean": mean, "low": mean - half, "high": mean + half})
