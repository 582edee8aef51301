"""What sampling ahead gains: a lag beside a slow reward, and carrying over beside long tails.

python experiments/speed/ahead_time.py lag
python experiments/speed/ahead_time.py carry
python experiments/speed/ahead_time.py carry --no-chat
"""

import time
from typing import Any, Literal

import numpy as np
import tyro
import workloads

from jaxrl_llm import policies, tasks, train

_GRPO = {"group": 8, "kl_coef": 0, "mesh": {"data": 1}, "progress": False}


def _with_lag(model: str, tokens: int, steps: int) -> None:
    """The reward waits, as one at an endpoint does, for as long as the rest of a step takes."""
    policy = policies.language_model(model, max_new_tokens=tokens).replace(stop_ids=())
    rows = [{"prompt": " ".join([word] * tokens)} for word in workloads.WORDS]

    def step_seconds(wait: float, lag: int) -> float:
        def checksum(completion_ids: list[list[int]]) -> list[float]:
            time.sleep(wait)
            return [sum(ids) % 97 / 97 for ids in completion_ids]

        task = tasks.TextTask(rows, [checksum])
        run = train("grpo", policy, task, steps=steps + 2, prompts=2, lag=lag, **_GRPO)
        # The first step also fills the queue, and the last has no next batch to draw.
        timed = run.metrics["step_seconds"][1:-1]
        print(f"A reward of {wait:.2f} s, lag {lag}: {np.round(timed, 2)} s a step", flush=True)
        return float(np.median(timed))

    wait = step_seconds(0, lag=0)
    print(f"lag=1 is {step_seconds(wait, lag=0) / step_seconds(wait, lag=1):.2f} times as fast")


def _with_carry(model: str, gsm8k: str, chat: bool, tokens: int, steps: int, most: int) -> None:
    """Every group is tied, so the weights stay as they are and both runs have the same lengths."""
    policy = policies.language_model(model, max_new_tokens=tokens, max_prompt_tokens=256)
    rows, rates = workloads.gsm8k_rows(gsm8k)[:256], []
    task = tasks.TextTask(rows, [lambda completions: [0.0] * len(completions)], chat=chat)
    for carry in (0, most):
        sizes: dict[str, Any] = {"prompts": 4, "sample_batch": 4, "carry": carry}
        run = train("grpo", policy, task, steps=steps + 1, **sizes, **_GRPO)
        timed: dict[str, Any] = {name: x[1:] for name, x in run.metrics.items()}
        drawn = timed["generated_tokens"]
        if carry:  # a step trains on some tokens that earlier ones drew, and leaves others
            drawn = drawn + np.diff(run.metrics["carried_tokens"])
        rates.append(drawn.sum() / timed["sample_seconds"].sum())
        print(
            f"carry={carry}: {rates[-1]:.0f} tokens a second, from {drawn} in "
            f"{np.round(timed['sample_seconds'], 1)} s. Mean length {timed['length'].mean():.0f}, "
            f"longest {timed['length_max'].max():.0f}",
            flush=True,
        )
    print(f"Carrying over samples {rates[1] / rates[0]:.2f} times as many tokens a second")


def main(
    what: tyro.conf.Positional[Literal["lag", "carry"]],
    model: str = workloads.SMOL,
    gsm8k: str = "openai/gsm8k",
    chat: bool = True,
    tokens: int | None = None,
    steps: int = 4,
    carry: int = 16,
) -> None:
    """Time GRPO with groups of 8.

    Args:
        what: The setting to measure.
        model: A Hub id or a folder.
        gsm8k: The questions to answer, for carry: a Hub id or a file.
        chat: Without the chat template most responses are short, and a few reach the limit.
        tokens: The longest response: by default 32 for lag, and 768 for carry.
        steps: How many to time, after one that compiles.
        carry: The groups to carry over, beside a step's 4.
    """
    if what == "lag":
        _with_lag(model, tokens or 32, steps)
    else:
        _with_carry(model, gsm8k, chat, tokens or 768, steps, carry)


if __name__ == "__main__":
    tyro.cli(main)
