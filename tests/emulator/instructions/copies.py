"""Asynchronous copies: cp.async, bulk copies and TMA."""

import re
from typing import NamedTuple

import numpy as np

from tests.emulator import formats, tensor_map
from tests.emulator.errors import BadAccess, Unsupported
from tests.emulator.instructions.access import (
    UPDATES,
    resolve,
    resolve_one,
    space_of,
    store_shared,
)
from tests.emulator.instructions.control import nothing
from tests.emulator.instructions.synchronisation import find_mbarrier
from tests.emulator.program import translates
from tests.emulator.races import IN_FLIGHT, TICK, learn


@translates("cp")
def copy(op):
    if "prefetch" in op:
        return nothing
    if "bulk" not in op:
        return _lane_copy(op)
    if "commit_group" in op:
        return _commit_bulk_stores
    if "wait_group" in op:
        return _await_bulk_stores(op)
    if op.choice(("im2col", "multicast")):
        raise Unsupported("the emulator has neither im2col nor multicast")
    return _bulk_store(op) if "bulk_group" in op else _bulk_load(op)


def _copy_actor(warp):
    return warp.block.races.actor(f"the cp.async of warp {warp.index}", reads=False)


def _lane_copy(op):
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


class Transfer(NamedTuple):
    """The two ends of a bulk copy, as indices of elements."""

    kind: str
    shared: np.ndarray
    inside: np.ndarray | slice  # the elements that have a place in global memory
    memory: np.ndarray
    places: np.ndarray
    fill: int
    granules: np.ndarray

    @property
    def size(self):
        return formats.bits_of(self.kind) // 8


def _planner(op, shared_operand, global_operand):
    """A function from a warp, its registers and a lane to a `Transfer`."""
    shared, (first, *rest) = op.address(shared_operand), op.elements(global_operand)
    address = op.address(first)
    if "tensor" in op:
        corner = [op.numbers(x, "s32") for x in op.elements(rest[0])]
        return lambda warp, r, lane: _plan_box(
            warp,
            int(shared(r)[lane]),
            int(address(r)[lane]),
            [int(read(r)[lane]) for read in corner],
            stores="bulk_group" in op,
        )
    length, kind = op.bits(op.operands[2], "u32"), op.types[0] if op.types else "b16"
    size = formats.bits_of(kind) // 8

    def plan(warp, r, lane):
        at, start, count = (int(read(r)[lane]) for read in (shared, address, length))
        if count % 16:
            raise BadAccess(f"a bulk copy cannot move {count} bytes")
        region, elements = warp.block.memory.region_at(start), np.arange(count // size)
        region.span(start, count, 16)
        warp.block.shared.span(at, count, 16)
        ends = slice(None), region.views[size], (start - region.origin) // size + elements
        granules = warp.block.races.granules(np.array([at]), count)
        return Transfer(kind, at // size + elements, *ends, 0, granules)

    return plan


def _plan_box(warp, at, descriptor, corner, stores):
    region, descriptor = resolve_one(warp, None, descriptor)
    if region is warp.block.shared:
        raise BadAccess("TMA cannot read a tensor map from shared memory")
    tensor = tensor_map.TensorMap(region.span(descriptor, tensor_map.SIZE, 64))
    try:
        if stores and min(corner) < 0:
            raise BadAccess("a TMA store cannot start at a negative coordinate")
        (addresses, inside), size = tensor.locate_box(corner), tensor.element_size
        warp.block.shared.span(at, len(addresses) * size, 128)
        shared = tensor_map.swizzle(at + np.arange(len(addresses)) * size, tensor.span)
        warp.block.shared.check(shared, size)
        memory, places = warp.block.shared.views[size], addresses[inside]
        if len(places):
            region = warp.block.memory.region_at(int(places[0]), any_live=True)
            memory, places = region.views[size], region.indices(places, size, 1)[0]
    except BadAccess as error:
        error.add_note(f"in the box at {corner} of {tensor}")
        raise
    fill = 2 ** (8 * size - 1) - 1 if tensor.fills_with_nan else 0
    granules = warp.block.races.granules(shared[:: 16 // size], 16)
    return Transfer(tensor.kind, shared // size, inside, memory, places, fill, granules)


def _bulk_load(op):
    if "global" not in op:
        raise Unsupported("the emulator has no copies between blocks")
    plan, signal = (
        _planner(op, *op.operands[:2]),
        op.address(op.operands[2 if "tensor" in op else 3]),
    )

    def issue(warp, transfer, barrier):
        block, races = warp.block, warp.block.races
        stamp = warp.stamp(IN_FLIGHT)
        races.write(transfer.granules, warp.clock, barrier.actor, stamp, async_proxy=True)

        def land():
            values = np.full(len(transfer.shared), transfer.fill, transfer.memory.dtype)
            values[transfer.inside] = transfer.memory[transfer.places]
            block.shared.views[transfer.size][transfer.shared] = values
            races.written[transfer.granules] = (barrier.phase + 1) * TICK + op.pc
            barrier.expect(-values.nbytes)

        block.loads_in_flight.append(land)

    def run(warp, r):
        for lane in warp.lanes:
            issue(warp, plan(warp, r, lane), find_mbarrier(warp, int(signal(r)[lane])))
        return True

    return run


def _store_actor(warp):
    return warp.block.races.actor(f"the bulk stores of warp {warp.index}")


def _bulk_store(op):
    plan, update = _planner(op, op.operands[1], op.operands[0]), UPDATES.get(op.choice(UPDATES))
    names = re.findall(r"[%\w$]+", " ".join(op.operands))
    slots = [op.locate(x, "b32")[0] for x in names if op.scope.find_register(x)]

    def issue(warp, transfer, number):
        block, actor = warp.block, _store_actor(warp)
        block.races.read(transfer.granules, warp.clock, actor, warp.stamp(number), async_proxy=True)
        values = block.shared.views[transfer.size][transfer.shared][transfer.inside]

        def write():
            decode, encode = formats.decoder(transfer.kind), formats.encoder(transfer.kind)
            old = transfer.memory[transfer.places]
            new = encode(update(decode(old), decode(values))) if update else values
            transfer.memory[transfer.places] = new

        if block.schedule.lands_now():
            write()
            block.stores_in_flight.append((actor, number, lambda: None))
        else:
            block.stores_in_flight.append((actor, number, write))

    def run(warp, r):
        number, seen = max(groups.issued for groups in warp.bulk_stores) + 1, set()
        for lane in warp.lanes:
            warp.bulk_stores[lane].issued = number
            # CuTe DSL has every lane of a warp issue the same store.
            if (operands := tuple(r[slot][lane] for slot in slots)) not in seen or update:
                seen.add(operands)
                issue(warp, plan(warp, r, lane), number)

    return run


def _commit_bulk_stores(warp, r):
    for lane in warp.lanes:
        warp.bulk_stores[lane].commit()


def _await_bulk_stores(op):
    groups_left = int(op.operands[0], 0)

    def run(warp, r):
        stores, actor = warp.block.stores_in_flight, _store_actor(warp)
        covered = max(warp.bulk_stores[lane].covered(groups_left) for lane in warp.lanes)
        learn(warp.clock, actor, covered)
        if "read" not in op:
            for store in [x for x in stores if x[0] == actor and x[1] <= covered]:
                stores.remove(store)
                store[2]()

    return run


@translates("tensormap")
def edit_tensor_map(op):
    def contents(warp, space, address, lane):
        region, at = resolve_one(warp, space, int(address[lane]))
        return region.span(at, tensor_map.SIZE, 64)

    target = op.address(op.operands[0])
    if "cp_fenceproxy" in op:
        source = op.address(op.operands[1])

        def publish(warp, r):
            warp.require_converged()
            contents(warp, "global", target(r), 0)[:] = contents(warp, "shared", source(r), 0)

        return publish
    name, value = op.modifiers[2], op.bits(op.operands[-1], op.types[-1])
    dimension = op.bits(op.operands[1] if len(op.operands) == 3 else "0", "u32")

    def replace(warp, r):
        for lane in warp.lanes:
            data = contents(warp, space_of(op), target(r), lane)
            tensor_map.replace_field(data, name, int(dimension(r)[lane]), int(value(r)[lane]))

    return replace
