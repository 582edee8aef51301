"""The record of a batch of lanes that train together."""

import io
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm.rollouts.source import Logs
from jaxrl_llm.run.folder import Folder
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.run.record import LaneLog, Record
from jaxrl_llm.step.state import State
from jaxrl_llm.storage.formats import replace_file, writing
from jaxrl_llm.storage.lanes import METRICS, OUTCOME, BatchOutcome, StoredBatch, each_lane
from jaxrl_llm.storage.paths import AnyPath
from jaxrl_llm.sweeps.batches import Planned


def read_metrics(path: AnyPath, steps: int) -> dict[str, np.ndarray]:
    """The first `steps` of a batch's stored metrics, which may run ahead of its checkpoint."""
    with np.load(io.BytesIO((path / METRICS).read_bytes())) as saved:
        return {name: x[:, :steps] for name, x in saved.items()}


def first_step(batch: StoredBatch) -> int:
    """The step after which a batch's metrics begin, which is a fork's."""
    return int(batch.settings.get("fork", {}).get("step", 0))


class LaneRecord(Record):
    """Keeps the metrics `[lanes, steps]` in one file, which is written with each checkpoint.

    Attributes:
        params: The last weights of each lane that has ended, by its number.
    """

    def __init__(
        self,
        sweep: AnyPath | None,
        folder: Folder | None,
        planned: Planned,
        progress: Progress,
        store_settings: Callable[[Mapping[str, Any]], None],
    ) -> None:
        self._batch, self._store_settings = planned.batch, store_settings
        lanes = [
            LaneLog(
                folder and Folder(folder.output, stored.folder),
                (stored.number,),
                stored.place,
                lane.of_policy,
            )
            for stored, lane in zip(each_lane([self._batch]), planned.group.lanes, strict=True)
        ]
        super().__init__(sweep and sweep / self._batch.folder, folder, planned.now, progress, lanes)
        self.outcome, self.params = BatchOutcome(), dict[int, Any]()
        with hosts.together():
            if folder:
                folder.output.fetch(f"{self._batch.folder}/[0-9]*/*.json*")
        if self.saved_step:
            self.keep_as_before(self._batch.settings)

    def reopen_logs(self, path: AnyPath) -> None:
        """Lines after the checkpoint are dropped, since their steps are about to be run again."""
        if self.saved_step:
            self.progress.say(f"Resuming these lanes after step {self.saved_step}.")
            metrics = read_metrics(path, self.saved_step - first_step(self._batch))
            self.parts = [metrics] if metrics else []
        with hosts.together():
            kept = self._rewound(path) if self.folder else (BatchOutcome(), [])
        self.outcome, held_out = hosts.first(kept)
        for number, lane in enumerate(self.lanes):
            lane.held_out = held_out[number]
            lane.stopped_at = self.outcome.stopped_at.get(str(number))
        self._protect_stops()

    def _rewound(self, path: AnyPath) -> tuple[BatchOutcome, list[list[dict[str, Any]]]]:
        before = BatchOutcome.at(path)
        stops = {lane: x for lane, x in before.stopped_at.items() if x <= self.saved_step}
        self.outcome = BatchOutcome(stops, None, [x for x in before.not_finite if str(x) in stops])
        self._write(OUTCOME, self.outcome.text())
        self._store_settings(self.config)
        folders = [lane.folder for lane in self.lanes if lane.folder]
        for own in folders:
            if own.local.is_dir():
                own.rewind_text(self.saved_step or -1)
        return self.outcome, [own.read("held_out") for own in folders]

    def _write(self, name: str, content: str | bytes) -> None:
        if self.path and self.folder:
            self.folder.output.require_held()
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
            replace_file(self.path / name, content)

    def _protect_stops(self) -> None:
        if self.path:
            kept = self.checkpoints.kept
            kept.protected = sorted({*kept.protected, *self.outcome.stopped_at.values()})

    def begin_after(self, state: State, logs: Logs) -> None:
        """The parent's metrics are kept once for all the lanes, with its checkpoint."""
        super().begin_after(state, {"held_out": logs["held_out"]})

    def before_checkpoint(self, path: AnyPath) -> None:
        super().before_checkpoint(path)
        if self.folder:
            np.savez(buffer := io.BytesIO(), **self.metrics())
            self._write(METRICS, buffer.getvalue())

    def refresh_report(self) -> None:
        """A lane's page is written once, at its end. Its logs can be read before that."""
        with hosts.together():
            if self.folder:
                self.folder.output.upload_if_due()

    def note_early_stop(self, lanes: Sequence[LaneLog], state: State) -> None:
        """The batch goes on for its other lanes, so the checkpoint of this step is kept."""
        super().note_early_stop(lanes, state)
        self.outcome.stopped_at |= {str(lane.index[0]): self.step for lane in lanes}
        self._protect_stops()
        self._end(lanes, state)

    def finish(self, state: State) -> None:
        """Record that every lane has ended, with `state` if it did not stop before."""
        self.outcome.finished_at = self.step
        self._end(self.going, state)

    def _end(self, lanes: Sequence[LaneLog], state: State) -> None:
        params = jax.tree.map(hosts.whole, state.params)
        each = [np.isfinite(x).reshape(len(x), -1).all(1) for x in jax.tree.leaves(params)]
        numbers, is_finite = [lane.index[0] for lane in lanes], np.all(each, 0)
        self.outcome.not_finite += [i for i in numbers if not is_finite[i]]
        for i in numbers:
            self.params[i] = jax.tree.map(np.copy, jax.tree.map(itemgetter(i), params))
        self.close()  # so that the outcome names no checkpoint that is incomplete
        with hosts.together():
            if self.folder:
                self.folder.output.upload()
            self._write(OUTCOME, self.outcome.text())
