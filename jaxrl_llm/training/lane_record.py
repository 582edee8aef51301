"""What a chunk of a sweep's lanes has done so far, which a repeated sweep goes on from."""

import io
import time
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_llm._formats import replace_file
from jaxrl_llm.errors import require
from jaxrl_llm.training.state import State, is_intact, restored

_SECONDS = 60  # between checkpoints


class LaneRecord:
    """Metrics `[lanes, steps]` and checkpoints. Without a folder nothing is written."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._saved_at = folder, time.monotonic()
        self._parts: list[dict[str, np.ndarray]] = []
        self.done = 0
        if folder:
            from jaxrl_llm._checkpoints import Checkpoints

            self._checkpoints = Checkpoints(folder / "checkpoints")
            self.done = self._checkpoints.latest

    def resume(self, blank: State, steps: int) -> State:
        if not (self._folder and self.done):
            return blank
        require(
            self.done <= steps,
            f"This sweep already holds {self.done} steps. Ask for that many or more.",
        )
        with np.load(self._folder / "metrics.npz") as saved:
            self._parts = [{name: values[:, : self.done] for name, values in saved.items()}]
        return restored(self._checkpoints, blank)

    def add(self, state: State, metrics: dict[str, np.ndarray]) -> None:
        self._parts.append(metrics)
        self.done += metrics["loss"].shape[-1]
        if time.monotonic() > self._saved_at + _SECONDS:
            self._save(state)

    def metrics(self) -> dict[str, Any]:
        return {
            name: np.concatenate(
                [part.get(name, np.nan * part["loss"]) for part in self._parts], -1
            )
            for name in dict.fromkeys(name for part in self._parts for name in part)
        }

    def _save(self, state: State) -> None:
        if self._folder and is_intact(state) and self.done == np.max(state.step) > 0:
            np.savez(buffer := io.BytesIO(), **self.metrics())
            replace_file(self._folder / "metrics.npz", buffer.getvalue())
            self._checkpoints.save(self.done, state._asdict())
            self._saved_at = time.monotonic()

    def close(self, state: State) -> None:
        self._save(state)
        if self._folder:
            self._checkpoints.close()
