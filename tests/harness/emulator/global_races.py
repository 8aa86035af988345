"""Finds races on global memory: within a block, between blocks and between overlapping kernels.

It uses the clocks of `races`. What a block learns of other blocks, by acquiring a flag or by
griddepcontrol.wait, is filed under the moment when a warp learnt it, so it reaches every warp that
synchronises with that one later. Only the last read of each byte is remembered.
"""

import numpy as np

from tests.harness import assertions
from tests.harness.emulator.errors import Race
from tests.harness.emulator.races import ACTORS, DEVICE, GLOBAL_PROXY, TICK, granules_of, new_clock

_NOBODY = 0


class History:
    """The accesses of all blocks that may run at one time: a grid's, and its dependents'."""

    def __init__(self):
        self.clear()

    def clear(self):
        self.blocks = [None]  # (name, its actors' names, its instructions), by number
        self.accesses = {}  # by region and kind: who, and when, for each byte
        self.flags = {}  # by address: the clock released there for each block
        self.ended = 0  # blocks below this number end before the next grid can start

    def of(self, region, kind):
        key = region.start, region.end, kind
        if key not in self.accesses:
            self.accesses[key] = np.zeros((2, len(region.data)), np.int64)
        return self.accesses[key]


def _merge(clocks, others):
    return clocks | {block: np.maximum(clocks.get(block, x), x) for block, x in others.items()}


class GlobalRaceDetector:
    def __init__(self, history, ended, first_of_grid, name, races):
        self.history, self.first_of_grid, self.number = history, first_of_grid, len(history.blocks)
        history.blocks.append((name, races.names, races.instructions))
        self.learnt = []  # (actor, stamp, clocks by block or None for all earlier grids)
        self.ended, self.lets_dependents_start = ended, False

    def await_earlier_grids(self, warp):
        self.learnt.append((warp.actor, warp.stamp(), None))
        if not self.lets_dependents_start:
            self.history.ended = self.first_of_grid

    def launch_dependents(self):
        self.lets_dependents_start = True

    def acquire(self, warp, address):
        if clocks := self.history.flags.get(address):
            if not any(x[0] == warp.actor and x[2] is clocks for x in self.learnt):
                self.learnt.append((warp.actor, warp.stamp(), clocks))

    def release(self, warp, address):
        visible = np.minimum(warp.clock, warp.clock[DEVICE])
        clocks = _merge(self.history.flags.get(address, {}), {self.number: visible})
        for actor, stamp, others in self.learnt:
            if others and stamp <= warp.clock[0, actor]:
                clocks = _merge(clocks, others)
        self.history.flags[address] = clocks

    def check(self, region, places, clock, access, async_proxy=False):
        """`places` are from `bytes_at`."""
        for earlier in ("write", "read") if access == "write" else ("write",):
            accesses = self.history.of(region, earlier)
            who = accesses[0, places]
            if not who.any():
                continue
            row = GLOBAL_PROXY if async_proxy and earlier == "write" else 0
            blocks, actors, stamps = who // ACTORS, who % ACTORS, accesses[1, places]
            for block in set(np.unique(blocks[blocks >= self.ended]).tolist()) - {_NOBODY}:
                unordered = (blocks == block) & (stamps > self._known(clock, block, row)[actors])
                if unordered.any():
                    i = unordered.argmax()
                    offset = places[i] + region.origin - region.start
                    this = f"this {access} of byte {offset} of {region.name}"
                    self._report(this, earlier, block, actors[i], stamps[i], clock)

    def access(self, warp, region, addresses, size, access, changes=slice(None)):
        """An ordinary one. `changes` marks the bytes that get a new value."""
        places = bytes_at(region, addresses, size)
        self.check(region, places[changes], warp.clock, access)
        self.record(region, places, access, warp.actor, warp.stamp())

    def record(self, region, places, access, actor, stamp):
        who, when = self.history.of(region, access)
        who[places], when[places] = self.number * ACTORS + actor, stamp

    def _known(self, clock, block, row):
        if block == self.number:
            return clock[row]
        known = new_clock()[0]
        for actor, stamp, clocks in self.learnt:
            if stamp > clock[0, actor]:
                continue
            if clocks is None and block < self.first_of_grid:
                return np.full(ACTORS, np.iinfo(np.int64).max)
            if clocks and block in clocks:
                fenced_here = stamp <= clock[row, actor]
                known = np.maximum(known, clocks[block][0 if fenced_here else row])
        return known

    def _report(self, this, earlier, block, actor, stamp, clock):
        if assertions.are_expected():  # wrong indices do race
            return
        name, actors, instructions = self.history.blocks[block]
        other = f"the {earlier} by {actors[actor]} of {name} at {instructions[stamp % TICK]}"
        if stamp <= self._known(clock, block, 0)[actor]:
            raise Race(f"no fence.proxy.async for global memory lies between {this} and {other}")
        raise Race(f"{this} races with {other}")


def bytes_at(region, addresses, size):
    return granules_of(addresses - region.origin, size, 1)
