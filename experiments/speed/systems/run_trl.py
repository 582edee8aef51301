"""The benchmark's job with TRL's GRPOTrainer or DistillationTrainer, which use `generate`."""

import tempfile
from typing import Any

import torch
import trl
from datasets import Dataset
from job import LR, MAX_GRAD_NORM, Job, serve
from transformers import TrainerCallback

_CPU_TOKENS = 3500  # in a pass, at which SmolLM2-135M takes about 14 GB


def train(job: Job) -> int | None:
    on_gpu, micro_batch = torch.cuda.is_available(), job.micro_batch or job.group
    while (
        not job.micro_batch
        and micro_batch * (job.prompt_tokens + job.new_tokens) > _CPU_TOKENS
        and not on_gpu
    ):
        micro_batch //= 2
    wait = torch.cuda.synchronize if on_gpu else lambda: None

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            job.begin_step()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            wait()
            job.end_step()

        def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
            job.lines[-1].setdefault("length", logs.get("completions/mean_length"))

    trainer: Any = trl.DistillationTrainer if job.teacher else trl.GRPOTrainer

    class Timed(trainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            self.generation_config.max_new_tokens = job.tokens_now
            with job.timed("sampling"):
                return super()._generate(*args, **kwargs)

    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "max_steps": job.steps,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": len(job.prompts) * job.group // micro_batch,
            "max_completion_length": job.new_tokens,
            "generation_kwargs": None if job.stops else {"min_new_tokens": job.new_tokens},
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
        if job.teacher:  # this trainer samples once for each row, and its beta of 1 is reverse KL
            settings |= {"beta": 1.0, "teacher_model_init_kwargs": settings["model_init_kwargs"]}
            settings["torch_compile"] = False  # which makes it no faster
            config = trl.DistillationConfig(scratch, **settings | job.options)
        else:
            settings |= {"num_generations": job.group, "beta": 0.0, "loss_type": "grpo"}
            config = trl.GRPOConfig(scratch, **settings | job.options)
        data = Dataset.from_dict({"prompt": job.prompts * (job.group if job.teacher else 1)})
        Timed(job.model, job.teacher or job.rewards, config, data, callbacks=[Clock()]).train()
    return torch.cuda.max_memory_allocated() if on_gpu else None


if __name__ == "__main__":
    serve(train)
