"""Time a training step of jaxrl_llm, TRL and Tunix, one after the other, on the same work.

    python experiments/speed/benchmark.py w1
    python experiments/speed/benchmark.py w2 --systems jaxrl_llm trl
    python experiments/speed/benchmark.py w3 --systems jaxrl_llm trl continuous
    python experiments/speed/benchmark.py w1 --kl exact
    python experiments/speed/benchmark.py w1 --teacher HuggingFaceTB/SmolLM2-360M-Instruct
    python experiments/speed/benchmark.py qwen3.5
    python experiments/speed/benchmark.py gpu --peak-tflops 989 --peak-gbps 3350

Each system runs in its own process under a memory cap, and each peer in its own environment, which
is installed on first use. The first step compiles or warms up, and is left out of the step times.
"""

import dataclasses
import json
import math
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Literal

import jax
import tyro
import workloads
from measuring import cpu_peaks, job_of, measure, show, show_floor, show_plan
from workloads import WORKLOADS, Arithmetic, Workload

from jaxrl_llm.planning.chips import Chip
from jaxrl_llm.policies.loading import read_config
from jaxrl_llm.policies.running import USUAL_BYTES

HERE = Path(__file__).parent
System = Literal["jaxrl_llm", "trl", "tunix", "transformers", "continuous"]
PEERS = {
    "trl": ["trl==1.20.0", "torch==2.13.0"],
    "trl-for-distillation": ["trl==1.21.0", "torch==2.13.0"],
    "tunix": ["google-tunix==0.1.7", "jax==0.10.2"],
}


@dataclasses.dataclass
class Flags:
    workload: tyro.conf.Positional[Literal["w1", "w2", "w3", "qwen3.5", "gpu", "tiny"]] = "w1"
    systems: tuple[System, ...] = ("jaxrl_llm", "trl", "tunix")
    """transformers is a plain loop. continuous is its continuous batching, which only samples.
    Tunix is left out on the Qwen shapes, and with a teacher only jaxrl_llm and TRL run."""
    steps: int = 4
    """Steps to take, the first included."""
    prompts: int | None = None
    """In place of the workload's, like the next two."""
    group: int | None = None
    new_tokens: int | None = None
    kl: Literal["k3", "exact"] | None = None
    """Give GRPO a KL term with this estimator. Only jaxrl_llm then runs."""
    teacher: str | None = None
    """A model to distil from by the reverse KL over whole distributions, in place of GRPO."""
    tied: int = 0
    """Give the groups of this many prompts equal rewards."""
    micro_batch: int | None = None
    """Responses in a pass: for the peers by default one group, or what memory allows."""
    options: str = "{}"
    """JSON of further settings, for TRL's GRPOConfig or Tunix's RolloutConfig."""
    gsm8k: str = "openai/gsm8k"
    """A Hub id or a file."""
    environments: Path | None = HERE.parents[1] / ".venv-peers"
    """Where the peers are installed. None runs them with this Python."""
    memory_cap_gb: float = 18.0
    """Of the host's memory."""
    peak_tflops: float | None = None
    """What the device can do: by default what NumPy reaches on this CPU, like the next."""
    peak_gbps: float | None = None


def python_for(system: str, environments: Path | None) -> str:
    if system in ("transformers", "continuous"):
        system = "trl"  # whose environment has transformers and torch
    if system not in PEERS or environments is None:
        return sys.executable
    home = environments / system
    python, done = str(home / "bin/python"), home / "installed"
    if not done.exists():
        print(f"Installing {' '.join(PEERS[system])} into {home} ...", file=sys.stderr)
        venv.create(home, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PEERS[system]], check=True)
        done.touch()
    return python


def main(flags: Flags) -> int:
    if flags.steps < 2:
        sys.exit("--steps must be 2 or more, since the first is not counted.")
    jax.config.update("jax_platforms", "cpu")  # only the systems may take hold of an accelerator
    sizes = {name: x for name in ("prompts", "group", "new_tokens") if (x := getattr(flags, name))}
    work: Workload = WORKLOADS[flags.workload]._replace(**sizes)
    systems = [x for x in flags.systems if x != "tunix" or work.model == workloads.SMOL]
    if flags.kl or flags.teacher:
        systems = [x for x in systems if x == "jaxrl_llm" or (x == "trl" and flags.teacher)]
    size = flags.micro_batch or work.group
    if work.prompts * work.group % size or ("tunix" in systems and size % work.group):
        sys.exit("--micro-batch must divide a step's responses, and for Tunix hold whole groups.")
    homes = {"trl": "trl-for-distillation"} if flags.teacher else {}
    pythons = {x: python_for(homes.get(x, x), flags.environments) for x in systems}
    peaks, found = cpu_peaks(), dict[str, dict[str, float]]()
    with tempfile.TemporaryDirectory() as scratch:
        folder = workloads.model_folder(work.model, Path(scratch))
        texts, lengths = workloads.prompts(work, folder, flags.gsm8k)
        job = job_of(work, folder, texts, lengths, flags.steps) | {"tied": flags.tied}
        job |= {"options": json.loads(flags.options), "micro_batch": flags.micro_batch}
        teacher = flags.teacher and str(workloads.model_folder(flags.teacher, Path(scratch)))
        job |= {"kl": flags.kl, "teacher": teacher}
        print(work)
        for system, python in pythons.items():
            try:
                found[system] = x = measure(system, python, job, flags.memory_cap_gb)
            except ChildProcessError as error:
                print(f"{system} {error}.")
                continue
            show(system, x, found.get("jaxrl_llm"))
            if system == "jaxrl_llm" and not (flags.tied or flags.kl or flags.teacher):
                config = read_config(folder)
                need = Arithmetic.of(work, config, lengths, x["length"])
                show_floor(need, x, flags.peak_tflops or peaks[0], flags.peak_gbps or peaks[1])
                if not (flags.peak_tflops or flags.micro_batch):
                    cpu = Chip("cpu", USUAL_BYTES, 1e12 * peaks[0], 1e9 * peaks[1], math.inf)
                    show_plan(work, config, lengths, x, cpu)
    return int(len(found) < len(pythons))


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Flags, description=__doc__)))
