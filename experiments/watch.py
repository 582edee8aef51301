"""Run a command under a memory cap."""

import sys
import time

import psutil


def run_capped(command: list[str], cap_gb: float = 14.0) -> tuple[float, float]:
    """The command's seconds and peak resident gigabytes. Exits if it fails or passes the cap."""
    start, peak = time.perf_counter(), 0.0
    child = psutil.Popen(command, stdout=sys.stderr)
    while child.poll() is None:
        peak = max(peak, child.memory_info().rss / 1e9)
        if peak > cap_gb:
            child.kill()
            sys.exit(f"{' '.join(command)} passed the memory cap of {cap_gb} GB.")
        time.sleep(0.1)
    if child.returncode:
        sys.exit(f"{' '.join(command)} failed.")
    return time.perf_counter() - start, peak
