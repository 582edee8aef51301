"""A lane is one run of a method. Lanes that compile together form a group."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm import methods
from jaxrl_llm.errors import InputError
from jaxrl_llm.method import Method
from jaxrl_llm.recipes import Recipe, configure
from jaxrl_llm.run.dry_run import NO_OWN_INPUTS, OwnInputs, dry_run


def recipe_of(method: Recipe | str) -> Recipe:
    return methods.named(method) if isinstance(method, str) else method


def _size(numbers: Any) -> float:
    return float(np.abs(numbers).sum())


class Lane(NamedTuple):
    place: dict[str, Any]  # its label on each of its axes, as JSON holds it, with the seed last
    numbers: dict[str, Any]  # of the method, each a number or a list of them
    seed: int
    temperature: float | None = None  # if that is swept

    @property
    def of_policy(self) -> dict[str, Any]:
        """What to replace in the sweep's policy."""
        return {} if self.temperature is None else {"temperature": float(self.temperature)}


class LaneGroup(NamedTuple):
    """The lanes that differ only in numbers and seeds, and so compile together."""

    label: dict[str, Any]  # its place on the other axes
    recipe: Recipe
    fixed: dict[str, Any]
    lanes: list[Lane]
    name: str = ""  # of its method, among those of a sweep
    adapters: Mapping[str, Any] = MappingProxyType({})  # any swept `lora_rank` and `lora_alpha`

    @classmethod
    def of_one(
        cls, method: Recipe | str, settings: Mapping[str, Any], seed: int = 0
    ) -> "LaneGroup":
        """A run, which is a sweep of one lane."""
        return cls({}, configure(recipe_of(method), **settings), {}, [Lane({}, {}, seed)])

    def with_adapters(self, policy: Any) -> Any:
        """`policy`, with this group's LoRA adapters if their rank is swept."""
        rank = self.adapters.get("lora_rank")
        return policy.with_lora(rank, self.adapters.get("lora_alpha")) if rank else policy

    @property
    def program(self) -> str:
        """What two groups of a sweep have in common if one compiled program serves both."""
        first = self.lanes[0]
        return repr((self.name, self.fixed, self.adapters, [*first.numbers], [*first.of_policy]))

    @property
    def example(self) -> Method:
        """The first lane's method."""
        return configure(self.recipe, **self.fixed, **self.lanes[0].numbers)

    @property
    def fullest_numbers(self) -> dict[str, Any]:
        """The swept numbers of the lane in which they are furthest from 0.

        A weight of 0 switches its term off, so this lane should have the most terms active.
        """
        return max((x.numbers for x in self.lanes), key=lambda x: [*map(_size, x.values())])

    @property
    def fullest(self) -> Method:
        return configure(self.recipe, **self.fixed, **self.fullest_numbers)

    @property
    def general(self) -> Method:
        """The first lane's method, built so that it has every part that any lane needs.

        A method leaves out a term whose weight is a Python 0, but keeps one whose weight is an
        array, so the swept numbers are passed as arrays.
        """
        arrays = {name: np.float32(x) for name, x in self.lanes[0].numbers.items()}
        return configure(self.recipe, **self.fixed, **arrays)


def check_traceable(
    group: LaneGroup, objectives: int, num_prompts: int, own: OwnInputs = NO_OWN_INPUTS
) -> None:
    """Refuse a method whose code branches on a swept number."""

    def trace(numbers: dict[str, Any]) -> None:
        dry_run(configure(group.recipe, **group.fixed, **numbers), objectives, num_prompts, own)

    example = {name: np.float32(x) for name, x in group.lanes[0].numbers.items()}
    try:
        jax.eval_shape(trace, example)
    except (TypeError, IndexError, InputError) as error:
        raise InputError(
            f"The method does not work when {' or '.join(example)} is a JAX tracer, as a swept "
            f"number is ({str(error).splitlines()[0]:.120}). Use jnp.where in place of `if`, or "
            "annotate a count as `int` to compile a program for each value."
        ) from error
