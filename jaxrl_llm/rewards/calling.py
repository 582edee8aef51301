"""Call a reward function and check what it returns."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxrl_llm import _by_name
from jaxrl_llm.errors import InputError, require, summarise

RewardFunction: TypeAlias = Callable[..., Any]
"""Returns a number or None for each completion. It may be async."""
Batch: TypeAlias = Mapping[str, list[Any]]
PROVIDED = ("prompts", "completions", "completion_ids", "finished")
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


def settings_of(function: RewardFunction) -> dict[str, Any] | None:
    """A built-in's settings. None for a user's function, whose own may include a key."""
    inner = _inner(function)
    if getattr(inner, "__globals__", {}).get("__package__") != __package__:
        return None
    return getattr(inner, "_jaxrl_settings", {}) | getattr(function, "keywords", {}) or None


def check_signature(function: RewardFunction, columns: Collection[str]) -> None:
    """Refuse a function that needs a column which the data lacks."""
    require(callable(function), f"A reward must be a function, not {type(function).__name__}.")
    available = [*PROVIDED, *(name for name in columns if name != "_row")]
    needed = [name for name, required in _by_name.parameters(function).items() if required]
    missing = [name for name in needed if name not in (*available, *_HOOKS)]
    require(
        not missing,
        f"The reward {_by_name.name_of(function)} needs {', '.join(missing)}, which the data does "
        f"not have. It can be given: {', '.join(available)}. Add the column, or choose another "
        "reward (--reward FILE.py:NAME).",
    )


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since clients bind to theirs. A notebook's own is left alone."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _invoke(function: RewardFunction, batch: Batch, hooks: Mapping[str, Any]) -> Any:
    signature = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.values())
    bound = function.keywords if isinstance(function, functools.partial) else {}
    offered = {k: list(v) for k, v in batch.items() if k != "_row" and k not in bound} | {**hooks}
    result = function(**{k: v for k, v in offered.items() if takes_all or k in signature})
    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, None), _loop()).result()
    return result


def _rows(batch: Batch) -> str:
    rows = list(dict.fromkeys(map(str, batch.get("_row", []))))
    listed = ", ".join(rows[:8]) + ", ..." * (len(rows) > 8)
    return f" on row{'s' * (len(rows) > 1)} {listed}" if rows else ""


def _culprit(function: RewardFunction, batch: Batch, hooks: Mapping[str, Any], error: str) -> Batch:
    """The first row's completions that raise `error` by themselves, or else the whole batch."""
    quiet = {name: ignore if callable(hook) else hook for name, hook in hooks.items()}
    for row in dict.fromkeys(batch.get("_row", [])):
        places = [i for i, x in enumerate(batch["_row"]) if x == row]
        part = {name: [column[i] for i in places] for name, column in batch.items()}
        try:
            _invoke(function, part, quiet)
        except Exception as again:
            if summarise(again) == error:
                return part
    return batch


def _file_of(function: Any) -> str | None:
    function = _inner(function)
    own = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
    return getattr(getattr(own, "__code__", None), "co_filename", None)


def call(
    function: RewardFunction, batch: Batch, hooks: Mapping[str, Any] | None = None
) -> np.ndarray:
    """One float32 for each completion, NaN where the function gave None."""
    name, count = _by_name.name_of(function), len(batch["completions"])
    try:
        result = _invoke(function, batch, hooks or {})
    except InputError as error:
        raise InputError(f"The reward {name} stopped. {error}") from None
    except Exception as error:
        rows = _rows(_culprit(function, batch, hooks or {}, summarise(error)))
        cause = summarise(error, _file_of(function))
        raise InputError(f"The reward {name} raised {cause}{rows}.") from error
    wanted = f"The reward {name} must return a list of {count} numbers, one for each completion"
    try:
        values = np.asarray(result, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{wanted}, but it returned {result!r:.80}{_rows(batch)}.") from None
    got = f"{len(values)}" if values.ndim == 1 else f"{result!r:.80}"
    require(values.shape == (count,), f"{wanted}, but it returned {got}{_rows(batch)}.")
    rows = _rows({"_row": [x for i, x in enumerate(batch.get("_row", [])) if np.isinf(values[i])]})
    require(
        not np.isinf(values).any(), f"{wanted}, but one was infinite{rows}. Use None for no reward."
    )
    return values
