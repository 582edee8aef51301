"""The files in the folder of a run, a sweep or an evaluation, and their version."""

import contextlib
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.settings import GROUPS, defaults, roles
from jaxrl_llm.storage.best import best_step
from jaxrl_llm.storage.paths import AnyPath, BucketPath, Place, at
from jaxrl_llm.storage.urls import hiding_judge_url

FORMAT_VERSION = 2
COMMIT_FILE = "commit_success.txt"
"""orbax writes this last in a checkpoint's folder, which counts only while it is there."""
START, TEACHER, ORIGIN = "start", "teacher", "origin.json"
"""The models that a run keeps, and the file that completes each. See `policies/keeping.py`."""
PARENT = "parent"
"""Where a forked sweep keeps the checkpoint that its lanes start from."""
TUNING, VERDICT = "tuning", "verdict.txt"
"""Where a sweep that decides keeps the sweep that tuned its methods, and its verdict."""
# These record code, for `run/identity.py` to compare. They are not for people to read as settings.
CODE_SETTINGS = ("method_code", "method_probe", "method_source", "reward_source", "earlier_code")
# These may change when a run resumes. `model` is a path, and `starting_policy` covers the weights.
FREE_SETTINGS = (
    *(name for name, role in roles(*GROUPS).items() if role.on_resuming == "free"),
    *("steps", "sweep_steps", "model", "teacher", "forked_from", "stopped_at"),
    *("rewards_edited_at", "never_removed", "fitted_limit", "answers_only", "never_thought"),
    *CODE_SETTINGS,
)


def require_known(version: int, place: AnyPath) -> None:
    require(
        version <= FORMAT_VERSION,
        f"{place} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade jaxrl_llm.",
    )


def as_recorded_today(settings: dict[str, Any]) -> dict[str, Any]:
    """Stored settings in today's form. A system message implies `chat`, which went unrecorded."""
    is_chat = settings.get("chat") is False and settings.get("system")
    return settings | {"chat": True} if is_chat else settings


def is_earlier(settings: Mapping[str, Any]) -> bool:
    """Whether a release up to 0.2.0 was the last to write these settings of a run or a sweep."""
    return "earlier_code" not in settings


def read_settings(folder: AnyPath) -> dict[str, Any]:
    """The settings in a folder's `config.json`, if this release can read the folder."""
    try:
        saved = json.loads((folder / "config.json").read_bytes(), object_hook=hiding_judge_url)
        version, settings = int(saved["format_version"]), as_recorded_today(dict(saved["settings"]))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder} holds other files, and no readable config.json of a run. "
            "Choose an empty or new folder for out."
        ) from None
    require_known(version, folder)
    return settings


def read_flags(folder: AnyPath) -> dict[str, Any] | None:
    """The flags of the command that wrote a run's folder, or None if it recorded none."""
    read_settings(folder)  # which refuses a file that is not a run's
    saved = json.loads((folder / "config.json").read_bytes(), object_hook=hiding_judge_url)
    return dict(saved["flags"]) if "flags" in saved else None


def kept_copies(folder: AnyPath) -> dict[str, str]:
    """Where a run has its own copy of the weights of its `model` or its `teacher`, by that name."""
    copies = {}
    for name, place in (("model", folder / START), ("teacher", folder / TEACHER)):
        about = json.loads((place / ORIGIN).read_bytes()) if (place / ORIGIN).is_file() else None
        if about and (about["adapters"] or not about["files"]):
            copies[name] = str(place.resolve())
    return copies


def differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The settings in which two runs differ, each with its value in `a` and in `b`.

    A run lacks a setting if its method or its release does not have it. That counts as equal to
    having it switched off, as with a `kl_coef` of 0, or at its default in `settings.py`.
    """
    found, usual = {}, defaults(*GROUPS)
    for name in {**a, **b}:
        one, other = (x.get(name, usual.get(name) or None) for x in (a, b))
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


def each_line(
    path: AnyPath, wanted: Iterable[bool] = itertools.repeat(True)
) -> Iterator[dict[str, Any]]:
    """The objects on the `wanted` ones of those lines, one at a time."""
    try:
        yield from map(json.loads, itertools.compress(whole_lines(path), wanted))
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{path} has a line that is not JSON. Restore the file.") from None


def read_lines(path: AnyPath) -> list[dict[str, Any]]:
    return list(each_line(path))


def saved_steps(checkpoints: AnyPath) -> list[int]:
    """The steps of the complete checkpoints in this folder."""
    numbered = (x for x in checkpoints.glob("[0-9]*") if x.name.isdecimal())
    return sorted(int(x.name) for x in numbered if (x / COMMIT_FILE).exists())


def has_steps(folder: AnyPath) -> bool:
    """Whether the run or the sweep in `folder` has recorded any step."""
    logged = saved_steps(folder / "checkpoints") or any(whole_lines(folder / "metrics.jsonl"))
    copied = saved_steps(folder / PARENT / "checkpoints")
    return bool(logged or copied or any(folder.glob("lanes/*/*.npz")))


def run_folder(model: Place) -> AnyPath:
    """The run's folder if `model` is RUN/best, RUN/start or RUN/checkpoints/STEP, else `model`."""
    path = at(model)
    if path.name == "best" and not path.exists() and (path.parent / "checkpoints").is_dir():
        return path.parent
    if path.name == START and (path / ORIGIN).is_file() and (path.parent / "config.json").is_file():
        return path.parent
    if path.parent.name == "checkpoints" and not (path / "config.json").exists():
        run = path.parent.parent
        return run if (run / "metrics.jsonl").is_file() else path
    return path


def checkpoint_step(model: Place) -> int | None:
    """The step that RUN/best or RUN/checkpoints/STEP names, 0 for RUN/start, and else None."""
    path, run = at(model), run_folder(model)
    if path == run:
        return None
    if path.name == START:
        return 0
    kept = saved_steps(run / "checkpoints")
    choices = f"It has the steps {kept}: write {run / 'checkpoints' / 'STEP'}."
    if path.parent != run:
        require(path.name in map(str, kept), f"{run} has no checkpoint {path.name}. {choices}")
        return int(path.name)
    if (run / START / ORIGIN).is_file():
        kept = [0, *kept]
    settings = read_settings(run)
    best = best_step(read_lines(run / "held_out.jsonl"), kept, settings.get("rewards_edited_at"))
    require(
        best is not None and settings.get("keep_best"),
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
