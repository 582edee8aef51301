"""The `summary` command, and the tables that `sweep` prints."""

import io
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from jaxrl_llm import notes
from jaxrl_llm.errors import require
from jaxrl_llm.storage.formats import replace_file, writing
from jaxrl_llm.storage.paths import at

if TYPE_CHECKING:
    from jaxrl_llm.evaluation.runs import Runs

_FORMATS = {".txt": "text", ".csv": "csv", ".md": "markdown", ".tex": "latex"}
_FIGURES = (".pdf", ".png", ".svg")


@dataclass(kw_only=True)
class Summary:
    """Tabulate and plot sweeps: each setting's mean over its seeds, with a 95% interval.

    Example: jaxrl-llm summary runs/grid runs/more --best --out table.tex --figure curves.pdf
    """

    sweeps: Annotated[
        tyro.conf.Positional[tuple[str, ...]],
        tyro.conf.arg(metavar="SWEEP [SWEEP ...]", help_behavior_hint=""),
    ]
    """Folders that sweep wrote, or parts of them as in runs/grid:method=grpo. They are joined."""
    metrics: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME [NAME ...]")] = ()
    """The table's columns: by default any held-out score, and the reward."""
    format: Literal["text", "csv", "markdown", "latex"] | None = None
    """By default the one that --out ends in, or text."""
    out: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """Write the table to this .csv, .md, .tex or .txt file, in place of printing it."""
    figure: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """Also draw the first metric's curves into this .pdf, .png or .svg file."""
    lines: Annotated[tuple[str, ...], tyro.conf.arg(metavar="AXIS [AXIS ...]")] = ()
    """The axes whose values are the figure's lines. The others make its panels. By default the
    first, or with --best all."""
    best: bool = False
    """Keep only each method's setting with the highest mean of the first metric."""
    apart: bool = False
    """Tell the sweeps apart by an axis, sweep, as when their tasks or models differ."""

    def run(self) -> None:
        require(self.sweeps, "Give the folder of a sweep, as in: jaxrl-llm summary runs/grid")
        format = self.format or (_FORMATS.get(at(self.out).suffix.lower()) if self.out else "text")
        require(format, f"Give --format, or an --out that ends in {', '.join(_FORMATS)}.")
        require(
            not self.figure or at(self.figure).suffix.lower() in _FIGURES,
            f"--figure must end in {', '.join(_FIGURES)}, not {self.figure}.",
        )
        require(self.figure or not self.lines, "--lines chooses the lines of a --figure. Give one.")
        from jaxrl_llm.evaluation.runs import Runs

        runs = Runs.join(_by_name(self.sweeps) if self.apart else self.sweeps)
        metrics = [name for given in self.metrics for name in given.split(",") if name]
        first = metrics[0] if metrics else runs.default_metric
        if self.best:
            runs = runs.tuned(first)
        table = runs.format_summary(metrics or None, str(format))
        if self.figure:
            lines = [x for given in self.lines for x in given.replace("-", "_").split(",")]
            figure = runs.plot_curves(
                first, lines=lines or (list(runs.axes)[:-1] if self.best else None)
            )
            figure.savefig(file := io.BytesIO(), format=at(self.figure).suffix[1:].lower(), dpi=200)
            _write("figure", self.figure, file.getvalue())
        if self.out:
            _write("table", self.out, table.encode(errors="replace"))
        else:
            print(table, end="")


def _by_name(sweeps: tuple[str, ...]) -> dict[str, str]:
    """Each sweep by its folder's name, or by all that was written if two have one name."""
    named = {at(sweep).name: sweep for sweep in sweeps}
    return named if len(named) == len(sweeps) and all(named) else {x: x for x in sweeps}


def _write(what: str, place: str, content: bytes) -> None:
    path = at(place)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, content)
    notes.say(f"The {what} is {place}")


def print_tables(runs: "Runs") -> None:
    """Print each setting's reward and held-out scores, in a table for each."""
    from jaxrl_llm.evaluation import tables
    from jaxrl_llm.evaluation.runs import lanes_of

    lanes, last = lanes_of(runs), "over the last tenth of the steps"
    titles = {
        "reward": f"Reward {last}",
        "held_out": "Held-out reward",
        "monitor/held_out": f"Held-out score {last}",
        "monitor/reward": f"The policy's own reward {last}",
    }
    if lanes.has("data_reward") or lanes.has("preferred"):
        titles["reward"] = f"Fit to the training responses {last}"
    for metric in sorted(tables.main_metrics(lanes), key=lambda name: name != "reward"):
        title = titles.get(metric, f"Final {metric}")
        if source := re.fullmatch("held_out/source/(.*)/reward", metric):
            title = f"Held-out reward on {source[1]}"
        table = runs.summary(metric)
        if table["seeds"].nunique() == 1:
            del table["seeds"]
        print(f"{title} (mean and 95% interval over seeds):")
        print(table.map(_cell).to_string(index=False))


def _cell(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return "-" if value is None or (isinstance(value, float) and text == "nan") else text
