"""The user's code as releases up to 0.2.0 recorded it, to compare with the folders that they wrote.

Any change to what this finds would look like an edit to every one of those folders.
"""

import ast
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from jaxrl_llm.critic import Critic
from jaxrl_llm.losses import Loss
from jaxrl_llm.run import functions
from jaxrl_llm.run.functions import constant, is_users_file, variables


def digest_of_record(sources: Sequence[str]) -> str:
    """A hash of a stored `method_source`. A stored `reward_source` is such a hash already."""
    return functions.digest("\n".join(sources))


def digest(*roots: Any) -> str:
    """That hash for the code that `roots` hold or call now."""
    return digest_of_record(_sources(*roots))


def _text(function: FunctionType) -> str:
    source = "\n".join(map(ast.unparse, functions.definitions(function)))
    return source or functions.bytecode(function.__code__)


def _read_by(function: FunctionType, owner: Any) -> Iterator[tuple[str, Any]]:
    """The outside values that a user's function mentions, as in `LIMIT` or `config.limit`."""
    names = functions.names(function.__code__)
    known = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, value in (known | variables(function) | {"self": owner}).items():
        if isinstance(value, ModuleType) and not is_users_file(getattr(value, "__file__", None)):
            continue
        if value is not owner:
            yield name, value
        if not isinstance(value, FunctionType) and constant(value) is None:
            for attribute in names:
                member = inspect.getattr_static(value, attribute, None)
                if isinstance(member, FunctionType) and not isinstance(value, ModuleType | type):
                    member = MethodType(member, value)
                if member is not None:
                    yield f"{name}.{attribute}", member


def _sources(*roots: Any) -> list[str]:
    """The user's functions that `roots` hold or call, each with the constants that it reads.

    The search goes through the library's own objects and closures, since those hold the user's.
    """
    found, seen, waiting = set(), {}, list(roots)
    while waiting:
        value: Any = waiting.pop()
        owner = None
        if isinstance(value, MethodType):
            value, owner = value.__func__, value.__self__
        if (id(value), id(owner)) in seen:
            continue
        seen[id(value), id(owner)] = value  # kept alive, so that no other object takes its id

        if isinstance(value, FunctionType) and is_users_file(value.__code__.co_filename):
            read = dict(_read_by(value, owner))
            constants = [f"{k} = {text}" for k, x in read.items() if (text := constant(x))]
            found.add("\n".join([*sorted(constants), _text(value)]))
            waiting += [x for x in read.values() if callable(x)]
        elif isinstance(value, FunctionType):
            waiting += variables(value).values()
        elif isinstance(value, functools.partial):
            waiting += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, tuple | list):
            waiting += value
        elif isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, Loss | Critic):
            waiting += vars(value).values()
        elif callable(value) and hasattr(value, "__wrapped__"):  # such as a function under jit
            waiting.append(value.__wrapped__)
        elif callable(value) and not isinstance(value, type):
            call = value.__call__
            if isinstance(call, MethodType):
                waiting.append(call)
    return sorted(found)
