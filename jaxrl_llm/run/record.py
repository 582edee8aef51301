"""What a run has done so far, kept in memory and, if there is one, in its folder."""

import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.errors import require
from jaxrl_llm.report import page, run_warnings
from jaxrl_llm.report.logs import columns, read
from jaxrl_llm.rollouts.source import Logs
from jaxrl_llm.run import identity, migrations
from jaxrl_llm.run.folder import Folder
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.run.trackers import Tracker
from jaxrl_llm.step.state import State
from jaxrl_llm.storage.best import best_step
from jaxrl_llm.storage.formats import read_settings
from jaxrl_llm.storage.paths import AnyPath

_KEEPING = ("keep_checkpoints", "keep_best")
_LOOSE_PARTS = 64


class Record:
    """Metrics, held-out scores and checkpoints. Subclasses say how the first two are stored.

    Every host has one. Only the first host's has the `folder`, and writes logs.
    """

    def __init__(self, path: AnyPath | None, folder: Folder | None, progress: Progress) -> None:
        self.path, self.folder, self.progress = path, folder, progress
        self.parts: list[dict[str, np.ndarray]] = []  # of the metrics, each [..., steps]
        self.held_out: list[dict[str, Any]] = []
        self.saved_step, self.saved_at = 0, time.monotonic()
        if path:
            from jaxrl_llm.storage.checkpoints import Checkpoints

            self.checkpoints = Checkpoints(path / "checkpoints", self._require_held)
            self.saved_step = self.checkpoints.latest
        self.step = self.saved_step  # the last one that is logged
        self.had_stopped = False  # whether the run had stopped early at the step it resumes from
        self.rewards_edited_at: int | None = None  # the last step before the rewards' code changed

    def _require_held(self) -> None:
        if self.folder:
            self.folder.output.require_held()

    def reopen_logs(self, path: AnyPath) -> None:
        """Read what was logged up to the checkpoint's step."""

    def append(self, logs: Logs) -> None:
        """Store lines as they come."""

    def before_checkpoint(self, path: AnyPath) -> None:
        """Make sure that the stored logs reach the step that is about to be saved."""
        if self.folder:
            self.folder.output.upload()

    def refresh_report(self) -> None:
        """Show the steps so far, if there is a page for them."""

    def keep_best(self, state: State) -> None:
        """Keep the checkpoint of the best held-out score, if that was asked for."""

    def note_early_stop(self) -> None:
        """Record that the run ends at this step, before the number that was asked for."""

    def resume(self, blank: State, steps: int) -> State:
        """The state to go on from: the newest checkpoint, laid out like `blank`, or `blank`."""
        if self.path is None:
            return blank
        require(
            self.saved_step <= steps,
            f"{self.path} already holds {self.saved_step} steps. Ask for that many or more.",
        )
        state = blank
        if self.saved_step:
            from jaxrl_llm.storage.checkpoints import Saved

            target = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), blank
            )
            jax.tree.map(lambda x: x.delete(), blank)  # or memory would hold the state twice
            # A part that this method does not have is left out: an older checkpoint lacks its key.
            parts = {name: x for name, x in target._asdict().items() if x is not None}
            saved = Saved(self.path / "checkpoints", self.saved_step)
            state = blank._replace(**saved.restore(parts))
        self.reopen_logs(self.path)
        return state

    def add_steps(self, metrics: dict[str, np.ndarray], logs: Logs) -> None:
        if len(self.parts) >= _LOOSE_PARTS:
            # A small array costs far more than its numbers, and may keep a device's buffer alive.
            self.parts = [Record.metrics(self)]
        self.parts.append(metrics)
        self.step += metrics["loss"].shape[-1]

    def add_held_out(self, result: dict[str, Any]) -> None:
        self.append({"held_out": [result]})
        self.held_out.append(result)

    def metrics(self) -> dict[str, Any]:
        """Each metric over the steps, NaN where it was not logged."""
        names = dict.fromkeys(name for part in self.parts for name in part)
        return {
            name: np.concatenate([part.get(name, np.nan * part["loss"]) for part in self.parts], -1)
            for name in names
        }

    def save(self, state: State) -> None:
        """Start a checkpoint, unless an update has consumed `state` or its step is not logged."""
        consumed = any(x.is_deleted() for x in jax.tree.leaves(state))
        if self.path and not consumed and np.max(state.step) == self.step > self.saved_step:
            self.checkpoints.wait()
            if self.checkpoints.has_failed:
                return
            with hosts.together():
                self.before_checkpoint(self.path)
            self.checkpoints.save(self.step, state._asdict())
            self.saved_step, self.saved_at = self.step, time.monotonic()

    def what_is_saved(self) -> str:
        """A sentence on how far a restart would get without repeating a step."""
        if not self.path:
            return "Nothing is saved, since there is no out."
        saved = self.checkpoints.complete
        if not self.step:
            return "No step had finished."
        if saved == self.step:
            return f"Every finished step, up to {saved}, is saved in {self.path}."
        kept = f"The newest checkpoint in {self.path} is of step {saved}"
        lost = f"{self.step - saved} finished step(s) will be run again"
        return f"{kept if saved else 'There is no checkpoint'}, so {lost}."

    def close(self) -> None:
        """Wait for the last checkpoint."""
        if self.path:
            self.checkpoints.wait()


def _as_part(lines: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {"loss": np.full(len(lines), np.nan)} | columns(lines)


class RunRecord(Record):
    """A single run's record: a line for each step in the folder's logs, and then a report."""

    def __init__(
        self,
        path: AnyPath | None,
        folder: Folder | None,
        config: Mapping[str, Any],
        progress: Progress,
    ) -> None:
        super().__init__(path, folder, progress)
        self._config = dict(config)
        self._before: Mapping[str, Any] = config  # the settings that the checkpoint was saved with
        self.tracker, self._next_report = Tracker(()), 0.0
        if self.saved_step:
            with hosts.together():
                before = read_settings(folder.local) if folder else {}
            before = self._before = hosts.first(before)
            # A run goes on keeping what it kept, so that a forgotten flag deletes nothing.
            self._config |= {name: config[name] or before.get(name) for name in _KEEPING}
            self.had_stopped = before.get("stopped_at") == self.saved_step
            self.rewards_edited_at = before.get("rewards_edited_at")
            protected = migrations.never_removed(before, self.checkpoints.steps)
            if identity.rewards_were_edited(before, config):
                protected = sorted({*protected, *self._best_so_far()})
                self.rewards_edited_at = self.saved_step
            self.checkpoints.kept.protected = protected
            own = {"rewards_edited_at": self.rewards_edited_at, "never_removed": protected}
            self._config |= {name: x for name, x in own.items() if x}
        if path:
            self.checkpoints.kept.newest = self._config["keep_checkpoints"] or 2

    def _best_so_far(self) -> list[int]:
        """The step of any best checkpoint. It may still be the best once the rewards are edited."""
        with hosts.together():
            lines = self.folder.read("held_out") if self.folder else []
        best = best_step(hosts.first(lines), self.checkpoints.steps, self.rewards_edited_at)
        return [best] if best and self._config["keep_best"] else []

    def keep_best(self, state: State) -> None:
        if self.path and self._config["keep_best"]:
            within_reach = {0, *self.checkpoints.steps, self.step}
            best = best_step(self.held_out, within_reach, self.rewards_edited_at)
            self.checkpoints.kept.best = best
            if best == self.step:
                self.save(state)

    def note_early_stop(self) -> None:
        with hosts.together():
            if self.folder:
                self.folder.write_config(self._config | {"stopped_at": self.step})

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
        """Take over another run's first steps, with their lines, and save their `state`."""
        self.append(logs)
        self.step, self.held_out = len(logs["metrics"]), logs["held_out"]
        self.parts = [_as_part(logs["metrics"])]
        self.save(state)
        if self.path:
            self.checkpoints.wait()

    def reopen_logs(self, path: AnyPath) -> None:
        """Lines after the checkpoint are dropped, since their steps are about to be run again."""
        if self.saved_step:
            self.progress.say(f"Resuming {path.name} after step {self.saved_step}.")
        with hosts.together():
            kept = self._rewound(self.folder) if self.folder else ([], [])
        lines, self.held_out = hosts.first(kept)
        if lines:
            self.parts = [_as_part(lines)]

    def _rewound(self, folder: Folder) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The lines of metrics and of held-out scores that remain."""
        if not self.saved_step and folder.read("metrics"):
            self.progress.say(
                "There is no checkpoint, so the run starts again. Its logs are in "
                f"{folder.set_aside()}"
            )
        folder.write_config(self._config)
        if lost := folder.rewind(self.saved_step or -1):
            self.progress.warn(
                f"metrics.jsonl has lost {len(lost)} step(s), from {lost[0]} to "
                f"{lost[-1]}. Training is not affected, and their metrics stay empty."
            )
        return folder.read("metrics"), folder.read("held_out")

    def append(self, logs: Logs) -> None:
        if self.path:
            self.checkpoints.check()
        with hosts.together():
            if self.folder:
                self.folder.append(logs)

    def add_steps(self, metrics: dict[str, np.ndarray], logs: Logs) -> None:
        metrics = {"step": self.step + 1 + np.arange(len(metrics["loss"]))} | metrics
        rows = zip(*(values.tolist() for values in metrics.values()), strict=True)
        lines = [dict(zip(metrics, row, strict=True)) for row in rows]
        self.append({**logs, "metrics": lines})
        super().add_steps(metrics, logs)
        with hosts.together():
            for line in lines:
                self.tracker.log(line["step"], line)

    def add_held_out(self, result: dict[str, Any]) -> None:
        super().add_held_out(result)
        scores = {f"held_out/{name}": x for name, x in result.items() if name != "step"}
        with hosts.together():
            self.tracker.log(result["step"], scores)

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
            if (best := self.checkpoints.kept.best) is not None:
                when = f"at step {best}" if best else "before training"
                self.progress.say(f"The best held-out score was {when}: {self.path / 'best'}")
            for warning in run_warnings.to_act_on(read(self.folder.local)):
                self.progress.say(f"Warning: {warning}")
