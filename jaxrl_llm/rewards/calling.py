"""Call a reward function and check what it returns."""

import asyncio
import contextlib
import functools
import inspect
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jaxrl_llm import _by_name
from jaxrl_llm.errors import InputError, require, restated, summarise
from jaxrl_llm.rewards import by_token, waiting
from jaxrl_llm.rewards.final_answers import text_of

if TYPE_CHECKING:
    from jax.sharding import Mesh

RewardFunction: TypeAlias = Callable[..., Any]
"""Returns a number or None for each completion. It may be async."""
Batch: TypeAlias = Mapping[str, list[Any]]
PROVIDED = ("prompts", "completions", "completion_ids", "finished")
ORIGINAL = "_original"
"""A row's entry for its source's columns that were renamed or rewritten, as they were."""
RAW = "_raw"
"""A row's entry that asks for a user's function to get those in place of the rewritten ones."""
BOOKKEEPING = ("_row", "_data_source", "_turn_lengths", ORIGINAL, RAW)
OF_EPISODES = ("environments", "environment_reward")
"""What a reward may also name if the task has tools or an environment."""
_REWRITTEN = ("answer", "completion")  # a row lacks these where the source's were not usable
REWRITTEN_NOTE = "will get a rewritten"
_HOOKS = ("trainer_state", "log_metric", "log_extra", "log_count")


def ignore(name: str, value: Any) -> None:
    """Stands in for a logging argument when nothing is logged."""


def names_of(functions: Sequence[RewardFunction]) -> tuple[str, ...]:
    """The functions' names, numbered where they would clash."""
    names = [_by_name.name_of(function).strip("<>") for function in functions]
    return tuple(f"{x}_{i + 1}" if names.count(x) > 1 else x for i, x in enumerate(names))


def _inner(function: Any) -> Any:
    return _inner(function.func) if isinstance(function, functools.partial) else function


def needs_gold(function: RewardFunction) -> bool:
    """Whether the function grades only against an `answer` that is readable as maths."""
    return any(getattr(x, "needs_gold", False) for x in (function, _inner(function)))


def _is_built_in(function: RewardFunction) -> bool:
    return getattr(_inner(function), "__globals__", {}).get("__package__") == __package__


def settings_of(function: RewardFunction) -> dict[str, Any] | None:
    """A built-in's settings. None for a user's function, whose own may include a key."""
    if not _is_built_in(function):
        return None
    own = getattr(_inner(function), "_jaxrl_settings", {})
    return own | getattr(function, "keywords", {}) or None


def _loadable(functions: Sequence[RewardFunction]) -> list[Any]:
    """Those that have `load_onto`, each once, looking through `functools.partial`."""
    found: list[Any] = []
    for function in functions:
        own = function if hasattr(function, "load_onto") else _inner(function)
        load = getattr(own, "load_onto", None)
        # `functools.wraps` copies it to a wrapper, which need not make the same calls on each host.
        is_copied = load == getattr(getattr(own, "__wrapped__", None), "load_onto", None)
        if load and not is_copied and all(load != x.load_onto for x in found):
            found.append(own)
    return found


def load_onto(functions: Sequence[RewardFunction], mesh: "Mesh | None") -> None:
    """Load the rewards that have weights, for a run on `mesh`. All hosts must call this together.

    From then on all hosts must also call each of those rewards together, with their own shares.
    """
    for function in _loadable(functions):
        function.load_onto(mesh)


def are_collective(functions: Sequence[RewardFunction]) -> bool:
    """Whether the hosts compute any of these together."""
    return bool(_loadable(functions))


def device_bytes(functions: Sequence[RewardFunction]) -> int:
    """The bytes of one copy of the weights that `load_onto` puts on the mesh."""
    return sum(getattr(function, "device_bytes", 0) for function in _loadable(functions))


def takes(function: RewardFunction, names: Collection[str]) -> list[str]:
    """Those of `names` that the function has an open parameter for, or `**kwargs`."""
    signature = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.values())
    bound = function.keywords if isinstance(function, functools.partial) else {}
    return [name for name in names if (takes_all or name in signature) and name not in bound]


def source_columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names that the rows' columns had in their source, where a reward may still use them."""
    names = (
        name
        for row in rows
        for name in row.get(ORIGINAL) or ()
        if name != "prompt" and (row.get(RAW) or name not in _REWRITTEN)
    )
    return list(dict.fromkeys(names))


def rewritten_notes(
    functions: Sequence[RewardFunction], rows: Sequence[Mapping[str, Any]]
) -> list[str]:
    """A sentence for each column that a user's function gets in another form than the source's."""
    own = [function for function in functions if not _is_built_in(function)]
    examples: dict[str, str] = {}
    for row in rows if own else ():
        for name, given in ({} if row.get(RAW) else row.get(ORIGINAL) or {}).items():
            if name in row and name not in examples and name != "prompt":
                examples[name] = f"{given!r:.40} becomes {row[name]!r:.40}"
    notes = []
    for name, example in examples.items():
        if takers := [_by_name.name_of(x) for x in own if takes(x, [name])]:
            notes.append(
                f"{', '.join(takers)} {REWRITTEN_NOTE} {name!r}: {example}. --raw-columns "
                "(raw_columns=True) passes every column as it is in the data."
            )
    return notes


def check_signature(function: RewardFunction, columns: Collection[str]) -> None:
    """Refuse a function that needs a column which the data lacks, or a library that is missing."""
    require(callable(function), f"A reward must be a function, not {type(function).__name__}.")
    if import_library := getattr(_inner(function), "_jaxrl_import", None):
        import_library()
    available = list(dict.fromkeys(x for x in (*PROVIDED, *columns) if x not in BOOKKEEPING))
    needed = [name for name, required in _by_name.parameters(function).items() if required]
    missing = [name for name in needed if name not in (*available, *_HOOKS)]
    listed = ", ".join(x if str(x).isprintable() else repr(x) for x in map(str, available))
    require(
        not missing,
        f"The reward {_by_name.name_of(function)} needs {', '.join(missing)}, which the data does "
        f"not have. It can be given: {listed}. Add the column, or choose another "
        "reward (--reward FILE.py:NAME).",
    )


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    """Run the event loop for ever.

    A task that raises `SystemExit` stops the loop. It is restarted, so that the exception reaches
    whoever is waiting for that task.
    """
    while True:
        with contextlib.suppress(SystemExit):
            loop.run_forever()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """Return the one background event loop on which all async functions of the user's run.

    Async clients bind to the loop that they first run on, so it is shared by all calls. It is a new
    loop, so that a notebook's own is left alone.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=_serve, args=[loop], daemon=True).start()
    return loop


def row_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """One row's columns, as a user's function gets them."""
    columns = _with_originals({name: [value] for name, value in row.items()}, 1)
    return {name: value for name, (value,) in columns.items()}


def _columns(function: RewardFunction, batch: Batch) -> dict[str, list[Any]]:
    """Build a function's keyword arguments from the batch's columns."""
    if _is_built_in(function):
        return {name: list(values) for name, values in batch.items() if name not in BOOKKEEPING}
    return _with_originals(batch, len(batch["completions"]))


def _with_originals(batch: Batch, size: int) -> dict[str, list[Any]]:
    """The columns for a user's function, which also gets the source's that were renamed.

    In a row with `RAW` set, the source's values replace the rewritten ones too.
    """
    columns = {name: list(values) for name, values in batch.items() if name not in BOOKKEEPING}
    raw = batch.get(RAW, [False] * size)
    for i, original in enumerate(batch.get(ORIGINAL, ())):
        for name, value in (original or {}).items():
            is_own = name in _REWRITTEN or (name in batch and batch[name][i] is not None)
            if name not in ("prompt", *PROVIDED) and (raw[i] or not is_own):
                columns.setdefault(name, [None] * size)[i] = value
    return columns


def _invoke(function: RewardFunction, batch: Batch, hooks: Mapping[str, Any]) -> Any:
    offered = _columns(function, batch) | {**hooks}
    with waiting.on(f"the reward {_by_name.name_of(function)}"):
        return awaited(function(**{name: offered[name] for name in takes(function, offered)}))


def awaited(result: Any, seconds: float | None = None) -> Any:
    """The result of a user's function, which may be async. One is cancelled after `seconds`."""
    if not inspect.isawaitable(result):
        return result
    future = asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, seconds), _loop())
    waiting.ends(future)
    return future.result()


def _rows(batch: Batch) -> str:
    rows = list(dict.fromkeys(map(str, batch.get("_row", []))))
    listed = ", ".join(rows[:8]) + ", ..." * (len(rows) > 8)
    return f" on row{'s' * (len(rows) > 1)} {listed}" if rows else ""


def _culprit(function: RewardFunction, batch: Batch, hooks: Mapping[str, Any], error: str) -> Batch:
    """Find the first row that raises `error` when graded alone, or else return the whole batch."""
    if _loadable([function]):  # further calls would wait for the other hosts
        return batch
    quiet = {name: ignore if callable(hook) else hook for name, hook in hooks.items()}
    for row in dict.fromkeys(batch.get("_row", [])):
        places = [i for i, x in enumerate(batch["_row"]) if x == row]
        part = {name: [column[i] for i in places] for name, column in batch.items()}
        try:
            _invoke(function, part, quiet)
        except (Exception, SystemExit) as again:
            if summarise(again) == error:
                return part
    return batch


def file_of(function: Any) -> str | None:
    function = _inner(function)
    own = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
    return getattr(getattr(own, "__code__", None), "co_filename", None)


def _hint(error: BaseException, batch: Batch) -> str:
    """Why a function may have taken text for messages, or messages for text."""
    if not isinstance(error, TypeError | AttributeError):
        return ""
    is_text = {isinstance(completion, str) for completion in batch["completions"]}
    if True in is_text and re.search(r"string indices|'str' object", str(error)):
        return (
            " Its prompts and completions are strings, not messages, since the data's prompts are "
            "text, even when those are sent as a chat. Use each completion as it is, or write the "
            'prompts as [{"role": "user", "content": ...}].'
        )
    if False in is_text and "'list'" in str(error):
        return (
            " Its prompts and completions are lists of messages, since the prompts are "
            'conversations. The text is completion[0]["content"].'
        )
    return ""


def _plain(result: Any) -> Any:
    """`result` with Python's own lists and numbers in place of any library's arrays."""
    if isinstance(result, list | tuple):
        return [_plain(x) for x in result] if isinstance(result, list) else (*map(_plain, result),)
    return result.tolist() if hasattr(result, "tolist") else result


def _summed(result: Any, batch: Batch, lists: dict[int, Any]) -> Any:
    """`result` with each completion's list of rewards replaced by its sum."""
    completions = batch["completions"]
    if not (by_token.is_list(result) and len(result) == len(completions)):
        return result
    sums = list(result)
    for i, (given, ids) in enumerate(
        zip(result, batch.get("completion_ids") or [None] * len(sums), strict=True)
    ):
        if by_token.is_list(given):
            if "_turn_lengths" in batch:
                given = by_token.from_turns(given, batch["_turn_lengths"][i])
            sums[i] = by_token.total(given, ids and len(ids), len(text_of(completions[i])))
            lists[i] = given
    return sums


def call(
    function: RewardFunction,
    batch: Batch,
    hooks: Mapping[str, Any] | None = None,
    lists: dict[int, Any] | None = None,
) -> np.ndarray:
    """One float32 for each completion, NaN where the function gave None.

    A list of rewards for a completion's tokens or spans counts with its sum, and goes to `lists`.
    """
    name, count = _by_name.name_of(function), len(batch["completions"])
    try:
        result = _invoke(function, batch, hooks or {})
    except InputError as error:
        raise restated(error, f"The reward {name} stopped. {error}") from None
    except (Exception, SystemExit) as error:
        rows = _rows(_culprit(function, batch, hooks or {}, summarise(error)))
        cause = summarise(error, file_of(function))
        raise InputError(f"The reward {name} raised {cause}{rows}.{_hint(error, batch)}") from error
    wanted = f"The reward {name} must return a list of {count} numbers, one for each completion"
    try:
        with np.errstate(over="ignore"):  # which gives an infinite reward, refused below
            sums = _summed(_plain(result), batch, {} if lists is None else lists)
            values = np.asarray(sums, np.float32)
    except OverflowError:
        raise InputError(
            f"{wanted}, but one was too large for a float{_rows(batch)}. Scale or clip it."
        ) from None
    except InputError as error:
        raise InputError(
            f"{wanted}, but it returned {error}{_rows(batch)}. In place of a number it may give a "
            "list: one for each of the completion_ids, or (start, end, reward) for spans of text."
        ) from None
    except (TypeError, ValueError):
        raise InputError(f"{wanted}, but it returned {result!r:.80}{_rows(batch)}.") from None
    got = f"{len(values)}" if values.ndim == 1 else f"{result!r:.80}"
    require(values.shape == (count,), f"{wanted}, but it returned {got}{_rows(batch)}.")
    rows = _rows({"_row": [x for i, x in enumerate(batch.get("_row", [])) if np.isinf(values[i])]})
    require(
        not np.isinf(values).any(), f"{wanted}, but one was infinite{rows}. Use None for no reward."
    )
    return values


def grades_by_group(function: RewardFunction) -> bool:
    """Whether the function may be given a step's groups a few at a time, as they end."""
    for marked in (function, _inner(function)):
        if hasattr(marked, "by_group"):
            return bool(marked.by_group)
    return _is_built_in(function)
