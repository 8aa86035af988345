"""How the CuTe DSL verification reads its tables, and its assertions of them."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, const_expr

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import device_assert, select
from gdn_ops._pools.assertions_cute import assert_cu_seqlens
from gdn_ops.delta_rule.recurrent import verify_triton as messages
from gdn_ops.delta_rule.recurrent.block_cute import scalar
from gdn_ops.delta_rule.recurrent.variant_cute import (
    Addresses,
    DraftAddresses,
    DraftGeometry,
    Geometry,
    Variant,
)

# Where a token starts from, if not from a slot.
SOURCE, PREVIOUS = -1, -2


class Tables(NamedTuple):
    at: DraftAddresses
    geometry: DraftGeometry


def _entry(
    table: cute.Pointer, strides: tuple[Int64, Int64], row: Int64, column: Int64, only_if: Boolean
) -> Int64:
    """Or 0. The thread does not wait for it here."""
    address = (table + (row * strides[0] + column * strides[1])).toint()
    return ptx.load_integer(Int64(address), Int32(0), Int32(table.dtype.width // 8), only_if)


def given_slot(tables: Tables, n: Int64, t: Int64) -> Int64:
    """It means nothing unless t is a column."""
    at, geometry = tables
    return _entry(at.token_slots, geometry.slot_strides, n, t, (t >= 0) & (t < geometry.width))


def given_parent(tables: Tables, n: Int64, t: Int64) -> Int64:
    """It means nothing unless t is a column after the first."""
    at, geometry = tables
    return _entry(at.parents, geometry.parent_strides, n, t, (t > 0) & (t < geometry.width))


def slot_or_none(tables: Tables, slot: Int64, t: Int64) -> Int32:
    """Of token t. Until the assertion, one outside the pool is none."""
    exists = (slot >= 0) & (slot < tables.geometry.slots) & (t < tables.geometry.width)
    return select(exists, Int32(slot), -1)


def start_of(tables: Tables, t: Int64, parent: Int64, parents_slot: Int64) -> Int32:
    """The slot from which token t reads its initial state back, or else SOURCE or PREVIOUS."""
    start = select(parent < 0, Int32(SOURCE), slot_or_none(tables, parents_slot, parent))
    return select((t == 0) | (parent >= t - 1), Int32(PREVIOUS), start)


def _count_and_source(variant: Variant, at: Addresses, geometry: Geometry, n: Int64) -> list[Int64]:
    """0 and -1 for a sequence that does nothing."""
    source, count = Int64(scalar(at.indices + n)[0]), geometry.length
    if variant.tokens == "packed":
        count = Int64(scalar(at.cu_seqlens + n + 1)[0]) - Int64(scalar(at.cu_seqlens + n)[0])
    is_live = (source >= 0) & (count > 0)
    return [select(is_live, count, 0), select(is_live, source, -1)]


@cute.jit
def assert_drafts(variant: Constexpr, at: Addresses, geometry: Geometry, tables: Tables) -> None:
    """Block n checks sequence n, as `verify_triton` does."""
    n, tidx = Int64(cute.arch.block_idx()[0]), Int32(cute.arch.thread_idx()[0])
    width, threads = Int32(tables.geometry.width), variant.tiling.threads
    sequences = Int32(geometry.sequences)
    if const_expr(variant.tokens == "packed"):
        assert_cu_seqlens(
            lambda m: Int64(scalar(at.cu_seqlens + m)[0]), sequences, geometry.length, Int32(n)
        )
    count, source = _count_and_source(variant, at, geometry, n)
    device_assert(source < geometry.slots, messages.SOURCE_OUTSIDE.value)
    device_assert(count <= Int64(width), messages.TOO_MANY_TOKENS.value)
    tokens = Int32(cutlass.min(count, Int64(width)))
    for own in cutlass.range(tidx, tokens, threads, unroll=1):
        is_inside = given_slot(tables, n, Int64(own)) < tables.geometry.slots
        device_assert(is_inside, messages.TOKEN_SLOT_OUTSIDE.value)
        if const_expr(variant.is_tree):
            parent = given_parent(tables, n, Int64(own))
            is_held = (parent < Int64(own)) & (given_slot(tables, n, parent) >= 0)
            device_assert((own == 0) | (parent < 0) | is_held, messages.PARENT_WRONG.value)
    for entry in cutlass.range(tidx, sequences * width, threads, unroll=1):
        row, column = Int64(entry // width), Int64(entry % width)
        given = given_slot(tables, row, column)
        others_count, read = _count_and_source(variant, at, geometry, row)
        written = select(column < others_count, given, -1)
        read = select((tables.geometry.has_one_pool != 0) & (row != n), read, -1)
        for t in cutlass.range(tokens, unroll=1):
            slot, is_own = given_slot(tables, n, Int64(t)), (row == n) & (column == Int64(t))
            is_alone = (slot < 0) | (written != slot) | is_own
            device_assert(is_alone, messages.TOKEN_SLOT_REPEATED.value)
            device_assert((slot < 0) | (read != slot), messages.SOURCE_WRITTEN.value)
