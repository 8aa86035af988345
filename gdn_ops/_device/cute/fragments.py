"""A thread's fragment of a wgmma accumulator: two rows, and two columns in every eight.

A warp group holds an accumulator of 64 rows, 16 to a warp. Element `4 b + 2 h + e` of lane l is row
`8 h + l // 4`, column `8 b + 2 (l % 4) + e`. Packed in pairs, in that order, the same registers are
the A operand of another MMA.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import unpack
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import ROW_BYTES, TILE_BYTES, assign, elements, swizzled_offset


def matrix_address(thread: ThreadCoords, matrix: Int32, step: int) -> Int32:
    """For ldmatrix and stmatrix: the warp's 16 rows, at the columns from `16 * step`."""
    piece = 2 * (step % 4) + (thread.lane >> 4)
    tile = matrix + step // 4 * TILE_BYTES
    return tile + swizzled_offset(16 * thread.warp + (thread.lane & 15), piece)


def transposed_matrix_address(thread: ThreadCoords, tile: Int32, block: int) -> Int32:
    """For their transposing forms: the warp's 16 columns, of the rows from `16 * block`."""
    lane = thread.lane
    token, piece = (lane & 7) + ((lane >> 4) << 3), 2 * thread.warp + ((lane >> 3) & 1)
    return tile + swizzled_offset(token, piece) + 16 * block * ROW_BYTES


def first_row(thread: ThreadCoords) -> Int32:
    """The other is 8 further down."""
    return 16 * thread.warp + (thread.lane >> 2)


def load_at_rows(thread: ThreadCoords, vector: Int32) -> list[Float32]:
    return [ptx.load_shared(vector + 4 * first_row(thread) + more, Float32)[0] for more in (0, 32)]


def load_at_columns(thread: ThreadCoords, vector: Int32) -> list[Float32]:
    """A vector at the column of each element of the fragment."""
    pairs = [ptx.load_shared(vector + 8 * (thread.lane & 3) + 32 * i, Float32, 2) for i in range(8)]
    return [x for pair in pairs for x in pair * 2]


def load_fragment(thread: ThreadCoords, rows: Int32, step: int, dtype: Any) -> list[Float32]:
    return unpack(ptx.ldmatrix(matrix_address(thread, rows, step)), dtype)


def store_fragment(thread: ThreadCoords, tiles: Int32, words: list[Int32]) -> None:
    for step in range(len(words) // 4):
        ptx.stmatrix(matrix_address(thread, tiles, step), words[4 * step : 4 * step + 4])


def scale_rows(acc: cute.Tensor, factors: list[Float32]) -> None:
    assign(acc, [x * factors[i // 2 % 2] for i, x in enumerate(elements(acc))])


def row_dots(thread: ThreadCoords, acc: cute.Tensor, rows: Int32, dtype: Any) -> list[Float32]:
    """The thread's partial dot products of its two rows with those of a matrix in smem."""
    sums = [Float32(0.0)] * 4
    for step in range(cute.size(acc) // 8):
        others = load_fragment(thread, rows, step, dtype)
        for i, (x, y) in enumerate(zip(elements(acc, 8 * step, 8), others, strict=True)):
            sums[i % 4] += x * y
    return [sums[0] + sums[1], sums[2] + sums[3]]


def times(xs: list[Float32], ys: list[Float32]) -> list[Float32]:
    return [x * y for x, y in zip(xs, ys, strict=True)]
