"""How often `sweep --decide` is wrong, and how many seeds it needs, in simulation.

A trial draws each method's result on every seed, and applies the rule of `--decide` to them at each
look. Gaps and margins are in standard deviations of the difference on one seed.
"""

import argparse
import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from jaxrl_llm.evaluation.sequential import LOOKS, Rule, is_within


def normal(rng, shape):
    return rng.normal(size=shape)


def skewed(rng, shape):
    """Most runs end near the top, and some far below it."""
    return -rng.lognormal(size=shape)


def two_peaks(rng, shape, share=0.5):
    """A run either learns the task or does not."""
    return (rng.random(shape) < share) + 0.03 * rng.normal(size=shape)


def rare_collapse(rng, shape):
    return two_peaks(rng, shape, 0.9)


def heavy_tails(rng, shape):
    return rng.standard_t(3, shape)


def accuracy(rng, shape):
    """The share of 20 problems that a run solves, which often ties."""
    return rng.binomial(20, 0.8, shape) / 20


def shared_luck(rng, shape):
    """Two peaks, where the seed mostly decides on which both methods end."""
    luck = rng.normal(size=shape[1:]) + 0.3 * rng.normal(size=shape)
    return (luck > 0) + 0.03 * rng.normal(size=shape)


def opposite_luck(rng, shape):
    """Two peaks, where each seed favours one method alone. The difference then has two peaks."""
    favoured = rng.integers(shape[0], size=shape[1:]) == np.arange(shape[0])[:, None, None]
    return favoured + 0.03 * rng.normal(size=shape)


def against_normal(draw, mean, deviation):
    """Methods with one mean and different shapes: the first is normal, and the others `draw`."""

    def both(rng, shape):
        first = mean + deviation * rng.normal(size=(1, *shape[1:]))
        return np.concatenate([first, draw(rng, (shape[0] - 1, *shape[1:]))])

    return both


EQUAL = {
    "normal": normal,
    "skewed": skewed,
    "two peaks": two_peaks,
    "1 run in 10 collapses": rare_collapse,
    "heavy tails": heavy_tails,
    "accuracy on 20 problems": accuracy,
    "two peaks, shared luck": shared_luck,
    "two peaks, opposite luck": opposite_luck,
}
EQUAL_MEANS = {
    "two peaks against normal, same spread": against_normal(two_peaks, 0.5, 0.5),
    "skewed against normal, same spread": against_normal(skewed, -np.exp(0.5), 2.16),
    "1 in 10 collapses against normal, same spread": against_normal(rare_collapse, 0.9, 0.3),
    "skewed against a constant": against_normal(skewed, -np.exp(0.5), 0),
    "1 in 10 collapses against a steady method": against_normal(rare_collapse, 0.9, 0.03),
}


class Outcomes(NamedTuple):
    """For each trial, at the look where it stopped."""

    seeds: np.ndarray
    winner: np.ndarray  # whether any method was found higher than any other
    last_wins: np.ndarray  # whether the last method was found higher than the first
    within: np.ndarray  # whether those two were found to be within the margin


def decided(results, rule, interval=None):
    """Apply the rule to results `[methods, trials, seeds]`, whose seeds are the budget."""
    methods, trials, budget = results.shape
    a, b = np.transpose([*itertools.combinations(range(methods), 2)])
    gaps, going = results[b] - results[a], np.ones(trials, bool)
    outcomes = Outcomes(np.zeros(trials, int), *np.zeros((3, trials), bool))
    for n in (look for look in LOOKS if look <= budget):
        seen = gaps[..., :n]
        low, high = (interval or rule.interval)(seen.mean(-1), stats.sem(seen, -1), n - 1)
        within = is_within(low, high, rule.margin)[methods - 2]
        now = np.full(trials, n), ((low > 0) | (high < 0)).any(0), low[methods - 2] > 0, within
        for kept, new in zip(outcomes, now, strict=True):
            kept[going] = new[going]
        leader = results[..., :n].mean(-1).argmax(0)
        has_leader = (a[:, None] == leader) | (b[:, None] == leader)
        going &= (has_leader & ~rule.is_settled(low, high)).any(0)
    return outcomes


def student(mean, error, freedom):
    """The interval of a fixed design."""
    half = error * stats.t.ppf(0.975, freedom)
    return mean - half, mean + half


def drawn(draw, trials, seeds, gap=0.0, methods=2):
    """Results in which the difference on one seed has deviation 1, and the last is `gap` higher."""
    rng = np.random.default_rng(0)
    results = draw(rng, (methods, trials, seeds))
    results /= np.std(results[-1] - results[0])
    results[-1] += gap
    return results


def false_alarms(draw, trials, budget, methods=2, interval=None):
    results = drawn(draw, trials, budget, methods=methods)
    return decided(results, Rule(methods), interval).winner.mean()


def fixed_seeds(draw, trials, gap, power, most=256):
    """The fewest seeds with which one paired t-test at 5% finds `gap` in that share of trials."""
    gaps = np.diff(drawn(draw, trials, most, gap), axis=0)[0]
    n = np.arange(2, most + 1)
    mean, squares = gaps.cumsum(-1)[:, 1:] / n, (gaps**2).cumsum(-1)[:, 1:] / n
    low, _ = student(mean, np.sqrt(np.maximum(squares - mean**2, 0) / (n - 1)), n - 1)
    return int(n[(low > 0).mean(0) >= power][0])


def savings(draw, trials, budget, gap):
    """The mean seeds that the rule takes at a gap, and the seeds of three fixed designs.

    `planned` has the rule's power at the small gap that this budget finds four times in five. The
    other two are sized for the true gap, which nobody knows beforehand. `same power` finds it as
    often as the rule does, or in 99.9% of the trials if that is less, since more cannot be measured
    here. `80% power` finds it four times in five.
    """
    equal = drawn(draw, trials, budget)

    def at(gap):
        return decided(equal + np.array([0, gap])[:, None, None], Rule())

    small = next(x for x in np.arange(0.2, 2, 0.01) if at(x).last_wins.mean() >= 0.8)
    power = at(gap).last_wins.mean()
    return {
        "power (%)": 100 * power,
        "--decide": at(gap).seeds.mean(),
        "small gap": small,
        "planned": fixed_seeds(draw, trials, small, at(small).last_wins.mean()),
        "same power": fixed_seeds(draw, trials, gap, min(power, 0.999)),
        "80% power": fixed_seeds(draw, trials, gap, 0.8),
    }


def exactly_as_powerful(budget, gap):
    """For normal results: the rule's chance to miss `gap` is at most that of its last look alone.

    Returns that chance, and the seeds with which a fixed design misses as rarely.
    """
    miss = stats.nct.cdf(Rule().multiplier(budget - 1), budget - 1, gap * np.sqrt(budget))
    n = np.arange(2, budget + 1)
    misses = stats.nct.cdf(stats.t.ppf(0.975, n - 1), n - 1, gap * np.sqrt(n))
    return miss, int(n[misses <= miss][0])


def margins(draw, trials, budget, margin):
    equal, apart = (
        decided(drawn(draw, trials, budget, gap), Rule(margin=margin)) for gap in (0, margin)
    )
    return {
        "no gap: within (%)": 100 * equal.within.mean(),
        "no gap: seeds": equal.seeds.mean(),
        "gap at the margin: within (%)": 100 * apart.within.mean(),
    }


def show(title, rows):
    print(f"\n{title}\n{pd.DataFrame(rows).T.round(2).to_string()}")


def main(trials):
    def alarms(draw):
        shares = {f"budget {n}": false_alarms(draw, trials, n) for n in (32, 64, LOOKS[-1])}
        shares["4 methods, 64"] = false_alarms(draw, trials, 64, methods=4)
        shares["95% at each look, 64"] = false_alarms(draw, trials, 64, interval=student)
        return {name: 100 * x for name, x in shares.items()}

    show("Winners named (%) among equal methods", {k: alarms(x) for k, x in EQUAL.items()})
    show("The same for equal means alone", {k: alarms(x) for k, x in EQUAL_MEANS.items()})
    for budget, gap in ((64, 0.75), (64, 1.0), (64, 1.5), (32, 1.0)):
        rows = {k: savings(x, trials, budget, gap) for k, x in EQUAL.items()}
        show(f"Seeds at a gap of {gap}, with a budget of {budget}", rows)
        miss, seeds = exactly_as_powerful(budget, gap)
        print(f"Normal results: it misses at most {miss:.1g}, as do {seeds} fixed seeds.")
    rows = {k: margins(x, trials, 64, 0.75) for k, x in EQUAL.items()}
    show("A margin of 0.75, with a budget of 64", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    main(parser.parse_args().trials)
