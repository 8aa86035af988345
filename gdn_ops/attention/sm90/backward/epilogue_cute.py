"""How a consumer's sums reach global memory. Rows at negative positions are left out."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import first_row, matrix_address
from gdn_ops._device.cute.threads import ThreadCoords, sync_warp_group
from gdn_ops._device.cute.tiles import ROW_BYTES, SIDE, TILE_BYTES, elements, swizzled_offset
from gdn_ops.attention.sm90.backward.scheduler_cute import Block, Matrix
from gdn_ops.attention.sm90.backward.steps_cute import rounded
from gdn_ops.attention.sm90.backward.variant import Call, Variant
from gdn_ops.attention.sm90.softmax_cute import HALVES

WARP_ROWS = 16


class Rows(NamedTuple):
    """Of a dense gradient."""

    tensor: Int64
    start: Int64  # the element of the sequence's first token and the head's first column
    by_token: Int32  # elements
    first: Int32  # position


class Result(NamedTuple):
    total: cute.Tensor
    factor: Float32
    spare: Int32  # a matrix in smem that only this consumer has read


def _address(rows: Rows, row: Int32, column: Int32, itemsize: int) -> Int64:
    return rows.tensor + itemsize * (rows.start + Int64(rows.first + row) * rows.by_token + column)


def _store_rounded(variant: Variant, thread: ThreadCoords, result: Result, rows: Rows) -> None:
    """Through smem, from which a warp writes whole lines."""
    sync_warp_group(thread)
    for step in range(variant.dim // 16):
        values = [ptx.volatile_mul(x, result.factor) for x in elements(result.total, 8 * step, 8)]
        ptx.stmatrix(matrix_address(thread, result.spare, step), rounded(variant, values))
    cute.arch.sync_warp()
    for top in range(0, WARP_ROWS, 4):
        row, piece = WARP_ROWS * thread.warp + top + (thread.lane >> 3), thread.lane & 7
        source = result.spare + swizzled_offset(row, piece)
        target = _address(rows, row, 8 * piece, 2)
        tiles = range(variant.dim // SIDE)
        vectors = [ptx.load_shared(source + tile * TILE_BYTES, Int32, 4) for tile in tiles]
        for tile, vector in enumerate(vectors):
            ptx.store_global(target + tile * ROW_BYTES, vector, rows.first + row >= 0)


def _store_partial(variant: Variant, thread: ThreadCoords, result: Result, rows: Rows) -> None:
    for half in HALVES:
        row = first_row(thread) + 8 * half
        target = _address(rows, row, 2 * (thread.lane & 3), 4)
        for piece in range(variant.dim // 8):
            pair = elements(result.total, 4 * piece + 2 * half, 2)
            values = [ptx.volatile_mul(x, result.factor) for x in pair]
            ptx.store_global(target + 32 * piece, values, rows.first + row >= 0)


@cute.jit
def store_keys(
    variant: Constexpr,
    call: Call,
    thread: ThreadCoords,
    block: Block,
    result: Result,
    tensor: Int64,
    first: Int32,
) -> None:
    """Of dk or dv."""
    sizes, record = call.sizes, block.record
    token = Int64(block.part * sizes.key_rows + record.k_row) * sizes.capacity + record.k_start
    start = (token * sizes.kv_heads + block.kv_head) * variant.dim
    rows = Rows(tensor, start, sizes.kv_heads * variant.dim, first)
    if sizes.splits > 1:
        _store_partial(variant, thread, result, rows)
    else:
        _store_rounded(variant, thread, result, rows)


def store_queries(
    variant: Variant, call: Call, thread: ThreadCoords, block: Block, result: Result, at: Matrix
) -> None:
    heads = call.sizes.kv_heads * variant.group
    token = Int64(block.record.q_row) * call.sizes.tokens + block.record.q_start
    start = (token * heads + at.head) * variant.dim
    _store_rounded(variant, thread, result, Rows(call.at.d_q, start, heads * variant.dim, at.first))


def add_to_dq(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    block: Block,
    d_q: cute.Tensor,
    staging: Int32,
    at: Matrix,
) -> None:
    """A consumer's half of the columns. Each warp sends its own rows, and waits for no other."""
    record, row_bytes, top = block.record, 4 * SIDE, at.first + WARP_ROWS * thread.warp
    row = thread.lane >> 2
    own = staging + row * row_bytes + 8 * (thread.lane & 3)
    swizzle = (record.q_start + top + row) & 3  # or four rows would share their banks
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()
    for piece in range(SIDE // 8):
        address = own + 32 * (swizzle ^ piece & 3) + 32 * (piece & 4)
        for half in HALVES:
            ptx.store_shared(address + 8 * half * row_bytes, elements(d_q, 4 * piece + 2 * half, 2))
    ptx.fence_proxy_async()
    cute.arch.sync_warp()
    head = record.q_row * (call.sizes.kv_heads * variant.group) + at.head
    skipped = cutlass.max(-top, 0)
    token = Int64(2 * head + thread.warp_group) * call.sizes.tokens + (
        record.q_start + top + skipped
    )
    count = (WARP_ROWS - skipped) * row_bytes
    ptx.bulk_add(call.at.d_q + token * row_bytes, staging + skipped * row_bytes, count)
