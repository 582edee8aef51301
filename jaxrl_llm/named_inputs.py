"""The table of the inputs that a method's functions can name, as a KL term names `ref_logp`.

`step/inputs.py` has what provides each. Shapes: P prompts, G responses to each, T tokens, K
rewards, N prompts in the data, and V tokens in the vocabulary. Any other name is a method's own: a
variable, a column of the data, or something that its `collect` attaches.
"""

from typing import NamedTuple

BY_TOKEN, BY_RESPONSE = "[P, G, T]", "[P, G]"
BY_TOP_TOKEN, BY_VOCABULARY = "[P, G, T, keep_top]", "[..., V]"


class Input(NamedTuple):
    shape: str
    # Whether loss terms get it, cut into micro-batches with the rollout, and with no gradient.
    for_terms: bool = False
    always: bool = False  # whether it is provided even if nothing names it
    dtype: type = float
    unknown: float = 0  # its value for a response that was given, and not sampled


INPUTS = {
    # Of the rollout, for advantages and for whatever comes after them.
    "mask": Input(BY_TOKEN, always=True),
    "tokens": Input(BY_TOKEN, for_terms=True, dtype=int),
    "ids": Input("[P]", always=True),
    "max_length": Input("[]", always=True),
    "key": Input("[]", always=True),
    "sampler_logp": Input(BY_TOKEN, for_terms=True, always=True),
    "old_logp": Input(BY_TOKEN, for_terms=True, always=True),
    "old_entropy": Input(BY_TOKEN, for_terms=True, always=True),
    "thinking": Input(BY_RESPONSE, for_terms=True, always=True, dtype=bool),
    "token_rewards": Input(BY_TOKEN, for_terms=True),
    "greedy_rewards": Input("[P, K]"),
    # The sampler's likeliest tokens at each position, which it keeps only if they are named.
    "top_tokens": Input(BY_TOP_TOKEN, for_terms=True, dtype=int),
    "top_logp": Input(BY_TOP_TOKEN, for_terms=True, unknown=-1e30),
    # Those of them that top-k and top-p left to draw from. It is worked out from `top_logp`.
    "sampling_mask": Input(BY_TOP_TOKEN, for_terms=True, dtype=bool),
    # Each of these costs a pass of a network.
    "ref_logp": Input(BY_TOKEN, for_terms=True),
    "teacher_logp": Input(BY_TOKEN, for_terms=True),
    "values": Input(BY_TOKEN),
    # The update makes these. Gradients flow through the first two.
    "logp": Input(BY_TOKEN),
    "entropy": Input(BY_TOKEN),
    # For a term's own function, some positions at a time. Gradients flow through the first.
    "logits": Input(BY_VOCABULARY),
    "ref_logits": Input(BY_VOCABULARY),
    "teacher_logits": Input(BY_VOCABULARY),
    "rewards": Input(BY_RESPONSE, for_terms=True),  # a term gets their total
    "advantages": Input(BY_RESPONSE, for_terms=True),  # or by token
    "old_values": Input(BY_TOKEN, for_terms=True),  # for the critic's own loss, like the next
    "returns": Input(BY_TOKEN, for_terms=True),
    "lengths": Input(BY_RESPONSE),  # for an aggregation
    # Of the state, for any function.
    "step": Input("[]"),
    "past_rewards": Input("[N]"),
    "visits": Input("[N]"),
    # For diagnostics and for the updates of variables, once the step is done.
    "state": Input("a stateful advantage's own"),
    "gradients": Input("`diagnostics.Gradients`"),
    "metrics": Input("a dict"),
    "rollout": Input("a `Rollout`"),  # for variables only
}
"""A variable may not have one of these names."""
FOR_TERMS = tuple(name for name, entry in INPUTS.items() if entry.for_terms)
OF_REFERENCE, OF_TEACHER = {"ref_logp", "ref_logits"}, {"teacher_logp", "teacher_logits"}


def of_shape(shape: str) -> set[str]:
    return {name for name, entry in INPUTS.items() if entry.shape == shape}
