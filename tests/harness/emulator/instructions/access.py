"""Loads, stores and atomics."""

import numpy as np

from tests.harness.emulator import formats
from tests.harness.emulator.errors import BadAccess
from tests.harness.emulator.formats import LANES, UNSIGNED
from tests.harness.emulator.instructions.arithmetic import LOGIC
from tests.harness.emulator.memory import WINDOW_BITS, WINDOWS
from tests.harness.emulator.program import translates
from tests.harness.emulator.races import DEVICE, join, new_clock

_SPACES = {window: space for space, window in WINDOWS.items()}
_ORDERED = ("volatile", "relaxed", "acquire", "release", "acq_rel")
_PATIENCE = 64  # identical polls, after which a warp is taken to be spinning
UPDATES = LOGIC | {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def space_of(op):
    """None for a generic address."""
    space = op.choice((*WINDOWS, "const"))
    return "global" if space == "const" else space


def resolve(warp, space, addresses, lanes):
    """Yields `(region, its addresses, their lanes)` for each region that the lanes touch."""
    block = warp.block
    if space is None:
        windows = addresses >> WINDOW_BITS
        for window in set(windows.tolist()):
            if window not in _SPACES:
                raise BadAccess(f"{int(addresses[windows == window][0]):#x} is no generic address")
            own = windows == window
            offsets = addresses[own] - (window << WINDOW_BITS)
            yield from resolve(warp, _SPACES[window], offsets, lanes[own])
    elif space == "global":
        while len(lanes):
            region = block.memory.region_at(int(addresses[0]))
            own = (addresses >= region.start) & (addresses < region.end)
            yield region, addresses[own], lanes[own]
            addresses, lanes = addresses[~own], lanes[~own]
    elif space == "local":
        if addresses.min() < 0 or addresses.max() >= warp.program.sizes["local"]:
            raise BadAccess("the address lies outside the thread's local memory")
        yield warp.local, addresses + lanes * warp.local_bytes, lanes
    else:
        yield block.shared if space == "shared" else block.parameters, addresses, lanes


def resolve_one(warp, space, address):
    ((region, addresses, _),) = resolve(warp, space, np.array([address]), np.array([0]))
    return region, int(addresses[0])


def read_shared(warp, addresses, size):
    races = warp.block.races
    races.read(races.granules(addresses, size), warp.clock, warp.actor, warp.stamp())


def store_shared(warp, addresses, indices, values, actor=None, time=None):
    """The actor and its time are the warp's own, unless given."""
    shared, races = warp.block.shared, warp.block.races
    granules = races.granules(addresses, values.nbytes // len(addresses))
    before = shared.views[races.granule][granules]
    shared.views[values.itemsize][indices] = values
    changes = shared.views[races.granule][granules] != before
    actor = warp.actor if actor is None else actor
    races.write(granules, warp.clock, actor, warp.stamp(time), changes=changes)


def _store_global(warp, region, addresses, indices, values):
    memory = region.views[values.itemsize]
    changes = np.repeat((memory[indices] != values).T.ravel(), values.itemsize)
    size = len(values) * values.itemsize
    warp.block.global_races.access(warp, region, addresses, size, "write", changes)
    memory[indices] = values


def _synchronise_through(op, warp, region, addresses):
    """Any ordered or atomic read acquires. A write reaches other blocks only with a fence."""
    block, reads, writes = warp.block, op.name in ("ld", "atom"), op.name != "ld"
    if op.choice(("release", "acq_rel")) and "cta" not in op:
        warp.fence(DEVICE)
    for address in set(addresses.tolist()):
        if reads and address in block.flag_clocks:
            warp.acquire(block.flag_clocks[address])
        if reads and region.is_global:
            block.global_races.acquire(warp, address)
        if writes:
            join(block.flag_clocks.setdefault(address, new_clock()), warp.clock)
        if writes and region.is_global:
            block.global_races.release(warp, address)
    if writes:
        warp.tick()


def _give_way(warp, region, indices, size):
    """After a poll. A warp that keeps seeing one value sleeps until the value changes."""

    def look():
        return region.views[size][indices].tobytes()

    seen = look()
    if warp.count_poll(indices.tobytes(), seen) < _PATIENCE:
        return True
    return warp.wait(lambda: look() != seen, lambda: f"a change in {region.name}", lambda: None)


def _is_call_argument(op, operand):
    return "param" in op and _argument_name(operand).startswith(("param", "retval"))


def _argument_name(operand):
    return operand[1:-1].removesuffix("+0")


@translates("ld", "ldu")
def load(op):
    kind, space, ordered = op.types[0], space_of(op), op.choice(_ORDERED)
    targets, size = op.elements(op.operands[0]), formats.bits_of(kind) // 8
    if _is_call_argument(op, op.operands[1]):
        return lambda warp, r: None
    results = [(op.result(x), op.widener(x, kind)) for x in targets]
    address, count = op.address(op.operands[1]), len(targets)

    def run(warp, r):
        values = np.empty((count, LANES), UNSIGNED[8 * size])
        for region, addresses, lanes in resolve(warp, space, address(r)[warp.lanes], warp.lanes):
            indices = region.indices(addresses, size, count)
            values[:, lanes] = region.views[size][indices]
            if ordered:
                _synchronise_through(op, warp, region, addresses)
            elif region is warp.block.shared:
                read_shared(warp, addresses, size * count)
            elif region.is_global:
                warp.block.global_races.access(warp, region, addresses, size * count, "read")
        for (slot, widen), value in zip(results, values, strict=True):
            r[slot] = widen(value) if widen else value
        return ordered and _give_way(warp, region, indices, size)

    return run


@translates("st")
def store(op):
    kind, space, ordered = op.types[0], space_of(op), op.choice(_ORDERED)
    if _is_call_argument(op, op.operands[0]):
        op.operands = (_argument_name(op.operands[0]), op.operands[1])
        return op.compute(lambda value: value, kind, [kind])
    reads = [op.bits(x, kind) for x in op.elements(op.operands[1])]
    address, size = op.address(op.operands[0]), formats.bits_of(kind) // 8

    def run(warp, r):
        values = np.array([read(r) for read in reads])
        for region, addresses, lanes in resolve(warp, space, address(r)[warp.lanes], warp.lanes):
            indices = region.indices(addresses, size, len(reads))
            if region is warp.block.shared and not ordered:
                store_shared(warp, addresses, indices, values[:, lanes])
            elif region.is_global and not ordered:
                _store_global(warp, region, addresses, indices, values[:, lanes])
            else:
                region.views[size][indices] = values[:, lanes]
            if ordered:
                _synchronise_through(op, warp, region, addresses)
        return bool(ordered)

    return run


@translates("atom", "red")
def atomic(op):
    kind, space, update = op.types[0], space_of(op), UPDATES[op.choice(UPDATES)]
    target, location, *sources = op.operands if op.name == "atom" else ("_", *op.operands)
    op.allow_only(*UPDATES, *_ORDERED, "global", "shared", "shared::cta", "cta", "gpu", "sys")
    slot, address, size = op.result(target), op.address(location), formats.bits_of(kind) // 8
    reads = [op.numbers(x, kind) for x in sources]
    decode, encode = formats.decoder(kind), formats.encoder(kind)

    def run(warp, r):
        olds, operands = np.zeros(LANES, UNSIGNED[8 * size]), [read(r) for read in reads]
        for region, addresses, lanes in resolve(warp, space, address(r)[warp.lanes], warp.lanes):
            memory, indices = region.views[size], region.indices(addresses, size, 1)
            for index, lane in zip(indices[0], lanes, strict=True):
                olds[lane] = memory[index]
                new = update(decode(olds[lane : lane + 1]), *(x[lane : lane + 1] for x in operands))
                memory[index] = encode(new)[0]
            if region is warp.block.shared:
                races = warp.block.races
                races.update(races.granules(addresses, size), warp.clock, warp.actor, warp.stamp())
            if region.is_global or op.choice(("acquire", "release", "acq_rel")):
                _synchronise_through(op, warp, region, addresses)
        r[slot] = olds
        return _give_way(warp, region, indices, size)

    return run
