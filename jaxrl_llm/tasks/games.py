"""A task whose problems all come from an environment."""

from collections.abc import Sequence
from typing import Any

from jaxrl_llm import _by_name
from jaxrl_llm.errors import require, require_counts
from jaxrl_llm.rewards.calling import RewardFunction
from jaxrl_llm.tasks.environments import Factory
from jaxrl_llm.tasks.text import TextTask

_HELD_OUT_SEEDS = 2**30  # where they start


def from_environment(
    environment: Factory,
    rewards: Sequence[RewardFunction] = (),
    *,
    problems: int = 4096,
    held_out: int = 128,
    **options: Any,
) -> TextTask:
    """Make a task of multi-turn episodes from an environment alone, with no data set.

    Each problem is a seed for the environment's `reset`, which must return the text of the prompt.
    All the episodes of a group get the same seed. Two forms of environment are accepted:

    - In GEM's form, `reset` returns `(text, info)`. Each of the model's replies goes to
      `step(reply)`, which returns `(text, reward, terminated, truncated, info)`.
    - In TRL's form, `reset` returns text, and `get_reward()`, if there is one, grades the finished
      episode. The other public methods are tools that the model may call.

    To combine an environment with prompts from data, pass `environment` to `tasks.from_file`.

    If `reset` ignores its seed and the openings in a group differ, the part that they share is the
    prompt, and the rest of each is the episode's first observation. With data, a wrapper that
    passes its `**kwargs` on gets only the columns that the game inside it takes. A method `close()`
    is called on every instance, after the rewards have read it or when an error or a signal ends
    the run. If `reset`, `step`, `get_reward` or a reward takes more than 30 seconds, the run says
    what it is waiting for, and Ctrl-C or SIGTERM still stops it.

    Each episode has one thread, on which its environment is made, reset, called and closed. So a
    SQLite connection from `reset` works in every method. Some code works only on the main thread,
    such as a time limit that uses `signal`, or a SQLite connection that is opened on import. When
    Python's error for that is raised or returned, the batch is played again on the main thread, and
    from then on calls run one at a time, as in TRL. An environment that holds a SQLite connection
    starts there if a reward has the parameter `environments`.

    Args:
        environment: The environment's class, or a function of no arguments that returns an
            instance. Each episode gets its own instance. `reset` gets the seed if it has a
            parameter `seed`.
        rewards: A list of reward functions to use in addition to the environment's own reward.
        problems: The number of seeds to train on, which count from 0.
        held_out: The number of other seeds to score before and after training. It may be 0.
        **options: Other arguments for `TextTask`, such as `max_turns`, `max_turn_tokens` or
            `system`.

    Returns:
        A `TextTask` with one row for each seed, named after the environment.

    Raises:
        InputError: If the environment cannot be made and reset, or its `reset` returns no text.
    """
    require_counts(problems=problems, held_out=held_out or None)
    require(problems <= _HELD_OUT_SEEDS, f"problems must be at most {_HELD_OUT_SEEDS:,}.")
    rows = [{"seed": i} for i in range(problems)]
    others = [{"seed": _HELD_OUT_SEEDS + i} for i in range(held_out)]
    options.setdefault("name", _by_name.name_of(environment))
    return TextTask(rows, rewards, held_out=others, environment=environment, **options)
