"""What train, sweep and plan do with their flags: make a job of them, and carry it out."""

import dataclasses
import datetime
from collections.abc import Sequence
from functools import partial

from jaxrl_llm import hosts, notes, settings
from jaxrl_llm.cli import config, inputs, kept_models, values
from jaxrl_llm.cli.flags import Common, PlanCommand, Sweep, Train
from jaxrl_llm.cli.named_models import NamedModels
from jaxrl_llm.cli.plan import plan
from jaxrl_llm.data import source_names
from jaxrl_llm.errors import require_counts
from jaxrl_llm.jobs.prepare import prepare
from jaxrl_llm.jobs.train import train_run
from jaxrl_llm.run import folder
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.run.loop import Timetable
from jaxrl_llm.run.stored import StoredJob
from jaxrl_llm.settings import Devices, LaneLimits, Schedule
from jaxrl_llm.storage.outputs import require_shared
from jaxrl_llm.storage.paths import AnyPath, at
from jaxrl_llm.sweeps.grid import Grid
from jaxrl_llm.sweeps.sweep import timetable_of, train_lanes


def run(flags: Common) -> int:
    """Carry out a command, and return its exit status."""
    if isinstance(flags, PlanCommand):
        return plan(flags)
    assert isinstance(flags, Train | Sweep)
    with hosts.together():
        recorded, stored = config.recorded(flags), StoredJob.at(flags.out)
        flags, inherited = inputs.inherited(kept_models.in_place_of_runs(flags, stored), stored)
    if inherited.taken.get("chat"):  # the settings cannot show who asked for it
        recorded["chat"] = True
    with folder.recording_flags(recorded):
        if isinstance(flags, Sweep):
            sweep(flags, stored, inherited.notes)
        else:
            train(flags, stored, inherited.notes)
    return 0


def _out(given: str | None, name: str) -> AnyPath:
    """The folder that was given, or a new one. Whether the hosts can use it is checked at once."""
    out = at(given or hosts.first(f"runs/{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"))
    require_shared(out)
    return out


def train(flags: Train, stored: StoredJob, inherited: Sequence[str]) -> None:
    method, mesh = inputs.method(flags), values.mesh(flags.mesh)
    out = _out(flags.out, method.name)
    with hosts.together():
        task = inputs.task(flags, [method], stored.has_steps)
    job = prepare(
        [LaneGroup.of_one(inputs.at_task_rate(flags, method, method, stored), {}, flags.seed)],
        NamedModels(flags, task, inherited),
        task,
        dataclasses.replace(Devices(**settings.values(flags, Devices)), mesh=mesh),
        has_mesh=True,
        timetable=Timetable(steps=inputs.steps(flags, task), **settings.values(flags, Schedule)),
        out=out,
        fork=flags.fork,
        blaming=partial(values.blaming, [flags.method or method.name]),
    )
    notes.say(f"Training with {method.name} into {out}")
    train_run(job, donate=True)
    notes.say(f"Done. The report is {out / 'report.html'}")


def sweep(flags: Sweep, stored: StoredJob, inherited: Sequence[str]) -> None:
    common = inputs.method_settings(flags)
    grid = values.grid(flags.grid)
    names = [name for given in flags.methods for name in given.split(",")]
    require_counts(max_lanes=flags.max_lanes)
    with values.blaming(names):
        recipes = [values.method(name) for name in names]
        programs = Grid.checked(recipes, grid, flags.seeds, common).programs()
        with hosts.together():
            task = inputs.task(flags, [program.example for program in programs], stored.has_steps)
        examples = {id(program.recipe): program.example for program in programs}
        recipes = [inputs.at_task_rate(flags, x, examples[id(x)], stored) for x in recipes]
        layout = Grid.checked(recipes, grid, flags.seeds, common)
    out = _out(flags.out, "sweep")
    job = prepare(
        layout.programs(),
        NamedModels(flags, task, inherited),
        task,
        Devices(
            mesh=values.mesh(flags.mesh),
            micro_batch=flags.micro_batch,
            sample_batch=flags.sample_batch,
        ),
        has_mesh=False,
        timetable=timetable_of(inputs.steps(flags, task)),
        out=out,
        fork=flags.fork,
        blaming=partial(values.blaming, names),
    )
    limits = LaneLimits(**settings.values(flags, LaneLimits))
    runs = train_lanes(job, layout, limits, keep_policies=False)
    if not hosts.is_first():
        return
    titles = {"reward": "Reward over the last tenth of the steps", "held_out": "Held-out reward"}
    if "data_reward" in runs.metrics or "preferred" in runs.metrics:
        titles["reward"] = "Fit to the training responses over the last tenth of the steps"
    titles["monitor/reward"] = "The policy's own reward over the last tenth of the steps"
    for name in map(str, runs.metrics):
        if name.startswith(f"held_out/{source_names.PREFIX}"):
            titles[name] = f"Held-out reward on {name.split('/')[2]}"
    for metric in (name for name in titles if name in runs.metrics):
        print(f"{titles[metric]} (mean and 95% interval over seeds):")
        print(runs.summary(metric).to_string(index=False, float_format="{:.4g}".format, na_rep="-"))
    notes.say(f"Done. {out} holds results.csv, curves.png and grid.png")
