"""A path may be local or in a bucket. `at` gives either the same few methods."""

import contextlib
import dataclasses
import fnmatch
import functools
import importlib.util
import io
import logging
import random
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias, cast

from jaxrl_llm import _outages
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.storage import epath, lane_names, lanes
from jaxrl_llm.storage.lane_paths import LanePath

_PACKAGES = {"gs": "gcsfs", "s3": "s3fs"}
_WRITES = ("pipe_file", "put_file", "cp_file", "rm_file", "rm")
_BLOCK_BYTES = 2**23  # of an object that is read in place
_CONFLICTS = 5  # attempts at making an object that another is making too
_URL = re.compile(r"([A-Za-z][\w+.-]+):/+(.*)", re.DOTALL)  # pathlib leaves one slash of the two


guards: dict["BucketPath", Callable[[], None]] = {}
"""For each folder that this process holds, a function that raises once it no longer does."""


@functools.cache
def filesystem(scheme: str) -> Any:
    """Our client for buckets of this kind. Other code that uses fsspec keeps its own."""
    # Other hosts write to the bucket too, so a remembered listing would be wrong.
    if scheme == "s3":
        from jaxrl_llm.storage.s3_files import S3FileSystem

        return S3FileSystem(use_listings_cache=False)
    from jaxrl_llm.storage.gcs_files import GCSFileSystem

    # gcsfs logs a traceback for each failure that it also raises.
    logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)
    return GCSFileSystem(use_listings_cache=False)


class _Refused(InputError):
    """A request failed, with this HTTP `status` if that is known."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def s3_answer(error: BaseException) -> dict[str, Any]:
    """The status and headers behind an error of s3fs. Empty for any other error."""
    response = getattr(error.__cause__, "response", None)
    return dict(response.get("ResponseMetadata", {})) if isinstance(response, dict) else {}


@dataclasses.dataclass(frozen=True, order=True)
class BucketPath:
    """An object or a prefix in a bucket, with the methods of `Path` that apply. `str` is its URL.

    A request waits out an outage, and raises `Outage` if that lasts or `InputError` if it is
    refused. fsspec's own `exists` and `isfile` may answer False then, and a run would take that to
    mean that it has no checkpoint.
    """

    scheme: str
    key: str  # the bucket's name, and the path within it

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, name: str | Path) -> "BucketPath":
        return BucketPath(self.scheme, f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.scheme, self.key.rpartition("/")[0] or self.key)

    def resolve(self) -> "BucketPath":
        return self

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A bucket has no folders to make."""

    @property
    def bucket(self) -> str:
        """The URL of the bucket itself."""
        return f"{self.scheme}://{self.key.partition('/')[0]}"

    def ask(self, method: str, *before: Any, after: tuple[Any, ...] = (), **options: Any) -> Any:
        """Call a method of the file system, with this path between the other arguments."""
        attempts = 0

        def attempt() -> Any:
            nonlocal attempts
            attempts += 1
            if attempts > 1 and method in _WRITES:  # another writer may have taken over meanwhile
                self._require_held()
            return getattr(filesystem(self.scheme), method)(*before, self.key, *after, **options)

        return self.patiently(attempt)

    def _require_held(self) -> None:
        for folder, guard in guards.copy().items():
            if str(self).startswith(f"{folder}/"):
                guard()

    def patiently(self, attempt: Callable[[], Any]) -> Any:
        """The result of a request about this path, which is repeated during an outage."""
        try:
            return _outages.patiently(f"the bucket {self.bucket}", attempt)
        except (FileNotFoundError, FileExistsError, InputError):
            raise
        except Exception as error:  # each cloud's client has types of its own
            cause = f"{(str(error).strip() or type(error).__name__).splitlines()[0]:.200}"
            raise _Refused(
                f"Cannot reach {self} ({cause}). Check the bucket's name and your credentials. "
                "What was saved before is intact.",
                403 if isinstance(error, PermissionError) else _outages.status_of(error),
            ) from None

    def _kind(self) -> str | None:
        try:
            return str(self.ask("info")["type"])
        except FileNotFoundError:
            return None
        except _Refused as error:
            if error.status != 403:
                raise
            # A policy on `runs/first/*` forbids asking for `runs/first`, but not listing under it.
            try:
                if self.key in self.ask("ls", detail=False):
                    raise
            except FileNotFoundError:
                return None
            return "directory"

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def iterdir(self) -> Iterator["BucketPath"]:
        """What lies directly under this prefix, which may be nothing."""
        with contextlib.suppress(FileNotFoundError):
            keys = {key.rstrip("/") for key in self.ask("ls", detail=False)} - {self.key}
            yield from (BucketPath(self.scheme, key) for key in sorted(keys))

    def glob(self, pattern: str) -> Iterator["BucketPath"]:
        first, _, rest = pattern.partition("/")
        for child in self.iterdir():
            if fnmatch.fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def versions(self, depth: int | None = None) -> dict[str, str]:
        """Every object under this prefix, by its path from here, with a tag of its content."""
        found = self.ask("find", maxdepth=depth, detail=True)
        return {
            key.removeprefix(f"{self.key}/"): str(
                [about.get(name) for name in ("ETag", "etag", "generation", "size")]
            )
            for key, about in found.items()
            if key.startswith(f"{self.key}/") and not key.endswith("/")
        }

    def read_bytes(self) -> bytes:
        return bytes(self.ask("cat_file"))

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def write_bytes(self, content: bytes) -> None:
        """An object appears whole or not at all."""
        self.ask("pipe_file", after=(content,))

    def create(self, content: bytes) -> None:
        """Write an object, or raise `FileExistsError` if it is there already."""
        for attempt in range(_CONFLICTS):
            try:
                self.ask("pipe_file", after=(content,), mode="create")
                return
            except _Refused as error:
                if error.status == 412:
                    break
                if error.status != 409:  # S3's answer while another is writing it, who may yet fail
                    raise
                time.sleep(random.uniform(0, 0.05 * 2**attempt))
        raise FileExistsError(str(self))

    def open(self, mode: str = "rb") -> IO[bytes]:
        """For reading only. A large object is fetched as it is read."""
        assert mode == "rb"
        return io.BufferedReader(_Object(self), _BLOCK_BYTES)

    def upload(self, file: Path) -> None:
        self.ask("put_file", str(file))

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self.ask("get_file", after=(str(file),))

    def move(self, target: "AnyPath") -> None:
        """Move an object, by a copy within the bucket."""
        assert isinstance(target, BucketPath)
        self.ask("cp_file", after=(target.key,))
        self.unlink()

    def unlink(self, missing_ok: bool = True) -> None:
        """A missing object is never an error, since a request to delete it may be sent twice."""
        with contextlib.suppress(FileNotFoundError):
            self.ask("rm_file")


class _Object(io.RawIOBase):
    """An object that is open for reading. Each read waits out an outage."""

    def __init__(self, path: BucketPath) -> None:
        self._path, self._file = path, path.ask("open", cache_type="none")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readall(self) -> bytes:
        """In one request. A read that fails leaves the position where it was."""
        return bytes(self._path.patiently(self._file.read))

    def readinto(self, buffer: Any) -> int:
        return int(self._path.patiently(lambda: self._file.readinto(buffer)))


AnyPath: TypeAlias = Path | BucketPath
Place: TypeAlias = str | Path | BucketPath
"""A path as a user may give it."""


def at(place: Place) -> AnyPath:
    """The path that a user wrote: local, in a bucket, or a sweep's lane as in `SWEEP:seed=0`."""
    if isinstance(place, LanePath):
        return cast(AnyPath, place)
    path = _stored_at(place)
    if named := lane_names.split(str(path)):
        sweep, lane, within = _stored_at(named[0]), *named[1:]
        if (sweep / lanes.FOLDER).is_dir() and not _stored_at(f"{sweep}:{lane}").exists():
            return cast(AnyPath, LanePath.of(sweep, lane) / within)  # which reads as the others do
    return path


def _stored_at(place: Place) -> AnyPath:
    """A URL is a bucket or an error, and never a local folder."""
    url = _URL.fullmatch(str(place))
    if url is None:
        return Path(str(place)).expanduser()
    scheme, parts = url[1].lower(), [part for part in url[2].split("/") if part]
    require(
        scheme in _PACKAGES,
        f"Cannot use {url[1]}://{url[2]}: a path must be local, or start with gs:// or s3://.",
    )
    require(
        parts and not {".", ".."} & {*parts},
        f"Write a path in a bucket as {scheme}://BUCKET/NAME, with no . or .. in it, not {place}.",
    )
    require(
        importlib.util.find_spec(_PACKAGES[scheme]),
        f"{scheme}:// paths need {_PACKAGES[scheme]}. Run: pip install {_PACKAGES[scheme]}",
    )
    path = BucketPath(scheme, "/".join(parts))
    epath.route(path.bucket, filesystem(scheme))
    return path


def files_in(folder: AnyPath) -> list[str]:
    """The paths within `folder` of all the files below it."""
    if isinstance(folder, BucketPath):
        return [*folder.versions()]
    if isinstance(folder, LanePath):
        below = (f"{x.name}/{y}" for x in folder.iterdir() if x.is_dir() for y in files_in(x))
        return [*(x.name for x in folder.iterdir() if x.is_file()), *below]
    return [str(x.relative_to(folder)) for x in folder.rglob("*") if not x.is_dir()]


def move_tree(folder: AnyPath, target: AnyPath) -> None:
    """Move a folder at once if that can be done, and otherwise file by file."""
    if not isinstance(folder, BucketPath):
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            folder.rename(str(target))
            return
    for name in files_in(folder):
        source, place = folder / name, target / name
        place.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, BucketPath):
            source.move(place)
        else:
            shutil.move(source, str(place))
    remove_tree(folder)


def remove_tree(folder: AnyPath) -> None:
    if isinstance(folder, BucketPath):
        for name in folder.versions():
            (folder / name).unlink()
    elif folder.exists():
        shutil.rmtree(folder)
