"""Sample ahead of training. With a lag of K, batch n is drawn by the weights of step max(0, n - K).

`State.pending` is the queue of the K batches that wait to be trained on, oldest first. It is one
`Experience` whose arrays have a first axis of K. Each batch has the prompts and the random numbers
that it would have without a lag.
"""

import jax
import jax.numpy as jnp

from jaxrl_llm.step.experience import Experience
from jaxrl_llm.step.mixture import TOTALS
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.state import State


def with_room(setup: Setup, state: State, example: Experience) -> State:
    """Give the state an empty queue for K batches like `example`. An empty place has 0 `rounds`."""
    lag = setup.method.lag
    example = example._replace(sums={k: x for k, x in example.sums.items() if k != TOTALS})
    empty = jax.tree.map(lambda x: jnp.zeros((lag, *x.shape), x.dtype), example)
    return state._replace(pending=empty)


def ahead(setup: Setup, state: State) -> State:
    """The state to sample the next batch with: the current weights, and counters moved forward.

    The counters skip the batches in the queue, so they are those of the step that will train on the
    new batch. They decide its prompts and its random numbers.
    """
    rounds = state.pending.rounds
    position = state.position + rounds.sum() * setup.method.prompts
    return state._replace(step=state.step + (rounds > 0).sum(), position=position)


def oldest(state: State) -> Experience:
    """The batch at the front of the queue, which is the next to be trained on."""
    batch: Experience = jax.tree.map(lambda x: x[0], state.pending)
    return batch


def pushed(state: State, newest: Experience) -> State:
    """Add `newest` to the back of the queue, and drop the batch at its front."""
    newest = newest._replace(sums={name: newest.sums[name] for name in state.pending.sums})
    pending = jax.tree.map(lambda x, new: jnp.roll(x, -1, 0).at[-1].set(new), state.pending, newest)
    return state._replace(pending=pending)
