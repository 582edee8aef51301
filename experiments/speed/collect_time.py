"""Time a step whose batch a `collect` makes, beside a plain step that samples as much."""

import jax.numpy as jnp
import numpy as np
import tyro

from jaxrl_llm import Method, advantages, join, losses, policies, tasks, train

THINGS = ("a fox", "a ship", "a clock", "a storm", "a baker", "a bridge", "a robot", "a river")


def nothing(completions: list[str]) -> list[float]:
    """Every group is tied, so the update does no work and the time is the batch's."""
    return [0.0] * len(completions)


def plain(engine, prompts):
    return engine.sample(prompts)


def a_quarter(engine, prompts):
    return engine.sample(prompts, where=jnp.arange(8)[None] < 2)


def with_given(engine, prompts, solution):
    return join(engine.sample(prompts, 7), engine.given(prompts, solution))


def last_quarter(engine, prompts, solution, max_length):
    return engine.sample(prompts, prefixes=solution[:, : 3 * max_length // 4])


CASES = {
    "groups of 8": {},
    "the same from collect": {"collect": plain},
    "groups of 2": {"group": 2},
    "2 of 8 places used": {"collect": a_quarter},
    "7 sampled and 1 given": {"collect": with_given},
    "8 continuations of the last quarter": {"collect": last_quarter},
}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", length: int = 64, steps: int = 3):
    policy = policies.language_model(model, max_new_tokens=length).replace(stop_ids=())
    rows = [
        {"prompt": f"Write a story about {x}.", "solution": f"Once there was {x}. " * length}
        for x in THINGS
    ]
    task, method = (
        tasks.TextTask(rows, [nothing], chat=True),
        Method(advantages.grpo, losses.clipped()),
    )
    for name, settings in CASES.items():
        options = {"steps": steps + 1, "prompts": 8, "progress": False} | settings
        logged = train(method, policy, task, **options).metrics
        seconds, tokens = np.median(logged["step_seconds"][1:]), logged["generated_tokens"][-1]
        print(f"{name:36} {seconds:7.3f} s a step, for {tokens:5.0f} sampled tokens", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
