"""Carry the slowest groups over to the next round of sampling, so that no round waits for them.

A round samples P new groups and C that were carried over. It stops at the decoding step at which P
groups have ended, and the first P of the ended ones are trained on. The other C are carried over.
Each token keeps the log-prob that it was drawn with.

The functions here run on the host. In a sweep their arrays have a first axis of lanes.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm.rollout import Rollout
from jaxrl_llm.sampling.slots import Begun, no_top


class Carried(NamedTuple):
    """The C groups that are carried over. A response may be finished, partial or still empty."""

    ids: Any  # [C]
    tokens: Any  # [C, G, T], like the next three
    mask: Any
    logp: Any
    entropy: Any
    finished: Any  # [C, G]
    top: Any = None  # any `top_tokens` and `top_logp`, each [C, G, T, keep_top]

    @classmethod
    def blank(cls, ids: np.ndarray, group: int, length: int, keep_top: int = 0) -> "Carried":
        """Groups for these prompts that have no tokens yet."""
        zeros = np.zeros((*ids.shape, group, length), np.float32)
        written = np.int32(zeros), zeros > 0, zeros, zeros, zeros[..., 0] > 0
        return cls(np.int32(ids), *written, no_top(zeros.shape, keep_top))


def begun(carried: Carried, new: int) -> Begun:
    """The tokens that the sampler starts from: the carried groups, and then `new` empty groups."""
    *lanes, _, group, length = carried.tokens.shape
    keep_top = carried.top["top_logp"].shape[-1] if carried.top else 0
    blank = Carried.blank(np.zeros((*lanes, new)), group, length, keep_top)
    both = jax.tree.map(lambda *parts: np.concatenate(parts, len(lanes)), carried, blank)
    lengths = both.mask.sum(-1, dtype=np.int32)
    return Begun(both.tokens, both.mask, both.logp, both.entropy, lengths, both.finished, both.top)


def split(rollout: Rollout, wanted: int) -> tuple[Rollout, Carried]:
    """Split a round into the first `wanted` groups that have ended, and those to carry over."""
    ended = np.all(rollout.finished | rollout.mask[..., -1], -1)
    is_taken = ended & (ended.cumsum(-1) <= wanted)

    def groups(chosen: np.ndarray) -> Rollout:
        lanes = chosen.shape[:-1]
        some: Rollout = jax.tree.map(
            lambda x: x[chosen].reshape(*lanes, -1, *x.shape[chosen.ndim :]), rollout
        )
        return some

    x = groups(~is_taken)
    rest = Carried(x.prompts.ids, x.tokens, x.mask, x.logp, x.entropy, x.finished, x.inputs)
    return groups(is_taken), rest
