"""The loading warp group: one warp fetches keys and values by TMA, another clears stray values."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64

from gdn_ops._device.cute.ptx import (
    WARP,
    arrive_as_warp,
    expect_bytes,
    mbarrier,
    publish_to_async_proxy,
    select,
    store_shared,
)
from gdn_ops._device.cute.threads import Seat
from gdn_ops._device.cute.tiles import ROW_BYTES, SIDE, TensorMap, load_tile
from gdn_ops.attention.sm90 import shared_cute as shared
from gdn_ops.attention.sm90.shared_cute import KEYS, VALUES
from gdn_ops.attention.sm90.variant import Call, Variant
from gdn_ops.attention.sm90.work_cute import Work, load_index, quotient


class TensorMaps(NamedTuple):
    k: TensorMap
    v: TensorMap


class Source(NamedTuple):
    """Where a tile lies in k and v. With pages, lane i knows of its i-th box."""

    row: Int32
    token: Int32


def _source(variant: Variant, call: Call, seat: Seat, work: Work, turn: Int32 | int) -> Source:
    sizes, position = call.sizes, (work.last - turn) * variant.keys
    if not variant.page_box:
        return Source(work.key_row, work.first_key + position)
    offset = seat.lane * variant.page_box
    position += offset
    is_wanted = (offset < variant.keys) & (position >= 0) & (position < work.length)
    page = quotient(position, sizes.key_tokens)
    entry = Int64(work.sequence) * sizes.pages + page
    row = load_index(call, "page_table", entry, sizes.key_rows - 1, 0, is_wanted)
    return Source(row, position - page * sizes.key_tokens)


def _is_ragged(variant: Variant, work: Work) -> Boolean:
    return (work.last + 1) * variant.keys > work.length


@cute.jit
def _request(
    variant: Constexpr,
    maps: TensorMaps,
    seat: Seat,
    work: Work,
    kind: Constexpr,
    turn: Int32,
    source: Source,
) -> None:
    stage = shared.stage_of(variant, seat, kind, turn)
    loaded = stage.loaded
    if cutlass.const_expr(kind == VALUES):
        detour = shared.ragged_values_loaded(variant, seat)
        is_ragged = (turn == 0) & _is_ragged(variant, work)
        loaded = mbarrier(select(is_ragged, Int32(detour.toint()), loaded.toint()))
    cute.arch.mbarrier_wait(stage.released, stage.phase ^ 1)
    expect_bytes(loaded, Int32(shared.tile_bytes(variant)))
    rows = variant.page_box or variant.keys
    for box in cutlass.range(variant.keys // rows, unroll=1):
        row, token = source
        if cutlass.const_expr(variant.page_box):
            row, token = cute.arch.shuffle_sync(row, box), cute.arch.shuffle_sync(token, box)
        for part in cutlass.range_constexpr(variant.columns // SIDE):
            address = stage.tile + (part * variant.keys + box * rows) * ROW_BYTES
            load_tile(maps[kind], (token, work.kv_head, row, part * SIDE), address, loaded, rows)


@cute.jit
def load_keys_and_values(
    variant: Constexpr, call: Call, maps: TensorMaps, seat: Seat, work: Work
) -> None:
    """In the order of their use, in which values lag a turn behind keys."""
    current = _source(variant, call, seat, work, 0)
    _request(variant, maps, seat, work, KEYS, Int32(0), current)
    for turn in cutlass.range(work.turns, unroll=1):
        following = _source(variant, call, seat, work, turn + 1)
        if turn + 1 < work.turns:
            _request(variant, maps, seat, work, KEYS, turn + 1, following)
        _request(variant, maps, seat, work, VALUES, turn, current)
        current = following


@cute.jit
def clear_stray_values(variant: Constexpr, seat: Seat, work: Work) -> None:
    """Zero the values beyond the sequence's end: a weight of zero would not hide a NaN."""
    if _is_ragged(variant, work):
        stage = shared.stage_of(variant, seat, VALUES, 0)
        cute.arch.mbarrier_wait(shared.ragged_values_loaded(variant, seat), 0)
        used, end = (work.length - work.last * variant.keys) * ROW_BYTES, variant.keys * ROW_BYTES
        for first in cutlass.range(used, end, 16 * WARP, unroll=1):
            offset = first + 16 * seat.lane
            for part in cutlass.range_constexpr(variant.columns // SIDE):
                store_shared(stage.tile + part * end + offset, [Int32(0)] * 4, only_if=offset < end)
        publish_to_async_proxy()
        arrive_as_warp(stage.loaded)
