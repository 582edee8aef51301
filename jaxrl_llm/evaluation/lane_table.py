"""A sweep's numbers, with a row for each lane, and the file that holds them.

Methods may have different axes and seeds, so the lanes need not fill a grid.
"""

import dataclasses
import functools
import io
import itertools
import json
import zipfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.storage import formats, lane_names
from jaxrl_llm.storage.paths import Place, at
from jaxrl_llm.storage.urls import hiding_judge_url

if TYPE_CHECKING:
    from jaxrl_llm.policies import Policy

FILE = "metrics.npz"
HELD_OUT = "held_out/"  # the start of the name of a score that is taken every so many steps
LOGGED = "logged/"  # put before the name of a metric that an axis has too
_LAYOUT = ("kind", "axes", "methods", "method_labels")  # settings that are no lane's
_ABOUT = "about.json"  # the one entry of the file that is no metric


class LaneRow(NamedTuple):
    """What is known of a lane apart from its numbers."""

    place: Mapping[str, Any]  # its value on each of its axes, as its name has them
    labels: Mapping[str, Any]  # the same, as tables show them
    shared: Mapping[str, Any]  # the settings of its sweep that are no method's, such as the task
    of_method: Mapping[str, Any]  # those of its method that are not swept, with its name
    policy: "Policy | None" = None
    folder: str | None = None  # what to write where a run's folder is taken


@dataclasses.dataclass(frozen=True, eq=False)
class LaneTable:
    """Each array is `[lanes]`, `[lanes, steps]`, or `[lanes, eval_steps]` if it is held out."""

    rows: Sequence[LaneRow]
    arrays: Mapping[str, np.ndarray]
    steps: np.ndarray
    eval_steps: np.ndarray
    settings: Mapping[str, Any]  # the sweep's, as in its config.json
    fork: Mapping[str, Any] | None

    @functools.cached_property
    def axes(self) -> dict[str, list[Any]]:
        """The labels on every axis that some lane has, with `method` first and `seed` last."""
        return _axes([row.labels for row in self.rows])

    @functools.cached_property
    def by_setting(self) -> list[tuple[dict[str, Any], list[int]]]:
        """Each setting's labels, and the lanes that are its seeds."""
        found: dict[frozenset[Any], tuple[dict[str, Any], list[int]]] = {}
        for i, row in enumerate(self.rows):
            setting = {name: x for name, x in row.labels.items() if name != "seed"}
            found.setdefault(frozenset(setting.items()), (setting, []))[1].append(i)
        return list(found.values())

    @property
    def rule(self) -> Mapping[str, Any] | None:
        """The rule by which `decide` added these lanes, if it added them all."""
        rules = [row.shared.get("rule") for row in self.rows]
        return rules[0] if rules.count(rules[0]) == len(rules) else None

    @property
    def diverged(self) -> np.ndarray:
        return self.arrays["diverged"]

    @property
    def last_steps(self) -> np.ndarray:
        """The step at which each lane ended, which is earlier for one that stopped early."""
        last = self.steps[-1] if len(self.steps) else 0
        return np.nan_to_num(self.arrays.get("last_step", np.full(len(self.rows), last)))

    @functools.cached_property
    def _forked_at(self) -> np.ndarray:
        return np.array([(row.shared.get("fork") or {}).get("step", 0) for row in self.rows])

    @functools.cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        """The arrays, by the names that users write."""
        return {LOGGED + k if k in self.axes else k: x for k, x in self.arrays.items()}

    def values(self, metric: str) -> np.ndarray:
        known = ", ".join(self.metrics)
        require(metric in self.metrics, f"There is no metric {metric}. There are: {known}.")
        return self.metrics[metric]

    def has(self, metric: str) -> bool:
        """Whether any lane has a value of this metric."""
        return metric in self.metrics and bool(np.isfinite(self.metrics[metric]).any())

    def take(self, lanes: Sequence[int]) -> "LaneTable":
        rows, arrays = [self.rows[i] for i in lanes], self.arrays.items()
        return dataclasses.replace(self, rows=rows, arrays={k: x[list(lanes)] for k, x in arrays})

    def in_order(self, axes: Mapping[str, list[Any]]) -> "LaneTable":
        """The lanes in the order of these axes' labels, with the last axis changing fastest."""
        ranks = {name: {x: i for i, x in enumerate(labels)} for name, labels in axes.items()}
        keys = [[x.get(row.labels.get(k), -1) for k, x in ranks.items()] for row in self.rows]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        return self if order == list(range(len(keys))) else self.take(order)

    def final(self, metric: str, share: float = 0.1) -> np.ndarray:
        """Each lane's mean over the last `share` of its steps, or its last held-out score."""
        require(0 <= share <= 1, f"share is a fraction of the steps, from 0 to 1, not {share}.")
        values = self.values(metric)
        if values.ndim == 1:
            return values
        if metric.startswith(HELD_OUT):
            taken = np.isfinite(values) | self.diverged[:, None]
            taken &= self.eval_steps <= self.last_steps[:, None]
            last = np.where(taken, self.eval_steps, -1).max(1, initial=-1, keepdims=True)
            counted = self.eval_steps == last
        else:
            done = np.searchsorted(self.steps, self.last_steps, "right")[:, None]
            before = np.searchsorted(self.steps, self._forked_at, "right")[:, None]
            first = done - np.maximum(1, np.round(share * (done - before)))
            index = np.arange(len(self.steps))
            counted = (first <= index) & (index < done)
            counted &= ~np.isnan(values) | self.diverged[:, None]
        with np.errstate(invalid="ignore"):
            means = np.where(counted, values, 0).sum(1, dtype=float) / counted.sum(1)
        return np.asarray(means, np.result_type(values, np.float32))

    def as_bytes(self) -> bytes:
        """The content of `FILE`."""
        about = {
            "places": [row.place for row in self.rows],
            "eval_steps": self.eval_steps.tolist(),
            "settings": self.settings,
            "fork": self.fork,
            "are_runs": any(row.folder for row in self.rows),
        }
        text = np.frombuffer(json.dumps(about, default=str).encode(), np.uint8)
        arrays: dict[str, Any] = {**self.arrays, _ABOUT: text}
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()


def _axes(places: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    found: dict[str, dict[Any, Any]] = {}
    for place in places:
        for name, value in place.items():
            found.setdefault(name, {}).setdefault(_key(value), value)
    names = sorted(found, key=lambda name: (name != "method", name == "seed"))
    return {name: list(found[name].values()) for name in names}


def _key(value: Any) -> Any:
    """Equal for 1 and 1.0, and not for 1 and True. A list has one too."""
    return value if type(value) in (int, float) else repr(value)


def _labels(values: list[Any]) -> list[Any]:
    """An axis's values if they are all numbers or all switches, and otherwise their text."""
    kinds = set(map(type, values))
    if kinds <= {int, float} or kinds == {bool}:
        return values
    texts = list(map(str, values))
    return [f"{x} {i}" if texts.count(x) > 1 else x for i, x in enumerate(texts, 1)]


def labelled(places: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The places, with each value as tables show it."""
    labels = {
        name: dict(zip(map(_key, values), _labels(values), strict=True))
        for name, values in _axes(places).items()
    }
    return [{name: labels[name][_key(x)] for name, x in place.items()} for place in places]


def _of_methods(
    places: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]
) -> list[Mapping[str, Any]]:
    """The settings of each lane's method. The sweep lists them in the order of its methods."""
    listed = settings.get("methods", ())
    names = settings.get("method_labels") or settings.get("axes", {}).get("method")
    names = names or [x["method"] for x in listed]  # format 1 has no label for a lone method
    known = {name: x | {"method": name} for name, x in zip(names, listed, strict=False)}
    only = next(iter(known), None)
    wanted = [place.get("method", only) for place in places]
    return [known.setdefault(name, {"method": name} if name else {}) for name in wanted]


def of(
    places: Sequence[Mapping[str, Any]],
    arrays: Mapping[str, np.ndarray],
    settings: Mapping[str, Any],
    eval_steps: Sequence[int] = (),
    fork: Mapping[str, Any] | None = None,
    policies: Sequence["Policy | None"] | None = None,
    folders: Sequence[str | None] | None = None,
) -> LaneTable:
    """A table of these lanes, in the order of their axes."""
    shared = {k: x for k, x in settings.items() if k not in _LAYOUT}
    shared |= {"fork": fork} if fork else {}
    nothing = [None] * len(places)
    columns = places, labelled(places), [shared] * len(places), _of_methods(places, settings)
    rows = [
        LaneRow(*x) for x in zip(*columns, policies or nothing, folders or nothing, strict=True)
    ]
    arrays = {name: np.asarray(x) for name, x in arrays.items() if name != "step"}
    arrays["diverged"] = arrays["diverged"] == 1
    curves = (x for name, x in arrays.items() if x.ndim == 2 and not name.startswith(HELD_OUT))
    steps = (
        (fork["step"] if fork else 0) + 1 + np.arange(max((x.shape[1] for x in curves), default=0))
    )
    table = LaneTable(rows, arrays, steps, np.array(eval_steps, int), settings, fork)
    return table.in_order(table.axes)


def _from_grid(arrays: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> LaneTable:
    """Read format 1, whose arrays have a dimension for each axis."""
    axes = {name: _labels(values) for name, values in settings["axes"].items()}
    places = [dict(zip(axes, x, strict=True)) for x in itertools.product(*axes.values())]
    flat = {
        name.removeprefix(LOGGED): x.reshape(len(places), *x.shape[len(axes) :])
        for name, x in arrays.items()
    }
    fork, steps = settings.get("fork"), flat["reward"].shape[1]
    by_source = {name: x[:, None] for name, x in flat.items() if name.startswith(HELD_OUT)}
    last = [(fork["step"] if fork else 0) + steps] if by_source else []  # its only evaluation
    return of(places, flat | by_source, settings, last, fork)


def _selected(lanes: LaneTable, name: str, strict: bool) -> LaneTable:
    """The lanes that `AXIS=VALUE,...` names."""
    names = [lane_names.name_of(row.place) for row in lanes.rows]
    if name in names:
        return lanes.take([names.index(name)])
    for axis, text in lane_names.parsed(name).items():
        if axis not in lanes.axes:  # which may name a setting that was not swept
            fixed = ({**row.shared, **row.of_method} for row in lanes.rows)
            require(
                all(axis in x and lane_names.matches(x[axis], text) for x in fixed),
                f"There is no axis {axis}. There are: {', '.join(lanes.axes)}.",
            )
            continue
        matching = {
            i
            for i, row in enumerate(lanes.rows)
            if axis in row.place and lane_names.matches(row.place[axis], text)
        }
        require(matching, f"{axis} has {lanes.axes[axis]}, not {text!r}.")
        lacking = {i for i, row in enumerate(lanes.rows) if axis not in row.place}
        lanes = lanes.take(sorted(matching if strict else matching | lacking))
    return lanes


def load(folder: Place, strict: bool = False) -> LaneTable:
    """The lanes of `SWEEP`, or those of `SWEEP:AXIS=VALUE,...` or `SWEEP:best`.

    A method that lacks a named axis is at all its values, or with `strict` at none.
    """
    named = lane_names.split(str(folder))
    if not named or named[2] or not (at(named[0]) / FILE).is_file():
        return _read(folder)
    sweep, name, _ = named
    if name == lane_names.BEST:
        best = at(sweep) / lane_names.BEST_FILE
        require(best.is_file(), f"{sweep} has no best lane. Name one, as in {sweep}:seed=0.")
        name = best.read_bytes().decode().strip()
    return _selected(_read(sweep), name, strict)


def _read(folder: Place) -> LaneTable:
    path = at(folder)
    require((path / FILE).is_file(), f"{folder} does not hold a finished sweep.")
    content = (path / FILE).read_bytes()
    try:
        with np.load(io.BytesIO(content)) as file:
            arrays = dict(file)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path / FILE} is damaged. Repeat the sweep's command.") from None
    if _ABOUT not in arrays:
        return _from_grid(arrays, formats.read_settings(path))
    if (path / "config.json").is_file():
        formats.read_settings(path)  # which refuses the folder of a later release
    about = json.loads(arrays.pop(_ABOUT).tobytes(), object_hook=hiding_judge_url)
    places = about["places"]
    folders = [f"{path}:{lane_names.name_of(x)}" for x in places] if about["are_runs"] else None
    return of(places, arrays, about["settings"], about["eval_steps"], about["fork"], None, folders)
