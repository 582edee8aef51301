"""Run a network over a batch in micro-batches, each no larger than its tokens need."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_llm._stats import most_in_lanes
from jaxrl_llm.models import layout
from jaxrl_llm.policies import Policy
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.training.batches import Batch, ceil_div
from jaxrl_llm.training.settings import Settings

T = TypeVar("T")
Outputs = dict[str, Array]  # each [P, G, T]
_PASS_TOKENS = {"cpu": 1024}  # for each device, when micro_batch is not set
_ACCELERATOR_PASS_TOKENS = 8192


def _pass_shape(rollout: Rollout, settings: Settings, whole_groups: bool) -> tuple[int, int]:
    """How many groups a pass holds on each device, and how many responses of each."""
    _, group, length = rollout.tokens.shape
    if settings.micro_batch is None:
        budget = _PASS_TOKENS.get(settings.mesh.devices.flat[0].platform, _ACCELERATOR_PASS_TOKENS)
        return max(1, budget // (rollout.prompts.tokens.shape[1] + group * length)), group
    if whole_groups:
        return max(1, settings.micro_batch // group), group
    responses = max(n for n in range(1, group + 1) if group % n == 0 and n <= settings.micro_batch)
    return settings.micro_batch // responses, responses


def _rows(batch: Batch, responses: int) -> Batch:
    """`batch` in rows of so many responses. A group that fills several repeats its prompt."""
    parts = batch.rollout.tokens.shape[1] // responses
    prompts = jax.tree.map(lambda x: jnp.repeat(x, parts, 0), batch.rollout.prompts)
    rest = Batch(batch.rollout._replace(prompts=None), batch.extras)  # type: ignore[arg-type]
    rollout, extras = jax.tree.map(lambda x: x.reshape(-1, responses, *x.shape[2:]), rest)
    return Batch(rollout._replace(prompts=prompts), extras)


def _schedule(
    policy: Policy, rows: Rollout, at_once: int, devices: int
) -> tuple[Array, list[tuple[Policy, Array | int]]]:
    """The rows of each pass, fullest first, and each copy of the policy with the pass it ends at.

    Passes that hold nothing come after the last of those.
    """
    used = policy._positions_used(rows)
    passes = ceil_div(len(used), at_once * devices)
    each = ceil_div(len(used), passes * devices)
    copies, order = policy._capacities(each * used.shape[1]), jnp.arange(passes * each * devices)
    if not copies:
        return order.reshape(passes, -1), [(policy, passes)]
    counts = jnp.pad(used.sum(-1), (0, len(order) - len(used)))
    order = jnp.argsort(-counts).reshape(passes, each, devices).swapaxes(1, 2)
    needs = counts[order].sum(-1).max(-1)
    ends = [most_in_lanes((needs > smaller).sum()) for smaller in [*copies, 0][1:]]
    return order.reshape(passes, -1), list(zip(copies.values(), ends, strict=True))


def each_pass(
    function: Callable[[Policy, T, Batch], tuple[T, Outputs]],
    total: T,
    names: Sequence[str],
    policy: Policy,
    batch: Batch,
    settings: Settings,
    whole_groups: bool = False,
) -> tuple[T, Outputs]:
    """Fold `function(policy, total, part)` over micro-batches, and gather its outputs, `names`.

    Each pass gets the copy of `policy` that is just large enough for its unmasked tokens.
    """
    at_once, responses = _pass_shape(batch.rollout, settings, whole_groups)
    rows, shape = _rows(batch, responses), batch.rollout.mask.shape
    order, copies = _schedule(policy, rows.rollout, at_once, settings.data_shards)
    passes = rows.take(order)

    def one(sized: Policy, i: Array, carry: tuple[T, Outputs]) -> tuple[T, Outputs]:
        rollout, extras = jax.tree.map(lambda x: x[i], passes)
        # A lone pass must depend on i too, or the compiler lifts it out of every size's loop.
        rollout = rollout._replace(mask=rollout.mask & (i < len(order)))
        total, outputs = function(sized, carry[0], layout.by_prompt(Batch(rollout, extras)))
        return total, {name: x.at[i].set(outputs[name]) for name, x in carry[1].items()}

    start: Array | int = 0
    outputs = {name: jnp.zeros(passes.rollout.mask.shape) for name in names}
    for sized, end in copies:
        total, outputs = jax.lax.fori_loop(start, end, partial(one, sized), (total, outputs))
        start = end
    back = jnp.argsort(order.ravel())[: len(rows.rollout.mask)]
    return total, {k: x.reshape(order.size, -1)[back].reshape(shape) for k, x in outputs.items()}


def each_token(
    function: Callable[[Policy, Rollout], Array],
    policy: Policy,
    rollout: Rollout,
    settings: Settings,
) -> Array:
    """`function`'s `[P, G, T]` for a whole rollout, computed one micro-batch at a time."""

    def one(sized: Policy, _: None, part: Batch) -> tuple[None, Outputs]:
        return None, {"each": function(sized, part.rollout)}

    return each_pass(one, None, ["each"], policy, Batch(rollout, None), settings)[1]["each"]
