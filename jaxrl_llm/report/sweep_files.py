"""The results that a sweep writes into its folder."""

import io

from jaxrl_llm.evaluation import lane_table, over_seeds, tables
from jaxrl_llm.evaluation.runs import Runs, lanes_of
from jaxrl_llm.report import sweep_page
from jaxrl_llm.storage import lane_names
from jaxrl_llm.storage.formats import replace_file
from jaxrl_llm.storage.paths import AnyPath


def _plots(runs: Runs) -> dict[str, bytes]:
    from jaxrl_llm.evaluation.plots import MAX_PANELS, panel_places

    # A plot shows the first value alone of any axis for which it has no room.
    shown, names = runs, list(runs.axes)[1:-1]
    while len(panel_places(lanes_of(shown), list(shown.axes)[1:-1])) > MAX_PANELS:
        last = names.pop()
        shown = shown.sel(**{last: shown.axes[last][:1]}) if last in shown.axes else shown
    metric = runs.default_metric
    figures = {"curves.png": shown.plot_curves(), "grid.png": shown.plot_grid(metric)}
    if metric != "reward" and over_seeds.curve_of(lanes_of(runs), metric):
        figures["held_out.png"] = shown.plot_curves(metric)
    files = {}
    for name, figure in figures.items():
        figure.savefig(file := io.BytesIO(), format="png", dpi=120)
        files[name] = file.getvalue()
    return files


def save(runs: Runs, folder: AnyPath) -> None:
    """Write the metrics, the tables, the best lane's name, the plots and the report."""
    lanes = lanes_of(runs)
    replace_file(folder / lane_table.FILE, lanes.as_bytes())
    found = {name: [row.labels.get(name) for row in lanes.rows] for name in lanes.axes}
    replace_file(folder / "results.csv", tables.as_csv(found | tables.by_lane(lanes)))
    replace_file(folder / "summary.csv", runs.format_summary(format="csv"))
    if (best := over_seeds.best_lane(lanes, runs.default_metric)) is not None:
        replace_file(
            folder / lane_names.BEST_FILE, f"{lane_names.name_of(lanes.rows[best].place)}\n"
        )
    else:
        (folder / lane_names.BEST_FILE).unlink(missing_ok=True)
    replace_file(folder / "report.html", sweep_page.page(lanes).encode(errors="replace"))
    for name, content in _plots(runs).items():
        replace_file(folder / name, content)
