"""A chunk's `inverse` and `scores`, as `gdn_ops.delta_rule.chunked.prepare_triton` defines them.

Both are triangles of 4 x 4 blocks. Those above the diagonal are zeroed once, and a warp stops
when it comes to them. Warp w has w + 1 blocks of the inverse, so it takes the scores by columns,
of which it has 4 - w.
"""

import functools
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float16, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import first_row, times, transposed_matrix_address
from gdn_ops._device.cute.ptx import WARP, Parts, asm, pack, select, split, unpack
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS, ThreadCoords, run_if
from gdn_ops._device.cute.tiles import (
    ROW_BYTES,
    TILE_BYTES,
    elements,
    make_accumulator,
    swizzled_offset,
    wgmma,
)
from gdn_ops.delta_rule.chunked import prepare_triton
from gdn_ops.delta_rule.chunked.sm90.forward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.forward.inverse_cute import block_address, substitute_in_turn
from gdn_ops.delta_rule.chunked.sm90.forward.variant import Variant

_BOTH_SIGNS = -0x7FFF8000  # of a word


def mma_of_rows(variant: Variant, a: Int32, b: Int32) -> cute.Tensor:
    """Issue `a @ b.T`; the caller waits. A producer has registers for one accumulator."""
    acc, dtype = make_accumulator(), ptx.ELEMENT_TYPES[variant.dtype]
    warpgroup.fence()
    wgmma(acc, ptx.opaque(a), ptx.opaque(b), dtype, columns=variant.K)
    warpgroup.commit_group()
    return acc


def clear_tile(thread: ThreadCoords, tile: Int32) -> None:
    first = tile + 16 * (WARP * thread.warp + thread.lane)
    for offset in range(0, TILE_BYTES, 16 * WARP_GROUP):
        ptx.store_shared(first + offset, [Int32(0)] * 4)


def _load_at_rows(thread: ThreadCoords, iteration: Int32, vector: int) -> list[Float32]:
    own = smem.token_offset(first_row(thread)) + smem.vectors(thread, iteration)
    return [ptx.load_shared(own + vector + 8 * half, Float32)[0] for half in range(2)]


def _up_to_the_diagonal(
    thread: ThreadCoords,
    iteration: Int32,
    vector: int,
    blocks: range,
    store: Callable[[int, list[Float32]], None],
) -> None:
    """Wait for an MMA, and `store` these blocks with a vector at their columns."""

    def store_from(blocks: range, columns: list[Float32]) -> None:
        if rest := blocks[1:]:
            ahead = smem.load_vector(thread, iteration, vector, rest[0])
        store(blocks[0], columns)
        if rest:
            run_if(thread.warp != blocks[0], lambda: store_from(rest, ahead))

    first = smem.load_vector(thread, iteration, vector, blocks[0])
    warpgroup.wait_group(0)
    store_from(blocks, first)


def _masked(words: list[Int32], is_diagonal: Boolean, mask: Int32, beyond: int) -> list[Int32]:
    """A block's first and last words lie on its diagonal, and word `beyond` is to be zero."""
    masks = [mask, Int32(-1), Int32(-1), mask]
    masks[beyond] = Int32(0)
    return [x & select(is_diagonal, mask, -1) for x, mask in zip(words, masks, strict=True)]


def _differences(rows: list[Float32], columns: list[Float32]) -> list[Float32]:
    """For a block of an accumulator."""
    return [rows[i // 2 % 2] - columns[i // 4 * 2 + i % 2] for i in range(8)]


def store_lower(thread: ThreadCoords, iteration: Int32, acc: cute.Tensor) -> None:
    """Wait for `k k.T`, and store this warp's row of the matrix to invert."""
    rows = _load_at_rows(thread, iteration, smem.KEY_EXPONENT)
    mask = _shifted_ones("shr.u32", 2 * (thread.lane & 3) + 1 - (thread.lane >> 2))
    first = ptx.opaque(block_address(thread, smem.lower(thread, iteration)[0], thread.warp, 0))

    def store(block: int, columns: list[Float32]) -> None:
        weights = [-ptx.exp2(x) for x in _differences(rows, columns)]
        words = pack(times(elements(acc, 8 * block, 8), weights), Float16)
        is_diagonal = thread.warp == block if block < WARPS - 1 else Boolean(True)
        ptx.stmatrix(first + block * smem.BLOCK_BYTES, _masked(words, is_diagonal, mask, 2))

    _up_to_the_diagonal(thread, iteration, smem.COLUMN_EXPONENT, range(WARPS), store)


def store_scores(thread: ThreadCoords, iteration: Int32, acc: cute.Tensor, dtype: Any) -> None:
    """Wait for `k q.T`, and store this warp's column of the scores."""
    keys = _load_at_rows(thread, iteration, smem.COLUMN_EXPONENT)
    mask = _shifted_ones("shl.b32", (thread.lane >> 2) - 2 * (thread.lane & 3))
    first = ptx.opaque(transposed_matrix_address(thread, smem.scores(thread, iteration)[0], 0))

    def store(block: int, queries: list[Float32]) -> None:
        weights = [ptx.exp2(-x) for x in _differences(keys, queries)]
        words = pack(times(elements(acc, 8 * block, 8), weights), dtype)
        is_diagonal = thread.warp == block if block > 0 else Boolean(True)
        ptx.stmatrix(first + 16 * block * ROW_BYTES, _masked(words, is_diagonal, mask, 1), True)

    _up_to_the_diagonal(thread, iteration, smem.QUERY_EXPONENT, range(WARPS)[::-1], store)


class SplitTriangle:
    """Waits for an MMA, and gives two parts of any block of it, decayed and masked."""

    def __init__(self, thread: ThreadCoords, iteration: Int32, acc: cute.Tensor, rows: int) -> None:
        self.thread, self.acc, self.rows = thread, acc, _load_at_rows(thread, iteration, rows)
        self.vector = functools.partial(smem.load_vector, thread, iteration)
        warpgroup.wait_group(0)

    def words(self, block: int, dtype: Any, signs: Int32) -> Parts:
        """`signs` has the bits to flip in each word."""
        exponents = _differences(self.rows, self.vector(smem.COLUMN_EXPONENT, block))
        weights, gains = [ptx.exp2(x) for x in exponents], self.vector(smem.CARRY_GAIN, block)
        weights = [_with_sign(x, gains[i // 4 * 2 + i % 2]) for i, x in enumerate(weights)]
        masks = [_causal_mask(self.thread, 2 * block + i // 2 - i % 2) for i in range(4)]
        return [
            [(word ^ signs) & mask for word, mask in zip(part, masks, strict=True)]
            for part in split(times(elements(self.acc, 8 * block, 8), weights), dtype, 2)
        ]


def _with_sign(x: Float32, sign: Float32) -> Float32:
    return asm("copysign.f32 $0, $1, $2;", [Float32], sign, x, pure=True)[0]


def _shifted_ones(instruction: str, entries: Int32) -> Int32:
    """A word's mask, less this many of its two entries."""
    shift = Int32(cutlass.max(16 * entries, Int32(0)))
    return asm(f"{instruction} $0, $1, $2;", [Int32], Int32(-1), shift, pure=True)[0]


def _causal_mask(thread: ThreadCoords, eights: int) -> Int32:
    """For the word that lies this many 8 columns right of the thread's first, in its first row."""
    return _shifted_ones("shr.u32", 2 * (thread.lane & 3) + 1 - first_row(thread) + 8 * eights)


def _store_block(
    thread: ThreadCoords, tiles: list[Int32], block: Int32 | int, parts: Parts
) -> None:
    offset = swizzled_offset(16 * thread.warp + (thread.lane & 15), 2 * block + (thread.lane >> 4))
    for tile, words in zip(tiles, parts, strict=False):
        ptx.stmatrix(tile + offset, words)


def store_split_lower(thread: ThreadCoords, iteration: Int32, acc: cute.Tensor) -> None:
    """Wait for `k k.T` and store the matrix to invert."""
    lower = SplitTriangle(thread, iteration, acc, smem.KEY_EXPONENT)
    for block in reversed(range(4)):
        column = cutlass.min(thread.warp, block)  # the diagonal block overwrites those to its right
        words = lower.words(block, Float16, Int32(_BOTH_SIGNS))
        for triangle, part in zip(smem.lower(thread, iteration), words, strict=True):
            ptx.stmatrix(block_address(thread, triangle, thread.warp, column), part)


def store_split_scores(
    thread: ThreadCoords, iteration: Int32, acc: cute.Tensor, scale: Float32, dtype: Any
) -> None:
    """Wait for `q k.T`, and store it decayed and masked."""
    scores = SplitTriangle(thread, iteration, acc, smem.QUERY_EXPONENT)
    signs = select(scale < 0.0, Int32(_BOTH_SIGNS), 0)
    for block in range(4):
        tiles = smem.scores(thread, iteration)
        _store_block(thread, tiles, block, scores.words(block, dtype, signs))


def _dithered(thread: ThreadCoords, entries: list[Float32]) -> list[Int32]:
    """As `gdn_ops.delta_rule.chunked.prepare_triton.dithered`."""
    step, row = prepare_triton.DITHER_STEP.value, first_row(thread)
    offsets = [((row + 8 * half) * step + 0x8000) & 0xFFFF for half in range(2)]
    text = "{.reg .b32 l, h; mov.b32 l, $1; mov.b32 h, $2; add.s32 l, l, $3; add.s32 h, h, $3; "
    text += "prmt.b32 $0, l, h, 0x7632;}"
    return [
        asm(text, [Int32], *entries[2 * i : 2 * i + 2], offsets[i % 2], pure=True)[0]
        for i in range(len(entries) // 2)
    ]


def _add_up_squares(squares: list[Int32]) -> Int32:
    """Over the warp, in sixteenths: it adds up integers in one instruction."""
    a, b, c, d = unpack(squares, Float16)
    own = Int32(cute.arch.fmin(a + b + c + d, 1e4) * 16.0)
    return asm("redux.sync.add.s32 $0, $1, 0xffffffff;", [Int32], own)[0]


def store_inverse(thread: ThreadCoords, iteration: Int32, dtype: Any, parts: int) -> Boolean:
    """A warp's row, once all diagonal blocks are inverted. Return whether it needs two parts.

    That goes by the sum of its squares, less those of the triangle's corner.
    """
    squares = cute.make_rmem_tensor(2, Int32)
    squares.fill(0)

    def store(distance: int, entries: list[Float32], halves: Parts) -> None:
        dithers = parts == 1 and dtype is not Float16
        words = [_dithered(thread, entries)] if dithers else split(entries, dtype, parts)
        _store_block(thread, smem.inverse(thread, iteration), thread.warp - distance, words)
        if parts == 1 and distance < 3:
            for i, word in enumerate(halves[0]):
                text = "fma.rn.f16x2 $0, $1, $1, $2;"
                squares[i % 2] = asm(text, [Int32], word, Int32(squares[i % 2]), pure=True)[0]

    substitute_in_turn(thread, smem.lower(thread, iteration)[:parts], store)
    return _add_up_squares(elements(squares)) > int(16 * prepare_triton.INVERSE_LIMIT.value)
