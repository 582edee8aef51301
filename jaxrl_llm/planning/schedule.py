"""What the sampler does with responses of known lengths: its decoding steps and its prefills.

This follows the rules of `sampling/slots.py` and `sampling/pool.py` with no model. It jumps to the
next step at which a response ends or needs another block.
"""

import heapq
from typing import NamedTuple

import numpy as np

from jaxrl_llm.models.cache import Room
from jaxrl_llm.sampling import prefill


class DecodingSteps(NamedTuple):
    """The arrays have a number for each decoding step, from the device with the most."""

    rows: np.ndarray  # that are running
    positions: np.ndarray  # the sum of those rows' lengths so far
    prefills: int  # passes over a packed row of prompts, in each of which all the devices take part
    rereads: int  # the same for rows of responses that had to give up their slots


class _Device:
    """One device's slots, entries and pool. `lengths` `[P, G]` are those of its responses."""

    def __init__(self, lengths: np.ndarray, room: Room) -> None:
        self.lengths, self.room = lengths.ravel().tolist(), room
        self.free_entries, self.stored = room.entries, 0
        self.unfinished = [room.group] * len(lengths)
        self.waiting: list[int] = []  # a heap of the responses whose prompts are stored
        self.written = [0] * len(self.lengths)  # each one's tokens when it last left a slot
        self.origins: dict[int, int] = {}  # for each running one, the step less its tokens
        self.blocks: dict[int, int] = {}  # that each running one holds
        self.used = 0  # of the pool's blocks
        self.events: list[tuple[int, int, int]] = []  # a heap of steps, responses and origins
        self.spells: list[tuple[int, int, int]] = []  # each stay in a slot: start, end and origin
        self.unread: list[int] = []  # the tokens of the responses that are to be read again

    @property
    def can_store(self) -> int:
        return min(self.free_entries, len(self.unfinished) - self.stored)

    @property
    def wants_prompts(self) -> bool:
        return len(self.origins) < self.room.slots and not self.waiting and self.can_store > 0

    def store(self, most: int) -> None:
        count, first = min(most, self.can_store), self.stored * self.room.group
        self.waiting += range(first, first + count * self.room.group)
        self.stored += count
        self.free_entries -= count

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
            self.free_entries += self.unfinished[response // self.room.group] == 0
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
        starts, ends, origins = np.array(self.spells).T

        def while_running(values: np.ndarray) -> np.ndarray:
            changes = np.bincount(starts, values, steps + 1) - np.bincount(ends, values, steps + 1)
            return changes.cumsum()[:-1]

        rows = while_running(np.ones(len(starts)))
        return np.stack([rows, rows * np.arange(1, steps + 1) - while_running(origins)])


def schedule(lengths: np.ndarray, room: Room, prompt: float, usual_row: int) -> DecodingSteps:
    """Follow responses of `lengths` `[devices, P, G]` to prompts of `prompt` tokens each."""
    devices = [_Device(own, room) for own in lengths]
    in_a_prefill = max(1, int(prefill.row_length(room, usual_row) // prompt))
    now, prefills, rereads, changed = 0, 0, 0, devices
    while True:
        # A slot that is idle for want of a prompt stops the decoding everywhere.
        while any(device.wants_prompts for device in changed):
            prefills, changed = prefills + 1, devices
            for device in devices:
                device.store(in_a_prefill)
                device.advance(now)
        row = prefill.begun_length(room, usual_row)
        rereads += max(device.rows_to_reread(prompt, row) for device in changed)
        busy = [device for device in devices if device.origins]
        if not busy:
            rows, positions = np.max([device.usage(now) for device in devices], 0)
            return DecodingSteps(rows, positions, prefills, rereads)
        now = min(device.events[0][0] for device in busy)
        changed = [device for device in busy if device.events[0][0] == now]
        for device in changed:
            device.advance(now)
