"""The Flax decoder for Qwen2, Qwen2.5, Qwen3 and Llama, and its Hugging Face import."""

from jaxrl_llm.models.config import Config
from jaxrl_llm.models.decoder import Decoder

__all__ = ["Config", "Decoder"]
