"""Moves a chunk's rows of 128 numbers out of shared memory, and stops at a sequence's end.

TMA moves a whole chunk. It would take the last one on into the next sequence's rows, so there the
block's threads do the work, half a warp to a row.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64

from gdn_ops._device.cute.ptx import (
    load_global_or_zero,
    load_shared,
    pack,
    store_global,
    store_shared,
    unpack,
)
from gdn_ops._device.cute.tiles import (
    SIDE,
    TILE_BYTES,
    TensorMap,
    add_tile,
    piece_offset,
    store_tile,
)
from gdn_ops.delta_rule.chunked.sm90.backward.shared_cute import THREADS, hand_over, is_mover
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import WARPS, Seat, afresh
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM

_ROWS_AT_ONCE = THREADS // 16


class Window(NamedTuple):
    """One head's rows of a chunk, in a dense `[tokens, heads, 128]` tensor."""

    tensor: Int64
    heads: Int32
    head: Int32
    top: Int32
    tokens: Int32  # from there to the task's end


def _piece(seat: Seat, matrix: Int32, window: Window, first: Int32) -> tuple[Int32, Int64, Boolean]:
    """A thread's addresses in shared and global memory, and whether the sequence has their row."""
    row = first + 2 * (WARPS * seat.group + seat.warp) + (seat.lane >> 4)
    tile = matrix + ((seat.lane >> 3) & 1) * TILE_BYTES
    offset = (Int64(window.top + row) * window.heads + window.head) * (2 * DIM)
    address = window.tensor + offset + Int64(16 * (seat.lane & 15))
    return tile + piece_offset(row, seat.lane & 7), address, row < window.tokens


def _send_piece(seat: Seat, matrix: Int32, window: Window, first: Int32, sums: Any) -> None:
    source, target, is_owned = _piece(afresh(seat), matrix, window, first)
    words = load_shared(source, Int32, 4)
    if sums is not None:
        olds = unpack(load_global_or_zero(target, is_owned), sums)
        words = pack([x + y for x, y in zip(olds, unpack(words, sums), strict=True)], sums)
    store_global(target, words, only_if=is_owned)


@cute.jit
def send_rows(
    seat: Seat, matrix: Int32, window: Window, tensor: TensorMap, sums: Constexpr = None
) -> None:
    """Store them, or add them if `sums` is their type and `tensor` a map that adds."""
    if window.tokens < CHUNK:
        for first in cutlass.range(0, window.tokens, _ROWS_AT_ONCE, unroll=1):
            _send_piece(seat, matrix, window, first, sums)
        hand_over()
    elif is_mover(seat):
        for half in cutlass.range_constexpr(2):
            corner, tile = (window.top, window.head, half * SIDE), matrix + half * TILE_BYTES
            (store_tile if cutlass.const_expr(sums is None) else add_tile)(tensor, corner, tile)


@cute.jit
def await_departure(seat: Seat) -> None:
    """Until TMA has read all that was sent. Other warps know it after the next barrier."""
    if is_mover(seat):
        cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def fetch_rows(seat: Seat, matrix: Int32, window: Window) -> None:
    """Rows past the end become zero."""
    for first in cutlass.range(0, CHUNK, _ROWS_AT_ONCE, unroll=1):
        target, source, is_owned = _piece(afresh(seat), matrix, window, first)
        store_shared(target, load_global_or_zero(source, is_owned))
