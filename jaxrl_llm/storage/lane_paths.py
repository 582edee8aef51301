"""`SWEEP:lr=0.1,seed=0` is a path, which can be read as the folder of a run.

Whatever takes a run therefore takes a lane. Its `config.json`, its `metrics.jsonl` and its list of
checkpoints are made from what its batch has stored. Every other name leads to a real file.
"""

import dataclasses
import fnmatch
import functools
import io
import json
import math
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any, NoReturn

from jaxrl_llm.errors import InputError
from jaxrl_llm.storage import lanes

LANE_FILE = "lane.txt"
"""In a checkpoint of several lanes, this has the number of the one that is meant."""
_OF_THE_SWEEP = ("start", "teacher")
_MADE = ("config.json", "metrics.jsonl")
_POLICY_FLAGS = ("temperature", "lora_rank", "lora_alpha")
# A run has no use for the first of these, and its `set` says what the others did.
_NOT_A_RUNS_FLAGS = (
    *("methods", "grid", "seeds", "max_lanes", "memory_gb"),
    *("decide", "metric", "margin", "max_seeds"),
    *("lr", "prompts", "group", "minibatches", "epochs", *_POLICY_FLAGS),
)


@dataclasses.dataclass(frozen=True)
class _NamedLane:
    """A lane as a user named it, which is looked up when it is first read."""

    sweep: lanes.Stored
    name: str

    @functools.cached_property
    def stored(self) -> lanes.StoredLane:
        return lanes.find(self.sweep, self.name)

    @property
    def batch(self) -> lanes.Stored:
        return self.sweep / self.stored.batch.folder

    @functools.cached_property
    def stopped_at(self) -> int | None:
        return lanes.BatchOutcome.at(self.batch).stopped_at.get(str(self.stored.number))

    def steps(self) -> list[str]:
        """Its checkpoints. After an early stop, the batch's later ones are not its own."""
        names = (x.name for x in (self.batch / "checkpoints").glob("[0-9]*"))
        return [x for x in names if x.isdecimal() and int(x) <= (self.stopped_at or math.inf)]

    @functools.cached_property
    def config(self) -> bytes:
        config = json.loads((self.sweep / "config.json").read_bytes())
        if "flags" in config:
            config["flags"] = self._flags(config["flags"], config["settings"]["axes"])
        stop = {"stopped_at": self.stopped_at} if self.stopped_at else {}
        config["settings"] = self.stored.settings_as_a_run | stop
        return json.dumps(config, indent=2).encode()

    def _flags(self, of_sweep: dict[str, Any], axes: dict[str, Any]) -> dict[str, Any]:
        """The flags of `train` that give this lane."""
        batch, values, settings = self.stored.batch, self.stored.values, self.stored.settings
        named = [x for given in of_sweep.get("methods", ["grpo"]) for x in given.split(",")]
        given = batch.fixed | {name: values[name] for name in batch.traced}
        flags = {name: x for name, x in of_sweep.items() if name not in _NOT_A_RUNS_FLAGS}
        for name in _POLICY_FLAGS:
            if (name in of_sweep or name in values.keys() & axes) and name in settings:
                flags[name] = settings[name]
        return flags | {
            "method": named[axes.get("method", [batch.method]).index(batch.method)],
            "set": [f"{name}={x}" for name, x in given.items()],
            "seed": values["seed"],
        }

    @functools.cached_property
    def metrics(self) -> bytes:
        """A line for each step. In a fork, the first are its parent's."""
        import numpy as np  # here, since --help does without it

        first = self.stored.settings.get("fork", {}).get("step", 0)
        earlier, file = self.sweep / "parent" / "metrics.jsonl", self.batch / lanes.METRICS
        lines = earlier.read_text(encoding="utf-8").splitlines() if earlier.is_file() else []
        del lines[first:]
        if file.is_file():
            with np.load(io.BytesIO(file.read_bytes())) as arrays:
                own = {name: x[self.stored.number].tolist() for name, x in arrays.items()}
            for step, row in enumerate(zip(*own.values(), strict=True), first + 1):
                known = {k: x if math.isfinite(x) else None for k, x in zip(own, row, strict=True)}
                if step <= (self.stopped_at or step):
                    lines.append(json.dumps({"step": step} | known))
        return "".join(f"{line}\n" for line in lines).encode()


@dataclasses.dataclass(frozen=True)
class LanePath:
    """A lane, or one of the names in it that have no file of their own. It cannot be written."""

    lane: _NamedLane
    parts: tuple[str, ...] = ()

    @classmethod
    def of(cls, sweep: lanes.Stored, name: str) -> "LanePath":
        return cls(_NamedLane(sweep, name))

    def __str__(self) -> str:
        return "/".join([f"{self.lane.sweep}:{self.lane.name}", *self.parts])

    def __truediv__(self, name: Any) -> Any:
        match parts := (*self.parts, *PurePosixPath(name).parts):
            case (first, *_) if first in _OF_THE_SWEEP:
                return self.lane.sweep / "/".join(parts)
            case (first, *_) if first not in (*_MADE, "checkpoints", "best"):
                return self.lane.sweep / self.lane.stored.folder / "/".join(parts)
            case ("checkpoints", _, inner, *_) if inner != LANE_FILE:
                return self.lane.batch / "/".join(parts)
        return LanePath(self.lane, parts)

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else f"{self.lane.sweep.name}:{self.lane.name}"

    @property
    def suffix(self) -> str:
        return PurePosixPath(*self.parts).suffix

    @property
    def parent(self) -> Any:
        return LanePath(self.lane, self.parts[:-1]) if self.parts else self.lane.sweep.parent

    def resolve(self) -> "LanePath":
        sweep = self.lane.sweep.resolve()
        lane = self.lane if sweep == self.lane.sweep else _NamedLane(sweep, self.lane.name)
        return LanePath(lane, self.parts)

    def in_full(self) -> "LanePath":
        """With every axis named, so that it means this lane also once another is the best."""
        return LanePath(_NamedLane(self.lane.sweep, self.lane.stored.name), self.parts)

    def _content(self) -> bytes | None:
        match self.parts:
            case ("config.json",):
                return self.lane.config
            case ("metrics.jsonl",):
                return self.lane.metrics
            case ("checkpoints", _, inner) if inner == LANE_FILE:
                return str(self.lane.stored.number).encode()
        return None

    def _names(self) -> list[str] | None:
        match self.parts:
            case ():
                own = (self.lane.sweep / self.lane.stored.folder).glob("*")
                return [*_MADE, "checkpoints", *(x.name for x in own)]
            case ("checkpoints",):
                return self.lane.steps()
            case ("checkpoints", step) if step in self.lane.steps():
                stored = (self.lane.batch / "checkpoints" / step).iterdir()
                return [LANE_FILE, *(x.name for x in stored)]
        return None

    def is_file(self) -> bool:
        return self._content() is not None

    def is_dir(self) -> bool:
        return self._names() is not None

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator[Any]:
        return (self / name for name in self._names() or ())

    def glob(self, pattern: str) -> Iterator[Any]:
        first, _, rest = pattern.partition("/")
        for child in self.iterdir():
            if fnmatch.fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def read_bytes(self) -> bytes:
        if (content := self._content()) is None:
            raise FileNotFoundError(str(self))
        return content

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BytesIO(self.read_bytes())

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise InputError(
            f"{self} is a lane of a sweep, which can only be read. Choose another out. To train "
            "the lane further, give it to --fork, or raise the sweep's --steps."
        )

    mkdir = write_bytes = unlink = _refuse
