"""A chunk's `inverse` and `scores`, as `gdn_ops.chunk.prepare_triton` defines them."""

from collections.abc import Iterator
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float16, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._runtime.ptx_cute import (
    exp2,
    load_shared,
    opaque,
    split,
    store_matrices,
)
from gdn_ops._runtime.tiles_cute import (
    elements,
    new_product,
    piece_offset,
    start_product,
)
from gdn_ops.chunk import prepare_triton
from gdn_ops.chunk.hopper import shared_cute as shared
from gdn_ops.chunk.hopper.inverse_cute import block_address, substitute
from gdn_ops.chunk.hopper.shared_cute import Seat
from gdn_ops.chunk.hopper.variant import DIM

SIMILARITY_LIMIT = prepare_triton.SIMILARITY_LIMIT.value
_MASK_STEP = 1024.0  # exp2 takes minus half of it to 0


def start_key_product(seat: Seat, turn: Int32, left: Int32, dtype: Any) -> cute.Tensor:
    """A preparer's registers hold one at a time. The caller waits for it."""
    product = new_product()
    warpgroup.fence()
    start_product(product, opaque(left), opaque(shared.keys(seat, turn)), dtype, columns=DIM)
    warpgroup.commit_group()
    return product


def _weighted_blocks(
    seat: Seat, turn: Int32, product: cute.Tensor, factors: int
) -> Iterator[tuple[int, list[Float32]]]:
    """The product times decays, write factors and row factors, in blocks from right to left."""
    terms = shared.vectors(seat, turn) + shared.COLUMN_TERMS
    row, pair = 16 * seat.warp + (seat.lane >> 2), seat.lane & 3
    own_terms = terms + 16 * (row >> 1) + 4 * (row & 1)
    running = [load_shared(own_terms + 64 * half, Float32)[0] for half in range(2)]
    own_factors = shared.vectors(seat, turn) + factors + 4 * row
    row_factors = [load_shared(own_factors + 32 * half, Float32)[0] for half in range(2)]
    # The causal mask is a ceiling on the exponent: comparisons would need 18 predicates. Tying it
    # to a load keeps the ceilings of one product from being held for the next.
    reach = (Float32(row - 2 * pair) + 0.5) * _MASK_STEP + 0.0 * running[0]
    for block in reversed(range(4)):
        entries = []
        for eight in (2 * block, 2 * block + 1):
            columns = load_shared(terms + 16 * pair + 64 * eight, Float32, 4)
            for index, entry in enumerate(elements(product, 4 * eight, 4)):
                half, i = divmod(index, 2)
                ceiling = reach - (8 * (eight - half) + i) * _MASK_STEP
                decay = exp2(cute.arch.fmin(running[half] - columns[i], ceiling))
                entries.append(entry * (decay * columns[2 + i]) * row_factors[half])
        yield block, entries


def _store_block(
    seat: Seat, tiles: list[Int32], block: int, entries: list[Float32], dtype: Any
) -> None:
    offset = piece_offset(16 * seat.warp + (seat.lane & 15), 2 * block + (seat.lane >> 4))
    for tile, words in zip(tiles, split(entries, dtype, len(tiles)), strict=True):
        store_matrices(tile + offset, words)


def store_lower(seat: Seat, turn: Int32, dtype: Any, parts: int) -> Boolean:
    """Store the matrix to invert, and return whether the thread's rows have similar keys."""
    product = start_key_product(seat, turn, shared.keys(seat, turn), dtype)
    warpgroup.wait_group(0)
    squares = [Float32(0.0)] * 2
    for block, entries in _weighted_blocks(seat, turn, product, shared.MINUS_KEY_FACTOR):
        for i, entry in enumerate(entries):
            squares[i // 2 % 2] += entry * entry
        column = cutlass.min(seat.warp, block)  # the diagonal block overwrites those to its right
        for triangle, words in zip(
            shared.lower(seat, turn), split(entries, Float16, parts), strict=False
        ):
            store_matrices(block_address(seat, triangle, seat.warp, column), words)
    for distance in (1, 2):
        squares = [x + cute.arch.shuffle_sync_bfly(x, distance) for x in squares]
    return (squares[0] > SIMILARITY_LIMIT) | (squares[1] > SIMILARITY_LIMIT)


def store_scores(seat: Seat, turn: Int32, product: cute.Tensor, dtype: Any, parts: int) -> None:
    for block, entries in _weighted_blocks(seat, turn, product, shared.QUERY_FACTOR):
        _store_block(seat, shared.scores(seat, turn)[:parts], block, entries, dtype)


def store_inverse(seat: Seat, turn: Int32, dtype: Any, parts: int) -> None:
    """Every warp must have inverted its diagonal block."""
    for block, entries in substitute(seat, shared.lower(seat, turn)[:parts]):
        _store_block(seat, shared.inverse(seat, turn)[:parts], block, entries, dtype)
