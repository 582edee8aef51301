"""Compile a step's real programs at its largest shapes, from shapes alone."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_llm.method import Method
from jaxrl_llm.policies import LanguageModel
from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.training import collect, critic, reference, step
from jaxrl_llm.training.compiler import Compiler
from jaxrl_llm.training.progress import Progress
from jaxrl_llm.training.settings import Settings
from jaxrl_llm.training.state import initial

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Program(NamedTuple):
    name: str
    bytes: float  # on each chip, with all that a run keeps there
    compiled: Any  # None if the compiler ran out of memory


class Step:
    """The shapes that flow through one step. `policy` holds shapes in place of weights."""

    def __init__(self, method: Method, policy: LanguageModel, objectives: int) -> None:
        self.method, self.policy, self._objectives = method, policy, objectives
        start = partial(initial, method, num_prompts=method.prompts)
        self.state = jax.eval_shape(start, policy, jnp.uint32(0))
        self.kept = policy if method._needs_start else policy.replace(params=None)
        self.rows = method._asked
        self._prompts = jax.eval_shape(self._widest_prompts)

    def _widest_prompts(self) -> Prompts:
        tokens = jnp.zeros((self.rows, self.policy.max_prompt_tokens), jnp.int32)
        return Prompts(tokens[:, 0], tokens, tokens > 0)

    def _pool(self, prompts: Prompts) -> collect.Pool:
        group = self.method._drawn
        tokens = jnp.zeros((self.rows, group, self.policy.max_new_tokens), jnp.int32)
        rewards = jnp.zeros((self.rows, group, self._objectives))
        rollout = Rollout(prompts, tokens, tokens > 0, 0.0 * tokens, tokens[..., 0] > 0, rewards)
        return collect.pool(
            self.method, rollout._replace(trace_lengths=tokens[..., 0], entropy=rollout.logp)
        )

    def programs(self, settings: Settings, progress: Progress) -> Iterator[Program]:
        compiler = Compiler(self.method, settings, progress)
        pool = jax.eval_shape(self._pool, self._prompts)
        parts: dict[str, tuple[Any, ...]] = {
            "sampler": (collect.sample, self._prompts, self.state.step)
        }
        if self.method.critic:
            if self.method._needs("ref_logp"):
                parts["reference"] = reference.add, pool
                pool = pool.knowing(ref_logp=pool.rollout.logp)
            parts["critic"] = critic.update, pool, self._prompts
            pool = pool.knowing(values=pool.rollout.logp)
        parts["update"] = step.update, pool
        for name, (function, *args) in parts.items():
            bound, donate = partial(function, settings=settings), name != "sampler"
            try:
                compiled = compiler.compile(
                    f"the {name}", bound, self.kept, self.state, *args, donate=donate
                )
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                used = re.search(r"(?:Used|temporaries \(|allocate) ?([\d.]+)([KMGT])", str(error))
                yield Program(
                    name, float(used[1]) * _UNITS[used[2]] if used else float("inf"), None
                )
            else:
                m = compiled.memory_analysis()
                held = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
                yield Program(
                    name, held + m.temp_size_in_bytes + m.generated_code_size_in_bytes, compiled
                )
