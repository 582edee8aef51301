"""Wait for a user's functions, and say which of them is holding things up."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from jaxrl_llm import notes
from jaxrl_llm.errors import printable

REMIND_SECONDS = 30.0  # until the first line. Later ones come after twice as long each time.


@dataclasses.dataclass(eq=False)
class _Wait:
    name: str
    start: float
    reminders: int = 0


_waits: list[_Wait] = []


@contextlib.contextmanager
def on(name: str) -> Iterator[None]:
    """Print that we are waiting for `name`, if the block takes long."""
    _start_reminding()
    wait = _Wait(name, time.monotonic())
    _waits.append(wait)
    try:
        yield
    finally:
        _waits.remove(wait)


@functools.cache
def _start_reminding() -> None:
    threading.Thread(target=_remind, daemon=True).start()


def _remind() -> None:
    while True:
        time.sleep(1)
        now = time.monotonic()
        late = [x for x in _waits.copy() if now - x.start > REMIND_SECONDS * 2**x.reminders]
        for wait in late:
            wait.reminders += 1
        if late:
            name = printable(late[0].name) + f" and {len(late) - 1} more" * (len(late) > 1)
            notes.say(f"Waiting for {name}, {now - late[0].start:.0f} s so far ...", any_host=True)


def ends(future: concurrent.futures.Future[Any], seconds: float | None = None) -> bool:
    """Wait for a user's code on another thread, and say whether it ended within `seconds`.

    A signal may reach any thread, and Python handles it only once the main one wakes. So this wakes
    five times a second, or code that hangs could keep a run from being stopped.
    """
    end = time.monotonic() + (math.inf if seconds is None else seconds)
    while not concurrent.futures.wait([future], min(end - time.monotonic(), 0.2)).done:
        if time.monotonic() >= end:
            return False
    return True
