"""Find a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import json
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import InputError, require

SETTINGS = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHTS = ["model*.safetensors"]


def fetch(model: str | Path, patterns: list[str]) -> Path:
    """The folder of `model`, after downloading the files that match `patterns` if it is an id."""
    if Path(model).expanduser().is_dir():
        return Path(model).expanduser()
    from huggingface_hub import snapshot_download, utils

    try:
        with contextlib.nullcontext() if patterns is WEIGHTS else utils.disable_progress_bars():
            return Path(snapshot_download(str(model), allow_patterns=patterns))
    except Exception as error:  # its HTTP client's errors come through too
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"The model {str(model)!r} is not a folder, and the Hugging Face Hub did not supply it "
            f"({reason}). Check the spelling and your connection, log in with `hf auth login` if "
            "it is gated, or give a folder that holds config.json and safetensors weights."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's settings files."""
    require(
        path.is_file(),
        f"{path.parent} has no {path.name}. Give the folder that save_pretrained wrote.",
    )
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Fix or replace it.") from None
    require(isinstance(content, dict), f"{path} must hold a JSON object. Fix or replace it.")
    return dict(content)
