"""A value that a method keeps from step to step, such as an adaptive coefficient."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Variable(NamedTuple):
    """A value that a method keeps from step to step, and the function that updates it.

    Give it as `Method(..., variables={NAME: Variable(initial, update)})`. Any of the method's
    functions can then read the current value by naming a parameter NAME. The value is saved in
    checkpoints, and each run of a sweep has its own. A scalar is logged as `variable/NAME`.

    Attributes:
        initial: The first value: a number, an array or a pytree of them. It may also be a function
            that takes `num_prompts` and returns the value. That may also name `max_length`, the
            most tokens in a response.
        update: A function that is called after each step, and returns the next value. Its first
            argument is the current value. It may also name the step's `metrics`, its `rewards`, its
            `advantages` (`[P, G]` for P prompts with G responses each), the whole `rollout` that it
            trained on, and any input that an advantage may name.
    """

    initial: Any
    update: Callable[..., Any]
