"""cp.async, in which each lane copies a few bytes."""

import numpy as np

from tests.harness.emulator import formats
from tests.harness.emulator.instructions.access import resolve, space_of, store_shared
from tests.harness.emulator.instructions.synchronisation import find_mbarrier
from tests.harness.emulator.races import learn


def _copy_actor(warp):
    return warp.block.races.actor(f"the cp.async of warp {warp.index}", reads=False)


def lane_copy(op):
    """The data arrive at once; the race detector knows that they might not have."""
    if "commit_group" in op:
        return lambda warp, r: warp.copies.commit()
    if "wait_group" in op or "wait_all" in op:

        def wait(warp, r):
            if "wait_all" in op:
                warp.copies.commit()
            covered = warp.copies.covered(int(op.operands[0], 0) if op.operands else 0)
            learn(warp.clock, _copy_actor(warp), covered)

        return wait
    if "mbarrier" in op:
        return _arrive_after_copies(op)
    target, source = map(op.address, op.operands[:2])
    size, extra = int(op.operands[2], 0), op.operands[3 : -1 if "L2::cache_hint" in op else None]
    ignores = bool(extra) and op.locate(extra[0], "u32")[1] == 1
    amount = op.bits(extra[0] if extra else str(size), "pred" if ignores else "u32")

    def run(warp, r):
        block, values = warp.block, np.zeros((size, formats.LANES), np.uint8)
        amounts = np.where(amount(r), 0, size) if ignores else amount(r)
        for count in set(amounts[warp.lanes].tolist()) - {0}:
            readers = warp.lanes[amounts[warp.lanes] == count]
            for region, addresses, lanes in resolve(warp, "global", source(r)[readers], readers):
                region.check(addresses, count, size)
                block.global_races.access(warp, region, addresses, count, "read")
                indices = addresses - region.origin + np.arange(count)[:, None]
                values[:count, lanes] = region.data[indices]
        addresses = target(r)[warp.lanes]
        indices, values = block.shared.indices(addresses, 1, size), values[:, warp.lanes]
        store_shared(warp, addresses, indices, values, _copy_actor(warp), warp.copies.issue())

    return run


def _arrive_after_copies(op):
    address = op.address(op.operands[0])

    def run(warp, r):
        clock = warp.clock.copy()
        learn(clock, _copy_actor(warp), warp.copies.issued)
        for at in address(r)[warp.lanes].tolist():
            find_mbarrier(warp, at, space_of(op)).arrive(int("noinc" in op), clock)
        warp.tick()
        return True

    return run
