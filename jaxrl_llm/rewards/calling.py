"""Call a reward function and check what it returns."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxrl_llm import _by_name
from jaxrl_llm.errors import InputError, require, summarise

RewardFunction: TypeAlias = Callable[..., Sequence[float | None]]
PROVIDED = ("prompts", "completions", "completion_ids", "finished")


def names_of(functions: Sequence[RewardFunction]) -> tuple[str, ...]:
    """The functions' names, numbered where they would clash."""
    names = [_by_name.name_of(function).strip("<>") for function in functions]
    return tuple(f"{x}_{i + 1}" if names.count(x) > 1 else x for i, x in enumerate(names))


def check_signature(function: RewardFunction, columns: Collection[str]) -> None:
    """Refuse a function that needs a column which the data lacks."""
    require(callable(function), f"A reward must be a function, not {type(function).__name__}.")
    available = [*PROVIDED, *columns]
    needed = [name for name, required in _by_name.parameters(function).items() if required]
    missing = [name for name in needed if name not in available]
    require(
        not missing,
        f"The reward {_by_name.name_of(function)} needs {', '.join(missing)}, which the data does "
        f"not have. It can be given: {', '.join(available)}. Add the column, or choose another "
        "reward (--reward FILE.py:NAME).",
    )


def call(function: RewardFunction, inputs: Mapping[str, list[Any]]) -> np.ndarray:
    """One float32 for each completion, NaN where the function gave None."""
    name, count = _by_name.name_of(function), len(inputs["completions"])
    signature = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.values())
    try:
        result = function(**{k: list(v) for k, v in inputs.items() if takes_all or k in signature})
    except Exception as error:
        source = getattr(getattr(function, "__code__", None), "co_filename", None)
        raise InputError(f"The reward {name} raised {summarise(error, source)}") from error
    wanted = f"The reward {name} must return a list of {count} numbers, one for each completion"
    try:
        values = np.asarray(result, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{wanted}, but it returned {result!r:.80}.") from None
    got = f"{len(values)}" if values.ndim == 1 else f"{result!r:.80}"
    require(values.shape == (count,), f"{wanted}, but it returned {got}.")
    require(not np.isinf(values).any(), f"{wanted}, but one was infinite. Use None for no reward.")
    return values
