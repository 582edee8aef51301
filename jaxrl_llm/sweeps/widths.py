"""How many of a sweep's lanes train at once."""

import math

import jax

from jaxrl_llm import hosts
from jaxrl_llm._stats import bytes_of
from jaxrl_llm.errors import require
from jaxrl_llm.rollouts.source import RolloutSource
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.settings import LaneLimits
from jaxrl_llm.sweeps import memory
from jaxrl_llm.sweeps.lanes import swept_numbers


def width_of(program: LaneGroup, source: RolloutSource, limits: LaneLimits) -> int:
    """Choose how many of a program's lanes to train at once, in equal chunks that fit in memory."""
    count, max_lanes = len(program.lanes), limits.max_lanes
    budget = memory.device_bytes() if limits.memory_gb is None else limits.memory_gb * 1e9
    each, shared = (
        memory.lane_bytes(source, swept_numbers(program.lanes[0])),
        bytes_of(source.setup),
    )
    fitting = int((budget - 2 * shared) // each)  # the sampler copies the weights
    require(
        fitting >= 1,
        f"One lane needs about {(each + 2 * shared) / 1e9:.3g} GB and a device can spare "
        f"{budget / 1e9:.3g} GB. Use LoRA (lora_rank), a smaller micro_batch, group or length, or "
        "raise memory_gb: the estimate errs on the high side.",
    )
    require(
        (max_lanes or math.inf) >= hosts.count(),
        f"Each of the {hosts.count()} hosts needs a lane, so max_lanes must be at least that.",
    )
    most = min(
        math.ceil(count / hosts.count()), (max_lanes or count * hosts.count()) // hosts.count()
    )
    devices = hosts.count() * min(jax.local_device_count(), most)
    per_device = min(fitting, (max_lanes or math.inf) // devices)
    chunks = math.ceil(count / (devices * min(per_device, count)))
    return devices * math.ceil(count / (chunks * devices))
