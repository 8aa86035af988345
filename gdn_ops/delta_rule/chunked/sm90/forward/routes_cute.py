"""A pooled call's routing, as the planning kernel reads it.

The assertions see the indices as they are given. The plan gets a slot of the pool or NO_STATE, and
a boundary among the tokens, whatever they were. It follows `gdn_ops._pools.table_triton`.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import asm, select
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import (
    NO_STATE,
    Checkpoint,
    checkpoint_address,
    span_of,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import Call


def _slot(call: Call, index: Int64) -> Int32:
    return select((index >= 0) & (index < Int64(call.sizes.slots)), Int32(index), NO_STATE)


def given_source(call: Call, sequence: Int32) -> Int64:
    at = call.at
    flags = select(at.fresh != 0, at.fresh, at.sources)  # a branch would hold up the other loads
    is_fresh = asm("ld.global.u8 $0, [$1];", [Int32], flags + Int64(sequence))[0] != 0
    index = ptx.load_integer(at.sources, sequence, call.widths.sources)
    return select((at.fresh == 0) | ~is_fresh, index, NO_STATE)


def given_target(call: Call, sequence: Int32) -> Int64:
    return ptx.load_integer(call.at.indices, sequence, call.widths.indices)


def given_checkpoint(call: Call, row: Int32) -> tuple[Int64, Int32, Int64]:
    """Its sequence, its boundary, and its slot, which is negative if the row is skipped."""
    at, widths = call.at, call.widths
    owner, position, index = (
        ptx.load_integer(at.checkpoints, 3 * row + i, widths.checkpoints) for i in range(3)
    )
    exists = (owner >= 0) & (owner < Int64(call.sizes.sequences))
    sequence = select(exists, Int32(owner), 0)
    offset = position - ptx.load_integer(at.start_positions, sequence, widths.start_positions)
    start, tokens = span_of(call, sequence)
    is_taken = exists & (offset > 0) & (offset <= Int64(tokens))
    return owner, start + Int32(offset), select(is_taken, index, NO_STATE)


def source_of(call: Call, sequence: Int32) -> Int32:
    return _slot(call, given_source(call, sequence))


def target_of(call: Call, sequence: Int32) -> Int32:
    return _slot(call, given_target(call, sequence))


def _read_row(call: Call, row: Int32) -> Checkpoint:
    """One that is to be skipped belongs to a sequence after the last."""
    owner, boundary, index = given_checkpoint(call, row)
    slot = _slot(call, index)
    return Checkpoint(select(slot >= 0, Int32(owner), call.sizes.sequences), boundary, slot)


def _sort_key(sequence: Int32, boundary: Int32) -> Int64:
    return (Int64(sequence) << 32) + Int64(boundary)


def _load_key(call: Call, index: Int32) -> Int64:
    return _sort_key(*ptx.load_global(checkpoint_address(call, index), Int32, 2))


@cute.jit
def sort_checkpoints(call: Call, tidx: Int32, threads: cutlass.Constexpr) -> None:
    """By sequence and boundary. The whole block calls this, and must synchronise afterwards."""
    count = call.sizes.checkpoints
    for row in cutlass.range(tidx, count, threads, unroll=1):  # they wait after the sorted ones
        ptx.store_global(checkpoint_address(call, count + row), [*_read_row(call, row), Int32(0)])
    cute.arch.sync_threads()
    for row in cutlass.range(tidx, count, threads, unroll=1):
        record = ptx.load_global(checkpoint_address(call, count + row), Int32, 4)
        key, place = _sort_key(record[0], record[1]), Int32(0)
        for other in cutlass.range(count, unroll=4):
            limit = select(other < row, key + 1, key)
            place += select(_load_key(call, count + other) < limit, Int32(1), 0)
        ptx.store_global(checkpoint_address(call, place), record)


@cute.jit
def checkpoints_until(call: Call, sequence: Int32, boundary: Int32) -> Int32:
    """How many belong to earlier sequences, or lie at or before this boundary of this one."""
    low, high, key = Int32(0), Int32(call.sizes.checkpoints), _sort_key(sequence, boundary)
    while low < high:
        middle = (low + high) >> 1
        is_before = _load_key(call, middle) <= key
        low, high = select(is_before, middle + 1, low), select(is_before, high, middle)
    return low
