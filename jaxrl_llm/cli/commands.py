"""What train, sweep and plan do with their flags: make a job of them, and carry it out."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from jaxrl_llm import hosts, notes, settings
from jaxrl_llm.cli import config, inputs, kept_models, values
from jaxrl_llm.cli.flags import Common, PlanCommand, Sweep, Train
from jaxrl_llm.cli.named_models import NamedModels
from jaxrl_llm.jobs.prepare import prepare
from jaxrl_llm.jobs.train import train_run
from jaxrl_llm.run import folder
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.run.loop import Timetable
from jaxrl_llm.run.stored import StoredJob
from jaxrl_llm.settings import Devices, Schedule


def run(flags: Common) -> int:
    """Carry out a command, and return its exit status."""
    if isinstance(flags, PlanCommand):
        from jaxrl_llm.cli.plan import plan

        return plan(flags)
    assert isinstance(flags, Train | Sweep)
    with hosts.together():
        recorded, stored = config.recorded(flags), StoredJob.at(flags.out)
        flags, inherited = inputs.inherited(kept_models.in_place_of_runs(flags, stored), stored)
    if inherited.taken.get("chat"):  # the settings cannot show who asked for it
        recorded["chat"] = True
    with folder.recording_flags(recorded):
        if isinstance(flags, Sweep) and flags.decide:
            from jaxrl_llm.cli.decide import decide

            decide(flags, stored, inherited.notes)
        elif isinstance(flags, Sweep):
            from jaxrl_llm.cli.sweep import sweep

            sweep(flags, stored, inherited.notes)
        else:
            train(flags, stored, inherited.notes)
    return 0


def train(flags: Train, stored: StoredJob, inherited: Sequence[str]) -> None:
    method, mesh = inputs.method(flags), values.mesh(flags.mesh)
    out = inputs.out_folder(flags.out, method.name)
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
