"""The prepare kernel's smem, and its work for one value head: the inverse and the scores.

Once q and k are multiplied, the matrix to invert takes the room of k. The triangles wait in that
of q, whose rows they share, so that they leave in whole lines.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float16, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import (
    first_row,
    load_at_rows,
    times,
    transposed_matrix_address,
)
from gdn_ops._device.cute.ptx import Parts, asm, select, split
from gdn_ops._device.cute.threads import WARPS, ThreadCoords
from gdn_ops._device.cute.tiles import TILE_BYTES, elements, swizzled_offset
from gdn_ops.delta_rule.chunked.prepare_triton import DITHER_STEP, INVERSE_LIMIT
from gdn_ops.delta_rule.chunked.sm90.backward.smem_cute import ROWS_BYTES, VECTOR_BYTES
from gdn_ops.delta_rule.chunked.sm90.backward.variant import LARGEST_GROUP
from gdn_ops.delta_rule.chunked.sm90.forward.inverse_cute import (
    block_address,
    invert_diagonal_block,
    substitute,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK

_FACTORS = 2 * ROWS_BYTES
_GATES = _FACTORS + 2 * VECTOR_BYTES
_ZEROS = _GATES + LARGEST_GROUP * 2 * VECTOR_BYTES
SMEM_BYTES = _ZEROS + 16


def queries(thread: ThreadCoords) -> Int32:
    return thread.smem


def keys(thread: ThreadCoords) -> Int32:
    return thread.smem + ROWS_BYTES


def key_factors(thread: ThreadCoords) -> Int32:
    return thread.smem + _FACTORS


def query_factors(thread: ThreadCoords) -> Int32:
    return thread.smem + _FACTORS + VECTOR_BYTES


def gates(thread: ThreadCoords, index: Int32) -> Int32:
    """Two vectors of this value head in its group: the cumsum of g, and beta."""
    return thread.smem + _GATES + index * (2 * VECTOR_BYTES)


def zeros(thread: ThreadCoords) -> Int32:
    return thread.smem + _ZEROS


def _lower(thread: ThreadCoords, parts: int) -> list[Int32]:
    return [keys(thread) + part * TILE_BYTES for part in range(parts)]


def load_at_block(thread: ThreadCoords, vector: Int32, distance: int) -> list[Float32]:
    """A vector at the column of each element of the block so far left of the diagonal."""
    first = vector + 64 * cutlass.max(thread.warp - distance, Int32(0)) + 8 * (thread.lane & 3)
    return [x for i in range(2) for x in ptx.load_shared(first + 32 * i, Float32, 2) * 2]


def _diagonal_mask(lane: Int32) -> Int32:
    """For a word of an 8 x 8 matrix: what lies on or below its diagonal."""
    shift = cutlass.max(16 * (2 * (lane & 3) + 1 - (lane >> 2)), Int32(0))
    return asm("shr.u32 $0, $1, $2;", [Int32], Int32(-1), Int32(shift), pure=True)[0]


def _causal(lane: Int32, words: list[Int32]) -> list[Int32]:
    mask = _diagonal_mask(lane)
    return [words[0] & mask, words[1], Int32(0), words[3] & mask]


def _stage_block(
    thread: ThreadCoords, tile: Int32, column: Int32 | int, parts: Parts, is_diagonal: bool
) -> None:
    """A low part goes into the mirror image of its block, without its diagonal."""
    words = parts[0]
    if len(parts) > 1 and is_diagonal:
        above, low = _diagonal_mask(thread.lane) ^ -1, [ptx.movmatrix(x) for x in parts[1]]
        words = [words[0] | (low[0] & above), words[1], low[1], words[3] | (low[3] & above)]
    elif len(parts) > 1:
        ptx.stmatrix(transposed_matrix_address(thread, tile, column), parts[1], transposed=True)
    row, piece = 16 * thread.warp + (thread.lane & 15), 2 * column + (thread.lane >> 4)
    ptx.stmatrix(tile + swizzled_offset(row, piece), words)


def _decay_block(
    thread: ThreadCoords, grams: cute.Tensor, vectors: Int32, dtype: Any, parts: int, distance: int
) -> None:
    rows, columns = load_at_rows(thread, vectors), load_at_block(thread, vectors, distance)
    decays = [ptx.exp2(rows[i // 2 % 2] - x) for i, x in enumerate(columns)]
    weights = times(decays, load_at_block(thread, vectors + VECTOR_BYTES, distance))
    lower, scores = (
        split(times(elements(grams, 8 * (first + distance), 8), weights), kind, parts)
        for first, kind in ((0, Float16), (WARPS, dtype))
    )
    if distance == 0:  # the decays above the diagonal may have overflowed
        lower, scores = ([_causal(thread.lane, words) for words in x] for x in (lower, scores))
    column = thread.warp - distance
    for triangle, words in zip(_lower(thread, parts), lower, strict=True):
        ptx.stmatrix(block_address(thread, triangle, thread.warp, column), words)
    _stage_block(thread, queries(thread) + TILE_BYTES, column, scores, distance == 0)


def _dithered(thread: ThreadCoords, entries: list[Float32]) -> list[Int32]:
    """As `gdn_ops.delta_rule.chunked.prepare_triton.dithered`."""
    rows = [first_row(thread) + 8 * half for half in range(2)]
    offsets = [(row * DITHER_STEP.value + 0x8000) & 0xFFFF for row in rows]
    text = "{.reg .b32 l, h; mov.b32 l, $1; mov.b32 h, $2; add.s32 l, l, $3; add.s32 h, h, $3; "
    text += "prmt.b32 $0, l, h, 0x7632;}"
    return [
        asm(text, [Int32], *entries[2 * i : 2 * i + 2], offsets[i % 2], pure=True)[0]
        for i in range(4)
    ]


def _stage_inverse(thread: ThreadCoords, dtype: Any, parts: int, row: int) -> Float32:
    """Return the thread's sum of its squares."""
    squares = Float32(0.0)
    for column, entries in substitute(thread, _lower(thread, parts), row):
        dithers = parts == 1 and dtype is not Float16
        words = [_dithered(thread, entries)] if dithers else split(entries, dtype, parts)
        _stage_block(thread, queries(thread), column, words, column == row)
        squares = sum(times(entries, entries), squares)
    return squares


def _once_if(condition: Boolean) -> Int32:
    """A loop's count. ptxas would predicate an `if`, and every warp would issue every arm."""
    return ptx.opaque(select(condition, Int32(1), 0))


@cute.jit
def stage_triangles(
    thread: ThreadCoords, grams: cute.Tensor, vectors: Int32, dtype: Constexpr, parts: Constexpr
) -> Boolean:
    """`grams` are `-k k.T` and `q k.T`. Return whether the warp's rows of the inverse are large."""
    _decay_block(thread, grams, vectors, dtype, parts, 0)
    for distance in cutlass.range_constexpr(1, WARPS):
        for _ in cutlass.range(_once_if(thread.warp >= distance), unroll=1):
            _decay_block(thread, grams, vectors, dtype, parts, distance)
    invert_diagonal_block(thread, _lower(thread, parts))
    cute.arch.sync_threads()
    squares = Float32(0.0)
    for row in cutlass.range_constexpr(WARPS):
        for _ in cutlass.range(_once_if(thread.warp == row), unroll=1):
            squares = _stage_inverse(thread, dtype, parts, row)
    # In sixteenths, since a warp adds up integers in one instruction.
    own = Int32(cute.arch.fmin(squares, 1e4) * 16.0)
    total = asm("redux.sync.add.s32 $0, $1, 0xffffffff;", [Int32], own)[0]
    return total > int(16 * INVERSE_LIMIT.value)


def store_triangles(thread: ThreadCoords, first: Int64, tokens: Int32, is_split: Boolean) -> None:
    """The warp's own rows. Only a split chunk has staged the blocks above the diagonal."""
    piece, top = thread.lane & 15, 16 * thread.warp + (thread.lane >> 4)
    is_staged = is_split | ((piece & 7) >> 1 <= thread.warp)
    tile, target = queries(thread) + (piece >> 3) * TILE_BYTES, top * (4 * CHUNK) + 16 * piece
    for rows in range(0, 16, 2):
        source = select(is_staged, tile + swizzled_offset(top + rows, piece & 7), zeros(thread))
        words = ptx.load_shared(source, Int32, 4)
        ptx.store_global(first + Int64(target) + rows * (4 * CHUNK), words, top + rows < tokens)
    cute.arch.sync_warp()
