"""The source of the user's own functions inside a method, so that an edit to one is noticed."""

import ast
import functools
import hashlib
import inspect
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxrl_llm.critic import Critic
from jaxrl_llm.losses import Loss

_INSTALLED = (
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
)


def _is_users_file(file: str | None) -> bool:
    if file is None or file.startswith("<frozen"):
        return False
    parents = Path(file).parents
    return not any(x in _INSTALLED or x.name in ("site-packages", "dist-packages") for x in parents)


def _names(code: CodeType) -> list[str]:
    """The global names and attributes that `code`, and any function inside it, mentions."""
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names(x)]
    return [*code.co_names, *inner]


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(x) if isinstance(x, CodeType) else _constant(x) for x in code.co_consts]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:16]


def _text(function: FunctionType) -> str:
    """A function's source without comments, docstring or layout. With no file, its bytecode."""
    code = function.__code__
    try:
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
    except (OSError, SyntaxError):
        return _bytecode(code)
    found = []
    for node in nodes:
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            if node.lineno == code.co_firstlineno:
                found.append(ast.unparse(node))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min(x.lineno for x in (node, *node.decorator_list))
            if (node.name, first) == (code.co_name, code.co_firstlineno):
                if ast.get_docstring(node) is not None:
                    node.body = node.body[1:]
                found.append(ast.unparse(node))
    return "\n".join(found) or _bytecode(code)


def _constant(value: Any) -> str | None:
    """A number, a text, an array or a tuple of those, written out. None for anything else."""
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, tuple):
        parts = [_constant(x) for x in value]
        return None if None in parts else f"({', '.join(map(str, parts))})"
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype != object:
        if isinstance(value, jax.core.Tracer) or jax.dtypes.issubdtype(
            value.dtype, jax.dtypes.prng_key
        ):
            return None
        return "array " + hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]
    return None


def _variables(function: FunctionType) -> dict[str, Any]:
    """What a function reads from around it: the cells of its closure, and its defaults."""
    found = dict(function.__kwdefaults__ or {})
    code, defaults = function.__code__, function.__defaults__ or ()
    found |= dict(
        zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
    )
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # a variable that is not yet assigned
            continue
    return found


def _read_by(function: FunctionType, owner: Any) -> Iterator[tuple[str, Any]]:
    """The outside values that a user's function mentions, as in `LIMIT` or `config.limit`."""
    names = _names(function.__code__)
    known = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, value in (known | _variables(function) | {"self": owner}).items():
        if isinstance(value, ModuleType) and not _is_users_file(getattr(value, "__file__", None)):
            continue
        if value is not owner:
            yield name, value
        if not isinstance(value, FunctionType) and _constant(value) is None:
            for attribute in names:
                member = inspect.getattr_static(value, attribute, None)
                if isinstance(member, FunctionType) and not isinstance(value, ModuleType | type):
                    member = MethodType(member, value)
                if member is not None:
                    yield f"{name}.{attribute}", member


def sources(*roots: Any) -> list[str]:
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

        if isinstance(value, FunctionType) and _is_users_file(value.__code__.co_filename):
            read = dict(_read_by(value, owner))
            constants = [f"{k} = {text}" for k, x in read.items() if (text := _constant(x))]
            found.add("\n".join([*sorted(constants), _text(value)]))
            waiting += [x for x in read.values() if callable(x)]
        elif isinstance(value, FunctionType):
            waiting += _variables(value).values()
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


def digest(*roots: Any) -> str:
    """A hash of all those `sources`."""
    return hashlib.sha256("\n".join(sources(*roots)).encode(errors="replace")).hexdigest()[:16]
