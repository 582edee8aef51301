"""The limit on a response's length when the user gives none."""

from jaxrl_llm.models import Config

_USUAL, _WITH_A_TRACE = 1024, 4096


class Unset(int):
    """A `max_new_tokens` that nobody set, which training and evaluation fit to their data.

    Only its type marks it. `policy.replace(max_new_tokens=64)` puts a plain `int` in its place, so
    that limit counts as the user's own and is left as it is.
    """


def usual_new_tokens(config: Config, max_prompt_tokens: int | None, thinks: bool) -> Unset:
    """Enough for a worked answer, or for a reasoning trace too, in at most half of the context."""
    room = config.context - (max_prompt_tokens or config.context // 2)
    return Unset(max(1, min(_WITH_A_TRACE if thinks else _USUAL, room)))
