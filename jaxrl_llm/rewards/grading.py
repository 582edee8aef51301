"""Grade decoded responses with several reward functions."""

import collections
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from jaxrl_llm.rewards import calling
from jaxrl_llm.rewards.calling import RewardFunction

Lists: TypeAlias = dict[tuple[int, int], Any]
"""Rewards by token or by span, by the numbers of their completion and their function."""


def _hooks(log: dict[str, Any], state: SimpleNamespace) -> dict[str, Any]:
    seen: dict[str, list[float]] = collections.defaultdict(list)

    def log_metric(name: str, value: float) -> None:
        if np.isfinite(float(value)):
            seen[name].append(float(value))
            log[name] = sum(seen[name]) / len(seen[name])

    def log_count(name: str, value: int) -> None:
        log[name] = log.get(name, 0) + int(value)

    def log_extra(column: str, values: Sequence[Any]) -> None:
        log.setdefault(f"extra/{column}", []).extend(values)

    loggers = {"log_metric": log_metric, "log_count": log_count, "log_extra": log_extra}
    return loggers | {"trainer_state": state}


def grade(
    functions: Sequence[RewardFunction],
    responses: dict[str, list[Any]],
    shape: tuple[int, ...],
    log: dict[str, Any] | None = None,
    step: int = 0,
    steps: int = 1,
    lists: Lists | None = None,
    more_groups: bool = False,
) -> np.ndarray:
    """Each function's scores for decoded responses, as `[*shape, len(functions)]`.

    `log` receives this call's mean of each `log_metric`, a running total of each `log_count`,
    and under `extra/NAME` the list that `log_extra` extends. `step` counts the finished steps.
    A reward by token or by span counts with its sum, and goes to `lists` as it was given.
    `more_groups` says that the rest of the batch will follow in another call.
    """
    state = SimpleNamespace(global_step=step, max_steps=steps, more_groups=more_groups)
    hooks = _hooks({} if log is None else log, state)
    scores = []
    for k, function in enumerate(functions):
        own: dict[int, Any] = {}
        scores.append(calling.call(function, responses, hooks, own))
        if lists is not None:
            lists |= {(i, k): given for i, given in own.items()}
    return np.array(scores, np.float32).T.reshape(*shape, len(functions))


def mean_score(scores: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """The mean along `axis` of the scores that are not missing, and NaN where all are."""
    count = (~np.isnan(scores)).sum(axis)
    return np.where(count > 0, np.nansum(scores, axis) / np.maximum(count, 1), np.nan)
