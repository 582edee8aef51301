"""The checks of `accelerator.py` that need the device. Each runs in a process of its own.

python experiments/device_checks.py NAME FOLDER writes its findings to FOLDER/NAME.json.
"""

import contextlib
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import workloads

import jaxrl_llm
from jaxrl_llm.models import Config
from jaxrl_llm.models.kernels import interpreter, trials

Findings = dict[str, Any]


def kernels(folder: Path) -> Findings:
    """Each kernel's error at Qwen3-30B-A3B's sizes. A CPU interprets them, at small ones."""
    backend = jax.default_backend()
    sizes = {"width": 2048, "mlp_width": 768, "heads": 32, "kv_heads": 4}
    if backend == "cpu":
        sizes = {"width": 64, "mlp_width": 32, "heads": 2, "kv_heads": 1}
    config = Config(vocab_size=1, layers=1, head_dim=128, context=1, **sizes)
    errors: dict[str, float | str] = {}
    for platform in ("gpu", "tpu") if backend == "cpu" else (backend,):
        for trial in (trials.packed_attention, trials.decoding_attention, trials.expert_products):
            if (backend, platform, trial) == ("cpu", "gpu", trials.packed_attention):
                continue  # cuDNN has no interpreter
            name = f"{platform} {trial.__name__}"
            if not trials.is_in_this_jax(trial, platform):
                if backend != "cpu":
                    errors[name] = "needs a JAX below 0.12"
                continue
            try:
                with interpreter.interpreted() if backend == "cpu" else contextlib.nullcontext():
                    errors[name] = trial(platform, config, jnp.bfloat16)
            except Exception as failure:  # the other kernels are still worth trying
                errors[name] = f"{type(failure).__name__}: {failure!s:.2000}"
    passed = all(isinstance(x, float) and x <= trials.TOLERANCE for x in errors.values())
    return {"passed": passed, "interpreted": backend == "cpu", "errors": errors}


def _train(folder: Path, steps: int, out: Path | None = None) -> jaxrl_llm.Run:
    """A small random model is rewarded for the tokens in one quarter of its vocabulary."""
    model = workloads.model_folder("small-shape", folder)
    policy = jaxrl_llm.policies.language_model(model, max_new_tokens=20, dtype="bfloat16")

    def low(completion_ids: list[list[int]]) -> list[float]:
        return [sum(64 <= token < 128 for token in ids) / 20 for ids in completion_ids]

    task = jaxrl_llm.tasks.TextTask([{"prompt": "ab c" * n} for n in range(1, 9)], [low])
    settings = {"prompts": 4, "group": 8, "sample_batch": 2, "lr": 3e-3, "kl_coef": 0}
    return jaxrl_llm.train(
        "grpo", policy, task, steps=steps, out=out, mesh={"data": 1}, progress=False, **settings
    )


def learning(folder: Path) -> Findings:
    """The reward must double, and the update's log-probs must be the sampler's."""
    run = _train(folder, 25)
    first, last = (float(x.mean()) for x in (run.metrics["reward"][:3], run.metrics["reward"][-3:]))
    gap = float(np.abs(run.metrics["kl_sampler"]).max())
    found = {"first_reward": first, "last_reward": last, "kl_sampler": gap}
    return {"passed": last > 2 * first and gap < 0.01, "kernels": run.policy.attention, **found}


def resume(folder: Path) -> Findings:
    """Four steps at once, against two and then two more from the checkpoint."""
    whole = _train(folder, 4).policy.params
    half = jax.device_get(_train(folder, 2, folder / "run").policy.params)
    resumed = _train(folder, 4, folder / "run").policy.params

    def distance(params: Any) -> float:
        gaps = jax.tree.map(lambda x, y: np.abs(x - y).max(), *jax.device_get((params, whole)))
        return float(np.max(jax.tree.leaves(gaps)))

    found = {"largest_difference": distance(resumed), "moved_since_checkpoint": distance(half)}
    return {"passed": distance(resumed) == 0 < distance(half), **found}


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    with warnings.catch_warnings(record=True) as caught:
        found = {"kernels": kernels, "learning": learning, "resume": resume}[name](folder)
    if replaced := [str(x.message) for x in caught if "kernel for" in str(x.message)]:
        found |= {"passed": False, "replaced": replaced}
    found |= {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    (folder / f"{name}.json").write_text(json.dumps(found))
