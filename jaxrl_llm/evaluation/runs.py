"""The results of a sweep."""

import dataclasses
import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_llm.errors import require
from jaxrl_llm.policies import Policy
from jaxrl_llm.storage import formats
from jaxrl_llm.storage.paths import Place, at

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.figure import Figure


def _labels(values: list[Any]) -> list[Any]:
    """An axis's values if they are all numbers or all switches, and otherwise their text."""
    kinds = set(map(type, values))
    if kinds <= {int, float} or kinds == {bool}:
        return values
    texts = list(map(str, values))
    return [f"{x} {i}" if texts.count(x) > 1 else x for i, x in enumerate(texts, 1)]


def _as_text(cell: Any) -> Any:
    """Keep a spreadsheet from reading a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


@dataclasses.dataclass(frozen=True, eq=False)
class Runs:
    """The result of `sweep`: the metrics of every run in it, with tables and plots of them.

    Each run is called a lane, and has one seed and one value on each of the sweep's axes.

    ```python
    runs.summary()  # a table of each setting's final reward, with intervals over seeds
    runs.sel(lr=0.01).plot_curves().savefig("curves.png")
    runs.metrics["reward"].sel(lr=0.01).mean("seed")  # one learning curve
    ```

    Attributes:
        metrics: An xarray `Dataset` with a variable for each metric. Its dimensions are the sweep's
            axes, `seed` and `step`, which counts from 1, or in a fork from the step after it. Two
            variables have no `step`: `diverged`, and `held_out`, the final held-out score if the
            task has held-out prompts. A metric that a method does not log is NaN in that method's
            lanes. A metric that has the same name as an axis is stored as `logged/NAME`.
    """

    metrics: "xr.Dataset"
    _all_axes: tuple[str, ...] = dataclasses.field(repr=False)
    _policies: Mapping[tuple[Any, ...], Policy] = dataclasses.field(repr=False)

    @classmethod
    def load(cls, folder: Place) -> "Runs":
        """Read the results of a sweep from its folder.

        Args:
            folder: The `out` that was given to `sweep`, which may be in a bucket.

        Returns:
            The sweep's metrics. The policies are not loaded, so `policy` cannot be called.

        Raises:
            InputError: If the folder holds no results of a sweep.
        """
        path = at(folder)
        require((path / "metrics.npz").is_file(), f"{folder} does not hold a finished sweep.")
        with np.load(io.BytesIO((path / "metrics.npz").read_bytes())) as arrays:
            settings = formats.read_settings(path)
            return build(settings["axes"], dict(arrays), {}, settings.get("fork"))

    @property
    def axes(self) -> dict[str, list[Any]]:
        """A dict from each axis's name to its list of values. The last axis is `seed`."""
        return {str(name): self.metrics[name].values.tolist() for name in self.diverged.dims}

    @property
    def diverged(self) -> "xr.DataArray":
        """A boolean for each lane: whether it met a non-finite gradient, loss or weight."""
        return self.metrics["diverged"]

    def _metric(self, name: str) -> "xr.DataArray":
        known = ", ".join(map(str, self.metrics))
        require(name in self.metrics.data_vars, f"There is no metric {name}. There are: {known}.")
        return self.metrics[name]

    def _label(self, name: str, value: Any) -> Any:
        require(name in self.axes, f"There is no axis {name}. There are: {', '.join(self.axes)}.")
        labels = self.axes[name]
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

        Returns:
            A `Runs` with only the selected lanes.

        Raises:
            InputError: If the sweep has no such axis or value.
        """
        kept = {name: self._label(name, value) for name, value in place.items()}
        if "seed" in kept:
            kept["seed"] = np.atleast_1d(kept["seed"])
        return dataclasses.replace(self, metrics=self.metrics.sel(kept))

    def final(self, metric: str = "reward", share: float = 0.1) -> "xr.DataArray":
        """Return each lane's final value of a metric, averaged over its last steps.

        A step that has no value, as when all its rewards were missing, is left out. In a lane that
        diverged, such a step makes the result NaN.

        Args:
            metric: The name of a variable in `metrics`. One that has no steps, such as `held_out`,
                is returned as it is.
            share: The fraction of the steps to average over. At least one step is used.

        Returns:
            An xarray `DataArray` whose dimensions are the sweep's axes and `seed`.
        """
        values = self._metric(metric)
        if "step" not in values.dims:
            return values
        last = values.isel(step=slice(-max(1, round(share * values.sizes["step"])), None))
        return last.mean("step").where(~self.diverged, last.mean("step", skipna=False))

    def table(self) -> "pd.DataFrame":
        """Tabulate the final value of every metric in every lane.

        Returns:
            A pandas `DataFrame` with a row for each lane. Its columns are the axes, `seed`,
                `diverged`, and each metric's mean over the last tenth of the steps.
        """
        names = dict.fromkeys(["diverged", "reward", *sorted(map(str, self.metrics))])
        finals = self.diverged.to_dataset().assign({name: self.final(name) for name in names})
        return finals.to_dataframe(list(self.axes)).reset_index()

    def summary(self, metric: str = "reward", share: float = 0.1) -> "pd.DataFrame":
        """Tabulate one metric's final value for each setting, averaged over the seeds.

        Lanes that diverged stay in the mean, because leaving them out would favour unstable
        settings. If one has no finite value, its setting's mean is NaN.

        Args:
            metric: The name of a variable in `metrics`.
            share: The fraction of the steps, at the end of each lane, to average over.

        Returns:
            A pandas `DataFrame` with a row for each combination of the axes' values. Its other
                columns are `mean`, `low` and `high` (the ends of Student's 95% interval, which are
                NaN with fewer than two seeds) and `diverged` (how many seeds did).
        """
        from jaxrl_llm.evaluation.intervals import over_seeds

        data = over_seeds(self.final(metric, share), self.diverged)
        data = data.assign(diverged=self.diverged.sum("seed"))
        frame = data.expand_dims("row").to_dataframe(["row", *list(self.axes)[:-1]])
        return frame.reset_index().drop(columns="row")

    def plot_curves(self, metric: str = "reward") -> "Figure":
        """Plot a metric against the step, as a mean over the seeds with a 95% interval.

        Each value of the first axis gets a line, and each combination of the other axes gets a
        panel. If that would make more than 36 panels, choose fewer with `sel` first.

        Args:
            metric: The name of a variable in `metrics` that has a value for each step.

        Returns:
            A Matplotlib `Figure`, which you can save with its `savefig`.
        """
        from jaxrl_llm.evaluation import plots

        require("step" in self._metric(metric).dims, f"{metric} has no curve. Use plot_grid.")
        return plots.curves(self._metric(metric), self.diverged)

    def plot_grid(self, metric: str = "reward", share: float = 0.1) -> "Figure":
        """Plot a heat map of a metric's final value, as a mean over the seeds with a 95% interval.

        The first two axes are the rows and columns, and each combination of the other axes gets a
        panel. If that would make more than 36 panels, choose fewer with `sel` first.

        Args:
            metric: The name of a variable in `metrics`.
            share: The fraction of the steps, at the end of each lane, to average over.

        Returns:
            A Matplotlib `Figure`, which you can save with its `savefig`.
        """
        from jaxrl_llm.evaluation import plots

        return plots.heat_map(self.final(metric, share), self.diverged)

    def policy(self, **place: Any) -> Policy:
        """Return one lane's trained policy, as in `runs.policy(lr=0.01, seed=0)`.

        Args:
            **place: One value for each axis that has several, including `seed`.

        Returns:
            The policy with that lane's weights after its last step.

        Raises:
            InputError: If `place` matches no lane or several, or if there are no policies, as after
                `keep_policies=False` or `Runs.load`.
        """
        require(self._policies, "These results hold no policies. Sweep with keep_policies=True.")
        lane = self.sel(**place).diverged
        open_axes = [str(name) for name, size in lane.sizes.items() if size > 1]
        require(not open_axes, f"Name one lane: give a value of {', '.join(open_axes)}.")
        return self._policies[tuple(lane[name].item() for name in self._all_axes)]


def build(
    axes: Mapping[str, list[Any]],
    arrays: Mapping[str, np.ndarray],
    policies: Mapping[tuple[int, ...], Policy],
    fork: Mapping[str, Any] | None = None,
) -> "Runs":
    import xarray as xr

    labels = {name: _labels(values) for name, values in axes.items()}
    dims = [*axes, "step"]
    data = {f"logged/{k}" if k in axes else k: (dims[: x.ndim], x) for k, x in arrays.items()}
    steps = (fork["step"] if fork else 0) + 1 + np.arange(arrays["reward"].shape[-1])
    metrics = xr.Dataset(data, labels | {"step": steps}, {"fork": dict(fork)} if fork else {})
    placed = {
        tuple(values[i] for values, i in zip(labels.values(), index, strict=True)): policy
        for index, policy in policies.items()
    }
    return Runs(metrics.assign(diverged=metrics["diverged"] == 1), tuple(axes), placed)


def save(runs: Runs, folder: Path) -> None:
    from jaxrl_llm.evaluation.plots import MAX_PANELS

    arrays: dict[str, Any] = {str(name): x.values for name, x in runs.metrics.items()}
    np.savez(folder / "metrics.npz", **arrays)
    runs.table().map(_as_text).to_csv(folder / "results.csv", index=False)
    # A plot shows the first value alone of any axis for which it has no room.
    shown, names = runs, list(runs.axes)[:-1]
    while math.prod(len(shown.axes[name]) for name in names[1:]) > MAX_PANELS:
        last = names.pop()
        shown = shown.sel(**{last: runs.axes[last][:1]})
    shown.plot_curves().savefig(folder / "curves.png", dpi=120)
    shown.plot_grid().savefig(folder / "grid.png", dpi=120)
