"""Where a sweep keeps its lanes.

Lanes that train together form a batch, whose arrays are stored with a first axis of lanes.

| In `SWEEP/lanes/` | Contents |
|-|-|
| `index.json` | Each batch's settings, and how each of its lanes differs from them |
| `BATCH/checkpoints/`, `BATCH/metrics.npz` | The batch's states and metrics |
| `BATCH/outcome.json` | Which lanes stopped early, and whether the batch has finished |
| `BATCH/NUMBER/` | One lane's samples, held-out scores, trackers and report, as in a run's folder |
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.storage import lane_names

Stored: TypeAlias = Any
"""A local path or a bucket's. `paths.py`, which defines those, builds on this file."""

FOLDER, INDEX, METRICS, OUTCOME = "lanes", "lanes/index.json", "metrics.npz", "outcome.json"
_LISTED = 4  # lanes in a message


@dataclasses.dataclass(frozen=True)
class StoredBatch:
    """An entry of the index.

    Attributes:
        name: Of its folder.
        width: The length of its arrays' first axis. Copies of the last lane fill any spare places.
        method: Its method's label in the sweep.
        traced: The method's settings that its program takes as arguments.
        fixed: The text of each other setting that the method was given.
        probed: The traced settings with which the method's code was recorded.
        settings: Those that a run of its first lane would store.
        places: Each lane's label on each of its axes.
        own: The settings in which each lane differs from the first.
    """

    name: str
    width: int
    method: str
    traced: list[str]
    fixed: dict[str, str]
    probed: dict[str, Any]
    settings: dict[str, Any]
    places: list[dict[str, Any]]
    own: list[dict[str, Any]]

    @property
    def folder(self) -> str:
        return f"{FOLDER}/{self.name}"


class StoredLane(NamedTuple):
    batch: StoredBatch
    number: int

    @property
    def place(self) -> dict[str, Any]:
        return self.batch.places[self.number]

    @property
    def name(self) -> str:
        return lane_names.name_of(self.place)

    @property
    def folder(self) -> str:
        return f"{self.batch.folder}/{self.number}"

    @property
    def settings(self) -> dict[str, Any]:
        return self.batch.settings | self.batch.own[self.number]

    @property
    def settings_as_a_run(self) -> dict[str, Any]:
        """Without the record of its method's code, if that was made with another lane's numbers."""
        settings = self.settings
        if any(self.values[name] != x for name, x in self.batch.probed.items()):
            settings |= {"method_code": [], "method_probe": []}
            del settings["method_source"]
        return settings

    @property
    def values(self) -> dict[str, Any]:
        """Its label on any axis, whether or not that is swept."""
        return self.settings | {"method": self.batch.method} | self.place


@dataclasses.dataclass
class BatchOutcome:
    """How far a batch's lanes have come. A lane's number is text, as JSON has it."""

    stopped_at: dict[str, int] = dataclasses.field(default_factory=dict)  # of those that did early
    finished_at: int | None = None  # the batch's last step, once it is saved and evaluated
    not_finite: list[int] = dataclasses.field(default_factory=list)  # lanes, by their last weights

    @classmethod
    def at(cls, batch: Stored) -> "BatchOutcome":
        return cls(**_read(batch / OUTCOME)) if (batch / OUTCOME).is_file() else cls()

    def text(self) -> str:
        return json.dumps(vars(self))


def _read(file: Stored) -> Any:
    try:
        return json.loads(file.read_bytes())
    except InputError:
        raise
    except (OSError, ValueError):
        raise InputError(f"{file} is missing or damaged. Restore the file.") from None


def read_index(sweep: Stored) -> list[StoredBatch]:
    """The batches of a sweep. One of format 1 has none until its command is repeated."""
    return [StoredBatch(**x) for x in _read(sweep / INDEX)] if (sweep / INDEX).is_file() else []


def index_text(batches: Sequence[StoredBatch]) -> str:
    return "[\n" + ",\n".join(json.dumps(vars(batch)) for batch in batches) + "\n]\n"


def each_lane(batches: Sequence[StoredBatch]) -> Iterator[StoredLane]:
    return (StoredLane(batch, i) for batch in batches for i in range(len(batch.places)))


def stored_seeds(sweep: Stored) -> list[int]:
    """The seeds of the lanes that a sweep was last asked for, in their order."""
    return list(dict.fromkeys(lane.place["seed"] for lane in each_lane(read_index(sweep))))


def pages(sweep: Stored) -> dict[str, str]:
    """The path within `sweep` of each lane's report, by the lane's name. A text task has those."""
    with_text = [x for x in read_index(sweep) if "rewards" in x.settings]
    paths = {lane.name: f"{lane.folder}/report.html" for lane in each_lane(with_text)}
    return {name: path for name, path in paths.items() if (sweep / path).is_file()}


def _fits(values: Mapping[str, Any], wanted: Mapping[str, str]) -> bool:
    return all(k in values and lane_names.matches(values[k], x) for k, x in wanted.items())


def _listed(lanes: Sequence[StoredLane]) -> str:
    return " or ".join(x.name for x in lanes[:_LISTED]) + " ..." * (len(lanes) > _LISTED)


def _axes(lanes: Sequence[StoredLane]) -> str:
    axes: dict[str, dict[str, None]] = {}
    for lane in lanes:
        for axis, x in lane.place.items():
            axes.setdefault(axis, {})[lane_names.spelled(x)] = None
    return "; ".join(f"{axis} {', '.join(values):.200}" for axis, values in axes.items())


def find(sweep: Stored, name: str) -> StoredLane:
    """The one lane that `name` means. An axis can be left out if that leaves no choice."""
    lanes = list(each_lane(read_index(sweep)))
    require(
        lanes,
        f"{sweep} was written by an earlier release, which did not list its lanes. Repeat its "
        "command once to list them. That trains no finished step again.",
    )
    if name == lane_names.BEST:
        file = sweep / lane_names.BEST_FILE
        require(file.is_file(), f"{sweep} has no best lane yet. Name one, as in :{lanes[0].name}")
        name = file.read_text(encoding="utf-8").strip()
    if exact := [lane for lane in lanes if lane.name == name]:
        return exact[0]
    wanted = lane_names.parsed(name)
    found = [lane for lane in lanes if _fits(lane.values, wanted)]
    if not found:
        raise InputError(f"{sweep} has no lane {name}. It has {_axes(lanes)}.")
    require(len(found) == 1, f"{sweep}:{name} is {len(found)} lanes. Name one: {_listed(found)}")
    return found[0]
