"""Estimate how many lanes fit in memory, without compiling anything."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array
from jax.extend import core

from jaxrl_llm._stats import bytes_of
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.rollouts.source import RolloutSource
from jaxrl_llm.run.dry_run import as_if_graded
from jaxrl_llm.step import carry, learner, responding
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.sweeps.lanes import LaneCompiler

_MANY = 1024  # lanes to trace: enough that what they share adds little to each one's part
_USABLE = 0.7


def host_bytes() -> float:
    return _USABLE * float(psutil.virtual_memory().available)


def device_bytes() -> float:
    """What one device can spare. Simulated devices share the host's memory."""
    stats = jax.local_devices()[0].memory_stats()
    if not stats or "bytes_limit" not in stats:
        return host_bytes() / jax.local_device_count()
    return _USABLE * float(stats["bytes_limit"] - stats["bytes_in_use"])


def _peak(jaxpr: core.Jaxpr) -> int:
    """The most bytes alive at once if nothing were fused or updated in place: a high estimate."""
    needed = {v for v in jaxpr.outvars if isinstance(v, core.Var)}
    alive, peak = bytes_of([v.aval for v in needed]), 0
    given = {*jaxpr.invars, *jaxpr.constvars}
    for equation in reversed(jaxpr.eqns):
        made = needed & set(equation.outvars)
        read = {v for v in equation.invars if isinstance(v, core.Var)} - needed - given
        inner = max(map(_peak, core.jaxprs_in_params(equation.params)), default=0)
        outputs = bytes_of([v.aval for v in made])
        alive += bytes_of([v.aval for v in read]) - outputs
        peak = max(peak, alive + max(outputs, inner))
        needed = (needed - made) | read
    return peak


def lane_bytes(source: RolloutSource, numbers: dict[str, Any]) -> int:
    """One lane's share of a step at the largest shapes, its weights and optimiser included."""
    compiler, prompts = source.compiler, source.widest_prompts()
    assert isinstance(compiler, LaneCompiler)

    informed = getattr(source, "informed", {}).get("teacher")  # whose prompts make the rows longer

    def one_step(setup: Setup, seed: Array) -> Any:
        state = learner.start(setup, seed)
        rollout, _ = learner.sample(setup, state, prompts, state.step)
        experience = as_if_graded(setup, rollout, source.collected)
        if informed:
            widest = informed.prompts(np.zeros(len(experience.kept), int), widest=True)
            experience = experience._replace(teacher_prompts=jax.tree.map(jnp.asarray, widest))
        state, _, metrics = learner.learn(setup, state, experience)
        return state, metrics

    values = {name: np.zeros((_MANY, *np.shape(x)), np.float32) for name, x in numbers.items()}
    seeds = jax.ShapeDtypeStruct((_MANY,), jnp.uint32)
    on_one_device = dataclasses.replace(source.setup.sizes, mesh=None)
    sampling = source.setup.replace(fixed_responses=False, sizes=on_one_device)
    traced = jax.make_jaxpr(compiler.vmapped(one_step))(values, sampling, seeds)
    return _peak(traced.jaxpr) // _MANY + _for_carry(sampling, prompts)


def _for_carry(setup: Setup, prompts: Prompts) -> int:
    """The sampler's state with all the groups under way. A kept one may have two copies."""
    if not (method := setup.method).carry:
        return 0
    window = jax.tree.map(lambda x: x[np.zeros(carry.groups_under_way(setup), int)], prompts)

    def start(setup: Setup) -> Any:
        state = learner.start(setup, jnp.uint32(0))
        return responding.sampler(setup, state, window, state.step).start()

    is_copied = method.lag or method.sampling_rounds > 1
    copies = 3 if is_copied and carry.keeps_cache(method, setup.sizes) else 1
    return copies * bytes_of(jax.eval_shape(start, setup))
