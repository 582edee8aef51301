"""Grade the responses to an evaluation's problems, which are rows."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.data.conversations import problem_id
from jaxrl_llm.data.known_columns import columns_of
from jaxrl_llm.evaluation.scores import Row
from jaxrl_llm.rewards import calling, maths
from jaxrl_llm.rewards.final_answers import text_of
from jaxrl_llm.rewards.grading import Completion, Grader, arguments
from jaxrl_llm.text.prompts import written_tag
from jaxrl_llm.text.think_tags import OPEN

if TYPE_CHECKING:
    from jaxrl_llm.rollout import Rollout
    from jaxrl_llm.tasks.encoded import Encoded

GRADES = ("reward", "rewards", "monitors", "correct", "extracted", "win")
SCORES = "_scores"
"""A row's entry for its rewards' and monitors' scores, if it was graded as it was made."""
_SHOWN = "_graded"  # a row's entry for the text and the ids that rewards get, if not the whole
_OWN = ("problem_id", "completion", "greedy", *GRADES)


def set_aside(row: Row, names: Sequence[str]) -> dict[str, Any]:
    """Rename the data's columns that have one of our `names`. Rewards still get the old names."""
    return {f"data_{name}" if name in names else name: value for name, value in row.items()}


def rows_of(
    data: "Encoded", rollout: "Rollout", greedy: bool, answers_only: bool = False
) -> list[dict[str, Any]]:
    """A row for each response, with the columns of its problem."""
    columns, rows = arguments(data.completions(rollout)), []
    for values in zip(*columns.values(), strict=True):
        row = set_aside(dict(zip(columns, values, strict=True)), _OWN)
        prompt, text = row.pop("prompts"), text_of(row.pop("completions"))
        own = {"problem_id": problem_id(prompt), "prompt": prompt, "completion": text}
        rows.append(own | {"greedy": greedy} | row)
    if answers_only and data.has_traces:
        for row, bare in zip(rows, data.completions(rollout, True), strict=True):
            row[_SHOWN] = {"completion": bare.reply, "completion_ids": bare.ids}
    return rows


def _text(row: Row, made_elsewhere: bool) -> str:
    """A row's whole completion. Ours already have the tag of a trace that the prompt began."""
    text: str = row["completion"]
    is_inside = made_elsewhere and row.get("prompt") and written_tag(row["prompt"]) == OPEN
    return f"{OPEN}\n{text}" if is_inside and not text.lstrip().startswith(OPEN) else text


def _completion(row: Row, names: Mapping[str, str], made_elsewhere: bool) -> Completion:
    """A row as the rewards see it. `names` says which entry holds each of the data's columns."""
    row = {**row, "completion": _text(row, made_elsewhere), **row.get(_SHOWN, {})}
    return Completion(
        columns={name: row.get(entry) for name, entry in names.items()},
        prompt=row.get("prompt", ""),
        reply=row["completion"],
        ids=row.get("completion_ids"),
        finished=row.get("finished") is not False,
    )


def _on_all_hosts(
    grader: Grader, function: Callable[[Sequence[Row]], Sequence[Any]], rows: Sequence[Row]
) -> list[Any]:
    """`function`'s result for each of the rows, of which each host takes a share.

    A host with no share repeats a row, since a reward model on the mesh needs them all.
    """
    mine = [rows[i] for i in hosts.own_places(len(rows)).tolist()]
    by_host = grader.on_each_host(lambda: function(mine or rows[:1])[: len(mine)])
    return [x for each in by_host for x in each]


def _totals(rows: Sequence[Row], rewards: np.ndarray) -> list[float | None]:
    """The sum of each row's `rewards` `[rows, K]`, or None if it has none.

    This is `advantages.total`, with the responses to one problem as the group. A missing reward
    counts with its mean over the group, or with 0 if it applies to none of the group.
    """
    groups, known = collections.defaultdict(list), ~np.isnan(rewards)
    for i, row in enumerate(rows):
        groups[row.get("problem_id"), row["greedy"]].append(i)
    filled = np.nan_to_num(rewards)
    for group in groups.values():
        mean = filled[group].sum(0) / np.maximum(known[group].sum(0), 1)
        filled[group] = np.where(known[group], filled[group], mean)
    return [float(x.sum()) if has.any() else None for x, has in zip(filled, known, strict=True)]


def gradable(rows: Sequence[Row], rewards: Sequence[calling.RewardFunction]) -> list[Row]:
    """The graded rows, without those on which no response could earn a reward, with no gold."""
    only_golds = rewards and all(map(calling.needs_gold, rewards))
    lacks_gold = (only_golds and row.get("answer") in (None, "") for row in rows)
    return [x for x, lacks in zip(rows, lacks_gold, strict=True) if x["rewards"] or not lacks]


def _by_name(names: Sequence[str], scores: np.ndarray) -> dict[str, float]:
    return {name: x for name, x in zip(names, scores.tolist(), strict=True) if not np.isnan(x)}


def graded(
    rows: Sequence[Row],
    grader: Grader,
    batch: int,
    done: Callable[[int], None] = lambda count: None,
    made_elsewhere: bool = False,
) -> list[dict[str, Any]]:
    """Grade the rows, and add `rewards`, `reward`, `correct` and any `monitors` to each.

    `rewards` holds the scores by name, and `reward` is their sum as training takes it. `correct` is
    set only if no row has more than one reward, and that is always 0 or 1. Each host grades `batch`
    rows at a time.
    """
    rewards, monitors, functions = grader.rewards, grader.monitors, grader.functions
    columns = columns_of(rows)
    names = {name: name for name in columns if name not in (*_OWN, _SHOWN)}
    names |= {name: f"data_{name}" for name in _OWN if f"data_{name}" in columns}

    def scored(part: Sequence[Row]) -> Any:
        if SCORES in columns:  # those that an earlier release saved have no monitors
            return [[*x[SCORES], *[None] * len(monitors)][: len(functions)] for x in part]
        return grader.grade([_completion(x, names, made_elsewhere) for x in part]).scores.tolist()

    found: list[list[float]] = []
    at_once = batch * hosts.count()
    for start in range(0, len(rows), at_once):
        found += _on_all_hosts(grader, scored, rows[start : start + at_once])
        done(len(found))
    every = np.array(found, float).reshape(len(rows), len(functions))
    scores, watched = np.split(every, [len(rewards)], 1)
    known, totals = ~np.isnan(scores), _totals(rows, scores)
    binary = (known.sum(1) <= 1).all() and {*scores[known], *totals} <= {0, 1, None}
    reward_names, monitor_names, result = calling.names_of(rewards), calling.names_of(monitors), []
    for row, total, own, others in zip(rows, totals, scores, watched, strict=True):
        hidden = (calling.ORIGINAL, calling.RAW, SCORES, _SHOWN)
        shown = {name: x for name, x in row.items() if name not in hidden}
        shown["correct"] = bool(total) if binary and total is not None else None
        shown |= {"reward": total, "rewards": _by_name(reward_names, own)}
        result.append(shown | ({"monitors": _by_name(monitor_names, others)} if monitors else {}))
    if binary and known.any() and "answer" in columns:
        samples = [row for row in result if not row["greedy"]]

        def extracted(part: Sequence[Row]) -> Sequence[Any]:
            return maths.extract([_text(row, made_elsewhere) for row in part])

        for row, answer in zip(samples, _on_all_hosts(grader, extracted, samples), strict=True):
            row["extracted"] = answer
    return result
