"""Read a file's records as they were saved, each with its line or row number.

`datasets` guesses types in text formats ("025" becomes 25), so those go to Python's own parsers.
"""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from jaxrl_llm.errors import InputError, require

Records: TypeAlias = Iterator[tuple[int, dict[str, Any]]]
IsColumn: TypeAlias = Callable[[str], bool]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
MAX_DOCUMENT_BYTES = 200_000_000
_ENCODING, _HEADER_LINES = "utf-8-sig", 20
_VERBATIM = ("prompt", "completion", "chosen", "rejected")  # TRL joins these with no space
_OBJECT = 'Each row must be one JSON object, such as {"question": "1 + 1?", "answer": "2"}.'


def _not_utf8(path: Path) -> str:
    return f"{path} is not UTF-8 text. Save it again as UTF-8 (in Excel: CSV UTF-8)."


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding=_ENCODING) as file:
            for line in file:
                if "\0" in line:
                    raise InputError(f"{_not_utf8(path)} It holds NUL bytes, as UTF-16 does.")
                yield line
    except UnicodeDecodeError:
        raise InputError(_not_utf8(path)) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _parse(text: str, path: Path, line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{place} is not valid JSON: {error.msg}. {_OBJECT}") from None


def _json(path: Path, start: str) -> Records:
    """One JSON list, or an object on each line. Both are saved under either suffix."""
    values: Iterator[tuple[int, Any]]
    if re.match(r"\[|\{\s*\n", start):
        require(
            path.stat().st_size <= MAX_DOCUMENT_BYTES,
            f"{path} is one JSON value of over {MAX_DOCUMENT_BYTES // 10**6} MB, which would be "
            "read whole. Save it as JSON Lines or Parquet.",
        )
        whole = _parse("".join(_lines(path)), path)
        values = enumerate(whole if isinstance(whole, list) else [whole], 1)
    else:
        lines = enumerate(_lines(path), 1)
        values = ((n, _parse(line.rstrip(), path, n)) for n, line in lines if line.strip())
    for number, value in values:
        if not isinstance(value, dict):
            raise InputError(f"{path}, row {number} is {value!r:.40}. {_OBJECT}")
        yield number, value


def _header(path: Path, is_column: IsColumn) -> tuple[int, int, str]:
    """How many known columns the header names, the lines above it, and its separator."""
    found = []
    for above, line in enumerate(itertools.islice(_lines(path), _HEADER_LINES)):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            known = sum(map(is_column, cells))
            width = sum(bool(cell.strip()) for cell in cells)
            found.append(((known, min(width, 2), -above, width), (known, above, separator)))
    return max(found, key=lambda pair: pair[0])[1]


def _table(path: Path, is_column: IsColumn) -> Records:
    _, above, separator = _header(path, is_column)
    lines = itertools.islice(_lines(path), above, None)
    first = next(lines)
    spaced = f"{separator} " in first
    reader = csv.reader(
        itertools.chain([first], lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    number, quote = above + 1, 'Put such a cell in "quotes", and double any quote inside it.'
    try:
        names = [name.strip() for name in next(reader)]
        twice = [name for name in names if name and names.count(name) > 1]
        require(not twice, f"{path} has the column {''.join(twice[:1])} twice. Keep one.")
        number = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{path}, line {number} has {len(cells)} cells and the header {len(names)}. "
                    f"A cell may hold the separator {separator!r}. {quote}"
                )
            row = {
                k: x if k.lower() in _VERBATIM else x.strip()
                for k, x in zip(names, cells, strict=False)
                if k
            }
            for name in filter(is_column, row) if separator == ";" else ():
                require(
                    not re.fullmatch(r"-?[\d.\s]+,\d+", row[name]),
                    f"{path}, line {number}: the comma in {row[name]} may be a decimal one. Write "
                    "numbers as in 1234.5, and lists with a space, as in 1, 2.",
                )
            if "".join(cells).strip() and [cell.strip() for cell in cells] != names:
                yield number, row
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number} has a stray quote ({error}). {quote}") from None


def _text(path: Path, references: Path | None) -> Records:
    lines = itertools.zip_longest(_lines(path), _lines(references) if references else ())
    for number, pair in enumerate(lines, 1):
        text, reference = ((line or "").strip() for line in pair)
        if text or reference:
            require(
                not references or None not in pair,
                f"{path} and {references} are not aligned: only one has a line {number}. "
                "Each line needs its translation on the same line of the other file.",
            )
            yield number, {"question": text} | ({"reference": reference} if references else {})


def _parquet(path: Path) -> Records:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            batches = file.iter_batches(1024, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error} Copy or save it again.") from None


def read(path: Path, is_column: IsColumn, references: Path | None = None) -> Records:
    """The records of a file. `is_column` tells a table's header from a title above it."""
    suffix = path.suffix.lower()
    require(
        suffix in SUFFIXES,
        f"{path} is not in a format that can be read. Save it as one of: {', '.join(SUFFIXES)}.",
    )
    if suffix == ".parquet":
        return _parquet(path)
    csv.field_size_limit(2**31 - 1)
    start = next((line for line in _lines(path) if line.strip()), "").lstrip()[:80]
    require(start, f"{path} is empty.")
    require(
        not start.startswith("version https://git-lfs"),
        f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.",
    )
    if "json" in suffix or re.match(r'\[?\{\s*"|\[$', start):
        return _json(path, start)
    if suffix == ".txt" and (references or _header(path, is_column)[0] < 2):
        return _text(path, references)
    return _table(path, is_column)
