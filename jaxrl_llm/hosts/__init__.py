"""What the hosts of one run tell each other. With one host, none of this does anything.

Short messages go through the key-value store of `jax.distributed`. Unlike a collective on the
devices, it compiles nothing, can wait for any length of time, and shows who is late.

Hosts join through JAX, so a process that has not imported it is alone. Nothing here imports it for
such a process, since that takes most of a second.
"""

import contextlib
import dataclasses
import pickle
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxrl_llm.errors import InputError, require
from jaxrl_llm.notes import say

T = TypeVar("T")
_SHORT = 4096  # bytes
REMIND_SECONDS = 60.0  # between the lines that say who is late


@dataclasses.dataclass
class _Counts:
    exchanges: int = 0
    failures: int = 0  # that every host has been told of


_counts = _Counts()
names: list[str] = []
"""Each host's machine, if the launcher has found them out."""


class _Note(NamedTuple):
    """What one host says in an exchange."""

    message: bytes = b""  # if it is short
    length: int = 0
    failure: tuple[type[BaseException], str] | None = None


def count() -> int:
    if "jax" not in sys.modules:
        return 1
    import jax

    return jax.process_count()


def _own_number() -> int:
    if "jax" not in sys.modules:
        return 0
    import jax

    return jax.process_index()


def is_first() -> bool:
    """Whether this is the host that writes the logs."""
    return _own_number() == 0


def listed(numbers: Iterable[int], machines: Sequence[str]) -> str:
    """Some hosts for a message, as in "host 1 (node07), host 3 (node09)"."""
    each = [
        f"host {i} ({machines[i]})" if machines and machines[i] else f"host {i}" for i in numbers
    ]
    more = f" and {len(each) - 8} more" if len(each) > 8 else ""
    return ", ".join(each[:8]) + more


def _exchange(note: _Note) -> list[_Note]:
    """Post `note`, and wait for those of all the hosts."""
    from jax._src.distributed import global_state

    store: Any = global_state.client
    _counts.exchanges += 1
    number, me = _counts.exchanges, _own_number()
    store.key_value_set_bytes(f"jaxrl_llm/{number}/{me}", pickle.dumps(note))
    start, reminders = time.monotonic(), 1
    while len(posted := store.key_value_dir_get_bytes(f"jaxrl_llm/{number}/")) < count():
        waited = time.monotonic() - start
        if waited > reminders * REMIND_SECONDS:
            reminders += 1
            present = {int(key.rpartition("/")[2]) for key, _ in posted}
            if me == min(present):
                late = listed(sorted({*range(count())} - present), names)
                say(f"Waiting for {late}, {waited:.0f} s so far ...", any_host=True)
        time.sleep(min(0.0005 + waited / 20, 0.1))
    if me == 0:  # every host has now read the notes before these
        store.key_value_delete(f"jaxrl_llm/{number - 1}/")
    by_host = {int(key.rpartition("/")[2]): pickle.loads(content) for key, content in posted}
    notes = [by_host[host] for host in range(count())]
    if any(each.failure for each in notes):
        _counts.failures += 1
    return notes


def _notes(message: bytes) -> list[_Note]:
    """Post `message` if it is short, and else its length."""
    notes = _exchange(_Note(message if len(message) <= _SHORT else b"", len(message)))
    for host, note in enumerate(notes):
        if note.failure:
            kind, text = note.failure
            raise kind(f"Host {host}: {text}")
    return notes


def _padded(message: bytes, length: int) -> np.ndarray:
    """For the devices to carry. Each size compiles a program, so there are few sizes."""
    return np.frombuffer(message.ljust(1 << length.bit_length(), b"\0"), np.uint8)


def gather(value: T) -> list[T]:
    """Every host's `value`, in order. All hosts must call this together.

    If one of them has failed within `together` and so cannot, its error is raised here.
    """
    if count() == 1:
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    message = pickle.dumps(value)
    notes = _notes(message)
    longest = max(note.length for note in notes)
    if longest <= _SHORT:
        return [pickle.loads(note.message) for note in notes]
    return [pickle.loads(each.tobytes()) for each in process_allgather(_padded(message, longest))]


def first(value: T) -> T:
    """The first host's `value`, for a choice that all must make alike. Otherwise as `gather`."""
    if count() == 1:
        return value
    from jax.experimental.multihost_utils import broadcast_one_to_all

    message = pickle.dumps(value) if is_first() else b""
    note = _notes(message)[0]
    if note.length <= _SHORT:
        message = note.message
    else:
        sent = broadcast_one_to_all(_padded(message, note.length))
        message = np.asarray(sent, np.uint8).tobytes()
    found: T = pickle.loads(message)
    return found


def meet() -> None:
    """Wait for all the hosts. A collective on the devices might give up on a slow one."""
    gather(None)


def require_same(settings: Mapping[str, Any]) -> None:
    first, *others = gather(settings)
    for host, own in enumerate(others, 1):
        different = [name for name in first if repr(first[name]) != repr(own.get(name))]
        require(
            not different,
            f"Hosts 0 and {host} differ in {', '.join(different)}. Give every host the same "
            "command, model and data. For runs that are each on their own, add --hosts 1.",
        )


def own_places(size: int) -> np.ndarray:
    """The places that make up this host's part of `size` things."""
    return np.array_split(np.arange(size), count())[_own_number()]


def share(tree: T) -> T:
    """This host's part of the first axis of each array."""
    import jax

    part, parts = _own_number(), count()
    own: T = jax.tree.map(lambda x: np.array_split(x, parts)[part], tree)
    return own


def whole(array: Any) -> np.ndarray:
    """An array on this host, even if parts of it lie on others. All must then ask together."""
    if getattr(array, "is_fully_addressable", True):
        return np.asarray(array)
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(process_allgather(array, tiled=True))


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Wait for all the hosts, and raise on each an `InputError` or a stop that any of them met."""
    failures = _counts.failures
    try:
        yield
    except (InputError, KeyboardInterrupt) as error:
        if count() > 1 and _counts.failures == failures:
            _exchange(_Note(failure=(type(error), str(error))))
        raise
    meet()
