"""How a text rollout is padded between sampling and the update, so that few shapes are compiled."""

from typing import Any

import jax
import numpy as np

from jaxrl_llm.episodes.data import EpisodeData
from jaxrl_llm.policies import running
from jaxrl_llm.policies.prompts import bucket
from jaxrl_llm.rollout import Prompts, Rollout, lengths_of
from jaxrl_llm.tasks.encoded import Encoded


def is_free(data: Encoded) -> bool:
    """Whether padding costs nothing, so that all prompts can have the width of the longest."""
    return running.packs(data.policy) and running.has_slots(data.policy)


def for_selection(data: Encoded, prompts: Prompts) -> Prompts:
    """The prompts in one shape for all rounds. `for_update` undoes this.

    Their ids are enough, except in episodes, where an environment writes part of each prompt.
    """
    if isinstance(data, EpisodeData):
        return at_full_width(data, prompts)
    return Prompts(prompts.ids, None, None)  # type: ignore[arg-type]


def at_full_width(data: Encoded, prompts: Prompts) -> Prompts:
    """Prompts with room for whatever an environment may write into them."""
    return _with_width(prompts, data.limit) if isinstance(data, EpisodeData) else prompts


def for_update(data: Encoded, rollout: Rollout, keeps_length: bool = False) -> Rollout:
    """The rollout with its prompts' tokens, and with little padding if that has a cost.

    With `keeps_length`, the responses stay as long as they are.
    """
    if isinstance(data, EpisodeData):
        longest = max(int(rollout.prompts.mask.sum(-1).max()), data.longest)
        return rollout._replace(prompts=_with_width(rollout.prompts, bucket(longest, data.limit)))
    if rollout.prompts.tokens is not None:  # a method's own `collect` made it
        return rollout
    ids = np.asarray(rollout.prompts.ids)
    if is_free(data) or keeps_length:
        return rollout._replace(prompts=data.prompts(ids, data.longest))
    length = bucket(int(lengths_of(rollout.mask).max()), data.policy.max_new_tokens)
    names = ("tokens", "mask", "logp", "entropy", "token_rewards")
    arrays, axis = {x: getattr(rollout, x) for x in (*names, "inputs")}, rollout.mask.ndim - 1
    cut = jax.tree.map(lambda x: x.take(range(length), axis) if x.ndim > axis else x, arrays)
    return rollout._replace(prompts=data.prompts(ids), **cut)


def _with_width(prompts: Prompts, width: int) -> Prompts:
    """With more padding on the left, or less."""

    def resized(x: Any) -> Any:
        padding = [(0, 0)] * (x.ndim - 1) + [(max(width - x.shape[-1], 0), 0)]
        return np.pad(x, padding)[..., -width:]

    return Prompts(prompts.ids, resized(prompts.tokens), resized(prompts.mask))
