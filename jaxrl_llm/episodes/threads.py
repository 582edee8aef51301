"""The thread on which an episode runs the user's code.

Each episode has a thread of its own, so that slow tools overlap. Some code works only on the main
thread, such as a time limit that uses `signal`. Then all episodes take turns on that one.
"""

import concurrent.futures
import contextlib
import queue
import re
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from jaxrl_llm.rewards import waiting
from jaxrl_llm.tasks.environments import TimedOut

T = TypeVar("T")
_GRACE_SECONDS = 1.0  # for an abandoned call to end, before its thread is given up
_WRONG_THREAD = re.compile(  # in the words of signal, math_verify, sqlite3, asyncio and greenlet
    "signal only works in main thread|doesn't support threaded environment"
    "|can only be used in that same thread|no current event loop in thread"
    "|switch to a different thread"
)


def blames_the_thread(text: str) -> bool:
    """Whether this error, or this result of a tool, comes of not running on the main thread."""
    return bool(_WRONG_THREAD.search(text))


def _fulfil(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:  # whoever asks for the result raises it
        future.set_exception(error)


def _serve(calls: queue.SimpleQueue[Any]) -> None:
    while call := calls.get():
        _fulfil(*call)
        del call  # or the episode would live as long as its thread, which ends only after it


class OwnThread:
    """A thread that makes all of one episode's calls, since what one opens may be tied to it.

    A thread pool would not do: Python cannot stop a thread, so at exit the pool would wait for ever
    for a tool that never returns.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._last: Future[Any] | None = None

    def call(self, function: Callable[[], T], seconds: float | None = None) -> T:
        """The result of `function` on this thread. After `seconds` it is left to run."""
        if not (self._last and concurrent.futures.wait([self._last], _GRACE_SECONDS).done):
            self._calls = queue.SimpleQueue()
            threading.Thread(target=_serve, args=[self._calls], daemon=True).start()
            weakref.finalize(self, self._calls.put, None)
        self._last = future = Future[T]()
        self._calls.put((future, function))
        if not waiting.ends(future, seconds):
            raise TimedOut
        return future.result()

    @staticmethod
    def start(function: Callable[[], T]) -> Future[T]:
        """Run `function`, which waits for some `call`s, without holding up the sampler."""
        future: Future[T] = Future()
        threading.Thread(target=_fulfil, args=[future, function], daemon=True).start()
        return future


class MainThread:
    """As `OwnThread`, but everything runs at once on the thread that asks for it."""

    def call(self, function: Callable[[], T], seconds: float | None = None) -> T:
        """The result of `function`. After `seconds` it is interrupted."""
        if seconds is None or threading.current_thread() is not threading.main_thread():
            return function()
        with _interrupted_after(seconds):
            return function()

    @staticmethod
    def start(function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function())
        return future


@contextlib.contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Raise `TimedOut` in the block. SIGURG leaves SIGALRM to the user, and is harmless if late."""

    def interrupt(number: int, frame: Any) -> None:
        if is_running:
            raise TimedOut

    is_running = True
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGURG])
    before = signal.signal(signal.SIGURG, interrupt)
    try:
        timer.start()
        yield
    finally:
        is_running = False
        timer.cancel()
        signal.signal(signal.SIGURG, before or signal.SIG_DFL)
