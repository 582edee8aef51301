"""`sweep`: train a grid of hyperparameters and seeds, with many runs at once under one `vmap`."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxrl_llm import hosts
from jaxrl_llm._stats import bytes_of
from jaxrl_llm.errors import InputError, Outage, require, require_counts
from jaxrl_llm.evaluation.runs import Runs, build
from jaxrl_llm.hosts import stopping
from jaxrl_llm.jobs.job import Job
from jaxrl_llm.jobs.models import LoadedModels
from jaxrl_llm.jobs.prepare import prepare
from jaxrl_llm.models import frozen
from jaxrl_llm.policies import Policy
from jaxrl_llm.report.sweep_files import save
from jaxrl_llm.rollouts.source import RolloutSource
from jaxrl_llm.run import checks, folder, identity
from jaxrl_llm.run.forking import Fork
from jaxrl_llm.run.lane_groups import Lane, LaneGroup
from jaxrl_llm.run.loop import Timetable, loop
from jaxrl_llm.run.stored import StoredJob
from jaxrl_llm.settings import Devices, LaneLimits, values
from jaxrl_llm.storage.formats import replace_file, writing
from jaxrl_llm.storage.paths import AnyPath, Place
from jaxrl_llm.sweeps import memory
from jaxrl_llm.sweeps.grid import Grid, Recipes
from jaxrl_llm.sweeps.lanes import LaneCompiler
from jaxrl_llm.sweeps.record import LaneRecord
from jaxrl_llm.sweeps.widths import width_of
from jaxrl_llm.tasks import DeviceTask, TextTask

_BYTES_PER_STEP = 64 * 4  # room for a lane's metrics
_CHECKPOINT_MINUTES = 1


@dataclasses.dataclass
class _Results:
    axes: dict[str, list[Any]]
    fork: Mapping[str, Any] | None
    metrics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    params: dict[tuple[int, ...], Any] = dataclasses.field(default_factory=dict)

    def add(self, lanes: list[Lane], metrics: Mapping[str, np.ndarray], params: Any) -> None:
        """Store metrics `[lanes, ...]`. One that a method does not log stays NaN in its lanes."""
        index = [tuple(x.index(lane.place[k]) for k, x in self.axes.items()) for lane in lanes]
        places, shape = tuple(np.transpose(index)), tuple(map(len, self.axes.values()))
        for name, by_lane in metrics.items():
            if name not in self.metrics:
                self.metrics[name] = np.full(shape + by_lane.shape[1:], np.nan, np.float32)
            self.metrics[name][places] = by_lane
        if params is not None:
            for i, place in enumerate(index):
                self.params[place] = jax.tree.map(itemgetter(i), params)

    def runs(self, layout: Grid, policy: Policy) -> Runs:
        index = list(np.ndindex(*map(len, self.axes.values())))
        places = [
            {k: x[i] for (k, x), i in zip(self.axes.items(), at, strict=True)} for at in index
        ]
        arrays = {
            k: x.reshape(len(index), *x.shape[len(self.axes) :]) for k, x in self.metrics.items()
        }
        policies = [
            policy.replace(params=self.params[i]) if i in self.params else None for i in index
        ]
        return build(places, arrays, {}, fork=self.fork, policies=policies)


def _widths_as_before(widths: list[int], path: AnyPath) -> list[int]:
    """Save the chunk sizes, or return the saved ones so that a resumed sweep keeps its chunks."""
    if any(path.glob("*/*.npz")):
        return list(json.loads((path / "widths.json").read_bytes()))
    path.mkdir(exist_ok=True)
    replace_file(path / "widths.json", json.dumps(widths))
    return widths


def _chunks(lanes: list[Lane], width: int) -> Iterator[list[Lane]]:
    """The lanes in chunks of `width`, with the last one repeated to fill the last chunk."""
    for start in range(0, len(lanes), width):
        yield [lanes[min(i, len(lanes) - 1)] for i in range(start, start + width)]


def _train(
    source: RolloutSource,
    lanes: list[Lane],
    job: Job,
    settings: Mapping[str, Any],
    path: AnyPath | None,
    files: folder.Folder | None,
) -> tuple[dict[str, np.ndarray], Any]:
    """Train one chunk. Returns metrics `[lanes, steps]` or `[lanes]`, and the parameters."""
    assert isinstance(source.compiler, LaneCompiler)
    source.compiler.load(lanes)
    record = LaneRecord(path, files, job.progress, job.fork.step if job.fork else 0)
    state = record.resume(source.start([lane.seed for lane in lanes]), job.timetable.steps)
    if job.fork and not record.step:
        state = job.fork.state(source, state, settings, job.progress)
        record.begin_after_first()
    params = jax.tree.map(hosts.whole, loop(source, state, record, job.timetable).params)

    metrics = record.metrics()
    if record.held_out:
        last = record.held_out[-1]
        metrics["held_out"] = np.array(last["reward"])
        for name in filter(partial(re.fullmatch, "source/.*/reward"), last):
            metrics[f"held_out/{name}"] = np.array(last[name])
    finite = [np.isfinite(x).reshape(len(lanes), -1).all(1) for x in jax.tree.leaves(params)]
    skipped = metrics["skipped_updates"] + metrics.get("critic/skipped_updates", 0)
    broken = (skipped > 0) | ~np.isfinite(metrics["loss"])
    return metrics | {"diverged": broken.any(1) | ~np.all(finite, 0)}, params


def sweep(
    method: Recipes,
    policy: Policy,
    task: TextTask | DeviceTask,
    *,
    steps: int,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Iterable[int] = 1,
    fork: Place | None = None,
    teacher: Policy | None = None,
    micro_batch: int | None = None,
    sample_batch: int | None = None,
    mesh: Mapping[str, int] | None = None,
    max_lanes: int | None = None,
    memory_gb: float | None = None,
    keep_policies: bool = True,
    out: Place | None = None,
    progress: bool = True,
    **settings: Any,
) -> Runs:
    """Train one run for every combination of hyperparameter values and seeds.

    ```python
    from jaxrl_llm import sweep, tasks

    task = tasks.questions()
    runs = sweep("grpo", task.policy(), task, steps=200, grid={"lr": [0.01, 0.1]}, seeds=5)
    print(runs.summary())
    ```

    Each run in the sweep is called a lane. Lanes that differ only in their seed and in numbers such
    as `lr` share one compiled program, and train at the same time under `vmap`. A lane gives the
    same result as `train` with the same settings and seed, up to rounding. With several hosts, the
    lanes are divided among them, and every host must make this call.

    Args:
        method: The training algorithm, as a name, a function that builds a `Method`, or a `Method`.
            To compare several, give a list of them, or a dict from your own labels to functions or
            `Method` objects. The results then have an axis `method`. A hyperparameter that is a
            parameter of the function, such as `kl_coef`, can be swept only if you give the function
            or its name, and not a `Method` that is already built.
        policy: The policy that every lane starts from.
        task: The prompts and their rewards, from `jaxrl_llm.tasks`.
        steps: The number of training steps in each lane.
        grid: The values to try for each hyperparameter, such as `{"lr": [1e-6, 1e-5]}`. Each key
            becomes an axis of the results. Booleans and counts, such as `group` and `prompts`, need
            a separately compiled program for each value, as different methods do. It may be None
            only if there are several methods. To vary the seed alone, give an axis with one value.
        seeds: The number of seeds, which then count from 0, or a list of the seeds themselves.
        fork: A run's checkpoint, as `"RUN/checkpoints/STEP"`, whose whole state every lane goes on
            from, as in `train`. Each seed draws another future, and the parent's own seed draws the
            parent's. The metrics begin after that step.
        teacher: A frozen policy to distil from, which all lanes share. None means no teacher.
        micro_batch: How much of one lane is processed in one forward and backward pass, as in
            `train`. None chooses a size that suits the device.
        max_lanes: The most lanes to train at once, over all devices. The others follow in further
            batches. None means as many as are estimated to fit in memory.
        memory_gb: The memory that the sweep may use on each device, in GB. None means 70% of what
            is free.
        keep_policies: Whether to keep each lane's trained parameters in memory, for `Runs.policy`.
        out: A folder for the table of results, the metrics and the plots, which `Runs.load` reads.
            If it already holds this sweep, each lane resumes from its checkpoint. With None,
            nothing is saved.
        progress: Whether to print progress to standard error.
        **settings: Values for hyperparameters that are not swept, such as `prompts` or `group`.
            With several methods, each takes those that it has.

    Returns:
        A `Runs` with the metrics of every lane, labelled by the grid's axes and the seed.

    Raises:
        InputError: If a setting cannot be used, if the method's code branches on a swept number, or
            if not even one lane is estimated to fit in memory.
    """
    limits = LaneLimits(**values(locals(), LaneLimits))
    require_counts(steps=steps, max_lanes=max_lanes)
    layout = Grid.checked(method, grid, seeds, settings)
    _require_room(layout, policy, steps, keep_policies)  # before its lanes are listed
    job = prepare(
        layout.programs(),
        LoadedModels(policy, teacher),
        task,
        Devices(mesh=mesh, micro_batch=micro_batch, sample_batch=sample_batch),
        has_mesh=False,
        timetable=timetable_of(steps),
        out=out,
        fork=fork,
        progress=progress,
    )
    return train_lanes(job, layout, limits, keep_policies)


def timetable_of(steps: int) -> Timetable:
    return Timetable(steps=steps, checkpoint_minutes=_CHECKPOINT_MINUTES, eval_at_start=False)


def _require_room(layout: Grid, policy: Policy, steps: int, keep_policies: bool) -> None:
    count = layout.size
    trained = jax.eval_shape(frozen.thawed, policy.params)
    kept = count * (steps * _BYTES_PER_STEP + keep_policies * bytes_of(trained))
    require(
        kept <= memory.host_bytes(),
        f"The results of {count:,} lanes would take about {kept / 1e9:.3g} GB, more than this host "
        f"can spare. Use fewer lanes or steps{', or keep_policies=False' * keep_policies}.",
    )


def train_lanes(job: Job, layout: Grid, limits: LaneLimits, keep_policies: bool) -> Runs:
    """Train a job's groups of lanes one after another, each in as few chunks as fit in memory."""
    programs, policy, steps, shown = job.groups, job.given_policy, job.timetable.steps, job.progress
    _require_room(layout, policy, steps, keep_policies)

    def source_of(program: LaneGroup, width: int | None = None) -> RolloutSource:
        return job.source(program, partial(LaneCompiler, program=program, width=width))

    def train_program(number: int, program: LaneGroup, width: int) -> None:
        source, chunks = source_of(program, width), list(_chunks(program.lanes, width))
        for note in checks.idle_parts(source.setup, steps):
            shown.once(note)
        label = "".join(f", {name}={x}" for name, x in folder.plain(program.label).items())
        for part, lanes in enumerate(chunks, 1):
            shown.say(f"Training {len(lanes)} lanes at once{label} ({part}/{len(chunks)})")
            place = path and path / "lanes" / f"{number}-{part}"
            own = folder.plain(config | identity.describe(program.example))
            metrics, params = _train(source, lanes, job, own, place, files)
            results.add(lanes, metrics, params if keep_policies else None)

    widths = []
    for program in programs:
        source = source_of(program)
        with hosts.together():
            width = width_of(program, source, limits)
        widths.append(min(hosts.gather(width)))
    config: dict[str, Any] = {"kind": "sweep", "axes": layout.axes, "sweep_steps": steps}
    described = {
        program.label.get("method"): identity.describe(program.example) for program in programs
    }
    config["methods"] = [
        {name: value for name, value in each.items() if name not in layout.axes or name == "method"}
        for each in described.values()
    ]
    config = job.described(config, {}, source)
    results = _Results(layout.axes, config.get("fork"))

    def store(runs: Runs) -> None:
        if files:
            files.output.require_held()
            with writing(files.output.path):
                save(runs, files.local)
            files.output.upload()

    with job.claim(config) as (path, files), stopping.deferred():
        with hosts.together():
            if path and files:
                files.write_config(config)
                widths = _widths_as_before(widths, path / "lanes")
                if job.fork:
                    job.fork.copied_into(path)
        widths = hosts.first(widths)
        if path and job.fork:
            job = dataclasses.replace(job, fork=Fork.of(None, StoredJob.at(path)))
        folder.keep_models(path, policy, job.teacher)
        source.load_rewards(job.sizes.mesh)
        try:
            for number, (program, width) in enumerate(zip(programs, widths, strict=True), 1):
                train_program(number, program, width)
        except (InputError, KeyboardInterrupt):
            with contextlib.suppress(Outage):  # the first error says which steps are saved
                if path and files and results.metrics and not (path / "results.csv").exists():
                    store(results.runs(layout, policy))
                    shown.say(f"The lanes that finished are saved in {job.out}.")
            raise
        runs = results.runs(layout, policy)
        if diverged := int(runs.diverged.sum()):
            count = layout.size
            shown.say(f"Warning: {diverged} of {count} lanes diverged. The table marks them.")
        with hosts.together():
            store(runs)
    return runs
