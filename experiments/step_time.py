"""Time a training step of jaxrl_llm and of TRL's GRPOTrainer, one after the other.

    pip install -e ".[benchmark]" && python experiments/step_time.py

The default is workload W1: 4 prompts x 8 samples, exactly 96 prompt and 64 completion tokens,
SmolLM2-135M-Instruct in float32, a full fine-tune with AdamW, and no KL term. Each system runs in
its own process under a memory cap. The first step, which compiles or warms up, is not counted.
"""

import dataclasses
import json
import random
import statistics
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any, Literal

import tyro
from watch import run_capped

WORDS = ["river", "stone", "cloud", "green", "seven", "table", "light", "horse"]
Timing = dict[str, list[float]]


@dataclasses.dataclass
class Workload:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts: int = 4
    group: int = 8
    prompt_tokens: int = 96
    new_tokens: int = 64
    steps: int = 4
    trl_micro_batch: int = 8
    memory_cap_gb: float = 14.0
    only: Literal["jaxrl_llm", "trl"] | None = None
    """Run this system in this process and write its timings to --result."""
    result: Path | None = None


def rows(work: Workload) -> list[dict[str, str]]:
    """Prompts of exactly `prompt_tokens` tokens."""
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(work.model), random.Random(0)
    texts = (" ".join(rng.choices(WORDS, k=200)) for _ in range(work.prompts * work.steps))
    cut = [tokenizer.decode(tokenizer.encode(text)[: work.prompt_tokens]) for text in texts]
    assert all(len(tokenizer.encode(text)) == work.prompt_tokens for text in cut)
    return [{"prompt": text} for text in cut]


def checksum(prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
    """A reward that almost never ties, so that neither side can skip work."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def time_jaxrl_llm(work: Workload) -> Timing:
    from jaxrl_llm import methods, policies, tasks, train

    policy = policies.language_model(work.model, max_new_tokens=work.new_tokens, dtype="float32")
    run = train(
        methods.grpo(kl_coef=0),
        policy.replace(stop_ids=()),
        tasks.TextTask(rows(work), [checksum]),
        steps=work.steps,
        prompts=work.prompts,
        group=work.group,
    )
    names = {"step": "step_seconds", "sampling": "sample_seconds", "length": "length"}
    return {name: run.metrics[metric].tolist() for name, metric in names.items()}


def time_trl(work: Workload) -> Timing:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    timing: Timing = {"step": [], "sampling": []}

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            timing["step"].append(time.perf_counter() - self.start)

    class Timed(GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = super()._generate(*args, **kwargs)
            timing["sampling"].append(time.perf_counter() - start)
            return result

    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=work.steps,
            num_generations=work.group,
            per_device_train_batch_size=work.trl_micro_batch,
            gradient_accumulation_steps=work.prompts * work.group // work.trl_micro_batch,
            max_completion_length=work.new_tokens,
            generation_kwargs={"min_new_tokens": work.new_tokens},
            beta=0.0,
            loss_type="grpo",
            learning_rate=1e-6,
            bf16=False,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        data = Dataset.from_list(rows(work))
        trainer = Timed(work.model, checksum, config, data, callbacks=[Clock()])
        trainer.train()
    key = "completions/mean_length"
    return timing | {"length": [line[key] for line in trainer.state.log_history if key in line]}


def measure(system: str, work: Workload) -> float:
    """One system's median step, in a child process that is killed if it passes the memory cap."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch) / "timing.json"
        flags = [*sys.argv[1:], "--only", system, "--result", str(result)]
        _, peak = run_capped([sys.executable, __file__, *flags], work.memory_cap_gb)
        timing = json.loads(result.read_text())
    assert set(timing["length"]) == {work.new_tokens}, f"{system} did other work: {timing}"
    steps, sampling = timing["step"][1:], timing["sampling"][1:]
    print(
        f"{system}: {statistics.median(steps):.1f} s a step ({min(steps):.1f} to {max(steps):.1f}),"
        f" {statistics.median(sampling):.1f} s of it sampling; peak memory {peak:.1f} GB"
    )
    return statistics.median(steps)


def main(work: Workload) -> None:
    if work.only and work.result:
        timing = time_trl(work) if work.only == "trl" else time_jaxrl_llm(work)
        work.result.write_text(json.dumps(timing))
        return
    ours, theirs = measure("jaxrl_llm", work), measure("trl", work)
    print(f"A jaxrl_llm step takes {ours / theirs:.2f} of TRL's time.")


if __name__ == "__main__":
    main(tyro.cli(Workload, description=__doc__))
