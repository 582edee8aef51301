"""The Flax decoder for Qwen2, Qwen2.5, Qwen3, Qwen3-MoE and Llama."""

from jaxrl_llm.models.config import Config
from jaxrl_llm.models.decoder import Decoder

__all__ = ["Config", "Decoder"]
