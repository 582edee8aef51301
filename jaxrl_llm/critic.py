"""A critic: a second network, which learns what each prefix of a response is worth."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax
from jax import Array

from jaxrl_llm import advantages, losses
from jaxrl_llm._stats import Number
from jaxrl_llm.errors import require

RATE_FACTOR = 5


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Critic:
    """A copy of the starting policy with a linear head that starts at 0, and how it is trained.

    Its `values` and targets are computed once for each rollout, before any update.

    Attributes:
        target: Like an advantage, but gives the `returns` `[P, G, T]` to learn.
        loss: Reads any of `values`, `old_values` and `returns`.
        head: Makes a value of the head's output, as `losses.bounded_value` does.
        lr: A rate or an optax schedule: by default five times the policy's.
        optimizer: A function of the rate: by default the method's, with a state of its own.
        warmup_steps: The policy stands still for this many rollouts.
        privileged: A column of the data, such as "answer", "solution" or "rubrics", that the
            critic is shown and the policy is not. True means "answer".
    """

    target: Callable[..., Array] = advantages.lambda_returns
    loss: losses.Loss = dataclasses.field(default_factory=losses.value)
    head: Callable[[Array], Array] | None = None
    lr: Number | Callable[[Any], Any] | None = None
    optimizer: Callable[[Any], optax.GradientTransformation] | None = None
    warmup_steps: Number = 0
    privileged: str | bool | None = None

    def __post_init__(self) -> None:
        for name in ("lr", "warmup_steps"):
            value = getattr(self, name)
            require(
                not isinstance(value, int | float) or 0 <= value < float("inf"),
                f"The critic's {name} must be 0 or more, not {value}.",
            )
        require(
            isinstance(self.privileged, str | bool | None),
            f"privileged must be a column's name, true or false, not {self.privileged!r}.",
        )
