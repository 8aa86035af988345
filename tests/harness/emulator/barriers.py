"""The state of named barriers and mbarriers."""

from tests.harness.emulator.errors import KernelError
from tests.harness.emulator.formats import LANES
from tests.harness.emulator.races import join, learn, new_clock

_MBARRIER_LIMIT = 1 << 20


class NamedBarrier:
    """One use of a `bar` id, from the first arrival to the last."""

    def __init__(self, threads):
        self.threads = threads  # None for all that have not exited
        self.warps, self.votes, self.clock, self.complete = [], [], new_clock(), False

    def is_full(self, living_warps):
        return len(self.warps) * LANES >= (self.threads or living_warps * LANES)


class Mbarrier:
    def __init__(self, address, count, actor, initialised):
        if not 0 < count < _MBARRIER_LIMIT:
            raise KernelError(f"an mbarrier cannot count {count} arrivals")
        self.address, self.count, self.actor = address, count, actor
        self.initialised = initialised  # by which actor, and when
        self.phase, self.pending, self.bytes = 0, count, 0
        self.gathering, self.released = new_clock(), new_clock()

    def __str__(self):
        return (
            f"the mbarrier at shared byte {self.address} (in phase {self.phase}, lacking "
            f"{self.pending} of {self.count} arrivals and {self.bytes} bytes)"
        )

    def arrive(self, count, clock):
        if count > self.pending:
            raise KernelError(f"{count} more arrivals are too many for {self}")
        join(self.gathering, clock)
        self.pending -= count
        self._advance()

    def expect(self, size):
        self.bytes += size
        if abs(self.bytes) >= _MBARRIER_LIMIT:
            raise KernelError(f"the transaction count of {self} overflows")
        self._advance()

    def _advance(self):
        if self.pending == self.bytes == 0:
            self.phase, self.pending = self.phase + 1, self.count
            learn(self.gathering, self.actor, self.phase)
            self.released = self.gathering.copy()
