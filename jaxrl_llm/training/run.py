"""`train`: one run from start to finish."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_llm import methods
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.method import SETTINGS, Method, Recipe, configure
from jaxrl_llm.policies import Policy
from jaxrl_llm.tasks import DeviceTask, TextTask
from jaxrl_llm.training import checks, folder
from jaxrl_llm.training.compiler import Compiler
from jaxrl_llm.training.driver import Driver
from jaxrl_llm.training.drivers import drivers_for
from jaxrl_llm.training.progress import Progress
from jaxrl_llm.training.record import Record
from jaxrl_llm.training.settings import Settings, require_counts, require_seed
from jaxrl_llm.training.state import State


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """What `train` returns.

    Attributes:
        policy: The trained policy. The one that was passed in is unchanged.
        metrics: An array for each metric, with a value for each step.
        held_out: A dict for each held-out evaluation: `step`, `reward`, `problems`, `examples`,
            and `accuracy` if the rewards are all 0 or 1.
        state: The final state of a stateful advantage.
        out: The run folder, if there is one.
    """

    policy: Policy
    metrics: dict[str, np.ndarray] = dataclasses.field(repr=False)
    held_out: list[dict[str, Any]]
    state: Any = dataclasses.field(repr=False)
    out: Path | None


def describe(method: Method) -> dict[str, Any]:
    """A method's settings, as a run folder records them."""
    fields = {name: getattr(method, name) for name in SETTINGS}
    return {"method": method.name, **method.hyperparameters, **fields}


def _evaluate(driver: Driver, state: State, record: Record) -> None:
    step = int(state.step)
    result = next((line for line in record.held_out if line["step"] == step), None)
    if result is None and (result := driver.held_out(state)):
        record.add_held_out(result := {"step": step, **result})
    if result:
        driver.progress.held_out(result)


def _loop(driver: Driver, state: State, record: Record, steps: int, every: int) -> State:
    if int(state.step) == 0:
        _evaluate(driver, state, record)
    while (done := int(state.step)) < steps:
        try:
            segment = driver.advance(state, min(every - done % every, steps - done))
        except (InputError, KeyboardInterrupt):
            if not state.step.is_deleted():  # the update had not begun
                record.save(state)
            raise
        state = segment.state
        lines = record.add_steps(done, driver.finish(segment.metrics), segment.samples)
        driver.progress.steps(lines, steps)
        if lines[-1]["step"] % every == 0 or lines[-1]["step"] == steps:
            record.save(state)
    _evaluate(driver, state, record)
    return state


def train(
    method: Recipe | str,
    policy: Policy,
    task: TextTask | DeviceTask,
    *,
    steps: int,
    prompts: int = 4,
    group: int = 8,
    seed: int = 0,
    micro_batch: int | None = None,
    mesh: Mapping[str, int] | None = None,
    out: str | Path | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train `policy` on `task`.

    Args:
        method: A `Method`, a function that builds one such as `methods.dcpo`, or its name.
        policy: Where training starts, and the reference for any KL term.
        task: Prompts and rewards.
        steps: Rollouts to train on.
        prompts: Prompts in a rollout.
        group: Responses to each prompt.
        seed: Fixes the order of the prompts and every random draw.
        micro_batch: The most responses in one pass on one device. It changes memory and speed,
            never the result. By default, one whole group or as many short ones as suit the device.
        mesh: `{"data": n}` spreads the prompts over n devices. By default, over all that it can.
        out: A run folder. If it holds this run already, training resumes from its checkpoint.
        checkpoint_every: Steps between checkpoints: by default 20 for a text task, and about a
            tenth of the run for a device task. The last step is always saved.
        progress: Whether to report on standard error.
        **settings: Any hyperparameter of the method, such as `lr`.
    """
    require_counts(steps=steps, checkpoint_every=checkpoint_every)
    require_seed(seed)
    method = configure(methods.named(method) if isinstance(method, str) else method, **settings)
    sizes, shown = Settings.checked(prompts, group, micro_batch, mesh), Progress(progress)
    make_driver = drivers_for(policy, task, shown)
    checks.rehearse(method, sizes, len(task.reward_names))
    driver = make_driver(Compiler(method, sizes, shown))
    every = checkpoint_every or driver.stride(steps)
    config = {"kind": "run"} | describe(method) | policy.describe() | task.describe()
    config |= {"steps": steps, "prompts": prompts, "group": group, "seed": seed}
    config |= {"micro_batch": micro_batch, "mesh": sizes.mesh.shape, "checkpoint_every": every}
    if out:
        config["method_code"] = checks.fingerprint(method, sizes, len(task.reward_names))

    with folder.claim(out, config) if out else contextlib.nullcontext() as files:
        record = Record(files)
        require(
            record.saved_step <= steps,
            f"{out} already holds {record.saved_step} steps. Ask for that many or more.",
        )
        state = record.resume(driver.start(seed), config, shown)
        for note in checks.idle_parts(method, sizes, steps, driver.size):
            shown.say(note)
        try:
            state = _loop(driver, state, record, steps, every)
        finally:
            record.write_report(config)
    trained, memory = policy.replace(params=state.params), jax.device_get(state.memory)
    return Run(trained, record.columns(), record.held_out, memory, files.path if files else None)
