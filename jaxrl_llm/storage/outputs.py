"""The folder that a run, a sweep, an evaluation or an export writes, wherever it lies.

A bucket cannot append. So host 0 appends to a working copy in its temporary folder, and uploads the
changed files before each checkpoint. It also uploads them in between, within a fiftieth of the
run's time. Each upload sends the whole of a changed file.
"""

import contextlib
import math
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxrl_llm import _outages, hosts
from jaxrl_llm.errors import InputError, require
from jaxrl_llm.storage.formats import replace_file, writing
from jaxrl_llm.storage.lane_paths import LanePath
from jaxrl_llm.storage.lease import Lease
from jaxrl_llm.storage.paths import AnyPath, BucketPath, Place, at

_UPLOAD_SHARE = 1 / 50  # of the time, for uploads that could wait
_JUDGES = ".judges"  # those that have answered, so that a restart waits for them


class Output:
    """A folder that this process alone may write. Make one with `held`.

    Files are written in `local`. That is `path` itself, unless `path` is in a bucket, which cannot
    append or rename. Then it is a working copy, whose files `upload` sends there whole.
    """

    def __init__(self, path: AnyPath, local: Path, lease: Lease) -> None:
        self.path, self.local, self.require_held = path, local, lease.require_held
        self._sent: dict[Path, tuple[int, ...] | None] = {}
        self._next_upload, self._lease = 0.0, lease
        self._judges, self._judges_since = set[str](), math.inf

    def recall_judges(self) -> set[str]:
        """The judges that have answered for this folder. `upload` adds those that do from now."""
        file, self._judges_since = self.path / _JUDGES, time.monotonic()
        self._judges = {*file.read_text().splitlines()} if file.is_file() else set()
        return self._judges

    def new_judges(self) -> set[str]:
        times = _outages.answered.copy().items()
        return {name for name, last in times if last > self._judges_since} - self._judges

    def require_writable(self) -> None:
        """Call this before a write in `local`. A working copy need not wait for its bucket."""
        if isinstance(self.path, BucketPath):
            self._lease.require_not_lost()
        else:
            self.require_held()

    def fetch(self, *patterns: str) -> None:
        """Bring the files that match into the working copy."""
        if isinstance(self.path, BucketPath):
            for stored in (file for pattern in patterns for file in self.path.glob(pattern)):
                file = self.local / stored.key.removeprefix(f"{self.path.key}/")
                with writing(file):
                    stored.download(file)
                self._sent[file] = _version(file)

    def upload(self) -> None:
        """Store every file that has changed. Those in subfolders go first."""
        self.require_held()
        if judges := self.new_judges():
            self._judges |= judges
            replace_file(self.local / _JUDGES, "\n".join(sorted(self._judges)))
        if not isinstance(self.path, BucketPath):
            return
        files = [x for x in self.local.rglob("*") if x.is_file() and not x.is_symlink()]
        for file in sorted(files, key=lambda x: (-len(x.parts), x)):
            if (version := _version(file)) and version != self._sent.get(file):
                self.require_held()
                with writing(self.path):
                    (self.path / file.relative_to(self.local)).upload(file)
                self._sent[file] = version

    def upload_if_due(self) -> None:
        """Upload as often as that takes little time. What fails is left for the next upload."""
        start = time.monotonic()
        if start > self._next_upload:
            with contextlib.suppress(InputError), _outages.without_waiting():
                self.upload()
            self._next_upload = start + (time.monotonic() - start) / _UPLOAD_SHARE

    def hand_over(self, name: str) -> None:
        """Store a large file that will not change again, and keep no copy of it."""
        self.upload()
        if isinstance(self.path, BucketPath):
            (self.local / name).unlink()


def _version(file: Path) -> tuple[int, ...] | None:
    try:
        about = file.stat()
    except FileNotFoundError:  # as a tracker's temporary file may be by now
        return None
    return about.st_ino, about.st_size, about.st_mtime_ns


@contextlib.contextmanager
def held(out: Place, writer: str) -> Iterator[Output]:
    """Make the folder `out`, and hold it against any other `writer`, such as "run"."""
    path = at(out).resolve()
    if isinstance(path, LanePath):
        path.mkdir()  # which explains why not
    lease = Lease(path, writer)
    with contextlib.ExitStack() as stack:
        stack.callback(lease.release)
        require(not path.is_file(), f"Cannot use {out} as a folder: it is a file. Change out.")
        try:
            path.mkdir(parents=True, exist_ok=True)
            lease.acquire()
        except OSError as error:
            cause = error.strerror or "there is no such bucket"
            raise InputError(f"Cannot use {out} as a folder: {cause}. Change out.") from None
        if isinstance(path, BucketPath):
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxrl_llm-"))
            local = Path(scratch, path.name)
            local.mkdir()
        else:
            local = path
        yield Output(path, local, lease)


@contextlib.contextmanager
def remembering_judges(output: Output | None) -> Iterator[None]:
    """Know the judges that have answered for this folder before. Every host must call this.

    A judge that has never answered is taken for a wrong address. Without this, so would one that
    is still down after a restart.
    """
    with hosts.together():
        known = output.recall_judges() if output else set()
    for name in hosts.first(known):
        _outages.answered.setdefault(name, -math.inf)
    try:
        yield
    except BaseException:
        if output and output.new_judges():
            with contextlib.suppress(InputError), _outages.without_waiting():
                output.upload()
        raise


@contextlib.contextmanager
def working_copy(folder: AnyPath) -> Iterator[Path]:
    """A local folder for a library to write in, whose files end up in `folder`."""
    if not isinstance(folder, BucketPath):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="jaxrl_llm-") as scratch:
        yield Path(scratch)
        for file in filter(Path.is_file, Path(scratch).rglob("*")):
            (folder / file.relative_to(scratch)).upload(file)


def is_shared(folder: AnyPath) -> bool:
    """Whether every host sees what the first one writes in `folder`. All must ask together.

    A bucket that cannot be written raises, also on one host.
    """
    if hosts.count() == 1 and not isinstance(folder, BucketPath):
        return True
    mark = folder / f".{hosts.first(uuid.uuid4().hex)}"
    with hosts.together(), writing(folder):
        if hosts.is_first():
            folder.mkdir(parents=True, exist_ok=True)
            mark.write_bytes(b"")
    with hosts.together():
        is_seen = mark.exists()
    seen = hosts.gather(is_seen)
    with hosts.together():
        if hosts.is_first():
            mark.unlink()
    return all(seen)


def require_shared(folder: AnyPath) -> None:
    require(
        is_shared(folder),
        f"Not every host sees the same folder {folder}. Put out in a bucket (gs:// or s3://), "
        "or on a disk that they share.",
    )
