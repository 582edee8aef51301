"""How many of a sweep's lanes train at once."""

import functools
import math
from typing import Any

import jax

from jaxrl_llm import hosts
from jaxrl_llm._stats import bytes_of
from jaxrl_llm.errors import require
from jaxrl_llm.models import layout
from jaxrl_llm.planning import estimates, footprint, lanes
from jaxrl_llm.planning.estimates import Layout
from jaxrl_llm.planning.mesh_choice import Hardware
from jaxrl_llm.planning.programs import Step, can_plan
from jaxrl_llm.rewards.calling import device_bytes
from jaxrl_llm.rollouts.offline_source import OfflineSource
from jaxrl_llm.rollouts.source import RolloutSource
from jaxrl_llm.rollouts.text_source import TextSource
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.settings import LaneLimits
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.sweeps import memory
from jaxrl_llm.sweeps.lanes import LaneCompiler, swept_numbers
from jaxrl_llm.tasks import columns


def width_of(program: LaneGroup, source: RolloutSource, limits: LaneLimits) -> int:
    """Choose how many of a program's lanes to train at once, in equal batches that fit in memory.

    A language model on accelerators or on a mesh is counted as `plan` counts it. Anything else is
    counted from its traced step.
    """
    compiler, setup, count = source.compiler, source.setup, len(program.lanes)
    assert isinstance(compiler, LaneCompiler)
    mesh, on_cpu = layout.of_one_lane(compiler.parts.shape), jax.default_backend() == "cpu"
    room = memory.device_bytes() if limits.memory_gb is None else limits.memory_gb * 1e9
    is_planned = can_plan(setup.policy, setup.teacher) and (setup.sizes.mesh or not on_cpu)
    if is_planned and isinstance(source, TextSource | OfflineSource):
        chip, step = Hardware.here().chip, _step(source)
        sizes = Layout(mesh, setup.sizes.micro_batch, setup.sizes.sample_batch)
        if is_usual := limits.memory_gb is None and not on_cpu:
            room = estimates.MARGIN * chip.bytes - _other_bytes(source, compiler.parts)
        needed = lanes.peak(step, sizes, chip)
        fitting = lanes.fitting(step, sizes, chip, room, count)
    else:
        shards, is_usual = math.prod(mesh.values()) // mesh["data"], False
        each = memory.lane_bytes(source, swept_numbers(program.lanes[0])) / shards
        shared = 2 * footprint.on_a_chip(setup, mesh)  # the sampler copies the weights
        needed, fitting = each + shared, int((room - shared) // each)
    if fitting < 1:
        problem = (
            f"One lane needs about {needed / 1e9:.3g} GB and a device can spare {room / 1e9:.3g} "
            "GB. The estimate errs on the high side. Use a larger mesh, LoRA (lora_rank), or a "
            "smaller micro_batch, sample_batch, group or length"
        )
        require(is_usual, f"{problem}, or raise memory_gb.")
        compiler.progress.warn(f"{problem} if memory runs out.")
    fitting, parts = max(fitting, 1), compiler.parts.shape[layout.LANES]
    batching = functools.partial(lanes.Batching.of, count, parts, hosts.count(), fitting)
    width = batching(limits.max_lanes).width
    if apart := jax.device_count() - compiler.parts.size:  # these only sample, for all the lanes
        grid = Sizes(mesh=compiler.parts).for_sampler(apart).mesh
        assert grid is not None
        while width > fitting * lanes.parts_used(width, grid.shape[layout.LANES], teams=1):
            width = batching(width - 1).width
    return width


def _step(source: TextSource | OfflineSource) -> Step:
    """One lane's step at the largest shapes."""
    setup, longest = source.setup, source.widest_prompts().tokens.shape[-1]
    policy, teacher = jax.eval_shape(lambda *models: models, setup.policy, setup.teacher)
    named = columns.of_rows(source.data.rows, setup.method)
    policy = policy.replace(max_prompt_tokens=longest)
    return Step(setup.method, policy, len(setup.reward_names), teacher, named, in_sweep=True)


def _other_bytes(source: TextSource | OfflineSource, parts: Any) -> float:
    """On a device: its share of any reward models, and weights that were loaded in another way."""
    task, models = source.data.task, (source.setup.policy, source.setup.teacher)
    pairs = zip(*map(jax.tree.leaves, (models, layout.shardings(models, parts))), strict=True)
    copied = [
        x.addressable_data(0)
        for x, wanted in pairs
        if isinstance(x, jax.Array) and not x.sharding.is_equivalent_to(wanted, x.ndim)
    ]
    return float(bytes_of(copied) + device_bytes((*task.rewards, *task.monitors)) / parts.size)
