"""A critic: a second network that learns to predict the return from each prefix of a response."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax
from jax import Array

from jaxrl_llm import advantages, losses
from jaxrl_llm._stats import Number
from jaxrl_llm.errors import require

RATE_FACTOR = 5  # by default, the critic's learning rate is this many times the policy's


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Critic:
    """The settings of a method's critic, which is given as `Method(..., critic=Critic())`.

    The critic starts as a copy of the starting policy, with a linear head whose output is 0 at
    first. Its values and their targets are computed once for each rollout, before any update. An
    advantage receives the values by naming a parameter `values`.

    If you wrote the policy's class, it must define `states` and `state_size`, which give the
    features that the head reads. With LoRA, the critic has its own adapters and shares the frozen
    weights.

    The critic runs as a separate program, and only that is given the privileged prompts. It reads
    the same response tokens as the policy, and its values are matched to them by position. The
    privileged text goes in the system message if the column's name contains "rubric". Otherwise it
    follows the question, and comes before any `instruction`, or else before any closing sentences
    that all the prompts share. With an environment, it goes before the prompt.

    Attributes:
        target: The function that gives the `returns` for the critic to learn. It takes inputs as an
            advantage does, and returns `[P, G, T]` for P prompts with G responses of T tokens.
        loss: The critic's loss. It may read `values`, `old_values` and `returns`.
        head: A function that turns the linear head's output into a value, such as
            `losses.bounded_value`. By default the output is the value.
        lr: A learning rate or an optax schedule, which is used as it is. By default the rate is
            five times the policy's, and follows the policy's warm-up and decay.
        optimizer: A function that takes the learning rate and returns an optax optimiser. By
            default it is the method's. The critic always has an optimiser state of its own.
        warmup_steps: The number of steps at the start in which only the critic is trained.
        privileged: The name of a column of the data, such as "answer", "solution" or "rubrics",
            that the critic is shown and the policy is not. True means "answer".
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
