"""Moves rows of 128 numbers between tiles and global memory, and stops at a sequence's end.

TMA would go on into the next sequence's rows. Half a warp takes a row.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64

from gdn_ops._runtime.ptx_cute import (
    load_global_or_zero,
    load_shared,
    store_global,
    store_or_add_global,
    store_shared,
)
from gdn_ops._runtime.tiles_cute import TILE_BYTES, piece_offset
from gdn_ops.chunk.hopper.shared_cute import WARPS, Seat
from gdn_ops.chunk.hopper.variant import DIM


class Window(NamedTuple):
    """One head's rows of a chunk, in a dense `[tokens, heads, 128]` tensor."""

    first: Int64
    pitch: Int32
    tokens: Int32


def window_of(tensor: Int64, top: Int32, tokens: Int32, head: Int32, heads: Int32) -> Window:
    return Window(tensor + (Int64(top) * heads + head) * (2 * DIM), heads * (2 * DIM), tokens)


def _pieces(
    seat: Seat, matrix: Int32, window: Window, by_block: bool
) -> Iterator[tuple[Int32, Int64, Boolean]]:
    """A group's warp has its 16 rows of a product. If the block shares the work, a warp has 8."""
    rows, warp = (8, WARPS * seat.group + seat.warp) if by_block else (16, seat.warp)
    first, tile = rows * warp + (seat.lane >> 4), matrix + ((seat.lane >> 3) & 1) * TILE_BYTES
    start = window.first + Int64(first * window.pitch + 16 * (seat.lane & 15))
    for more in range(0, rows, 2):
        row = first + more
        address = start + Int64(more * window.pitch)
        yield tile + piece_offset(row, seat.lane & 7), address, row < window.tokens


def send_rows(seat: Seat, matrix: Int32, window: Window, by_block: bool = False) -> None:
    pieces = list(_pieces(seat, matrix, window, by_block))
    loaded = [load_shared(source, Int32, 4) for source, _, _ in pieces]
    for words, (_, target, is_owned) in zip(loaded, pieces, strict=True):
        store_global(target, words, only_if=is_owned)


def accumulate_rows(seat: Seat, matrix: Int32, window: Window, adds: Boolean, dtype: Any) -> None:
    """A thread always has the same pieces, so its additions to them keep their order."""
    pieces = list(_pieces(seat, matrix, window, False))
    loaded = [load_shared(source, Int32, 4) for source, _, _ in pieces]
    for words, (_, target, is_owned) in zip(loaded, pieces, strict=True):
        store_or_add_global(target, words, dtype, adds, is_owned)


def fetch_rows(seat: Seat, matrix: Int32, window: Window) -> None:
    """By the whole block. Rows past the end become zero."""
    for target, source, is_owned in _pieces(seat, matrix, window, True):
        store_shared(target, load_global_or_zero(source, is_owned))
