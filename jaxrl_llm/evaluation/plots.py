"""Learning curves and heat maps of a sweep."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl_llm.errors import require
from jaxrl_llm.evaluation.intervals import over_seeds

MAX_PANELS = 36
_POINTS = 100  # along a curve; longer runs are averaged in blocks


def _label(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value).replace("$", r"\$")


def _panels(
    data: xr.Dataset, across: Sequence[Any], size: tuple[float, float]
) -> tuple[Figure, Iterator[tuple[Axes, xr.Dataset]]]:
    """A figure with a panel for each combination along the axes `across`."""
    places = list(itertools.product(*(range(data.sizes[name]) for name in across)))
    require(
        len(places) <= MAX_PANELS,
        f"This plot would have {len(places)} panels and the limit is {MAX_PANELS}. "
        "Select part of the sweep first, with Runs.sel.",
    )
    columns = len(places) if len(places) <= 3 else math.ceil(len(places) ** 0.5)
    rows = math.ceil(len(places) / columns)
    figure = Figure(figsize=(size[0] * columns + 1.5, size[1] * rows), layout="constrained")

    def each() -> Iterator[tuple[Axes, xr.Dataset]]:
        for number, place in enumerate(places, 1):
            part = data.isel(dict(zip(across, place, strict=True)))
            title = ", ".join(f"{name}={_label(part[name].item())}" for name in across)
            yield figure.add_subplot(rows, columns, number, title=title), part

    return figure, each()


def curves(values: xr.DataArray, diverged: xr.DataArray) -> Figure:
    """A line for each value of the first axis, and a panel for each combination of the others."""
    block = math.ceil(values.sizes["step"] / _POINTS)
    data = over_seeds(values.coarsen(step=block, boundary="pad").mean(), diverged)
    first, *others = [name for name in data["mean"].dims if name != "step"] or [None]
    figure, panels = _panels(data, others, (4.5, 3.4))
    for axes, part in panels:
        lines = [part.isel({first: i}) for i in range(part.sizes[first])] if first else [part]
        shades = mpl.colormaps["viridis"](np.linspace(0, 1, len(lines)))
        for i, line in enumerate(lines):
            colour = f"C{i}" if len(lines) <= 10 else shades[i]
            label = _label(line[first].item()) if first else None
            axes.plot(line["step"], line["mean"], color=colour, label=label)
            axes.fill_between(
                line["step"], line["low"], line["high"], color=colour, alpha=0.2, lw=0
            )
        axes.set(xlabel="step", ylabel=_label(values.name))
        axes.sharey(figure.axes[0])
    if first:
        figure.legend(*axes.get_legend_handles_labels(), title=first, loc="outside right upper")
    figure.suptitle(f"Mean and 95% interval over {values.sizes['seed']} seeds", fontsize="medium")
    return figure


def heat_map(values: xr.DataArray, diverged: xr.DataArray) -> Figure:
    """The first two axes as rows and columns, and a panel for each combination of the others."""
    data = over_seeds(values, diverged).assign(diverged=diverged.sum("seed"))
    while data["mean"].ndim < 2:
        data = data.expand_dims({" " * (data["mean"].ndim + 1): [""]})
    rows, columns, *others = data["mean"].dims
    size = 1.2 + 0.8 * data.sizes[columns], 1.5 + 0.55 * data.sizes[rows]
    figure, panels = _panels(data, others, (min(max(size[0], 4), 16), min(size[1], 16)))
    scale = mpl.colors.Normalize(float(data["mean"].min()), float(data["mean"].max()))
    for axes, part in panels:
        image = axes.imshow(part["mean"], norm=scale, aspect="auto")
        for name, axis in ((rows, axes.yaxis), (columns, axes.xaxis)):
            axis.set_ticks(range(part.sizes[name]), map(_label, part[name].values.tolist()))
            axis.set_label_text(str(name))
        for y, x in np.ndindex(part["mean"].shape if max(size) <= 16 else (0, 0)):
            mean, high, lost = (part[name].values[y, x] for name in ("mean", "high", "diverged"))
            text = f"{mean:.3g}" + f"\n±{high - mean:.2g}" * bool(np.isfinite(high))
            text += f"\n{lost} diverged" * bool(lost)
            colour = "white" if scale(mean) < 0.6 else "black"
            axes.text(x, y, text, ha="center", va="center", color=colour, fontsize="small")
    figure.colorbar(image, ax=figure.axes)
    title = f"Final {_label(values.name)}, with 95% intervals over {values.sizes['seed']} seeds"
    figure.suptitle(title, fontsize="medium")
    return figure
