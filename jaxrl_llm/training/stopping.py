"""Ctrl-C and SIGTERM, held back until a run is at a point where it can save."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from jaxrl_llm.errors import Terminated
from jaxrl_llm.training import hosts

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_received: list[int] = []


def _note(number: int, frame: Any) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt
    _received.append(number)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Note signals for `check` to act on. A second Ctrl-C interrupts at once."""
    on_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, _note) for number in _SIGNALS if on_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _received.clear()


def requested() -> list[int]:
    """The signals that any host has had."""
    return [number for each in hosts.gather(_received) for number in each]


def check() -> None:
    """Raise on every host if any has been told to stop."""
    if numbers := requested():
        raise Terminated if signal.SIGTERM in numbers else KeyboardInterrupt
