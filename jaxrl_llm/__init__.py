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
    from jaxrl_llm.analysis.runs import Runs
    from jaxrl_llm.errors import InputError
    from jaxrl_llm.method import Method
    from jaxrl_llm.rollout import Prompts, Rollout, Scores
    from jaxrl_llm.training.exact import ExactGradient, exact_gradient
    from jaxrl_llm.training.run import Run, train
    from jaxrl_llm.training.sweeping import sweep

__version__ = "0.1.0"
__all__ = [
    "ExactGradient",
    "InputError",
    "Method",
    "Prompts",
    "Rollout",
    "Run",
    "Runs",
    "Scores",
    "advantages",
    "clipping",
    "diagnostics",
    "exact_gradient",
    "losses",
    "methods",
    "models",
    "policies",
    "rewards",
    "sweep",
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
    "sweep": "training.sweeping",
    "Runs": "analysis.runs",
    "ExactGradient": "training.exact",
    "exact_gradient": "training.exact",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
