"""Train those lanes of a grid that a folder lacks, one batch after another."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax

from jaxrl_llm import hosts
from jaxrl_llm._stats import bytes_of
from jaxrl_llm.errors import InputError, Outage, require
from jaxrl_llm.evaluation.runs import Runs
from jaxrl_llm.evaluation.sequential import Rule
from jaxrl_llm.hosts import stopping
from jaxrl_llm.jobs.job import Job
from jaxrl_llm.models import frozen
from jaxrl_llm.policies import LanguageModel, Policy
from jaxrl_llm.report import page, sweep_files
from jaxrl_llm.rollouts.source import RolloutSource
from jaxrl_llm.rollouts.text_source import TextSource
from jaxrl_llm.run import checks, folder, migrations, trackers
from jaxrl_llm.run.forking import Fork
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.run.loop import loop
from jaxrl_llm.run.stored import StoredJob
from jaxrl_llm.settings import LaneLimits
from jaxrl_llm.step.state import State
from jaxrl_llm.storage import lanes
from jaxrl_llm.storage.formats import replace_file, saved_steps, writing
from jaxrl_llm.storage.paths import AnyPath, Place, at
from jaxrl_llm.sweeps import format_1, memory
from jaxrl_llm.sweeps.batches import Planned, Planner
from jaxrl_llm.sweeps.grid import Grid
from jaxrl_llm.sweeps.lane_settings import LaneSettings
from jaxrl_llm.sweeps.lanes import LaneCompiler
from jaxrl_llm.sweeps.record import LaneRecord
from jaxrl_llm.sweeps.results import Results, Trained
from jaxrl_llm.sweeps.widths import width_of

_BYTES_PER_STEP = 64 * 4  # room for a lane's metrics


def require_suitable(layout: Grid, policy: Policy, steps: int, keep_policies: bool) -> None:
    """Refuse axes that the policy lacks, and results that the host has no room for."""
    swept = {name for method in layout.recipes for name in layout.policy_axes(method)}
    is_model = isinstance(policy, LanguageModel)
    require(is_model or not swept, f"The axis {min(swept, default='')} needs a language model.")
    require(
        "lora_rank" not in swept or getattr(policy, "base", None) is None,
        "lora_rank is swept, and the policy has LoRA adapters already. Give it none.",
    )
    count, kept = layout.size, layout.size * steps * _BYTES_PER_STEP
    for method in layout.recipes if keep_policies else ():
        ranks = layout.policy_axes(method).get("lora_rank", [None])
        rank = None if None in ranks else max(ranks)
        own = jax.eval_shape(partial(_trained_weights, rank=rank), policy)
        kept += layout.size_of(method) * bytes_of(own)
    require(
        kept <= memory.host_bytes(),
        f"The results of {count:,} lanes would take about {kept / 1e9:.3g} GB, more than this host "
        f"can spare. Use fewer lanes or steps{', or keep_policies=False' * keep_policies}.",
    )


def _trained_weights(policy: Any, rank: int | None = None) -> Any:
    return frozen.thawed((policy.with_lora(rank) if rank else policy).params)


@dataclasses.dataclass
class _Sweep:
    """A grid that is being trained. Every host has the `path`, and the first host the `files`."""

    path: AnyPath | None
    files: folder.Folder | None
    config: dict[str, Any]
    planned: list[Planned]
    fork: Fork | None

    def write_index(self) -> None:
        if self.path and self.files:
            self.files.output.require_held()
            with writing(self.path):
                (self.path / lanes.FOLDER).mkdir(exist_ok=True)
            replace_file(self.path / lanes.INDEX, lanes.index_text([x.batch for x in self.planned]))

    def store_settings(self, number: int, settings: Mapping[str, Any]) -> None:
        """Record the settings with which a batch goes on, such as a higher number of steps."""
        planned = self.planned[number]
        if settings != planned.batch.settings:
            batch = dataclasses.replace(planned.batch, settings=dict(settings))
            self.planned[number] = planned._replace(batch=batch)
            self.write_index()

    def write_pages(self, batch: lanes.StoredBatch, only_missing: bool) -> None:
        """A text task's lanes each get a run's report, which shows their samples."""
        if self.path and self.files and "rewards" in batch.settings:
            for lane in lanes.each_lane([batch]):
                name = f"{lane.folder}/report.html"
                if not (only_missing and (self.path / name).is_file()):
                    named = at(f"{self.path}:{lane.name}")
                    page.write_file([named], self.files.local / name, live=False)
            self.files.output.upload()

    def store(self, runs: Runs) -> None:
        if self.files:
            self.files.output.require_held()
            with writing(self.files.output.path):
                sweep_files.save(runs, self.files.local)
            self.files.output.upload()


class Sweeper:
    """Trains grids with a job's models and task. Its compiled programs serve every grid."""

    def __init__(self, job: Job, limits: LaneLimits, keep_policies: bool) -> None:
        self.job, self._limits, self._keep_policies = job, limits, keep_policies
        self._settings = LaneSettings(job, self._source)
        self._sources: dict[tuple[str, int | None], RolloutSource] = {}
        self._unsaved: dict[str, tuple[lanes.StoredBatch, Trained]] = {}  # trained with no out
        self._widths: dict[tuple[str, int], int] = {}  # by the program and its number of lanes
        self._has_rewards_loaded = False

    def train(self, layout: Grid, out: Place | None, rule: Rule | None = None) -> Runs:
        """The results of all the lanes of `layout`, which must include any that `out` holds.

        `rule` is the one by which `decide` adds the seeds. It is stored for `compare`.
        """
        job = self.job
        require_suitable(layout, job.given_policy, job.timetable.steps, self._keep_policies)
        self._settings.with_code = bool(out or job.fork)
        with hosts.together():
            stored = StoredJob.at(out)
        stored = hosts.first(stored)

        def groups_of(grid: Grid) -> list[LaneGroup]:
            return migrations.with_earlier_defaults(stored, grid.programs())

        groups = groups_of(layout)
        for group in () if stored.has_steps or self._unsaved else groups:
            self._width(group)  # so that lanes that do not fit leave no folder
        config = self._settings.of_sweep(layout, groups)
        config |= self._settings.code(groups[0], groups[0].fullest_numbers)
        config["stacked_optimizer"] = job.stacked_optimizer
        if rule:
            config["rule"] = dataclasses.asdict(rule)

        with job.claim(out, config) as (path, files), stopping.deferred():
            listed, begun = self._stored_batches(path, layout, groups_of)
            planner = Planner(layout, groups, self._settings, path)
            planned = planner.batches(listed, begun, self._width)
            sweep = _Sweep(path, files, config, planned, job.fork)
            self._begin(sweep)
            places = [lane.place for group in groups for lane in group.lanes]
            results = Results(places, job.fork.step if job.fork else 0, job.timetable.steps)
            try:
                self._train_all(sweep, results)
            except (InputError, KeyboardInterrupt):
                with contextlib.suppress(Outage):  # the first error says which steps are saved
                    if path and files and results.arrays and not (path / "results.csv").exists():
                        sweep.store(results.runs(config, path))
                        job.progress.say(f"The lanes that finished are saved in {out}.")
                raise
            runs = results.runs(config, at(out) if out else None)
            if diverged := int(results.arrays["diverged"].sum()):
                job.progress.say(
                    f"Warning: {diverged} of {layout.size} lanes diverged. The table marks them."
                )
            with hosts.together():
                sweep.store(runs)
        return runs

    def forget(self) -> None:
        """Drop the lanes that trained with no folder, so that the next grid need not have them."""
        self._unsaved.clear()

    def _stored_batches(
        self, path: AnyPath | None, layout: Grid, groups_of: Callable[[Grid], list[LaneGroup]]
    ) -> tuple[list[lanes.StoredBatch], list[lanes.StoredBatch]]:
        """Those that are listed, and those of them that have a checkpoint."""
        if path is None:
            return [], [batch for batch, _ in self._unsaved.values()]
        with hosts.together():
            listed, is_earlier = lanes.read_index(path), format_1.holds(path)
        listed, is_earlier = hosts.first((listed, is_earlier))
        if is_earlier:
            listed = format_1.batches(path, layout, groups_of, self._settings)
        with hosts.together():
            begun = [x for x in listed if saved_steps(path / x.folder / "checkpoints")]
        return listed, hosts.first(begun)

    def _begin(self, sweep: _Sweep) -> None:
        """Write all that the lanes share."""
        with hosts.together():
            if sweep.path and sweep.files:
                if (sweep.path / "config.json").is_file():
                    sweep.write_index()  # first, since format 1 is listed from its config.json
                sweep.files.write_config(sweep.config)
                sweep.write_index()
                if sweep.fork:
                    sweep.fork.copied_into(sweep.path)
        if sweep.path and sweep.fork:
            sweep.fork = Fork.of(None, StoredJob.at(sweep.path))
        folder.keep_models(sweep.path, self.job.given_policy, self.job.teacher)

    def _source(self, group: LaneGroup, width: int | None = None) -> RolloutSource:
        if (key := (group.program, width)) not in self._sources:
            compiler = partial(LaneCompiler, program=group, width=width)
            self._sources[key] = self.job.source(group, compiler)
        return self._sources[key]

    def _width(self, group: LaneGroup) -> int:
        if (key := (group.program, len(group.lanes))) not in self._widths:
            source = self._source(group)
            with hosts.together():
                width = width_of(group, source, self._limits)
            self._widths[key] = min(hosts.gather(width))
        return self._widths[key]

    def _finished(self, sweep: _Sweep, batch: lanes.StoredBatch) -> Trained | None:
        if sweep.path is None:
            return self._unsaved[batch.name][1] if batch.name in self._unsaved else None
        found = None
        with hosts.together():
            if hosts.is_first() and saved_steps(sweep.path / batch.folder / "checkpoints"):
                found = Trained.stored(sweep.path, batch, self.job.timetable.steps)
        return hosts.first(found)

    def _train_all(self, sweep: _Sweep, results: Results) -> None:
        finished = [self._finished(sweep, x.batch) for x in sweep.planned]
        done = sum(len(x.batch.places) for x, y in zip(sweep.planned, finished, strict=True) if y)
        if done:
            self.job.progress.say(f"{done} lanes are trained already.")
        waiting = [number for number, trained in enumerate(finished) if trained is None]
        for number, (batch, group, _) in enumerate(sweep.planned):
            if (trained := finished[number]) is None:
                label = "".join(f", {name}={x}" for name, x in group.label.items())
                count = f"{waiting.index(number) + 1}/{len(waiting)}"
                self.job.progress.say(f"Training {len(group.lanes)} lanes at once{label} ({count})")
                trained = self._train(sweep, number)
            with hosts.together():
                sweep.write_pages(batch, only_missing=number not in waiting)
            if sweep.path is None:
                self._unsaved[batch.name] = batch, trained
            results.add(batch, trained, self._policies(sweep, batch, group, trained))

    def _policies(
        self, sweep: _Sweep, batch: lanes.StoredBatch, group: LaneGroup, trained: Trained
    ) -> dict[int, Policy]:
        if not self._keep_policies:
            trained.params.clear()
            return {}
        policy = group.with_adapters(self.job.given_policy)
        if sweep.path:
            trained.load_params(sweep.path, batch, jax.eval_shape(frozen.thawed, policy.params))
        return {
            number: policy.replace(params=trained.params[number], **lane.of_policy)
            for number, lane in enumerate(group.lanes)
        }

    def _train(self, sweep: _Sweep, number: int) -> Trained:
        job, (batch, group, now) = self.job, sweep.planned[number]
        source = self._source(group, batch.width)
        assert isinstance(source.compiler, LaneCompiler)
        if not self._has_rewards_loaded:
            source.load_rewards(job.sizes.mesh)
            self._has_rewards_loaded = True
        for note in checks.idle_parts(source.setup, job.timetable.steps):
            job.progress.once(note)
        filled = [*group.lanes, *group.lanes[-1:] * (batch.width - len(group.lanes))]
        source.compiler.load(filled)
        store = partial(sweep.store_settings, number)
        record = LaneRecord(sweep.path, sweep.files, sweep.planned[number], job.progress, store)

        with contextlib.ExitStack() as stack:
            # The source is kept for its programs, but not its copies of the models on the devices.
            stack.callback(setattr, source.compiler, "setup", source.setup)
            if (count := job.devices.sampler_devices) and isinstance(source, TextSource):
                source.sample_apart(job.sizes.for_sampler(count))
                stack.callback(source.stop_sampling_apart)
            state = record.resume(source.start([x.seed for x in filled]), job.timetable.steps)
            if sweep.fork and not record.step:
                state = self._forked(sweep, source, state, record, now)
            with hosts.together():
                self._track(stack, record, batch)
            record.finish(loop(source, state, record, job.timetable))
        held_out = [lane.held_out for lane in record.lanes]
        return Trained(record.metrics(), held_out, record.outcome, record.params)

    def _forked(
        self,
        sweep: _Sweep,
        source: RolloutSource,
        blank: State,
        record: LaneRecord,
        settings: Mapping[str, Any],
    ) -> State:
        assert sweep.fork is not None
        now = {**settings, "kind": "sweep", "axes": sweep.config["axes"]}
        if record.lanes[0].of_policy:  # so no lane takes over what depends on the temperature
            now["temperature"] = None
        state = sweep.fork.state(source, blank, now, self.job.progress)
        with hosts.together():
            logs = sweep.fork.logs(now) if hosts.is_first() else {}
        record.begin_after(state, hosts.first(logs))
        return state

    def _track(
        self, stack: contextlib.ExitStack, record: LaneRecord, batch: lanes.StoredBatch
    ) -> None:
        """Open each lane's trackers, until `stack` closes."""
        if not (record.folder and (names := self.job.timetable.track)):
            return
        stack.callback(record.folder.output.upload)  # what the trackers write as they close
        for lane, stored in zip(record.lanes, lanes.each_lane([batch]), strict=True):
            if lane.folder and lane.stopped_at is None:
                local, step = lane.folder.local, record.saved_step
                local.mkdir(parents=True, exist_ok=True)
                tracking = trackers.tracking(names, local, stored.settings, step, stored.name)
                lane.tracker = stack.enter_context(tracking)
