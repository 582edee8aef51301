"""Look into the values that a user's code reads, without running any of that code.

A part that the code itself changes, such as a counter or a cache, is state and is never looked at.
"""

import collections
import contextlib
import functools
import inspect
import re
import sys
from types import (
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from jaxrl_llm.run.functions import is_users_file

UNKNOWN, STATE, EVERY_KEY = object(), object(), object()
MAPPINGS, SEQUENCES = (dict, MappingProxyType), (list, tuple, collections.deque)


def is_users(value: Any) -> bool:
    """Whether this function, module or class, or this object's class, is the user's own."""
    if isinstance(value, FunctionType):
        return is_users_file(value.__code__.co_filename)
    if not isinstance(value, ModuleType):
        home = (value if isinstance(value, type) else type(value)).__module__
        if home == "__main__" or home not in sys.modules:
            return True
        value = sys.modules[home]
    return is_users_file(vars(value).get("__file__"))


def _classes(value: Any) -> tuple[type, ...]:
    return (value if isinstance(value, type) else type(value)).__mro__


class Values:
    """Gives a value's attributes and items, or `STATE` for those that were marked as changing."""

    def __init__(self) -> None:
        self.changing: dict[tuple[int, Any], Any] = {}  # it keeps the holders, and so their ids

    def mark(self, holder: Any, key: Any = EVERY_KEY) -> None:
        """Note that the code changes this attribute or item of `holder`, or any of them."""
        holder = vars(holder) if isinstance(holder, ModuleType) else holder
        if not isinstance(holder, (*MAPPINGS, *SEQUENCES)) and hasattr(type(holder), "__array__"):
            key = EVERY_KEY
        if holder is not STATE and holder is not UNKNOWN:
            self.changing[id(holder), key] = holder

    def is_state(self, holder: Any, key: Any = EVERY_KEY) -> bool:
        holder = vars(holder) if isinstance(holder, ModuleType) else holder
        return holder is STATE or any((id(holder), x) in self.changing for x in (key, EVERY_KEY))

    def item(self, holder: Any, key: Any) -> Any:
        """`holder[key]`, or `UNKNOWN`."""
        if self.is_state(holder, key):
            return STATE
        if isinstance(holder, MAPPINGS):
            return holder.get(key, UNKNOWN)
        if isinstance(holder, SEQUENCES) and isinstance(key, int) and key < len(holder):
            return holder[key]
        return UNKNOWN

    def items(self, holder: Any) -> list[tuple[Any, Any]]:
        """The keys and items of a dict or a list. Anything else has none."""
        if not isinstance(holder, (*MAPPINGS, *SEQUENCES)) or self.is_state(holder):
            return []
        pairs = list(holder.items() if isinstance(holder, MAPPINGS) else enumerate(holder))
        return [(key, x) for key, x in pairs if (id(holder), key) not in self.changing]

    def attribute(self, holder: Any, name: str) -> Any:
        """`holder.name`, or `UNKNOWN`. A property is given as the method that computes it."""
        written = re.sub(r"^_[^_]\w*?(?=__)", "", name)  # a class's `__count` is `_Class__count`
        if any(self.is_state(x, written) for x in (holder, *_classes(holder))):
            return STATE
        if holder is UNKNOWN or (isinstance(holder, ModuleType | type) and not is_users(holder)):
            return UNKNOWN
        found = inspect.getattr_static(holder, name, UNKNOWN)
        owner = next((x for x in _classes(holder) if name in vars(x)), None)
        if owner is None:
            return found
        shared = vars(owner)[name]
        if isinstance(shared, functools.cached_property):
            return MethodType(shared.func, holder)
        if found is not shared:  # the object has a value of its own
            return found
        if not is_users(owner):
            return UNKNOWN
        if isinstance(found, MemberDescriptorType):  # one of `__slots__`
            with contextlib.suppress(AttributeError):
                return getattr(holder, name)
        if isinstance(found, staticmethod):
            return found.__func__
        if isinstance(found, classmethod | property):
            found = found.fget if isinstance(found, property) else found.__func__
        if hasattr(type(found), "__get__"):
            return MethodType(found, holder) if callable(found) else UNKNOWN
        return found

    def attributes(self, holder: Any) -> list[tuple[str, Any]]:
        """An object's own attributes, and those that it has from the user's classes."""
        classes = [x for x in _classes(holder) if is_users(x)]
        names = {name for x in (holder, *classes) for name in getattr(x, "__dict__", ())}
        wanted = {"__call__", "__getitem__", "__contains__"}
        if isinstance(holder, type):
            wanted |= {"__post_init__" if "__dataclass_fields__" in names else "__init__"}
        pairs = (
            (name, self.attribute(holder, name))
            for name in sorted(names)
            if name in wanted or not name.startswith("__")
        )
        return [(name, x) for name, x in pairs if x is not STATE and x is not UNKNOWN]
