"""Find the stored weights that a model's name stands for, and read them a layer at a time."""

import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import psutil
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl_llm._stats import bytes_of
from jaxrl_llm.errors import require
from jaxrl_llm.models import Config, stacks
from jaxrl_llm.models.huggingface import hub, tensors, weights
from jaxrl_llm.policies.base import corner, digest
from jaxrl_llm.storage.formats import (
    ORIGIN,
    START,
    checkpoint_step,
    read_settings,
    run_folder,
    saved_steps,
)
from jaxrl_llm.storage.lane_paths import LanePath
from jaxrl_llm.storage.paths import AnyPath, Place, at

if TYPE_CHECKING:
    from jaxrl_llm.storage.checkpoints import Saved

_MOST_BYTES = 16 * 2**30
_loaded = weakref.WeakValueDictionary[tuple[str, int], jax.Array]()


class SavedAdapters(NamedTuple):
    saved: "Saved"
    rank: int
    alpha: float


class Origin(NamedTuple):
    """Where a model's weights are.

    Attributes:
        name: The model's own files, or the checkpoint, with the full weights.
        saved: That checkpoint, or None for a model's own files.
        adapters: Any LoRA adapters on top of those weights.
        expected: The digest that the full weights must have, if a run relies on them.
    """

    name: str
    saved: "Saved | None" = None
    adapters: SavedAdapters | None = None
    expected: str | None = None

    def require_unchanged(self, model: Place, found: str) -> None:
        require(
            found == self.expected,
            f"{model} was trained on other weights than {self.name} has now. "
            "Put those weights back there.",
        )


def _saved(folder: AnyPath, step: int | None = None) -> "Saved":
    from jaxrl_llm.storage.checkpoints import Saved

    return Saved(folder, step)


def run_settings(model: Place) -> dict[str, Any] | None:
    """The settings of the run, if `model` is a run's folder, its start or a checkpoint of it."""
    folder = run_folder(model)
    config = folder / "config.json"
    if not config.is_file() or "format_version" not in hub.read_json(config):
        return None
    settings = read_settings(folder)
    require(
        settings.get("kind") != "sweep" or at(model).name == START,
        f"{model} is a sweep. Name one of its lanes, as in {model}:best or {model}:AXIS=VALUE,...",
    )
    is_run = settings.get("kind") == "run" or at(model).name == START
    require(
        is_run and settings.get("model", "tiny") != "tiny",
        f"{model} is not a run that trained a language model. Give the folder of one that did.",
    )
    return settings


def full_name(model: Place) -> str:
    """A name for `model` that works from any folder, and that RUN/best cannot move away from."""
    if isinstance(lane := at(model), LanePath):
        model = lane.in_full()
    step = checkpoint_step(model)
    if step is None:
        return hub.name_of(model)
    run = run_folder(model).resolve()
    return str(run / "checkpoints" / str(step) if step else run / START)


def kept(folder: AnyPath) -> dict[str, Any] | None:
    """The contents of origin.json, if `folder` is a model that a run has kept."""
    return hub.read_json(folder / ORIGIN) if (folder / ORIGIN).is_file() else None


def find(model: Place, config: Config) -> Origin:
    """Where the weights of a Hub id, a model's folder, a run or a part of a run are."""
    name = full_name(model)
    if about := kept(at(name)):
        saved = None if about["files"] else _saved(at(name) / "weights")
        origin = Origin(about["files"] or name, saved, expected=about["weights"])
        if rank := about["lora_rank"]:
            adapters = SavedAdapters(_saved(at(name) / "adapters"), rank, about["lora_alpha"])
            return origin._replace(adapters=adapters)
        return origin
    if not (run := run_settings(model)):
        return Origin(name)
    saved, start = (
        _saved(run_folder(model) / "checkpoints", checkpoint_step(model)),
        run_folder(model) / START,
    )
    if not run["lora_rank"]:
        return Origin(name, saved)
    below = find(start, config) if kept(start) else _in_another_run(run, config)
    adapters = SavedAdapters(saved, run["lora_rank"], run["lora_alpha"])
    return below._replace(adapters=adapters, expected=run["frozen_weights"])


def _in_another_run(run: Mapping[str, Any], config: Config) -> Origin:
    """The frozen weights of a LoRA run that has no `start`, as earlier releases wrote it.

    If it names a run that has gone on since, they may be in an older checkpoint of that run.
    """
    named = find(run["model"], config)
    if named.saved is None or named.adapters:
        return named
    folder = run_folder(run["model"]) / "checkpoints"
    others = (find(folder / str(step), config) for step in reversed(saved_steps(folder)))
    matching = (x for x in others if stored_digest(x, config) == run["frozen_weights"])
    return next(matching, named)


def note_loaded(params: Any, name: str) -> None:
    """Remember that these arrays came from the model's own files `name`."""
    _loaded.update({(name, id(x)): x for x in jax.tree.leaves(params)})


def are_as_loaded(params: Any, name: str) -> bool:
    """Whether these are the very arrays that came from those files. Any change makes new ones."""
    return all(_loaded.get((name, id(x))) is x for x in jax.tree.leaves(params))


def reader(origin: Origin, config: Config) -> weights.Reader:
    """Reads the full weights a layer at a time, so that they need not fit in memory."""
    shapes, saved = tensors.shapes(config), origin.saved
    flat = flatten_dict(shapes, sep="/")
    if saved is None:
        readers = weights.readers(origin.name, config, shapes)

        def from_files(path: str) -> Iterator[np.ndarray]:
            shape = flat[path].shape[1:] if stacks.is_stacked(path) else flat[path].shape
            return (read().reshape(shape) for read in readers[path])

        return from_files

    def from_checkpoint(path: str) -> Iterator[np.ndarray]:
        keys, count = ("params", *path.split("/")), flat[path].shape[0]
        if not stacks.is_stacked(path):
            yield from saved.in_parts(keys, flat[path].shape, count)
            return
        at_once = max(1, int(_read_bytes() * count / bytes_of(flat[path])))
        for layers in saved.in_parts(keys, flat[path].shape, at_once):
            yield from map(np.copy, layers)  # a view would keep all these layers in memory
            del layers

    return from_checkpoint


def _read_bytes() -> float:
    """How much of one parameter to read at once. Each such part may touch all its stored chunks."""
    return float(min(psutil.virtual_memory().available / 8, _MOST_BYTES))


def stored_digest(origin: Origin, config: Config) -> str:
    """What `digest` gives for the full weights, of which it looks only at the corners."""
    read, corners = reader(origin, config), {}
    for path in flatten_dict(tensors.shapes(config), sep="/"):
        first = [corner(x).copy() for x in itertools.islice(read(path), 4)]
        corners[path] = np.stack(first) if stacks.is_stacked(path) else first[0]
    return digest(unflatten_dict(corners, sep="/"))
