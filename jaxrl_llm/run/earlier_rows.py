"""Resume a stored run or sweep with the rows that it had, where today's would be others.

Releases up to ffd7290 took rows that differ only in ids or numbers for copies, whatever read them.
They dropped rows with no prompt, held out whole prompts in place of questions, and trained on the
rows that ask a held-out question. They also left a reply that is stored as several messages in
pieces. A run's place in its data, and what a method remembers of each prompt, mean nothing with
other rows.

Before sources had their own scores, a number of questions was held out of all of them pooled.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from jaxrl_llm.data import conversations, problems, source_names
from jaxrl_llm.data.problems import ColumnsRead, Row
from jaxrl_llm.errors import InputError, Outage, require
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.tasks import TextTask, holding_out
from jaxrl_llm.tasks.holding_out import RowsOrigin
from jaxrl_llm.tasks.text import content_of, origin_of

Task = TypeVar("Task")


def _as_loaded(rows: Sequence[Row]) -> list[Row]:
    """Those of the rows from `data.load` that it kept in those releases."""
    kept: dict[bytes, Row] = {}
    for row in rows:
        if not conversations.is_empty(row["prompt"]):
            kept.setdefault(problems.identity(content_of(row), ColumnsRead(frozenset())), row)
    return [*kept.values()]


def _candidates(
    origin: RowsOrigin, read: ColumnsRead
) -> Iterator[tuple[Sequence[Row], Sequence[Row]]]:
    """The training rows and the held-out rows that the task may have had, if it `read` so."""
    if origin.count is None:
        yield origin.rows, origin.held_out
    elif source_names.of_rows(origin.every):
        with contextlib.suppress(InputError):  # so no run was started with these
            trained, pooled = holding_out.split(origin, by_source=False)
            yield trained, pooled
            yield holding_out.without_held_out(trained, pooled, read)[0], pooled
    sides = [
        _as_loaded(rows) if all("_row" in row for row in rows) else rows
        for rows in (origin.rows, origin.held_out, origin.every)
    ]
    rows, held_out, every = sides
    if origin.count is None:
        yield rows, held_out
        return
    held = set(sorted({conversations.problem_id(row["prompt"]) for row in every})[: origin.count])
    yield (
        [row for row in rows if conversations.problem_id(row["prompt"]) not in held],
        [row for row in rows if conversations.problem_id(row["prompt"]) in held],
    )


def _with_stored_rows(task: TextTask, origin: RowsOrigin, digest: str) -> TextTask | None:
    marks = holding_out.NOTE, holding_out.SIZES_NOTE
    notes = [note for note in task.notes if not any(mark in note for mark in marks)]
    read = problems.columns_read((*task.rewards, *task.monitors), task.environment)
    stored = RowsOrigin((), is_stored=True)
    for rows, held_out in _candidates(origin, read):
        try:
            found = dataclasses.replace(
                task, rows=rows, held_out=held_out, notes=notes, _origin=stored
            )
        except InputError:  # so no run was started with these
            continue
        if found.describe()["data"] == digest:
            return found
    return None


def _with_stored_turns(task: TextTask, origin: RowsOrigin, digest: str) -> TextTask | None:
    with conversations.as_in_earlier_releases():
        try:
            read_again = origin_of(origin.again()) if origin.again else origin
        except Outage:
            raise
        except InputError:  # so no run was started with this data
            return None
        return _with_stored_rows(task, read_again, digest)


def restored(task: Task, stored: Mapping[str, Any], progress: Progress) -> Task:
    """`task` with the rows of the run whose settings are `stored`, which are empty for a new run.

    If the data itself has changed, `task` is returned as it is, for the folder's check to refuse.
    """
    if not isinstance(task, TextTask):
        return task
    origin, digest = origin_of(task), stored.get("data")
    found: Any = None
    if digest and (origin.refusal or task.describe()["data"] != digest):
        found = _with_stored_rows(task, origin, digest) or _with_stored_turns(task, origin, digest)
    if found is None:
        require(not origin.refusal, str(origin.refusal))
        return task
    read = problems.columns_read((*task.rewards, *task.monitors), task.environment)
    leaked = problems.overlap(found.rows, found.held_out, read)[1] if found.held_out else 0
    message = (
        f"This folder goes on with the rows that an earlier release gave it: {len(found.rows):,} "
        f"to train on and {len(found.held_out):,} held out. A new run would not get the same."
    )
    if origin.refusal and not leaked:
        progress.warn(f"A new run would be refused. {origin.refusal}")
    if leaked:
        progress.warn(
            f"{message} It trains on the questions of {leaked:,} of its held-out rows, so its "
            "held-out scores may be too high."
        )
    else:
        progress.once(f"{message} It trains on no held-out question.")
    return found
