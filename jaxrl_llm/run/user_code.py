"""A record of the user's own functions and the values that they read, so that an edit is noticed.

A text may be a key, so only its hash is written. A value that the functions themselves change, such
as a counter or a cache, is left out.

A value may be read from a variable, a dict, a list, an object or a `partial`. Comments, docstrings,
layout and the files that the functions read do not count. Of a reward, only the name and a hash are
saved, and for a built-in one also its model, its judge and any keywords given with `partial`.
"""

import ast
import copy
import dis
import enum
import functools
import inspect
import numbers
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from jaxrl_llm.critic import Critic
from jaxrl_llm.losses import Loss
from jaxrl_llm.run import functions
from jaxrl_llm.run.user_reads import CHANGING_METHODS, CONTAINERS, ValueReader
from jaxrl_llm.run.user_values import MAPPINGS, SEQUENCES, STATE, UNKNOWN, Values, is_users

_DEEPEST = 30  # levels of containers within containers


def sources(*roots: Any) -> list[str]:
    """The user's functions that `roots` hold or call, each with the values that it reads.

    The search goes through the library's own objects and closures, since those hold the user's.
    """
    values = Values()
    _Search(values).run(roots)  # which finds out what the code changes
    return _Search(values).run(roots)


def digest(*roots: Any) -> str:
    """A hash of all those `sources`."""
    return functions.digest("\n".join(sources(*roots)))


def _hidden(text: Any) -> str:
    return f"<{functions.digest(repr(text))[:10]}>"


def _without_texts(tree: ast.AST) -> str:
    """Source code with a hash in place of each text."""
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            node.value = _hidden(node.value)
    return ast.unparse(tree)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _identity(value: Any) -> Any:
    """A method is bound anew each time that it is looked up, so its own id would never repeat."""
    return (id(value.__func__), id(value.__self__)) if isinstance(value, MethodType) else id(value)


class _Search:
    """One pass over all the code that can be reached."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._found: set[str] = set()
        self._waiting: list[tuple[FunctionType, dict[str, Any]]] = []
        # These three hold the objects too, so that no others take their ids.
        self._followed: dict[int, Any] = {}
        self._entered: dict[Any, Any] = {}
        self._described: dict[int, tuple[Any, str]] = {}

    def run(self, roots: Sequence[Any]) -> list[str]:
        self._follow(roots)
        while self._waiting:
            self._read(*self._waiting.pop())
        return sorted(self._found)

    def _follow(self, value: Any) -> None:
        """Find the user's code in `value`, which may be the library's."""
        if id(value) in self._followed:
            return
        self._followed[id(value)] = value
        if self._enter(value, (), {}):
            return
        inside: Sequence[Any] = [x for _, x in self._values.items(value)]
        if isinstance(value, functools.partial):
            inside = [value.func, *value.args, *value.keywords.values()]
            if is_users(value.func):  # such as an environment's class
                self._found.add(self._describe(value))
        elif isinstance(value, MethodType):
            inside = [value.__func__]
        elif isinstance(value, FunctionType):
            inside = [*functions.variables(value).values()]
        elif isinstance(value, Loss | Critic):
            inside = [*vars(value).values()]
        elif callable(value) and is_users(value):
            self._found.add(self._describe(value))
        elif callable(value) and hasattr(value, "__wrapped__"):  # such as a function under jit
            inside = [value.__wrapped__]
        for each in inside:
            self._follow(each)

    def _enter(self, callee: Any, args: Sequence[Any], named: Mapping[str, Any]) -> bool:
        """If this calls a function of the user's, have it read with these arguments."""
        if isinstance(callee, functools.partial):
            return self._enter(callee.func, [*callee.args, *args], {**callee.keywords, **named})
        if isinstance(callee, MethodType):
            return self._enter(callee.__func__, [callee.__self__, *args], named)
        if not callable(callee) or isinstance(callee, type):
            return False
        if not is_users(callee):
            wrapped = inspect.getattr_static(callee, "__wrapped__", None)
            return wrapped is not None and self._enter(wrapped, args, named)
        if not isinstance(callee, FunctionType):
            call = self._values.attribute(callee, "__call__")
            return isinstance(call, MethodType) and self._enter(call, args, named)
        try:
            signature = inspect.signature(callee, follow_wrapped=False)
            given = signature.bind_partial(*args, **named).arguments
        except TypeError:
            return False
        key = (callee, *named, *map(_identity, (*args, *named.values())))
        if key not in self._entered:
            self._entered[key] = given
            for name, parameter in signature.parameters.items():
                if parameter.kind is parameter.VAR_KEYWORD:  # a new dict in each call, so no state
                    given[name] = MappingProxyType(given.get(name, {}))
            self._waiting.append((callee, given))
        return True

    def _scope(self, function: FunctionType) -> dict[str, Any]:
        """The variables that a function has from outside. Those that it assigns to are state."""
        code, scope = function.__code__, functions.variables(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for step in _instructions(code):
            name = step.argval
            if step.opname == "STORE_GLOBAL":
                self._values.mark(function.__globals__, name)
            elif step.opname == "STORE_DEREF" and name in cells:
                self._values.mark(cells[name])
            elif step.opname == "LOAD_GLOBAL" and not name.startswith("__"):
                scope.setdefault(name, self._values.item(function.__globals__, name))
        return scope | {name: STATE for name, x in cells.items() if self._values.is_state(x)}

    def _read(self, function: FunctionType, arguments: dict[str, Any]) -> None:
        scope, trees = self._scope(function) | arguments, functions.definitions(function)
        reader = ValueReader(function.__name__, scope, self._values, self._enter)
        for tree in trees:
            reader.read(tree.body if isinstance(tree.body, list) else [tree.body])
        reads = [(_without_texts(node), value) for node, value in reader.reads]
        if not trees:
            self._guess_changes(function.__code__, scope)
            reads = [*scope.items()]
        if "super" in function.__code__.co_names and "__class__" in scope and "self" in scope:
            for base in scope["__class__"].__mro__[1:]:
                for name in function.__code__.co_names:
                    self._enter(vars(base).get(name), [scope["self"]], {})
        lines = {
            f"{label} = {text}"
            for label, value in reads
            if (text := self._describe(value)) and text != label.rpartition(".")[2]
        }
        source = "\n".join(map(_without_texts, trees)) or functions.bytecode(function.__code__)
        self._found.add("\n".join([*sorted(lines), source]))

    def _guess_changes(self, code: CodeType, scope: Mapping[str, Any]) -> None:
        """Without source, a function that changes some container may change any that it names."""
        for step in _instructions(code):
            is_method = isinstance(step.argval, str) and step.argval in CHANGING_METHODS
            for value in scope.values():
                if step.opname == "STORE_ATTR":
                    self._values.mark(value, step.argval)
                elif step.opname == "STORE_SUBSCR" or is_method:
                    for x in (value, *(x for _, x in self._values.attributes(value))):
                        if isinstance(x, CONTAINERS):
                            self._values.mark(x)

    def _describe(self, value: Any, depth: int = 0) -> str:
        """A number or a function's name as it is, and other values as a hash. Empty if unknown."""
        if value is None or isinstance(value, numbers.Number | np.bool_):
            return str(value)
        if isinstance(value, str | bytes | range):
            return _hidden(value)
        if value is UNKNOWN or self._values.is_state(value) or depth > _DEEPEST:
            return ""
        if id(value) not in self._described:
            self._described[id(value)] = value, ""  # for a value that holds itself
            self._described[id(value)] = value, self._describe_object(value, depth)
        return self._described[id(value)][1]

    def _describe_object(self, value: Any, depth: int) -> str:
        parts: Sequence[tuple[Any, Any]]
        is_stored = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
        if is_stored and (value.is_deleted() or not value.is_fully_addressable):
            return ""
        if isinstance(value, np.ndarray | jax.Array):
            return functions.constant(value) or ""
        if isinstance(value, (*MAPPINGS, *SEQUENCES)):
            parts = self._values.items(value)
        elif isinstance(value, set | frozenset):
            parts = [(x, None) for x in value]
        elif isinstance(value, re.Pattern):
            parts = [(value.pattern, value.flags)]
        elif isinstance(value, enum.Enum):
            parts = [(value.name, value.value)]
        elif isinstance(value, functools.partial) and not self._enter(value, (), {}):
            parts = [(value.func, value.args), *value.keywords.items()]
        elif isinstance(value, SimpleNamespace | Namespace) or self._is_users_object(value):
            parts = self._values.attributes(value)
        else:
            self._follow(value)
            return str(getattr(value, "__name__", "")) if callable(value) else ""
        return _hidden(sorted([self._describe(x, depth + 1) for x in pair] for pair in parts))

    def _is_users_object(self, value: Any) -> bool:
        return is_users(value) and not isinstance(value, FunctionType | ModuleType)
