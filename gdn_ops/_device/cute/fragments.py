"""A thread's fragment of a wgmma accumulator: two rows, and two columns in every eight.

A warp group holds an accumulator of 64 rows, 16 to a warp. Element `4 b + 2 h + e` of lane l is row
`8 h + l // 4`, column `8 b + 2 (l % 4) + e`. Packed in pairs, in that order, the same registers are
the A operand of another MMA.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from gdn_ops._device.cute.ptx import load_matrices, load_shared, store_matrices, unpack
from gdn_ops._device.cute.threads import Seat
from gdn_ops._device.cute.tiles import ROW_BYTES, TILE_BYTES, assign, elements, piece_offset


def own_rows(seat: Seat, matrix: Int32, step: int) -> Int32:
    """For matrix loads and stores: the warp's 16 rows, at the columns from `16 * step`."""
    piece = 2 * (step % 4) + (seat.lane >> 4)
    return matrix + step // 4 * TILE_BYTES + piece_offset(16 * seat.warp + (seat.lane & 15), piece)


def own_transposed_rows(seat: Seat, tile: Int32, block: int) -> Int32:
    """For transposing ones: the warp's 16 columns, of the rows from `16 * block`."""
    lane = seat.lane
    token, piece = (lane & 7) + ((lane >> 4) << 3), 2 * seat.warp + ((lane >> 3) & 1)
    return tile + piece_offset(token, piece) + 16 * block * ROW_BYTES


def own_row(seat: Seat) -> Int32:
    """The first of a thread's two in a product."""
    return 16 * seat.warp + (seat.lane >> 2)


def load_rows(seat: Seat, vector: Int32) -> list[Float32]:
    return [load_shared(vector + 4 * own_row(seat) + more, Float32)[0] for more in (0, 32)]


def load_columns(seat: Seat, vector: Int32) -> list[Float32]:
    """A vector at the column of each of a thread's entries of a product."""
    pairs = [load_shared(vector + 8 * (seat.lane & 3) + 32 * i, Float32, 2) for i in range(8)]
    return [x for pair in pairs for x in pair * 2]


def own_entries(seat: Seat, rows: Int32, step: int, dtype: Any) -> list[Float32]:
    return unpack(load_matrices(own_rows(seat, rows, step)), dtype)


def store_words(seat: Seat, tiles: Int32, words: list[Int32]) -> None:
    for step in range(len(words) // 4):
        store_matrices(own_rows(seat, tiles, step), words[4 * step : 4 * step + 4])


def scale_rows(product: cute.Tensor, factors: list[Float32]) -> None:
    assign(product, [x * factors[i // 2 % 2] for i, x in enumerate(elements(product))])


def row_dots(seat: Seat, product: cute.Tensor, rows: Int32, dtype: Any) -> list[Float32]:
    """The thread's parts, for its two rows."""
    sums = [Float32(0.0)] * 4
    for step in range(cute.size(product) // 8):
        entries = zip(
            elements(product, 8 * step, 8), own_entries(seat, rows, step, dtype), strict=True
        )
        for i, (x, y) in enumerate(entries):
            sums[i % 4] += x * y
    return [sums[0] + sums[1], sums[2] + sums[3]]


def times(xs: list[Float32], ys: list[Float32]) -> list[Float32]:
    return [x * y for x, y in zip(xs, ys, strict=True)]
