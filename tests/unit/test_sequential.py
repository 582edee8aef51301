"""The rule by which `decide` stops: its false alarms and its seeds, in seeded simulations."""

import decisions
import pytest

from jaxrl_llm.evaluation.sequential import LOOKS, Rule

TRIALS = 2000


@pytest.mark.parametrize("draw", decisions.EQUAL.values(), ids=decisions.EQUAL)
def test_equal_methods_get_a_winner_at_most_one_time_in_twenty(draw):
    assert decisions.false_alarms(draw, TRIALS, LOOKS[-1]) <= 0.05
    assert decisions.false_alarms(draw, TRIALS, 64, methods=4) <= 0.05
    assert decisions.false_alarms(draw, TRIALS, 64, interval=decisions.student) > 0.1


@pytest.mark.parametrize("draw", [decisions.normal, decisions.skewed, decisions.two_peaks])
def test_a_clear_gap_takes_half_the_seeds_of_a_fixed_design_for_the_same_small_gap(draw):
    found = decisions.savings(draw, TRIALS, 64, gap=1.0)
    assert found["power (%)"] > 99
    assert found["--decide"] <= found["planned"] / 2


def test_a_clear_gap_takes_half_the_seeds_of_a_fixed_design_that_misses_it_as_rarely():
    taken = decisions.decided(decisions.drawn(decisions.normal, TRIALS, 64, 1.0), Rule()).seeds
    assert taken.mean() <= decisions.exactly_as_powerful(64, 1.0)[1] / 2


def test_a_gap_as_large_as_the_margin_is_rarely_called_smaller():
    found = decisions.margins(decisions.two_peaks, TRIALS, 64, 0.75)
    assert found["gap at the margin: within (%)"] <= 2.5
    assert found["no gap: within (%)"] > 95
