"""What sampling ahead gains: a lag beside a slow reward, and carrying over beside long tails.

python experiments/speed/ahead_time.py lag
python experiments/speed/ahead_time.py carry
python experiments/speed/ahead_time.py carry --carry 0

Only public names are used, so PYTHONPATH may name an earlier checkout.
"""

import resource
import time
from typing import Any, Literal

import numpy as np
import tyro

from jaxrl_llm import data, policies, tasks, train

_GRPO = {"group": 8, "kl_coef": 0, "mesh": {"data": 1}, "progress": False}
_GSM8K = "openai/gsm8k"
_WORDS = ["river", "stone", "cloud", "green", "seven", "table", "light", "horse"]


def _checksum(completion_ids: list[list[int]]) -> list[float]:
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def _with_lag(model: str, tokens: int, steps: int) -> None:
    """The reward waits, as one at an endpoint does, for as long as the rest of a step takes."""
    policy = policies.language_model(model, max_new_tokens=tokens).replace(stop_ids=())
    rows = [{"prompt": " ".join([word] * tokens)} for word in _WORDS]

    def step_seconds(wait: float, lag: int) -> float:
        def checksum(completion_ids: list[list[int]]) -> list[float]:
            time.sleep(wait)
            return _checksum(completion_ids)

        task = tasks.TextTask(rows, [checksum])
        run = train("grpo", policy, task, steps=steps + 2, prompts=2, lag=lag, **_GRPO)
        # The first step also fills the queue, and the last has no next batch to draw.
        timed = run.metrics["step_seconds"][1:-1]
        print(f"A reward of {wait:.2f} s, lag {lag}: {np.round(timed, 2)} s a step", flush=True)
        return float(np.median(timed))

    wait = step_seconds(0, lag=0)
    print(f"lag=1 is {step_seconds(wait, lag=0) / step_seconds(wait, lag=1):.2f} times as fast")


def _with_carry(
    model: str, gsm8k: str, chat: bool, tokens: int, steps: int, carry: int, sample_batch: int
) -> None:
    """The rate is 0, so the weights stay as they are and every run has the same lengths."""
    policy = policies.language_model(model, max_new_tokens=tokens, max_prompt_tokens=256)
    rows = data.load(gsm8k, config="main" if gsm8k == _GSM8K else None).rows[:256]
    task = tasks.TextTask(rows, [_checksum], chat=chat)
    sizes: dict[str, Any] = {"prompts": 4, "sample_batch": sample_batch, "carry": carry}
    run = train("grpo", policy, task, steps=steps + 1, lr=0.0, donate=True, **sizes, **_GRPO)
    timed: dict[str, Any] = {name: x[1:] for name, x in run.metrics.items()}
    drawn = timed["generated_tokens"]
    if carry:  # a step trains on some tokens that earlier ones drew, and leaves others
        drawn = drawn + np.diff(run.metrics["carried_tokens"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"carry={carry}: {drawn.sum() / timed['sample_seconds'].sum():.0f} tokens a second, from "
        f"{drawn} in {np.round(timed['sample_seconds'], 1)} s. Mean length "
        f"{timed['length'].mean():.0f}, longest {timed['length_max'].max():.0f}. "
        f"Peak memory {peak / 1e9:.1f} GB."
    )


def main(
    what: tyro.conf.Positional[Literal["lag", "carry"]],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    gsm8k: str = _GSM8K,
    chat: bool = True,
    tokens: int | None = None,
    steps: int = 4,
    carry: int = 16,
    sample_batch: int = 4,
) -> None:
    """Time GRPO with groups of 8.

    Args:
        what: The setting to measure.
        model: A Hub id or a folder.
        gsm8k: The questions to answer, for carry: a Hub id or a file.
        chat: Without the chat template most responses are short, and a few reach the limit.
        tokens: The longest response: by default 32 for lag, and 768 for carry.
        steps: How many to time, after one that compiles.
        carry: The groups to carry over, beside a step's 4. With 0, sampling is on-policy.
        sample_batch: The groups that the cache has room for at full length.
    """
    if what == "lag":
        _with_lag(model, tokens or 32, steps)
    else:
        _with_carry(model, gsm8k, chat, tokens or 768, steps, carry, sample_batch)


if __name__ == "__main__":
    tyro.cli(main)
