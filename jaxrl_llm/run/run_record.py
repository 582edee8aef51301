"""The record of a single run."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.report import page, run_warnings
from jaxrl_llm.report.logs import columns, read
from jaxrl_llm.rollouts.source import Logs
from jaxrl_llm.run import migrations
from jaxrl_llm.run.folder import Folder
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.run.record import LaneLog, Record, step_lines
from jaxrl_llm.step.state import State
from jaxrl_llm.storage.formats import read_settings
from jaxrl_llm.storage.paths import AnyPath


def _as_part(lines: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {"loss": np.full(len(lines), np.nan)} | columns(lines)


class RunRecord(Record):
    """A line for each step in the folder's logs, and then a report."""

    def __init__(
        self,
        path: AnyPath | None,
        folder: Folder | None,
        config: Mapping[str, Any],
        progress: Progress,
    ) -> None:
        self.lane = LaneLog(folder)
        super().__init__(path, folder, config, progress, [self.lane])
        self._before: Mapping[str, Any] = config  # the settings that the checkpoint was saved with
        self._next_report = 0.0
        if self.saved_step:
            with hosts.together():
                before = read_settings(folder.local) if folder else {}
            self._before = hosts.first(before)
            self.had_stopped = self._before.get("stopped_at") == self.saved_step
            self.keep_as_before(self._before)

    def note_early_stop(self, lanes: Sequence[LaneLog], state: State) -> None:
        super().note_early_stop(lanes, state)
        with hosts.together():
            if self.folder:
                self.folder.write_config(self.config | {"stopped_at": self.step})

    def refresh_report(self) -> None:
        """Write the page again, but spend no more than a fiftieth of the run's time on it."""
        with hosts.together():
            if self.folder and time.monotonic() > self._next_report:
                start, local = time.monotonic(), self.folder.local
                page.write_file([local], local / "report.html", live=True, stored_in=self.path)
                self._next_report = start + 50 * (time.monotonic() - start)
            if self.folder:
                self.folder.output.upload_if_due()

    def resume(self, blank: State, steps: int) -> State:
        state = super().resume(blank, steps)
        return migrations.state_today(self._before, state) if self.saved_step else state

    def begin_after(self, state: State, logs: Logs) -> None:
        self.parts = [_as_part(logs["metrics"])]
        super().begin_after(state, logs)

    def reopen_logs(self, path: AnyPath) -> None:
        """Lines after the checkpoint are dropped, since their steps are about to be run again."""
        if self.saved_step:
            self.progress.say(f"Resuming {path.name} after step {self.saved_step}.")
        with hosts.together():
            kept = self._rewound(self.folder) if self.folder else ([], [])
        lines, self.lane.held_out = hosts.first(kept)
        if lines:
            self.parts = [_as_part(lines)]

    def _rewound(self, folder: Folder) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The lines of metrics and of held-out scores that remain."""
        if not self.saved_step and folder.read("metrics"):
            self.progress.say(
                "There is no checkpoint, so the run starts again. Its logs are in "
                f"{folder.set_aside()}"
            )
        folder.write_config(self.config)
        if lost := folder.rewind(self.saved_step or -1):
            self.progress.warn(
                f"metrics.jsonl has lost {len(lost)} step(s), from {lost[0]} to "
                f"{lost[-1]}. Training is not affected, and their metrics stay empty."
            )
        return folder.read("metrics"), folder.read("held_out")

    def add_steps(self, metrics: dict[str, np.ndarray], logs: Logs) -> None:
        metrics = {"step": self.step + 1 + np.arange(len(metrics["loss"]))} | metrics
        super().add_steps(
            metrics, logs | {"metrics": step_lines(metrics, self.lane, self.step + 1)}
        )

    def metrics(self) -> dict[str, Any]:
        found = super().metrics().items()
        return {name: x.astype(int if name == "step" else float) for name, x in found}

    def close(self) -> None:
        """Also write the report, and print those of its warnings that call for action."""
        super().close()
        if self.path and self.step and self.folder:
            self.folder.output.require_held()
            local = self.folder.local
            page.write_file([local], local / "report.html", live=False, stored_in=self.path)
            self.folder.output.upload()
            for best in self.checkpoints.kept.best:
                when = f"at step {best}" if best else "before training"
                self.progress.say(f"The best held-out score was {when}: {self.path / 'best'}")
            for warning in run_warnings.to_act_on(read(self.folder.local)):
                self.progress.say(f"Warning: {warning}")
