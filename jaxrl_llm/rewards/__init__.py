"""Reward functions, in TRL's signature: `(prompts, completions, **columns) -> list[float | None]`.

Besides the data's columns, a function may name `completion_ids` and `finished`.
"""

from jaxrl_llm.rewards.maths import finished_math, math

__all__ = ["finished_math", "math"]
