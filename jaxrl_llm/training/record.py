"""What a run has done so far, kept in memory and, if there is one, in its folder."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_llm.training import hosts
from jaxrl_llm.training.folder import Folder
from jaxrl_llm.training.progress import Progress
from jaxrl_llm.training.state import State, is_intact, restored
from jaxrl_llm.training.trackers import Tracker


class Record:
    """A run's logs and checkpoints. Without a folder nothing is written."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder, self.path = folder, folder.path if folder else None
        self._lines: list[dict[str, Any]] = []
        self.held_out: list[dict[str, Any]] = []
        self.saved_step, self.tracker = 0, Tracker(())
        if folder:
            from jaxrl_llm._checkpoints import Checkpoints

            self._checkpoints = Checkpoints(folder.path / "checkpoints")
            self.saved_step = self._checkpoints.latest

    def resume(self, blank: State, config: Mapping[str, Any], progress: Progress) -> State:
        """The state to go on from, with the logs cut back to match it."""
        if not self._folder:
            return blank
        state = restored(self._checkpoints, blank) if self.saved_step else blank
        if self.saved_step:
            progress.say(f"Resuming {self._folder.path.name} after step {self.saved_step}.")
        with hosts.together():
            if hosts.is_first():
                if not self.saved_step and self._folder.read("metrics"):
                    kept = self._folder.set_aside()
                    progress.say(
                        f"There is no checkpoint, so the run starts again. Its logs are in {kept}"
                    )
                self._folder.write_config(config)
                self._folder.rewind(self.saved_step or -1)
        with hosts.together():
            self._lines, self.held_out = self._folder.read("metrics"), self._folder.read("held_out")
        return state

    def _append(self, logs: Mapping[str, list[dict[str, Any]]]) -> None:
        with hosts.together():
            if self._folder:
                self._checkpoints.check()
                for log, lines in logs.items() if hosts.is_first() else ():
                    self._folder.append(log, lines)

    def add_steps(
        self, done: int, metrics: Mapping[str, np.ndarray], logs: Mapping[str, list[dict[str, Any]]]
    ) -> list[dict[str, Any]]:
        """Log the steps that follow `done`, and return their lines."""
        rows = zip(*(values.tolist() for values in metrics.values()), strict=True)
        lines = [
            {"step": step, **dict(zip(metrics, row, strict=True))}
            for step, row in enumerate(rows, done + 1)
        ]
        self._append({**logs, "metrics": lines})
        self._lines += lines
        for line in lines:
            self.tracker.log(line["step"], line)
        return lines

    def add_held_out(self, result: dict[str, Any]) -> None:
        self._append({"held_out": [result]})
        self.held_out.append(result)
        scores = {f"held_out/{name}": x for name, x in result.items() if name != "step"}
        self.tracker.log(result["step"], scores)

    def save(self, state: State) -> None:
        """Start a checkpoint, unless an update has consumed `state` or its step is not logged."""
        if (
            self._folder
            and self._lines
            and is_intact(state)
            and self._lines[-1]["step"] == int(state.step)
        ):
            self._checkpoints.save(int(state.step), state._asdict())

    def close(self, progress: Progress) -> None:
        """Wait for the last checkpoint, then write the report and repeat its warnings."""
        if self._folder:
            self._checkpoints.close()
        if self._folder and self._lines and hosts.is_first():
            from jaxrl_llm.analysis import report

            report.write([self._folder.path], self._folder.path / "report.html")
            for warning in report.warnings(self._folder.path):
                progress.say(f"Warning: {warning}")

    def columns(self) -> dict[str, np.ndarray]:
        """Each metric over the steps, NaN where it was not finite or not logged."""
        names = dict.fromkeys(name for line in self._lines for name in line)
        return {
            name: np.array(
                [line.get(name) for line in self._lines], int if name == "step" else float
            )
            for name in names
        }
