"""Read a run folder, which may still be growing or may end in the middle of a line."""

import array
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.storage.formats import each_line, read_settings, whole_lines
from jaxrl_llm.storage.paths import AnyPath, Place, at

Line = Mapping[str, Any]
_T = TypeVar("_T")
_STEP = re.compile(rb'"step":\s*(\d+)')
_SAMPLED_STEPS = 6


@dataclasses.dataclass(frozen=True)
class Logs:
    """What a run recorded. Each metric has a value for each step, NaN where there was none."""

    settings: Mapping[str, Any]
    metrics: Mapping[str, np.ndarray]
    samples: Sequence[Line] = ()  # of a few steps only
    held_out: Sequence[Line] = ()

    def known(self, name: str) -> np.ndarray:
        """A metric's finite values: none, if it was not logged."""
        values = np.asarray(self.metrics.get(name, ()), float)
        return values[np.isfinite(values)]

    def recent(self, name: str) -> np.ndarray:
        """The last tenth of the `known` values, and at least five if there are that many."""
        values = self.known(name)
        return values[-max(5, len(values) // 10) :]


def spread(items: Sequence[_T], count: int) -> list[_T]:
    """At most `count` evenly spaced items, with the first and the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(place)] for place in places]


def columns(lines: Iterable[Line]) -> dict[str, np.ndarray]:
    """An array for each name that has a number in some line. No line is kept in memory."""
    found: dict[str, array.array[float]] = {}
    for i, line in enumerate(lines):
        numbers = {name: x for name, x in line.items() if isinstance(x, int | float)}
        found |= {name: array.array("d", [np.nan] * i) for name in numbers if name not in found}
        for name, column in found.items():
            column.append(numbers.get(name, np.nan))
    return {name: np.array(column) for name, column in found.items()}


def read_log(path: AnyPath, choose: Callable[[list[int]], list[int]] = list) -> Iterator[Line]:
    """The lines of the steps that `choose` picks from all of them. No other line is parsed."""
    steps = [int(x[1]) if x else -1 for x in map(_STEP.search, whole_lines(path))]
    if -1 in steps:
        raise InputError(f"Line {steps.index(-1) + 1} of {path} has no step. Restore the file.")
    kept = set(choose(sorted(set(steps))))
    return each_line(path, [step in kept for step in steps])


def is_sweep(folder: AnyPath) -> bool:
    config = folder / "config.json"
    is_ours = config.is_file() and b'"format_version"' in config.read_bytes()
    return is_ours and read_settings(folder).get("kind") == "sweep"


def settings_of(folder: Place) -> dict[str, Any]:
    """A run's settings. Any other folder is refused."""
    config = at(folder) / "config.json"
    require(
        config.is_file() and b'"format_version"' in config.read_bytes(),
        f"{folder} is not a run folder: it has no config.json of a run. "
        "Give the folder that train wrote, its --out.",
    )
    settings = read_settings(at(folder))
    require(
        settings.get("kind") != "sweep",
        f"{folder} holds a sweep, and a run is needed here. Name one of its lanes, as in "
        f"{folder}:best.",
    )
    return settings


def read(folder: Place) -> Logs:
    """The logs in a run's folder."""
    path = at(folder)
    try:
        settings, metrics = settings_of(folder), columns(read_log(path / "metrics.jsonl"))
        samples = read_log(path / "samples.jsonl", lambda steps: spread(steps, _SAMPLED_STEPS))
        return Logs(settings, metrics, [*samples], [*read_log(path / "held_out.jsonl")])
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error}. Check its files.") from None
