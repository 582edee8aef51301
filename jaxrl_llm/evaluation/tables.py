"""A sweep's summary as text for a terminal, a spreadsheet, a Markdown page or a paper."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.errors import require
from jaxrl_llm.evaluation import over_seeds
from jaxrl_llm.evaluation.lane_table import LaneTable

FORMATS = ("text", "csv", "markdown", "latex")
_LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # which would start an argument of the line break before it
    "*": "{*}",
}


def main_metrics(lanes: LaneTable) -> list[str]:
    """The metric that lanes are ranked by, each source's held-out reward, and the reward."""
    sources = [x for x in lanes.metrics if re.fullmatch("held_out/source/.*/reward", x)]
    names = [over_seeds.default_metric(lanes), *sources, "reward", "monitor/reward"]
    return [name for name in dict.fromkeys(names) if name == "reward" or lanes.has(name)]


def by_lane(lanes: LaneTable) -> dict[str, np.ndarray]:
    """Each lane's final value of every metric."""
    return {name: lanes.final(name) for name in ("diverged", "reward", *sorted(lanes.metrics))}


def by_setting(lanes: LaneTable, metrics: Sequence[str], share: float) -> dict[str, Any]:
    """Each setting's mean of each metric and the ends of its interval, then the counts of seeds."""
    found: dict[str, Any] = {}
    for name in metrics:
        mean, low, high = over_seeds.finals(lanes, name, share)
        found |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    return found | over_seeds.counts(lanes)


def as_csv(columns: Mapping[str, Iterable[Any]]) -> str:
    """A missing value is an empty cell. A name is kept from being read as a formula."""

    def cell(x: Any) -> Any:
        if isinstance(x, str):
            return f"'{x}" if x.startswith(tuple("=+-@\t\r")) else x
        return "" if x is None or math.isnan(x) else str(x)

    rows = [columns, *zip(*columns.values(), strict=True)]
    csv.writer(file := io.StringIO()).writerows(map(cell, row) for row in rows)
    return file.getvalue().replace("\r\n", "\n")


def with_intervals(band: over_seeds.Band) -> list[str]:
    """Each mean ± half its interval, to two digits of a typical interval and three of a mean."""
    halves = band.high - band.mean
    largest = np.abs(band.mean[np.isfinite(band.mean)]).max(initial=0)
    digits = 3 - math.floor(math.log10(largest or 1))
    if (halves > 0).any():
        wanted = 1 - math.floor(math.log10(np.median(halves[halves > 0])))
        digits = min(max(wanted, digits - 1), digits + 2)

    def number(x: float) -> str:
        return f"{x:.3g}" if digits > 8 or abs(x) >= 1e9 else f"{x:z.{max(digits, 0)}f}"

    return [
        " ± ".join(number(x) for x in pair if math.isfinite(x)) or "-"
        for pair in zip(band.mean.tolist(), halves.tolist(), strict=True)
    ]


def _aligned(names: list[list[str]], numbers: list[list[str]]) -> list[Sequence[str]]:
    """The rows of these columns, with names set to the left and numbers to the right."""
    padded = [[x.ljust(max(map(len, column))) for x in column] for column in names]
    padded += [[x.rjust(max(map(len, column))) for x in column] for column in numbers]
    return list(zip(*padded, strict=True))


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _latex_text(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _latex_number(cell: str) -> str:
    cell = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", cell)
    return "--" if cell == "-" else "$" + cell.replace("±", r"\pm") + "$"


def summary(lanes: LaneTable, metrics: Sequence[str], format: str, share: float = 0.1) -> str:
    """A row for each setting, and a column for each metric."""
    require(format in FORMATS, f"format is one of {', '.join(FORMATS)}, not {format!r}.")
    axes, settings = list(lanes.axes)[:-1], [setting for setting, _ in lanes.by_setting]
    if format == "csv":
        found = {k: [x.get(k) for x in settings] for k in axes} | by_setting(lanes, metrics, share)
        return as_csv(found)
    escapes: dict[str, Callable[[str], str]] = {"markdown": _markdown_text, "latex": _latex_text}

    def text(value: Any) -> str:
        written = f"{value:.6g}" if isinstance(value, float) else str(value)
        return escapes.get(format, str)(re.sub(r"[\s\x00-\x1f\x7f]+", " ", written))

    cells = {name: with_intervals(over_seeds.finals(lanes, name, share)) for name in metrics}
    for name, counts in reversed(over_seeds.counts(lanes).items()):
        if any(counts):
            cells[name] = list(map(str, counts))
    number = _latex_number if format == "latex" else str
    lacking = "--" if format == "latex" else "-"
    names = [[text(k), *(text(x[k]) if k in x else lacking for x in settings)] for k in axes]
    numbers = [[text(name), *map(number, column)] for name, column in cells.items()]
    rows = _aligned(names, numbers)
    if format == "text":
        lines = ["  ".join(row) for row in rows]
    elif format == "markdown":
        rule = ["-" * len(x) + "-:"[i >= len(axes)] for i, x in enumerate(rows[0])]
        lines = [f"| {' | '.join(row)} |" for row in rows]
        lines.insert(1, f"|-{'|-'.join(rule)}|")
    else:
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        opening = rf"\begin{{tabular}}{{{'l' * len(names)}{'r' * len(numbers)}}}"
        lines = [opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
