"""Named barriers, mbarriers and fences."""

import numpy as np

from tests.harness.emulator.barriers import Mbarrier, NamedBarrier
from tests.harness.emulator.errors import BadAccess, KernelError, Race, Unsupported
from tests.harness.emulator.formats import LANES, U32, U64
from tests.harness.emulator.instructions.access import resolve_one, space_of
from tests.harness.emulator.instructions.control import nothing
from tests.harness.emulator.program import translates
from tests.harness.emulator.races import DEVICE, GLOBAL_PROXY, SHARED_PROXY, join

_BARRIER_IDS = 16
_INTACT = 0xFFBA_FFFF_FFBA_FFFF  # marks the bytes of an mbarrier, whose state is kept elsewhere


@translates("fence", "membar")
def fence(op):
    if op.choice(("async",)):
        proxies = {"shared": [SHARED_PROXY], "global": [GLOBAL_PROXY]}
        rows = proxies.get(op.choice(proxies), [SHARED_PROXY, GLOBAL_PROXY])
    elif "proxy" not in op and "acquire" not in op and op.choice(("gpu", "gl", "sys")):
        rows = [DEVICE]
    else:
        return nothing
    return lambda warp, r: warp.fence(*rows)


@translates("griddepcontrol")
def grid_dependency(op):
    if "wait" in op:
        return lambda warp, r: warp.block.global_races.await_earlier_grids(warp)
    return lambda warp, r: warp.block.global_races.launch_dependents()


def _arrive(warp, name, threads):
    block = warp.block
    warp.require_converged()
    if name not in block.barriers:
        block.barriers[name] = NamedBarrier(threads)
    barrier = block.barriers[name]
    if (barrier.threads or block.threads) != (threads or block.threads):
        raise KernelError(f"warps {barrier.warps} expect {barrier.threads} threads at this barrier")
    barrier.warps.append(warp.index)
    join(barrier.clock, warp.clock)
    warp.tick()
    block.open_full_barriers()
    return barrier


def _await(warp, barrier, name, finish=None):
    def then():
        warp.acquire(barrier.clock)
        if finish:
            finish()

    def describe():
        threads = barrier.threads or "all"
        return f"barrier {name} of {threads} threads, which warps {sorted(barrier.warps)} reached"

    return warp.wait(lambda: barrier.complete, describe, then)


@translates("bar", "barrier")
def named_barrier(op):
    if "warp" in op:
        members = op.bits(op.operands[0], "b32")
        return lambda warp, r: warp.require_converged(members(r))
    if "cluster" in op:
        return _cluster_barrier(op)
    operands, reduction = op.operands, op.choice(("popc", "and", "or"))
    if reduction:
        slot, vote = op.result(operands[0]), op.bits(operands[-1], "pred")
        operands = operands[1:-1]
    reads = [op.bits(x, "u32") for x in operands]

    def run(warp, r):
        name, threads, *_ = *(warp.uniform(read(r)) for read in reads), None
        if name >= _BARRIER_IDS or threads is not None and (threads % LANES or not threads):
            raise KernelError(f"there is no barrier {name} of {threads} threads")
        barrier = _arrive(warp, name, threads)
        if not reduction:
            return "arrive" in op or _await(warp, barrier, name)
        barrier.votes += vote(r)[warp.lanes].tolist()

        def finish():
            result = {"popc": sum, "and": all, "or": any}[reduction](barrier.votes)
            r[slot] = np.full(LANES, result, U32 if reduction == "popc" else bool)

        return _await(warp, barrier, name, finish)

    return run


def _cluster_barrier(op):
    def arrive(warp, r):
        warp.cluster_barrier = _arrive(warp, "cluster", None)
        return True

    return (
        arrive if "arrive" in op else lambda warp, r: _await(warp, warp.cluster_barrier, "cluster")
    )


def _shared_address(warp, space, address):
    region, address = resolve_one(warp, space, address)
    if region is not warp.block.shared:
        raise BadAccess("an mbarrier must be in shared memory")
    region.span(address, 8, 8)
    return address


def find_mbarrier(warp, address, space="shared"):
    mbarriers = warp.block.mbarriers
    barrier = mbarriers.get(address) or mbarriers.get(_shared_address(warp, space, address))
    if barrier is None:
        raise Race(f"the mbarrier at shared byte {address} has not been initialised")
    actor, stamp = barrier.initialised
    if stamp > warp.clock[0, actor]:
        raise Race(f"this races with the initialisation of {barrier}")
    if warp.block.shared.views[8][barrier.address // 8] != _INTACT:
        raise BadAccess(f"{barrier} has been overwritten")
    return barrier


@translates("mbarrier")
def mbarrier(op):
    action = op.modifiers[0]
    if action in ("try_wait", "test_wait"):
        return _test_phase(op)
    if action not in ("init", "inval", "arrive", "expect_tx", "complete_tx"):
        raise Unsupported("the emulator lacks this operation on mbarriers")
    operands = op.operands if op.operands[0][0] != "[" else ("_", *op.operands)
    slot, address, space = op.result(operands[0]), op.address(operands[1]), space_of(op)
    amount = op.bits(operands[2] if len(operands) > 2 else "1", "u32")

    def initialise(warp, r):
        block = warp.block
        for lane in warp.lanes:
            at = _shared_address(warp, space, int(address(r)[lane]))
            name = f"the bulk loads of mbarrier {at} (initialised by warp {warp.index}"
            actor = block.races.actor(f"{name} at time {warp.time})", reads=False)
            count = int(amount(r)[lane])
            block.mbarriers[at] = Mbarrier(at, count, actor, (warp.actor, warp.stamp()))
            block.shared.views[8][at // 8] = _INTACT

    def update(warp, r):
        addresses, amounts, phases = address(r).tolist(), amount(r).tolist(), np.zeros(LANES, U64)
        found = {x: find_mbarrier(warp, x, space) for x in {addresses[i] for i in warp.lanes}}
        for lane in warp.lanes:
            barrier = found[addresses[lane]]
            phases[lane] = barrier.phase
            if action == "inval":
                warp.block.mbarriers.pop(barrier.address, None)
            elif "expect_tx" in op or "complete_tx" in op:
                barrier.expect(amounts[lane] if "expect_tx" in op else -amounts[lane])
            if action == "arrive":
                barrier.arrive(1 if "expect_tx" in op else amounts[lane], warp.clock)
        r[slot] = phases
        warp.tick()
        return True

    return initialise if action == "init" else update


def _test_phase(op):
    slot, address, space = op.result(op.operands[0]), op.address(op.operands[1]), space_of(op)
    phase = op.bits(op.operands[2], "u32")

    def run(warp, r):
        addresses, parities = address(r), phase(r) & 1
        complete, unmet = np.zeros(LANES, bool), []
        asked = zip(addresses[warp.lanes].tolist(), parities[warp.lanes].tolist(), strict=True)
        for at, parity in set(asked):
            barrier = find_mbarrier(warp, at, space)
            if barrier.phase & 1 == parity:
                unmet.append((barrier, barrier.phase))
            else:
                complete |= (addresses == at) & (parities == parity)
                warp.acquire(barrier.released)
        r[slot] = complete
        # The first failure may be a mere look ahead. A second in a row is a loop.
        if warp.count_poll(warp.time, *unmet) and unmet:
            return warp.wait(
                lambda: any(barrier.phase != phase for barrier, phase in unmet),
                lambda: " or ".join(str(barrier) for barrier, _ in unmet),
            )
        return bool(unmet)

    return run
