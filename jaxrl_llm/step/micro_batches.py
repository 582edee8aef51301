"""Run a network over a batch in micro-batches of one compiled shape.

A micro-batch is as much as fits in memory at once. How a batch is cut changes results only by
rounding. A language model's micro-batch is one packed row of tokens on each device, which holds as
many responses as it has room for. Any other policy gets a few groups of the padded `[P, G, T]`
arrays, which are called the grid.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import most_in_lanes
from jaxrl_llm.models import layout
from jaxrl_llm.policies import Policy, running
from jaxrl_llm.rollout import Prompts, Rollout, Scores
from jaxrl_llm.sampling.network import Network
from jaxrl_llm.sampling.packing import PackedRows, pack
from jaxrl_llm.sampling.repeats import Repeats
from jaxrl_llm.sampling.score import packed_scores, packed_states
from jaxrl_llm.step.sizes import Sizes, ceil_div

T = TypeVar("T")
Outputs = dict[str, Array]  # each [P, G, T]
_Rows = tuple[PackedRows, PackedRows | None]  # after the policy's prompts, and after a teacher's


class Batch(NamedTuple):
    """A rollout, and a pytree of `[P, G, ...]` inputs that is sliced along with it."""

    rollout: Rollout
    inputs: Any

    def take(self, groups: Array) -> "Batch":
        """The groups at these indices. An index past the end gives a fully masked group."""
        real = groups < len(self.rollout.mask)

        def rows(x: Array) -> Array:
            # Gathering booleans is slow to compile for a TPU.
            wide = x.astype(jnp.int32) if x.dtype == bool else x
            taken = jnp.take(wide, groups, 0, mode="clip")
            return taken > 0 if x.dtype == bool else taken

        rollout, inputs = jax.tree.map(rows, self)
        return Batch(rollout._replace(mask=rollout.mask & real[..., None, None]), inputs)


class MicroBatch(NamedTuple):
    """The responses that the network is run on at once. A response is never split between two.

    Attributes:
        rollout: Its mask is true only for this micro-batch's responses. With packing, its arrays
            keep the shape of the whole batch.
        inputs: The batch's inputs, in the same shape.
        packed: The same responses as packed rows, or None for a policy that is run on the grid.
        device_bytes: One device's memory, which decides how much the backward pass recomputes.
        informed: The rollout and the rows with a teacher's prompts, if it has its own. Each
            response has the same columns there as in `packed`.
        most_targets: No packed row of the whole batch has more tokens to train on. Every device
            knows this without asking the others.
        repeats: If given, `packed` holds only one of the responses that repeat each other.
    """

    rollout: Rollout
    inputs: Any
    packed: PackedRows | None = None
    device_bytes: float | None = None
    informed: tuple[Rollout, PackedRows | None] | None = None
    most_targets: Array | None = None
    repeats: Repeats | None = None

    @property
    def longest(self) -> int:
        """The most tokens that the network reads for one prompt and one of its responses."""
        return self.rollout.prompts.tokens.shape[1] - 1 + self.rollout.tokens.shape[2]

    @property
    def for_teacher(self) -> "MicroBatch":
        if self.informed is None:
            return self
        return self._replace(rollout=self.informed[0], packed=self.informed[1])

    def network(self, policy: Any, headless: bool = False) -> Network:
        """The network that runs `policy` on the packed rows."""
        assert self.packed is not None
        tokens = self.packed.tokens.size
        return running.network(policy, tokens, headless=headless, device_bytes=self.device_bytes)

    def scores(self, policy: Any) -> Scores:
        """The log-probs and entropies `[P, G, T]` of these responses under `policy`."""
        if self.packed is None:
            scores: Scores = policy.score(self.rollout)
            return scores
        scores = packed_scores(self.network(policy), self.packed, self.longest)
        return Scores(*map(self._to_grid, scores))

    def from_states(self, policy: Any, head: Callable[[Array], Array]) -> Array:
        """Apply `head` to the hidden state before each token, giving `[P, G, T]`, as for values."""
        if self.packed is None:
            return head(policy.states(self.rollout))
        values = head(packed_states(self.network(policy, headless=True), self.packed, self.longest))
        return self._to_grid(values)

    def _to_grid(self, values: Array) -> Array:
        """Give each of these responses' tokens its entry of `values` `[rows, N]`, and others 0."""
        assert self.packed is not None
        grid = self.packed.to_grid(values, self.rollout.mask.shape)
        return jnp.where(self.rollout.mask, self.repeats.spread(grid), 0) if self.repeats else grid


def fold(
    function: Callable[[T, MicroBatch], tuple[T, Outputs]],
    total: T,
    names: Sequence[str],
    policy: Policy,
    batch: Batch,
    sizes: Sizes,
    whole_groups: bool = False,
    teacher_prompts: Prompts | None = None,
    keep_repeats: bool = False,
) -> tuple[T, Outputs, Array | None]:
    """Call `total, outputs = function(total, micro_batch)` on each micro-batch in turn.

    Args:
        function: Adds one micro-batch's part to `total`, and gives arrays `[P, G, T]` by name.
        total: The start of a sum, such as a gradient. It must be zeros, or None for no sum.
        names: The outputs to collect.
        policy: Decides whether the micro-batches are packed rows or parts of the grid.
        batch: What to cut into micro-batches. Masked responses are left out where possible.
        sizes: The size of a micro-batch, and the devices that share it.
        whole_groups: Keep the responses to a prompt in one micro-batch, as a loss on pairs needs.
        teacher_prompts: Other prompts, after which `function` also reads the responses.
        keep_repeats: Pack identical responses separately, for a `function` that reads each
            token's inputs at its column.

    Returns:
        The final total, the named outputs for the whole batch, and how full the packed rows were.
            The last is the number of tokens that they held and had room for, or None without
            packing.
    """
    if not running.packs(policy):
        return *_fold_grid(
            function, total, names, batch, sizes, whole_groups, teacher_prompts
        ), None
    rollout, devices = batch.rollout, sizes.data_shards
    width = sizes.row_length(_widest(rollout, teacher_prompts), rollout.mask.shape, whole_groups)
    repeats = None if keep_repeats or rollout.mask.shape[1] == 1 else Repeats.of(rollout)
    distinct = rollout._replace(mask=repeats.merged(rollout.mask)) if repeats else rollout
    packing = pack(distinct, width, whole_groups, teacher_prompts)
    most_targets = packing.most_targets

    def rows(i: Array) -> _Rows:
        if teacher_prompts is None:
            return packing.take(i * devices, devices, width), None
        own, informed = packing.after(rollout.prompts), packing.after(teacher_prompts)
        return own.take(i * devices, devices, width), informed.take(i * devices, devices, width)

    def add(carry: tuple[T, Outputs], both: _Rows) -> tuple[T, Outputs]:
        packed, informed = layout.by_prompt(both)
        held = packed.to_grid(jnp.ones_like(packed.places), rollout.mask.shape)
        mask = jnp.logical_and(repeats.spread(held) if repeats else held, rollout.mask)
        part = MicroBatch(rollout._replace(mask=mask), batch.inputs, packed, sizes.device_bytes)
        part = _informed(part, teacher_prompts, informed)
        part = part._replace(most_targets=most_targets, repeats=repeats)
        total, outputs = function(carry[0], part)
        return total, {name: jnp.where(mask, outputs[name], x) for name, x in carry[1].items()}

    count = -(-packing.rows // devices)
    start = total, {name: jnp.zeros(rollout.mask.shape) for name in names}
    total, outputs = _sum_over(count, rows, add, start)
    return total, outputs, jnp.stack([packing.tokens, count * devices * width]).astype(float)


def _widest(rollout: Rollout, others: Prompts | None) -> int:
    return max(x.tokens.shape[1] for x in (rollout.prompts, others or rollout.prompts))


def _informed(part: MicroBatch, prompts: Prompts | None, rows: PackedRows | None) -> MicroBatch:
    if prompts is None:
        return part
    return part._replace(informed=(part.rollout._replace(prompts=prompts), rows))


def _sum_over(
    count: Array, rows: Callable[[Array], _Rows], add: Callable[[T, _Rows], T], zeros: T
) -> T:
    """Run `add` on `count` micro-batches, of which `rows(i)` builds number `i`.

    Each replica on the mesh's data axis keeps a sum of its own, and these are added at the end.
    Gradients therefore cross that axis once for each update, and not for each micro-batch.
    """

    def loop(add: Callable[[T, _Rows], T], start: T) -> T:
        with jax.named_scope("micro_batches"):
            end: T = jax.lax.fori_loop(0, most_in_lanes(count), lambda i, x: add(x, rows(i)), start)
        return end

    replicas = layout.sizes().get("data", 1)
    if replicas == 1:
        return loop(add, zeros)

    def add_on_each(sums: T, packed: _Rows) -> T:
        shares = jax.tree.map(lambda x: x.reshape(replicas, -1, x.shape[-1]), packed)
        after: T = layout.on_each_replica(add)(sums, shares)
        return after

    each = jax.tree.map(lambda x: jnp.broadcast_to(x, (replicas, *x.shape)), zeros)
    sums = loop(add_on_each, layout.on_each_replica(layout.as_weights)(each))
    total: T = layout.as_weights(jax.tree.map(lambda x: x.sum(0), sums))
    return total


def map_tokens(
    function: Callable[[MicroBatch], Array], policy: Policy, rollout: Rollout, sizes: Sizes
) -> Array:
    """Apply `function` to each micro-batch of a rollout, and join the results as `[P, G, T]`."""

    def one(_: None, part: MicroBatch) -> tuple[None, Outputs]:
        return None, {"each": function(part)}

    return fold(one, None, ["each"], policy, Batch(rollout, None), sizes)[1]["each"]


def _fold_grid(
    function: Callable[[T, MicroBatch], tuple[T, Outputs]],
    total: T,
    names: Sequence[str],
    batch: Batch,
    sizes: Sizes,
    whole_groups: bool,
    teacher_prompts: Prompts | None,
) -> tuple[T, Outputs]:
    """`fold` for a policy that is not packed. A micro-batch that is all masked is skipped."""
    shape, devices = batch.rollout.mask.shape, sizes.data_shards
    at_once, responses = sizes.grid(_widest(batch.rollout, teacher_prompts), shape, whole_groups)
    rows = _in_rows(batch, responses)
    informed = jax.tree.map(lambda x: jnp.repeat(x, shape[1] // responses, 0), teacher_prompts)
    rows = rows._replace(inputs=(rows.inputs, informed))
    count = ceil_div(len(rows.rollout.mask), at_once * devices)
    each = ceil_div(len(rows.rollout.mask), count * devices) * devices

    def one(total: T, part: Batch) -> tuple[T, Outputs]:
        def run() -> tuple[T, Outputs]:
            rollout, (inputs, prompts) = layout.by_prompt(part)
            after, outputs = function(total, _informed(MicroBatch(rollout, inputs), prompts, None))
            return after, {name: zeros + outputs[name] for name in names}

        zeros = jnp.zeros(part.rollout.mask.shape)
        if count == 1:
            return run()
        result: tuple[T, Outputs] = jax.lax.cond(
            most_in_lanes(part.rollout.mask), run, lambda: (total, dict.fromkeys(names, zeros))
        )
        return result

    total, outputs = jax.lax.scan(
        one, total, rows.take(jnp.arange(count * each).reshape(count, -1))
    )
    real = len(rows.rollout.mask)
    return total, {k: x.reshape(count * each, -1)[:real].reshape(shape) for k, x in outputs.items()}


def _in_rows(batch: Batch, responses: int) -> Batch:
    """Split each group into rows of `responses` responses, each with a copy of the prompt."""
    parts = batch.rollout.tokens.shape[1] // responses
    prompts = jax.tree.map(lambda x: jnp.repeat(x, parts, 0), batch.rollout.prompts)
    rest = Batch(batch.rollout._replace(prompts=None), batch.inputs)  # type: ignore[arg-type]
    rollout, inputs = jax.tree.map(lambda x: x.reshape(-1, responses, *x.shape[2:]), rest)
    return Batch(rollout._replace(prompts=prompts), inputs)
