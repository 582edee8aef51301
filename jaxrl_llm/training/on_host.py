"""The driver for text tasks: sample on the device, grade in Python, update on the device."""

import dataclasses
import functools
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrl_llm.rewards.calling import names_of
from jaxrl_llm.rewards.grading import grade, mean_score
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.tasks import TextTask
from jaxrl_llm.tasks.encoded import Encoded, bucket
from jaxrl_llm.tasks.privileged import Privileged
from jaxrl_llm.training import collect, critic, held_out, hosts, pairs, reference, step, stopping
from jaxrl_llm.training.collect import Pool
from jaxrl_llm.training.driver import Driver, Segment
from jaxrl_llm.training.progress import Stopwatch
from jaxrl_llm.training.state import State

Logs = dict[str, list[dict[str, Any]]]


@functools.lru_cache(maxsize=256)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size).astype(np.int32)


@dataclasses.dataclass
class HostDriver(Driver):
    task: TextTask
    data: Encoded
    held_out_data: Encoded | None
    privileged: Privileged | None = None

    @property
    def size(self) -> int:
        return self.data.size

    def _ids(self, state: State, attempt: int) -> np.ndarray:
        """The next prompts in an endless series of shuffled epochs."""
        count, size = self.compiler.settings.prompts, self.size
        places = np.asarray(state.position)[..., None] + attempt * count + np.arange(count)
        lookup = np.vectorize(lambda seed, at: _epoch_order(seed, at // size, size)[at % size])
        return np.asarray(lookup(np.asarray(state.seed)[..., None], places))

    def _prompts(self, ids: np.ndarray, at_least: int = 1) -> Prompts:
        if len(self.data.tokens) > self.size:  # each comes again with an empty trace
            ids = np.concatenate([ids, ids + self.size], -1)
        return self.data.prompts(ids, at_least)

    def widest_prompts(self) -> Prompts:
        return self._prompts(np.zeros(self.compiler.settings.prompts, int), self.data.longest)

    def _run(self, name: str, function: Any, *args: Any, donate: bool = False) -> Any:
        bound = partial(function, settings=self.compiler.settings)
        return self.compiler(name, bound, self.policy, *args, donate=donate)

    def _sample(self, state: State, attempt: int) -> Rollout:
        prompts = self._prompts(self._ids(state, attempt))
        name = f"the sampler for prompts of {prompts.tokens.shape[-1]} tokens"
        attempts = np.full(state.step.shape, attempt, np.int32)
        rollout: Rollout = jax.device_get(self._run(name, collect.sample, state, prompts, attempts))
        return rollout

    def _pool(self, function: Any, graded: Rollout, *earlier: Pool | None) -> Pool:
        """Pool without the prompts' tokens, whose padding differs from round to round."""
        bare = graded._replace(prompts=Prompts(graded.prompts.ids, None, None))  # type: ignore[arg-type]
        pooling = lambda method, _, *args: function(method, *args)  # noqa: E731
        pool: Pool = jax.device_get(
            self.compiler(f"_{function.__name__}", pooling, None, bare, *earlier)
        )
        return pool

    def _grade(
        self, rollout: Rollout, step: int, noted: dict[str, Any], watched: bool
    ) -> tuple[Rollout, list[dict[str, Any]]]:
        """The graded rollout and its first group's text. Each host grades its own share.

        What the rewards log goes to `noted`, and if `watched` so do the monitors' means.
        """
        method, own = self.compiler.method, hosts.share(rollout)
        with hosts.together():
            own = own._replace(trace_lengths=self.data.trace_lengths(own))
            responses = self.data.decode(own, answers_only=method.loss._pairwise)
            log: dict[str, Any] = {}
            functions = (*self.task.rewards, *(self.task.monitors if watched else ()))
            scores = grade(functions, responses, own.finished.shape, log, step, self.steps)
        count = len(self.task.rewards)
        samples = held_out.examples(self.task, responses, scores[..., :count], method.group)
        for name in [name for name in log if name.startswith("extra/")]:
            for sample, value in zip(samples, log.pop(name), strict=False):
                sample.setdefault(name.removeprefix("extra/"), value)
        for name, value in (item for each in hosts.gather(log) for item in each.items()):
            noted.setdefault(f"rewards/{name}", []).append(value)
        scores, traces = hosts.joined((scores, own.trace_lengths))
        means = np.moveaxis(mean_score(scores[..., : method.group, count:], (-3, -2)), -1, 0)
        for name, mean in zip(names_of(functions[count:]), means, strict=True):
            noted[f"monitor/{name}"] = [mean]
        return rollout._replace(rewards=scores[..., :count], trace_lengths=traces), samples

    def _collect(self, state: State, watch: Stopwatch) -> tuple[Pool, dict[str, Any], Logs]:
        """A step's groups, with the metrics and the lines of text that the host has for them."""
        method, pool, noted, logs = self.compiler.method, None, dict[str, Any](), Logs()
        for attempt in range(method.sampling_rounds):
            rollout = self._sample(state, attempt)
            watch.lap("sample_seconds")
            stopping.check()
            graded, samples = self._grade(rollout, int(np.max(state.step)), noted, attempt == 0)
            logs.setdefault("samples", samples)
            pool = self._pool(collect.pool, graded, pool)
            watch.lap("reward_seconds")
            stopping.check()
            if pool.kept.all():
                break
        assert pool is not None
        if method.loss._pairwise and not state.step.shape:
            logs["pairs"] = pairs.lines(pool.rollout, pool.kept, self.data.written(pool.rollout))
        # Counts are whole numbers, and add up.
        totals = {k: sum(x) if isinstance(x[0], int) else np.mean(x, 0) for k, x in noted.items()}
        return pool, totals, logs

    def _trimmed(self, pool: Pool) -> Pool:
        """The pool with its prompts, cut down to a bucket that holds its longest response."""
        rollout = pool.rollout
        length = bucket(int(rollout.mask.sum(-1).max()), self.policy.max_new_tokens)
        by_token = {name: getattr(rollout, name) for name in ("tokens", "mask", "logp", "entropy")}
        cut = jax.tree.map(lambda x: x[..., :length], by_token)
        prompts = self.data.prompts(np.asarray(rollout.prompts.ids))
        return pool._replace(rollout=rollout._replace(prompts=prompts, **cut))

    def _update(self, state: State, pool: Pool, watch: Stopwatch) -> tuple[State, dict[str, Any]]:
        """The critic has a program of its own, so that it can be timed."""
        method, rollout, fitted = self.compiler.method, pool.rollout, {}
        shape = f"{rollout.prompts.tokens.shape[-1]} + {rollout.tokens.shape[-1]} tokens"
        if method.critic:
            if method._needs("ref_logp"):
                state, pool = self._run(
                    f"the reference for {shape}", reference.add, state, pool, donate=True
                )
                watch.lap("update_seconds", pool)
            seen = (self.privileged or self.data).prompts(np.asarray(rollout.prompts.ids))
            name = f"the critic for {seen.tokens.shape[-1]} + {rollout.tokens.shape[-1]} tokens"
            state, pool, fitted = self._run(name, critic.update, state, pool, seen, donate=True)
            watch.lap("critic/seconds", pool)
        state, metrics = self._run(f"the update for {shape}", step.update, state, pool, donate=True)
        watch.lap("update_seconds", metrics)
        return state, jax.device_get(metrics | fitted)

    def advance(self, state: State, at_most: int) -> Segment:
        watch = Stopwatch(self.progress)
        pool, noted, logs = self._collect(state, watch)
        self.compiler.check_rewards(pool.lowest, pool.highest)
        state, metrics = self._update(state, self._trimmed(pool), watch)
        metrics |= {**noted, **watch.seconds, "step_seconds": sum(watch.seconds.values())}
        if "critic/seconds" in metrics:
            metrics["critic/time_share"] = metrics["critic/seconds"] / metrics["step_seconds"]
        shaped = {
            name: np.broadcast_to(x, state.step.shape)[..., None] for name, x in metrics.items()
        }
        step_now = {"step": int(np.max(state.step))}
        return Segment(
            state, shaped, {log: [step_now | x for x in lines] for log, lines in logs.items()}
        )

    def held_out(self, state: State, samples: int = 0) -> dict[str, Any] | None:
        if self.held_out_data is None:
            return None
        return held_out.evaluate(self.compiler, self.policy, state, self.held_out_data, samples)
