"""Moves and conversions, within a lane and across lanes."""

import numpy as np

from tests.harness.emulator import formats
from tests.harness.emulator.formats import F32, F64, LANES, ROUNDINGS, U32, U64, UNSIGNED
from tests.harness.emulator.instructions.arithmetic import LOGIC, with_float_modifiers
from tests.harness.emulator.memory import WINDOW_BITS, WINDOWS
from tests.harness.emulator.program import translates
from tests.harness.emulator.warp import LANE_IDS, Pending

_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_LARGEST = {"f16": 65504.0, "bf16": 2.0**128 - 2.0**120}


@translates("mov")
def move(op):
    (kind,), (targets, sources) = op.types, map(op.elements, op.operands)
    bits, slots = formats.bits_of(kind), [op.result(x) for x in targets]
    reads = [op.bits(x, kind if len(sources) == 1 else f"b{bits // len(sources)}") for x in sources]
    slot, read = slots[0], reads[0]

    def copy(warp, r):
        value = r[slot] = read(r)
        if type(value) is Pending:  # ptxas gives both names one register
            warp.pending_slots.add(slot)

    def pack(warp, r):
        r[slot] = np.array([read(r) for read in reads]).T.ravel().view(UNSIGNED[bits])

    def unpack(warp, r):
        parts = read(r).view(UNSIGNED[bits // len(slots)]).reshape(LANES, -1).T.copy()
        for slot, part in zip(slots, parts, strict=True):
            r[slot] = part

    return pack if len(sources) > 1 else unpack if len(targets) > 1 else copy


@translates("selp")
def select(op):
    slot = op.result(op.operands[0])
    a, b, choice = map(op.bits, op.operands[1:], [*op.types * 2, "pred"])

    def run(warp, r):
        r[slot] = np.where(choice(r), a(r), b(r))

    return run


@translates("cvt")
def convert(op):
    op.allow_only(*ROUNDINGS, *_TO_INTEGER, "rna", "ftz", "sat", "relu", "satfinite")
    result, source = op.types
    to_integer = _TO_INTEGER.get(op.choice(_TO_INTEGER))
    if not formats.is_float(result):
        return op.compute(_integer_conversion(op, to_integer), result, [source])
    if result == "tf32":
        return op.compute(lambda a: _round_to_tf32(a, op), result, [source])
    largest = _LARGEST[result.removesuffix("x2")] if "satfinite" in op else None

    def function(a, low=None):
        if low is not None:
            a = np.array([low, a]).T.ravel()
        if to_integer:
            a = to_integer(a)
        return np.clip(a, -largest, largest) if largest else a

    return op.compute(with_float_modifiers(op, function, result, source), result, [source] * 2)


def _integer_conversion(op, to_integer):
    limits = np.iinfo(formats.dtype_of(op.types[0]))

    def saturate(a):
        values = np.nan_to_num(to_integer(a).astype(F64)) if to_integer else a
        clamped = [min(max(int(x), limits.min), limits.max) for x in values.tolist()]
        return np.array(clamped, limits.dtype)

    return saturate if to_integer or "sat" in op else lambda a: a


def _round_to_tf32(values, op):
    bits = values.view(U32)
    bias = 0x1000 if "rna" in op else 0 if "rz" in op else 0xFFF + (bits >> 13 & 1)
    return np.where(np.isfinite(values), ((bits + bias) & 0xFFFFE000).view(F32), values)


@translates("cvta")
def convert_address(op):
    base = WINDOWS[op.choice(WINDOWS, "global")] << WINDOW_BITS
    slot, read = op.result(op.operands[0]), op.address(op.operands[1])
    base, dtype = -base if "to" in op else base, UNSIGNED[formats.bits_of(op.types[0])]
    if "to" in op:
        read = op.numbers(op.operands[1], "s64")

    def run(warp, r):
        r[slot] = (read(r) + base).astype(dtype)

    return run


@translates("mapa")
def map_to_block(op):
    """A cluster has one block."""
    return op.compute(lambda address: address, op.types[0], op.types)


@translates("createpolicy")
def create_cache_policy(op):
    return op.compute(lambda: np.zeros(LANES, U64), "b64", [])


@translates("shfl")
def shuffle(op):
    mode = op.choice(("up", "down", "bfly", "idx"))
    slots = [op.result(x) for x in op.operands[0].split("|")]
    value, distance, limits, members = (op.bits(x, "b32") for x in op.operands[1:])

    def run(warp, r):
        warp.require_converged(members(r))
        b, c = distance(r) & 31, limits(r)
        segment = c >> 8 & 31
        first = LANE_IDS & segment
        bound = first | c & 31 & ~segment
        if mode == "idx":
            source = first | b & ~segment
        else:
            source = {"up": np.subtract, "down": np.add, "bfly": np.bitwise_xor}[mode](LANE_IDS, b)
        valid = source >= bound if mode == "up" else source <= bound
        source = np.where(valid, source, LANE_IDS)
        results = np.where(warp.mask[source], value(r)[source], 0xFFFFFFFF), valid
        for slot, result in zip(slots, results, strict=False):
            r[slot] = result

    return run


def _ballot(votes):
    return np.packbits(votes, bitorder="little").view(U32)[0]


@translates("vote")
def vote(op):
    slot, mode = op.result(op.operands[0]), op.choice(("all", "any", "uni", "ballot"))
    read, members = op.bits(op.operands[1], "pred"), op.bits(op.operands[2], "b32")

    def run(warp, r):
        warp.require_converged(members(r))
        voters = members(r) & _ballot(warp.mask)
        ayes = voters & _ballot(read(r))
        every, some = ayes == voters, ayes != 0
        r[slot] = {"all": every, "any": some, "uni": every | ~some, "ballot": ayes}[mode]

    return run


@translates("activemask")
def active_mask(op):
    slot = op.result(op.operands[0])

    def run(warp, r):
        r[slot] = np.full(LANES, _ballot(warp.mask))

    return run


@translates("redux")
def reduce_lanes(op):
    functions = LOGIC | {"add": np.add, "min": np.minimum, "max": np.maximum}
    slot, function = op.result(op.operands[0]), functions[op.choice(functions)]
    read, members = op.numbers(op.operands[1], op.types[0]), op.bits(op.operands[2], "b32")

    def run(warp, r):
        warp.require_converged(members(r))
        values, teams, result = read(r), members(r), np.zeros(LANES, np.int64)
        for team in set(teams[warp.lanes].tolist()):
            lanes = warp.mask & (teams == team)
            result[lanes] = function.reduce(values[lanes])
        r[slot] = result.astype(U32)

    return run


@translates("elect")
def elect(op):
    leader, elected = (op.result(x) for x in op.operands[0].split("|"))
    members = op.bits(op.operands[1], "b32")

    def run(warp, r):
        warp.require_converged(members(r))
        r[leader], r[elected] = np.full(LANES, warp.lanes[0], U32), LANE_IDS == warp.lanes[0]

    return run
