"""Put the lanes of several sweeps into one table, without taking unlike lanes for seeds."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_llm.errors import require
from jaxrl_llm.evaluation import lane_table
from jaxrl_llm.evaluation.lane_table import HELD_OUT, LaneRow, LaneTable
from jaxrl_llm.storage import lane_names
from jaxrl_llm.storage.formats import FREE_SETTINGS, differing, is_earlier

AXIS = "sweep"  # which tells named sweeps apart
_APART = "To keep them apart, give Runs.join a dict from a name to each, or summary --apart."
_MAY_BE_AXES = ("temperature", "lora_rank", "lora_alpha")
# These follow from the method or from how the sweep was laid out.
_IGNORED = {*FREE_SETTINGS, "optimizer_by_tensor", "stacked_optimizer", "rule"}
_IGNORED -= {"sweep_steps", "reward_source"}
_IF_BOTH_HAVE = ("teacher_weights", "reward_source")
_SAID = {"sweep_steps": "steps", "starting_policy": "model", "reward_source": "rewards' code"}


def _require_alike(rows: Sequence[LaneRow], axes: set[str]) -> None:
    """Refuse lanes that differ in more than their methods' settings, as in their task or data."""
    distinct = {id(row.shared): row.shared for row in rows}.values()
    ignored = _IGNORED | axes
    if "lora_rank" in axes:  # the digest of the weights covers adapters too, so the names must do
        ignored = (ignored | {"starting_policy"}) - {"model"}
    for a, b in itertools.combinations(distinct, 2):
        names = [
            name
            for name, values in differing(a, b).items()
            if name not in ignored and not (name in _IF_BOTH_HAVE and None in values)
        ]
        if is_earlier(a) != is_earlier(b):  # those releases recorded code in another way
            names = [name for name in names if name != "reward_source"]
        said = ", ".join(sorted({_SAID.get(name, name) for name in names}))
        require(not names, f"These sweeps differ in their {said}. {_APART}")


def _places(rows: Sequence[LaneRow]) -> list[dict[str, Any]]:
    """Each lane's place, with an axis more for each setting that the sweeps fixed differently."""
    axes = dict.fromkeys(name for row in rows for name in row.place)
    by_method: dict[Any, dict[int, LaneRow]] = {}
    for row in rows:
        by_method.setdefault(row.of_method.get("method"), {})[id(row.of_method)] = row
    own_axes = {}
    for method, each in by_method.items():
        names = {name: None for row in each.values() for name in row.place}
        for a, b in itertools.combinations(each.values(), 2):
            names |= dict.fromkeys(sorted(differing(a.of_method, b.of_method)))
        own_axes[method] = names
    for name in _MAY_BE_AXES:
        if name in axes or len({repr(row.shared.get(name)) for row in rows}) > 1:
            own_axes = {method: names | {name: None} for method, names in own_axes.items()}
    places = []
    for row in rows:
        fixed, method = {**row.shared, **row.of_method}, row.of_method.get("method")
        names = {"method": None} if len(by_method) > 1 else {}
        names |= own_axes[method]
        known = (name for name in names if name in row.place or name in (*fixed, *_MAY_BE_AXES))
        places.append(
            {name: row.place.get(name, fixed.get(name)) for name in known} | {**row.place}
        )
    return places


def _arrays(tables: Sequence[LaneTable], steps: Any, eval_steps: Any) -> dict[str, np.ndarray]:
    """Every sweep's arrays on common steps, with NaN where it has no value."""
    ends = np.cumsum([len(table.rows) for table in tables])
    found: dict[str, np.ndarray] = {}
    for table, end in zip(tables, ends, strict=True):
        rows = slice(end - len(table.rows), end)
        for name, values in {**table.arrays, "last_step": table.last_steps}.items():
            if name.startswith(HELD_OUT):
                target = found.setdefault(name, np.full((ends[-1], len(eval_steps)), np.nan))
                target[rows, np.searchsorted(eval_steps, table.eval_steps)] = values
            elif values.ndim == 2:
                if name not in found:
                    found[name] = np.full((ends[-1], len(steps)), np.nan, values.dtype)
                found[name][rows, np.searchsorted(steps, table.steps)] = values
            else:
                found.setdefault(name, np.full(ends[-1], np.nan))[rows] = values
    return found | {"diverged": found["diverged"] == 1}


def _once_each(lanes: LaneTable) -> LaneTable:
    """Without the repeats of a lane that several sweeps trained, such as a baseline's."""
    first: dict[frozenset[Any], int] = {}
    rewards = lanes.arrays["reward"]
    for i, row in enumerate(lanes.rows):
        earlier = first.setdefault(frozenset(row.labels.items()), i)
        require(
            earlier == i or np.allclose(rewards[earlier], rewards[i], 1e-4, 1e-6, equal_nan=True),
            f"Two sweeps have the lane {lane_names.name_of(row.place)}, with different results. "
            f"Select it from only one of them. {_APART}",
        )
    return lanes.take(list(first.values()))


def joined(tables: Sequence[LaneTable], names: Sequence[str] | None = None) -> LaneTable:
    """The lanes of all the tables. With `names`, one for each, those are an axis."""
    rows = [row for table in tables for row in table.rows]
    places: Sequence[Mapping[str, Any]] = _places(rows)
    if names is None:
        _require_alike(rows, {name for place in places for name in place})
    else:
        require(not any(AXIS in x for x in places), f"These results already have an axis {AXIS}.")
        each = (name for name, table in zip(names, tables, strict=True) for _ in table.rows)
        places = [{AXIS: name, **place} for name, place in zip(each, places, strict=True)]
    rows = [
        row._replace(place=place, labels=labels)
        for row, place, labels in zip(rows, places, lane_table.labelled(places), strict=True)
    ]
    steps = np.unique(np.concatenate([table.steps for table in tables]))
    eval_steps = np.unique(np.concatenate([table.eval_steps for table in tables]))
    lanes = dataclasses.replace(
        tables[0],
        rows=rows,
        arrays=_arrays(tables, steps, eval_steps),
        steps=steps,
        eval_steps=eval_steps,
        fork=tables[0].fork if all(x.fork == tables[0].fork for x in tables) else None,
    )
    rising = {k: x if isinstance(x[0], str) else sorted(x) for k, x in lanes.axes.items()}
    return _once_each(lanes).in_order(rising)
