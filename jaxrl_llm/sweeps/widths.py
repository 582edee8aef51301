"""How many of a sweep's lanes train at once."""

import math

from jaxrl_llm import hosts
from jaxrl_llm._stats import bytes_of
from jaxrl_llm.errors import require
from jaxrl_llm.models import layout
from jaxrl_llm.rollouts.source import RolloutSource
from jaxrl_llm.run.lane_groups import LaneGroup
from jaxrl_llm.settings import LaneLimits
from jaxrl_llm.sweeps import memory
from jaxrl_llm.sweeps.lanes import LaneCompiler, swept_numbers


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
    assert isinstance(source.compiler, LaneCompiler)
    parts = source.compiler.parts.shape[layout.LANES]
    teams = min(parts, hosts.count())
    most = min(math.ceil(count / teams), (max_lanes or count * teams) // teams)
    used = teams * min(parts // teams, most)
    per_part = min(fitting, (max_lanes or math.inf) // used)
    chunks = math.ceil(count / (used * min(per_part, count)))
    return used * math.ceil(count / (chunks * used))
