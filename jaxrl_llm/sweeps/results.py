"""From what each batch has recorded to a sweep's `Runs`."""

import dataclasses
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxrl_llm.evaluation.runs import Runs, build
from jaxrl_llm.policies import Policy
from jaxrl_llm.storage import lane_names
from jaxrl_llm.storage.formats import read_lines
from jaxrl_llm.storage.lanes import BatchOutcome, StoredBatch, each_lane
from jaxrl_llm.storage.paths import AnyPath
from jaxrl_llm.sweeps.record import first_step, read_metrics

Line = Mapping[str, Any]


@dataclasses.dataclass
class Trained:
    """A batch whose lanes have all ended."""

    metrics: Mapping[str, np.ndarray]  # each [lanes, steps]
    held_out: Sequence[Sequence[Line]]  # of each lane
    outcome: BatchOutcome
    params: dict[int, Any]  # the last weights by the lane's number, as far as they are kept

    @classmethod
    def stored(cls, sweep: AnyPath, batch: StoredBatch, steps: int) -> "Trained | None":
        """The batch as its folder has it, unless it has yet to reach `steps`."""
        outcome = BatchOutcome.at(sweep / batch.folder)
        last, have_stopped = outcome.finished_at, len(outcome.stopped_at) == len(batch.places)
        if last is None or not (last == steps or (have_stopped and last < steps)):
            return None
        has_text = "rewards" in batch.settings
        held_out = [
            read_lines(sweep / lane.folder / "held_out.jsonl") if has_text else []
            for lane in each_lane([batch])
        ]
        metrics = read_metrics(sweep / batch.folder, last - first_step(batch))
        return cls(metrics, held_out, outcome, {})

    def last_step(self, number: int) -> int:
        assert self.outcome.finished_at is not None
        return self.outcome.stopped_at.get(str(number), self.outcome.finished_at)

    def load_params(self, sweep: AnyPath, batch: StoredBatch, shapes: Any) -> None:
        """Read the weights of the lanes that ended in an earlier job. All hosts must call this."""
        from jaxrl_llm.storage.checkpoints import Saved

        missing = [i for i in range(len(batch.places)) if i not in self.params]
        like = jax.tree.map(lambda x: np.empty((batch.width, *x.shape), x.dtype), shapes)
        for step in sorted(set(map(self.last_step, missing))):
            saved = Saved(sweep / batch.folder / "checkpoints", step)
            params = saved.restore({"params": like})["params"]
            for i in (i for i in missing if self.last_step(i) == step):
                self.params[i] = jax.tree.map(np.copy, jax.tree.map(itemgetter(i), params))


class Results:
    """Collects the lanes at these `places`, over the `steps` after a fork's `first`."""

    def __init__(self, places: Sequence[dict[str, Any]], first: int, steps: int) -> None:
        self._places, self._first, self._steps = places, first, steps - first
        self._rows = {repr(place): row for row, place in enumerate(places)}
        self._held_out: dict[int, Sequence[Line]] = {}
        self._policies: list[Policy | None] = [None] * len(places)
        self.arrays: dict[str, np.ndarray] = {}

    def _array(self, name: str, *shape: int) -> np.ndarray:
        """It stays NaN in the lanes that lack it, as when a method does not log a metric."""
        if name not in self.arrays:
            self.arrays[name] = np.full((len(self._places), *shape), np.nan, np.float32)
        return self.arrays[name]

    def add(self, batch: StoredBatch, trained: Trained, policies: Mapping[int, Policy]) -> None:
        rows, count = [self._rows[repr(place)] for place in batch.places], len(batch.places)
        last = np.array([trained.last_step(i) for i in range(count)])
        metrics = {name: x[:count] for name, x in trained.metrics.items()}
        self._array("last_step")[rows] = last
        self._array("diverged")[rows] = np.isin(range(count), trained.outcome.not_finite)
        if metrics:  # a fork may be out of patience before its first step
            is_own = np.arange(metrics["loss"].shape[1]) < (last - self._first)[:, None]
            for name, x in metrics.items():
                self._array(name, self._steps)[rows, : x.shape[1]] = np.where(is_own, x, np.nan)
            skipped = metrics["skipped_updates"] + metrics.get("critic/skipped_updates", 0)
            broken = (is_own & ((skipped > 0) | ~np.isfinite(metrics["loss"]))).any(1)
            self.arrays["diverged"][np.array(rows)[broken]] = True
        for number, row in enumerate(rows):
            self._held_out[row] = [x for x in trained.held_out[number] if x["step"] >= self._first]
            self._policies[row] = policies.get(number)

    def _scores(self) -> tuple[list[int], dict[str, np.ndarray]]:
        """The steps of the evaluations, and each held-out score over them."""
        steps = sorted({line["step"] for lines in self._held_out.values() for line in lines})
        lanes, found = len(self._places), dict[str, np.ndarray]()
        for row, lines in self._held_out.items():
            for line in lines:
                scores = {k: x for k, x in line.items() if isinstance(x, float) or k == "reward"}
                for name, x in scores.items():
                    blank = np.full((lanes, len(steps)), np.nan, np.float32)
                    found.setdefault(f"held_out/{name}", blank)[row, steps.index(line["step"])] = x
            if lines:
                last = found.setdefault("held_out", np.full(lanes, np.nan, np.float32))
                last[row] = lines[-1]["reward"]
        return steps, found

    def runs(self, settings: Mapping[str, Any], out: AnyPath | None) -> Runs:
        eval_steps, scores = self._scores()
        names = [f"{out}:{lane_names.name_of(place)}" for place in self._places] if out else None
        return build(
            self._places,
            self.arrays | scores,
            settings,
            eval_steps=eval_steps,
            fork=settings.get("fork"),
            policies=self._policies,
            folders=names,
        )
