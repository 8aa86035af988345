"""The producer warp group: one warp loads keys and values by TMA, another zeroes ragged values."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP, select
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import ROW_BYTES, SIDE, TensorMap, tma_load
from gdn_ops.attention.sm90 import smem_cute as smem
from gdn_ops.attention.sm90.scheduler_cute import WorkTile, load_index, quotient
from gdn_ops.attention.sm90.smem_cute import KEYS, VALUES
from gdn_ops.attention.sm90.variant import Call, Variant


class TensorMaps(NamedTuple):
    k: TensorMap
    v: TensorMap


class Source(NamedTuple):
    """Where a tile lies in k and v. With pages, lane i knows of its i-th box."""

    row: Int32
    token: Int32


def _source(
    variant: Variant, call: Call, thread: ThreadCoords, work: WorkTile, iteration: Int32 | int
) -> Source:
    sizes, position = call.sizes, (work.last_key_tile - iteration) * variant.keys
    if not variant.page_box:
        return Source(work.key_row, work.first_key + position)
    offset = thread.lane * variant.page_box
    position += offset
    is_wanted = (offset < variant.keys) & (position >= 0) & (position < work.length)
    page = quotient(position, sizes.key_tokens)
    entry = Int64(work.sequence) * sizes.pages + page
    row = load_index(call, "page_table", entry, sizes.key_rows - 1, 0, is_wanted)
    return Source(row, position - page * sizes.key_tokens)


def _is_ragged(variant: Variant, work: WorkTile) -> Boolean:
    return (work.last_key_tile + 1) * variant.keys > work.length


@cute.jit
def _request(
    variant: Constexpr,
    maps: TensorMaps,
    thread: ThreadCoords,
    work: WorkTile,
    kind: Constexpr,
    iteration: Int32,
    source: Source,
) -> None:
    stage = smem.stage_of(variant, thread, kind, iteration)
    full = stage.full
    if cutlass.const_expr(kind == VALUES):
        detour = smem.ragged_values_full(variant, thread)
        is_ragged = (iteration == 0) & _is_ragged(variant, work)
        full = ptx.mbarrier(select(is_ragged, Int32(detour.toint()), full.toint()))
    cute.arch.mbarrier_wait(stage.empty, stage.phase ^ 1)
    ptx.arrive_expect_tx(full, Int32(smem.tile_bytes(variant)))
    rows = variant.page_box or variant.keys
    for box in cutlass.range(variant.keys // rows, unroll=1):
        row, token = source
        if cutlass.const_expr(variant.page_box):
            row, token = cute.arch.shuffle_sync(row, box), cute.arch.shuffle_sync(token, box)
        for part in cutlass.range_constexpr(variant.columns // SIDE):
            address = stage.tile + (part * variant.keys + box * rows) * ROW_BYTES
            tma_load(maps[kind], (token, work.kv_head, row, part * SIDE), address, full, rows)


@cute.jit
def run_producer(
    variant: Constexpr, call: Call, maps: TensorMaps, thread: ThreadCoords, work: WorkTile
) -> None:
    """In the order of their use, in which values lag an iteration behind keys."""
    current = _source(variant, call, thread, work, 0)
    _request(variant, maps, thread, work, KEYS, Int32(0), current)
    for iteration in cutlass.range(work.iterations, unroll=1):
        following = _source(variant, call, thread, work, iteration + 1)
        if iteration + 1 < work.iterations:
            _request(variant, maps, thread, work, KEYS, iteration + 1, following)
        _request(variant, maps, thread, work, VALUES, iteration, current)
        current = following


@cute.jit
def zero_ragged_values(variant: Constexpr, thread: ThreadCoords, work: WorkTile) -> None:
    """Zero the values beyond the sequence's end: a probability of zero would not hide a NaN."""
    if _is_ragged(variant, work):
        stage = smem.stage_of(variant, thread, VALUES, 0)
        cute.arch.mbarrier_wait(smem.ragged_values_full(variant, thread), 0)
        used = (work.length - work.last_key_tile * variant.keys) * ROW_BYTES
        end = variant.keys * ROW_BYTES
        for first in cutlass.range(used, end, 16 * WARP, unroll=1):
            offset = first + 16 * thread.lane
            for part in cutlass.range_constexpr(variant.columns // SIDE):
                ptx.store_shared(stage.tile + part * end + offset, [Int32(0)] * 4, offset < end)
        ptx.fence_proxy_async()
        ptx.arrive_as_warp(stage.full)
