"""The data's columns that a method names: numbers for its formulas, and text for `collect`."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm import _by_name
from jaxrl_llm.data.cells import fold, printable
from jaxrl_llm.data.known_columns import ANSWERS, RESPONSES, template_options
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.method import Method, inputs_read, own_inputs_read
from jaxrl_llm.rewards.calling import BOOKKEEPING, RAW, row_columns
from jaxrl_llm.rollout import NO_TOKEN
from jaxrl_llm.sampling.slots import Begun
from jaxrl_llm.tasks.device import DeviceTask
from jaxrl_llm.tasks.encoded import Encoded
from jaxrl_llm.tasks.text import Row, TextTask
from jaxrl_llm.text import think_tags

_ALWAYS_TEXT = (*ANSWERS, *RESPONSES, "solution")  # even if every cell is a number
_OVERFLOW = 2.0**128 - 2.0**103  # from which float32 rounds to infinity
_SWITCHES = {"true": True, "false": False}


class NamedColumns(NamedTuple):
    numbers: dict[str, Any]  # each `[N]`, for N rows
    texts: dict[str, list[Any]]  # a cell is a text, a list of texts or None


def of_task(task: TextTask | DeviceTask, method: Method) -> NamedColumns:
    """Those of the task's columns that the method names."""
    if isinstance(task, TextTask):
        return of_rows(task.rows, method)
    named, own = own_inputs_read(method), task.columns()
    for name in named & own.keys():
        require(
            np.ndim(own[name]) and len(own[name]) >= task.size,
            f"The task's column {name} has shape {np.shape(own[name])}. It needs a row for each of "
            f"the {task.size} prompts.",
        )
    return NamedColumns({x: own[x][: task.size] for x in sorted(named & own.keys())}, {})


def of_rows(
    rows: Sequence[Row], method: Method, attached: Collection[str] | None = None
) -> NamedColumns:
    """Those of the rows' columns that the method names, without regard to letter case.

    A name that its `collect` has `attached` means that input, and not a column. Until those names
    are known, a column that is not numeric is passed over in case it has one of them.
    """
    found = NamedColumns({}, {})
    for name in sorted(own_inputs_read(method)):
        if (cells := _cells(rows, name)) is None:
            continue
        if _is_text(name, cells, method):
            found.texts[name] = cells
        elif not (_may_be_attached(name, method, attached) and None in map(_number, cells)):
            found.numbers[name] = _as_numbers(name, cells, rows)
    return found


def _cells(rows: Sequence[Row], name: str) -> list[Any] | None:
    """A column's cells as a user's function gets them, or None if no row has the column."""
    # The source's own columns only fill gaps, unless a row is raw. Merging them into every row
    # is dozens of times slower than this, and a run asks for each column several times.
    cells = [None if row.get(RAW) else row.get(name) for row in rows]
    if cells and name not in BOOKKEEPING and all(x is not None for x in cells):
        return cells
    whole = [row_columns(row) for row in rows]
    spellings = list(dict.fromkeys(key for row in whole for key in row))
    keys = [name] if name in spellings else [x for x in spellings if fold(str(x)) == fold(name)]
    if not keys:
        return None
    return [next((row[key] for key in keys if key in row), None) for row in whole]


def _may_be_attached(name: str, method: Method, attached: Collection[str] | None) -> bool:
    if method.collect is None or name in _by_name.reads(method.collect, 2):
        return False
    return attached is None or name in attached


def guessed(method: Method) -> NamedColumns:
    """Columns of one row, for a plan that has no data. `collect` gets text unless it says not."""
    found = NamedColumns({}, {})
    for name in sorted(own_inputs_read(method)):
        if _is_text(name, [None], method):
            found.texts[name] = [None]
        else:
            found.numbers[name] = np.ones(1, np.int32)
    return found


def names(task: TextTask | DeviceTask) -> str:
    """The task's columns, for a message."""
    if isinstance(task, DeviceTask):
        return ", ".join(task.columns())
    found = dict.fromkeys(str(name) for row in task.rows for name in row_columns(row))
    return printable(", ".join(x for x in found if x not in (*BOOKKEEPING, "prompt")))


def _number(cell: Any) -> float | bool | None:
    """The number that a cell holds or spells, or None if that is no finite number."""
    if type(cell) not in (int, float) and (text := str(cell).strip().lower()) in _SWITCHES:
        return _SWITCHES[text]
    try:
        return number if abs(number := float(cell)) < _OVERFLOW else None
    except (TypeError, ValueError, OverflowError):
        return None


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _is_text(name: str, cells: list[Any], method: Method) -> bool:
    """Whether a column is text, which only `collect` reads. An annotation may settle that."""
    if method.collect is None or name in inputs_read(method, with_collect=False):
        return False
    annotation = inspect.signature(method.collect).parameters[name].annotation
    declared = getattr(annotation, "__name__", annotation)
    if declared in ("str", "float", "int", "bool"):
        return bool(declared == "str")
    filled = [x for x in cells if not _is_blank(x)]
    return name in _ALWAYS_TEXT or not filled or any(_number(x) is None for x in filled)


def _as_numbers(name: str, cells: list[Any], rows: Sequence[Row]) -> np.ndarray:
    """Booleans, whole numbers or floats. The type follows from the values, not from the file."""
    numbers = [_number(cell) for cell in cells]
    if None in numbers:
        i = numbers.index(None)
        held = "nothing" if _is_blank(cells[i]) else printable(f"{cells[i]!r:.60}")
        raise InputError(
            f"The method reads the column {name} as a number, and row {rows[i].get('_row', i + 1)} "
            f"has {held} there. Give every row a finite number, written as in 0.5."
        )
    values = np.array(numbers)
    if values.dtype == bool:
        return values
    is_whole = np.all(values == np.round(values)) and np.abs(values).max() < 2**31
    return values.astype(np.int32 if is_whole else np.float32)


def cell_shape(cells: list[Any]) -> tuple[int, ...]:
    """`(N,)` for a column of lists of at most N texts, and `()` for one of single texts."""
    lists = [x for x in cells if isinstance(x, list | tuple)]
    return (max(1, *map(len, lists)),) if lists else ()


class TextColumns:
    """Columns of text for the rows of `data`, tokenised as the starts of responses when drawn."""

    def __init__(
        self, data: Encoded, columns: dict[str, list[Any]], note: Callable[[str], None]
    ) -> None:
        self._data, self._note = data, note
        self._cells = {name: [_texts(name, x) for x in cells] for name, cells in columns.items()}
        self._shapes = {name: cell_shape(cells) for name, cells in columns.items()}
        self._tokens = functools.lru_cache(maxsize=4096)(self._tokenised)

    def at(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Each column's token ids `[*ids.shape, T]`, with one more axis if its cells are lists."""
        found, limit = {}, int(self._data.policy.max_new_tokens)
        for name, shape in self._shapes.items():
            table = np.full((ids.size, *(shape or [1]), limit), NO_TOKEN, np.int32)
            for row, id in zip(table, ids.ravel().tolist(), strict=True):
                for place, text in enumerate(self._cells[name][id % self._data.size]):
                    tokens = self._tokens(id, text)
                    row[place, : len(tokens)] = tokens[:limit]
                    if len(tokens) >= limit:
                        self._note(
                            f"Note: the column {name} has texts that do not end within "
                            f"max_new_tokens ({limit}). They are cut there, and graded as cut off."
                        )
            found[name] = table.reshape(*ids.shape, *shape, limit)
        return found

    def endings(self, ids: np.ndarray) -> np.ndarray:
        """The tokens that end a response to each prompt, `[*ids.shape, E]`, padded with -1."""
        data, tokenizer = self._data, self._data.tokenizer
        both = [tokenizer.ids(x) for x in (tokenizer.endings.of_turn, tokenizer.endings.of_text)]
        width = max(1, *map(len, both))
        table = np.array([x + [NO_TOKEN] * (width - len(x)) for x in both], np.int32)
        is_plain = [isinstance(data.sent(data.rows[i % data.size]), str) for i in ids.flat]
        return table[np.reshape(is_plain, ids.shape).astype(int)]

    def with_traces(self, ids: np.ndarray, begun: Begun) -> Begun:
        """Put an empty trace before each given text that has room for a trace, and lacks one.

        The text would otherwise be read as reasoning that never ends, or as a reply that skips its
        trace. A whole response of the policy's own stays as it is.
        """
        data, tokenizer, limit = self._data, self._data.tokenizer, begun.tokens.shape[-1]
        if not data.has_traces:
            return begun
        tokens, lengths = np.array(begun.tokens), np.array(begun.length)
        for at in map(tuple, np.argwhere(~np.asarray(begun.finished) & (lengths < limit))):
            id, own = int(ids[at[:-1]]), tokens[at][: lengths[at]].tolist()
            tag, empty = data.tag(id), tokenizer.empty_trace
            if tag != think_tags.CLOSE and not think_tags.has_trace(tokenizer.decode(own)):
                start = think_tags.without_opening(empty) if tag else empty
                whole = (tokenizer.ids(start) + own)[:limit]
                tokens[at][: len(whole)], lengths[at] = whole, len(whole)
        changed: Any = {"tokens": tokens, "length": lengths}
        return begun._replace(**changed)

    def _tokenised(self, id: int, text: str) -> list[int]:
        data, tokenizer = self._data, self._data.tokenizer
        row = data.rows[id % data.size]
        prompt, thinking = data.sent(row), data.thinks_in(id)
        start = tokenizer.text(prompt, thinking, template_options(row), data.traced(row, thinking))
        if not isinstance(prompt, str) and text[:1].strip() and not start[-1:].isspace():
            text = tokenizer.gap + text
        return tokenizer.encode_response(prompt, text, False, start)


def _texts(name: str, cell: Any) -> list[str]:
    each = cell if isinstance(cell, list | tuple) else [cell]
    require(
        all(isinstance(x, str | int | float | None) for x in each),
        f"collect reads the column {name}, which must hold numbers, texts or lists of texts, and "
        f"not {printable(f'{cell!r:.60}')}.",
    )
    return [str(x) for x in each if not _is_blank(x)]
