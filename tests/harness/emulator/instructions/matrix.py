"""Tensor-core products, and the moves of 8 x 8 matrices that feed them.

In every fragment, lane 4g + t holds the t-th 32 bits of row g of an 8-row tile.
"""

import functools
import re

import numpy as np

from tests.harness.emulator import formats
from tests.harness.emulator.errors import BadAccess, KernelError, Race, Unsupported
from tests.harness.emulator.formats import F32, LANES, U16, U32, WARPGROUP
from tests.harness.emulator.instructions.access import (
    read_shared,
    resolve,
    space_of,
    store_shared,
)
from tests.harness.emulator.program import translates
from tests.harness.emulator.races import granules_of, learn
from tests.harness.emulator.tensor_map import swizzle
from tests.harness.emulator.warp import LANE_IDS, Pending


def _require_whole_warp(warp):
    if len(warp.lanes) < LANES:
        raise KernelError(f"only lanes {warp.lanes.tolist()} take part")


def _transposed(tiles):
    return tiles.view(U16).reshape(-1, 8, 8).transpose(0, 2, 1).reshape(-1, 2 * LANES).view(U32)


@translates("ldmatrix", "stmatrix")
def move_tiles(op):
    loads, transposes, space = op.name == "ldmatrix", "trans" in op, space_of(op)
    names, location = op.operands if loads else op.operands[::-1]
    names, address = op.elements(names), op.address(location)
    registers = [op.result(x) if loads else op.bits(x, "b32") for x in names]
    lanes = LANE_IDS[: 8 * len(names)]

    def run(warp, r):
        _require_whole_warp(warp)
        (region, rows, _), *others = resolve(warp, space, address(r)[lanes], lanes)
        if others or region is not warp.block.shared:
            raise BadAccess("the rows must be in shared memory")
        indices = region.indices(rows, 4, 4).T.reshape(-1, LANES)
        if loads:
            read_shared(warp, rows, 16)
            tiles = np.ascontiguousarray(region.views[4][indices])
            tiles = _transposed(tiles) if transposes else tiles
            for slot, tile in zip(registers, tiles, strict=True):
                r[slot] = tile
        else:
            tiles = np.array([read(r) for read in registers])
            store_shared(warp, rows, indices, _transposed(tiles) if transposes else tiles)

    return run


@translates("movmatrix")
def transpose_tile(op):
    slot, read = op.result(op.operands[0]), op.bits(op.operands[1], "b32")

    def run(warp, r):
        _require_whole_warp(warp)
        r[slot] = _transposed(read(r))[0]

    return run


def _operand_matrix(registers, kind, row_tiles):
    """(rows, K) from registers that run through the row tiles first."""
    tiles = formats.decoder(kind)(np.array(registers)).reshape(
        len(registers) // row_tiles, 8 * row_tiles, -1
    )
    return tiles.transpose(1, 0, 2).reshape(8 * row_tiles, -1)


def _to_fragment(matrix, kind):
    """The registers of a 16-row accumulator, as numbers."""
    tiles = matrix.reshape(2, 8, -1, 4, 2)
    if kind == "f16":
        return tiles.transpose(2, 0, 1, 3, 4).reshape(-1, 2 * LANES)
    return tiles.transpose(2, 0, 4, 1, 3).reshape(-1, LANES)


def _shape(op):
    (shape,) = filter(None, (re.fullmatch(r"m(\d+)n(\d+)k(\d+)", x) for x in op.modifiers))
    if len(op.types) < 3 or op.types[1] not in ("f16", "bf16", "tf32") or op.choice(("sp",)):
        raise Unsupported("the emulator has only dense products of f16, bf16 and tf32")
    return map(int, shape.groups())


def _accumulator_kind(kind):
    return "f16x2" if kind == "f16" else kind


@translates("mma")
def warp_product(op):
    rows, _, _ = _shape(op)
    if rows != 16:
        raise Unsupported("the emulator lacks this shape")
    result, a_kind, b_kind, c_kind = op.types
    slots = [op.result(x) for x in op.elements(op.operands[0])]
    a, b, c = ([op.bits(x, "b32") for x in op.elements(operand)] for operand in op.operands[1:])
    decode, encode = formats.decoder(c_kind), formats.encoder(_accumulator_kind(result))

    def run(warp, r):
        _require_whole_warp(warp)
        left = _operand_matrix([read(r) for read in a], a_kind, 2)
        right = _operand_matrix([read(r) for read in b], b_kind, 1)
        total = _to_fragment(left @ right.T, result) + decode(np.array([read(r) for read in c]))
        for slot, bits in zip(slots, encode(total), strict=True):
            r[slot] = bits

    return run


@functools.lru_cache(maxsize=4096)
def _described_tile(descriptor, first, count, size, mn_major, granule):
    """The elements (rows, K) that a matrix descriptor names, their granules and their extremes."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = (16, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise Unsupported("the emulator lacks matrix descriptors with a base offset")
    row, k = np.arange(first, first + count)[:, None], np.arange(32 // size)
    if mn_major:
        by_rows, by_k = (stride, leading) if span == 16 else (leading, stride)
        offsets = row * size % span + row * size // span * by_rows + k % 8 * span + k // 8 * by_k
    else:
        offsets = row % 8 * span + row // 8 * stride + k * size % span + k * size // span * leading
    addresses = swizzle(start + offsets, span)
    extremes = np.array([addresses.min(), addresses.max()])
    return addresses // size, granules_of(addresses.ravel(), size, granule), extremes


def _wgmma_actor(warp):
    return warp.block.races.actor(f"the wgmma of warpgroup {warp.index // WARPGROUP}")


def _shared_matrix(warp, descriptors, first, count, kind, mn_major):
    block, size = warp.block, formats.bits_of(kind) // 8
    tile = warp.uniform(descriptors), first, count, size, mn_major
    indices, granules, extremes = _described_tile(*tile, block.races.granule)
    block.shared.check(extremes, size)
    stamp = warp.stamp(warp.wgmmas.issued)
    block.races.read(granules, warp.clock, _wgmma_actor(warp), stamp, async_proxy=True)
    return formats.decoder(kind)(block.shared.views[size][indices])


@translates("wgmma")
def warpgroup_operation(op):
    if "mma_async" in op:
        return _warpgroup_product(op)
    if "wait_group" in op:
        return _await_products(int(op.operands[0], 0))

    def run(warp, r):
        _require_whole_warp(warp)
        if "fence" in op:
            warp.wgmma_fenced = True
        else:
            warp.wgmmas.commit()

    return run


def _warpgroup_product(op):
    """Each warp takes its 16 rows at once. Any other timing that would matter is a race."""
    (_, columns, _), (result, a_kind, b_kind) = _shape(op), op.types
    targets, a, b, accumulates, *flags = op.operands
    slots, in_registers = [op.result(x) for x in op.elements(targets)], a[0] == "{"
    a_sign, b_sign, *majors = (int(x, 0) for x in flags)
    a_major, b_major = [0, 0, *majors][-2:]
    a_slots = [op.locate(x, "b32")[0] for x in op.elements(a)] if in_registers else []
    a, b = None if in_registers else op.bits(a, "b64"), op.bits(b, "b64")
    accumulates, sign = op.bits(accumulates, "pred"), F32.type(a_sign * b_sign)
    decode, encode = formats.decoder(result), formats.encoder(_accumulator_kind(result))

    def run(warp, r):
        _require_whole_warp(warp)
        if not warp.wgmma_fenced:
            raise Race("no wgmma.fence comes before the first wgmma")
        number = warp.wgmmas.issue()
        if in_registers:
            left = _operand_matrix([r[slot] for slot in a_slots], a_kind, 2)
            warp.wgmma_inputs += [(number, op.pc, slot, r[slot]) for slot in a_slots]
        else:
            left = _shared_matrix(warp, a(r), warp.index % WARPGROUP * 16, 16, a_kind, a_major)
        right = _shared_matrix(warp, b(r), 0, columns, b_kind, b_major)
        total = _to_fragment(sign * left @ right.T, result)
        if warp.uniform(accumulates(r)):
            olds = [r[slot] for slot in slots]
            total += decode(np.array([x.bits if type(x) is Pending else x for x in olds]))
        for slot, bits in zip(slots, encode(total), strict=True):
            r[slot] = Pending(bits, number)
        warp.pending_slots.update(slots)

    return run


def _await_products(groups_left):
    def run(warp, r):
        _require_whole_warp(warp)
        covered, first = warp.wgmmas.covered(groups_left), warp.index // WARPGROUP * WARPGROUP
        team = warp.block.warps[first : first + WARPGROUP]

        def all_have_issued():
            return len(team) == WARPGROUP and all(x.wgmmas.issued >= covered for x in team)

        if not all_have_issued():
            return warp.wait(all_have_issued, lambda: "the rest of the warpgroup to issue a wgmma")
        learn(warp.clock, _wgmma_actor(warp), covered)
        for number, pc, slot, bits in warp.wgmma_inputs:
            if number <= covered and r[slot] is not bits and (r[slot] != bits).any():
                wgmma = warp.program.instructions[pc]
                raise Race(f"a register of A changed before this wait for {wgmma}")
        warp.wgmma_inputs = [entry for entry in warp.wgmma_inputs if entry[0] > covered]
        for slot in warp.pending_slots:
            if type(r[slot]) is Pending and r[slot].number <= covered:
                r[slot] = r[slot].bits
        warp.pending_slots = {slot for slot in warp.pending_slots if type(r[slot]) is Pending}

    return run
