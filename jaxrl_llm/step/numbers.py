"""A method's numbers, which a run's programs take as arguments so that new ones compile nothing.

They are the settings of any `Method`, such as `lr`, and the hyperparameters of a built-in one. The
numbers inside a user's own functions stay constants, so those functions may branch on them.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_llm.method import SETTINGS, Method
from jaxrl_llm.recipes import is_count, made_by

_FIXED = ("b1", "b2")  # AdamW needs 1 - b2, which float32 would round
_SMALLEST, _LARGEST = 1e-30, 1e30


def _can_vary(value: Any) -> bool:
    """Whether `value` can be an argument. 0 and 1 cannot: formulas skip work for those values."""
    return isinstance(value, int | float) and value != 1 and _SMALLEST < abs(value) < _LARGEST


def numbers_of(method: Method) -> dict[str, Any]:
    """The numbers that can be arguments, by name."""
    call = made_by(method)
    values = {name: getattr(method, name) for name in SETTINGS if name not in _FIXED}
    values |= call.keywords if call else {}
    recipe = call.func if call else method
    return {k: np.float32(x) for k, x in values.items() if _can_vary(x) and not is_count(recipe, k)}


def with_numbers(method: Method, numbers: Mapping[str, Any]) -> Method:
    """`method` with other values, which may be traced, for any of `numbers_of(method)`."""
    if not numbers:
        return method
    settings = {name: numbers.get(name, getattr(method, name)) for name in SETTINGS}
    if call := made_by(method):
        parts = call(**{name: x for name, x in numbers.items() if name in call.keywords})
        return dataclasses.replace(parts, name=method.name, **settings)
    return dataclasses.replace(method, **settings)
