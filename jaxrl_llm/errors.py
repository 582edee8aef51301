"""The exceptions for failures that are not bugs in this package, and helpers that raise them."""

import numbers
import re
import traceback

RESTART_STATUS = 42
"""The exit status after an `Outage` or a `HostLost`. xpk restarts a job at this one."""


class InputError(ValueError):
    """Raised when a setting, a file or one of the user's functions cannot be used.

    The message gives the cause and the fix. It is a subclass of `ValueError`.
    """


class Outage(InputError):
    """Raised when a bucket, the Hugging Face Hub or a judge has not answered for some minutes.

    Nothing needs fixing: the same call may work later, and a run then resumes. The message says
    what was saved. It is a subclass of `InputError`, so catch it first to tell the two apart.
    """


class Terminated(KeyboardInterrupt):
    """Raised after a run has received SIGTERM, and has saved and stopped as it does on Ctrl-C."""


class HostLost(RuntimeError):
    """Raised when another host has died or never joined. Restarting all the hosts may help."""


def exit_status(error: BaseException) -> int:
    """The status with which a process ends after `error`, so that a launcher knows what to do."""
    if isinstance(error, KeyboardInterrupt):
        return 143 if isinstance(error, Terminated) else 130
    if isinstance(error, Outage | HostLost):
        return RESTART_STATUS
    return 2 if isinstance(error, InputError) else 1


def require(condition: object, message: str) -> None:
    """Raise `InputError` with `message` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def restated(error: BaseException, message: str) -> InputError:
    """An `InputError` to raise in place of `error`. An outage stays an `Outage`."""
    return Outage(message) if isinstance(error, Outage) else InputError(message)


def is_count(value: object, least: int = 1) -> bool:
    """Whether `value` is a whole number from `least`. True and False are not."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        return False
    return int(value) >= least


def require_counts(**counts: int | None) -> None:
    """Raise `InputError` unless each of `counts` is None or a whole number of at least 1."""
    for name, count in counts.items():
        require(
            count is None or is_count(count),
            f"{name} must be a whole number from 1, not {count!r}.",
        )


def require_seed(seed: int) -> None:
    """Raise `InputError` unless `seed` is a whole number from 0 to `2**32 - 1`."""
    require(
        isinstance(seed, numbers.Integral) and 0 <= seed < 2**32,
        f"A seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.",
    )


def printable(text: str) -> str:
    """Escape the control characters in `text`, so that printing it cannot control a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def summarise(error: BaseException, *files: str | None) -> str:
    """Describe an exception in one line, with the last line in `files` that it passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
