"""Fit the length limits that nobody set to a task's data and the model's context."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxrl_llm.data.known_columns import RESPONSES
from jaxrl_llm.data.pairing import SIDES
from jaxrl_llm.errors import InputError
from jaxrl_llm.policies import LanguageModel, Policy
from jaxrl_llm.policies.limits import Unset
from jaxrl_llm.policies.prompts import bucket
from jaxrl_llm.rewards.calling import ORIGINAL
from jaxrl_llm.tasks import rendering
from jaxrl_llm.tasks.given import Given
from jaxrl_llm.tasks.text import Row, TextTask, for_held_out
from jaxrl_llm.text.tokenizer import Piece, Tokenizer

_P = TypeVar("_P", bound=Policy)
_EXAMPLES = ("solution", "answer", "reference", "completion", "chosen")  # of a good response
_SPARE = 1.5  # a model may need so many times the tokens of the longest example
_FEWEST = 256  # a prompt that leaves less room than this is dropped, and shortens no response
_AT_ONCE, _AROUND = 64, 32
_JOINS = 32  # ample for the tokens that a text gains where it meets a header, a tag and an ending


def _bytes(value: Any) -> int:
    return len(str(value).encode(errors="replace"))


def _longest(
    items: Sequence[Any],
    text: Callable[[Any], Any],
    tokens: Callable[[Sequence[Any]], int],
    harmless: int = 0,
) -> int:
    """The most `tokens` in any of the items, without tokenising them all.

    A token has at least one byte, so the search ends at the first `text` with too few bytes. What a
    template adds to each item is less than the tokens of the shortest. If no item has more than
    `harmless` tokens, the result may be any item's.
    """
    sizes = np.array([_bytes(text(x)) for x in items])
    order, most = np.argsort(-sizes, kind="stable"), 0
    added = tokens([items[order[-1]]]) if len(items) > _AT_ONCE else 0
    for start in range(0, len(items), _AT_ONCE):
        if sizes[order[start]] + added < max(most, harmless if most else 0):
            break
        most = max(most, tokens([items[i] for i in order[start : start + _AT_ONCE]]))
    return most


def _sides(task: TextTask) -> list[tuple[TextTask, Sequence[Row]]]:
    return [(task, task.rows), (for_held_out(task), task.held_out)]


def _asked(row: Row) -> Any:
    return row["prompt"], row.get("tools")


def longest_prompt(policy: LanguageModel, task: TextTask, limit: int, harmless: int = 0) -> int:
    """The tokens in the task's longest prompt that has at most `limit`, as `_longest` finds it."""
    tokenizer = policy.tokenizer
    assert tokenizer is not None
    offered = {"tools": task.tool_schemas} if task.tool_schemas else {}

    def of_side(own: TextTask, rows: Sequence[Row]) -> int:
        def tokens(part: Sequence[Row]) -> int:
            asked = [*itertools.product(part, {True, not tokenizer.writes_traces})]
            pieces = [rendering.piece(own, {**x, **offered}, tokenizer, way) for x, way in asked]
            found = map(len, rendering.encode([x for x, _ in asked], pieces, tokenizer))
            return max((n for n in found if n <= limit), default=0)

        return _longest([row for row in rows if row["prompt"]], _asked, tokens, harmless)

    return max(of_side(*side) for side in _sides(task))


def _longest_example(tokenizer: Tokenizer, rows: Sequence[Row], harmless: int) -> int:
    texts = [x for row in rows for name in _EXAMPLES if isinstance(x := row.get(name), str) and x]

    def tokens(part: Sequence[str]) -> int:
        return max(map(len, tokenizer.each_ids(map(Piece, part))))

    return _longest(texts, str, tokens, harmless)


def _for_sampling(policy: LanguageModel, task: TextTask, context: int, privileged: bool) -> int:
    """The usual limit, or more if the data's examples need it, in the room beside the prompts."""
    assert policy.tokenizer is not None
    rows, usual = [*task.rows, *task.held_out], int(policy.max_new_tokens)
    # Lengths that leave the usual limit as it is need not be known exactly.
    is_round = bucket(usual, context) == usual
    harmless = int(usual / _SPARE) if is_round and not privileged else 0
    example = _longest_example(policy.tokenizer, rows, harmless)
    wanted = max(policy.max_new_tokens, bucket(int(_SPARE * example), context))
    prompt = policy.max_prompt_tokens or longest_prompt(
        policy, task, context - min(_FEWEST, context // 2), 0 if privileged else context - wanted
    )
    if task.environment or not prompt:  # which adds text of its own
        prompt = max(prompt, policy.max_prompt_tokens or context // 2)
    room = context - prompt
    if privileged:  # the critic reads an example after the prompt, with a few words around it
        room = max(room - example - _AROUND, min(room, _FEWEST))
    return max(1, min(wanted, room))


def _in_responses(row: Row, all_turns: bool) -> list[Any]:
    """The cells that the longest of a row's given responses may be written from."""
    others = {ORIGINAL} if all_turns else {ORIGINAL, "prompt"}
    others.add(min(SIDES, key=lambda side: _bytes(row.get(side) or "")))
    return [x for name, x in row.items() if name not in others]


def _may_exceed(limit: int, rows: Sequence[Row], tokenizer: Tokenizer) -> list[Row]:
    """The rows with tool calls, or with a response whose bare text has over `limit` tokens."""
    texts = [(i, row.get(name)) for i, row in enumerate(rows) for name in RESPONSES]
    long = [(i, x) for i, x in texts if isinstance(x, str) and _bytes(x) > limit]
    each_ids = tokenizer.each_ids(Piece(text) for _, text in long)
    found = {i for (i, _), ids in zip(long, each_ids, strict=True) if len(ids) > limit}
    calls = [f"{name}_tool_calls" for name in RESPONSES]
    return [row for i, row in enumerate(rows) if i in found or any(map(row.get, calls))]


def _for_given(policy: LanguageModel, task: TextTask, context: int, paired: bool) -> dict[str, int]:
    """Limits that hold every row whole, as far as the context does."""
    longest = policy.max_prompt_tokens or context - 1
    widest = policy.replace(max_new_tokens=context, max_prompt_tokens=longest)

    tokenizer = policy.tokenizer
    assert tokenizer is not None
    added = tokenizer.endings.of_turn + (tokenizer.empty_trace if tokenizer.writes_traces else "")

    def most(own: TextTask, rows: Sequence[Row]) -> int:
        so_far = 0

        def tokens(part: Sequence[Row]) -> int:
            nonlocal so_far
            try:
                # It is far quicker to count a bare text than to render its row.
                if not own.all_turns and (limit := so_far - _bytes(added) - _JOINS) > 0:
                    part = _may_exceed(limit, part, tokenizer)
                prompts, responses = Given(own, part, widest, paired).lengths.T
            except InputError:  # None of these is usable. If no row is, training says why.
                return so_far
            so_far = max(so_far, int(np.minimum(responses, context - prompts).max()))
            return so_far

        return _longest(rows, lambda row: [added, *_in_responses(row, own.all_turns)], tokens)

    new = max(most(*side) for side in _sides(task)) or int(policy.max_new_tokens)
    # The longest prompt and the longest response may be in different rows, and not fit together.
    room = context - new
    if policy.max_prompt_tokens is None and longest_prompt(policy, task, longest, room) > room:
        return {"max_new_tokens": new, "max_prompt_tokens": longest}
    return {"max_new_tokens": new}


def fitted(
    policy: _P,
    task: Any,
    *,
    given: bool = False,
    paired: bool = False,
    privileged: bool = False,
    teacher: Policy | None = None,
    stored: Mapping[str, Any] | None = None,
) -> _P:
    """The policy with limits that suit the task, in place of those that nobody set.

    `given` says that the responses are the data's own, and `paired` that they come in pairs.
    `privileged` says that a critic is shown more than the prompt.
    `stored` holds the settings of work that is being resumed, which keeps the limits that it had.
    """
    if not (isinstance(policy, LanguageModel) and policy.tokenizer and isinstance(task, TextTask)):
        return policy
    limits: dict[str, Any] = {}
    is_unset, context = isinstance(policy.max_new_tokens, Unset), policy.config.context
    if isinstance(teacher, LanguageModel):
        context = min(context, teacher.config.context)
    if stored and "max_prompt_tokens" in stored:
        limits["max_new_tokens"] = stored["max_new_tokens"] if is_unset else policy.max_new_tokens
        limits["max_prompt_tokens"] = policy.max_prompt_tokens or stored["max_prompt_tokens"]
    elif is_unset and given:
        limits = _for_given(policy, task, context, paired)
    elif is_unset:
        limits["max_new_tokens"] = int(_for_sampling(policy, task, context, privileged))
    result = policy.replace(**limits)
    if result.max_prompt_tokens is None and context < policy.config.context:
        return result.replace(max_prompt_tokens=max(1, context - result.max_new_tokens))
    return result
