"""Run a command under a memory cap and a time limit."""

import contextlib
import math
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

_DYING_SECONDS = 10  # a process that hangs in a device's driver may outlive being killed


class OutOfTime(ChildProcessError):
    """The command was stopped at its time limit."""


def _family(child: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return [child, *child.children(recursive=True)]
    return []


def run_capped(
    command: list[str],
    cap_gb: float = 14.0,
    most_seconds: float = math.inf,
    environment: Mapping[str, str] | None = None,
    typed: Path | None = None,
) -> tuple[float, float]:
    """The command's seconds and peak resident gigabytes. Raises if it fails or passes a limit.

    The peak is that of its own process. The cap also counts those that it starts, such as the
    workers of torch.compile. With a file of what is `typed`, what it prints is not shown.
    """
    start, peak = time.perf_counter(), 0.0
    with typed.open() if typed else contextlib.nullcontext() as stdin:
        stdout = subprocess.DEVNULL if typed else sys.__stderr__
        child = psutil.Popen(command, stdin=stdin, stdout=stdout, env=environment)
    try:
        while child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, child.memory_info().rss / 1e9)
                if sum(process.memory_info().rss for process in _family(child)) / 1e9 > cap_gb:
                    raise ChildProcessError(f"passed the memory cap of {cap_gb:g} GB")
            if time.perf_counter() - start > most_seconds:
                raise OutOfTime(f"was stopped after {most_seconds:.0f} s")
            time.sleep(0.05)
    finally:
        if child.poll() is None:
            for process in _family(child):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            with contextlib.suppress(psutil.TimeoutExpired):
                child.wait(_DYING_SECONDS)
    if child.returncode < 0:
        raise ChildProcessError(f"crashed ({signal.strsignal(-child.returncode)})")
    if child.returncode:
        raise ChildProcessError(f"failed with status {child.returncode}")
    return time.perf_counter() - start, peak
