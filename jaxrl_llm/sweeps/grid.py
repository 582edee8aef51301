"""A sweep's axes: which of them become lanes of one program, and which need one each."""

import collections
import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxrl_llm import _by_name
from jaxrl_llm.errors import require, require_counts, require_seed
from jaxrl_llm.method import Method
from jaxrl_llm.models import lora
from jaxrl_llm.recipes import Recipe, configure, is_count, settings_among, settings_of
from jaxrl_llm.run.folder import plain
from jaxrl_llm.run.lane_groups import Lane, LaneGroup, recipe_of

MAX_LANES = 1_000_000
Recipes = Recipe | str | Sequence[Recipe | str] | Mapping[str, Recipe]
Axes = Mapping[str, Iterable[Any] | Mapping[str, Iterable[Any]]]
"""Values by their axis. Under a method's name are the axes of that method alone."""
_OF_ADAPTERS = ("lora_rank", "lora_alpha")
POLICY_AXES = ("temperature", *_OF_ADAPTERS)


def by_label(recipes: Recipes) -> dict[str, Recipe]:
    if isinstance(recipes, Mapping):
        return dict(recipes)
    listed: list[Any] = list(recipes) if isinstance(recipes, list | tuple) else [recipes]
    found = [recipe_of(x) for x in listed]
    names = [
        x.name if isinstance(x, Method) else _by_name.name_of(x).replace("_", "-") for x in found
    ]
    require(
        len(set(names)) == len(names),
        f"The methods' names ({', '.join(names)}) must differ. Pass a dict from name to method.",
    )
    return dict(zip(names, found, strict=True))


def _values(name: str, given: Any) -> list[Any]:
    listed = isinstance(given, Iterable) and not isinstance(given, str)
    require(listed, f"The axis {name} needs a list of values, not {given!r}.")
    values = [x.tolist() if hasattr(x, "tolist") else x for x in given]
    require(values, f"The axis {name} is empty. Give it at least one value.")
    labels = [x if _is_number(x) else repr(x) for x in values]
    require(len(set(labels)) == len(values), f"The axis {name} repeats a value. Give each once.")
    return values


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_traced(name: str, values: Sequence[Any], recipes: Iterable[Recipe]) -> bool:
    """Whether the values of an axis can be lanes of one program."""
    if name in _OF_ADAPTERS or any(is_count(recipe, name) for recipe in recipes):
        return False
    if all(isinstance(x, list | tuple) and len(x) == len(values[0]) for x in values):
        values = [number for vector in values for number in vector]
    return all(map(_is_number, values))


def _check_policy_axes(axes: Mapping[str, list[Any]]) -> None:
    for x in axes.get("temperature", ()):
        require(_is_number(x) and 0 <= x < math.inf, f"temperature must be 0 or more, not {x!r}.")
    require("lora_rank" in axes or "lora_alpha" not in axes, "An axis lora_alpha needs lora_rank.")
    for rank, alpha in itertools.product(axes.get("lora_rank", ()), axes.get("lora_alpha", [None])):
        require(alpha is None or _is_number(alpha), f"lora_alpha must be a number, not {alpha!r}.")
        if rank is not None:  # which trains all the weights
            lora.check(rank, alpha)


def _own_axes(
    named: Mapping[str, Recipe], grid: Axes, common: Mapping[str, Any]
) -> dict[str, dict[str, list[Any]]]:
    """Each method's axes. One that names no method is an axis of every method that has it."""
    valid = {label: [*settings_of(recipe), *POLICY_AXES] for label, recipe in named.items()}
    shared = {name: _values(name, x) for name, x in grid.items() if not isinstance(x, Mapping)}
    axes = {label: {k: x for k, x in shared.items() if k in valid[label]} for label in named}
    known = ", ".join(dict.fromkeys(itertools.chain(*valid.values())))
    for name, given in grid.items():
        if not isinstance(given, Mapping):
            lacks = f"{' or '.join(named)} has no axis {name}. It has: {known}."
            if len(named) > 1:
                lacks = f"No method here has the axis {name}. They have: {known}."
            require(any(name in own for own in axes.values()), lacks)
            require(name not in common, f"{name} is both set and swept. Keep one.")
            continue
        label = next((x for x in named if x.replace("_", "-") == name.replace("_", "-")), name)
        require(label in named, f"The grid names {name}, and the methods are {', '.join(named)}.")
        for axis, values in given.items():
            has = ", ".join(valid[label])
            require(axis in valid[label], f"{label} has no axis {axis}. It has: {has}.")
            axes[label][axis] = _values(axis, values)
    return axes


def _labels(values: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Each of an axis's distinct values with its label. Functions of one name are numbered."""
    distinct = list({x if _is_number(x) else repr(x): x for x in values}.values())
    labels = [plain(x) if not _is_number(x) or math.isfinite(x) else str(x) for x in distinct]
    counts = collections.Counter(map(repr, labels))
    numbered = [f"{x} {i}" if counts[repr(x)] > 1 else x for i, x in enumerate(labels, 1)]
    return list(zip(distinct, numbered, strict=True))


def _points(axes: Mapping[str, list[Any]], names: Sequence[str]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*(axes[name] for name in names)):
        yield dict(zip(names, values, strict=True))


@dataclasses.dataclass(frozen=True)
class Grid:
    """Methods, each with every combination of its axes' values and every seed."""

    recipes: dict[str, Recipe]
    own_axes: dict[str, dict[str, list[Any]]]  # by method
    seeds: list[int]
    common: dict[str, Any]  # what is not swept
    labels: dict[str, list[tuple[Any, Any]]]  # by axis, each value with its label

    @classmethod
    def checked(
        cls,
        recipes: Recipes,
        grid: Axes | None,
        seeds: int | Iterable[int],
        common: Mapping[str, Any],
    ) -> "Grid":
        named = by_label(recipes)
        require(named, "A sweep needs at least one method.")
        own_axes = _own_axes(named, grid or {}, common)
        known = dict.fromkeys(name for recipe in named.values() for name in settings_of(recipe))
        for name in common:
            require(
                name in known,
                f"No method here has the setting {name}. They have: {', '.join(known)}.",
            )
        if not isinstance(seeds, Iterable):
            require_counts(seeds=seeds)
            seeds = range(min(seeds, MAX_LANES + 1))
        names = dict.fromkeys(itertools.chain(*own_axes.values()))
        labels = {k: _labels(x for own in own_axes.values() for x in own.get(k, ())) for k in names}
        found = cls(named, own_axes, _values("seed", seeds), dict(common), labels)
        require(
            found.size <= MAX_LANES,
            f"This sweep is over the limit of {MAX_LANES:,} lanes. Use fewer values or seeds.",
        )
        for seed in found.seeds:
            require_seed(seed)
        for name in named:
            _check_policy_axes(found.policy_axes(name))
        return found

    @property
    def size(self) -> int:
        """The number of lanes."""
        return sum(map(self.size_of, self.recipes))

    def size_of(self, method: str) -> int:
        return len(self.seeds) * math.prod(map(len, self.own_axes[method].values()))

    @functools.cached_property
    def _label_of(self) -> dict[str, dict[Any, Any]]:
        return {
            name: {x if _is_number(x) else repr(x): label for x, label in pairs}
            for name, pairs in self.labels.items()
        }

    def label(self, axis: str, value: Any) -> Any:
        """What stands for a value in a lane's place."""
        return self._label_of[axis][value if _is_number(value) else repr(value)]

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The labels of every axis: `method` first if there are several, and `seed` last."""
        axes: dict[str, list[Any]] = {"method": list(self.recipes)} if len(self.recipes) > 1 else {}
        for name in self.labels:
            used = [
                self.label(name, x) for own in self.own_axes.values() for x in own.get(name, ())
            ]
            axes[name] = list({repr(label): label for label in used}.values())
        return axes | {"seed": self.seeds}

    def policy_axes(self, method: str) -> dict[str, list[Any]]:
        """A method's axes that set the policy. Its own setting of that name comes first."""
        own = settings_of(self.recipes[method])
        return {k: x for k, x in self.own_axes[method].items() if k in POLICY_AXES and k not in own}

    def narrowed(self, places: Mapping[str, Mapping[str, Any]], seeds: Iterable[int]) -> "Grid":
        """Each method at one place, which has a label for each of its axes, on these seeds."""
        own_axes = {
            method: {
                name: [x for x in values if self.label(name, x) == places[method][name]]
                for name, values in axes.items()
            }
            for method, axes in self.own_axes.items()
        }
        return dataclasses.replace(self, own_axes=own_axes, seeds=list(seeds))

    def programs(self) -> list[LaneGroup]:
        """The lanes of each program. Each lane's method is built once, to check its numbers."""
        groups = []
        for method, axes in self.own_axes.items():
            inner = [name for name in axes if is_traced(name, axes[name], [self.recipes[method]])]
            for outer in _points(axes, [name for name in axes if name not in inner]):
                groups.append(self._group(method, outer, inner))
        return groups

    def _group(self, method: str, outer: Mapping[str, Any], inner: Sequence[str]) -> LaneGroup:
        """The lanes along the axes `inner`, at the values `outer` of the method's other axes."""
        recipe, axes, of_policy = (
            self.recipes[method],
            self.own_axes[method],
            self.policy_axes(method),
        )
        meant = settings_among(recipe, self.recipes.values())
        given = {name: x for name, x in self.common.items() if name in meant} | dict(outer)
        fixed = {k: given[k] for k in settings_of(recipe) if k in given and k not in inner}
        first = {"method": method} if len(self.recipes) > 1 else {}
        lanes = []
        for point in _points(axes, inner):
            numbers = {name: x for name, x in point.items() if name not in of_policy}
            configure(recipe, **fixed, **numbers)
            place = first | {name: self.label(name, {**outer, **point}[name]) for name in axes}
            temperature = point["temperature"] if "temperature" in of_policy else None
            lanes += [Lane(place | {"seed": x}, numbers, x, temperature) for x in self.seeds]
        label = first | {name: self.label(name, x) for name, x in outer.items()}
        adapters = {name: x for name, x in outer.items() if name in of_policy}
        return LaneGroup(label, recipe, fixed, lanes, method, adapters)
