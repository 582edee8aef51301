"""The run folder: its settings, its logs and its checkpoints."""

import contextlib
import contextvars
import importlib.metadata
import json
import math
import platform
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrl_llm import __version__, _by_name, hosts
from jaxrl_llm.errors import require
from jaxrl_llm.policies import Policy, keeping
from jaxrl_llm.run import identity
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.storage import token_files
from jaxrl_llm.storage.formats import (
    FORMAT_VERSION,
    START,
    TEACHER,
    TUNING,
    has_steps,
    read_lines,
    read_settings,
    replace_file,
    writing,
)
from jaxrl_llm.storage.outputs import Output, held, remembering_judges, require_shared
from jaxrl_llm.storage.paths import AnyPath, Place, at, move_tree

_flags = contextvars.ContextVar[Mapping[str, Any] | None]("flags", default=None)


@contextlib.contextmanager
def recording_flags(flags: Mapping[str, Any]) -> Iterator[None]:
    """Have each config.json that is written meanwhile hold the command's flags, for `--config`."""
    token = _flags.set(flags)
    try:
        yield
    finally:
        _flags.reset(token)


def plain(value: Any) -> Any:
    """`value` as strict JSON can hold it: a function becomes its name, and NaN becomes null."""
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else _by_name.name_of(value)


def _environment() -> dict[str, Any]:
    libraries = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")}
    return {
        "versions": {"jaxrl_llm": __version__, "python": platform.python_version(), **libraries},
        "devices": [device.device_kind for device in jax.devices()],
    }


def keep_models(path: AnyPath | None, policy: Policy, teacher: Policy | None) -> None:
    """Put the models that a run or a sweep starts from in its folder. Every host must call this."""
    if path:
        keeping.keep(policy, path / START)
        keeping.keep(teacher, path / TEACHER)


def _check(path: AnyPath, settings: Mapping[str, Any]) -> list[str]:
    """Refuse to mix this run with another, or with other files. Returns any cautions."""
    if all(file.name.startswith(".") or file.name == TUNING for file in path.iterdir()):
        return []
    before = read_settings(path)
    if not has_steps(path):
        return []
    if not before.get("kind") == settings.get("kind") == "sweep":  # which checks each of its lanes
        require_unchanged(path, identity.changes(before, settings))
    return identity.cautions(before, settings)


def require_unchanged(path: AnyPath, changes: Sequence[str]) -> None:
    require(
        not changes,
        f"{path} holds results with other settings: {'; '.join(changes)}. "
        "Repeat those settings and that code, or choose another folder for out. To go on there "
        "from a checkpoint with other settings, give it as fork.",
    )


class Folder:
    """A run's files, as the first host writes them. `claim` makes one.

    A sweep's lane has the same logs, `within` the sweep's folder.
    """

    def __init__(self, output: Output, within: str = "") -> None:
        self.output, self.local = output, output.local / within
        self._path = output.path / within if within else output.path
        if not within:
            output.fetch("*.jsonl", "*.json")

    def write_config(self, settings: Mapping[str, Any]) -> None:
        config = {"format_version": FORMAT_VERSION, "settings": plain(settings), **_environment()}
        if _flags.get() is not None:
            config["flags"] = plain(_flags.get())
        self.output.require_held()
        replace_file(self.local / "config.json", json.dumps(config, indent=2) + "\n")
        self.output.upload()

    def read(self, log: str) -> list[dict[str, Any]]:
        """The whole lines of a log."""
        return read_lines(self.local / f"{log}.jsonl")

    def append(self, logs: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        """Add lines to each log. Tokens go first, so that whoever sees a sample finds them."""
        self.output.require_writable()
        with writing(self.local):
            self.local.mkdir(parents=True, exist_ok=True)
        lines_by_log = dict(logs)
        tokens, advantages = (lines_by_log.pop(log, ()) for log in ("tokens", "advantages"))
        token_files.write(self.local, tokens, advantages)
        for log, lines in lines_by_log.items():
            path = self.local / f"{log}.jsonl"
            with writing(path), path.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(plain(line)) + "\n" for line in lines)

    def set_aside(self) -> AnyPath:
        """Move the logs into a new subfolder, and return it."""
        subfolder = Path(tempfile.mkdtemp(prefix="earlier-logs-", dir=self.local))
        for log in self.local.glob("*.jsonl"):
            log.rename(subfolder / log.name)
            log.touch()  # which also empties it in a bucket
        place, tokens = self._path / subfolder.name, self._path / token_files.FOLDER
        if tokens.exists():
            move_tree(tokens, place / tokens.name)
        return place

    def rewind(self, step: int) -> list[int]:
        """Drop what was logged after `step`, which is about to be run again.

        Returns the steps up to it whose metrics are lost. Each gets a line with only its number.
        """
        logged = {line["step"]: line for line in self.read("metrics")}
        self._replace("metrics", [logged.get(i, {"step": i}) for i in range(1, step + 1)])
        self.rewind_text(step)
        return [i for i in range(1, step + 1) if i not in logged]

    def rewind_text(self, step: int) -> None:
        """Drop the samples, the pairs and the held-out scores after `step`."""
        for log in ("samples", "held_out", "pairs"):
            if log != "pairs" or (self.local / "pairs.jsonl").exists():
                self._replace(log, [line for line in self.read(log) if line["step"] <= step])
        token_files.remove_after(self._path, step)

    def _replace(self, log: str, lines: Sequence[Mapping[str, Any]]) -> None:
        replace_file(self.local / f"{log}.jsonl", "".join(json.dumps(x) + "\n" for x in lines))


@contextlib.contextmanager
def claim(
    out: Place, settings: Mapping[str, Any], progress: Progress
) -> Iterator[tuple[AnyPath, Folder | None]]:
    """Hold `out` for a run with these settings, which is new or continues the one there.

    Every host gets its path, and the first host alone its files.
    """
    path, folder = at(out).resolve(), None
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_first():
                output = stack.enter_context(held(out, "run"))
                for caution in _check(path, plain(settings)):
                    progress.warn(caution)
                folder = Folder(output)
        require_shared(path)
        with remembering_judges(folder.output if folder else None):
            yield path, folder
