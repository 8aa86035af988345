"""Bulk copies, with and without tensor maps."""

import re
from typing import NamedTuple

import numpy as np

from tests.harness.emulator import formats, tensor_map
from tests.harness.emulator.errors import BadAccess, Unsupported
from tests.harness.emulator.global_races import bytes_at
from tests.harness.emulator.instructions.access import UPDATES, resolve_one, space_of
from tests.harness.emulator.instructions.control import nothing
from tests.harness.emulator.instructions.lane_copies import lane_copy
from tests.harness.emulator.instructions.synchronisation import find_mbarrier
from tests.harness.emulator.memory import Region
from tests.harness.emulator.program import translates
from tests.harness.emulator.races import IN_FLIGHT, TICK, learn


@translates("cp")
def copy(op):
    if "prefetch" in op:
        return nothing
    if "bulk" not in op:
        return lane_copy(op)
    if "commit_group" in op:
        return _commit_bulk_stores
    if "wait_group" in op:
        return _await_bulk_stores(op)
    if op.choice(("im2col", "multicast")):
        raise Unsupported("the emulator has neither im2col nor multicast")
    return _bulk_store(op) if "bulk_group" in op else _bulk_load(op)


class Transfer(NamedTuple):
    """The two ends of a bulk copy."""

    kind: str
    shared: np.ndarray  # the elements' addresses
    inside: np.ndarray | slice  # those that have a place in global memory
    region: Region
    addresses: np.ndarray  # of those places
    fill: int = 0

    @property
    def size(self):
        return formats.bits_of(self.kind) // 8

    def granules(self, races):
        return races.granules(self.shared[:: 16 // self.size], 16)

    def global_bytes(self):
        return bytes_at(self.region, self.addresses, self.size)

    def global_elements(self):
        return self.region.views[self.size], (self.addresses - self.region.origin) // self.size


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
        region, offsets = warp.block.memory.region_at(start), np.arange(0, count, size)
        region.span(start, count, 16)
        warp.block.shared.span(at, count, 16)
        return Transfer(kind, at + offsets, slice(None), region, start + offsets)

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
        if len(addresses := addresses[inside]):
            region = warp.block.memory.region_at(int(addresses[0]), any_live=True)
            region.check(addresses, size)
    except BadAccess as error:
        error.add_note(f"in the box at {corner} of {tensor}")
        raise
    fill = 2 ** (8 * size - 1) - 1 if tensor.fills_with_nan else 0
    return Transfer(tensor.kind, shared, inside, region, addresses, fill)


def _bulk_load(op):
    if "global" not in op:
        raise Unsupported("the emulator has no copies between blocks")
    plan = _planner(op, *op.operands[:2])
    signal = op.address(op.operands[2 if "tensor" in op else 3])

    def issue(warp, transfer, barrier):
        block, races = warp.block, warp.block.races
        granules, sources = transfer.granules(races), (transfer.region, transfer.global_bytes())
        races.write(granules, warp.clock, barrier.actor, warp.stamp(IN_FLIGHT), async_proxy=True)
        block.global_races.check(*sources, warp.clock, "read", async_proxy=True)

        def land():
            memory, places = transfer.global_elements()
            values = np.full(len(transfer.shared), transfer.fill, memory.dtype)
            values[transfer.inside] = memory[places]
            block.shared.views[transfer.size][transfer.shared // transfer.size] = values
            stamp = races.written[granules] = (barrier.phase + 1) * TICK + op.pc
            block.global_races.record(*sources, "read", barrier.actor, stamp)
            barrier.expect(-values.nbytes)

        block.loads_in_flight.append(land)

    def run(warp, r):
        for lane in warp.lanes:
            issue(warp, plan(warp, r, lane), find_mbarrier(warp, int(signal(r)[lane])))
        return True

    return run


def _store_actor(warp):
    return warp.block.races.actor(f"the bulk stores of warp {warp.index}")


def _delivery_actor(warp):
    """A store has read shared memory some time before it has written global memory."""
    return warp.block.races.actor(f"the delivery of warp {warp.index}'s bulk stores", reads=False)


def _bulk_store(op):
    plan, update = _planner(op, op.operands[1], op.operands[0]), UPDATES.get(op.choice(UPDATES))
    names = re.findall(r"[%\w$]+", " ".join(op.operands))
    slots = [op.locate(x, "b32")[0] for x in names if op.scope.find_register(x)]

    def issue(warp, transfer, number):
        block, actor, stamp = warp.block, _store_actor(warp), warp.stamp(number)
        block.races.read(transfer.granules(block.races), warp.clock, actor, stamp, async_proxy=True)
        values = block.shared.views[transfer.size][
            transfer.shared[transfer.inside] // transfer.size
        ]
        if not update:
            targets = transfer.region, transfer.global_bytes()
            block.global_races.check(*targets, warp.clock, "write", async_proxy=True)
            block.global_races.record(*targets, "write", _delivery_actor(warp), stamp)

        def write():
            decode, encode = formats.decoder(transfer.kind), formats.encoder(transfer.kind)
            memory, places = transfer.global_elements()
            memory[places] = (
                encode(update(decode(memory[places]), decode(values))) if update else values
            )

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
            learn(warp.clock, _delivery_actor(warp), covered)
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
