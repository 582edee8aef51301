"""Choose a mesh for the devices that are here, when the user has given none."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import psutil

from jaxrl_llm.errors import require
from jaxrl_llm.models import layout
from jaxrl_llm.planning import chips, estimates, footprint
from jaxrl_llm.planning.chips import Chip
from jaxrl_llm.planning.estimates import Layout
from jaxrl_llm.planning.programs import Step, as_loaded
from jaxrl_llm.planning.timing import SPREAD, Clock, Lengths
from jaxrl_llm.policies import LanguageModel
from jaxrl_llm.sampling.room import reserved

_USUAL_PROMPT = 1024  # tokens. Evaluation gives each longer prompt a call of its own


class Hardware(NamedTuple):
    chip: Chip
    chips: int
    hosts: int
    slices: int

    @classmethod
    def here(cls) -> "Hardware":
        own, devices = jax.local_devices(), jax.devices()
        limit = (own[0].memory_stats() or {}).get("bytes_limit")
        memory = limit or psutil.virtual_memory().total / len(own)
        chip = chips.known(own[0].device_kind) or Chip(own[0].platform, memory)
        chip = chip._replace(bytes=memory)
        return cls(chip, len(devices), layout.hosts_of(devices), layout.slices_of(devices))

    def meshes(self, configs: Sequence[Any], prompts: int | None = None) -> list[dict[str, int]]:
        """List the meshes that divide the models and the prompts evenly.

        On a single host, if no mesh of all the devices does, some devices are left idle.
        """
        counts = [self.chips] if self.hosts > 1 else estimates.divisors(self.chips)
        for count in counts:
            found = [
                mesh
                for mesh in estimates.meshes(configs, count, prompts, self.hosts)
                if mesh["data"] * mesh["fsdp"] % self.slices == 0
            ]
            if found:
                return found
        return []


def for_training(
    step: Step, hardware: Hardware, given: Layout, other_bytes: float = 0
) -> tuple[Layout, bool]:
    """Choose the mesh that `plan` would, and return it with whether it is estimated to fit.

    A micro-batch and a sample batch are chosen too, if they are not in `given` and the defaults
    would not fit. `other_bytes` is the size of any reward models, which are spread over the chips.
    """
    chip, prompts = hardware.chip, math.gcd(step.method.prompts, given.sample_batch or 0)
    room = estimates.MARGIN * chip.bytes - other_bytes / hardware.chips

    def peak(setup: Layout) -> float:
        return max(estimates.memory(step, setup, chip).values())

    if chip.platform == "cpu":
        count = hardware.chips if hardware.hosts > 1 else math.gcd(hardware.chips, prompts)
        plain = given._replace(mesh={"data": count})
        if prompts % count == 0 and peak(plain) < room:
            return plain, True
    meshes = hardware.meshes(step.configs, prompts)
    require(
        meshes,
        f"No mesh of {hardware.chips} devices on {hardware.hosts} hosts divides both the model and "
        f"{prompts} prompts. Use a multiple of {hardware.chips} for --prompts and --sample-batch.",
    )
    limits = step.policy.longest_prompt, step.policy.max_new_tokens
    typical = Lengths.checked(None, None, SPREAD, limits)

    def seconds(setup: Layout) -> float:
        return sum(Clock(step, chip, setup.sizes(chip), typical).seconds().values())

    best = estimates.best(step, meshes, chip, hardware.hosts, room, seconds)
    best = best or estimates.smallest(step, meshes, chip, hardware.hosts)
    chosen = given._replace(mesh=best.mesh)
    if peak(chosen) >= room:
        chosen = Layout(
            best.mesh,
            given.micro_batch or best.micro_batch,
            given.sample_batch or best.sample_batch,
        )
    return chosen, peak(chosen) < room


def for_evaluation(
    policy: LanguageModel, hardware: Hardware, slots: int, other_bytes: float = 0
) -> dict[str, int]:
    """Choose the mesh that shards the weights least while still being estimated to fit.

    Each device decodes `slots` responses at once. `policy` holds shapes in place of weights.
    """
    if hardware.chip.platform == "cpu" and hardware.hosts == 1:
        return {"data": 1}  # simulated devices share the cores and the memory
    room = estimates.MARGIN * hardware.chip.bytes - other_bytes / hardware.chips
    policy, prompt = as_loaded(policy), min(policy.longest_prompt, _USUAL_PROMPT)
    caches = reserved(slots, prompt, slots, policy.max_new_tokens, 1)

    def needs(mesh: dict[str, int]) -> float:
        sampling = footprint.NetworkBytes(policy, mesh, hardware.chip).sampling(caches)
        return footprint.on_a_chip((policy.params, policy.base), mesh) + sampling

    meshes = hardware.meshes([policy.config])
    fitting = [mesh for mesh in meshes if needs(mesh) < room]
    if not fitting:
        return min(meshes, key=needs)
    return min(fitting, key=estimates.complexity)
