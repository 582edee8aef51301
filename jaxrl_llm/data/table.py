"""Load a source's distinct, usable rows, and count the rest."""

import dataclasses
import hashlib
import itertools
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl_llm.data import _files, _layout, _sources, _turns
from jaxrl_llm.errors import InputError, require

_MAX_ROWS, _MAX_BYTES, _HEAD = 500_000, 800_000_000, 1000
_TARGETS = ("answer", "completion", "chosen", "rejected", "reference", "rubrics")
_LABEL = re.compile(r"(?i)(.*_)?(id|idx|index|uu?id)|extra_info|unnamed: 0")


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows of a data set, and what became of the others.

    Attributes:
        rows: Each has a `prompt`, its number in the source as `_row`, and its other columns.
        name: The file's name, or the folder's, or the Hub id.
        chat: Whether text prompts are meant as a user's message.
        dropped: For each reason, the numbers of the rows left out.
        duplicates: How many rows repeated an earlier one and were left out.
    """

    rows: Sequence[dict[str, Any]] = dataclasses.field(repr=False)
    name: str
    chat: bool = False
    dropped: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict, repr=False)
    duplicates: int = 0
    _choices: Sequence[str] = dataclasses.field(default=(), repr=False)

    @property
    def notes(self) -> list[str]:
        """Sentences for the user: what was chosen for them and what was left out."""
        notes = list(self._choices)
        for reason, numbers in self.dropped.items():
            some = ", ".join(map(str, numbers[:5])) + ", ..." * (len(numbers) > 5)
            notes.append(f"Dropped {_count(len(numbers), 'row')} with {reason} (row {some}).")
        if self.duplicates:
            left = _count(len(self.rows), "distinct row")
            notes.append(f"Dropped {_count(self.duplicates, 'duplicate')}, leaving {left}.")
        return [f"{self.name}: {note}" for note in notes]

    def keep(self, wanted: Sequence[bool], reason: str) -> "Table":
        """The `wanted` rows. The others count as dropped with `reason`, and some must remain."""
        gone = [row["_row"] for row, x in zip(self.rows, wanted, strict=True) if not x]
        dropped = {**self.dropped, reason: gone} if gone else self.dropped
        rows = list(itertools.compress(self.rows, wanted))
        return dataclasses.replace(self, rows=rows, dropped=dropped)._checked()

    def gradable(self) -> "Table":
        """The rows whose gold the maths rewards can read. Data with no answers is unchanged."""
        answers = list({row["answer"]: 0 for row in self.rows if "answer" in row})
        if not answers:
            return self
        from jaxrl_llm.rewards.maths import readable

        good = {x for x in itertools.compress(answers, readable(answers)) if x[:2] != '{"'}
        wanted = [row.get("answer") in good for row in self.rows]
        return self.keep(wanted, "a missing or unreadable gold answer")

    def _checked(self) -> "Table":
        require(self.rows, " ".join([f"No usable rows remain in {self.name}.", *self.notes]))
        return self


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _size(value: Any) -> int:
    """Bytes in memory, with whatever the value holds."""
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    return sys.getsizeof(value) + (sum(map(_size, inner)) if isinstance(inner, list) else 0)


def _identity(row: dict[str, Any]) -> bytes:
    """The prompt and its targets. Without a target, a reward may rest on any column but an id."""
    targets: list[Any] = [row.get(name) for name in _TARGETS]
    if not any(targets):
        targets = sorted((k, x) for k, x in row.items() if not _LABEL.fullmatch(k))
    text = json.dumps([row.get("prompt"), targets], ensure_ascii=False, sort_keys=True, default=str)
    try:
        return hashlib.blake2b(text.encode(), digest_size=16).digest()
    except UnicodeEncodeError:
        raise _turns.Dropped("half of a Unicode character") from None


def _bad_row(source: str | Path, number: int, error: InputError) -> InputError:
    return InputError(f"{source}, row {number}: {error}. Fix or remove the row.")


def _tidied(source: str | Path, records: _files.Records) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, record in records:
        try:
            yield number, _layout.tidy(record)
        except InputError as error:
            raise _bad_row(source, number, error) from None


def _load(
    source: str | Path,
    named: tuple[str | None, str | None, str | None],
    language: str | None,
    chat: bool,
    for_grading: bool,
    **where: Any,
) -> Table:
    notes: list[str] = []
    found = _sources.read(source, lambda x: _layout.is_column(x, *named), notes, **where)
    records = _tidied(source, found)
    head = list(itertools.islice(records, _HEAD))
    require(head, f"{source} has no rows. A table needs a header line, and rows below it.")
    layout = _layout.Layout(str(source), [x for _, x in head], *named, language, chat, for_grading)
    rows: dict[bytes | int, dict[str, Any]] = {}
    dropped: dict[str, list[int]] = {}
    duplicates = size = 0
    for number, record in itertools.chain(head, records):
        try:
            row = layout(record)
            key = number if for_grading else _identity(row)
        except _turns.Dropped as reason:
            dropped.setdefault(str(reason), []).append(number)
            continue
        except InputError as error:
            raise _bad_row(source, number, error) from None
        if key in rows:
            duplicates += 1
            continue
        rows[key] = row | {"_row": number}
        size += _size(rows[key])
        if len(rows) > _MAX_ROWS or size > _MAX_BYTES:
            raise InputError(
                f"{source} is too large at row {number:,}. The limit is {_MAX_ROWS:,} distinct "
                f"rows that take {_MAX_BYTES // 10**6} MB in memory. Use fewer rows or columns; "
                "for a folder or a Hub id, --split 'train[:100000]' takes the first ones."
            )
    path = Path(source).expanduser()
    name = path.resolve().name if path.is_dir() else path.name if path.exists() else str(source)
    table = Table([*rows.values()], name, layout.chat, dropped, duplicates, notes + layout.notes)
    return table._checked()


def load(
    source: str | Path,
    *,
    split: str | None = None,
    config: str | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    language: str | None = None,
    references: str | Path | None = None,
    chat: bool = False,
) -> Table:
    """The distinct rows of a file, a folder or a data set on the Hugging Face Hub.

    Args:
        source: JSON, JSON Lines, CSV, TSV, Parquet or text; a folder; or a Hub id.
        split: Of a folder or a Hub id. By default the training split, or the only one.
            "train[:1000]" takes the first 1,000 rows.
        config: Of a folder or a Hub id that has several.
        prompt_column: Where the prompts are, if the name is unusual. Dots reach into structs.
        answer_column: Likewise for the gold answers.
        language: Ask for each text's translation into this language, such as "de".
        references: A text file of translations, line for line with the text file `source`.
        chat: Take text under `prompt` for a user's message too, so that a `system` column applies.
    """
    require(language or not references, "--references needs --language, such as --language de.")
    where = {"split": split, "config": config, "references": references}
    return _load(source, (prompt_column, answer_column, None), language, chat, False, **where)


def load_completions(
    source: str | Path,
    *,
    split: str | None = None,
    config: str | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    completion_column: str | None = None,
) -> Table:
    """Rows with a `completion` to grade, and a `prompt` and an `answer` where the data has them.

    Repeated and empty completions are kept, since each is a sample that counts. An empty
    `answer_column` looks for no gold under another name.
    """
    named = (prompt_column, answer_column, completion_column)
    return _load(source, named, None, False, True, split=split, config=config)
