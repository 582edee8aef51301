"""Reinforcement learning on language models in JAX.

Names are imported on first use, so the formulas load nothing heavier than JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_llm import (
        advantages,
        clipping,
        diagnostics,
        losses,
        methods,
        models,
        policies,
        rewards,
        tasks,
    )
    from jaxrl_llm.errors import InputError
    from jaxrl_llm.method import Method
    from jaxrl_llm.rollout import Prompts, Rollout, Scores
    from jaxrl_llm.training.run import Run, train

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Method",
    "Prompts",
    "Rollout",
    "Run",
    "Scores",
    "advantages",
    "clipping",
    "diagnostics",
    "losses",
    "methods",
    "models",
    "policies",
    "rewards",
    "tasks",
    "train",
]
_HOMES = {
    "InputError": "errors",
    "Method": "method",
    "Prompts": "rollout",
    "Rollout": "rollout",
    "Scores": "rollout",
    "Run": "training.run",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
