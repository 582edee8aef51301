"""The built-in methods: five papers and their baselines, each with its paper's defaults.

Each function here builds a `Method` from the parts in `advantages`, `clipping` and `losses`. It
takes the hyperparameters that it lists, and also any setting that all methods share, such as `lr`,
`prompts` or `minibatches`. On the command line, give a hyperparameter as `--set NAME=VALUE`, and
write a method's name with hyphens, as in `dr-grpo`.

On the first update of a rollout the probability ratio is 1, so no clipping can act. The methods
whose point is their trust region therefore make four updates on each rollout by default.

Examples:
    >>> from jaxrl_llm import methods
    >>> method = methods.dcpo(eps_high=0.3, lr=1e-5)
    >>> method.name, method.hyperparameters["eps_high"], method.minibatches
    ('dcpo', 0.3, 4)
"""

from collections.abc import Callable

from jaxrl_llm._by_name import method_name
from jaxrl_llm.errors import require
from jaxrl_llm.method import Method
from jaxrl_llm.methods.critics import bpco, decoupled_ppo, ppo, vapo
from jaxrl_llm.methods.group import (
    bnpo,
    cispo,
    dapo,
    dcpo,
    distill,
    dppo,
    dr_grpo,
    gdpo,
    gmpo,
    grpo,
    gspo,
    maxrl,
    mo_grpo,
    reinforce,
    reinforce_pp,
    reinforce_pp_baseline,
    remax,
    rloo,
    sapo,
)
from jaxrl_llm.methods.preferences import bvpo, dpo, sft, simpo

__all__ = [
    "bnpo",
    "bpco",
    "bvpo",
    "cispo",
    "dapo",
    "dcpo",
    "decoupled_ppo",
    "distill",
    "dpo",
    "dppo",
    "dr_grpo",
    "gdpo",
    "gmpo",
    "grpo",
    "gspo",
    "maxrl",
    "mo_grpo",
    "ppo",
    "reinforce",
    "reinforce_pp",
    "reinforce_pp_baseline",
    "remax",
    "rloo",
    "sapo",
    "sft",
    "simpo",
    "vapo",
]


def named(name: str) -> Callable[..., Method]:
    """Return the function that builds the method which the command line calls `name`."""
    key = method_name(name).replace("-", "_")
    require(
        key in __all__,
        f"Unknown method {name!r}. Use FILE.py:NAME for your own, or one of: "
        f"{', '.join(known.replace('_', '-') for known in __all__)}.",
    )
    recipe: Callable[..., Method] = globals()[key]
    return recipe
