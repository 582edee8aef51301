"""What a run has done so far, kept in memory and, if there is one, in its folder."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_llm.training.folder import Folder, plain
from jaxrl_llm.training.progress import Progress
from jaxrl_llm.training.state import State


class Record:
    """A run's logs and checkpoints. Without a folder nothing is written."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder
        self._lines: list[dict[str, Any]] = []
        self.held_out: list[dict[str, Any]] = []
        self.saved_step = 0
        if folder:
            from jaxrl_llm.training.checkpoints import Checkpoints

            self._checkpoints = Checkpoints(folder.path)
            self.saved_step = self._checkpoints.latest

    def resume(self, blank: State, config: Mapping[str, Any], progress: Progress) -> State:
        """The state to go on from, with the logs cut back to match it."""
        if not self._folder:
            return blank
        state = self._checkpoints.restore(blank) if self.saved_step else blank
        if self.saved_step:
            progress.say(f"Resuming {self._folder.path.name} after step {self.saved_step}.")
        elif self._folder.read("metrics"):
            kept = self._folder.set_aside()
            progress.say(f"There is no checkpoint, so the run starts again. Its logs are in {kept}")
        self._folder.write_config(config)
        self._folder.rewind(self.saved_step or -1)
        self._lines, self.held_out = self._folder.read("metrics"), self._folder.read("held_out")
        return state

    def add_steps(
        self, done: int, metrics: Mapping[str, np.ndarray], samples: list[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """Log the steps that follow `done`, and return their lines."""
        rows = zip(*(values.tolist() for values in metrics.values()), strict=True)
        lines = [
            {"step": step, **dict(zip(metrics, row, strict=True))}
            for step, row in enumerate(rows, done + 1)
        ]
        self._lines += lines
        if self._folder:
            self._folder.append("metrics", lines)
            self._folder.append("samples", [{"step": done + 1, **sample} for sample in samples])
        return lines

    def add_held_out(self, result: dict[str, Any]) -> None:
        self.held_out.append(result)
        if self._folder:
            self._folder.append("held_out", [result])

    def save(self, state: State) -> None:
        if self._folder:
            self._checkpoints.save(int(state.step), state)

    def write_report(self, config: Mapping[str, Any]) -> None:
        if self._folder and self._lines:
            from jaxrl_llm.analysis import report

            samples = self._folder.read("samples")
            page = report.render(plain(config), self.columns(), samples, self.held_out)
            (self._folder.path / "report.html").write_text(page, encoding="utf-8")

    def columns(self) -> dict[str, np.ndarray]:
        """Each metric over the steps, NaN where it was not finite or not logged."""
        names = dict.fromkeys(name for line in self._lines for name in line)
        return {
            name: np.array(
                [line.get(name) for line in self._lines], int if name == "step" else float
            )
            for name in names
        }
