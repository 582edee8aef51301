"""The benchmark's job with jaxrl_llm."""

import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tracing
from job import LR, MAX_GRAD_NORM, TURNS, Job, add, checksum, serve

import jaxrl_llm

_METRICS = {"sampling": "sample_seconds", "reward": "reward_seconds", "length": "length"}
_METRICS |= {"shortest": "length_min", "longest": "length_max"}


def _peak_bytes() -> int | None:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def _policy(job: Job, **options: Any) -> Any:
    options |= {"max_new_tokens": job.new_tokens, "dtype": job.dtype, "lora_rank": job.lora_rank}
    return jaxrl_llm.policies.language_model(job.model, **options)


def _method_and_task(job: Job) -> tuple[Any, Any]:
    methods, tasks = jaxrl_llm.methods, jaxrl_llm.tasks
    if job.kind in ("sft", "dpo"):
        return job.kind, tasks.from_file(job.data)
    task = tasks.TextTask([{"prompt": text} for text in job.prompts], [job.rewards])
    if job.kind == "distill":
        return methods.distill(divergence="reverse_kl"), task
    if job.kind == "ppo":
        return methods.ppo(minibatches=1, epochs=1), task
    if job.kind == "episodes":
        rows = [{"prompt": x} for x in job.conversations]
        task = tasks.TextTask(rows, [checksum], tools=[add], max_turns=TURNS)
    return methods.grpo(kl_coef=0.04 if job.kl else 0, kl_estimator=job.kl or "k3"), task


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
        job.lines[-1] |= {ours: metrics.get(name, 0) for ours, name in _METRICS.items()}
        job.lines[-1] |= {name: x for name, x in metrics.items() if "usage/" in name}
        job.result["device"] = _peak_bytes()
        job.end_step()
        if step < job.steps:
            job.begin_step()
        elif job.trace:
            job.lines.append({"reward": 0.0})  # which has no "step", and so is not counted
            session = tracing.start()

    jax.monitoring.register_event_duration_secs_listener(compiled)
    policy = _policy(job)
    if job.stop_ids or not job.stops:
        ids = np.linspace(0, policy.config.vocab_size - 1, job.stop_ids, dtype=int)
        policy = policy.replace(stop_ids=tuple(ids.tolist()))
    (method, task), teacher = _method_and_task(job), None
    if job.teacher:
        teacher = jaxrl_llm.policies.language_model(job.teacher, dtype=job.dtype)
        teacher = teacher.replace(stop_ids=policy.stop_ids)
    job.save(platform=jax.default_backend(), xla_flags=os.environ.get("XLA_FLAGS", ""))
    job.begin_step()
    jaxrl_llm.train(
        method,
        policy,
        task,
        teacher=teacher,
        lr=LR,
        max_grad_norm=MAX_GRAD_NORM,
        steps=job.steps + bool(job.trace),
        prompts=len(job.prompts),
        micro_batch=job.micro_batch,
        sample_batch=job.sample_batch,
        mesh={"data": 1},
        donate=True,
        callbacks=[timed],
        **({"group": job.group} if task.rewards else {}),
    )
    return _peak_bytes()


def generate(job: Job) -> None:
    """Answer the prompts all at once, one by one, or as the turns of a conversation."""
    policy = _policy(job, temperature=job.temperature or 1.0)
    for step, line in enumerate(job.each_step()):
        # A chat keeps its seed, so that later steps meet only lengths that are compiled already.
        options = {"greedy": not job.temperature, "seed": 0 if job.kind == "chat" else step}
        if job.kind == "chat":
            history = []
            for asked in job.conversations:
                ((reply,),) = policy.generate([history + asked], **options)
                history += [*asked, {"role": "assistant", "content": reply}]
            texts = [x["content"] for x in history[1::2]]
        else:
            calls = [job.prompts] if job.kind == "generate" else [[x] for x in job.prompts]
            texts = [x for call in calls for (x,) in policy.generate(call, chat=False, **options)]
        job.end_step()
        line["length"] = statistics.mean(len(policy.tokenizer.ids(x)) for x in texts)


def evaluate(job: Job) -> None:
    policy = _policy(job)
    for line in job.each_step():
        result = jaxrl_llm.evaluate(policy, jaxrl_llm.tasks.from_file(job.data), progress=False)
        job.end_step()
        lengths = [len(policy.tokenizer.ids(x["completion"])) for x in result.rows]
        line |= {"length": statistics.mean(lengths), "accuracy": result.accuracy}


def export(job: Job) -> None:
    policy = jax.block_until_ready(_policy(job).trainable())
    for _ in job.each_step():
        with tempfile.TemporaryDirectory() as out:
            policy.export(out)
            job.end_step()


def load(job: Job) -> None:
    """All that `train` does to the data before its first step."""
    from jaxrl_llm.policies.loading import without_weights
    from jaxrl_llm.tasks import encoded, given, limits

    unfitted = without_weights(job.model, None, None, True)
    for _ in job.each_step():
        task = jaxrl_llm.tasks.from_file(job.data)
        paired = "chosen" in task.rows[0]
        policy = limits.fitted(unfitted, task, given=not task.rewards, paired=paired)
        if task.rewards:
            encoded.Encoded(task, task.rows, policy)
        else:
            given.Given(task, task.rows, policy, paired)
        task.describe()
        job.end_step()


def grade(job: Job) -> None:
    rows = job.rows()
    columns = [[x[name] for x in rows] for name in ("prompt", "completion", "answer")]
    for line in job.each_step():
        line["accuracy"] = statistics.mean(jaxrl_llm.rewards.math(*columns))
        job.end_step()


_OTHERS = dict.fromkeys(("generate", "generate-one", "chat"), generate)
_OTHERS |= {"eval": evaluate, "export": export, "load": load, "grade": grade}

if __name__ == "__main__":
    serve(lambda job: _OTHERS.get(job.kind, train)(job))
