"""A run's steps, with the evaluations, checkpoints and trace that fall between them."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.training import stopping, trackers
from jaxrl_llm.training.driver import Driver
from jaxrl_llm.training.progress import Progress
from jaxrl_llm.training.record import Record
from jaxrl_llm.training.settings import require_counts, require_seed
from jaxrl_llm.training.state import State


class Schedule(NamedTuple):
    steps: int
    checkpoint_every: int
    eval_every: int | None
    eval_samples: int


def check_schedule(
    task: Any,
    steps: int,
    seed: int,
    checkpoint_every: int | None,
    eval_every: int | None,
    eval_samples: int,
    track: Sequence[str],
) -> None:
    require_counts(steps=steps, checkpoint_every=checkpoint_every, eval_every=eval_every)
    require_counts(eval_samples=eval_samples or None)
    require_seed(seed)
    trackers.check(track)
    require(
        getattr(task, "held_out", None) or not (eval_every or eval_samples),
        "eval_every and eval_samples need held-out prompts (--held-out).",
    )


def _evaluate(driver: Driver, state: State, record: Record, samples: int) -> None:
    step = int(state.step)
    result = next((line for line in record.held_out if line["step"] == step), None)
    if result is None and (result := driver.held_out(state, samples)):
        record.add_held_out(result := {"step": step, **result})
    if result:
        driver.progress.held_out(result)


def _profiling(record: Record, progress: Progress) -> Any:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    assert record.path
    place = record.path / "profile"
    progress.say(f"Tracing this step into {place}, for Perfetto or XProf.")
    alone = jax.process_count() == 1  # JAX converts only a lone host's trace
    return jax.profiler.trace(place, create_perfetto_trace=alone, profiler_options=options)


def loop(driver: Driver, state: State, record: Record, schedule: Schedule, profile: bool) -> State:
    """Train to the last step. However that ends, the last finished step is saved."""
    steps, every, eval_every, samples = schedule
    traced = min(int(state.step) + 1, steps - 1) if profile else -1  # the first step compiles
    try:
        while True:
            done = int(state.step)
            if done in (0, steps) or (eval_every and done % eval_every == 0):
                _evaluate(driver, state, record, samples)
            if done == steps:
                return state
            stopping.check()
            count = 1 if done <= traced else min(every - done % every, steps - done)
            with _profiling(record, driver.progress) if done == traced else nullcontext():
                state, metrics, logs = driver.advance(state, count)
            lines = record.add_steps(done, driver.finish(metrics), logs)
            driver.progress.steps(lines, steps)
            if lines[-1]["step"] % every == 0 or lines[-1]["step"] == steps:
                record.save(state)
    except (InputError, KeyboardInterrupt):
        record.save(state)
        raise
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error) and jax.process_count() == 1:
            record.save(state)
        raise
    finally:
        record.close(driver.progress)
