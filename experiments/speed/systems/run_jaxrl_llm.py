"""The benchmark's job with jaxrl_llm."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tracing
from job import LR, MAX_GRAD_NORM, Job, serve

import jaxrl_llm

_METRICS = {"sampling": "sample_seconds", "reward": "reward_seconds", "length": "length"}
_METRICS |= {"shortest": "length_min", "longest": "length_max"}


def _peak_bytes() -> int | None:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def train(job: Job) -> int | None:
    session = None

    def compiled(event: str, seconds: float, **_: Any) -> None:
        if event.endswith("/backend_compile_duration"):
            job.result["compiling"] = job.result.get("compiling", 0) + seconds

    def timed(step: int, metrics: dict[str, float]) -> None:
        """A step lasts from one call to the next. The first also has the run's set-up."""
        nonlocal session
        if session and job.trace:
            job.save(trace=tracing.finish(session, metrics["sample_seconds"], Path(job.trace)))
            return
        job.lines[-1] |= {ours: metrics[name] for ours, name in _METRICS.items()}
        job.lines[-1] |= {name: x for name, x in metrics.items() if "usage/" in name}
        job.result["device"] = _peak_bytes()
        job.end_step()
        if step < job.steps:
            job.begin_step()
        elif job.trace:
            job.lines.append({"reward": 0.0})  # which has no "step", and so is not counted
            session = tracing.start()

    jax.monitoring.register_event_duration_secs_listener(compiled)
    policy = jaxrl_llm.policies.language_model(
        job.model, max_new_tokens=job.new_tokens, dtype=job.dtype
    )
    if job.stop_ids or not job.stops:
        ids = np.linspace(0, policy.config.vocab_size - 1, job.stop_ids, dtype=int)
        policy = policy.replace(stop_ids=tuple(ids.tolist()))
    method = jaxrl_llm.methods.grpo(kl_coef=0.04 if job.kl else 0, kl_estimator=job.kl or "k3")
    teacher = None
    if job.teacher:
        method = jaxrl_llm.methods.distill(divergence="reverse_kl")
        teacher = jaxrl_llm.policies.language_model(job.teacher, dtype=job.dtype)
        teacher = teacher.replace(stop_ids=policy.stop_ids)
    job.save(platform=jax.default_backend(), xla_flags=os.environ.get("XLA_FLAGS", ""))
    job.begin_step()
    jaxrl_llm.train(
        method,
        policy,
        jaxrl_llm.tasks.TextTask([{"prompt": text} for text in job.prompts], [job.rewards]),
        teacher=teacher,
        lr=LR,
        max_grad_norm=MAX_GRAD_NORM,
        steps=job.steps + bool(job.trace),
        prompts=len(job.prompts),
        group=job.group,
        micro_batch=job.micro_batch,
        sample_batch=job.sample_batch,
        mesh={"data": 1},
        donate=True,
        callbacks=[timed],
    )
    return _peak_bytes()


if __name__ == "__main__":
    serve(train)
