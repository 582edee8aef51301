"""Import a library that only some rewards need."""

import importlib
from typing import Any

from jaxrl_llm.errors import InputError


def load(module: str, extra: str) -> Any:
    """The module, or a message that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed. Run: pip install 'jaxrl-llm[{extra}]'"
        ) from None
