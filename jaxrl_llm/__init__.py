"""Reinforcement learning on language models in JAX.

Names are imported on first use, so the formulas load nothing heavier than JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_llm import (
        advantages,
        clipping,
        data,
        diagnostics,
        losses,
        methods,
        models,
        policies,
        rewards,
        tasks,
    )
    from jaxrl_llm.analysis import report
    from jaxrl_llm.analysis.comparison import Comparison, compare
    from jaxrl_llm.analysis.evaluation import evaluate, evaluate_completions
    from jaxrl_llm.analysis.results import Evaluation
    from jaxrl_llm.analysis.runs import Runs
    from jaxrl_llm.critic import Critic
    from jaxrl_llm.errors import InputError
    from jaxrl_llm.method import Method
    from jaxrl_llm.planning.plans import Plan, plan
    from jaxrl_llm.rollout import Prompts, Rollout, Scores
    from jaxrl_llm.training.exact import ExactGradient, exact_gradient
    from jaxrl_llm.training.mixing import ExactMixing, exact_mixing
    from jaxrl_llm.training.run import Run, train
    from jaxrl_llm.training.sweeping import sweep

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Critic",
    "Evaluation",
    "ExactGradient",
    "ExactMixing",
    "InputError",
    "Method",
    "Plan",
    "Prompts",
    "Rollout",
    "Run",
    "Runs",
    "Scores",
    "advantages",
    "clipping",
    "compare",
    "data",
    "diagnostics",
    "evaluate",
    "evaluate_completions",
    "exact_gradient",
    "exact_mixing",
    "losses",
    "methods",
    "models",
    "plan",
    "policies",
    "report",
    "rewards",
    "sweep",
    "tasks",
    "train",
]
_HOMES = {
    "InputError": "errors",
    "Critic": "critic",
    "ExactMixing": "training.mixing",
    "exact_mixing": "training.mixing",
    "Method": "method",
    "Prompts": "rollout",
    "Rollout": "rollout",
    "Scores": "rollout",
    "Plan": "planning.plans",
    "plan": "planning.plans",
    "Run": "training.run",
    "train": "training.run",
    "sweep": "training.sweeping",
    "Runs": "analysis.runs",
    "Evaluation": "analysis.results",
    "evaluate": "analysis.evaluation",
    "evaluate_completions": "analysis.evaluation",
    "Comparison": "analysis.comparison",
    "compare": "analysis.comparison",
    "ExactGradient": "training.exact",
    "exact_gradient": "training.exact",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{'analysis.report' if name == 'report' else name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
