"""Learning curves and heat maps of a sweep."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl_llm.errors import require
from jaxrl_llm.evaluation import over_seeds
from jaxrl_llm.evaluation.lane_table import HELD_OUT, LaneTable

MAX_PANELS = 36
_MOST_NAMED = 24  # lines in a legend
_Place = Mapping[str, Any]


def _label(value: Any) -> str:
    text = f"{value:.3g}" if isinstance(value, float) else str(value)
    return (text if len(text) <= 40 else f"{text[:20]}…{text[-19:]}").replace("$", r"\$")


def _title(place: _Place) -> str:
    return ", ".join(
        _label(x) if name == "method" else f"{_label(name)}={_label(x)}"
        for name, x in place.items()
    )


def _seeds(lanes: LaneTable) -> str:
    counts = over_seeds.counts(lanes)["seeds"]
    fewest, most = min(counts), max(counts)
    return f"{fewest} to {most} seeds" if fewest < most else f"{most} seed{'s' * (most > 1)}"


def _values(lanes: LaneTable, axis: str) -> list[Any]:
    """An axis's labels, with numbers in rising order."""
    labels = lanes.axes[axis]
    return labels if isinstance(labels[0], str) else sorted(labels)


def _is_at(setting: _Place, place: _Place) -> bool:
    """A method that lacks an axis is at every value of it."""
    return all(setting.get(name, x) == x for name, x in place.items())


def panel_places(lanes: LaneTable, across: Sequence[str]) -> list[_Place]:
    """A place along the axes `across` for each panel, so that every setting is in some panel."""
    settings = [setting for setting, _ in lanes.by_setting]
    own = dict.fromkeys(tuple((k, x[k]) for k in across if k in x) for x in settings)
    places: list[_Place] = [dict(x) for x in own]
    # A setting with fewer axes needs no panel of its own, since it joins the others' panels.
    shapes = {frozenset(place) for place in places}
    within = {
        frozenset((k, place[k]) for k in shape)
        for place in places
        for shape in shapes
        if shape < place.keys()
    }
    return [place for place in places if frozenset(place.items()) not in within]


def _panels(
    places: Sequence[_Place], size: tuple[float, float], ax: Axes | Sequence[Axes] | None
) -> tuple[Figure, Iterator[tuple[Axes, _Place]]]:
    """A figure, and its axes for each place."""
    if ax is None:
        require(
            len(places) <= MAX_PANELS,
            f"This plot would have {len(places)} panels and the limit is {MAX_PANELS}. "
            "Select part of the sweep first, with Runs.sel.",
        )
        columns = len(places) if len(places) <= 3 else math.ceil(len(places) ** 0.5)
        rows = math.ceil(len(places) / columns)
        figure = Figure(figsize=(size[0] * columns + 1.5, size[1] * rows), layout="constrained")
        given = [figure.add_subplot(rows, columns, i + 1) for i in range(len(places))]
    else:
        given = list(np.ravel(np.array(ax, object)))
        require(all(isinstance(x, Axes) for x in given), f"ax takes Matplotlib axes, not {ax!r}.")
        require(
            len(given) == len(places),
            f"This plot has {len(places)} panels, and ax has {len(given)} axes. Give as many, "
            "or select part of the sweep first, with Runs.sel.",
        )
    for axes, place in zip(given, places, strict=True):
        if place:
            axes.set_title(_title(place))
    root = given[0].figure.figure
    assert isinstance(root, Figure)
    return root, zip(given, places, strict=True)


def curves(
    lanes: LaneTable,
    metric: str,
    lines: Sequence[str],
    across: Sequence[str],
    ax: Axes | Sequence[Axes] | None = None,
) -> Figure:
    """A line for each place on the axes `lines`, and a panel for each on the axes `across`."""
    steps, band = over_seeds.curves(lanes, metric)
    is_held_out = str(over_seeds.curve_of(lanes, metric)).startswith(HELD_OUT)
    settings = [setting for setting, _ in lanes.by_setting]
    keys = [tuple((k, setting[k]) for k in lines if k in setting) for setting in settings]
    distinct = list(dict.fromkeys(keys))
    shades = mpl.colormaps["viridis"](np.linspace(0, 1, len(distinct)))
    colours = {k: f"C{i}" if len(distinct) <= 10 else shades[i] for i, k in enumerate(distinct)}
    figure, panels = _panels(panel_places(lanes, across), (4.5, 3.4), ax)
    handles = {}
    for axes, place in panels:
        for i in (i for i, setting in enumerate(settings) if _is_at(setting, place)):
            key, shown = keys[i], np.isfinite(band.mean[i]) | (not is_held_out)
            x, (mean, low, high) = steps[shown], (part[i, shown] for part in band)
            label = _label(key[0][1]) if len(key) == len(lines) == 1 else _title(dict(key))
            # Axes that the caller gave go on with their own cycle of colours.
            colour = None if isinstance(ax, Axes) and len(distinct) <= 10 else colours[key]
            marker = "o" if len(x) <= (25 if is_held_out else 1) else None
            (line,) = axes.plot(x, mean, color=colour, label=label, marker=marker, markersize=3)
            axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, lw=0)
            handles[key] = line
        axes.set(
            xlabel="step", ylabel="held-out reward" if metric == "held_out" else _label(metric)
        )
        axes.xaxis.set_major_locator(
            mpl.ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True)
        )
        if ax is None:
            axes.sharey(figure.axes[0])
    title = _label(lines[0]) if len(lines) == 1 else None
    if ax is None:
        figure.suptitle(f"Mean and 95% interval over {_seeds(lanes)}", fontsize="medium")
    if lines and ax is None:
        named = list(handles.values())[:: math.ceil(len(handles) / _MOST_NAMED)]
        labels = [str(line.get_label()) for line in named]
        columns = 1 + (len(named) > 12)
        figure.legend(named, labels, title=title, loc="outside right center", ncols=columns)
        width = columns * (0.7 + 0.08 * max(map(len, labels)))  # in inches, of which 1.5 are there
        figure.set_figwidth(figure.get_figwidth() + max(0, width - 1.5))
    elif lines:
        axes.legend(title=title)
    return figure


def heat_map(
    lanes: LaneTable,
    metric: str,
    share: float,
    sides: Sequence[str],
    across: Sequence[str],
    ax: Axes | Sequence[Axes] | None = None,
) -> Figure:
    """Up to two axes `sides` as rows and columns, and a panel for each place on those `across`."""
    band, diverged = over_seeds.finals(lanes, metric, share), over_seeds.counts(lanes)["diverged"]
    rows, columns = [*sides, "", ""][:2]
    ticks = {name: _values(lanes, name) if name else [""] for name in (rows, columns)}
    shape = len(ticks[rows]), len(ticks[columns])
    size = 1.2 + 0.8 * shape[1], 1.5 + 0.55 * shape[0]
    panel = min(max(size[0], 4), 16), min(size[1], 16)
    figure, panels = _panels(panel_places(lanes, across), panel, ax)
    finite = band.mean[np.isfinite(band.mean)]
    scale = mpl.colors.Normalize(*((finite.min(), finite.max()) if finite.size else (0, 1)))
    drawn = []
    for axes, place in panels:
        cells: dict[tuple[int, ...], int] = {}
        for i, (setting, _) in enumerate(lanes.by_setting):
            if _is_at(setting, place):
                along = (
                    [ticks[k].index(setting[k])] if k in setting else range(len(ticks[k]))
                    for k in (rows, columns)
                )
                cells |= dict.fromkeys(itertools.product(*along), i)
        means = np.full(shape, np.nan)
        for cell, i in cells.items():
            means[cell] = band.mean[i]
        image = axes.imshow(means, norm=scale, aspect="auto")
        for name, axis in ((rows, axes.yaxis), (columns, axes.xaxis)):
            axis.set_ticks(range(len(ticks[name])), map(_label, ticks[name]))
            axis.set_label_text(_label(name))
        for (y, x), i in cells.items() if max(size) <= 16 else ():
            mean, half = band.mean[i], band.high[i] - band.mean[i]
            text = f"{mean:.3g}" + f"\n±{half:.2g}" * bool(np.isfinite(half))
            text += f"\n{diverged[i]} diverged" * bool(diverged[i])
            colour = "white" if scale(mean) < 0.6 else "black"
            note = axes.text(x, y, text, ha="center", va="center", color=colour, fontsize="small")
            note.set_in_layout(False)  # measuring each would take longer than all the drawing
        drawn.append(axes)
    drawn[0].figure.colorbar(image, ax=drawn)
    if ax is None:
        title = f"Final {_label(metric)}, with 95% intervals over {_seeds(lanes)}"
        figure.suptitle(title, fontsize="medium")
    return figure
