"""`sweep`: a grid of hyperparameters times seeds, trained as the lanes of one `vmap`."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm._formats import replace_file
from jaxrl_llm._stats import bytes_of
from jaxrl_llm.analysis.runs import Runs
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.policies import Policy
from jaxrl_llm.tasks import DeviceTask, TextTask
from jaxrl_llm.training import checks, folder, memory, stopping
from jaxrl_llm.training.compiler import Compiler, LaneCompiler
from jaxrl_llm.training.driver import Driver
from jaxrl_llm.training.drivers import drivers_for
from jaxrl_llm.training.grid import Grid, Lane, Program, Recipes
from jaxrl_llm.training.lane_record import LaneRecord
from jaxrl_llm.training.progress import Progress
from jaxrl_llm.training.run import describe
from jaxrl_llm.training.settings import require_counts

_BYTES_PER_STEP = 64 * 4  # room for a lane's metrics


class _Job(NamedTuple):
    """A program, and how its lanes are dealt out."""

    program: Program
    compiler: LaneCompiler
    width: int  # lanes at once, over all the devices


@dataclasses.dataclass
class _Results:
    shape: tuple[int, ...]
    metrics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    params: dict[tuple[int, ...], Any] = dataclasses.field(default_factory=dict)

    def add(self, lanes: list[Lane], metrics: Mapping[str, np.ndarray]) -> None:
        """Store metrics `[lanes, ...]`. One that a method does not log stays NaN in its lanes."""
        places = tuple(np.transpose([lane.place for lane in lanes]))
        for name, values in metrics.items():
            if name not in self.metrics:
                self.metrics[name] = np.full(self.shape + values.shape[1:], np.nan, np.float32)
            self.metrics[name][places] = values

    def runs(self, layout: Grid, policy: Policy) -> Runs:
        policies = {place: policy.replace(params=x) for place, x in self.params.items()}
        return Runs._build(folder.plain(layout.axes), self.metrics, policies)


def _plan(
    program: Program,
    make_driver: Callable[[Compiler], Driver],
    progress: Progress,
    budget: float,
    max_lanes: int | None,
) -> _Job:
    """Cut a program's lanes into equal chunks that fit, or refuse it."""
    example, count = program.lanes[0].numbers, len(program.lanes)
    compiler = LaneCompiler(program, progress)
    driver = make_driver(compiler)
    each, shared = memory.lane_bytes(driver, compiler, example), bytes_of(driver.policy)
    fitting = int((budget - 2 * shared) // each)  # the sampler copies the weights
    require(
        fitting >= 1,
        f"One lane needs about {(each + 2 * shared) / 1e9:.3g} GB and a device can spare "
        f"{budget / 1e9:.3g} GB. Use LoRA (lora_rank), a smaller micro_batch, group or length, or "
        "raise memory_gb: the estimate errs on the high side.",
    )
    devices = jax.local_devices()[: min(count, max_lanes or count)]
    per_device = min(fitting, (max_lanes or math.inf) // len(devices))
    chunks = math.ceil(count / (len(devices) * min(per_device, count)))
    return _Job(program, compiler, len(devices) * math.ceil(count / (chunks * len(devices))))


def _as_before(jobs: list[_Job], path: Path) -> list[_Job]:
    """A sweep that resumes deals out its lanes as it did, whatever memory is free now."""
    if any(path.glob("*/*.npz")):
        widths = json.loads((path / "widths.json").read_bytes())
        return [job._replace(width=width) for job, width in zip(jobs, widths, strict=True)]
    path.mkdir(exist_ok=True)
    replace_file(path / "widths.json", json.dumps([job.width for job in jobs]))
    return jobs


def _chunks(job: _Job) -> Iterator[list[Lane]]:
    """The job's lanes, with the last one repeated to fill the last chunk."""
    lanes = job.program.lanes
    for start in range(0, len(lanes), job.width):
        yield [lanes[min(i, len(lanes) - 1)] for i in range(start, start + job.width)]


def _train(
    driver: Driver, lanes: list[Lane], record: LaneRecord
) -> tuple[dict[str, np.ndarray], Any]:
    """Train one chunk. Returns metrics `[lanes, steps]` or `[lanes]`, and the parameters."""
    steps = driver.steps
    state = record.resume(driver.start([lane.seed for lane in lanes]), steps)
    if record.done:
        driver.progress.say(f"Resuming these lanes after step {record.done}.")
    try:
        while record.done < steps:
            stopping.check()
            state, new, _ = driver.advance(state, min(driver.stride(steps), steps - record.done))
            record.add(state, new := driver.finish(new))
            driver.progress.lanes(new, record.done, steps)
    finally:
        record.close(state)
    metrics = record.metrics()
    if held_out := driver.held_out(state):
        metrics["held_out"] = np.array(held_out["reward"])
    params = jax.device_get(state.params)
    finite = [np.isfinite(x).reshape(len(lanes), -1).all(1) for x in jax.tree.leaves(params)]
    skipped = metrics["skipped_updates"] + metrics.get("critic/skipped_updates", 0)
    broken = (skipped > 0) | ~np.isfinite(metrics["loss"])
    return metrics | {"diverged": broken.any(1) | ~np.all(finite, 0)}, params


def _run(
    job: _Job, driver: Driver, results: _Results, keep_policies: bool, path: Path | None
) -> None:
    shown, chunks, steps = driver.progress, list(_chunks(job)), driver.steps
    place = "".join(f", {name}={value}" for name, value in folder.plain(job.program.label).items())
    for note in checks.idle_parts(job.compiler.method, steps, driver.size):
        shown.once(note)
    for number, lanes in enumerate(chunks, 1):
        shown.say(f"Training {len(lanes)} lanes at once{place} ({number}/{len(chunks)})")
        job.compiler.load([lane.numbers for lane in lanes])
        metrics, params = _train(driver, lanes, LaneRecord(path and Path(f"{path}-{number}")))
        results.add(lanes, metrics)
        for i, lane in enumerate(lanes if keep_policies else []):
            results.params[lane.place] = jax.tree.map(lambda x, i=i: x[i], params)


def sweep(
    method: Recipes,
    policy: Policy,
    task: TextTask | DeviceTask,
    *,
    steps: int,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Iterable[int] = 1,
    micro_batch: int | None = None,
    max_lanes: int | None = None,
    memory_gb: float | None = None,
    keep_policies: bool = True,
    out: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Runs:
    """Train every combination of the grid's values with every seed.

    A lane gives what `train` gives with the same settings and seed, up to rounding. Arguments
    that are not listed here are as in `train`.

    Args:
        method: A method or a function that builds one, or several to compare, in a list or by
            name in a dict. Only a function's own hyperparameters can be swept with it.
        grid: The values of each axis. Numbers become lanes of one program. Counts, switches,
            `group` and `prompts` compile a program for each value, as several methods do.
        seeds: How many seeds, counting from 0, or the seeds themselves.
        max_lanes: The most lanes to train at once: by default, as many as fit.
        memory_gb: The memory to use on each device: by default 70% of what is free.
        keep_policies: Whether to keep each lane's trained parameters, for `Runs.policy`.
        out: A folder for the table, the metrics and the plots, which `Runs.load` reads. If it
            holds this sweep already, each lane resumes from its checkpoint.
    """
    require_counts(steps=steps, max_lanes=max_lanes)
    require(jax.process_count() == 1, "A sweep runs on one host. Give each host its own grid.")
    shown = Progress(progress)
    layout = Grid.checked(method, grid, seeds, settings)
    make_driver, count = drivers_for(policy, task, shown), math.prod(layout.shape)
    kept = count * (steps * _BYTES_PER_STEP + keep_policies * bytes_of(policy.params))
    require(
        kept <= memory.host_bytes(),
        f"The results of {count:,} lanes would take about {kept / 1e9:.3g} GB, more than this host "
        f"can spare. Use fewer lanes or steps{', or keep_policies=False' * keep_policies}.",
    )
    budget = memory.device_bytes() if memory_gb is None else memory_gb * 1e9
    programs = layout.programs(micro_batch, len(task.reward_names))
    jobs = [_plan(program, make_driver, shown, budget, max_lanes) for program in programs]

    config = {"kind": "sweep", "axes": layout.axes, "sweep_steps": steps}
    described = {job.program.label.get("method"): describe(job.compiler.method) for job in jobs}
    config["methods"] = [
        {name: value for name, value in each.items() if name not in layout.axes or name == "method"}
        for each in described.values()
    ]
    config |= policy.describe() | task.describe()
    results = _Results(layout.shape)
    with folder.claim(out, config) if out else contextlib.nullcontext() as files:
        if files:
            files.write_config(config)
            jobs = _as_before(jobs, files.path / "lanes")
        try:
            for number, job in enumerate(jobs, 1):
                devices = jax.local_devices()
                used = max(n for n in range(1, len(devices) + 1) if job.width % n == 0)
                job.compiler.spread(devices[:used])
                driver = dataclasses.replace(make_driver(job.compiler), steps=steps)
                place = files.path / f"lanes/{number}" if files else None
                with stopping.deferred():
                    _run(job, driver, results, keep_policies, place)
        except (InputError, KeyboardInterrupt):
            if files and results.metrics and not (files.path / "results.csv").exists():
                results.runs(layout, policy)._save(files.path)
                shown.say(f"The lanes that finished are saved in {out}.")
            raise
        runs = results.runs(layout, policy)
        if diverged := int(runs.diverged.sum()):
            shown.say(f"Warning: {diverged} of {count} lanes diverged. The table marks them.")
        if files:
            runs._save(files.path)
    return runs
