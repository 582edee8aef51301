"""Time a job as a user waits for it: our command, or a peer's script, from its start to its end."""

import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from measuring import command_for
from systems.job import LR
from watch import run_capped

KINDS = ("quickstart", "sft", "dpo", "eval", "chat", "export", "load", "grade")
"""Those that a command can do with the same tokens as a peer."""
_TRAINING_STEPS = 4
_COMMAND = [sys.executable, "-P", "-m", "jaxrl_llm"]


def _words(job: dict[str, Any], kind: str, out: Path, seed: int) -> list[str]:
    model = ["--model", job["model"]]
    limited = [*model, "--max-new-tokens", job["new_tokens"], "--dtype", job["dtype"]]
    match kind:
        case "quickstart":
            words = ["train", *model, "--seed", seed, "--out", out]
        case "sft" | "dpo":
            words = ["train", kind, *limited, "--data", job["data"], "--out", out, "--lr", LR]
            words += ["--prompts", len(job["prompts"]), "--steps", _TRAINING_STEPS]
        case "eval":
            words = ["eval", *limited, "--data", job["data"], "--no-chat", "--out", out]
        case "chat":
            words = ["chat", *limited, "--temperature", 0]
        case "export":
            words = ["export", out.with_name("run"), out]
        case "load":
            words = ["data", job["data"], *model]
        case "grade":
            words = ["eval", "--completions", job["data"], "--out", out]
    return [*_COMMAND, *map(str, words)]


def measure(
    system: str, python: str, job: dict[str, Any], cap_gb: float, environment: Mapping[str, str]
) -> dict[str, Any]:
    """Each of the job's steps is one process. The first fills the compilation cache.

    The quick start has another seed each time.
    """
    kind, seconds, peaks, accuracies = job["kind"], [], [], []
    once = job | {"steps": _TRAINING_STEPS if kind in ("sft", "dpo") else 1}
    with tempfile.TemporaryDirectory() as scratch:
        folder, out, typed = Path(scratch), Path(scratch, "out"), Path(scratch, "typed")
        typed.write_text("\n".join(job["prompts"]) if kind == "chat" else "")
        if system == "jaxrl_llm" and kind == "export":
            run_capped(_words(job, "sft", folder / "run", 0), cap_gb, environment=environment)
        for seed in range(job["steps"]):
            shutil.rmtree(out, ignore_errors=True)
            if system == "jaxrl_llm":
                command = _words(job, kind, out, seed)
            else:
                command = command_for(system, python, once, folder)
            taken, peak = run_capped(command, cap_gb, environment=environment, typed=typed)
            seconds.append(taken)
            peaks.append(peak)
            if kind == "quickstart":
                last = (out / "held_out.jsonl").read_text().splitlines()[-1]
                accuracies.append(json.loads(last)["accuracy"])
    later = seconds[1:] or seconds
    found = {"step": statistics.median(later), "fastest": min(later), "slowest": max(later)}
    found |= {"first": seconds[0], "memory": max(peaks)}
    if accuracies:
        found |= {"accuracy": statistics.mean(accuracies), "accuracies": accuracies}
    return found
