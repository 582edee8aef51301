"""Divide a sweep's lanes into batches: those that its folder holds, and new ones for the rest."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl_llm.errors import require
from jaxrl_llm.run import folder, identity
from jaxrl_llm.run.lane_groups import Lane, LaneGroup
from jaxrl_llm.storage.lanes import StoredBatch, StoredLane, each_lane
from jaxrl_llm.sweeps.grid import Grid
from jaxrl_llm.sweeps.lane_settings import LaneSettings


class Planned(NamedTuple):
    batch: StoredBatch  # as the index has it
    group: LaneGroup  # with the batch's lanes alone
    now: dict[str, Any]  # the batch's settings as this job has them, such as its steps


def _hashable(label: Any) -> Any:
    if isinstance(label, Mapping):
        return repr(label)
    return tuple(map(_hashable, label)) if isinstance(label, list) else label


def key_of(method: str, values: Mapping[str, Any], layout: Grid) -> tuple[Any, ...]:
    """What tells a lane from the others of `layout`, also if it was stored with other axes."""
    axes = [*layout.own_axes.get(method, ()), "seed"]
    return method, *(_hashable(values.get(axis)) for axis in axes)


def _differences(lane: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in lane.items() if name not in first or x != first[name]}


def cut(
    group: LaneGroup, width: int, names: Iterator[str], settings: LaneSettings
) -> Iterator[Planned]:
    """A group's lanes in batches of `width`, whose folders take the next of the `names`."""
    probed = group.fullest_numbers
    fixed = {name: str(x) for name, x in group.fixed.items()}
    for start in range(0, len(group.lanes), width):
        lanes = group.lanes[start : start + width]
        each = [settings.of(group, lane) for lane in lanes]
        batch = StoredBatch(
            name=next(names),
            width=width,
            method=group.name,
            traced=list(probed),
            fixed=fixed,
            probed=probed,
            settings=each[0] | settings.code(group, probed),
            places=[lane.place for lane in lanes],
            own=[_differences(x, each[0]) for x in each],
        )
        yield Planned(batch, group._replace(lanes=lanes), batch.settings)


def _as_stored(batch: StoredBatch, found: Sequence[tuple[LaneGroup, Lane]]) -> LaneGroup:
    """These lanes with the program that they began in, whose state may differ from another's."""
    lanes = []
    for stored, (group, lane) in zip(each_lane([batch]), found, strict=True):
        given = stored.values | group.fixed | lane.numbers
        lanes.append(lane._replace(numbers={name: given[name] for name in batch.traced}))
    group, first = found[0]
    fixed = {k: x for k, x in (group.fixed | first.numbers).items() if k not in batch.traced}
    return group._replace(fixed=fixed, lanes=lanes)


@dataclasses.dataclass
class Planner:
    """Plans the lanes of `layout`, which are in `groups`, for the folder `out`."""

    layout: Grid
    groups: Sequence[LaneGroup]
    settings: LaneSettings
    out: Any

    def __post_init__(self) -> None:
        self._lanes = {
            key_of(group.name, lane.place, self.layout): (group, lane)
            for group in self.groups
            for lane in group.lanes
        }

    def _key(self, stored: StoredLane) -> tuple[Any, ...]:
        return key_of(stored.batch.method, stored.values, self.layout)

    def _keys(self, batches: Iterable[StoredBatch]) -> set[tuple[Any, ...]]:
        return set(map(self._key, each_lane(list(batches))))

    def batches(
        self,
        listed: Sequence[StoredBatch],
        begun: Sequence[StoredBatch],
        width_of: Callable[[LaneGroup], int],
    ) -> list[Planned]:
        """The batches that have `begun`, of those `listed` in the index, and then new ones."""
        planned = [self._resumed(batch) for batch in begun]
        require(
            self._keys(listed) >= self._lanes.keys()
            or not any(identity.rewards_were_edited(x.batch.settings, x.now) for x in planned),
            f"The code of a reward, a tool or the environment has changed since the lanes in "
            f"{self.out} were trained, so new lanes could not be compared with them. Restore it, "
            "or choose another folder for out.",
        )
        done, taken = self._keys(begun), {batch.name for batch in begun}
        names = (name for name in map(str, itertools.count(1)) if name not in taken)
        for group in self.groups:
            lanes = [x for x in group.lanes if key_of(group.name, x.place, self.layout) not in done]
            if lanes:
                missing = group._replace(lanes=lanes)
                planned += cut(missing, width_of(missing), names, self.settings)
        return planned

    def _resumed(self, batch: StoredBatch) -> Planned:
        """A stored batch, unless this job leaves out a lane of it or would train one otherwise."""
        found = []
        for stored in each_lane([batch]):
            if self._key(stored) not in self._lanes:
                left_out = f"the lane {stored.name} of {batch.method} is now left out"
                folder.require_unchanged(self.out, [f"{left_out}, and a sweep can only grow"])
            found.append(self._lanes[self._key(stored)])
            changes = identity.changed_settings(stored.settings, self.settings.of(*found[-1]))
            folder.require_unchanged(self.out, changes)
        group = _as_stored(batch, found)
        now = self.settings.of(*found[0]) | self.settings.code(group, batch.probed)
        folder.require_unchanged(self.out, identity.changes(batch.settings, now))
        places = [lane.place for lane in group.lanes]
        return Planned(dataclasses.replace(batch, places=places), group, now)
