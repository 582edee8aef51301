"""Tasks: prompts, and rewards for the responses to them."""

from jaxrl_llm.tasks.device import DeviceTask
from jaxrl_llm.tasks.files import from_file
from jaxrl_llm.tasks.sums import arithmetic
from jaxrl_llm.tasks.text import TextTask

__all__ = ["DeviceTask", "TextTask", "arithmetic", "from_file"]
