"""Everything that stays the same from one step to the next."""

import contextlib
import dataclasses
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import struct

from jaxrl_llm._stats import is_zero
from jaxrl_llm.advantages import Stateful
from jaxrl_llm.losses.algebra import is_pairwise
from jaxrl_llm.method import Method, inputs_read, own_inputs_read
from jaxrl_llm.models import frozen
from jaxrl_llm.named_inputs import BY_TOP_TOKEN, OF_REFERENCE, of_shape
from jaxrl_llm.policies import Policy, running
from jaxrl_llm.step.mixture import Mixture
from jaxrl_llm.step.sizes import Sizes
from jaxrl_llm.tasks import DeviceTask

_static = partial(struct.field, pytree_node=False)
_FROM_REWARDS = {"rewards", "token_rewards", "past_rewards"}
_USUAL_TOP, _ROOM_FOR_TIES = 32, 4  # top-k also leaves the tokens that tie with its last
MAX_PROMPTS, MAX_RESPONSES = 100_000, 1_000_000  # in one step


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a method asks of the step, worked out once from the parameters of its functions.

    The step consults this record to skip work that nothing reads, such as the reference's pass.
    """

    inputs: frozenset[str]  # the named inputs that any of the method's functions reads
    own_inputs: frozenset[str]  # those that are columns of the data, or that `collect` attaches
    pairs: bool  # whether the loss is on pairs of responses
    # Prompts in one round of sampling. A method that reads `thinking`, as BVPO does, gets each
    # prompt twice: as it is, and with an empty reasoning trace appended.
    prompts: int
    responses: int  # responses to each prompt: the group, plus a greedy one for `greedy_rewards`
    start_weights: bool  # whether the starting weights are read after the first step
    reference_by_token: bool  # whether `ref_logp` is read token by token, and not only as a sum
    gradient_stats: bool  # whether each loss term's gradient is measured
    rewards: bool  # whether the task must grade the responses
    moving_reference: bool  # whether the reference follows the policy, and so is in the state
    past_rewards: bool  # whether each prompt's last reward and its visits are kept
    by_prompt: bool  # whether anything is kept for each prompt, so that their ids matter

    @property
    def shape(self) -> tuple[int, int]:
        """The prompts of a plain round of sampling, and the responses to each."""
        return self.prompts, self.responses

    @classmethod
    def of(cls, method: Method) -> "Needs":
        inputs = inputs_read(method)
        has_reference = bool(inputs & OF_REFERENCE) or method.teacher_is_reference
        moving = has_reference and not is_zero(method.reference_share)
        ranks = method.offline or is_pairwise(method.loss) or method.sampling_rounds > 1
        past_rewards = bool(inputs & {"past_rewards", "visits"})
        starts = [variable.initial for variable in method.variables.values()]
        stateful = isinstance(method.advantage, Stateful)
        reads_rewards = method.advantage or method.critic or inputs & _FROM_REWARDS
        return cls(
            inputs=inputs,
            own_inputs=own_inputs_read(method),
            pairs=is_pairwise(method.loss),
            prompts=2 * method.prompts if "thinking" in inputs else method.prompts,
            responses=method.group + 1 if "greedy_rewards" in inputs else method.group,
            start_weights=method.offline or (has_reference and not moving),
            reference_by_token="ref_logp" in inputs_read(method, by_token=True),
            gradient_stats=method.gradient_stats or method.mixing is not None,
            rewards=bool(ranks or (reads_rewards and not method.reward_free)),
            moving_reference=moving,
            past_rewards=past_rewards,
            by_prompt=past_rewards or any(map(callable, starts)) or ("ids" in inputs and stateful),
        )


class Setup(struct.PyTreeNode, kw_only=True):
    """The method, the models, the task and the sizes: the first argument of each part of the step.

    It is a pytree, so `jit` takes the models' weights as arguments and does not compile them into
    the program as constants.
    """

    method: Method = _static()
    needs: Needs = _static()
    policy: Policy  # with the starting weights, so it also serves as the reference
    task: DeviceTask | None = None  # None if the responses are graded outside JAX
    teacher: Policy | None = None
    # The data's numeric columns that the method names, each `[N, ...]` for its N prompts.
    columns: dict[str, Any] = struct.field(default_factory=dict)
    mixture: Mixture | None = None  # if the prompts come from several sources
    sizes: Sizes = _static(default=Sizes())
    num_prompts: int = _static(default=1)  # in the whole data set
    reward_names: tuple[str, ...] = _static(default=())
    fixed_responses: bool = _static(default=False)  # whether the data supplies the responses
    ungraded: bool = _static(default=False)  # whether there is no reward. All then count as 0
    # Whether a user's optimiser gets `params` as they are stored, as in a run that began that way.
    stacked_optimizer: bool = _static(default=False)

    @classmethod
    def of(cls, method: Method, policy: Policy, **fields: Any) -> Any:
        return cls(method=method, needs=Needs.of(method), policy=policy, **fields)

    @property
    def top_kept(self) -> int:
        """How many of the likeliest tokens the sampler keeps at each position. Usually none."""
        if not self.needs.inputs & of_shape(BY_TOP_TOKEN):
            return 0
        top_k = getattr(self.policy, "top_k", None) or 0
        wanted = self.method.keep_top or max(_USUAL_TOP, top_k + _ROOM_FOR_TIES)
        return min(wanted, self.policy.vocabulary)

    def columns_at(self, ids: Any) -> dict[str, Any]:
        """The columns' values `[P, ...]` for the prompts with these ids."""
        return {name: jnp.asarray(x)[ids % self.num_prompts] for name, x in self.columns.items()}

    def unrounded(self) -> "Setup":
        """The setup to start a state from, whose policy has its exact weights. Not for `jit`."""
        return self.replace(policy=self.policy.replace(params=frozen.unrounded(self.policy.params)))


def on_mesh(setup: Setup) -> contextlib.AbstractContextManager[Any]:
    """A context for tracing the step, which sets the mesh and the precision of matrix products."""
    return running.tracing(setup.policy, setup.sizes.mesh, setup.sizes.platform)
