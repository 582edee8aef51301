"""The exceptions that do not mean "this is a bug"."""

import traceback


class InputError(ValueError):
    """A setting, file or user function cannot be used. The message gives the cause and the fix."""


class Terminated(KeyboardInterrupt):
    """A run was sent SIGTERM, and has saved and stopped as it does on Ctrl-C."""


def require(condition: object, message: str) -> None:
    """Raise `InputError` with `message` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def summarise(error: BaseException, *files: str | None) -> str:
    """An exception from a user's code in one line, with the place in `files` that raised it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
