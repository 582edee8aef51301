"""Keep a task's held-out questions out of its training rows."""

import collections
import dataclasses
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jaxrl_llm.data import problems, source_names
from jaxrl_llm.data.cells import count, printable, some
from jaxrl_llm.data.problems import ColumnsRead, Row
from jaxrl_llm.errors import require

NOTE = "with a held-out question"
SIZES_NOTE = "Rows held out of each source:"


@dataclasses.dataclass(frozen=True, eq=False)
class RowsOrigin:
    """What a task's rows were made from. `run/earlier_rows.py` resumes stored runs by it.

    Attributes:
        rows: The usable rows, before any was held out or dropped for being held out.
        held_out: The held-out rows as they were given, if they were.
        count: The number of questions that were to be held out of `rows`, if it was given.
        every: With a `count`, all the source's rows, usable or not.
        read: With a `count`, the columns by which its questions were told apart.
        merged: The unread columns in which rows that were dropped as duplicates differed.
        refusal: Why only a stored run may train on the task, if that is so.
        again: Makes the task anew from its files, if it came from any.
        is_stored: Whether the task has a stored run's rows, which must be left as they are.
        result: The training rows and the held-out rows that the task ended up with, and what its
            functions read. A copy of the task with all the same is not checked again.
    """

    rows: Sequence[Row]
    held_out: Sequence[Row] = ()
    count: int | None = None
    every: Sequence[Row] = ()
    read: ColumnsRead = dataclasses.field(default_factory=ColumnsRead)
    merged: Collection[str] = ()
    refusal: str | None = None
    again: Callable[[], Any] | None = None
    is_stored: bool = False
    result: tuple[Sequence[Row], Sequence[Row], ColumnsRead] | None = None

    def leads_to(self, rows: Sequence[Row], held_out: Sequence[Row]) -> bool:
        """Whether these are still the task's rows. `dataclasses.replace` may have given others."""
        return self.result is None or all(map(_are_same, self.result[:2], (rows, held_out)))

    def are_apart(self, rows: Sequence[Row], held_out: Sequence[Row], read: ColumnsRead) -> bool:
        """Whether these rows are already known to share no question."""
        return self.result is not None and self.result[2] == read and self.leads_to(rows, held_out)


def _are_same(some_rows: Sequence[Row], others: Sequence[Row]) -> bool:
    return len(some_rows) == len(others) and all(map(operator.is_, some_rows, others))


def split(origin: RowsOrigin, by_source: bool = True) -> tuple[list[Row], list[Row]]:
    """Split the rows into those to train on and those of `origin.count` questions.

    The questions are chosen among every row, usable or not, so other rewards get the same ones.
    """
    every, count = origin.every, origin.count or 0
    sources = source_names.of_rows(every) if by_source else ()
    chosen = problems.SameQuestions(every, origin.read).choose(count, sources)
    held = {every[i]["_row"] for i in chosen}
    sides: tuple[list[Row], list[Row]] = [], []
    for row in origin.rows:
        sides[row["_row"] in held].append(row)
    require(all(sides), f"Holding out {count} leaves one side no usable row. Change the number.")
    return sides


def sizes_notes(rows: Sequence[Row], held_out: Sequence[Row]) -> list[str]:
    """With several sources, how many rows were taken from each."""
    sizes = collections.Counter(source_names.of_rows(held_out))
    names = dict.fromkeys([*source_names.of_rows(rows), *sizes])
    return [f"{SIZES_NOTE} {', '.join(f'{x} {sizes[x]:,}' for x in names)}."] if names else []


def without_held_out(
    rows: Sequence[Row], held_out: Sequence[Row], read: ColumnsRead
) -> tuple[Sequence[Row], list[str]]:
    """The rows that ask no held-out question, and a note that counts any others."""
    leaked = problems.overlap(rows, held_out, read)[0] if len(held_out) else set()
    if not leaked:
        return rows, []
    numbers = [rows[i].get("_row", i + 1) for i in sorted(leaked)]
    note = f"Dropped {count(len(leaked), 'training row')} {NOTE} (row {some(numbers)})."
    return [row for i, row in enumerate(rows) if i not in leaked], [printable(note)]


def nothing_left(rows: Sequence[Row]) -> str:
    return (
        f"Every training row ({len(rows):,} in all) asks a held-out question, which leaves nothing "
        "to train on. Hold out other data, or a number of these questions, as in --held-out 100. "
        "To go on with a run that an earlier release started so, repeat its command, or in Python "
        "give the task resuming=True."
    )
