"""What the findings' scripts share: flags, intervals, tables of results and plots."""

import dataclasses
import inspect
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import tyro
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from jaxrl_llm import Tuning, sweep
from jaxrl_llm.storage.formats import replace_file

T = TypeVar("T")
Results = dict[str, xr.Dataset]
Row = Mapping[str, Any]
HELD_OUT = "monitor/held_out"
# Steps of 1.5: on a coarser grid, the distance from the best rate outweighs the methods' gaps.
RATES = (0.013, 0.02, 0.03, 0.045, 0.07, 0.1, 0.15, 0.22, 0.33, 0.5)
HIGH_RATES = (0.07, 0.1, 0.15, 0.22, 0.33, 0.5, 0.75, 1.1, 1.7, 2.5)  # for large rollouts
QUIET = {"keep_policies": False, "progress": False}


def interval(values: Any) -> tuple[Any, Any]:
    """The mean over the first axis, and half the width of its 95% interval."""
    values = np.asarray(values, float)
    return values.mean(0), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def shown(values: Any) -> str:
    return "{:.3f} ± {:.3f}".format(*interval(values))


def final(values: xr.DataArray) -> xr.DataArray:
    """The mean over the last tenth of the steps."""
    return values.isel(step=slice(-max(1, values.sizes["step"] // 10), None)).mean("step")


def band(axes: Axes, x: Any, values: Any, label: str | None = None, **style: Any) -> Any:
    """Plot the mean of `values` `[seeds, len(x)]` with its interval, and return its colour."""
    mean, half = interval(values)
    colour = axes.plot(x, mean, label=label, **style)[0].get_color()
    axes.fill_between(x, mean - half, mean + half, color=colour, alpha=0.2, lw=0)
    return colour


def curves(axes: Axes, results: Results, metric: str) -> None:
    for name, data in results.items():
        if metric in data:
            values = data[metric].coarsen(step=max(1, data.sizes["step"] // 50), boundary="trim")
            smooth = values.mean()
            band(axes, smooth["step"], smooth, name, color=f"C{list(results).index(name)}")
    axes.set(xlabel="step", ylabel=metric.removeprefix("monitor/").replace("_", " "))
    axes.legend(fontsize="small")


def compare(results: Results, metric: str = HELD_OUT, axes: Axes | None = None) -> None:
    """Print each method's final score, and its difference from the first's on the same seeds."""
    scores = {name: final(data[metric]) for name, data in results.items()}
    first = next(iter(scores))
    for row, (name, score) in enumerate(scores.items()):
        gap = score - scores[first]
        rate = float(results[name]["lr"])
        print(f"{name:24} lr {rate:<7g} {metric} {shown(score)}   minus {first}: {shown(gap)}")
        if axes:
            mean, half = interval(gap)
            axes.errorbar(mean, -row, xerr=half, fmt="o", color=f"C{row}")
    if axes:
        axes.axvline(0, color="grey", lw=1)
        axes.set_yticks(-np.arange(len(scores)), list(scores))
        axes.locator_params("x", nbins=4)
        axes.set_xlabel(f"final score minus that of {first}")


@dataclasses.dataclass
class Study:
    quick: bool = False
    """Run a few steps and seeds, only to show that the script works."""
    out: Path = Path("docs/plots")
    """The folder for the plot."""
    results: Path = Path(__file__).parent / "results"
    """Where the long studies keep their tables. Name an empty folder to measure again."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """For the studies on a language model. Another one needs its own --results and --runs."""
    runs: Path = Path("runs/studies")
    """Where those studies keep the checkpoints that they start from."""

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def first(self, count: int, variants: Mapping[str, T]) -> dict[str, T]:
        """All the `variants`, or with `quick` the first `count`, since each has its own program."""
        return dict(list(variants.items())[: self.size(None, count)])

    @property
    def seeds(self) -> int:
        return self.size(24, 3)

    def panels(self, count: int, rows: int = 1) -> Any:
        self.figure = Figure(figsize=(4.2 * count + 0.6, 3.3 * rows), layout="constrained")
        return self.figure.subplots(rows, count)

    def table(
        self, name: str, measure: Callable[..., Iterable[Row]], cases: Iterable[Row]
    ) -> pd.DataFrame:
        """The rows of `measure(**case)` for every case, with the case's values as columns.

        The table is saved after each case, and a case that it holds is not measured again. So a
        study resumes, and a finished one only redraws. With `quick`, nothing is read or saved.
        """
        file, wanted = self.results / f"{name}.csv", []
        text = file.read_text("utf-8") if file.exists() and not self.quick else ""
        for case in cases:
            if _rows(text, case).empty:
                rows = [{**case, **_rounded(row)} for row in measure(**case)]
                text = pd.concat([_rows(text, {}), pd.DataFrame(rows)]).to_csv(index=False)
                if not self.quick:
                    self.results.mkdir(parents=True, exist_ok=True)
                    replace_file(file, text)
            wanted.append(_rows(text, case))
        return pd.concat(wanted, ignore_index=True)


def _rounded(row: Row) -> Row:
    """Five digits keep the tables small."""
    floats = float | np.floating
    return {name: float(f"{x:.5g}") if isinstance(x, floats) else x for name, x in row.items()}


def _rows(text: str, case: Row) -> pd.DataFrame:
    """The rows of a CSV table that have the values in `case`."""
    if not text:
        return pd.DataFrame()
    rows = pd.read_csv(io.StringIO(text))
    for column, value in case.items():
        if isinstance(value, str):
            rows = rows[rows[column] == value]
        else:
            rows = rows[np.isclose(rows[column], value, rtol=1e-9, atol=0)]
    return rows


def best_values(study: Study, name: str, tuning: Tuning) -> dict[str, Any]:
    """The best values of a sweep of one method. Prints any that is at the edge of the grid."""
    for warning in study.size(tuning.warnings, ()):
        print(f"Warning about {name}: {warning}")
    (best,) = tuning.best.values()
    return best


def tuned(study: Study, methods: Mapping[str, Any], *args: Any, **options: Any) -> Results:
    """Each method's metrics at its best values. `tuned_and_every_rate` has the arguments."""
    return tuned_and_every_rate(study, methods, *args, **options)[0]


def tuned_and_every_rate(
    study: Study,
    methods: Mapping[str, Any],
    *policy_and_task: Any,
    steps: int,
    metric: str = HELD_OUT,
    share: float = 0.1,
    rates: Sequence[float] = RATES,
    search: Mapping[str, Sequence[float]] | None = None,
    each: tuple[str, Sequence[Any]] | None = None,
    tuning_seeds: int = 6,
    **options: Any,
) -> tuple[Results, Results]:
    """Each method's metrics on the study's seeds: at its best values, and at all that were tried.

    `Tuning` chooses among the `rates` and the other values to `search`, on further seeds. With
    `each`, an axis and its values, it does so for every value. Without, the gaps are also printed
    at a shared rate, which is the first method's.
    """
    searched = {**(search or {}), "lr": study.size(rates, rates[1:3])}
    seeds = list(range(study.seeds + study.size(tuning_seeds, 1)))
    sizes = {"steps": study.size(steps, 11), "grid": dict([each] if each else []) | searched}
    results, every = {}, {}
    for name, method in methods.items():
        runs = sweep({name: method}, *policy_and_task, seeds=seeds, **sizes, **QUIET, **options)
        every[name] = runs.metrics.isel(seed=slice(study.seeds))
        tuning = runs.sel(seed=seeds[study.seeds :])
        parts = [tuning.sel(**{each[0]: x}) for x in each[1]] if each else [tuning]
        best = [best_values(study, name, Tuning.of(x, metric, share)) for x in parts]
        if each:
            chosen = {k: xr.DataArray([x[k] for x in best], dims=each[0]) for k in searched}
        else:
            chosen = best[0]
        results[name] = every[name].sel(chosen)
        if results[name]["diverged"].any():
            print(f"Warning: some runs of {name} diverged.")
    first, *others = methods
    for name in [] if each else others:
        shared = float(results[first]["lr"])
        gap = final(every[name][metric].sel(lr=shared) - results[first][metric])
        print(f"At a shared rate of {shared:g}, {name} minus {first}: {shown(gap)}")
    return results, every


def run(main: Callable[[Study], None]) -> None:
    """Run a script's `main`, and save its figure under the script's name."""
    study = tyro.cli(Study, description=main.__globals__["__doc__"])
    main(study)
    study.out.mkdir(parents=True, exist_ok=True)
    study.figure.savefig(study.out / f"{Path(inspect.getfile(main)).stem}.png", dpi=80)
