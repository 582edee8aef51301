"""From graded completions to scores, each with a value for every problem and an interval."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.data import source_names
from jaxrl_llm.errors import require
from jaxrl_llm.evaluation import intervals

Row = Mapping[str, Any]
WHOLE = "all"  # stands for the problem, where a score is not a mean over problems


@dataclasses.dataclass(frozen=True)
class Score:
    """One score of an evaluation, such as `greedy` or `pass@8`.

    Attributes:
        mean: The mean over the problems.
        interval: The 95% confidence interval of the mean, as `(low, high)`. It is None if the
            reward is not binary and there is only one problem.
        by_problem: Each problem's value, by the problem's id.
    """

    mean: float
    interval: tuple[float, float] | None
    by_problem: dict[str, float] = dataclasses.field(repr=False)


def score(by_problem: Mapping[str, float], share: bool) -> Score:
    """Make a `Score` from each problem's value.

    If the values are a `share` from 0 to 1, the interval is Wilson's. Otherwise it is Student's,
    which needs at least two problems.
    """
    values, interval = np.array([*by_problem.values()], float), None
    if share:
        interval = intervals.wilson(values)
    elif len(values) > 1:
        interval = intervals.over_problems(values, np.ptp(values)).interval
    return Score(
        float(values.mean()), interval, dict(zip(by_problem, values.tolist(), strict=True))
    )


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, hold a right one."""
    require(1 <= k <= samples, f"pass@{k} needs k from 1 to the {samples} samples of a problem.")
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _majority(samples: Sequence[Row]) -> float:
    """The reward of the commonest answer, averaged over a tie. Samples without one abstain."""
    votes = collections.Counter(row["extracted"] for row in samples if row["extracted"] is not None)
    most = max(votes.values(), default=0)
    return float(np.mean([row["reward"] for row in samples if votes[row["extracted"]] == most]))


def grouped(rows: Sequence[Row], column: str) -> dict[str, list[Row]]:
    """Each problem's rows that have a value in `column`."""
    problems = collections.defaultdict(list)
    for row in rows:
        if row.get(column) is not None:
            problems[row["problem_id"]].append(row)
    return dict(problems)


def means(rows: Sequence[Row], column: str) -> dict[str, float]:
    """Each problem's mean of `column`, so that its samples together count once."""
    return {
        id: float(np.mean([x[column] for x in own])) for id, own in grouped(rows, column).items()
    }


def _with_every_reward(rows: Sequence[Row]) -> list[Row]:
    """The rows, with a reward for those that got none: 0, or the lowest reward if that is less.

    Leaving them out would let a model raise its score by writing what cannot be graded. If no row
    has a reward, there is nothing to score.
    """
    known = [row["reward"] for row in rows if row["reward"] is not None]
    worst = {"reward": min([0.0, *known]), "correct": False}
    return [{**row, **worst} if row["reward"] is None else row for row in rows if known]


def is_binary(rows: Sequence[Row]) -> bool:
    """Whether the graded rows' reward is always 0 or 1."""
    return any(row["correct"] is not None for row in rows)


def summarise(rows: Sequence[Row]) -> dict[str, Score]:
    """Every score that the rows' `reward` allows: those of the samples, then the greedy one."""
    binary = is_binary(rows)
    samples = _with_every_reward([row for row in rows if not row["greedy"]])
    values = {}
    if problems := grouped(samples, "reward"):
        count = min(map(len, problems.values()))
        values[f"avg@{count}"] = means(samples, "reward")
        for k in range(2, count + 1):
            if binary and (k == count or k.bit_count() == 1):
                values[f"pass@{k}"] = {
                    id: pass_at(k, sum(row["correct"] for row in own), len(own))
                    for id, own in problems.items()
                }
        if binary and count > 1 and "extracted" in samples[0]:
            values[f"majority@{count}"] = {id: _majority(own) for id, own in problems.items()}
    values["greedy"] = means(_with_every_reward([row for row in rows if row["greedy"]]), "reward")
    return {name: score(each, binary) for name, each in values.items() if each}


def sources_of(rows: Sequence[Row], problem_ids: Sequence[str]) -> dict[str, str]:
    """The source of each row's problem, or nothing unless there are several sources."""
    return dict(zip(problem_ids, source_names.of_rows(rows), strict=False))


def by_source(
    found: Mapping[str, Score], sources: Mapping[str, str], share: bool
) -> dict[str, Score]:
    """Each of the scores on each source's problems alone, as `source/NAME/SCORE`."""
    each = {}
    for source in dict.fromkeys(sources.values()):
        for name, whole in found.items():
            if own := {id: x for id, x in whole.by_problem.items() if sources.get(id) == source}:
                each[source_names.prefix(source) + name] = score(own, share)
    return each


def parts(rows: Sequence[Row], rewards: Sequence[str], monitors: Sequence[str]) -> dict[str, Score]:
    """A score for each of several rewards and for each monitor, on the problems that it graded."""
    named = [("objective", "rewards", name) for name in rewards if len(rewards) > 1]
    named += [("monitor", "monitors", name) for name in monitors]
    found = {}
    for prefix, column, name in named:
        own = [{"problem_id": x["problem_id"], "value": x[column].get(name)} for x in rows]
        if each := means(own, "value"):
            found[f"{prefix}/{name}"] = score(each, all(x["value"] in (0, 1, None) for x in own))
    return found
