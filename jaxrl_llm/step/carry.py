"""Carry unfinished groups over to the next round of sampling, so that no round waits for them.

A round has N = P + C prompts under way: C that were carried over, and P new ones. Older ones get
free slots first. The round stops at the decoding step at which P have ended, including any that
would otherwise grow too stale. The oldest P of the ended ones are trained on, and the other C are
carried over. Each token keeps the log-prob that it was drawn with.

A method that reads `thinking` has two groups for each prompt. Here they count as one, of twice the
size. The functions here run on the host, and in a sweep their arrays have a first axis of lanes.
`sampling/carrying.py` is the devices' side.
"""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxrl_llm.method import Method
from jaxrl_llm.rollout import Rollout
from jaxrl_llm.sampling.carrying import Window
from jaxrl_llm.sampling.generate import SamplerState
from jaxrl_llm.sampling.slots import Begun, no_top
from jaxrl_llm.step.setup import Setup
from jaxrl_llm.step.sizes import Sizes, ceil_div
from jaxrl_llm.step.state import State

T = TypeVar("T")


def max_staleness(method: Method) -> int:
    """The most rounds that a group is carried over. On average it is carried for C / P."""
    return method.max_staleness or 4 + ceil_div(2 * method.carry, method.prompts)


def due(age: np.ndarray, wanted: int, most_rounds: int) -> np.ndarray:
    """Which groups must end in this round, given how often each was carried over, oldest first.

    No group may be carried over more than `most_rounds` times, and each round trains on `wanted`
    groups. So if a group has S rounds left, it and the older ones that stay can number at most
    S times `wanted`. Where there are more, the oldest must end now.
    """
    rank = np.arange(age.shape[-1])
    too_many = rank + 1 - (most_rounds - age.astype(np.int64)) * wanted
    return np.asarray(rank < np.minimum(too_many.max(-1, keepdims=True), wanted))


def keeps_cache(method: Method, sizes: Sizes) -> bool:
    """An accelerator reads tokens much faster than it draws them, and has less memory to spare."""
    usual = sizes.platform == "cpu"
    return bool(method.carry and (usual if method.keep_cache is None else method.keep_cache))


def groups_each(setup: Setup) -> int:
    """The groups that are sampled for each prompt."""
    return setup.needs.prompts // setup.method.prompts


def groups_under_way(setup: Setup) -> int:
    """The groups in the sampler's batch, including any that are carried over."""
    return setup.needs.prompts + groups_each(setup) * setup.method.carry


def groups_at_once(setup: Setup) -> int:
    """The groups that an accelerator has slots for by default: at most two rounds' worth."""
    return setup.needs.prompts + groups_each(setup) * min(setup.method.carry, setup.method.prompts)


class Carried(NamedTuple):
    """The C groups that are carried over, oldest first. A response may be partial, or empty."""

    ids: Any  # [C]
    tokens: Any  # [C, G, T], like the next three
    mask: Any
    logp: Any
    entropy: Any
    finished: Any  # [C, G]
    top: Any = None  # any `top_tokens` and `top_logp`, each [C, G, T, keep_top]

    @classmethod
    def blank(cls, setup: Setup, ids: np.ndarray) -> "Carried":
        """Groups for these prompts that have no tokens yet."""
        group = groups_each(setup) * setup.needs.responses
        zeros = np.zeros((*ids.shape, group, setup.policy.max_new_tokens), np.float32)
        written = np.int32(zeros), zeros > 0, zeros, zeros, zeros[..., 0] > 0
        return cls(np.int32(ids), *written, no_top(zeros.shape, setup.top_kept))


class Places(NamedTuple):
    """What else is known of the carried groups, and of the places between them."""

    place: Any  # [C]: in the sampler's window, where a group stays until it is trained on
    age: Any  # [C]: how many times it has been carried over
    # [P]: if the run stopped within a round, the rows that its sampler had begun in the free
    # places. Otherwise -1.
    new_rows: Any

    @classmethod
    def first(cls, method: Method, lanes: tuple[int, ...]) -> "Places":
        age = np.zeros((*lanes, method.carry), np.int32)
        none = np.full((*lanes, method.prompts), -1, np.int32)
        return cls(age + np.arange(method.carry, dtype=np.int32), age, none)


class Unfinished(NamedTuple):
    """The fields of `State` that one round leaves to the next. Without `carry`, all are None."""

    carried: Any = None
    places: Any = None
    sampler: SamplerState | None = None

    @classmethod
    def of(cls, state: State) -> "Unfinished":
        return cls(state.carried, state.places, state.sampler)

    def within(self, state: State) -> State:
        return state._replace(**self._asdict())


@dataclasses.dataclass(frozen=True)
class Lineup:
    """The N groups of one round, oldest first."""

    setup: Setup
    groups: Carried
    place: np.ndarray
    age: np.ndarray

    @classmethod
    def of(cls, setup: Setup, carried: Carried, places: Places, ids: np.ndarray) -> "Lineup":
        """The carried groups, and then new ones for the rows `ids`, in the places that are free."""
        is_held = np.zeros((*ids.shape[:-1], setup.method.carry + setup.method.prompts), bool)
        np.put_along_axis(is_held, places.place, True, -1)
        free = np.argsort(is_held, -1, "stable")[..., : setup.method.prompts]
        new = Carried.blank(setup, ids), np.int32(free), np.zeros(ids.shape, np.int32)
        old = carried, places.place, places.age
        return cls(setup, *jax.tree.map(lambda *x: np.concatenate(x, ids.ndim - 1), old, new))

    def prompt_ids(self, rows: int) -> np.ndarray:
        """The sampler's prompts. An id with an empty trace is higher by the data's `rows`."""
        ids = self._by_place(self.groups.ids)[..., None] + rows * np.arange(groups_each(self.setup))
        return np.asarray(ids.reshape(*self._lanes, -1), np.int32)

    def begun(self) -> Begun:
        """The tokens so far, for a sampler that has kept nothing."""
        x = self.groups
        lengths = x.mask.sum(-1, dtype=np.int32)
        begun = Begun(x.tokens, x.mask, x.logp, x.entropy, lengths, x.finished, x.top)
        return self._in_groups_of(self.setup.needs.responses, self._by_place(begun))

    def window(self) -> Window:
        """What the sampler is to do in this round."""
        method, age = self.setup.method, self.age
        rank = np.broadcast_to(np.arange(age.shape[-1], dtype=np.int32), age.shape)
        is_due = due(age, method.prompts, max_staleness(method))
        arrays: dict[str, Any] = {"is_new": rank >= method.carry, "rank": rank, "is_due": is_due}
        return Window(**self._by_place(arrays), wanted=method.prompts)

    def split(self, rollout: Rollout) -> tuple[Rollout, np.ndarray, Unfinished]:
        """The sampler's oldest P ended groups, their ages, and the others, to be carried over."""
        wanted, each = self.setup.method.prompts, groups_each(self.setup)
        x = rollout._replace(prompts=None)  # type: ignore[arg-type]
        x = _picked(self._in_groups_of(each * self.setup.needs.responses, x), self.place)
        ended = np.all(x.finished | x.mask[..., -1], -1)
        is_taken = ended & (ended.cumsum(-1) <= wanted)
        taken, others = np.split(np.argsort(~is_taken, -1, "stable"), [wanted], -1)

        # As in any round, the groups with an empty trace come after all of those with a trace.
        first = each * _picked(self.place, taken)
        trained = _picked(rollout, np.concatenate([first + i for i in range(each)], -1))
        groups = Carried(self.groups.ids, x.tokens, x.mask, x.logp, x.entropy, x.finished, x.inputs)
        carried, place, age = _picked((groups, self.place, self.age + 1), others)
        rest = Unfinished(carried, Places(place, age, np.full(taken.shape, -1, np.int32)))
        return trained, _picked(self.age, taken), rest

    @property
    def _lanes(self) -> tuple[int, ...]:
        return tuple(self.groups.ids.shape[:-1])

    def _by_place(self, tree: T) -> T:
        return _picked(tree, np.argsort(self.place, -1))

    def _in_groups_of(self, size: int, tree: T) -> T:
        """Arrays `[groups, responses, ...]`, with so many responses to a group."""
        lanes = self._lanes
        cut: T = jax.tree.map(
            lambda x: x.reshape(*lanes, -1, size, *x.shape[len(lanes) + 2 :]), tree
        )
        return cut


def _picked(tree: T, groups: np.ndarray) -> T:
    """Each lane's `groups` of each array."""
    lanes = np.indices(groups.shape, sparse=True)[:-1]
    some: T = jax.tree.map(lambda x: x[*lanes, groups], tree)
    return some
