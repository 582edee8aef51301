"""The run folder: its settings, its logs and its checkpoints."""

import contextlib
import importlib.metadata
import json
import math
import platform
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jaxrl_llm import __version__, _by_name
from jaxrl_llm._formats import FORMAT_VERSION, read_settings
from jaxrl_llm.errors import InputError, require

LOGS = ("metrics", "samples", "held_out")
# These do not change the result, apart from method_code, which is compared up to rounding.
_FREE = ("steps", "checkpoint_every", "micro_batch", "mesh", "method_code")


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


def _replace(path: Path, text: str) -> None:
    """Write a file so that a crash leaves either the old one or the new."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _environment() -> dict[str, Any]:
    libraries = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")}
    return {
        "versions": {"jaxrl_llm": __version__, "python": platform.python_version(), **libraries},
        "devices": [device.device_kind for device in jax.devices()],
    }


class Folder:
    """A run's files. Make one with `claim`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _check(self, settings: Mapping[str, Any]) -> None:
        """Refuse to mix this run with another, or with files that are not a run's."""
        if all(file.name.startswith(".") for file in self.path.iterdir()):
            return
        before = read_settings(self.path)
        changed = [
            f"{name} was {before[name]!r} and is now {settings[name]!r}"
            for name in before
            if name in settings and name not in _FREE and before[name] != settings[name]
        ]
        old, new = (np.array(x.get("method_code", []), float) for x in (before, settings))
        if not changed and old.size and new.size and not np.allclose(old, new, 1e-3, 0, True):
            changed = ["the method's advantage, loss, optimiser or schedule has changed"]
        require(
            not changed or not (self.read("metrics") or (self.path / "results.csv").exists()),
            f"{self.path} holds results with other settings: {'; '.join(changed)}. "
            "Repeat those settings, or choose another folder for out.",
        )

    def write_config(self, settings: Mapping[str, Any]) -> None:
        config = {"format_version": FORMAT_VERSION, "settings": plain(settings), **_environment()}
        _replace(self.path / "config.json", json.dumps(config, indent=2) + "\n")

    def read(self, log: str) -> list[dict[str, Any]]:
        """The whole lines of one of the `LOGS`."""
        path = self.path / f"{log}.jsonl"
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError:
            raise InputError(f"{path} has a line that is not JSON. Restore the file.") from None

    def append(self, log: str, lines: Sequence[Mapping[str, Any]]) -> None:
        with (self.path / f"{log}.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(plain(line)) + "\n" for line in lines)

    def set_aside(self) -> Path:
        """Move the logs into a new subfolder, and return it."""
        subfolder = Path(tempfile.mkdtemp(prefix="earlier-logs-", dir=self.path))
        for log in self.path.glob("*.jsonl"):
            log.rename(subfolder / log.name)
        return subfolder

    def rewind(self, step: int) -> None:
        """Drop what was logged after `step`, which is about to be run again."""
        for log in LOGS:
            kept = [json.dumps(line) + "\n" for line in self.read(log) if line["step"] <= step]
            _replace(self.path / f"{log}.jsonl", "".join(kept))


@contextlib.contextmanager
def claim(out: str | Path, settings: Mapping[str, Any]) -> Iterator[Folder]:
    """Hold `out` for a run with these settings, which is new or continues the one there."""
    folder = Folder(Path(out).expanduser().resolve())
    lock = filelock.FileLock(folder.path / ".lock", timeout=0)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another run is writing {out}. Stop it, or change out.") from None
    except OSError as error:
        raise InputError(f"Cannot use {out} as a folder: {error.strerror}. Change out.") from None
    try:
        folder._check(plain(settings))
        yield folder
    finally:
        lock.release()
