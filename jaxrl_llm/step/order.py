"""The order of the prompts: a method's curriculum, or else epochs that are each shuffled anew.

If the data's sources have weights, those choose each prompt's source, and the curriculum or the
source's own epochs choose among its rows.

Device tasks shuffle with JAX and text tasks with NumPy. None of these orders may change, since a
stored run works out its next prompts from its seed and position when it resumes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm import _by_name
from jaxrl_llm.errors import require
from jaxrl_llm.step.mixture import Mixture
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State, Use, shared_inputs

_GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio, whose multiples spread most evenly


def position(setup: Setup, state: State, attempt: Any) -> Any:
    """How many prompts the run has drawn before round number `attempt` of the current step."""
    return state.position + attempt * setup.method.prompts


def rounds_to_fill(setup: Setup) -> int:
    """How many rounds' prompts it takes to make up the groups that a run starts to carry."""
    return -(-setup.method.carry // setup.method.prompts)


def _next(count: int, size: int, start: Any, shuffled: Callable[[Any], Any]) -> Any:
    """The next `count` prompts, from place `start` in the endless sequence of shuffled epochs.

    `shuffled` takes the numbers of E epochs, and gives the order of the prompts in each,
    `[E, size]`.
    """
    epochs = start // size + np.arange(-(-count // size) + 1)
    return shuffled(epochs).ravel()[start % size + np.arange(count)]


def next_on_device(setup: Setup, state: State, attempt: Array) -> Array:
    """The ids `[P]` of a round's prompts, for a device task or for any task with a curriculum."""
    if setup.method.curriculum:
        return _by_curriculum(setup, state, attempt)
    if setup.num_prompts == 1:
        return jnp.zeros(setup.method.prompts, jnp.int32)

    def shuffled(epoch: Array) -> Array:
        return jax.random.permutation(state.key(Use.ORDER, epoch), setup.num_prompts)

    start = position(setup, state, attempt)
    return jnp.asarray(_next(setup.method.prompts, setup.num_prompts, start, jax.vmap(shuffled)))


def curriculum_weights(setup: Setup, state: State) -> Array:
    """The curriculum's weight `[N]` on each of the N prompts. One with weight 0 is not drawn."""
    assert setup.method.curriculum is not None
    columns = {name: jnp.asarray(x) for name, x in setup.columns.items()}
    inputs = columns | shared_inputs(state) | {"key": state.key(Use.CURRICULUM, 2 * state.step)}
    weights = jnp.asarray(_by_name.call(setup.method.curriculum, inputs), jnp.float32)
    require(
        weights.shape == (setup.num_prompts,),
        f"The curriculum returned shape {weights.shape}. It must return a weight for each of the "
        f"{setup.num_prompts} prompts that are trained on.",
    )
    # A prompt with no reward yet has a weight of NaN. It gets the highest, so that it is tried.
    highest = jnp.nanmax(weights, initial=0)
    return jnp.where(
        jnp.isnan(weights), jnp.where(highest > 0, highest, 1), jnp.maximum(weights, 0)
    )


def _by_curriculum(setup: Setup, state: State, attempt: Array) -> Array:
    """Draw a round's prompts by their weights, without replacement (the Gumbel top-k trick).

    No prompt repeats within a step until every prompt with a positive weight has been drawn.
    """
    weights = curriculum_weights(setup, state)
    mixture, may_be_drawn = setup.mixture, jnp.ones(weights.shape, bool)
    if mixture and mixture.shares:
        may_be_drawn = (jnp.array(mixture.shares) > 0)[mixture.source]
    weights = jnp.where(may_be_drawn, weights, 0)
    weights = jnp.where(weights.any(), weights, may_be_drawn)  # if all are 0, draw uniformly
    noise = jax.random.gumbel(state.key(Use.CURRICULUM, 2 * state.step + 1), weights.shape)
    ranked, count = jnp.argsort(-(jnp.log(weights) + noise)), setup.method.prompts
    if mixture and mixture.shares:
        return _from_each_source(setup, state, mixture, ranked, weights > 0)[attempt]
    return ranked[(attempt * count + jnp.arange(count)) % (weights > 0).sum()]


def _from_each_source(
    setup: Setup, state: State, mixture: Mixture, ranked: Array, is_wanted: Array
) -> Array:
    """The ids `[rounds, P]` of a step's rounds, with each source's prompts as they are `ranked`.

    A source with no wanted prompt leaves its share to the others. The shares can therefore change
    at every step, which `_interleaved` does not allow. So each round lays P evenly spaced points
    over the shares (systematic sampling), and gives each source its due to within one prompt.
    """
    count, sources = setup.method.prompts, len(mixture.names)
    rounds = setup.method.sampling_rounds + rounds_to_fill(setup)
    source = jnp.where(is_wanted, mixture.source, sources)
    ranked = ranked[jnp.argsort(source[ranked], stable=True)]
    sizes = jnp.bincount(source, length=sources)
    ends = jnp.where(sizes > 0, jnp.array(mixture.shares), 0).cumsum()

    def sources_of(number: Array) -> Array:
        shift = jax.random.bits(state.key(Use.ORDER, 0), dtype="uint32") + number * _GOLDEN
        places = jax.random.permutation(state.key(Use.ORDER, number + 1), count)
        points = (places + shift / 2.0**32) / count * ends[-1]
        return jnp.minimum(jnp.searchsorted(ends, points, "right"), ends.argmax())

    numbers = (state.position // count + jnp.arange(rounds)).astype("uint32")
    chosen = jax.vmap(sources_of)(numbers).ravel()
    earlier = jax.nn.one_hot(chosen, sources, dtype=int).cumsum(0) - 1
    turn = earlier[jnp.arange(len(chosen)), chosen] % sizes[chosen]
    return ranked[(sizes.cumsum() - sizes)[chosen] + turn].reshape(rounds, count)


@functools.lru_cache(maxsize=256)
def _shuffled_on_host(size: int, *entropy: int) -> np.ndarray:
    return np.random.default_rng([*entropy]).permutation(size).astype(np.int32)


def _from_epochs(count: int, size: int, start: int, seed: int, *stream: int) -> np.ndarray:
    def shuffled(epochs: np.ndarray) -> np.ndarray:
        return np.stack([_shuffled_on_host(size, seed, int(x), *stream) for x in epochs])

    return np.asarray(_next(count, size, start, shuffled))


def _interleaved(
    shares: Sequence[float], seed: int, start: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The sources of `count` prompts from place `start`, and how often each was drawn before.

    A source's draw number k falls due at the time `(k + phase) / share`, with a random phase from 0
    to 1, and the prompts come in the order of those times. So each source is drawn at even
    intervals, and among S sources it is never as much as S - 1 prompts from its due.
    """
    drawn = np.flatnonzero(shares)
    rates, margin = np.array(shares)[drawn, None], len(drawn) + 1
    phases = np.random.default_rng([seed, 0, 0, 1]).random(rates.shape)
    skipped = np.maximum(np.int64(start * rates) - margin, 0)  # all of which come before `start`
    turns = skipped + np.arange(count + 2 * margin + 1)
    order = np.argsort((turns + phases) / rates, None, "stable")[start - skipped.sum() :][:count]
    return drawn[order // turns.shape[1]], turns.ravel()[order]


def next_on_host(setup: Setup, seed: int, start: int) -> np.ndarray:
    """The ids `[P]` of a text task's next prompts, after `start` prompts have been drawn."""
    count, mixture = setup.method.prompts, setup.mixture
    if not (mixture and mixture.shares):
        return _from_epochs(count, setup.num_prompts, start, seed)
    sources, turns = _interleaved(mixture.shares, seed, start, count)
    ids = np.zeros(count, np.int32)
    for source in np.unique(sources).tolist():
        rows, own = np.flatnonzero(np.asarray(mixture.source) == source), turns[sources == source]
        ids[sources == source] = rows[_from_epochs(len(own), len(rows), own[0], seed, source + 1)]
    return ids
