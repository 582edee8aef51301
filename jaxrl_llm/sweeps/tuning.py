"""`tune`: find each method's best values in a grid, and whether the grid was wide enough."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrl_llm.errors import require
from jaxrl_llm.evaluation import over_seeds
from jaxrl_llm.evaluation.runs import Runs, lanes_of
from jaxrl_llm.policies import Policy
from jaxrl_llm.settings import TUNING_SEEDS
from jaxrl_llm.storage.lane_names import name_of
from jaxrl_llm.sweeps.grid import Axes, Recipes
from jaxrl_llm.sweeps.sweep import sweep
from jaxrl_llm.tasks import DeviceTask, TextTask


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The result of `tune`: each method's best values. Print it to see them, with any warnings.

    Attributes:
        runs: The sweep that they were chosen from. Its scores at those values are too high on
            average, since they were chosen for them, so report the scores of other seeds.
        metric: What the values were chosen by.
        best: For each method's name, its best value on each of its axes.
        warnings: A sentence for each best value that is the lowest or the highest that was tried,
            since a wider grid may hold a better one, and for each method whose settings all tie.
    """

    runs: Runs
    metric: str
    best: dict[str, dict[str, Any]]
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, runs: Runs, metric: str | None = None, share: float = 0.1) -> "Tuning":
        """Choose each method's best values from a sweep that has already run.

        Args:
            runs: The sweep, or the part of it to choose from, such as some of its seeds.
            metric: The metric whose mean over the seeds should be highest. None means the sweep's
                `default_metric`.
            share: The fraction of the steps, at the end of each lane, to average over.

        Returns:
            The best values, and a warning for each that is at the edge of the grid.

        Raises:
            InputError: If there is no such metric, or a method has no finite mean of it.
        """
        metric, lanes = metric or runs.default_metric, lanes_of(runs)
        methods = [row.of_method.get("method", "the method") for row in lanes.rows]
        best, warnings = {}, []
        for method in dict.fromkeys(methods):
            own = lanes.take([i for i, name in enumerate(methods) if name == method])
            found = over_seeds.best_setting(own, metric, share)
            require(
                found,
                f"{method} has no finite mean of {metric} anywhere in the grid. Try smaller "
                "values if it diverged, or choose a metric that every method logs.",
            )
            place = own.rows[found[0]].place
            best[method] = {k: x for k, x in place.items() if k not in ("method", "seed")}
            means = over_seeds.finals(own, metric, share).mean
            if len(means) > 1 and (means == means[0]).all():
                warnings.append(
                    f"{method} has a mean {metric} of {means[0]:g} everywhere in the grid, so its "
                    "first values were taken. Try more steps, other values or another metric."
                )
                continue
            for axis, value in best[method].items():
                if edge := _edge(value, own.axes[axis]):
                    warnings.append(
                        f"The best {axis} for {method}, {value:g}, is at the edge of the grid. "
                        f"A {edge} one may be better."
                    )
        return cls(runs, metric, best, tuple(warnings))

    def __str__(self) -> str:
        seeds = len(self.runs.axes["seed"])
        lines = [f"Tuned by {self.metric} on {seeds} seed{'s' * (seeds > 1)}:"]
        lines += [f"  {method}: {_shown(place)}" for method, place in self.best.items()]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def _shown(place: Mapping[str, Any]) -> str:
    return name_of(place) if place else "nothing to tune"


def _edge(best: Any, tried: Sequence[Any]) -> str | None:
    """Which way the grid could grow past `best`. Zero switches a setting off, so it is no edge."""
    if len(tried) < 2 or any(type(x) not in (int, float) for x in tried) or best == 0:
        return None
    return "lower" if best == min(tried) else "higher" if best == max(tried) else None


def tune(
    method: Recipes,
    policy: Policy,
    task: TextTask | DeviceTask,
    *,
    grid: Axes,
    seeds: int | Iterable[int] = TUNING_SEEDS,
    metric: str | None = None,
    **keywords: Any,
) -> Tuning:
    """Sweep a grid, and choose for each method the values with the highest mean over the seeds.

    ```python
    from jaxrl_llm import tasks, tune

    task = tasks.questions()
    tuning = tune(["grpo", "rloo"], task.policy(), task, steps=50, grid={"lr": [0.01, 0.1, 1]})
    print(tuning.best["grpo"]["lr"], tuning.warnings)
    ```

    Args:
        method: One method or several, as in `sweep`.
        policy: The policy that every lane starts from.
        task: The prompts and their rewards, from `jaxrl_llm.tasks`.
        grid: The values to try, as in `sweep`.
        seeds: The number of seeds for each setting, or a list of the seeds themselves.
        metric: What to maximise. None means the held-out score if there is one, or else the reward.
        **keywords: The other keywords of `sweep`, such as `steps` and `out`.

    Returns:
        A `Tuning` with the best values, the sweep, and a warning for each at the edge of the grid.

    Raises:
        InputError: If `sweep` would, if there is no such metric, or if a method has no finite mean.
    """
    return Tuning.of(sweep(method, policy, task, grid=grid, seeds=seeds, **keywords), metric)
