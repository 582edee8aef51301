"""The files in the folder of a run, a sweep or an evaluation, and their version."""

import contextlib
import io
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxrl_llm._paths import AnyPath, BucketPath, Place, at
from jaxrl_llm._urls import hiding_judge_url
from jaxrl_llm.errors import InputError, require

FORMAT_VERSION = 1
COMMIT_FILE = "commit_success.txt"
"""orbax writes this last in a checkpoint's folder, which counts only while it is there."""
# These record code, for `run/identity.py` to compare. They are not for people to read as settings.
CODE_SETTINGS = ("method_code", "method_probe", "method_source", "reward_source", "earlier_code")
# These may change when a run resumes. `model` is a path, and `starting_policy` covers the weights.
FREE_SETTINGS = (
    *("steps", "sweep_steps", "checkpoint_every", "eval_every", "eval_samples"),
    *("micro_batch", "sample_batch", "mesh", "model", "teacher"),
    *("keep_checkpoints", "keep_best", "patience", "stopped_at"),
    *CODE_SETTINGS,
)


def require_known(version: int, place: AnyPath) -> None:
    require(
        version <= FORMAT_VERSION,
        f"{place} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade jaxrl_llm.",
    )


def read_settings(folder: AnyPath) -> dict[str, Any]:
    """The settings in a folder's `config.json`, if this release can read the folder."""
    try:
        saved = json.loads((folder / "config.json").read_bytes(), object_hook=hiding_judge_url)
        version, settings = int(saved["format_version"]), dict(saved["settings"])
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder} holds other files, and no readable config.json of a run. "
            "Choose an empty or new folder for out."
        ) from None
    require_known(version, folder)
    return settings


def differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The settings in which two runs differ, each with its value in `a` and in `b`.

    A run lacks a setting if its method or its release does not have it. That counts as equal to
    having it switched off, as with a `kl_coef` of 0.
    """
    found = {}
    for name in {**a, **b}:
        one, other = a.get(name), b.get(name)
        if one != other and (one or other or (name in a and name in b)):
            found[name] = one, other
    return found


def whole_lines(path: AnyPath) -> Iterator[bytes]:
    """The finished lines of a file that may be absent, growing, or cut short by a crash."""
    if path.exists():
        # An object is read in one request, since a run may replace it between two.
        with (
            io.BytesIO(path.read_bytes())
            if isinstance(path, BucketPath)
            else path.open("rb") as file
        ):
            yield from itertools.takewhile(lambda line: line.endswith(b"\n"), file)


def read_lines(
    path: AnyPath, wanted: Iterable[bool] = itertools.repeat(True)
) -> list[dict[str, Any]]:
    """The objects on the `wanted` ones of those lines."""
    try:
        return [json.loads(line) for line in itertools.compress(whole_lines(path), wanted)]
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{path} has a line that is not JSON. Restore the file.") from None


def saved_steps(checkpoints: AnyPath) -> list[int]:
    """The steps of the complete checkpoints in this folder."""
    numbered = (x for x in checkpoints.glob("[0-9]*") if x.name.isdecimal())
    return sorted(int(x.name) for x in numbered if (x / COMMIT_FILE).exists())


def best_step(held_out: Iterable[Mapping[str, Any]]) -> int | None:
    """The first step, after 0, with the highest `reward` among these held-out scores."""
    scored = [x for x in held_out if x["step"] > 0 and x["reward"] is not None]
    scored = [x for x in scored if math.isfinite(x["reward"])]
    return max(scored, key=lambda line: line["reward"])["step"] if scored else None


def run_folder(model: Place) -> AnyPath:
    """The folder of the run, if `model` is RUN/best or RUN/checkpoints/STEP, and else `model`."""
    path = at(model)
    if path.name == "best" and not path.exists() and (path.parent / "checkpoints").is_dir():
        return path.parent
    if path.parent.name == "checkpoints" and not (path / "config.json").exists():
        run = path.parent.parent
        return run if (run / "metrics.jsonl").is_file() else path
    return path


def checkpoint_step(model: Place) -> int | None:
    """The step that RUN/best or RUN/checkpoints/STEP names, or None for any other `model`."""
    path, run = at(model), run_folder(model)
    if path == run:
        return None
    kept = saved_steps(run / "checkpoints")
    choices = f"It has the steps {kept}: write {run / 'checkpoints' / 'STEP'}."
    if path.parent != run:
        require(path.name in map(str, kept), f"{run} has no checkpoint {path.name}. {choices}")
        return int(path.name)
    best = best_step(line for line in read_lines(run / "held_out.jsonl") if line["step"] in kept)
    require(
        best and read_settings(run).get("keep_best"),
        f"{run} has not kept a best checkpoint, which takes --keep-best, --eval-every and held-out "
        f"prompts. {choices}",
    )
    return best


@contextlib.contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Fix that and repeat the command."
        ) from None


def replace_file(path: AnyPath, content: str | bytes) -> None:
    """Write a file so that a crash leaves either the old one or the new."""
    content = content.encode() if isinstance(content, str) else content
    with writing(path):
        if isinstance(path, BucketPath):
            path.write_bytes(content)
        else:
            partial = path.with_name(f".{path.name}.partial")
            partial.write_bytes(content)
            partial.replace(path)
