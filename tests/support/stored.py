"""The work whose folders are kept in `format_N/`. Run this in a new such folder to write them.

A folder that a release wrote is never written again.
"""

import json
from pathlib import Path

import jax
import numpy as np
import tiny

from jaxrl_llm import evaluate, policies, sweep, tasks, train

RUNS = {"dcpo": {"group": 4}, "bpco": {"group": 1}, "dpo": {"group": 2}}
QUIET = {"lr": 0.01, "prompts": 2, "progress": False}
PROBE = tiny.prompts([5, 80, 256, 17])


def checksum(completions):
    return [sum(map(ord, text)) % 7 / 6 for text in completions]


def policy(**options):
    """Named by a relative path, so that the folders can be used from anywhere."""
    loaded = policies.language_model("model", max_new_tokens=4, dtype="float32", **options)
    return loaded.replace(name="model", base_name="model")


def task():
    return tasks.TextTask([{"prompt": x} for x in "ABC"], [checksum], held_out=[{"prompt": "D"}])


def run(method, steps, out=None):
    """DCPO has a history, BPCO a critic on LoRA adapters, and DPO cached reference scores."""
    pairs = [{"prompt": x, "chosen": "yes", "rejected": "no"} for x in "ABC"]
    start = policy(lora_rank=2) if method == "bpco" else policy()
    data = tasks.TextTask(pairs) if method == "dpo" else task()
    options = RUNS[method] | QUIET | {"minibatches": 1, "mesh": tiny.ONE}
    return train(method, start, data, steps=steps, out=out or method, **options)


def swept(steps):
    small, grid = tasks.questions(4, held_out=0), {"eps_high": [0.1, 0.3]}
    options = QUIET | {"grid": grid, "seeds": 2, "max_lanes": 4}
    return sweep("grpo", small.policy(), small, steps=steps, out="sweep", **options)


def lanes(steps):
    """A text task's sweep, whose lanes are runs from format 2 on."""
    options = QUIET | {"group": 2, "seeds": 2, "max_lanes": 2, "eval_every": 1, "out": "lanes"}
    return sweep("rloo", policy(lora_rank=2), task(), steps=steps, **options)


def logits(model):
    from jaxrl_llm.models import Decoder
    from jaxrl_llm.policies import running

    return np.asarray(Decoder(model.config).apply(running.network(model).variables, PROBE.tokens))[
        0, -1, :8
    ]


if __name__ == "__main__":
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    tiny.save_model("model", "qwen2", num_attention_heads=2, num_key_value_heads=1, **sizes)
    tiny.save_tokenizer("model")
    wanted = {method: logits(run(method, 2).policy).tolist() for method in RUNS}
    wanted["sweep"] = jax.device_get(swept(2).metrics["reward"].values).tolist()
    wanted["lane"] = logits(lanes(2).policy(seed=1)).tolist()
    wanted["evaluation"] = (
        evaluate(policy(), task(), samples=2, out="evaluation").scores["avg@2"].mean
    )
    Path("expected.json").write_text(json.dumps(wanted) + "\n")
    for marker in Path().rglob("commit_success.txt"):  # orbax notes the absolute path in these
        marker.write_text("\n")
