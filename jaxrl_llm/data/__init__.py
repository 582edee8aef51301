"""Users' data sets, from files, folders or the Hugging Face Hub, as rows of one shape."""

from jaxrl_llm.data.table import Table, load, load_completions

__all__ = ["Table", "load", "load_completions"]
