"""What a method's `collect` asks of the engine, and what it gets back.

On a device task `learner.py` answers each request as it is traced. On a text task a request is the
result of a compiled program, and `rollouts/collect.py` answers it on the host.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl_llm.rollout import Prompts, Rollout
from jaxrl_llm.sampling.slots import Begun, no_top
from jaxrl_llm.step.rounds import Metrics
from jaxrl_llm.step.setup import Setup

_static = partial(struct.field, pytree_node=False)
_LATER_CALLS = 2**30  # apart from the numbers that a sampler folds into the first call's key


class EngineCall(struct.PyTreeNode, kw_only=True):
    """How a request's responses are made. Calls that differ only in `number` share a program."""

    number: Any  # how many calls came before this one in its round
    group: int = _static()
    is_given: bool = _static(default=False)  # whether the responses are given, and not sampled
    has_prefixes: bool = _static(default=False)
    is_sparse: bool = _static(default=False)  # whether some places may be unused
    greedy: bool = _static(default=False)

    @property
    def rank(self) -> int:
        """0 for plain samples, 1 for other responses of the policy's, and 2 for given ones.

        The logged rewards and lengths describe the calls of rank 0, or of rank 1 if there is none.
        """
        return 2 if self.is_given else int(self.has_prefixes or self.greedy)

    def own(self, key: Array) -> Array:
        """This call's key, given its round's. The first draws what a plain method would."""
        both = key, jax.random.fold_in(key, _LATER_CALLS + self.number)
        first, later = map(jax.random.key_data, both)
        own: Array = jax.random.wrap_key_data(jnp.where(self.number == 0, first, later))
        return own


class ResponseRequest(NamedTuple):
    """A request for graded responses `[P, G]`."""

    call: EngineCall
    prompts: Prompts
    wanted: Any  # [P, G]: the places that are to hold a response
    # The tokens that are given, as whole responses or as prefixes. Unused places count as finished.
    begun: Begun | None


class Lookup(NamedTuple):
    """A request for the prompts with these ids."""

    ids: Any


class Answer(NamedTuple):
    prompts: Prompts
    rollout: Rollout | None = None  # graded, with any prefixes still unmasked
    usage: Metrics | None = None


def blank(
    setup: Setup,
    prompts: Prompts,
    group: int,
    has_traces: bool = False,
    has_token_rewards: bool = False,
) -> Rollout:
    """A language model's graded responses to `prompts`, all zeros, for their shapes."""
    shape, count = (len(prompts.ids), group, setup.policy.max_new_tokens), len(setup.reward_names)
    zeros, each = jnp.zeros(shape, jnp.float32), jnp.zeros(shape[:2], jnp.int32)
    return Rollout(prompts, jnp.int32(zeros), zeros > 0, zeros, each > 0)._replace(
        entropy=zeros,
        rewards=jnp.zeros((*shape[:2], count), jnp.float32),
        trace_lengths=each if has_traces else None,
        token_rewards=jnp.zeros((*shape, count), jnp.float32) if has_token_rewards else None,
        inputs=no_top(shape, setup.top_kept, jnp),
    )
