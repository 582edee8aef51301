"""A sweep's page: its settings ranked, their curves over seeds, and a panel for each lane."""

import contextlib
import dataclasses
import functools
import os
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_llm.errors import InputError
from jaxrl_llm.evaluation import joining, over_seeds, tables
from jaxrl_llm.evaluation.comparison import compare
from jaxrl_llm.evaluation.lane_table import HELD_OUT, LOGGED, LaneTable
from jaxrl_llm.evaluation.runs import Runs
from jaxrl_llm.report import charts, ordering, rounding
from jaxrl_llm.report.templates import template
from jaxrl_llm.storage import lane_names
from jaxrl_llm.storage import lanes as stored_lanes
from jaxrl_llm.storage.formats import CODE_SETTINGS
from jaxrl_llm.storage.paths import AnyPath, at

_COLOURS = 10  # the settings that share a chart
_POINTS = 50  # along a curve
# These keep the page of any sweep to a few megabytes.
_MOST_SETTINGS, _MOST_LANES, _MOST_LANE_CHARTS, _MOST_SETTING_CHARTS = 1000, 2000, 4000, 100

_chart = functools.partial(charts.chart, cut_bands=True)


def _ranked(lanes: LaneTable, metric: str) -> list[int]:
    """The settings, from the highest mean down."""
    means = over_seeds.finals(lanes, metric).mean
    return list(np.argsort(np.where(np.isfinite(means), -means, np.inf), kind="stable").tolist())


def _leaders(lanes: LaneTable, ranked: Sequence[int]) -> list[int]:
    """Each method's best setting."""
    best: dict[Any, int] = {}
    for i in ranked:
        setting = lanes.by_setting[i][0]
        best.setdefault((setting.get(joining.AXIS), setting.get("method")), i)
    return list(best.values())


def _label(setting: Mapping[str, Any]) -> str:
    texts = {name: f"{x:.4g}" if isinstance(x, float) else str(x) for name, x in setting.items()}
    return ", ".join(x if name == "method" else f"{name}={x}" for name, x in texts.items())


def _metrics_shown(lanes: LaneTable) -> list[str]:
    """Those that vary by more than rounding, with the main ones first. Timings are left out."""
    main = [over_seeds.curve_of(lanes, name) for name in tables.main_metrics(lanes)]
    curves = {name: x for name, x in lanes.metrics.items() if x.ndim == 2}
    clean = rounding.without_noise({k: x for k, x in curves.items() if not k.startswith(HELD_OUT)})
    prefixes = {name.partition("/")[0] for name in curves if "/" in name}
    varying = []
    for name in sorted(curves, key=ordering.in_order):
        values = clean.get(name, curves[name])
        values = values[np.isfinite(values)]
        is_idle = ordering.place(name, prefixes)[0] == ordering.SPEED or name.endswith("/problems")
        if values.size and (name in main or not (is_idle or rounding.is_constant(values))):
            varying.append(name)
    first = [name for name in main if name in varying]
    return list(dict.fromkeys([*map(str, first), *varying]))


def _title(metric: str) -> str:
    return re.sub(f"^{HELD_OUT}", "held-out ", metric)


def _curves(lanes: LaneTable, metric: str, colours: Mapping[int, int]) -> dict[int, charts.Curve]:
    """The mean and the interval of each of these settings that has a value."""
    steps, (mean, low, high) = over_seeds.curves(lanes, metric, _POINTS)
    return {
        i: charts.curve(colour, steps, mean[i], (low[i], high[i]))
        for i, colour in colours.items()
        if np.isfinite(mean[i]).any()
    }


def _sections(lanes: LaneTable, last_step: int) -> dict[str, list[Any]]:
    """A chart for each metric, with a curve for each setting of `lanes`."""
    metrics = _metrics_shown(lanes)
    prefixes = {name.partition("/")[0] for name in metrics if "/" in name}
    prefixes.discard(LOGGED.strip("/"))
    found: dict[str, list[Any]] = {"held_out": [], "": []}
    for name in metrics:
        if curves := _curves(lanes, name, {i: i for i in range(len(lanes.by_setting))}):
            chart = _chart(_title(name), list(curves.values()), last_step)
            found.setdefault(ordering.place(name, prefixes)[0], []).append(chart)
    return {prefix: each for prefix, each in found.items() if each}


@functools.cache
def _points() -> np.ndarray:
    """The text of each point of a chart, by its x and y. After the last y comes a missing one."""
    return np.array([[*(f"{x},{y} " for y in range(101)), ""] for x in range(101)], object)


def _lane_charts(lanes: LaneTable, metric: str, last_step: int) -> list[dict[str, Any] | None]:
    """Each lane's own curve, unless it is always 0, laid out for all the lanes at once."""
    steps, values = over_seeds.lane_curves(lanes, metric, _POINTS)
    known = np.isfinite(values)
    values = np.where(known, values, np.nan).astype(float)
    low, high = np.fmin.reduce(values, 1)[:, None], np.fmax.reduce(values, 1)[:, None]
    with np.errstate(invalid="ignore"):
        down = np.where(high > low, 100 * (high - values) / (high - low), 50)
    across = np.round(100 * steps / last_step).astype(int)
    points = _points()[across, np.where(known, np.round(down), 101).astype(int)].tolist()
    columns = points, known.sum(1), low[:, 0], high[:, 0], lanes.final(metric)
    title = _title(metric)
    return [
        {"title": title, "points": "".join(line), "count": n, "low": a, "high": b, "final": final}
        if n and (a or b or metric == "reward")
        else None
        for line, n, a, b, final in zip(*columns, strict=True)
    ]


def _links(lanes: LaneTable, home: AnyPath | None) -> list[str | None]:
    """The address of each lane's own page, if it has one, from a page in the folder `home`."""

    @functools.cache
    def pages_of(name: str) -> dict[str, str]:
        sweep = at(name).resolve()
        folder = home.resolve() if home else sweep
        if folder != sweep and not (isinstance(sweep, Path) and isinstance(folder, Path)):
            return {}
        way = "" if folder == sweep else Path(os.path.relpath(str(sweep), str(folder))).as_posix()
        pages = stored_lanes.pages(sweep).items()
        return {lane: urllib.parse.quote(f"{way}/{x}" if way else x) for lane, x in pages}

    named = (lane_names.split(row.folder or "") for row in lanes.rows)
    return [pages_of(x[0]).get(x[1]) if x else None for x in named]


def _panels(lanes: LaneTable, last_step: int) -> list[dict[str, Any]]:
    """What each lane's panel shows."""
    metrics = _metrics_shown(lanes)
    shown = metrics[: max(1, _MOST_LANE_CHARTS // len(lanes.rows))]
    by_metric = [_lane_charts(lanes, name, last_step) for name in shown]
    return [
        {
            "last_step": lanes.last_steps[i],
            "charts": [each[i] for each in by_metric if each[i]],
            "left_out": len(metrics) - len(shown),
        }
        for i in range(len(lanes.rows))
    ]


def _settings(lanes: LaneTable) -> dict[str, Any]:
    """The settings that are not swept, with a column for each method and each joined sweep."""
    rows = {(id(row.shared), id(row.of_method)): row for row in lanes.rows}.values()
    each = [{**row.shared, **row.of_method, **dict.fromkeys(row.place, "swept")} for row in rows]
    for settings, row in zip(each, rows, strict=True):
        settings |= {k: row.place[k] for k in (joining.AXIS, "method") if k in row.place}
    names = dict.fromkeys(k for x in each for k in x if k not in (*CODE_SETTINGS, "seed"))
    table = {name: [x.get(name, "—") for x in each] for name in names}
    return {
        "differing": {k: row for k, row in table.items() if row.count(row[0]) < len(row)},
        "shared": {k: row[:1] for k, row in table.items() if row.count(row[0]) == len(row)},
    }


def _over_seeds(lanes: LaneTable, ranked: Sequence[int], last_step: int) -> dict[str, Any]:
    """The charts of the settings' means, and the settings that have a colour in them."""
    names = [_label(setting) or "mean" for setting, _ in lanes.by_setting]
    leaders = _leaders(lanes, ranked)[:_COLOURS]
    coloured = sorted(list(dict.fromkeys([*leaders, *ranked]))[:_COLOURS])
    part = lanes.take([lane for i in coloured for lane in lanes.by_setting[i][1]])
    metric = over_seeds.curve_of(lanes, over_seeds.default_metric(lanes)) or "reward"
    first = sorted(leaders) if len(leaders) > 1 else coloured
    main = list(_curves(lanes, metric, {i: coloured.index(i) for i in first}).values())
    each = {}
    if len(ranked) > _COLOURS:
        each = _curves(lanes, metric, dict.fromkeys(sorted(ranked[:_MOST_SETTING_CHARTS]), 0))
    return {
        "coloured": coloured,
        "keys": [names[i] for i in coloured],
        "main": _chart(_title(metric), main, last_step) if main else None,
        "is_tuned": len(first) < len(ranked) and len(leaders) > 1,
        "sections": _sections(part, last_step),
        "one_each": [
            _chart(names[i], [x], last_step, list(each.values())) for i, x in each.items()
        ],
    }


def _verdicts(lanes: LaneTable, ranked: Sequence[int]) -> list[str]:
    """If `decide` added these lanes, what `compare` says of the leader and each other method."""
    if not lanes.rule or len(_leaders(lanes, ranked)) < len(ranked):
        return []
    found = []
    for other in ranked[1:]:
        (a, first), (b, second) = (lanes.by_setting[i] for i in sorted((ranked[0], other)))
        with contextlib.suppress(InputError):  # such as too few seeds so far
            result = compare(Runs(lanes.take(first)), Runs(lanes.take(second)))
            brief = dataclasses.replace(result, settings={})  # which the page lists further down
            found.append(f"A is {_label(a)}. B is {_label(b)}.\n{brief}")
    return found


def page(lanes: LaneTable, home: AnyPath | None = None) -> str:
    """The HTML of a page for the folder `home`, which is by default the sweep's own."""
    metric, main = over_seeds.default_metric(lanes), tables.main_metrics(lanes)
    ranked, last_step = _ranked(lanes, metric), int(lanes.steps.max(initial=1))
    seeds, listed = [own for _, own in lanes.by_setting], ranked[:_MOST_SETTINGS]
    opened = [i for setting in listed for i in seeds[setting]][:_MOST_LANES]
    links, final = _links(lanes, home), lanes.final(metric)
    about = {
        i: {
            "id": f"lane{i}",
            "name": lane_names.name_of(lanes.rows[i].place),
            "row": lanes.rows[i],
            "href": links[i] or f"#lane{i}",
            "diverged": lanes.diverged[i],
            "final": final[i],
        }
        for i in opened
    }
    inside = [i for i in opened if not links[i]]
    panels = _panels(lanes.take(inside), last_step) if inside else []
    cells = {name: tables.with_intervals(over_seeds.finals(lanes, name)) for name in main}
    best = over_seeds.best_lane(lanes, metric)
    return template("sweep").render(
        methods=list(dict.fromkeys(str(row.of_method.get("method", "")) for row in lanes.rows)),
        tasks=list(dict.fromkeys(str(row.shared.get("task", "")) for row in lanes.rows)),
        counts={"lanes": len(lanes.rows), "settings": len(seeds), "opened": len(opened)},
        last_step=last_step,
        diverged=int(lanes.diverged.sum()),
        single=all(len(own) == 1 for own in seeds),
        metric=metric,
        verdicts=_verdicts(lanes, ranked),
        best=None if best is None else about.get(best),
        axes=list(lanes.axes)[:-1],
        columns=main,
        rows=[
            {
                "number": i,
                "labels": lanes.by_setting[i][0],
                "cells": [cells[name][i] for name in main],
                "lanes": [about[lane] for lane in seeds[i] if lane in about],
            }
            for i in listed
        ],
        panels=[about[i] | panel for i, panel in zip(inside, panels, strict=True)],
        **_over_seeds(lanes, ranked, last_step),
        **_settings(lanes),
    )
