"""Policies: parameters, a way to sample a rollout and a way to score one."""

from jaxrl_llm.policies.base import Policy
from jaxrl_llm.policies.language import LanguageModel
from jaxrl_llm.policies.loading import language_model

__all__ = ["LanguageModel", "Policy", "language_model"]
