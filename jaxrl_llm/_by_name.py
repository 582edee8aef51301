"""Pass a function the inputs that its parameters name.

This is how a formula asks for more than the default, such as `mask` or `ref_logp`, and how the
trainer learns that it can skip work that nothing asks for.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxrl_llm.errors import require
from jaxrl_llm.named_inputs import INPUTS

T = TypeVar("T")


def method_name(typed: str) -> str:
    """A method's name as the command line spells it: "REINFORCE++" gives "reinforce-pp"."""
    return typed.lower().replace("++", "-pp").replace("_", "-")


def name_of(function: Any) -> str:
    """A function's name for messages, looking through `functools.partial`."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def parameters(function: Callable[..., Any], skip: int = 0) -> dict[str, bool]:
    """Map each open parameter after the first `skip` to whether it is required."""
    bound = function.keywords if isinstance(function, functools.partial) else {}
    return {
        p.name: p.default is p.empty
        for p in list(inspect.signature(function).parameters.values())[skip:]
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in bound
    }


def defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """The values that `function` uses for the parameters it is not given."""
    signature = inspect.signature(function).parameters
    return {name: p.default for name, p in signature.items() if p.default is not p.empty}


def call(function: Callable[..., T], inputs: Mapping[str, Any], *args: Any) -> T:
    """Call `function(*args)` with those of `inputs` that it names."""
    wanted = parameters(function, skip=len(args))
    missing = [name for name, required in wanted.items() if required and name not in inputs]
    require(
        not missing,
        f"{name_of(function)} takes {', '.join(missing)}, which it was not given. "
        f"Give it a default, or use one of: {', '.join(x for x in inputs if '/' not in x)}.",
    )
    return function(*args, **{name: inputs[name] for name in wanted if name in inputs})


def reads(function: Callable[..., Any], skip: int = 0) -> set[str]:
    """The inputs that one of a method's functions asks for, after its first `skip` parameters.

    A parameter with a default, such as `eps`, asks only for a built-in input, and never for a
    column of the data that happens to have its name.
    """
    wanted = parameters(function, skip)
    return {name for name, required in wanted.items() if required or name in INPUTS}
