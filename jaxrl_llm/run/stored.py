"""What a folder holds already, read once for all that depends on it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.storage.formats import TUNING, has_steps, read_flags, read_settings
from jaxrl_llm.storage.paths import AnyPath, Place, at


@dataclasses.dataclass(frozen=True)
class StoredJob:
    """The run or the sweep that was started in a folder. For a new folder, `path` is None."""

    path: AnyPath | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # if a command started it
    has_steps: bool = False  # if not, any job may take the folder over

    @classmethod
    def at(cls, out: Place | None) -> "StoredJob":
        """While `decide` is still tuning, all that its folder holds is in the tuning's."""
        folders = [at(out), at(out) / TUNING] if out else []
        path = next((x for x in folders if (x / "config.json").is_file()), None)
        if path is None:
            return cls()
        return cls(path, read_settings(path), read_flags(path) or {}, has_steps(path))

    @property
    def to_resume(self) -> Mapping[str, Any]:
        """The settings that a job in this folder must keep, which are none without any steps."""
        return self.settings if self.has_steps else {}

    @property
    def methods(self) -> list[Mapping[str, Any]]:
        """The settings of each method, of which a run has one."""
        return list(self.settings.get("methods", [self.settings]))
