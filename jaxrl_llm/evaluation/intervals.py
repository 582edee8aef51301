"""Means with confidence intervals."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # `special.stdtrit` is Student's quantile, and `scipy.stats` is slow to import

_Z = statistics.NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """A mean, its standard error and that error's degrees of freedom."""

    mean: float
    error: float
    freedom: float

    @property
    def interval(self) -> tuple[float, float]:
        half = self.error * float(scipy.special.stdtrit(self.freedom, 0.975))
        return self.mean - half, self.mean + half

    @property
    def detectable(self) -> float:
        """The true mean for which the interval would exclude zero four times in five."""
        return self.error * float(scipy.special.stdtrit(self.freedom, [0.975, 0.8]).sum())


def wilson(shares: np.ndarray) -> tuple[float, float]:
    """Return Wilson's 95% interval for the mean of scores from 0 to 1, one for each problem.

    Fractional scores vary less than 0-or-1 outcomes with the same mean, so the number of problems
    is scaled up by the ratio of the two variances. A quarter is added to both sums of squares,
    which keeps that ratio finite when every score is the same.
    """
    count, mean = len(shares), shares.mean()
    effective = count * (count * mean * (1 - mean) + 0.25) / (count * shares.var() + 0.25)
    pull = _Z**2 / effective
    half = np.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    low, high = (mean + pull / 2 + np.array([-half, half])) / (1 + pull)
    return float(np.clip(low, 0, mean)), float(np.clip(high, mean, 1))


def _unseen(values: np.ndarray, reach: float) -> float:
    """Return a squared deviation that allows for a rare value which the sample may have missed.

    It matters when most values are equal. The rare value is taken to lie `reach` away.
    """
    unusual = len(values) - np.unique(values.round(9), return_counts=True)[1].max()
    return float((_Z * (reach or 1)) ** 2 / (1 + unusual) ** 2)


def over_problems(values: np.ndarray, reach: float) -> Estimate:
    """Estimate a mean over problems as Student would, with one extra squared deviation.

    The extra term widens the interval when only a few problems differ from the rest, which is weak
    evidence. `reach` is the range of the underlying scores, since `values` may be their
    differences.
    """
    count, squares = len(values), (values - values.mean()) ** 2
    total = squares.sum() + max(squares.max(), _unseen(values, reach))
    return Estimate(float(values.mean()), float(np.sqrt(total / count / (count - 1))), count - 1)


def over_seeds_and_problems(terms: Sequence[np.ndarray], reach: float) -> Estimate:
    """The sum of the means of `[seeds, problems]` tables that share problems but not seeds.

    With one problem this is Student's estimate for one table and Welch's for two. More problems
    add the variance over problems that is common to all seeds.
    """
    by_problem = np.sum([table.mean(0) for table in terms], 0)
    problems, seeded = len(by_problem), [table for table in terms if len(table) > 1]
    variances = np.array([table.mean(1).var(ddof=1) / len(table) for table in seeded])
    freedoms, common = np.array([len(table) - 1 for table in seeded]), 0.0
    if problems > 1:
        residuals = [table - table.mean(0) - table.mean(1)[:, None] for table in seeded]
        counted = sum(x.var() / (len(x) - 1) / (problems - 1) for x in residuals)
        common = max(0, over_problems(by_problem, reach).error ** 2 - counted)
    total = variances.sum() + common
    if total <= (1e-9 * (reach or 1)) ** 2:
        return over_problems(np.full(freedoms.min() + 1, by_problem.mean()), reach)
    # The reciprocals of the seeds' and the problems' freedoms are weighted by their variances.
    doubt = (variances**2 / freedoms).sum() / (variances.sum() or 1) + common / max(problems - 1, 1)
    return Estimate(float(by_problem.mean()), float(np.sqrt(total)), float(total / doubt))


class Controlled(NamedTuple):
    """A length-controlled win `rate` and its 95% sandwich `interval`.

    `by_prompt` is the rate plus each prompt's influence on it, scaled so that the rate is their
    mean and varies over samples of prompts as a mean of them would. They may lie outside 0 to 1.
    """

    rate: float
    interval: tuple[float, float]
    by_prompt: np.ndarray


def at_equal_length(wins: np.ndarray, longer: np.ndarray) -> Controlled:
    """Fit `logit(win) = a + b tanh(longer / std)`, for the win rate `sigmoid(a)`.

    A light win and loss at each extreme of length keep the fit finite when length decides all.
    """
    lengths = np.append(np.tanh(longer / (longer.std() or 1)), [-1, -1, 1, 1])
    x, y = np.stack([np.ones_like(lengths), lengths], 1), np.append(wins, [0, 1, 0, 1])
    weights = np.append(np.ones(len(wins)), [0.25] * 4)

    def residuals(fit: np.ndarray) -> np.ndarray:
        return np.asarray(weights * (y - scipy.special.expit(x @ fit)))

    def curvature(fit: np.ndarray) -> np.ndarray:
        return np.asarray(
            x.T * weights * scipy.special.expit(x @ fit) * scipy.special.expit(-x @ fit) @ x
        )

    fit = scipy.optimize.root(lambda fit: -residuals(fit) @ x, np.zeros(2), jac=curvature).x
    influence = residuals(fit) * np.linalg.solve(curvature(fit), x.T)[0]
    half = _Z * np.sqrt((influence**2 / weights).sum())
    low, rate, high = scipy.special.expit(fit[0] + np.array([-half, 0, half])).tolist()
    on_rate = rate * (1 - rate) * influence[: len(wins)]
    return Controlled(rate, (low, high), rate + len(wins) * (on_rate - on_rate.mean()))
