"""The results of a sweep."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_llm.errors import require
from jaxrl_llm.evaluation import joining, lane_table, over_seeds, tables
from jaxrl_llm.evaluation.lane_table import HELD_OUT, LaneRow, LaneTable
from jaxrl_llm.storage.paths import Place

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from jaxrl_llm.policies import Policy


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Runs:
    """The result of `sweep`: the metrics of every run in it, with tables and plots of them.

    Each run is called a lane, and has one seed and one value on each of its method's axes.

    ```python
    runs.summary()  # a table of each setting's final reward, with intervals over seeds
    runs.sel(lr=0.01).plot_curves().savefig("curves.png")
    runs.metrics["reward"].sel(lr=0.01).mean("seed")  # one learning curve
    ```
    """

    _lanes: LaneTable
    _dropped: frozenset[str] = frozenset()  # the axes of which `sel` chose a single value

    def __repr__(self) -> str:
        return f"Runs({len(self._lanes.rows)} lanes, axes={self.axes})"

    @classmethod
    def load(cls, folder: Place) -> "Runs":
        """Read the results of a sweep from its folder.

        Args:
            folder: The `out` that was given to `sweep`, which may be in a bucket. For a part of
                it, write `"FOLDER:AXIS=VALUE,..."`.

        Returns:
            The sweep's metrics. The policies are not loaded, so `policy` cannot be called.

        Raises:
            InputError: If the folder holds no results of a sweep.
        """
        return cls(lane_table.load(folder))

    @classmethod
    def join(cls, sweeps: "Sequence[Runs | Place] | Mapping[str, Runs | Place]") -> "Runs":
        """Put several sweeps together, as in `Runs.join(["runs/grpo", "runs/mine"])`.

        The method becomes an axis if the sweeps have different ones, and so does any setting of a
        method that they fixed at different values. A lane that several of them have counts once.

        Args:
            sweeps: A list of `Runs` or of what `load` takes. To join sweeps that differ in more
                than their methods, as in their task, model or steps, give a dict from a name to
                each. The names become the axis `sweep`.

        Returns:
            A `Runs` with the lanes of them all.

        Raises:
            InputError: If the sweeps in a list differ in more than their methods, or have the
                same lane with different results.
        """
        require(
            isinstance(sweeps, Mapping | list | tuple) and sweeps,
            f"Give a list of sweeps to join, or a dict from a name to each, not {sweeps!r:.60}.",
        )
        names = list(map(str, sweeps)) if isinstance(sweeps, Mapping) else None
        given = sweeps.values() if isinstance(sweeps, Mapping) else sweeps
        each = [lanes_of(x if isinstance(x, Runs) else cls.load(x)) for x in given]
        return cls(joining.joined(each, names) if names or len(each) > 1 else each[0])

    @property
    def axes(self) -> dict[str, list[Any]]:
        """A dict from each axis's name to its list of values. The last axis is `seed`."""
        return {k: list(x) for k, x in self._lanes.axes.items() if k not in self._dropped}

    @property
    def default_metric(self) -> str:
        """What `best` ranks by: `held_out`, or else `monitor/held_out`, or else `reward`.

        For the lanes that `decide` added, it is the metric of its verdict.
        """
        return over_seeds.default_metric(self._lanes)

    @functools.cached_property
    def metrics(self) -> "xr.Dataset":
        """An xarray `Dataset` with a variable for each metric.

        Its dimensions are the sweep's axes, `seed` and `step`, which counts from 1, or in a fork
        from the step after it. The held-out scores, `held_out/NAME`, have `eval_step` in place of
        `step`. Three variables have neither: `diverged`, `last_step`, and `held_out`, the final
        held-out reward. A metric that has the same name as an axis is stored as `logged/NAME`.

        A metric is NaN where there is no lane, or where the lane's method does not log it. A
        method that lacks an axis has the same numbers at every value of that axis.
        """
        import xarray as xr

        found = {name: self._on_grid(x, name) for name, x in self._lanes.metrics.items()}
        return xr.Dataset(found, attrs={"fork": dict(fork)} if (fork := self._lanes.fork) else {})

    @property
    def diverged(self) -> "xr.DataArray":
        """A boolean for each lane: whether it met a non-finite gradient, loss or weight."""
        return self._on_grid(self._lanes.diverged, "diverged")

    @functools.cached_property
    def _grid(self) -> np.ndarray:
        """The lane at each combination of the axes' values, or -1 where there is none."""
        ranks = {name: {x: i for i, x in enumerate(labels)} for name, labels in self.axes.items()}
        grid = np.full([len(x) for x in ranks.values()], -1)
        for i, (_, labels, *_) in enumerate(self._lanes.rows):
            grid[tuple(x[labels[k]] if k in labels else slice(None) for k, x in ranks.items())] = i
        return grid

    def _on_grid(self, values: np.ndarray, name: str) -> "xr.DataArray":
        import xarray as xr

        coords: dict[str, Any] = self.axes
        if values.ndim == 2 and name.startswith(HELD_OUT):
            coords["eval_step"] = self._lanes.eval_steps
        elif values.ndim == 2:
            coords["step"] = self._lanes.steps
        if (self._grid < 0).any():
            blank = np.zeros(1, bool) if values.dtype == bool else np.full(1, np.nan, np.float32)
            values = np.concatenate([values, np.broadcast_to(blank, (1, *values.shape[1:]))])
        chosen = {k: x[0] for k, x in self._lanes.axes.items() if k in self._dropped}
        return xr.DataArray(values[self._grid], coords | chosen, list(coords), name)

    def _label(self, name: str, value: Any) -> Any:
        axes = self._lanes.axes
        require(name in axes, f"There is no axis {name}. There are: {', '.join(axes)}.")
        labels = axes[name]
        if str(value) in labels:
            return str(value)
        if isinstance(value, list | tuple):
            return [self._label(name, each) for each in value]
        require(value in labels, f"{name} has {labels}, not {value!r}.")
        return value

    def sel(self, **place: Any) -> "Runs":
        """Select part of the sweep, as in `runs.sel(lr=0.01, method=["grpo", "bnpo"])`.

        Args:
            **place: For any of the axes, one value or a list of values to keep. A single value
                removes its axis from the result, except that `seed` always remains an axis.
                A method that lacks an axis stays, whichever of its values you choose.

        Returns:
            A `Runs` with only the selected lanes.

        Raises:
            InputError: If the sweep has no such axis or value.
        """
        kept = {name: self._label(name, value) for name, value in place.items()}
        listed = {name: x if isinstance(x, list) else [x] for name, x in kept.items()}
        lanes = [
            i
            for i, row in enumerate(self._lanes.rows)
            if all(row.labels[name] in x for name, x in listed.items() if name in row.labels)
        ]
        require(lanes, f"No lane has {', '.join(f'{name}={x}' for name, x in kept.items())}.")
        single = {name for name, x in kept.items() if not isinstance(x, list)} - {"seed"}
        return Runs(
            self._lanes.take(lanes).in_order(self._lanes.axes | listed), self._dropped | single
        )

    def final(self, metric: str = "reward", share: float = 0.1) -> "xr.DataArray":
        """Return each lane's final value of a metric, averaged over its last steps.

        A step that has no value, as when all its rewards were missing, is left out. In a lane that
        diverged, such a step makes the result NaN.

        Args:
            metric: The name of a variable in `metrics`. One that has no steps, such as `held_out`,
                is returned as it is, and a held-out curve gives its last score.
            share: The fraction of the steps to average over. At least one step is used.

        Returns:
            An xarray `DataArray` whose dimensions are the sweep's axes and `seed`.
        """
        return self._on_grid(self._lanes.final(metric, share), metric)

    def table(self) -> "pd.DataFrame":
        """Tabulate the final value of every metric in every lane.

        Returns:
            A pandas `DataFrame` with a row for each lane. Its columns are the axes, `seed`,
                `diverged`, and each metric's mean over the last tenth of the steps.
        """
        finals = tables.by_lane(self._lanes)
        return _frame([row.labels for row in self._lanes.rows], list(self._lanes.axes), finals)

    def summary(self, metric: str | Sequence[str] = "reward", share: float = 0.1) -> "pd.DataFrame":
        """Tabulate a metric's final value for each setting, averaged over the seeds.

        Lanes that diverged stay in the mean, because leaving them out would favour unstable
        settings. If one has no finite value, its setting's mean is NaN.

        Args:
            metric: The name of a variable in `metrics`, or a list of several.
            share: The fraction of the steps, at the end of each lane, to average over.

        Returns:
            A pandas `DataFrame` with a row for each setting. After the axes, its columns are
                `mean`, `low` and `high` (the ends of Student's 95% interval, which are NaN with
                fewer than two seeds), `diverged` (how many seeds did) and `seeds`. For a list, each
                metric has the columns `NAME`, `NAME_low` and `NAME_high`.
        """
        lanes = self._lanes
        if isinstance(metric, str):
            columns = over_seeds.finals(lanes, metric, share)._asdict() | over_seeds.counts(lanes)
        else:
            columns = tables.by_setting(lanes, metric, share)
        return _frame([setting for setting, _ in lanes.by_setting], list(lanes.axes)[:-1], columns)

    def format_summary(
        self, metrics: str | Sequence[str] | None = None, format: str = "text", share: float = 0.1
    ) -> str:
        """Write the summary of several metrics as a table, with a row for each setting.

        Args:
            metrics: The names of variables in `metrics`. None means any held-out score, and the
                reward.
            format: `"text"`, `"markdown"` or `"latex"`, whose cells are the mean ± half the 95%
                interval, or `"csv"`, which has the unrounded columns of `summary`.
            share: The fraction of the steps, at the end of each lane, to average over.

        Returns:
            The table's text. In LaTeX it is a `tabular`, which needs the package booktabs.
        """
        names = [metrics] if isinstance(metrics, str) else metrics
        return tables.summary(self._lanes, names or tables.main_metrics(self._lanes), format, share)

    def tuned(self, metric: str | None = None, share: float = 0.1) -> "Runs":
        """Keep only each method's setting with the highest mean, with all its seeds.

        That setting looks better than it is, because it was chosen for its score on these seeds.

        Args:
            metric: The name of a variable in `metrics`. None means `default_metric`.
            share: The fraction of the steps, at the end of each lane, to average over.

        Returns:
            A `Runs` with one setting for each method, and for each `sweep` if that is an axis.

        Raises:
            InputError: If a method has no setting with a finite mean.
        """
        metric, lanes = metric or self.default_metric, self._lanes
        rivals: dict[tuple[Any, ...], list[int]] = {}
        for i, row in enumerate(lanes.rows):
            rivals.setdefault((row.labels.get("method"), row.labels.get(joining.AXIS)), []).append(
                i
            )
        kept = []
        for (method, _), own in rivals.items():
            best = over_seeds.best_setting(lanes.take(own), metric, share)
            require(best, f"No setting of {method or 'the method'} has a finite mean of {metric}.")
            kept += [own[i] for i in best]
        return Runs(lanes.take(kept), self._dropped)

    def best(self, metric: str | None = None, share: float = 0.1) -> dict[str, Any]:
        """Find the best seed of the setting with the highest mean, as `SWEEP:best` does.

        Args:
            metric: The name of a variable in `metrics`. None means `default_metric`.
            share: The fraction of the steps, at the end of each lane, to average over.

        Returns:
            The lane's value on each of its axes, for use as in `runs.policy(**runs.best())`.

        Raises:
            InputError: If no setting has a finite mean.
        """
        metric = metric or self.default_metric
        lane = over_seeds.best_lane(self._lanes, metric, share)
        require(lane is not None, f"No setting has a finite mean of {metric}, so none is best.")
        return dict(self._lanes.rows[lane or 0].labels)

    def _split(self, chosen: Sequence[str]) -> tuple[list[str], list[str]]:
        """The axes that a plot draws within a panel, and those that it has panels for."""
        names = list(self.axes)[:-1]
        for name in chosen:
            require(
                name in names, f"There is no axis {name} to plot. There are: {', '.join(names)}."
            )
        require(len(set(chosen)) == len(chosen), f"Name each axis once, not {', '.join(chosen)}.")
        return list(chosen), [name for name in names if name not in chosen]

    def plot_curves(
        self,
        metric: str = "reward",
        *,
        lines: str | Sequence[str] | None = None,
        ax: "Axes | Sequence[Axes] | None" = None,
    ) -> "Figure":
        """Plot a metric against the step, as a mean over the seeds with a 95% interval.

        Each combination of the axes that are not `lines` gets a panel. If that would make more than
        36 panels, choose fewer with `sel` first.

        Args:
            metric: The name of a variable in `metrics` that has a curve, or `held_out`.
            lines: The axis, or several, whose values each get a line. None means the first axis.
                It means all of them if `ax` is a single Matplotlib `Axes`, or if the methods have
                different axes or values and there are at most ten settings.
            ax: Matplotlib `Axes` to draw on, one for each panel. None makes a new figure.

        Returns:
            The Matplotlib `Figure`, which you can save with its `savefig`.
        """
        from jaxrl_llm.evaluation import plots

        if lines is None:
            names, count = list(self.axes)[:-1], len(self._lanes.by_setting)
            has_gaps = count < math.prod(len(self.axes[name]) for name in names)
            is_ragged = has_gaps or any(len(x) < len(names) for x, _ in self._lanes.by_setting)
            lines = (
                names if isinstance(ax, plots.Axes) or (is_ragged and count <= 10) else names[:1]
            )
        chosen, across = self._split([lines] if isinstance(lines, str) else lines)
        return plots.curves(self._lanes, metric, chosen, across, ax)

    def plot_grid(
        self,
        metric: str = "reward",
        share: float = 0.1,
        *,
        rows: str | None = None,
        columns: str | None = None,
        ax: "Axes | Sequence[Axes] | None" = None,
    ) -> "Figure":
        """Plot a heat map of a metric's final value, as a mean over the seeds with a 95% interval.

        Each combination of the axes other than `rows` and `columns` gets a panel. If that would
        make more than 36 panels, choose fewer with `sel` first.

        Args:
            metric: The name of a variable in `metrics`.
            share: The fraction of the steps, at the end of each lane, to average over.
            rows: The axis whose values are the rows. None means the first that is free.
            columns: The axis whose values are the columns. None means the next that is free.
            ax: Matplotlib `Axes` to draw on, one for each panel. None makes a new figure.

        Returns:
            The Matplotlib `Figure`, which you can save with its `savefig`.
        """
        from jaxrl_llm.evaluation import plots

        _, free = self._split([name for name in (rows, columns) if name])
        sides = [name or (free.pop(0) if free else "") for name in (rows, columns)]
        return plots.heat_map(self._lanes, metric, share, sides, free, ax)

    def _one(self, place: Mapping[str, Any]) -> LaneRow:
        lanes = lanes_of(self.sel(**place))
        open_axes = [name for name, labels in lanes.axes.items() if len(labels) > 1]
        require(len(lanes.rows) == 1, f"Name one lane: give a value of {', '.join(open_axes)}.")
        return lanes.rows[0]

    def policy(self, **place: Any) -> "Policy":
        """Return one lane's trained policy, as in `runs.policy(lr=0.01, seed=0)`.

        Args:
            **place: One value for each axis that has several, including `seed`.

        Returns:
            The policy with that lane's weights after its last step.

        Raises:
            InputError: If `place` matches no lane or several, or if there are no policies, as after
                `keep_policies=False` or `Runs.load`.
        """
        policy = self._one(place).policy
        require(
            policy is not None,
            "These results hold no policies. Sweep with keep_policies=True, or load a text "
            "task's lane with policies.language_model(runs.folder(...)).",
        )
        assert policy is not None
        return policy

    def folder(self, **place: Any) -> str:
        """Name one lane as a run, such as `"runs/grid:lr=0.01,seed=0"`.

        Args:
            **place: One value for each axis that has several, including `seed`.

        Returns:
            What to write wherever a model or a run's folder is taken.

        Raises:
            InputError: If `place` matches no lane or several, or if the sweep had no `out`.
        """
        folder = self._one(place).folder
        require(folder, "This sweep's lanes are not saved as runs. Sweep with out=FOLDER.")
        return str(folder)


def _frame(
    places: Sequence[Mapping[str, Any]], axes: Sequence[str], columns: Mapping[str, Any]
) -> "pd.DataFrame":
    """A column for each axis, which is empty in a row that lacks the axis, and then `columns`."""
    import pandas as pd

    def along(axis: str) -> "pd.Series[Any]":
        labels = [place.get(axis) for place in places]
        has_gaps = None in labels and not any(isinstance(x, float) for x in labels)
        return pd.Series(labels, dtype=object if has_gaps else None)  # so that counts stay whole

    return pd.DataFrame({axis: along(axis) for axis in axes} | dict(columns))


def lanes_of(runs: Runs) -> LaneTable:
    return runs._lanes  # noqa: SLF001


def build(
    places: Sequence[Mapping[str, Any]],
    arrays: Mapping[str, np.ndarray],
    settings: Mapping[str, Any],
    *,
    eval_steps: Sequence[int] = (),
    fork: Mapping[str, Any] | None = None,
    policies: Sequence["Policy | None"] | None = None,
    folders: Sequence[str | None] | None = None,
) -> Runs:
    """The results of the lanes at `places`. `LaneTable` gives the shapes of the `arrays`.

    `settings` are the sweep's, as in its config.json. `last_step` counts a fork's parent's steps.
    """
    return Runs(lane_table.of(places, arrays, settings, eval_steps, fork, policies, folders))
