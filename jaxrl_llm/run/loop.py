"""The one loop, for a run or a sweep's lanes: steps, with evaluations and checkpoints between."""

import contextlib
import dataclasses
import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_llm import _by_name, hosts
from jaxrl_llm.errors import InputError, Outage
from jaxrl_llm.hosts import stopping
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollouts.source import RolloutSource
from jaxrl_llm.run.record import LaneLog, Record, step_lines
from jaxrl_llm.settings import Schedule
from jaxrl_llm.step.state import State
from jaxrl_llm.storage import lane_names
from jaxrl_llm.storage.best import comparable
from jaxrl_llm.storage.outputs import working_copy

Callback: TypeAlias = Callable[..., Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timetable(Schedule):
    """The user's schedule, with what else the loop must know. It saves and evaluates at its end."""

    steps: int = 0
    callbacks: Sequence[Callback] = ()

    def evaluates(self, step: int) -> bool:
        return step in (0, self.steps) or _due(step, self.eval_every)

    def saves(self, step: int, seconds_since_last: float) -> bool:
        late = seconds_since_last > 60 * self.checkpoint_minutes
        return step == self.steps or _due(step, self.checkpoint_every) or late


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def loop(source: RolloutSource, state: State, record: Record, schedule: Timetable) -> State:
    """Train to the last step, or an early stop. However that ends, the finished steps are saved.

    The exception is a failure within an update, which has by then consumed the state.
    """
    try:
        return _train_and_save(source, state, record, schedule)
    except Outage as error:
        raise Outage(f"{error} {record.what_is_saved()}") from None


def _train_and_save(
    source: RolloutSource, state: State, record: Record, schedule: Timetable
) -> State:
    steps, first = schedule.steps, record.step
    stride = schedule.checkpoint_every or source.stride(steps)
    # The step after this one is traced, since the first that a process takes also compiles.
    traced = min(first + 1, steps - 1) if schedule.profile else -1
    try:
        while True:
            done = record.step
            if schedule.evaluates(done):
                _evaluate(source, state, record, record.going, schedule.eval_samples)
            record.keep_best(state)
            if done > first:
                record.refresh_report()
            # A run that had stopped early is asked again, in case the reason no longer holds.
            ask = done > first or record.had_stopped
            reasons = _called_back(source, state, record, schedule.callbacks if ask else ())
            reasons = _out_of_patience(record, schedule.patience) | reasons
            if reasons and done < steps:
                _stop_early(source, state, record, schedule, reasons)
            if done == steps or not record.going:
                return state

            stopping.check()
            one_by_one = schedule.callbacks or done <= traced
            at_most = 1 if one_by_one else min(stride - done % stride, steps - done)
            with _profiling(record) if done == traced else contextlib.nullcontext():
                state, metrics, logs = source.advance(state, at_most)
            metrics["tokens_per_second"] = metrics["generated_tokens"] / metrics["step_seconds"]
            record.add_steps(metrics, logs)
            # A device task's steps take milliseconds, so they are not shown one by one.
            shown = source.setup.task is None or record.step % stride == 0 or record.step == steps
            record.progress.steps(metrics, record.step, steps, with_line=shown)
            if schedule.saves(record.step, hosts.first(time.monotonic() - record.saved_at)):
                record.save(state)
    except BaseException as error:
        # Saving takes every host, and only these two kinds of error are known to reach them all.
        if jax.process_count() == 1 or isinstance(error, InputError | KeyboardInterrupt):
            record.save(source.to_save(state))
        raise
    finally:
        record.close()


def _stop_early(
    source: RolloutSource,
    state: State,
    record: Record,
    schedule: Timetable,
    reasons: Mapping[LaneLog, str],
) -> None:
    """End these lanes with a checkpoint and an evaluation."""
    for lane, reason in reasons.items():
        name = f" {lane_names.name_of(lane.place)}" if lane.place else ""
        record.progress.say(f"Stopping{name} early after step {record.step}: {reason}.")
    record.save(state)
    if not schedule.evaluates(record.step):
        _evaluate(source, state, record, [*reasons], schedule.eval_samples)
        record.keep_best(state)
    record.note_early_stop([*reasons], state)


def extra_arguments(callback: Callback) -> list[str]:
    """Those of `policy` and `lane` that a callback names."""
    named = () if inspect.isbuiltin(callback) else _by_name.parameters(callback, skip=2)
    return [name for name in ("policy", "lane") if name in named]


def _policy_of(lane: LaneLog, source: RolloutSource, state: State) -> Policy:
    """With a copy of the lane's weights, since the next update overwrites the state's."""

    def copied(x: jax.Array) -> Any:
        return jnp.copy(x[lane.index] if lane.index else x)

    return source.setup.policy.replace(params=jax.tree.map(copied, state.params), **lane.of_policy)


def _called_back(
    source: RolloutSource, state: State, record: Record, callbacks: Sequence[Callback]
) -> dict[LaneLog, str]:
    """Give each callback each lane's last metrics. Returns the lanes for which one gave True."""
    if not (callbacks and record.parts):
        return {}
    last, reasons = {name: x[..., -1:] for name, x in record.parts[-1].items()}, {}
    for lane in record.going:
        (metrics,) = step_lines(last, lane, record.step)
        scores = (lane.scored_at(record.step) or {}).items()
        metrics |= {f"held_out/{name}": x for name, x in scores if isinstance(x, float)}
        for callback in callbacks:
            more = {
                name: _policy_of(lane, source, state) if name == "policy" else dict(lane.place)
                for name in extra_arguments(callback)
            }
            with hosts.together(), stopping.at_once():
                answer = callback(record.step, dict(metrics), **more)
            # Only True stops the run, and not whatever else a callback happens to return.
            is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
            if any(hosts.gather(is_boolean and bool(answer))):
                reasons[lane] = f"the callback {_by_name.name_of(callback)} returned True"
    return reasons


def _out_of_patience(record: Record, patience: int | None) -> dict[LaneLog, str]:
    """The lanes in which so many evaluations in a row have not beaten an earlier one."""
    reasons = {}
    for lane in record.going if patience else ():
        scores = [*comparable(lane.held_out, record.rewards_edited_at).values()]
        if patience and scores and len(scores) - 1 - np.argmax(scores) >= patience:
            reasons[lane] = f"the held-out score has not improved in {patience} evaluation(s)"
    return reasons


def _evaluate(
    source: RolloutSource, state: State, record: Record, lanes: Sequence[LaneLog], samples: int
) -> None:
    """Score the held-out prompts, unless that was done at this step before the run was resumed."""
    missing = [lane for lane in lanes if not lane.scored_at(record.step)]
    if missing and (found := source.held_out(state, samples)):
        by_lane = dict(zip(np.ndindex(state.step.shape), found, strict=True))
        for lane in missing:
            record.add_held_out(lane, {"step": record.step, **by_lane[lane.index]})
    results = [result for lane in lanes if (result := lane.scored_at(record.step))]
    if results and state.step.shape:
        record.progress.held_out_of_lanes(results)
    elif results:
        record.progress.held_out(results[0], source.is_pass_or_fail)


@contextlib.contextmanager
def _profiling(record: Record) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    assert record.path
    place = record.path / "profile"
    record.progress.say(f"Tracing this step into {place}, for Perfetto or XProf.")
    alone = jax.process_count() == 1  # JAX converts only a lone host's trace
    with (
        hosts.together(),
        working_copy(place) as local,
        jax.profiler.trace(local, create_perfetto_trace=alone, profiler_options=options),
    ):
        yield
