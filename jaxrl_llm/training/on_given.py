"""The driver for a text task's own responses, which are read where others are sampled."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxrl_llm.method import Method
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.tasks.given import Given
from jaxrl_llm.training import collect, pairs, stopping
from jaxrl_llm.training.batches import Batch
from jaxrl_llm.training.collect import Pool
from jaxrl_llm.training.on_host import HostDriver, Logs
from jaxrl_llm.training.progress import Stopwatch
from jaxrl_llm.training.reference import logp_of
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import State


def _fit(
    method: Method, policy: Policy, params: Any, rollout: Rollout, *, settings: Settings
) -> dict[str, Array]:
    fixed = {"rewards": rollout.rewards[..., 0]}
    if method.loss._pairwise and method._needs("ref_logp"):
        fixed["ref_logp"] = logp_of(policy, rollout, settings)
    logp = logp_of(policy.replace(params=params), rollout, settings)
    name, values = pairs.fit(method, logp, Batch(rollout, fixed))
    return {name: values.ravel()}


@dataclasses.dataclass
class GivenDriver(HostDriver):
    data: Given
    held_out_data: Given | None

    @property
    def repeats_responses(self) -> bool:
        return True

    def _collect(self, state: State, watch: Stopwatch) -> tuple[Pool, dict[str, Any], Logs]:
        return self._pool(collect.given, self.data.rollout(self._ids(state, 0))), {}, {}

    def held_out(self, state: State, samples: int = 0) -> dict[str, Any] | None:
        """How well the policy fits the held-out responses, as `pairs.fit` measures it."""
        if (data := self.held_out_data) is None:
            return None
        batch, parts = self.compiler.settings.prompts, []
        order = np.argsort([len(x) for x in data.tokens], kind="stable")
        for start in range(0, data.size, batch):
            stopping.check()
            ids = order[np.minimum(start + np.arange(batch), data.size - 1)]
            rollout = data.rollout(np.broadcast_to(ids, (*state.step.shape, batch)))
            shape = f"{rollout.prompts.tokens.shape[-1]} + {rollout.tokens.shape[-1]} tokens"
            ((name, values),) = self._run(
                f"the held-out pass for {shape}", _fit, state.params, rollout
            ).items()
            parts.append(values)
        scores = np.concatenate(parts, -1)[..., np.argsort(order)]
        mean = scores.mean(-1).tolist()
        return {"reward": mean, name: mean, "problems": data.size, "examples": []}
