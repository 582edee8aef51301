"""Run one system on the benchmark's job, and say what it measured."""

import json
import statistics
import tempfile
import timeit
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from watch import run_capped
from workloads import Arithmetic, Workload

from jaxrl_llm import methods
from jaxrl_llm.models import Config
from jaxrl_llm.models.huggingface import tensors
from jaxrl_llm.models.kernels.choice import for_platform
from jaxrl_llm.planning.chips import Chip
from jaxrl_llm.planning.estimates import Layout
from jaxrl_llm.planning.programs import Step
from jaxrl_llm.planning.timing import SPREAD, Clock, Lengths
from jaxrl_llm.policies import LanguageModel

HERE = Path(__file__).parent
_LOOKUP = {"prompt_lookup_num_tokens": 5, "max_matching_ngram_size": 3}


def job_of(
    work: Workload, folder: Path, texts: list[str], lengths: list[int], steps: int
) -> dict[str, Any]:
    """The fields of `systems/job.py`."""
    job = {"model": str(folder), "prompts": texts, "prompt_tokens": max(lengths, default=0)}
    job |= {"group": work.group, "new_tokens": work.new_tokens, "dtype": work.dtype}
    job |= {"stops": work.stops, "steps": steps, "tied": 0}
    job |= {"stop_ids": work.stop_ids, "sample_batch": work.sample_batch}
    job |= {"kind": work.kind, "lora_rank": work.lora_rank}
    return job | {"options": {}, "micro_batch": None}


def cpu_peaks() -> tuple[float, float]:
    """The best TFLOP/s of a large matrix product, and GB/s of a matrix-vector product."""

    def best(a: np.ndarray, b: np.ndarray) -> float:
        return min(timeit.repeat(lambda: a @ b, number=1, repeat=8))

    square, tall = np.ones((2048, 2048), "f"), np.ones((2**17, 2048), "f")
    return 2 * 2048**3 / best(square, square) / 1e12, tall.nbytes / best(tall, square[0]) / 1e9


def command_for(system: str, python: str, job: dict[str, Any], folder: Path) -> list[str]:
    """The command that has `system` do the job and write its result in `folder`."""
    if system == "lookup":
        system, job = "transformers", job | {"options": _LOOKUP | job["options"]}
    (folder / "job.json").write_text(json.dumps(job))
    return [python, str(HERE / f"systems/run_{system}.py"), str(folder)]


def figures_in(folder: Path, host_gb: float) -> dict[str, float]:
    """The medians of the steps after the first, with the start-up time and the peak memory.

    Of a job that did not finish, these are the figures that it got as far as.
    """
    job, result = (json.loads((folder / f"{x}.json").read_bytes()) for x in ("job", "result"))
    steps = [line for line in result["steps"] if "step" in line]
    if not steps:
        return {}
    first, *later = steps
    figures = {
        "start": first["began"] - (folder / "job.json").stat().st_mtime,
        "first": first["step"],
        "memory": result["device"] / 1e9 if result["device"] else host_gb,
    }
    if "compiling" in result:
        figures["compiling"] = result["compiling"]
    if not later:
        return figures
    figures |= {name: statistics.median(line[name] for line in later) for name in later[0]}
    if not job["stops"] and figures["length"] != job["new_tokens"]:
        raise ChildProcessError(f"did other work: its responses had {figures['length']} tokens")
    return figures | {
        "update": statistics.median(x["step"] - x["sampling"] - x["reward"] for x in later),
        "fastest": min(line["step"] for line in later),
        "slowest": max(line["step"] for line in later),
    }


def measure(
    system: str, python: str, job: dict[str, Any], cap_gb: float, environment: Mapping[str, str]
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        command = command_for(system, python, job, Path(scratch))
        _, peak = run_capped(command, cap_gb, environment=environment)
        return figures_in(Path(scratch), peak)


def ratio(x: Mapping[str, float], ours: Mapping[str, float], part: str = "step") -> float:
    """A system's time as a multiple of ours, for each token, since each draws its own responses."""
    return (x[part] / x.get("length", 1)) / (ours[part] / ours.get("length", 1))


def is_training(x: Mapping[str, float]) -> bool:
    """Whether a step both sampled and updated."""
    return bool(x.get("sampling")) and x["update"] > 0.01 * x["step"]


def show(system: str, x: dict[str, float], ours: dict[str, float] | None) -> None:
    said = f"{system}: {x['step']:.3g} s a step ({x['fastest']:.3g} to {x['slowest']:.3g})"
    if is_training(x):
        said += (
            f": sampling {x['sampling']:.2f}, reward {x['reward']:.2f}, update {x['update']:.2f}"
        )
    if "length" in x:
        said += f". Responses of {x['length']:.0f} tokens"
    if "accuracy" in x:
        said += f". Accuracy {x['accuracy']:.1%}"
    if "start" in x:
        said += f". {x['start']:.1f} s of start-up"
    print(f"{said}. The first step took {x['first']:.3g} s. Peak memory {x['memory']:.1f} GB.")
    if "compiling" in x:
        print(f"  Compiling, or reading compiled programs, took {x['compiling']:.1f} s.")
    if usage := [f"{k.replace('usage/', '')} {y:.2f}" for k, y in x.items() if "usage/" in k]:
        print(f"  {', '.join(usage)}.")
    if ours and ours is not x:
        parts = ["step", "sampling", "update"] if is_training(x) else ["step"]
        if system == "continuous" and ours.get("sampling"):  # which does not train
            parts = ["sampling"]
        ratios = (f"{part} {ratio(x, ours, part):.2f}" for part in parts)
        per_token = ", for each token" * ("length" in x)
        print(f"  As a multiple of jaxrl_llm's time{per_token}: {', '.join(ratios)}.")


def show_floor(
    need: Arithmetic, x: dict[str, float], tflops: float, gbps: float
) -> tuple[float, float]:
    """Returns sampling's share of the bandwidth, and the update's share of the arithmetic."""
    forward, reading = need.forward_flops / tflops / 1e12, need.decoding_bytes / gbps / 1e9
    bandwidth, arithmetic = reading / x["sampling"], 3 * forward / x["update"]
    print(
        f"  The step needs {4 * need.forward_flops / 1e12:.3g} TFLOP. At {tflops:.3g} TFLOP/s and "
        f"{gbps:.0f} GB/s its floor is {max(forward, reading) + 3 * forward:.2f} s. Sampling uses "
        f"{bandwidth:.0%} of the bandwidth, and the update {arithmetic:.0%} of the arithmetic."
    )
    return bandwidth, arithmetic


def show_plan(
    work: Workload, config: Config, prompts: list[int], x: dict[str, float], chip: Chip
) -> None:
    """`plan`'s floors for one `chip`, given the mean lengths that were measured."""
    policy = LanguageModel(
        params=tensors.shapes(config),
        config=config,
        stop_ids=(0,) if work.stops else (),
        dtype=work.dtype,
        attention=for_platform(chip.platform, work.dtype),
        max_prompt_tokens=max(prompts),
        max_new_tokens=work.new_tokens,
    )
    step = Step(methods.grpo(kl_coef=0, prompts=work.prompts, group=work.group), policy, 1)
    lengths = Lengths(statistics.mean(prompts), x["length"], SPREAD if work.stops else 0)
    sizes = Layout({"data": 1}, sample_batch=work.sample_batch).sizes(chip)
    seconds = Clock(step, chip, sizes, lengths).seconds()
    parts = {
        "sampling": seconds["sampler"],
        "update": seconds["update"],
        "step": sum(seconds.values()),
    }
    errors = (f"{name} {y:.1f} s ({y / x[name] - 1:+.0%})" for name, y in parts.items())
    print(f"  `plan`'s floors: {', '.join(errors)}.")
