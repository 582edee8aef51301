"""Choose the sampler's sizes on one device: its caches, and the rows of its decoding loops.

Towards the end of a rollout only a few responses still run. So the loop is also compiled for up to
three smaller numbers of rows, and moves to a narrower copy as responses end. The cache stays where
it is. For a model of 135M weights, the copies repay their compiling from about 7,500 tokens in a
device's slots.

On a CPU, a step of 8 rows takes nearly twice as long as a step of one. So with fewer than 8 slots,
as in `chat`, the loop is compiled both with drafts and without. That doubles the time of compiling,
so with one slot and a limit of 1,024 tokens, drafts begin at about 1B weights.
"""

from typing import NamedTuple

from jaxrl_llm.models import Config, costs
from jaxrl_llm.models.architecture import DeltaLayer, Kind, window_in_effect
from jaxrl_llm.models.cache import Room
from jaxrl_llm.models.config import layer_kinds
from jaxrl_llm.sampling import drafts

# Further copies of the loop, and a pool, are compiled only if the model's active weights times the
# tokens in a device's slots reach this number. Less work would not repay the compiling.
_WORTHWHILE = 1e12
# Drafts are compiled only if the active weights times a response's limit in tokens reach this.
_WORTH_DRAFTING = 4e9
_MOST_WIDTHS = 4
_SPARE_ENTRIES = 16  # so that a refill finds its prompt stored, and a row of prompts is full
# A pool has at least a quarter of what its slots could ever need. Responses whose mean length is a
# quarter of the limit use about a fifth.
_OVERBOOKING = 4
_SHORTEST_POOLED = 4  # blocks in the longest response. With fewer, a pool saves little


class Limits(NamedTuple):
    """What suits a kind of device."""

    fewest_rows: int  # a decoding step with fewer rows is not much quicker
    most_slots: int  # a step with more rows is no quicker for each row
    prefill_tokens: int  # in a packed row of prompts
    # With fewer slots than `fewest_rows`, drafts add rows and so slow a step down. A step then has
    # drafts only if they are expected to give at least this many extra tokens.
    least_gain: float = 0
    # A draft is checked only if its chance of being right is at least this. It is higher on an
    # accelerator, whose kernels read the response's whole cache again for each draft.
    least_chance: float = 0.1

    @classmethod
    def of(cls, platform: str, config: Config) -> "Limits":
        if platform == "cpu":
            return cls(8, 64, 384, least_gain=1.0)
        if config.experts:  # each row reads experts of its own, and shares them with few others
            return cls(16, 2048, 4096, least_chance=0.25)
        return cls(64, 512, 4096, least_chance=0.25)


class Loops(NamedTuple):
    """A device's caches, and the numbers of rows that its decoding loop is compiled for.

    The first width has a row for each slot, and the last is the one with any drafts. If that is
    wider than the first, it is used only for steps at which the drafts look good enough.
    """

    room: Room
    widths: tuple[int, ...]

    @classmethod
    def of(
        cls,
        room: Room,
        prompts: int,
        config: Config,
        limits: Limits,
        *,
        stops: bool,
        narrow: bool,
        sparse: bool = False,
        drafted: bool = True,
    ) -> "Loops":
        """The loops for a device's `prompts`, in the memory of a `reserved` room.

        `stops` is whether a response can end before the limit. `drafted` is whether drafts are
        allowed. `narrow` and `sparse` are as in `Sampler`.
        """
        if stops:
            room = _pooled(room, prompts, config, limits)
        fewest, widths = limits.fewest_rows, [room.slots]
        if narrow and room.slots > fewest and (sparse or (stops and _is_worthwhile(config, room))):
            halves = [-(-room.slots // 2**i) for i in range(_MOST_WIDTHS - 1)]
            widths = [*(x for x in halves if x > fewest), fewest]
        if not (narrow and drafted and widths[-1] <= fewest and _can_draft(room, config)):
            return cls(room, tuple(widths))
        if room.slots < fewest:
            wider = min(fewest, room.slots * (1 + drafts.MOST))
            if not limits.least_gain:
                widths = [wider]
            elif _is_worthwhile(config, room):
                widths = [room.slots, wider]
            else:
                return cls(room, tuple(widths))
        room = room._replace(drafts=drafts.MOST)
        return cls(room, tuple(widths))


def reserved(prompts: int, prompt_length: int, slots: int, length: int, group: int) -> Room:
    """The room for `slots` responses of the greatest length, and entries to keep those slots busy.

    One long response keeps its prompt's entry occupied while other groups come and go. So there are
    more entries than groups in the slots, as many as take no more memory than the slots do.
    """
    slots, prompt_length = min(slots, prompts * group), max(prompt_length, 1)
    in_use = min(slots, -(-slots // group) + slots * length // prompt_length)
    entries = min(prompts, in_use + min(_SPARE_ENTRIES, -(-slots // 2)))
    return Room(entries, prompt_length, slots, length, group)


def _pooled(room: Room, prompts: int, config: Config, limits: Limits) -> Room:
    """As many slots as the memory of `room` can serve if they share a pool, or else `room`."""
    most = min(prompts * room.group, _OVERBOOKING * room.slots, limits.most_slots)
    whole = [x for x in layer_kinds(config) if _keeps_all(x, room)]
    if not _is_worthwhile(config, room) or not whole or room.blocks_each < _SHORTEST_POOLED:
        return room

    # Memory is counted in numbers of 16 bits. A delta layer's state and the logits have 32.
    position, state = 2 * config.kv_heads * config.head_dim, 2 * costs.state_size(config)
    block = position * len(whole) * room.block
    entry = position * costs.keys_seen(config, room.prompt_length) + state
    rings = position * (costs.keys_seen(config, room.length) - len(whole) * room.length)
    slot = rings + state + 6 * config.vocab_size
    budget = room.entries * entry + room.slots * (slot + room.blocks_each * block)
    for slots in range(most, room.slots, -1):
        wider = reserved(prompts, room.prompt_length, slots, room.length, room.group)
        pool = int((budget - wider.entries * entry - slots * slot) // block)
        if pool >= max(2, slots / _OVERBOOKING) * room.blocks_each:
            return wider._replace(pool=pool)
    return room


def _keeps_all(kind: Kind, room: Room) -> bool:
    """Whether a layer's cache has every position of a response, and not a ring or a state."""
    return not isinstance(kind, DeltaLayer) and not window_in_effect(kind.window, room.longest)


def _can_draft(room: Room, config: Config) -> bool:
    """Whether drafts are possible, and the model and its responses large enough to repay them.

    A sliding window's cache and a delta layer's state overwrite what they held at each token, so
    they could not forget a draft that turns out to be wrong.
    """
    can = all(_keeps_all(x, room) for x in layer_kinds(config))
    return can and config.active_weights * room.length >= _WORTH_DRAFTING


def _is_worthwhile(config: Config, room: Room) -> bool:
    return config.active_weights * room.slots * room.length >= _WORTHWHILE
