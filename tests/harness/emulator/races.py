"""Finds races on shared memory with vector clocks, whatever order the warps happen to run in.

An actor is a warp, or a stream of asynchronous work: a warpgroup's wgmmas, a warp's bulk stores or
cp.asyncs, or the bulk loads that report to one mbarrier. The lanes of a warp count as one.
A clock's first row says how much of each actor's work is known to be complete. The others say how
much of that a fence has made visible: to the async proxy in either space, and to other blocks.
"""

import numpy as np

from tests.harness.emulator.errors import Race, Unsupported

ACTORS = 256
SHARED_PROXY, GLOBAL_PROXY, DEVICE = 1, 2, 3
TICK = 1 << 20  # a stamp is a time in ticks plus the index of an instruction
IN_FLIGHT = 1 << 40  # a time that no clock reaches


def new_clock():
    return np.full((4, ACTORS), TICK - 1, np.int64)


def join(clock, other):
    np.maximum(clock, other, out=clock)


def learn(clock, actor, time, rows=slice(None)):
    """Note that the actor's work up to `time` is complete."""
    clock[rows, actor] = np.maximum(clock[rows, actor], (time + 1) * TICK - 1)


def granules_of(addresses, size, granule):
    return ((addresses // granule)[:, None] + np.arange(-(-size // granule))).ravel()


class RaceDetector:
    def __init__(self, size, warps, program):
        self.instructions, self.names, self.numbers = program.instructions, {}, {}
        self.granule = 1 if program.stores_single_bytes else 2  # the bytes that share a history
        readers, granules = 2 * warps + -(-warps // 4), -(-size // self.granule)
        self.unused = {True: iter(range(readers)), False: iter(range(readers, ACTORS))}
        self.writer, self.written = np.zeros(granules, np.intp), np.zeros(granules, np.int64)
        self.read_at, self.updated_at = np.zeros((granules, readers), np.int64), None

    def actor(self, name, reads=True):
        if name not in self.numbers:
            if (number := next(self.unused[reads], None)) is None:
                raise Unsupported("too many streams of asynchronous work for the race detector")
            self.numbers[name], self.names[number] = number, name
        return self.numbers[name]

    def granules(self, addresses, size):
        return granules_of(addresses, size, self.granule)

    def read(self, granules, clock, actor, stamp, async_proxy=False):
        self._check_writes(granules, clock, async_proxy, "read")
        self._check_all(self.updated_at, "atomic update", granules, clock, "read")
        column = self.read_at[:, actor]
        column[granules] = np.maximum(column[granules], stamp) if async_proxy else stamp

    def write(self, granules, clock, actor, stamp, async_proxy=False, changes=None):
        """`changes` marks the granules that get a new value: warps may all store the same one."""
        changed = granules if changes is None else granules[changes]
        self._check_writes(changed, clock, async_proxy, "write")
        self._check_all(self.read_at, "read", granules, clock, "write")
        self._check_all(self.updated_at, "atomic update", granules, clock, "write")
        self.writer[granules], self.written[granules] = actor, stamp

    def update(self, granules, clock, actor, stamp):
        """An atomic one, which races with every access but another such."""
        self._check_writes(granules, clock, False, "atomic update")
        self._check_all(self.read_at, "read", granules, clock, "atomic update")
        if self.updated_at is None:
            self.updated_at = np.zeros(self.read_at.shape, np.int64)
        self.updated_at[granules, actor] = stamp

    def _check_all(self, history, earlier, granules, clock, access):
        if history is None:
            return
        stamps = history.take(granules, axis=0)
        unordered = stamps > clock[0, : stamps.shape[1]]
        if unordered.any():
            index, actor = np.argwhere(unordered)[0]
            this = f"this {access} of shared byte {granules[index] * self.granule}"
            raise Race(f"{this} races with {self._describe(earlier, actor, stamps[index, actor])}")

    def _check_writes(self, granules, clock, async_proxy, access):
        writers, stamps = self.writer[granules], self.written[granules]
        unordered = stamps > clock[SHARED_PROXY if async_proxy else 0][writers]
        if unordered.any():
            index = unordered.argmax()
            this = f"this {access} of shared byte {granules[index] * self.granule}"
            other = self._describe("write", writers[index], stamps[index])
            if stamps[index] <= clock[0, writers[index]]:
                raise Race(f"no fence.proxy.async lies between {this} and {other}")
            raise Race(f"{this} races with {other}")

    def _describe(self, access, actor, stamp):
        return f"the {access} by {self.names[actor]} at {self.instructions[stamp % TICK]}"
