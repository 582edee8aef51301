"""List the lanes of a sweep of format 1, which stored only its axes and its batches' widths.

Which lanes shared a program depends on the methods' code, so this takes the sweep's command.
"""

import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl_llm.run import folder, identity
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.storage.formats import read_settings
from jaxrl_llm.storage.lanes import INDEX, StoredBatch
from jaxrl_llm.storage.paths import AnyPath
from jaxrl_llm.sweeps.batches import cut
from jaxrl_llm.sweeps.grid import Grid
from jaxrl_llm.sweeps.lane_settings import LaneSettings

_WIDTHS = "lanes/widths.json"


def holds(sweep: AnyPath) -> bool:
    is_listed = (sweep / INDEX).is_file()
    return not is_listed and (sweep / _WIDTHS).is_file() and any(sweep.glob("lanes/*/*.npz"))


def _among(values: list[Any], labels: list[Any]) -> list[Any]:
    if folder.plain(values) == labels:  # in which two functions may have one name
        return values
    return [x for label in labels for x in values if folder.plain(x) == label]


def _as_it_began(layout: Grid, before: Mapping[str, Any]) -> Grid:
    """`layout` without the methods, values and seeds that it adds to the stored sweep."""
    axes = before["axes"]
    named = axes.get("method", [before["methods"][0]["method"]])
    methods = [name for name in named if name in layout.recipes] or [*layout.recipes]
    own_axes = {}
    for method in methods:
        now = layout.own_axes[method]
        stored = {
            name: _among(now[name], x) or now[name] for name, x in axes.items() if name in now
        }
        own_axes[method] = stored | {name: x for name, x in now.items() if name not in stored}
    return dataclasses.replace(
        layout,
        recipes={name: layout.recipes[name] for name in methods},
        own_axes=own_axes,
        seeds=_among(layout.seeds, axes["seed"]) or layout.seeds,
    )


def batches(
    sweep: AnyPath,
    layout: Grid,
    groups_of: Callable[[Grid], list[LaneGroup]],
    settings: LaneSettings,
) -> list[StoredBatch]:
    """The stored batches, if `layout` has all their lanes with the same settings."""
    before = read_settings(sweep)
    began = _as_it_began(layout, before)
    groups = groups_of(began)
    now = settings.of_sweep(began, groups) | settings.code_of_all(groups)
    del now["method_labels"]  # which format 1 did not store
    first = next(iter(began.own_axes.values()))
    now["axes"] = {name: folder.plain(first.get(name, x)) for name, x in now["axes"].items()}
    folder.require_unchanged(sweep, identity.changes(before, now))
    widths = json.loads((sweep / _WIDTHS).read_bytes())
    if len(widths) != len(groups):
        folder.require_unchanged(sweep, ["its lanes compiled into other programs"])
    found: list[StoredBatch] = []
    for number, (group, width) in enumerate(zip(groups, widths, strict=True), 1):
        names = (f"{number}-{part}" for part in itertools.count(1))
        found += [planned.batch for planned in cut(group, width, names, settings)]
    if identity.rewards_were_edited(before, now):
        found = [dataclasses.replace(x, settings=x.settings | {"reward_source": ""}) for x in found]
    steps = {"steps": before["sweep_steps"]}
    return [dataclasses.replace(x, settings=x.settings | steps) for x in found]
