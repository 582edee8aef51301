"""What Python can tell about a function: whose it is, its source, and the variables around it."""

import ast
import hashlib
import inspect
import sysconfig
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, TypeAlias

import jax
import numpy as np

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_INSTALLED = (
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
)


def is_users_file(file: str | None) -> bool:
    if file is None or file.startswith("<frozen"):
        return False
    parents = Path(file).parents
    return not any(x in _INSTALLED or x.name in ("site-packages", "dist-packages") for x in parents)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def names(code: CodeType) -> list[str]:
    """The global names and attributes that `code`, and any function inside it, mentions."""
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in names(x)]
    return [*code.co_names, *inner]


def bytecode(code: CodeType) -> str:
    constants = [bytecode(x) if isinstance(x, CodeType) else constant(x) for x in code.co_consts]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:16]


def definitions(function: FunctionType) -> list[Definition]:
    """A function's syntax tree without its docstring, or those of all the lambdas on its line.

    The list is empty if there is no source, as for code that was typed at a prompt.
    """
    code = function.__code__
    try:
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
    except (OSError, SyntaxError):
        return []
    found: list[Definition] = []
    for node in nodes:
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            if node.lineno == code.co_firstlineno:
                found.append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min(x.lineno for x in (node, *node.decorator_list))
            if (node.name, first) == (code.co_name, code.co_firstlineno):
                if ast.get_docstring(node) is not None:
                    node.body = node.body[1:]
                found.append(node)
    return found


def constant(value: Any) -> str | None:
    """A number, a text, an array or a tuple of those, written out. None for anything else."""
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, tuple):
        parts = [constant(x) for x in value]
        return None if None in parts else f"({', '.join(map(str, parts))})"
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype != object:
        if isinstance(value, jax.core.Tracer) or jax.dtypes.issubdtype(
            value.dtype, jax.dtypes.prng_key
        ):
            return None
        return "array " + hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]
    return None


def variables(function: FunctionType) -> dict[str, Any]:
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
