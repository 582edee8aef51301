"""Kill a run at random moments, and check that it ends exactly where an unbroken one does."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tyro

_COMMAND = "train dcpo --task questions --mesh data=1 --checkpoint-every 5"


def _logged(out: Path) -> bytes:
    path = out / "metrics.jsonl"
    return path.read_bytes() if path.exists() else b""


def _result(out: Path, steps: int) -> tuple[list[Any], list[Any]]:
    """Everything in the last checkpoint, and every metric that is not a time."""
    path, reader = out / f"checkpoints/{steps}/default", ocp.PyTreeCheckpointer()
    as_numpy = jax.tree.map(
        lambda _: ocp.RestoreArgs(np.ndarray), reader.metadata(path).item_metadata.tree
    )
    lines = map(json.loads, _logged(out).splitlines())
    return jax.tree.leaves(reader.restore(path, restore_args=as_numpy)), [
        {k: x for k, x in line.items() if "second" not in k} for line in lines
    ]


def main(kills: int = 20, seed: int = 0) -> None:
    """Each kill comes up to 0.3 s after a start has logged a step, when it is mostly saving.

    Args:
        kills: How many times to send SIGKILL.
        seed: Fixes the delays.
    """
    rng, steps = random.Random(seed), 40 * (kills + 1)
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        command = [
            sys.executable,
            "-m",
            "jaxrl_llm",
            *_COMMAND.split(),
            "--steps",
            str(steps),
            "--out",
        ]
        subprocess.run([*command, whole], check=True, capture_output=True)
        during_save = 0
        for _ in range(kills):
            before = _logged(broken)
            run = subprocess.Popen([*command, broken], stderr=subprocess.DEVNULL)
            while run.poll() is None and before.startswith(_logged(broken)):
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.3))
            run.kill()
            if run.wait() != -9:
                sys.exit(f"The run ended with status {run.returncode} before it could be killed.")
            during_save += any(broken.glob("checkpoints/*tmp*"))
        subprocess.run([*command, broken], check=True, capture_output=True)
        (arrays, lines), (wanted, wanted_lines) = _result(broken, steps), _result(whole, steps)
    if lines != wanted_lines or not all(map(np.array_equal, arrays, wanted)):
        sys.exit("The killed run differs from the unbroken one.")
    print(
        f"After {kills} kills, {during_save} of them during a save, all {len(arrays)} arrays and "
        f"{len(lines)} lines of metrics equal the unbroken run's."
    )


if __name__ == "__main__":
    tyro.cli(main)
