"""Run a method's `collect` on a text task, whose responses are sampled and graded outside JAX.

The function is run from its start as a compiled program, with the answers that it has had so far.
That program ends at the first request that has no answer yet, and returns the request. The host
answers it, and runs the function again. So one traced function serves a run, a sweep's lanes and
several hosts alike. What it computes between its calls is small, and repeating that costs little.
"""

from collections.abc import Sequence
from typing import Any

from jaxrl_llm.errors import require
from jaxrl_llm.joining import same_width
from jaxrl_llm.policies import running
from jaxrl_llm.rollout import Prompts
from jaxrl_llm.step import collecting
from jaxrl_llm.step.experience import Experience, select
from jaxrl_llm.step.requests import Answer, EngineCall, Lookup, ResponseRequest, blank
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import REFERENCE, State, without_weights


class _Unanswered(BaseException):
    """Stops the function at a request. It is no `Exception`, which the function might catch."""


def small(state: State) -> State:
    """The part of the state that the function may read: the counters and the variables."""
    own = {name: x for name, x in (state.own or {}).items() if name != REFERENCE}
    return State(None, None, None, state.seed, state.step, state.position, own=own)


def next_request(
    setup: Setup,
    state: State,
    prompts: Prompts,
    texts: dict[str, Any],
    attempt: Any,
    answers: Sequence[Answer],
    earlier: Experience | None,
) -> ResponseRequest | Lookup | Experience:
    """The request that follows `answers`, or the groups to train on if there is none."""
    waiting = list(answers)

    def answer(request: ResponseRequest | Lookup) -> Answer:
        if not waiting:
            raise _Unanswered(request)
        return waiting.pop(0)

    try:
        made = collecting.run(setup, state, prompts, attempt, answer, texts)
    except _Unanswered as stop:
        request: ResponseRequest | Lookup = stop.args[0]
        return request
    return select(setup, made.rollout, earlier, made.metrics, made.sampled)


def with_blank_answers(
    setup: Setup,
    prompts: Prompts,
    texts: dict[str, Any],
    has_episodes: bool = False,
    **parts: bool,
) -> Experience:
    """Run the function without a model, for the shapes of its result. `parts` go to `blank`."""

    def answer(request: ResponseRequest | Lookup) -> Answer:
        if isinstance(request, Lookup):
            first = 0 * request.ids
            return Answer(Prompts(request.ids, prompts.tokens[first], prompts.mask[first]))
        _require_possible(setup, request.call, has_episodes)
        asked, _ = same_width([request.prompts, prompts])
        return Answer(asked, blank(setup, asked, request.call.group, **parts))

    made = collecting.run(setup, without_weights(setup), prompts, 0, answer, texts)
    return select(setup, made.rollout, None, made.metrics, made.sampled)


def _require_possible(setup: Setup, call: EngineCall, has_episodes: bool) -> None:
    require(
        not (has_episodes and (call.is_given or call.has_prefixes)),
        "An episode must be played from its start, since its tools and its environment have state. "
        "It takes no prefixes and no given responses.",
    )
    require(
        running.has_slots(setup.policy) or not call.has_prefixes,
        "Prefixes need a language model's own sample, which this policy replaces.",
    )
