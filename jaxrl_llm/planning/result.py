"""What `plan` returns, and how it is printed."""

import dataclasses
import math

from jaxrl_llm.planning.estimates import Layout
from jaxrl_llm.planning.programs import Program


@dataclasses.dataclass(frozen=True)
class Plan:
    """One way to lay out a run or a sweep, with its memory use and a floor under its time.

    `plan` returns a list of these. Print one to see a summary, with the flags that select it.
    If a sweep's lanes differ in size, as with several LoRA ranks, the memory and the seconds are
    those of a batch of the largest lanes.

    Attributes:
        mesh: The size of each mesh axis, to pass to `train` or `sweep`.
        micro_batch: The value to pass to `train`, where None means its default.
        sample_batch: The value to pass to `train`, where None means its default.
        limit: The bytes that a program may use on each chip.
        state: The bytes on each chip that are held throughout the run: the weights, the optimiser's
            state, and any critic or reference policy.
        memory: The bytes on each chip while each of the step's programs runs, by the program's
            name, such as `"sampler"` or `"update"`. These include `state`.
        fits: Whether every program stays within `limit`.
        compiled: True if `memory` comes from the chips' compiler, and False if it is an estimate.
        seconds: The least seconds that each part of one step should take, by the part's name.
        hours: The least hours for the whole run or sweep, or None if `plan` was not given `steps`.
        lanes: The number of lanes in the sweep, or None for a run.
        lanes_at_once: How many of the largest lanes train at once, over all the devices.
        batches: How many batches of lanes train one after another, in the whole sweep.
        max_lanes: The value to pass to `sweep`, where None means its default.
    """

    mesh: dict[str, int]
    micro_batch: int | None
    sample_batch: int | None
    limit: float  # bytes on each chip, like the next two
    state: float  # weights, optimiser, critic and any reference
    memory: dict[str, float]  # while each program runs, the state included
    fits: bool
    _programs: list[Program] = dataclasses.field(repr=False)
    compiled: bool = True  # whether `memory` is the compiler's. If not, it is an estimate
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # of a step, at least
    hours: float | None = None  # for all the steps, if their number was given

    lanes: int | None = None
    lanes_at_once: int = 1
    batches: int = 1
    max_lanes: int | None = None
    _groups: list[str] = dataclasses.field(default_factory=list, repr=False)  # a line for each

    def __str__(self) -> str:
        flags = str(Layout(self.mesh, self.micro_batch, self.sample_batch))
        lines = [
            flags + (f" --max-lanes {self.max_lanes}" if self.max_lanes else ""),
            *(f"  {line}" for line in self._groups),
            f"  Memory, {'compiled' if self.compiled else 'estimated'}:",
        ]
        sizes = {f"with the {name}": x for name, x in self.memory.items()}
        for name, x in ({"weights and optimiser": self.state} | sizes).items():
            lines.append(
                f"    {name:22}" + (f"{x / 2**30:7.2f} GiB" if x < math.inf else "too much")
            )
        if self.compiled:
            verdict = "Fits" if self.fits else "Does not fit"
        else:
            verdict = "Should fit" if self.fits else "Should not fit"
        lines.append(f"  {verdict} in {self.limit / 2**30:.2f} GiB a device.")
        if self.seconds and self.fits:
            parts = ", ".join(f"{name} {_rounded(x)}" for name, x in self.seconds.items())
            job = "sweep" if self.lanes else "run"
            run = "" if self.hours is None else f", and {_rounded(self.hours)} hours for the {job}"
            lines.append(
                f"  Time, at least: {_rounded(sum(self.seconds.values()))} s a step ({parts}){run}."
            )
        return "\n".join(lines)


def _rounded(x: float) -> str:
    """To two figures, which is more than the estimate is good for."""
    return f"{float(f'{x:.2g}'):,g}"
