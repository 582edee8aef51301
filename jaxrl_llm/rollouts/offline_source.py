"""Rollouts that come with the data: preference pairs, or responses to imitate."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.hosts import stopping
from jaxrl_llm.rewards.grading import Grader
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.rollouts import held_out, padding
from jaxrl_llm.rollouts.collect import chosen_rows, selected
from jaxrl_llm.rollouts.source import RolloutSource, Segment, check_range
from jaxrl_llm.rollouts.timing import Stopwatch
from jaxrl_llm.rollouts.updating import Updater
from jaxrl_llm.step import pairs
from jaxrl_llm.step.inputs import logp_of, reference_of
from jaxrl_llm.step.micro_batches import Batch
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State
from jaxrl_llm.tasks.given import Given
from jaxrl_llm.tasks.privileged import Privileged


def _fit(setup: Setup, state: State, rollout: Rollout) -> dict[str, Array]:
    inputs = {"rewards": rollout.rewards[..., 0]}
    if setup.needs.pairs and "ref_logp" in setup.needs.inputs:
        inputs["ref_logp"] = logp_of(reference_of(setup, state), rollout, setup.sizes)
    logp = logp_of(setup.policy.replace(params=state.params), rollout, setup.sizes)
    name, values = pairs.fit(setup, logp, Batch(rollout, inputs))
    return {name: values.ravel()}


@dataclasses.dataclass
class OfflineSource(RolloutSource):
    data: Given
    held_out_data: Given | None
    informed: Mapping[str, Privileged]

    def widest_prompts(self) -> Prompts:
        return self.data.prompts(np.zeros(self.setup.needs.prompts, int), self.data.longest)

    def load_rewards(self, mesh: Mesh | None) -> None:
        Grader(self.data.task.rewards, self.data.task.monitors).load(mesh)

    def advance(self, state: State, at_most: int) -> Segment:
        compiler, data, watch = self.compiler, self.data, Stopwatch(self.compiler.progress)
        rollout = data.rollout(chosen_rows(compiler, state, 0), padding.is_free(data))
        experience = selected(compiler, data, rollout)
        check_range(compiler, experience.lowest, experience.highest)
        state, metrics, *_ = Updater(compiler, data, self.informed).learn(state, experience, watch)
        return Segment.of_one_step(state, jax.device_get(metrics), {}, watch)

    def held_out(self, state: State, samples: int = 0) -> list[dict[str, Any]]:
        """How well the policy fits the held-out responses, as `pairs.fit` measures it."""
        if (data := self.held_out_data) is None:
            return []
        batch, parts = self.setup.method.prompts, []
        order = np.argsort([len(x) for x in data.tokens], kind="stable")
        for start in range(0, data.size, batch):
            stopping.check()
            ids = order[np.minimum(start + np.arange(batch), data.size - 1)]
            ids = np.broadcast_to(ids, (*state.step.shape, batch))
            rollout = data.rollout(ids, padding.is_free(data))
            shape = f"{rollout.prompts.tokens.shape[-1]} + {rollout.tokens.shape[-1]} tokens"
            fitted = self.compiler(f"the held-out pass for {shape}", _fit, state, rollout)
            ((name, values),) = fitted.items()
            parts.append(values)
        scores = np.concatenate(parts, -1)[..., np.argsort(order)]
        results = []
        for fits in scores.reshape(-1, data.size):
            mean = fits.mean().item()
            result = {"reward": mean, name: mean, "problems": data.size, "examples": []}
            results.append(result | held_out.fit_by_source(data, fits))
        return results
