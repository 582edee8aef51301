"""Save and restore trees of arrays with orbax.

A checkpoint is written in its final place and ends with a commit file, so no folder is renamed.
While one is being written or removed, a mark `.unfinished-STEP` lies beside it. So a folder with no
commit file is our own litter if it has a mark, and may be somebody's work if it has none.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from jaxrl_llm import _outages, hosts, notes
from jaxrl_llm.errors import InputError, Outage, require
from jaxrl_llm.storage import array_store
from jaxrl_llm.storage.formats import COMMIT_FILE, FORMAT_VERSION, require_known, saved_steps
from jaxrl_llm.storage.lane_paths import LANE_FILE
from jaxrl_llm.storage.paths import AnyPath, BucketPath, move_tree, remove_tree

_WRITE_SECONDS = 6 * 3600  # a terabyte may take hours
_CHUNK_BYTES = 2**26  # an export reads a few of these at a time
_UNFINISHED = ".unfinished-"
_COMMITTED = ocp.path.atomicity.CommitFileTemporaryPath


@functools.cache
def _hide_repeated_failures() -> None:
    """A failed write is raised once, as an `InputError`. Drop orbax's tracebacks of the same.

    It logs the failure itself, asyncio logs one for each array that was being written, and the
    writes that end later complain that their event loop has closed. Its warnings stay.
    """
    logging.getLogger("absl").addFilter(
        lambda record: "orbax" not in record.pathname or record.levelno == logging.WARNING
    )
    logging.getLogger("asyncio").addFilter(
        lambda record: not (record.exc_info and "checkpoints/" in str(record.exc_info[1]))
    )
    report = sys.unraisablehook

    def report_others(failure: Any) -> None:
        if failure.object is not None or str(failure.exc_value) != "Event loop is closed":
            report(failure)

    sys.unraisablehook = report_others


def _cause(error: BaseException) -> str:
    return f"{(str(error).strip() or type(error).__name__).splitlines()[0]:.200}"


@functools.partial(jax.jit, static_argnums=1)
def _bit_sums(arrays: list[jax.Array], kept_axes: int = 0) -> jax.Array:
    words = (
        x.view(jnp.uint32) if x.dtype.itemsize == 4 else x.astype(jnp.float32).view(jnp.uint32)
        for x in arrays
    )
    return jnp.stack([x.sum(range(kept_axes, x.ndim)) for x in words])


def _by_path(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _stored_name(path: str) -> str:
    """orbax's name of the array at a `path` such as "['optimizer'][0].count"."""
    return ".".join(map("".join, re.findall(r"\['(.*?)'\]|\[(\d+)\]|\.(\w+)", path)))


def _about(tree: Any, has_lanes: bool) -> dict[str, Any]:
    """What is stored beside the arrays. A lane has its own checksums, so it can be read alone."""
    if not has_lanes:
        return {"format_version": FORMAT_VERSION, "checksums": _checksums(tree)}
    arrays = _by_path(tree)
    sums = hosts.whole(_bit_sums(list(arrays.values()), 1))
    return {
        "format_version": FORMAT_VERSION,
        "checksums": dict(zip(arrays, sums.sum(1, np.uint32).tolist(), strict=True)),
        "lane_checksums": dict(zip(arrays, sums.tolist(), strict=True)),
    }


def _checksums(tree: Any) -> dict[str, int]:
    """A sum of each array's bits, on whatever devices. orbax would not notice a flipped one."""
    arrays = _by_path(tree)
    # A frozen model's float32 weights are on the host, and a device may have no room for them.
    sums = {
        name: int(x.view(np.uint32).sum(dtype=np.uint32))
        for name, x in arrays.items()
        if isinstance(x, np.ndarray) and x.dtype == np.float32
    }
    if others := {name: x for name, x in arrays.items() if name not in sums}:
        sums.update(zip(others, _bit_sums(list(others.values())).tolist(), strict=True))
    return sums


def _checkpointer(before_commit: Callable[[], None] | None = None) -> Any:
    _hide_repeated_failures()
    # A request that failed before the write had begun would leave the other hosts at a barrier.
    files = ocp.options.FileOptions(skip_sync_file_validations=True)
    options = ocp.CompositeOptions(temporary_path_class=_COMMITTED, file_options=files)
    return ocp.AsyncCheckpointer(
        ocp.CompositeCheckpointHandler(composite_options=options),
        timeout_secs=_WRITE_SECONDS,
        async_options=ocp.options.AsyncOptions(post_finalization_callback=before_commit),
        file_options=files,
        temporary_path_class=_COMMITTED,
    )


def _raise_outage(error: BaseException, place: AnyPath) -> None:
    """Raise `Outage` if that is what orbax's `error` comes from."""
    if isinstance(error, Outage):
        raise error
    behind = [x.__cause__ or x.__context__ for x in _outages.causes(error)]
    is_wrapped = any(isinstance(x, Outage) for x in behind)
    if isinstance(place, BucketPath) and (is_wrapped or array_store.may_pass(error)):
        raise Outage(
            f"Cannot reach the bucket {place.bucket} ({_outages.described(error)})."
        ) from error


@dataclasses.dataclass
class Kept:
    """Which checkpoints stay: the `best`, the `protected`, and so many of the `newest` others."""

    newest: int = 2
    best: Collection[int] = ()  # of each lane
    protected: Sequence[int] = ()

    def of(self, steps: list[int]) -> list[int]:
        newest = [step for step in steps if step not in self.protected][-self.newest :]
        return [step for step in steps if step in (*self.best, *self.protected, *newest)]


class Checkpoints:
    """Writes a run's states to `folder/STEP` while training goes on. All hosts call it together.

    `require_held` raises if the folder has passed to another run.

    Attributes:
        steps: Those of the checkpoints that are complete or under way.
        complete: The step of the newest that is known to be complete, or 0.
        has_failed: Whether a write has failed, after which no other is begun.
    """

    def __init__(self, folder: AnyPath, require_held: Callable[[], None] = lambda: None) -> None:
        self.kept, self._folder, self._require_held = Kept(), folder.resolve(), require_held
        array_store.prepare(self._folder)
        self._checkpointer = _checkpointer(before_commit=require_held)
        self._background = concurrent.futures.ThreadPoolExecutor(1)
        self._write: concurrent.futures.Future[None] | None = None
        self.has_failed = False
        with hosts.together():
            if isinstance(self._folder, BucketPath):
                array_store.require_usable(self._folder / f".trial-{jax.process_index()}")
            found = saved_steps(self._folder)
            if hosts.is_first():
                with self._writing():
                    self._clear_incomplete(found)
        self.steps = hosts.first(found)
        self.complete = self.latest

    def _mark(self, step: int | str) -> AnyPath:
        return self._folder / f"{_UNFINISHED}{step}"

    def _clear_incomplete(self, complete: list[int]) -> None:
        for place in [*self._folder.glob("[0-9]*")]:
            if place.name.isdecimal() and int(place.name) not in complete:
                self._make_room(place)
        for mark in [*self._folder.glob(f"{_UNFINISHED}*")]:
            mark.unlink(missing_ok=True)

    def _make_room(self, place: AnyPath) -> None:
        """Remove what a killed run has left at `place`, and set anything else there aside."""
        if not place.is_dir():
            return
        self._require_held()
        if self._mark(place.name).exists() or not any(place.iterdir()):
            remove_tree(place)
            return
        shelves = (self._folder.parent / f"earlier-checkpoints-{i}" for i in itertools.count(1))
        target = next(x / place.name for x in shelves if not (x / place.name).exists())
        move_tree(place, target)
        notes.warn(
            f"{place} has no {COMMIT_FILE}, so it may be incomplete. It is now {target}. "
            "If only that file was lost, stop the run, move the folder back and add an empty one.",
            any_host=True,
        )

    @property
    def latest(self) -> int:
        """The newest of the `steps`, or 0."""
        return max(self.steps, default=0)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _raise_outage(error, self._folder)
            raise InputError(
                f"Cannot write a checkpoint in {self._folder} ({_cause(error)}). The last complete "
                "one is intact. Check the free space and your right to write there, and repeat "
                "the command."
            ) from error

    def save(self, step: int, tree: dict[str, Any], has_lanes: bool = False) -> None:
        """Returns once the arrays are copied. A write that fails raises from a later call."""
        self.wait()
        if self.has_failed or step <= self.latest:
            return
        place = self._folder / str(step)
        with hosts.together(), self._writing():
            if hosts.is_first():
                self._make_room(place)
                self._folder.mkdir(parents=True, exist_ok=True)
                self._mark(step).write_bytes(b"")
        about = _about(tree, has_lanes)
        chunked = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
        args = ocp.args.Composite(default=ocp.args.PyTreeSave(tree, chunked))
        try:
            with self._writing():
                self._checkpointer.save(str(place), args=args, force=True, custom_metadata=about)
        except InputError:
            self.has_failed = True
            raise
        self.steps = self.kept.of([*self.steps, step])
        self._write = self._background.submit(self._finish, step, self.steps, hosts.is_first())

    def _finish(self, step: int, kept: list[int], tidy: bool) -> None:
        """Once the write is complete, remove the earlier checkpoints that are not `kept`."""
        self._checkpointer.wait_until_finished()
        self.complete = step
        if not tidy:
            return
        self._mark(step).unlink(missing_ok=True)
        for earlier in saved_steps(self._folder):
            if earlier < step and earlier not in kept:
                self._require_held()
                place = self._folder / str(earlier)
                self._mark(earlier).write_bytes(b"")
                (place / COMMIT_FILE).unlink(missing_ok=True)  # first, so that half is never read
                remove_tree(place)
                self._mark(earlier).unlink(missing_ok=True)

    def check(self, ask_bucket: bool = False) -> bool:
        """Whether no write is under way. If one has failed on any host, this raises, once.

        With `ask_bucket`, a write also fails if its bucket stays down.
        """
        if self._write is None:
            return True
        is_done = self._write.done()
        try:
            with hosts.together(), self._writing():
                if is_done:
                    self._write.result()
                elif ask_bucket:
                    self._folder.exists()
        except InputError:
            # The other hosts' writes will never end, since they wait for the one that failed.
            self._write, self.has_failed = None, True
            raise
        if all(hosts.gather(is_done)):
            self._write = None
        return self._write is None

    def wait(self) -> None:
        """Wait for the last write. TensorStore hides an outage, so the bucket is asked."""
        asked_at, is_due = time.monotonic(), False
        while not self.check(ask_bucket=is_due):
            assert self._write is not None
            concurrent.futures.wait([self._write], timeout=0.5)
            if is_due := time.monotonic() > asked_at + array_store.WATCH_SECONDS:
                asked_at = time.monotonic()


class Saved:
    """One complete checkpoint in `folder`, to read: by default the newest.

    If `folder` is a lane's, only that lane's part of each array is read.
    """

    def __init__(self, folder: AnyPath, step: int | None = None) -> None:
        step = step or max(saved_steps(folder), default=0)
        require(step, f"{folder} holds no checkpoint. Let the run save one first.")
        named = folder.resolve() / str(step)
        self.place = (named / "default").parent  # which for a lane is its batch's
        array_store.prepare(self.place.parent)
        with self._reading():
            lane = named / LANE_FILE
            self._lane = int(lane.read_bytes()) if lane.is_file() else None
            about = json.loads((self.place / "_CHECKPOINT_METADATA").read_bytes())
            require_known(about["custom_metadata"]["format_version"], self.place)
            self._checksums = about["custom_metadata"]["checksums"]
            if self._lane is not None:
                sums = about["custom_metadata"].get("lane_checksums") or self._summed_by_lane()
                self._checksums = {path: x[self._lane] for path, x in sums.items()}

    def _summed_by_lane(self) -> dict[str, list[int]]:
        """Each lane's checksums, which format 1 did not store."""
        found = {}
        for path in self._checksums:
            array = self._read(array_store.opened, self.place / "default", _stored_name(path))
            found[path] = _bit_sums([self._read(array.read().result)], 1)[0].tolist()
            self._verify(path, sum(found[path]) % 2**32)
        return found

    def _opened(self, path: str) -> Any:
        array = self._read(array_store.opened, self.place / "default", _stored_name(path))
        return array if self._lane is None else array[self._lane]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            _raise_outage(error, self.place)
            self.place.exists()  # which raises its own error if a bucket cannot be reached
            raise InputError(
                f"The checkpoint {self.place} is damaged or belongs to another model or method "
                f"({_cause(error)}). Move it away to use the one before."
            ) from error

    def _read(self, read: Callable[..., Any], *args: Any) -> Any:
        return array_store.watched(self.place, functools.partial(read, *args))

    def _verify(self, name: str, checksum: int) -> None:
        if checksum != self._checksums[name]:
            raise ValueError(f"{name} is not what was saved")

    @property
    def fingerprint(self) -> str:
        """A hash of all its arrays."""
        return hashlib.sha256(json.dumps(self._checksums, sort_keys=True).encode()).hexdigest()[:16]

    def names(self, *within: str) -> list[str]:
        """The keys of the stored dict, or of the one `within` it, that hold any array."""
        start = re.escape("".join(f"[{key!r}]" for key in within))
        found = (re.match(rf"{start}\['(.*?)'\]", name) for name in self._checksums)
        return list(dict.fromkeys(x[1] for x in found if x))

    def holds(self, keys: Sequence[str], part: Any) -> bool:
        """Whether what is stored under `keys` has the arrays of `part`, by shape and type."""
        start = [jax.tree_util.DictKey(key) for key in keys]
        arrays = [((*start, *path), x) for path, x in jax.tree.leaves_with_path(part)]
        stored = {x for x in self._checksums if x.startswith(jax.tree_util.keystr(tuple(start)))}
        if stored != {jax.tree_util.keystr(path) for path, _ in arrays}:
            return False
        with self._reading():
            for path, x in arrays:
                array = self._opened(jax.tree_util.keystr(path))
                if (array.shape, array.dtype.numpy_dtype) != (x.shape, x.dtype):
                    return False
        return True

    def restore(self, target: dict[str, Any]) -> dict[str, Any]:
        """The parts of the state that `target` describes, with its shapes and shardings."""
        with self._reading():
            if self._lane is None:
                layouts = ocp.checkpoint_utils.construct_restore_args(target)
                args = ocp.args.PyTreeRestore(target, layouts, partial_restore=True)
                whole = ocp.args.Composite(default=args)
                restored = self._read(_checkpointer().restore, str(self.place), whole)["default"]
            else:
                restored = jax.tree.map_with_path(self._of_the_lane, target)
            for name, checksum in _checksums(restored).items():
                self._verify(name, checksum)
        return dict(restored)

    def _of_the_lane(self, path: Any, like: Any) -> jax.Array:
        found = self._read(self._opened(jax.tree_util.keystr(path)).read().result)
        if found.shape != like.shape:
            raise ValueError(f"{jax.tree_util.keystr(path)} is {found.shape}, not {like.shape}")
        if like.sharding is None:
            return jnp.asarray(found)
        return jax.make_array_from_callback(found.shape, like.sharding, found.__getitem__)

    def in_parts(
        self, keys: tuple[str, ...], shape: tuple[int, ...], rows: int
    ) -> Iterator[np.ndarray]:
        """The float32 array at `keys` in the state, so many `rows` of its first axis at a time.

        A damaged array raises after its last part.
        """
        with self._reading():
            path = "".join(f"[{key!r}]" for key in keys)
            array, checksum = self._opened(path), 0
            if array.shape != shape:
                raise ValueError(f"{keys[-1]} is {array.shape}, not {shape}")
            for start in range(0, array.shape[0], rows):
                part = self._read(array_store.read_rows, array, start, min(start + rows, shape[0]))
                checksum += int(part.view(np.uint32).sum(dtype=np.uint32))
                yield part
                del part
            self._verify(path, checksum % 2**32)
