"""The producer warp, which loads every matrix by TMA.

A tensor map has the tokens twice: as the start of a sequence, and as a position in it. A ragged
tile begins at a negative position, where TMA gives zeros, so a neighbour's NaN is never read.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import (
    SIDE,
    TILE_BYTES,
    TensorMap,
    tensor_map,
    tma_load,
    tma_prefetch,
)
from gdn_ops.attention.sm90.backward import scheduler_cute as scheduler
from gdn_ops.attention.sm90.backward import smem_cute as smem
from gdn_ops.attention.sm90.backward.scheduler_cute import Block, Matrix
from gdn_ops.attention.sm90.backward.smem_cute import Layout, Place
from gdn_ops.attention.sm90.backward.variant import TILE, Call, Variant

# In iterations. Blocks that keep step would all miss L2 together, so they take turns to prefetch.
PREFETCH_AHEAD, PREFETCH_EVERY = 4, 16


class TensorMaps(NamedTuple):
    q: TensorMap
    k: TensorMap
    v: TensorMap
    d_output: TensorMap


def tensor_maps(variant: Variant, call: Call) -> TensorMaps:
    sizes = call.sizes

    def of(name: str) -> TensorMap:
        rows, tokens, heads = sizes.batch, sizes.tokens, sizes.kv_heads * variant.group
        if name in ("k", "v"):
            rows, tokens, heads = sizes.key_rows, sizes.capacity, sizes.kv_heads
        by_row, by_token, by_head = getattr(call.strides, name)
        shape = (tokens, heads, tokens, rows, variant.dim)
        strides = (by_token, by_head, by_token, by_row)
        return tensor_map(variant.dtype, getattr(call.at, name), shape, strides)

    return TensorMaps(*map(of, TensorMaps._fields))


def term_address(variant: Variant, call: Call, block: Block, terms: Int64, at: Matrix) -> Int64:
    """Of one query. A position before the sequence gets the first one's."""
    head = Int64(block.record.q_row) * (call.sizes.kv_heads * variant.group) + at.head
    return terms + 4 * (
        head * call.sizes.tokens + (block.record.q_start + cutlass.max(at.first, 0))
    )


def _of_queries(block: Block, matrix: Matrix) -> tuple[Int32, ...]:
    return *matrix, block.record.q_start, block.record.q_row


def _of_keys(block: Block, first: Int32) -> tuple[Int32, ...]:
    return first, block.kv_head, block.record.k_start, block.record.k_row


def _load(layout: Layout, tensor: TensorMap, corner: Any, matrix: Int32, full: Any) -> None:
    for part in range(layout.matrix_bytes // TILE_BYTES):
        tma_load(tensor, (*corner, part * SIDE), matrix + part * TILE_BYTES, full)


def _load_held(layout: Layout, thread: ThreadCoords, tensors: Any, corners: list[Any]) -> None:
    full = smem.held_full(thread)
    ptx.arrive_expect_tx(full, Int32(2 * layout.held * layout.matrix_bytes))
    for which, tensor in enumerate(tensors):
        for index, corner in enumerate(corners):
            _load(layout, tensor, corner, smem.held_matrix(layout, thread, which, index), full)


def _stream(layout: Layout, place: Place, tensor: TensorMap, corner: Any) -> None:
    cute.arch.mbarrier_wait(place.empty, place.phase ^ 1)
    ptx.arrive_expect_tx(place.full, Int32(layout.matrix_bytes))
    _load(layout, tensor, corner, place.matrix, place.full)


def _stream_queries(
    variant: Variant,
    call: Call,
    maps: TensorMaps,
    thread: ThreadCoords,
    block: Block,
    matrix: Matrix,
    iteration: Int32,
) -> None:
    layout = smem.layout_of(variant, holds_keys=True)
    sources = (maps.d_output, call.at.deltas), (maps.q, call.at.log2_sums)
    for which, (tensor, terms) in enumerate(sources):
        place = smem.place_of(layout, thread, which, iteration)
        _stream(layout, place, tensor, _of_queries(block, matrix))
        for row in (top + thread.lane for top in range(0, TILE, WARP)):
            at = Matrix(matrix.first + row, matrix.head)
            source = term_address(variant, call, block, terms, at)
            ptx.cp_async_word(place.terms + 4 * row, source, at.first >= 0)
        ptx.arrive_after_cp_async(place.full)


@cute.jit
def produce_for_keys(
    variant: Constexpr, call: Call, maps: TensorMaps, thread: ThreadCoords, block: Block
) -> None:
    layout, stream = smem.layout_of(variant, True), scheduler.query_stream(variant, call, block)
    corners = [_of_keys(block, block.record.first + i * TILE) for i in range(layout.held)]
    _load_held(layout, thread, (maps.v, maps.k), corners)
    for iteration in cutlass.range(stream.iterations, unroll=1):
        matrix = scheduler.streamed_queries(variant, call, block, stream, iteration)
        _stream_queries(variant, call, maps, thread, block, matrix, iteration)
        turn = (iteration + block.record.first // variant.block_keys) & (PREFETCH_EVERY - 1)
        if (turn == 0) & (iteration + PREFETCH_AHEAD < stream.iterations):
            later = scheduler.streamed_queries(
                variant, call, block, stream, iteration + PREFETCH_AHEAD
            )
            for part in cutlass.range_constexpr(variant.dim // SIDE):
                tma_prefetch(maps.q, (*_of_queries(block, later), part * SIDE))
                tma_prefetch(maps.d_output, (*_of_queries(block, later), part * SIDE))
    ptx.cp_async_wait_all()


def _stream_keys(
    variant: Variant, maps: TensorMaps, thread: ThreadCoords, corner: Any, iteration: Int32
) -> None:
    layout = smem.layout_of(variant, holds_keys=False)
    for which, tensor in enumerate((maps.v, maps.k)):
        _stream(layout, smem.place_of(layout, thread, which, iteration), tensor, corner)


@cute.jit
def produce_for_queries(
    variant: Constexpr, maps: TensorMaps, thread: ThreadCoords, block: Block
) -> None:
    layout, stream = smem.layout_of(variant, False), scheduler.key_stream(variant, block)
    matrices = [scheduler.held_queries(variant, block, i) for i in range(layout.held)]
    _load_held(layout, thread, (maps.d_output, maps.q), [_of_queries(block, x) for x in matrices])
    for iteration in cutlass.range(stream.iterations, unroll=1):
        corner = _of_keys(block, scheduler.streamed_keys(stream, iteration))
        _stream_keys(variant, maps, thread, corner, iteration)
