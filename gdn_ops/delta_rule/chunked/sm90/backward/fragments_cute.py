"""A thread's share of a product: two rows, and two columns in every eight."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from gdn_ops._device.cute.ptx import load_matrices, load_shared, store_matrices, unpack
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import Seat, own_rows
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM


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
    for step in range(DIM // 16):
        entries = zip(
            elements(product, 8 * step, 8), own_entries(seat, rows, step, dtype), strict=True
        )
        for i, (x, y) in enumerate(entries):
            sums[i % 4] += x * y
    return [sums[0] + sums[1], sums[2] + sums[3]]


def whole_rows(parts: list[Float32]) -> list[Float32]:
    for distance in (1, 2):
        parts = [x + cute.arch.shuffle_sync_bfly(x, distance) for x in parts]
    return parts
