"""The benchmark's job with one of TRL's trainers, which sample with `generate`."""

import math
import statistics
import tempfile
from typing import Any

import torch
import trl
from datasets import Dataset
from job import LR, MAX_GRAD_NORM, TURNS, Job, add, checksum, serve
from transformers import AutoTokenizer, TrainerCallback

_CPU_TOKENS = 3500  # in a pass, at which SmolLM2-135M takes about 14 GB


def _micro_batch(job: Job, on_gpu: bool) -> int:
    if job.micro_batch:
        return job.micro_batch
    if job.data:  # few rows, which are sorted by length, so that they need little padding
        return math.gcd(len(job.prompts), 4 if job.kind == "sft" else 2)
    size = job.group
    while size * (job.prompt_tokens + job.new_tokens) > _CPU_TOKENS and not on_gpu:
        size //= 2
    return size


def _given(job: Job) -> tuple[Dataset, float]:
    """The job's own rows in order of length, and the mean tokens in a response."""
    rows, tokenizer = job.rows(), AutoTokenizer.from_pretrained(job.model)

    def lengths(row: dict[str, str]) -> list[int]:
        return [len(tokenizer.encode(x)) + 1 for name, x in row.items() if name != "prompt"]

    rows.sort(key=lambda row: len(tokenizer.encode(row["prompt"])) + max(lengths(row)))
    return Dataset.from_list(rows), statistics.mean(n for row in rows for n in lengths(row))


def _for_kind(job: Job, settings: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The start of the trainer's name, the settings for its config, and its other arguments."""
    if job.data:
        settings |= {"max_length": None, "train_sampling_strategy": "sequential"}
        return job.kind.upper(), settings, {}
    settings["max_completion_length"] = job.new_tokens
    settings["generation_kwargs"] = None if job.stops else {"min_new_tokens": job.new_tokens}
    if job.teacher:  # this trainer samples once for each row, and its beta of 1 is reverse KL
        settings |= {"beta": 1.0, "teacher_model_init_kwargs": settings["model_init_kwargs"]}
        settings["torch_compile"] = False  # which makes it no faster
        data = Dataset.from_dict({"prompt": job.prompts * job.group})
        return "Distillation", settings, {"teacher_model": job.teacher, "train_dataset": data}
    settings |= {"num_generations": job.group, "beta": 0.0, "loss_type": "grpo"}
    prompts, arguments = job.prompts, {"reward_funcs": job.rewards}
    if job.kind == "episodes":
        settings["max_tool_calling_iterations"] = TURNS - 1
        prompts, arguments = job.conversations, {"reward_funcs": checksum, "tools": [add]}
    return "GRPO", settings, arguments | {"train_dataset": Dataset.from_dict({"prompt": prompts})}


def train(job: Job) -> int | None:
    on_gpu, length = torch.cuda.is_available(), None
    micro_batch = _micro_batch(job, on_gpu)
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    common = {
        "max_steps": job.steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": len(job.prompts) * job.group // micro_batch,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_grad_norm": MAX_GRAD_NORM,
        "optim": "adamw_torch_fused",
        "bf16": job.dtype == "bfloat16",
        "model_init_kwargs": {"dtype": "float32", "attn_implementation": "sdpa"},
        "gradient_checkpointing": False,
        "torch_compile": not job.stops,  # lengths that vary would compile again
        "use_cpu": not on_gpu,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    name, settings, arguments = _for_kind(job, common)
    if job.data:
        arguments["train_dataset"], length = _given(job)
    if job.lora_rank:
        from peft import LoraConfig

        arguments["peft_config"] = LoraConfig(r=job.lora_rank, target_modules="all-linear")

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            job.begin_step()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            wait()
            job.end_step()

        def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
            job.lines[-1].setdefault("length", logs.get("completions/mean_length", length))

    class Timed(getattr(trl, f"{name}Trainer")):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            if job.kind != "episodes":
                self.generation_config.max_new_tokens = job.tokens_now
            with job.timed("sampling"):
                return super()._generate(*args, **kwargs)

    with tempfile.TemporaryDirectory() as scratch:
        config = getattr(trl, f"{name}Config")(scratch, **settings | job.options)
        Timed(job.model, args=config, callbacks=[Clock()], **arguments).train()
    return torch.cuda.max_memory_allocated() if on_gpu else None


if __name__ == "__main__":
    serve(train)
