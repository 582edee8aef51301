"""The tokens of a run's logged samples, in a compressed `tokens/STEP.npz` for each step.

A file is written once and holds only what its own step produced. So a bucket gets it once, and
going back to a checkpoint is deleting the later files. With a lag, the advantages in a step's file
are therefore those of an earlier step's samples.

Each array has the responses end to end, and `lengths` says where to cut it. `text` is the UTF-8 of
all the tokens, of which each wrote so many `characters`. Nothing is pickled.
"""

import io
import itertools
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.errors import InputError
from jaxrl_llm.storage.formats import replace_file, writing
from jaxrl_llm.storage.paths import AnyPath

FOLDER = "tokens"
ARRAYS = {"ids": np.int32, "trained": np.bool_, "logp": np.float32, "entropy": np.float32}
_Lines = Sequence[Mapping[str, Any]]


class StepFile(NamedTuple):
    """What one step logged."""

    tokens: list[dict[str, Any]]  # for each of its samples, the `ARRAYS` and the `pieces` of text
    advantages: dict[int, list[np.ndarray]]  # by the step whose samples they belong to


def _joined(lines: _Lines, name: str, dtype: Any) -> np.ndarray:
    return np.concatenate([np.asarray(line[name], dtype) for line in lines])


def _arrays(tokens: _Lines, advantages: _Lines) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    if tokens:
        pieces = [piece for line in tokens for piece in line["pieces"]]
        arrays |= {name: _joined(tokens, name, dtype) for name, dtype in ARRAYS.items()}
        arrays["lengths"] = np.array([len(line["ids"]) for line in tokens], np.int32)
        arrays["text"] = np.frombuffer("".join(pieces).encode(errors="surrogatepass"), np.uint8)
        arrays["characters"] = np.array([len(piece) for piece in pieces], np.int32)
    if advantages:
        arrays["advantage"] = _joined(advantages, "advantage", np.float32)
        arrays["advantage_lengths"] = np.array([len(x["advantage"]) for x in advantages], np.int32)
        arrays["advantage_steps"] = np.array([line["of_step"] for line in advantages], np.int32)
    return arrays


def write(run: Path, tokens: _Lines, advantages: _Lines) -> None:
    """Store the lines of the logs `tokens` and `advantages`. A step's must come all at once."""
    for step in sorted({line["step"] for line in (*tokens, *advantages)}):
        own = ([line for line in lines if line["step"] == step] for lines in (tokens, advantages))
        content = io.BytesIO()
        np.savez_compressed(content, **_arrays(*own))
        with writing(run / FOLDER):
            (run / FOLDER).mkdir(exist_ok=True)
        replace_file(run / FOLDER / f"{step}.npz", content.getvalue())


def _cut(whole: Any, lengths: np.ndarray) -> list[Any]:
    return [whole[start:end] for start, end in itertools.pairwise([0, *lengths.cumsum().tolist()])]


def _unpacked(arrays: Mapping[str, np.ndarray]) -> StepFile:
    found = StepFile([], {})
    if "lengths" in arrays:
        text = arrays["text"].tobytes().decode(errors="surrogatepass")
        columns: dict[str, Any] = {name: arrays[name] for name in ARRAYS}
        columns["pieces"] = _cut(text, arrays["characters"])
        for response in zip(*(_cut(x, arrays["lengths"]) for x in columns.values()), strict=True):
            found.tokens.append(dict(zip(columns, response, strict=True)))
    if "advantage" in arrays:
        each = _cut(arrays["advantage"], arrays["advantage_lengths"])
        for step, advantage in zip(arrays["advantage_steps"].tolist(), each, strict=True):
            found.advantages.setdefault(step, []).append(advantage)
    return found


def read(run: AnyPath, step: int) -> StepFile | None:
    """A step's file, or None if there is none, as in the folder of an earlier release."""
    path = run / FOLDER / f"{step}.npz"
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return _unpacked(dict(arrays))
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is damaged. Restore the file, or remove it.") from None


def remove_after(run: AnyPath, step: int) -> None:
    """Delete the files of the steps after `step`."""
    with writing(run / FOLDER):
        for file in [*(run / FOLDER).glob("*.npz")]:
            number = file.name.removesuffix(".npz")
            if number.isdecimal() and int(number) > step:
                file.unlink()
