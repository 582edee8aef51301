"""The version of the files in a run's or a sweep's folder."""

import json
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import InputError, require

FORMAT_VERSION = 1


def read_settings(folder: Path) -> dict[str, Any]:
    """The settings in a folder's `config.json`, if this release can read the folder."""
    try:
        saved = json.loads((folder / "config.json").read_bytes())
        version, settings = int(saved["format_version"]), dict(saved["settings"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder} holds other files, and no readable config.json of a run. "
            "Choose an empty or new folder for out."
        ) from None
    require(
        version <= FORMAT_VERSION,
        f"{folder} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade jaxrl_llm.",
    )
    return settings
