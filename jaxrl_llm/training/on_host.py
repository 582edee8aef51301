"""The driver for text tasks: sample on the device, grade in Python, update on the device."""

import collections
import dataclasses
import functools
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrl_llm.rewards.calling import names_of
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.tasks import TextTask
from jaxrl_llm.tasks.encoded import Encoded, bucket, grade, mean_score
from jaxrl_llm.training import collect, held_out, step
from jaxrl_llm.training.collect import Pool
from jaxrl_llm.training.driver import Driver, Segment
from jaxrl_llm.training.state import State


@functools.lru_cache(maxsize=256)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size).astype(np.int32)


def _ids_at(seed: Any, places: np.ndarray, size: int) -> np.ndarray:
    """The prompts at `places` in an endless series of shuffled epochs."""
    lookup = np.vectorize(lambda s, place: _epoch_order(s, place // size, size)[place % size])
    return np.asarray(lookup(np.asarray(seed)[..., None], places))


@dataclasses.dataclass
class HostDriver(Driver):
    task: TextTask
    data: Encoded
    held_out_data: Encoded | None

    @property
    def size(self) -> int:
        return self.data.size

    def widest_prompts(self) -> Prompts:
        return self.data.prompts(np.zeros(self.compiler.settings.prompts, int), self.data.longest)

    def _sample(self, state: State, attempt: int) -> Rollout:
        settings = self.compiler.settings
        places = attempt * settings.prompts + np.arange(settings.prompts)
        ids = _ids_at(state.seed, np.asarray(state.position)[..., None] + places, self.size)
        prompts = self.data.prompts(ids)
        name = f"the sampler for prompts of {prompts.tokens.shape[-1]} tokens"
        function = partial(collect.sample, settings=settings)
        attempts = np.full(state.step.shape, attempt, np.int32)
        rollout: Rollout = self.compiler(name, function, self.policy, state, prompts, attempts)
        return jax.device_get(rollout)

    def _pool(self, graded: Rollout, earlier: Pool | None) -> Pool:
        """Pool without the prompts' tokens, whose padding differs from round to round."""
        bare: Any = graded._replace(prompts=Prompts(graded.prompts.ids, None, None))  # type: ignore[arg-type]
        function = partial(collect.pool, settings=self.compiler.settings)
        pool: Pool = self.compiler(
            "_pool", lambda method, _, *args: function(method, *args), None, bare, earlier
        )
        return jax.device_get(pool)

    def _update(self, state: State, pool: Pool) -> tuple[State, step.Metrics]:
        """Update on a rollout cut down to a bucket that holds its longest response."""
        rollout = pool.rollout
        length = bucket(int(rollout.mask.sum(-1).max()), self.policy.max_new_tokens)
        rollout = rollout._replace(
            prompts=self.data.prompts(np.asarray(rollout.prompts.ids)),
            **{name: getattr(rollout, name)[..., :length] for name in ("tokens", "mask", "logp")},
        )
        name = f"the update for {rollout.prompts.tokens.shape[-1]} + {length} tokens"
        function = partial(step.update, settings=self.compiler.settings)
        pool = pool._replace(rollout=rollout)
        state, metrics = self.compiler(name, function, self.policy, state, pool, donate=True)
        return state, jax.device_get(metrics)

    def advance(self, state: State, at_most: int) -> Segment:
        seconds: dict[str, float] = collections.defaultdict(float)
        start = self.progress.clock()

        def lap(name: str) -> None:
            seconds[name] += self.progress.clock() - start - sum(seconds.values())

        pool, group, extra = None, self.compiler.settings.group, {}
        for attempt in range(self.compiler.method.sampling_rounds):
            rollout = self._sample(state, attempt)
            lap("sample_seconds")
            responses = self.data.decode(rollout)
            rewards = grade(self.task.rewards, responses, rollout.finished.shape)
            if attempt == 0:
                samples = held_out.examples(self.task, responses, rewards, group)
                watched = grade(self.task.monitors, responses, rollout.finished.shape)
                means = np.moveaxis(mean_score(watched[..., :group, :], (-3, -2)), -1, 0)
                names = (f"monitor/{name}" for name in names_of(self.task.monitors))
                extra = dict(zip(names, means, strict=True))
            pool = self._pool(rollout._replace(rewards=rewards), pool)
            lap("reward_seconds")
            if pool.kept.all():
                break
        assert pool is not None
        self.compiler.check_rewards(pool.lowest, pool.highest)
        state, metrics = self._update(state, pool)
        lap("update_seconds")
        timing = {**seconds, "step_seconds": sum(seconds.values())}
        shaped = {
            name: np.broadcast_to(value, state.step.shape)[..., None]
            for name, value in {**metrics, **extra, **timing}.items()
        }
        return Segment(state, shaped, samples)

    def held_out(self, state: State) -> dict[str, Any] | None:
        if self.held_out_data is None:
            return None
        return held_out.evaluate(self.compiler, self.policy, state, self.held_out_data)
