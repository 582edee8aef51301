"""Find what a name refers to: a file, a folder, or a data set on the Hugging Face Hub."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl_llm.data import _files
from jaxrl_llm.errors import InputError, require

_TRAINING_SPLITS = ("train", "train_prefs", "unlabeled")


def _splits(source: str, config: str | None) -> Mapping[str, Any]:
    """Each split's files if they can be read one by one, or else its Arrow data set."""
    import datasets
    import huggingface_hub

    if any(Path(source, name).is_file() for name in ("state.json", "dataset_dict.json")):
        require(config is None, f"{source} was saved with no configs. Remove --data-config.")
        saved = datasets.load_from_disk(source)
        return saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
    if not (Path(source).is_dir() or datasets.config.HF_HUB_OFFLINE):
        huggingface_hub.dataset_info(source, timeout=10)  # datasets would retry for half a minute
    if config is None and "main" in datasets.get_dataset_config_names(source):
        config = "main"
    files = datasets.load_dataset_builder(source, config).config.data_files or {}
    suffixes = {Path(file).suffix.lower() for split in files.values() for file in split}
    if suffixes and suffixes <= set(_files.SUFFIXES):
        return {str(name): list(split) for name, split in files.items()}
    return dict(datasets.load_dataset(source, config))


def _local(file: str) -> Path:
    import huggingface_hub

    if not file.startswith("hf://"):
        return Path(file)
    at: Any = huggingface_hub.HfFileSystem().resolve_path(file)
    where: dict[str, Any] = {"repo_type": "dataset", "revision": at.revision}
    return Path(huggingface_hub.hf_hub_download(at.repo_id, at.path_in_repo, **where))


def _dataset(
    source: str, is_column: _files.IsColumn, notes: list[str], split: str | None, config: str | None
) -> _files.Records:
    """A split's records, numbered through all its files. A file is fetched when it is reached."""
    sliced = re.fullmatch(r"(.*)\[:(\d+)\]", split or "")
    split, count = (sliced[1], int(sliced[2])) if sliced else (split, None)
    try:
        splits = _splits(source, config)
        usual = list(splits) if len(splits) == 1 else [x for x in _TRAINING_SPLITS if x in splits]
        chosen, names = split or next(iter(usual), ""), ", ".join(splits)
        require(chosen in splits, f"{source} has the splits {names}. Choose one with --split.")
        if not split and len(splits) > 1:
            notes.append(f"Read the split {chosen}, of {names}. --split chooses.")
        part = splits[chosen]
        if isinstance(part, list):
            if len(part) > 1:
                notes.append(f"The split has {len(part)} files, from {Path(part[0]).name} on.")
            rows = (row for file in part for _, row in _files.read(_local(file), is_column))
        else:
            rows = (row for x in part.with_format("arrow").iter(1024) for row in x.to_pylist())
        yield from enumerate(itertools.islice(rows, count), 1)
    except InputError:
        raise
    except Exception as error:  # datasets raises many types, from its own code and its backends'
        reason = " ".join(str(error).partition("Example of usage")[0].split())
        fix = (
            "Name one file in the folder, or choose a config with --data-config."
            if Path(source).is_dir()
            else "Check the spelling, --data-config and your connection. If it is gated, log in "
            "with `hf auth login`. To work offline, name a folder that `hf download` filled."
        )
        raise InputError(f"Cannot load the data set {source}: {reason:.400}\n{fix}") from None


def read(
    source: str | Path,
    is_column: _files.IsColumn,
    notes: list[str],
    split: str | None = None,
    config: str | None = None,
    references: str | Path | None = None,
) -> _files.Records:
    """The numbered records of `source`. Choices made for the user are added to `notes`."""
    path = Path(source).expanduser()
    require(str(source).strip(), "The data's name is empty. Give a file, a folder or a Hub id.")
    require(
        not references or path.suffix.lower() == ".txt",
        f"--references goes with a .txt file of source lines, which {source} is not.",
    )
    if path.is_file():
        require(
            split is None and config is None,
            f"{source} is one file, with no splits or configs. Remove --split and --data-config.",
        )
        return _files.read(path, is_column, Path(references).expanduser() if references else None)
    if path.is_dir():
        return _dataset(str(path.resolve()), is_column, notes, split, config)
    require(
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source))
        and path.suffix.lower() not in _files.SUFFIXES
        and not path.parent.is_dir(),
        f"Cannot read {source}: no such file or folder. Check the path. A Hub id is OWNER/NAME.",
    )
    return _dataset(str(source), is_column, notes, split, config)
