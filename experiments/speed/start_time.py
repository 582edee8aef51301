"""Time how long `jaxrl-llm train` takes to finish its first step, held-out scoring included.

There are three cases: with nothing compiled yet, the same command again, and a new learning rate.
Give the folders of several checkouts to compare them. They run in turn with this Python, and the
medians are shown as shares of the first one's. On a busy machine, CPU seconds vary less.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import tyro

ROOT = Path(__file__).parents[2]
RATES = {"cold": "1e-5", "warm": "1e-5", "a new rate": "3e-5"}


def until_first_step(checkout: Path, model: str, rate: str, cache: str) -> tuple[float, float]:
    """The seconds and the CPU seconds until the command shows its first step."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "JAX_COMPILATION_CACHE_DIR": cache}
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "jaxrl_llm", "train", "--model", model, "--lr", rate]
        options = {"cwd": out, "env": environment, "stderr": subprocess.PIPE, "text": True}
        start, said = time.perf_counter(), ""
        with psutil.Popen(command, **options) as child:
            for line in child.stderr:
                if line.startswith("step "):
                    found = time.perf_counter() - start, sum(child.cpu_times()[:2])
                    child.kill()
                    return found
                said += line
    raise ChildProcessError(f"The run in {checkout} took no step:\n{said}")


def all_cases(checkout: Path, model: str) -> list[tuple[float, float]]:
    with tempfile.TemporaryDirectory() as cache:
        return [until_first_step(checkout, model, rate, cache) for rate in RATES.values()]


def main(
    checkouts: tyro.conf.Positional[tuple[Path, ...]] = (ROOT,),
    model: str = str(ROOT / "tests/format_1/model"),
    repeats: int = 3,
) -> None:
    model = os.path.abspath(model) if os.path.exists(model) else model
    times = [[all_cases(x.resolve(), model) for x in checkouts] for _ in range(repeats)]
    medians = np.median(times, 0)
    for checkout, own in zip(checkouts, medians, strict=True):
        print(checkout)
        for case, (wall, cpu), shares in zip(RATES, own, own / medians[0], strict=True):
            print(f"  {case}: {wall:.1f} s ({shares[0]:.0%}), {cpu:.1f} CPU s ({shares[1]:.0%})")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
