"""DCPO's smooth advantage standardisation (SAS), which remembers each prompt (2509.02333)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm._stats import Number, divide, group_moments
from jaxrl_llm.advantages.shaping import total
from jaxrl_llm.errors import require


class Stateful(NamedTuple):
    """An advantage that remembers, over explicit state.

    `init(num_prompts)` gives the state, and `update(rewards, state, ids)` gives
    `(advantages, state)`, where `ids` `[P]` are the prompts' positions in the data set.
    """

    init: Callable[[int], Any]
    update: Callable[..., tuple[Array, Any]]


class History(NamedTuple):
    """SAS's state, with a row for each of N prompts."""

    visits: Array  # [N]
    mean: Array  # [N]
    variance: Array  # [N]
    recent: Array | None  # [N, max_window, 2]: group mean and variance, newest first


def _pool_all(past: History, mean: Array, variance: Array) -> History:
    i, shift = past.visits + 1, mean - past.mean
    pooled = ((i - 1) * past.variance + variance + (i - 1) / i * shift**2) / i
    return History(i, past.mean + shift / i, pooled, None)


def _pool_recent(past: History, mean: Array, variance: Array, window: Number) -> History:
    assert past.recent is not None
    recent = jnp.concatenate([jnp.stack([mean, variance])[None], past.recent[:-1]])
    used = jnp.arange(len(recent)) < jnp.minimum(past.visits + 1, window)
    shifts = recent[:, 0] - mean  # exactly 0 while the rewards never change
    shift = shifts.mean(where=used)
    pooled = (recent[:, 1] + (shifts - shift) ** 2).mean(where=used)
    return History(past.visits + 1, mean + shift, pooled, recent)


def sas(
    *,
    ddof: Number = 1,
    window: Number | None = None,
    max_window: int = 32,
    axis_name: str | None = None,
) -> Stateful:
    """Standardise by the group and by all of the prompt's visits, and keep the smaller blend.

    On visit i, with `A_new` standardised by this group and `A_tot` by the pooled visits, the
    advantage is whichever of `((i-1) A_new + A_tot) / i` and `(A_new + (i-1) A_tot) / i` is nearer
    to 0. A prompt that occurs twice in a batch makes two visits, in order.

    With `window`, only that many visits are pooled and i stops there. `max_window` sizes the
    state, so that `window` can be traced. With `axis_name`, every device keeps the whole state.
    """
    if isinstance(window, int | float):
        require(
            1 <= window <= max_window,
            f"window must be from 1 to max_window ({max_window}), not {window}.",
        )

    def init(num_prompts: int) -> History:
        recent = None if window is None else jnp.zeros((num_prompts, max_window, 2))
        shape = (num_prompts,)
        return History(jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros(shape), recent)

    def visit(state: History, entry: tuple[Array, Array]) -> tuple[History, Array]:
        index, rewards = entry
        group = group_moments(rewards, ddof)
        past = jax.tree.map(lambda x: x[index], state)
        if window is None:
            now = _pool_all(past, group.mean[0], group.variance[0])
        else:
            now = _pool_recent(past, group.mean[0], group.variance[0], window)
        i = now.visits if window is None else jnp.minimum(now.visits, window)
        new = divide(group.centred, jnp.sqrt(group.variance))
        pooled = divide(jnp.nan_to_num(rewards - now.mean), jnp.sqrt(now.variance))
        mostly_new, mostly_pooled = ((i - 1) * new + pooled) / i, (new + (i - 1) * pooled) / i
        blend = jnp.where(jnp.abs(mostly_new) < jnp.abs(mostly_pooled), mostly_new, mostly_pooled)
        now = jax.tree.map(lambda x, y: jnp.where(group.known[0] > 0, x, y), now, past)
        return jax.tree.map(lambda rows, row: rows.at[index].set(row), state, now), blend

    def update(rewards: ArrayLike, state: History, ids: ArrayLike) -> tuple[Array, History]:
        batch = jnp.asarray(ids), total(rewards)
        chex.assert_equal_shape_prefix(batch, 1)
        if axis_name is None:
            state, advantages = jax.lax.scan(visit, state, batch)
            return advantages, state
        # A sum over devices, unlike a gather, tells shard_map that the state stays replicated.
        mine, devices = jax.lax.axis_index(axis_name), jax.lax.axis_size(axis_name)
        slots = [jnp.zeros((devices, *x.shape), x.dtype).at[mine].set(x) for x in batch]
        every_id, every_reward = map(jnp.concatenate, jax.lax.psum(slots, axis_name))
        state, advantages = jax.lax.scan(visit, state, (every_id, every_reward))
        return advantages.reshape(devices, *batch[1].shape)[mine], state

    return Stateful(init, update)
