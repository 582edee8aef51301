"""Intervals that hold however long seeds are added, and the rule that says when to stop.

These are repeated confidence intervals with Pocock's boundary. The results are looked at only when
they have one of the numbers of seeds in `LOOKS`, and each look takes Student's interval at the same
strict level. That level is set for all the looks together, so it does not depend on the budget,
which can therefore be raised afterwards. `experiments/reliability/decisions.py` measures it.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import scipy

# Fewer than 8 seeds agree in sign by chance too often, which misleads when results have two peaks.
LOOKS = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_MISS_AT_ONE_LOOK = 0.005  # with normal differences, under 5% of comparisons miss at any look


def last_look(seeds: int) -> int:
    """The number of seeds at the last look that `seeds` reach, or 0 if they reach none."""
    return max((look for look in LOOKS if look <= seeds), default=0)


@dataclasses.dataclass(frozen=True)
class Rule:
    """How a comparison is decided. Its functions take numbers, or arrays of many comparisons.

    Attributes:
        methods: How many methods are compared. All their pairs share the 5% of false alarms.
        metric: What is compared. None means the sweep's default metric.
        margin: A gap that is too small to matter, or None if any gap matters.
    """

    methods: int = 2
    metric: str | None = None
    margin: float | None = None

    def multiplier(self, freedom: Any) -> Any:
        """How many standard errors an interval reaches to either side of the mean."""
        return -scipy.special.stdtrit(freedom, _MISS_AT_ONE_LOOK / math.comb(self.methods, 2) / 2)

    def interval(self, mean: Any, error: Any, freedom: Any) -> tuple[Any, Any]:
        half = error * self.multiplier(freedom)
        return mean - half, mean + half

    def detectable(self, error: Any, freedom: Any) -> Any:
        """The true gap for which this look's interval would exclude zero four times in five."""
        return error * (self.multiplier(freedom) + scipy.special.stdtrit(freedom, 0.8))

    def is_settled(self, low: Any, high: Any) -> Any:
        """Whether an interval names a winner, or lies within the margin."""
        return (low > 0) | (high < 0) | is_within(low, high, self.margin)


def is_within(low: Any, high: Any, margin: float | None) -> Any:
    """Whether every gap from `low` to `high` is smaller than the margin."""
    return np.maximum(-low, high) < (margin or 0)
