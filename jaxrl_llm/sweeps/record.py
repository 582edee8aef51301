"""The record of lanes that train together."""

import io

import numpy as np

from jaxrl_llm.run.folder import Folder
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.run.record import Record
from jaxrl_llm.storage.formats import replace_file, writing
from jaxrl_llm.storage.paths import AnyPath


class LaneRecord(Record):
    """Keeps the metrics `[lanes, steps]` in one file, which is written with each checkpoint.

    In a fork, they begin after the step `first`.
    """

    def __init__(
        self, path: AnyPath | None, folder: Folder | None, progress: Progress, first: int = 0
    ) -> None:
        super().__init__(path, folder, progress)
        self._first = first

    def begin_after_first(self) -> None:
        """Count the steps before a fork as done. The sweep keeps that checkpoint itself."""
        self.step = self.saved_step = self._first

    def reopen_logs(self, path: AnyPath) -> None:
        if self.saved_step:
            self.progress.say(f"Resuming these lanes after step {self.saved_step}.")
            with np.load(io.BytesIO((path / "metrics.npz").read_bytes())) as saved:
                count = self.saved_step - self._first
                self.parts = [{name: x[:, :count] for name, x in saved.items()}]

    def before_checkpoint(self, path: AnyPath) -> None:
        if self.folder:
            self.folder.output.require_held()
            np.savez(buffer := io.BytesIO(), **self.metrics())
            with writing(path):
                path.mkdir(parents=True, exist_ok=True)
            replace_file(path / "metrics.npz", buffer.getvalue())
