"""Score a policy's greedy responses to prompts that it is never trained on."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrl_llm import advantages
from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.tasks import TextTask
from jaxrl_llm.tasks.encoded import Encoded, grade, mean_score
from jaxrl_llm.training.compiler import Compiler
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import State


def examples(
    task: TextTask, responses: dict[str, list[Any]], rewards: np.ndarray, count: int
) -> list[dict[str, Any]]:
    """The first `count` decoded responses with their rewards, for people to read."""
    return [
        {
            "prompt": responses["prompts"][i],
            "completion": responses["completions"][i],
            "finished": responses["finished"][i],
            "rewards": dict(zip(task.reward_names, scores.tolist(), strict=True)),
        }
        for i, scores in enumerate(rewards.reshape(-1, rewards.shape[-1])[:count])
    ]


def _greedy(
    method: Method, policy: Policy, params: Any, prompts: Prompts, *, settings: Settings
) -> Rollout:
    current = policy.replace(params=params)
    return current.sample(settings.by_prompt(prompts), jax.random.key(0), 1, greedy=True)


def evaluate(compiler: Compiler, policy: Policy, state: State, data: Encoded) -> dict[str, Any]:
    """The mean reward, which is also called accuracy if every reward is 0 or 1."""
    settings, lanes = compiler.settings, state.step.shape
    batch, totals = settings.prompts * settings.group, []
    shown: list[dict[str, Any]] = []
    for start in range(0, data.size, batch):
        ids = np.minimum(start + np.arange(batch), data.size - 1)
        prompts = data.prompts(np.broadcast_to(ids, (*lanes, batch)), at_least=data.longest)
        function = partial(_greedy, settings=settings)
        rollout = compiler("the held-out sampler", function, policy, state.params, prompts)
        real = (*(slice(None) for _ in lanes), slice(data.size - start))
        rollout = jax.tree.map(lambda x, real=real: np.asarray(x)[real], rollout)
        responses = data.decode(rollout)
        rewards = grade(data.task.rewards, responses, rollout.finished.shape)
        shown = shown or examples(data.task, responses, rewards, 3)
        flat = rewards.reshape(-1, 1, rewards.shape[-1])
        totals.append(np.reshape(advantages.total(flat), (*lanes, -1)))
    total = np.concatenate(totals, -1)
    known = ~np.isnan(total)
    mean = mean_score(total, -1).tolist()
    binary = len(data.task.rewards) == 1 and np.isin(total[known], (0, 1)).all()
    scores = {"reward": mean, "accuracy": mean} if binary else {"reward": mean}
    return {**scores, "problems": int(known.sum(-1).min()), "examples": shown}
