"""Check the weights of a task's sources, and turn them into shares of the prompts."""

import collections
import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

from jaxrl_llm.data import source_names
from jaxrl_llm.data.cells import count
from jaxrl_llm.data.problems import Row
from jaxrl_llm.errors import require

Weights: TypeAlias = Sequence[float] | Mapping[str, float]
NOTE = "The sources' shares of the prompts:"
_NAME = "data_weights (--data-weights)"


def by_name(weights: Weights, names: Sequence[str]) -> dict[str, float]:
    """`weights` by the sources' names. A list has one weight for each of `names`, in order."""
    listed = ", ".join(names)
    require(
        isinstance(weights, Iterable) and not isinstance(weights, str),
        f"{_NAME} must be a list or a dict of numbers, such as [3, 1], not {weights!r:.80}.",
    )
    twice = [name for name in names if names.count(name) > 1]
    require(
        not twice,
        f"The source {''.join(twice[:1])} is given twice. Give it once, with one weight.",
    )
    if not isinstance(weights, Mapping):
        require(
            len(given := [*weights]) == len(names),
            f"{_NAME} has {count(len(given), 'weight')} for {count(len(names), 'source')} "
            f"({listed}). Give one for each, in that order.",
        )
        weights = dict(zip(names, given, strict=True))
    for name, x in weights.items():
        require(
            isinstance(x, numbers.Real) and 0 <= float(x) < math.inf,
            f"In {_NAME}, the weight of {name} must be a finite number from 0 up, not {x!r:.80}.",
        )
    found = {source_names.plain(name): float(x) for name, x in weights.items()}
    lacking = [name for name in names if name not in found]
    require(not lacking, f"{_NAME} has no weight for {', '.join(lacking)}. Name each of: {listed}.")
    require(any(found.values()), f"Every weight in {_NAME} is 0. Make at least one positive.")
    return found


def require_rows(weights: Mapping[str, float], sources: Collection[str], notes: str = "") -> None:
    """Refuse a positive weight for a source that is not among the training rows' `sources`."""
    left = dict.fromkeys(sources)
    empty = [name for name, x in weights.items() if x and name not in left]
    require(
        not empty,
        f"{_NAME} gives a weight to {', '.join(empty)}, but only {', '.join(left)} has rows to "
        "train on. Rows are dropped if they repeat others, are held out, are too long or cannot be "
        f"used. Remove that source, or give it a weight of 0. {notes}".strip(),
    )


def checked(weights: Weights, rows: Sequence[Row], notes: Sequence[str] = ()) -> dict[str, float]:
    """The weight of each source of `rows`, in the order in which they first come."""
    sources = source_names.of_rows(rows)
    require(
        sources,
        f"{_NAME} needs several sources. Give a list of them (repeat --data), or name the source "
        f"of every row under {source_names.SOURCE}.",
    )
    names = [*dict.fromkeys(sources)]
    found = by_name(weights, names)
    require_rows(found, names, " ".join(x for x in notes if "Dropped" in x))
    return {name: found[name] for name in names}


def shares(weights: Weights, rows: Sequence[Row]) -> dict[str, float]:
    """Each source's share of the prompts. It is rounded, so that 3,1 and 0.3,0.1 are one run."""
    found = checked(weights, rows)
    scaled = {name: x / max(found.values()) for name, x in found.items()}
    return {name: round(x / sum(scaled.values()), 12) for name, x in scaled.items()}


def note(weights: Weights, rows: Sequence[Row]) -> str:
    sizes = collections.Counter(source_names.of_rows(rows))
    each = (
        f"{name} {100 * x:.3g}% (from {count(sizes[name], 'row')})"
        for name, x in shares(weights, rows).items()
    )
    return f"{NOTE} {', '.join(each)}."
