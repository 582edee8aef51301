"""A fork goes on from the whole state of another run's checkpoint, with settings of its own.

A fork saves that state as its first checkpoint, and is from then on like any other run. The lanes
of a forked sweep start at different times, so it keeps a copy of the checkpoint in `parent/`.
"""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl_llm.errors import require
from jaxrl_llm.rollouts.source import RolloutSource
from jaxrl_llm.run import identity, migrations
from jaxrl_llm.run.progress import Progress
from jaxrl_llm.run.stored import StoredJob
from jaxrl_llm.step.state import REFERENCE, State
from jaxrl_llm.storage.formats import (
    CODE_SETTINGS,
    COMMIT_FILE,
    PARENT,
    checkpoint_step,
    read_lines,
    read_settings,
    replace_file,
    run_folder,
    saved_steps,
)
from jaxrl_llm.storage.paths import AnyPath, Place, at, files_in

if TYPE_CHECKING:
    from jaxrl_llm.storage.checkpoints import Saved

_PARTS = {
    "optimizer": "the optimiser's state",
    "memory": "the advantage's state",
    "critic": "the critic",
    "reference": "the reference's log-probs of the pairs",
    "gradients": "the running mean of the terms' gradients",
    "pending": "the batches that were sampled ahead",
    "carried": "the groups that were carried over",
    "places": "those groups' ages",
    "sampler": "those groups' cache",
}
_QUEUES, _OF_CARRIED = ("pending", "carried"), ("places", "sampler")


def has_own_state(out: AnyPath) -> bool:
    """Whether the fork in this folder has all that it needs of its parent."""
    return bool(saved_steps(out / "checkpoints") or saved_steps(out / PARENT / "checkpoints"))


def settings_folder(named: Place, out: Place | None) -> AnyPath:
    """The folder whose settings a fork starts from: its parent's, until it has its own state."""
    own = StoredJob.at(out)
    if own.path and "fork" in own.settings and has_own_state(own.path):
        return own.path
    return _run_of(named)


def _run_of(named: Place) -> AnyPath:
    run = run_folder(named)
    kind = StoredJob.at(run).settings.get("kind")
    require(kind != "sweep", f"{named} is a sweep. Fork one of its lanes, as in {named}:best.")
    require(kind, f"There is no run's checkpoint at {named} to fork. Give RUN/checkpoints/STEP.")
    return run


def seed_of(named: Place | None, out: Place | None) -> int:
    """The seed of a run that was given none."""
    return int(StoredJob.at(settings_folder(named, out)).settings.get("seed", 0)) if named else 0


@dataclasses.dataclass(frozen=True)
class Fork:
    """The checkpoint that a job starts from.

    Attributes:
        name: The checkpoint as the user named it, with its whole path.
        step: The checkpoint's step.
        fingerprint: A hash of its arrays, which tells the forks of one parent from others.
        parent: The run or the copy that has the checkpoint. It is None once a run has its own.
    """

    name: str
    step: int
    fingerprint: str
    parent: StoredJob | None = None

    @classmethod
    def of(cls, named: Place | None, stored: StoredJob) -> "Fork | None":
        """The fork that is `named`, or that the job's own folder holds already."""
        before = stored.settings.get("fork")
        if not (before and stored.path and has_own_state(stored.path)):
            require(
                not (named and stored.has_steps and not before),
                f"{stored.path} holds results that are no fork. Choose a new folder for out.",
            )
            return cls._found(named) if named else None
        name, copy = stored.settings["forked_from"], StoredJob.at(stored.path / PARENT)
        own = cls(name, before["step"], before["state"], copy if copy.path else None)
        if named and str(at(named).resolve()) != name:
            require(
                cls._found(named).fingerprint == own.fingerprint,
                f"{stored.path} is a fork of {name} at step {own.step}, and {named} holds another "
                "state. Choose another folder for out.",
            )
        return own

    @classmethod
    def _found(cls, named: Place) -> "Fork":
        run, step = _run_of(named), checkpoint_step(named)
        require(
            step != 0, f"{named} is the model before any step, which needs no fork. Use --model."
        )
        step = step or max(saved_steps(run / "checkpoints"), default=0)
        fingerprint = _saved(run, step).fingerprint
        return cls(str(at(named).resolve()), step, fingerprint, StoredJob.at(run))

    @property
    def _folder(self) -> AnyPath:
        assert self.parent is not None
        assert self.parent.path is not None
        return self.parent.path

    @property
    def settings(self) -> dict[str, Any]:
        """What the job's folder records of it."""
        return {"fork": {"step": self.step, "state": self.fingerprint}, "forked_from": self.name}

    def copied_into(self, out: AnyPath) -> None:
        """Keep the parent's settings, logs and checkpoint in `out`, unless they are there."""
        if has_own_state(out):
            return
        place = f"checkpoints/{self.step}"
        names = sorted(files_in(self._folder / place), key=lambda x: x == COMMIT_FILE)
        logs = [x for x in ("metrics.jsonl", "held_out.jsonl") if (self._folder / x).is_file()]
        for name in ("config.json", *logs, *(f"{place}/{x}" for x in names)):
            (out / PARENT / name).parent.mkdir(parents=True, exist_ok=True)
            replace_file(out / PARENT / name, (self._folder / name).read_bytes())

    def logs(self, now: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
        """The parent's metrics up to the fork, and its held-out scores if they are comparable."""
        before = read_settings(self._folder)
        metrics = {x["step"]: x for x in read_lines(self._folder / "metrics.jsonl")}
        edited_at = before.get("rewards_edited_at") or -1
        held_out = read_lines(self._folder / "held_out.jsonl")
        is_comparable = not identity.scores_differ(before, now)
        return {
            "metrics": [metrics.get(i, {"step": i}) for i in range(1, self.step + 1)],
            "held_out": [
                x for x in held_out if is_comparable and edited_at < x["step"] <= self.step
            ],
        }

    def state(
        self, source: RolloutSource, blank: State, now: Mapping[str, Any], progress: Progress
    ) -> State:
        """`blank`, with each part of the checkpoint that suits a job with the settings `now`.

        The seed stays that of `blank`. In a sweep, every lane gets the same parts.
        """
        before, saved = read_settings(self._folder), _saved(self._folder, self.step)
        lanes = blank.step.shape
        parts = _by_name(jax.tree.map(lambda x: _of_one_lane(x, lanes), blank))
        require(
            _has_same_start(before, now) and saved.holds(["params"], parts["params"]),
            f"{self.name} started from another model, or has another LoRA rank. A fork takes the "
            "policy that its parent started from. For a new reference, start a new run.",
        )
        kept = {
            name: x
            for name, x in parts.items()
            if _still_applies(name, x, before, now) and saved.holds(name.split("/", 1), x)
        }
        has_new_queues = any(name in parts and name not in kept for name in _QUEUES)
        if has_new_queues:
            kept = {name: x for name, x in kept.items() if name not in (*_QUEUES, *_OF_CARRIED)}

        replaced = {name: x for name, x in _by_name(blank).items() if name in kept}
        places = jax.tree.map(lambda x: x.sharding, replaced)
        jax.tree.map(lambda x: x.delete(), replaced)  # or memory would hold the state twice
        found = _by_name(saved.restore(_nested(kept)))
        if lanes:
            found = jax.tree.map(lambda x, place: _in_each_lane(x, lanes, place), found, places)
        state = blank._replace(**_nested(_by_name(blank) | found))
        state = migrations.state_today(before, state)
        if "sampler" not in kept:  # so the carried responses are read again
            jax.tree.map(lambda x: x.delete(), state.sampler)
            state = state._replace(sampler=None)

        progress.once(f"Going on from step {self.step} of {self.name}.")
        unused = [x for x in _stored_parts(saved) if x not in parts and x != "seed"]
        notes = {
            "differs from its parent": _differences(before, now),
            "could not carry over, and starts afresh": [
                _described(x) for x in parts if x not in kept
            ],
            "has no use for": [*map(_described, unused)],
        }
        for verb, listed in notes.items():
            if listed:
                progress.once(f"The fork with {now['method']} {verb}: {'; '.join(listed)}.")
        return source.with_new_queues(state) if has_new_queues else state


def _saved(run: AnyPath, step: int) -> "Saved":
    from jaxrl_llm.storage.checkpoints import Saved

    return Saved(run / "checkpoints", step)


def _by_name(state: State | Mapping[str, Any]) -> dict[str, Any]:
    """The parts of a state that carry over one by one. Each variable is one, as `own/NAME`."""
    fields = dict(state._asdict() if isinstance(state, State) else state)
    own = {f"own/{name}": x for name, x in (fields.pop("own", None) or {}).items()}
    return {name: x for name, x in (fields | own).items() if x is not None and name != "seed"}


def _nested(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `_by_name`."""
    own = {name.removeprefix("own/"): x for name, x in parts.items() if name.startswith("own/")}
    fields = {name: x for name, x in parts.items() if not name.startswith("own/")}
    return fields | ({"own": own} if own else {})


def _stored_parts(saved: "Saved") -> list[str]:
    return [f"own/{x}" for x in saved.names("own")] + [x for x in saved.names() if x != "own"]


def _described(name: str) -> str:
    if name == f"own/{REFERENCE}":
        return "the moving reference"
    return _PARTS.get(name) or f"the value of {name.removeprefix('own/')}"


def _has_same_start(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether the starting weights are the parent's, as far as their fingerprints can show.

    That of the whole policy also covers some settings, and a small policy's copy of its task.
    """
    covered = ("temperature", "top_p", "stop") if "model" in now else ("data",)
    can_tell = all(before.get(name) == now.get(name) for name in covered)
    names = ["frozen_weights", "starting_policy"] if can_tell else ["frozen_weights"]
    return all(before.get(name) == now.get(name) for name in names)


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """How a fork differs from its parent. A sweep's swept settings go without saying."""
    if now["kind"] == "run":
        found = identity.changes(before, {**now, "fork": before.get("fork")})
    else:
        unsaid = {"kind", "axes", "methods", "fork", *CODE_SETTINGS, *now["axes"]} - {"method"}
        found = identity.changes(before, {**before, **{k: now[k] for k in now.keys() - unsaid}})
    return found + ["the rewards' code has changed"] * identity.rewards_were_edited(before, now)


def _still_applies(name: str, part: Any, before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether a part that has the right shape also has the meaning that it had in the parent."""
    if name == "optimizer":
        return bool(before.get("optimizer") == now.get("optimizer"))
    if name in _QUEUES:
        return before.get("group") == now.get("group") and not identity.scores_differ(before, now)
    if name in _OF_CARRIED:
        return bool(before.get("prompts") == now.get("prompts"))
    is_variable = name.startswith("own/") and name != f"own/{REFERENCE}"
    has_axes = any(x.shape for x in jax.tree.leaves(part))
    is_by_prompt = name in ("memory", "reference") or (is_variable and has_axes)
    return not is_by_prompt or bool(before.get("data") == now.get("data"))


def _of_one_lane(x: jax.Array, lanes: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    place: Any = x.sharding
    if lanes:
        place = NamedSharding(place.mesh, PartitionSpec())
    return jax.ShapeDtypeStruct(x.shape[len(lanes) :], x.dtype, sharding=place)


def _in_each_lane(x: jax.Array, lanes: tuple[int, ...], place: Any) -> jax.Array:
    repeated = np.broadcast_to(np.asarray(x), (*lanes, *x.shape))
    return jax.make_array_from_callback(repeated.shape, place, repeated.__getitem__)
