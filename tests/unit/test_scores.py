"""Scores cover every problem, and the best checkpoint is chosen on scores that can be compared."""

import numpy as np
import pytest

from jaxrl_llm import evaluate_completions
from jaxrl_llm.data.conversations import problem_id
from jaxrl_llm.evaluation import wins
from jaxrl_llm.evaluation.runs import build
from jaxrl_llm.storage.best import best_step


def given(completions, value):
    return value


def scored(values):
    rows = [{"prompt": f"Q{i}", "completion": "A", "value": x} for i, x in enumerate(values)]
    return evaluate_completions(rows, [given], progress=False)


def test_a_completion_without_a_reward_counts_as_the_worst():
    result = scored([1] + [None] * 11)
    assert (result.problems, result.accuracy) == (12, pytest.approx(1 / 12))
    assert scored([-1, -3, None]).scores["avg@1"].mean == pytest.approx(-7 / 3)
    assert scored([0.5, 0.7, None]).scores["avg@1"].mean == pytest.approx(0.4)
    assert scored([None, None]).scores == {}


def test_problems_with_one_text_and_other_golds_count_apart_also_when_graded_again():
    golds = ["1", "2", "3", "4", "1"]
    rows = [{"prompt": "Name it.", "completion": "It is 1.", "answer": x} for x in golds]
    result = evaluate_completions(rows, progress=False)
    assert (result.problems, result.accuracy) == (4, 0.25)
    again = evaluate_completions(result.rows, progress=False)
    assert again.scores["avg@1"].by_problem == result.scores["avg@1"].by_problem


def line(step, values, ungraded=0):
    """A held-out evaluation, in which `ungraded` more problems got no reward."""
    values = [*values, *[min(0, *values)] * ungraded]
    own = {"reward": np.mean(values), "by_problem": {"greedy": dict(enumerate(values))}}
    return own | {"step": step, "problems": len(values), "ungraded": ungraded}


def test_the_start_is_best_until_a_step_beats_it():
    lines = [line(0, [1, 0]), line(1, [0, 0]), line(2, [0, 1]), line(3, [1, 1])]
    assert [best_step(lines[:n], range(4), None) for n in (2, 3, 4)] == [0, 0, 3]


def test_an_evaluation_does_not_win_by_grading_only_its_easy_problems():
    lines = [line(1, [-0.1, -0.5, -1]), line(2, [-0.1], ungraded=2)]
    assert best_step(lines, [1, 2], None) == 1


def test_scores_from_before_a_reward_was_edited_stop_competing():
    lines = [line(1, [9]), line(2, [8]), line(3, [1]), line(4, [2])]
    assert [best_step(lines[:n], range(5), 2) for n in (2, 3, 4)] == [1, 3, 4]


def test_a_sweeps_mean_keeps_a_diverged_lane_and_skips_a_step_without_a_value():
    reward = np.ones((2, 2, 20))
    reward[0, 0, -1] = reward[1, 0, -1] = np.nan
    reward[:, 1] = 3
    arrays = {"reward": reward.reshape(4, 20), "diverged": np.array([0, 0, 1, 0])}
    places = [{"lr": lr, "seed": seed} for lr in (0.1, 1.0) for seed in (0, 1)]
    summary = build(places, arrays, {}).summary()
    np.testing.assert_array_equal(summary["mean"], [2, np.nan])
    assert summary["diverged"].tolist() == [0, 1]


def test_a_response_without_a_verdict_loses():
    rows = [{"problem_id": i, "prompt": "Q", "completion": "A" * i, "win": 1} for i in range(4)]
    rows[3]["win"] = None
    assert wins.win_rates(rows, {problem_id("Q"): "B"})["win_rate"].mean == 0.75
