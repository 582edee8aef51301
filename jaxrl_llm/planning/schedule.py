"""What the sampler does with responses of known lengths: its decoding steps and its prefills.

This follows the rules of `sampling/slots.py` and `sampling/pool.py` with no model. It jumps to the
next step at which a response ends or needs another block.
"""

import heapq
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.models.cache import Room
from jaxrl_llm.sampling import prefill
from jaxrl_llm.step import carry

_ROUNDS = 4  # that are averaged, with carrying over


class DecodingSteps(NamedTuple):
    """The arrays have a number for each decoding step, from the device with the most."""

    rows: np.ndarray  # that are running
    positions: np.ndarray  # the sum of those rows' lengths so far
    prefills: int  # passes over a packed row of prompts, in each of which all the devices take part
    rereads: int  # the same for rows of responses that have tokens and no cache
    rounds: int = 1  # of sampling, that all of this is for


class Carrying(NamedTuple):
    """How groups are carried over, as in `step/carry.py`."""

    wanted: int  # groups in a round, over all devices
    max_staleness: int
    keeps_cache: bool


class _Device:
    """One device's slots, entries and pool. Its groups are numbered in the order that they came."""

    def __init__(self, room: Room) -> None:
        self.room, self.free_entries = room, room.entries
        self.lengths: list[int] = []  # of each response
        self.written: list[int] = []  # each one's tokens when it last left a slot
        self.unfinished: list[int] = []  # each group's responses that have not ended
        self.ended = 0  # groups
        self.unstored: list[int] = []  # the groups whose prompts have yet to be read
        self.waiting: list[int] = []  # a heap of the responses whose prompts are stored
        self.origins: dict[int, int] = {}  # for each running one, the step less its tokens
        self.blocks: dict[int, int] = {}  # that each running one holds
        self.used = 0  # of the pool's blocks
        self.events: list[tuple[int, int, int]] = []  # a heap of steps, responses and origins
        self.spells: list[tuple[int, int, int]] = []  # each stay in a slot: start, end and origin
        self.unread: list[int] = []  # the tokens of the responses that are to be read again

    def add(self, lengths: np.ndarray) -> int:
        """Queue a group whose responses have these `lengths`. Returns its number."""
        self.lengths += lengths.tolist()
        self.written += [0] * len(lengths)
        self.unstored.append(len(self.unfinished))
        self.unfinished.append(len(lengths))
        return self.unstored[-1]

    def drop_cache(self, now: int) -> None:
        for response in list(self.origins):
            self._leave(response, now)
        self.unstored = [group for group, left in enumerate(self.unfinished) if left]
        self.free_entries, self.waiting, self.events, self.unread = self.room.entries, [], [], []

    @property
    def can_store(self) -> int:
        return min(self.free_entries, len(self.unstored))

    @property
    def wants_prompts(self) -> bool:
        return len(self.origins) < self.room.slots and not self.waiting and self.can_store > 0

    def store(self, most: int) -> None:
        for _ in range(min(most, self.can_store)):
            first = self.unstored.pop(0) * self.room.group
            responses = range(first, first + self.room.group)
            self.waiting += [i for i in responses if self.written[i] < self.lengths[i]]
            self.free_entries -= 1

    def advance(self, now: int) -> None:
        """End and grow the responses whose time it is, and then fill the free slots."""
        while self.events and self.events[0][0] == now:
            _, response, origin = heapq.heappop(self.events)
            if self.origins.get(response) != origin:  # it has given up its slot since
                continue
            if now - origin < self.lengths[response]:
                self._hold(response, now)
                continue
            self._leave(response, now)
            self.unfinished[response // self.room.group] -= 1
            if not self.unfinished[response // self.room.group]:
                self.free_entries, self.ended = self.free_entries + 1, self.ended + 1
        while self.room.pool and self.used > self.room.pool:
            heapq.heappush(self.waiting, last := max(self.origins))
            self._leave(last, now)
        while self.waiting and len(self.origins) < self.room.slots:
            tokens = self.written[self.waiting[0]]
            wanted = self.used + len(self.origins) + self._blocks_for(tokens)
            if self.room.pool and wanted > self.room.pool:
                break
            self.origins[response := heapq.heappop(self.waiting)] = now - tokens
            self.unread += [tokens] if tokens else []
            self._hold(response, now)

    def _blocks_for(self, tokens: int) -> int:
        return min((tokens + self.room.drafts) // self.room.block + 1, self.room.blocks_each)

    def _hold(self, response: int, now: int) -> None:
        """Give a running response its blocks, and note when it will end or need another."""
        origin, room = self.origins[response], self.room
        blocks, until = self._blocks_for(now - origin), self.lengths[response]
        self.used += blocks - self.blocks.get(response, 0)
        self.blocks[response] = blocks
        if room.pool and blocks < room.blocks_each:
            until = min(until, blocks * room.block - room.drafts)
        heapq.heappush(self.events, (origin + until, response, origin))

    def _leave(self, response: int, now: int) -> None:
        origin = self.origins.pop(response)
        self.spells.append((origin + self.written[response], now, origin))
        self.written[response] = now - origin
        self.used -= self.blocks.pop(response)

    def rows_to_reread(self, prompt: float, row: int) -> int:
        """How many packed rows the `unread` responses take, each after a copy of its prompt."""
        rows, filled = 0, float(row)
        while self.unread:
            tokens = prompt + self.unread.pop(0)
            rows, filled = (rows, filled + tokens) if filled + tokens <= row else (rows + 1, tokens)
        return rows

    def usage(self, steps: int) -> np.ndarray:
        """The running rows and the sum of their positions, `[2, steps]`."""
        running = [(x + self.written[i], steps, x) for i, x in self.origins.items()]
        starts, ends, origins = np.array(self.spells + running).T

        def while_running(values: np.ndarray) -> np.ndarray:
            changes = np.bincount(starts, values, steps + 1) - np.bincount(ends, values, steps + 1)
            return changes.cumsum()[:-1]

        rows = while_running(np.ones(len(starts)))
        return np.stack([rows, rows * np.arange(1, steps + 1) - while_running(origins)])


class _Devices:
    """All the devices, which take their steps together. Prompts have `prompt` tokens each."""

    def __init__(self, count: int, room: Room, prompt: float, usual_row: int) -> None:
        self.each, self.prompt = [_Device(room) for _ in range(count)], prompt
        self.in_a_prefill = max(1, int(prefill.row_length(room, usual_row) // prompt))
        self.begun_row = prefill.begun_length(room, usual_row)
        self.now = self.prefills = self.rereads = 0

    def run(self, is_enough: Callable[[], bool] = lambda: False) -> None:
        changed = self.each
        while not is_enough():
            # A slot that is idle for want of a prompt stops the decoding everywhere.
            while any(device.wants_prompts for device in changed):
                self.prefills, changed = self.prefills + 1, self.each
                for device in changed:
                    device.store(self.in_a_prefill)
                    device.advance(self.now)
            self.rereads += max(x.rows_to_reread(self.prompt, self.begun_row) for x in changed)
            if not (busy := [device for device in self.each if device.origins]):
                return
            self.now = min(device.events[0][0] for device in busy)
            changed = [device for device in busy if device.events[0][0] == self.now]
            for device in changed:
                device.advance(self.now)

    def work(self, since: int = 0, rounds: int = 1) -> DecodingSteps:
        rows, positions = np.max([device.usage(self.now) for device in self.each], 0)[:, since:]
        return DecodingSteps(rows, positions, self.prefills, self.rereads, rounds)


def schedule(lengths: np.ndarray, room: Room, prompt: float, usual_row: int) -> DecodingSteps:
    """Follow responses of `lengths` `[devices, P, G]` to prompts of `prompt` tokens each."""
    devices = _Devices(len(lengths), room, prompt, usual_row)
    for device, groups in zip(devices.each, lengths, strict=True):
        for group in groups:
            device.add(group)
    devices.run()
    return devices.work()


def carried_schedule(
    lengths: np.ndarray, room: Room, prompt: float, usual_row: int, rule: Carrying
) -> DecodingSteps:
    """As `schedule`, for a few rounds once those have settled. `lengths` fills the window.

    The groups that join later have the same lengths again, in another order.
    """
    devices = _Devices(len(lengths), room, prompt, usual_row)
    later, rng = lengths.reshape(-1, room.group), np.random.default_rng(0)
    # The groups under way, oldest first: each one's device, its number there, and its first round.
    window = [(x, x.add(y), 0) for x, own in zip(devices.each, lengths, strict=True) for y in own]
    settled, since = -(-len(window) // rule.wanted) + 1, 0
    for number in range(settled + _ROUNDS):
        if number == settled:
            since, devices.prefills, devices.rereads = devices.now, 0, 0
        ages = number - np.array([first for *_, first in window])
        due = window[: carry.due(ages, rule.wanted, rule.max_staleness).sum()]

        def is_enough(due: list[Any] = due, ended: int = (number + 1) * rule.wanted) -> bool:
            has_enough = sum(device.ended for device in devices.each) >= ended
            return has_enough and not any(device.unfinished[group] for device, group, _ in due)

        devices.run(is_enough)
        taken = [x for x in window if not x[0].unfinished[x[1]]][: rule.wanted]
        window = [x for x in window if x not in taken]
        new = rng.choice(later, rule.wanted, replace=False)
        window += [(x, x.add(y), number + 1) for (x, *_), y in zip(taken, new, strict=True)]
        if not rule.keeps_cache:
            for device in devices.each:
                device.drop_cache(devices.now)
    return devices.work(since, _ROUNDS)
