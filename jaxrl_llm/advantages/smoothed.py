"""DCPO's smooth advantage standardisation (SAS), which remembers each prompt's past rewards."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_llm._stats import Number, divide, group_moments, unit_of
from jaxrl_llm.advantages.shaping import total
from jaxrl_llm.errors import require


class Stateful(NamedTuple):
    """An advantage that keeps state from step to step, given as a pair of pure functions.

    Attributes:
        init: `init(num_prompts)` returns the first state, for a data set of that many prompts.
        update: `update(rewards, state, ids)` returns `(advantages, state)`. `ids` has shape `[P]`,
            and holds the position in the data set of each of the batch's P prompts.
    """

    init: Callable[[int], Any]
    update: Callable[..., tuple[Array, Any]]


class History(NamedTuple):
    """The state of `sas`, with a row for each of the data set's N prompts.

    Attributes:
        visits: `[N]`, how many groups of responses have been seen for each prompt.
        mean: `[N]`, the mean reward over those visits, or over the window if there is one.
        variance: `[N]`, the pooled variance of the rewards over the same visits. With rewards
            above 3e14 it may not fit in float32, and minus the standard deviation stands for it.
        recent: `[N, max_window, 2]`, the group mean and variance of each of the latest visits,
            newest first. It is None if there is no window.
    """

    visits: Array
    mean: Array
    variance: Array
    recent: Array | None

    @property
    def std(self) -> Array:
        """`[N]`, the pooled standard deviation."""
        return _std(self.variance)


def _std(stored: Array) -> Array:
    return jnp.where(stored < 0, -stored, jnp.sqrt(jnp.abs(stored)))


def _variance_in(unit: Array, stored: Array) -> Array:
    """A variance of the history, as that of the rewards divided by `unit`."""
    return jnp.where((unit > 1) | (stored < 0), (_std(stored) / unit) ** 2, stored)


def _to_store(unit: Array, variance: Array) -> Array:
    """Undo `_variance_in`."""
    return jnp.where(unit > 1, -jnp.sqrt(variance) * unit, variance)


def _standardised(centred: Array, std: Array) -> Array:
    unit = unit_of(std)  # XLA may multiply by 1 / std, which underflows
    return divide(centred / unit, std / unit)


def _pool_all(past: History, mean: Array, variance: Array) -> History:
    """Add a group's mean and variance to one prompt's statistics over all its visits."""
    unit = unit_of(jnp.stack([mean, _std(variance), past.mean, past.std]))
    i, shift = past.visits + 1, mean / unit - past.mean / unit
    earlier, own = _variance_in(unit, past.variance), _variance_in(unit, variance)
    pooled = ((i - 1) * earlier + own + (i - 1) / i * shift**2) / i
    return History(i, past.mean + shift / i * unit, _to_store(unit, pooled), None)


def _pool_recent(past: History, mean: Array, variance: Array, window: Number) -> History:
    """Record a group's mean and variance for one prompt, and pool its last `window` visits."""
    assert past.recent is not None
    recent = jnp.concatenate([jnp.stack([mean, variance])[None], past.recent[:-1]])
    used = jnp.arange(len(recent)) < jnp.minimum(past.visits + 1, window)
    means, variances = jnp.where(used, recent.T, 0)
    unit = unit_of(jnp.stack([means, _std(variances)]))
    shifts = means / unit - mean / unit  # exactly 0 while the rewards never change
    shift = shifts.mean(where=used)
    pooled = (_variance_in(unit, variances) + (shifts - shift) ** 2).mean(where=used)
    return History(past.visits + 1, mean + shift * unit, _to_store(unit, pooled), recent)


def sas(
    *,
    ddof: Number = 1,
    window: Number | None = None,
    max_window: int = 32,
    axis_name: str | None = None,
) -> Stateful:
    """DCPO's smooth advantage standardisation, which uses a prompt's history (arXiv 2509.02333).

    A visit is one group of responses to a prompt. On visit i, the reward is standardised twice.
    `A_new` uses the mean and standard deviation of this group, and `A_tot` those of all i visits
    pooled. Either is 0 if its standard deviation is 0.

        S_new = ((i - 1) * A_new + A_tot) / i
        S_tot = (A_new + (i - 1) * A_tot) / i
        A = S_new if |S_new| < |S_tot| else S_tot

    A prompt that occurs twice in a batch makes two visits, in order. A group whose rewards are all
    missing does not count as a visit.

    Args:
        ddof: A group's variance is its sum of squared deviations divided by `G - ddof`.
        window: If given, only this many of the latest visits are pooled, and i stops growing at
            this number.
        max_window: The number of visits that the state has room for when there is a window. It is
            separate from `window` so that `window` can be a traced value in a sweep.
        axis_name: The `pmap` or `shard_map` axis over which the prompts are split, if any. Every
            device then keeps the whole state.

    Returns:
        A `Stateful` whose state is a `History`. Its `update` takes rewards `[P, G]` for P prompts
            with G responses each, or `[P, G, K]` to be summed, and gives advantages `[P, G]`.

    Examples:
        The first visit gives GRPO's advantage. The second group is tied, and still gets an
        advantage, because it is worse than the prompt's history.

        >>> sas, ids = advantages.sas(), jnp.array([0])
        >>> first, state = sas.update(jnp.array([[1.0, 0, 0, 0]]), sas.init(1), ids)
        >>> second, state = sas.update(jnp.zeros((1, 4)), state, ids)
        >>> print(first)
        [[ 1.5 -0.5 -0.5 -0.5]]
        >>> print(second)
        [[-0.167 -0.167 -0.167 -0.167]]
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
        variance = jnp.where(unit_of(rewards) > 1, -group.std[0], group.variance[0])
        if window is None:
            now = _pool_all(past, group.mean[0], variance)
        else:
            now = _pool_recent(past, group.mean[0], variance, window)
        i = now.visits if window is None else jnp.minimum(now.visits, window)
        new = _standardised(group.centred, group.std)
        pooled = _standardised(jnp.nan_to_num(rewards - now.mean), now.std)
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
        # Every device needs the whole batch. Each writes its part into its own slot, and the slots
        # are summed. Unlike a gather, a sum lets shard_map see that the state stays replicated.
        mine, devices = jax.lax.axis_index(axis_name), jax.lax.axis_size(axis_name)
        slots = [jnp.zeros((devices, *x.shape), x.dtype).at[mine].set(x) for x in batch]
        every_id, every_reward = map(jnp.concatenate, jax.lax.psum(slots, axis_name))
        state, advantages = jax.lax.scan(visit, state, (every_id, every_reward))
        return advantages.reshape(devices, *batch[1].shape)[mine], state

    return Stateful(init, update)
