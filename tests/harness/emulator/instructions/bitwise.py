"""Logic, shifts and operations on bit fields and bytes."""

import numpy as np

from tests.harness.emulator import formats
from tests.harness.emulator.formats import U64
from tests.harness.emulator.instructions.arithmetic import LOGIC
from tests.harness.emulator.program import translates


def _by_lane(function):
    """For rare instructions: Python's integers never overflow."""

    def apply(*operands):
        rows = zip(*(x.tolist() for x in operands), strict=True)
        return np.array([function(*row) % 2**64 for row in rows], U64)

    return apply


@translates(*LOGIC, "not")
def logic(op):
    return op.compute(LOGIC.get(op.name, np.invert), op.types[0], op.types * 2)


@translates("lop3")
def lookup_table(op):
    op.allow_only()
    table = formats.literal(op.operands[4], "b32")

    def function(a, b, c):
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return op.compute(function, "b32", ["b32"] * 3)


@translates("shl", "shr")
def shift(op):
    (kind,) = op.types
    bits, dtype = formats.bits_of(kind), formats.dtype_of(kind)
    move = np.left_shift if op.name == "shl" else np.right_shift  # both saturate, as PTX does
    return op.compute(lambda a, n: move(a, np.minimum(n, bits).astype(dtype)), kind, [kind, "u32"])


@translates("shf")
def funnel_shift(op):
    clamps, left = "clamp" in op, "l" in op

    def function(low, high, n):
        both, n = high.astype(U64) << 32 | low, np.minimum(n, 32) if clamps else n & 31
        return both << n >> 32 if left else both >> n

    return op.compute(function, "b32", ["b32"] * 3)


@translates("prmt")
def permute_bytes(op):
    op.allow_only()
    places = np.arange(4, dtype=U64)[:, None]

    def function(low, high, selectors):
        nibbles = selectors >> 4 * places
        chosen = (high.astype(U64) << 32 | low) >> 8 * (nibbles & 7) & 0xFF
        chosen = np.where(nibbles & 8, (chosen >> 7) * 0xFF, chosen)
        return (chosen << 8 * places).sum(axis=0)

    return op.compute(function, "b32", ["b32"] * 3)


@translates("bfe")
def extract_field(op):
    (kind,) = op.types

    def function(a, position, length):
        length &= 0xFF
        field = a >> (position & 0xFF) & (1 << length) - 1
        negative = kind[0] == "s" and length and field >> length - 1
        return field - (1 << length) if negative else field

    return op.compute(_by_lane(function), kind, [kind, "u32", "u32"])


@translates("bfi")
def insert_field(op):
    def function(field, base, position, length):
        mask = (1 << (length & 0xFF)) - 1 << (position & 0xFF)
        return base & ~mask | field << (position & 0xFF) & mask

    return op.compute(_by_lane(function), op.types[0], [*op.types * 2, "u32", "u32"])


@translates("popc", "clz", "brev", "bfind")
def scan_bits(op):
    (kind,) = op.types
    bits = formats.bits_of(kind)

    def find(a):
        position = (~a if a < 0 else a).bit_length() - 1
        return bits - 1 - position if "shiftamt" in op and position >= 0 else position

    function = {
        "popc": int.bit_count,
        "clz": lambda a: bits - a.bit_length(),
        "brev": lambda a: int(f"{a:0{bits}b}"[::-1], 2),
        "bfind": find,
    }[op.name]
    return op.compute(_by_lane(function), kind if op.name == "brev" else "u32", [kind])
