"""What the prepare kernel's warps do together: pairs across blocks, the inverse and its products.

A warp's blocks of a triangle are numbered by their distance from the diagonal, so that the same
code serves all warps. The inverse keeps two parts throughout: among similar keys its columns must
sum to almost nothing.
"""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import BFloat16, Boolean, Constexpr, Float16, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import first_row, matrix_address, times
from gdn_ops._device.cute.ptx import WARP, asm, mma_sync, pack, split, unpack
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS, ThreadCoords
from gdn_ops._device.cute.tiles import ROW_BYTES, TILE_BYTES, assign, elements, swizzled_offset
from gdn_ops.delta_rule.chunked.channels.prepare_triton import INVERSE_LIMIT
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute as rows
from gdn_ops.delta_rule.chunked.sm90.channels import variant as record
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import BLOCK, GROUPS, Chunk
from gdn_ops.delta_rule.chunked.sm90.forward.inverse_cute import (
    block_address,
    invert_diagonal_block,
    substitute,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM

_PAIR_SHRINKAGE = 2.0**8  # a product of two scaled rows is below 2^22


@cute.jit
def only_if(condition: Boolean, work: Constexpr) -> None:
    """For a condition that all lanes share, and work that changes only tensors and memory."""
    if cute.arch.vote_any_sync(condition):
        work()


def _by_row(entries: list[Float32], factors: list[Float32]) -> list[Float32]:
    return [x * factors[i // 2 % 2] for i, x in enumerate(entries)]


def _crosswise(thread: ThreadCoords) -> ThreadCoords:
    """With its addresses, ldmatrix swaps the second and the third of a block's four matrices."""
    lane = thread.lane
    return thread._replace(lane=(lane & 7) + ((lane & 8) << 1) + ((lane & 16) >> 1))


def _triangles(thread: ThreadCoords, parts: list[int]) -> list[Int32]:
    return [thread.smem + part for part in parts]


def share_decays(thread: ThreadCoords, chunk: Chunk) -> None:
    """A thread turns one channel's sums of gates into decays."""
    channel, total = WARP * thread.warp + thread.lane, Float32(0.0)
    addresses = [thread.smem + 4 * (block * DIM + channel) for block in range(WARPS)]
    for address, (log,) in [(x, ptx.load_shared(x + rows.OVER, Float32)) for x in addresses]:
        ptx.store_shared(address + rows.OVER, [ptx.exp2(log)])
        ptx.store_shared(address + rows.BEFORE, [ptx.exp2(total)])
        total += log
    # 16 bytes hold the four of 16 keys that one of the scan's threads has.
    offset = 4 * (channel & 0x71) + 8 * (channel & 6) + (channel & 8)
    ptx.store_global(chunk.record + Int64(record.GAINS + offset), [ptx.exp2(total)])


def _piece(thread: ThreadCoords, chunk: Chunk, matrix: int, group: Int32, half: int) -> Int64:
    """Where a matrix of the record has the thread's eight channels."""
    offset = swizzled_offset(first_row(thread), 4 * (group & 1) + (thread.lane & 3))
    return (
        chunk.record
        + Int64(offset)
        + Int64((group >> 1) * TILE_BYTES)
        + matrix
        + 8 * half * ROW_BYTES
    )


def _add_block(
    thread: ThreadCoords, group: Int32, distance: int, own: cute.Tensor, *sums: cute.Tensor
) -> None:
    """`own` has the operands of q and k, which are first decayed back to that block's end."""
    block, lane = thread.warp - distance, _crosswise(thread).lane
    if distance > 1:
        decays = pack(rows.load_decays(thread, rows.OVER, block + 1, group), Float16)
        by_word = [decays[i // 4 % 2 + (i & 2)] for i in range(16)]
        assign(own, ptx.multiply_words(elements(own), by_word, Float16))
    for step in range(2):
        keys = ptx.ldmatrix(rows.operand(thread, rows.CARRIED, block, group, step) + 16 * lane)
        for index, acc in enumerate(sums):
            a = elements(own, 8 * index + 4 * step, 4)
            for half in range(2):
                first, b = 8 * distance + 4 * half, keys[2 * half : 2 * half + 2]
                assign(acc, mma_sync(a, b, elements(acc, first, 4), Float16), first)


def _pair_group(thread: ThreadCoords, chunk: Chunk, group: Int32, *sums: cute.Tensor) -> None:
    own = cute.make_rmem_tensor(16, Int32)
    before = rows.load_decays(thread, rows.BEFORE, thread.warp, group)
    for index, (source, target, by_row) in enumerate(
        (
            (rows.QUERIES, record.QUERIES, rows.load_by_token(thread, rows.QUERY_FACTORS)),
            (rows.KEYS, record.READS, rows.load_by_token(thread, rows.KEY_FACTORS, -1.0)),
        )
    ):
        addresses = [rows.operand(thread, source, thread.warp, group, step) for step in range(2)]
        steps = [ptx.load_shared(x + 16 * thread.lane, Int32, 4) for x in addresses]
        assign(own, steps[0] + steps[1], 8 * index)
        for half in range(2):
            entries = unpack([steps[i % 2][(i & 2) + half] for i in range(4)], Float16)
            words = pack([x * by_row[half] for x in times(entries, before)], BFloat16)
            ptx.store_global(_piece(thread, chunk, target, group, half), words)
    for distance in range(1, WARPS):
        add = functools.partial(_add_block, thread, group, distance, own, *sums)
        only_if(thread.warp >= distance, add)


@cute.jit
def pair_across_blocks(
    thread: ThreadCoords, chunk: Chunk, scores: cute.Tensor, lower: cute.Tensor
) -> None:
    """Add to the other blocks of `scores` and `lower`, and store the queries and the reads."""
    for group in cutlass.range(GROUPS, unroll=1):
        _pair_group(thread, chunk, group, scores, lower)


def _store_block(thread: ThreadCoords, parts: list[int], row: Any, column: Any, block: Any) -> None:
    for triangle, words in zip(_triangles(thread, parts), split(block, Float16, 2), strict=True):
        ptx.stmatrix(block_address(thread, triangle, row, column), words)


def store_lower(thread: ThreadCoords, lower: cute.Tensor) -> None:
    """The matrix to invert, with its diagonal blocks inverted."""
    factors = rows.load_by_token(thread, rows.KEY_FACTORS, -1.0)

    def store(distance: int) -> None:
        column = thread.warp - distance
        first = thread.smem + rows.WEIGHTS + 4 * BLOCK * column + 8 * (thread.lane & 3)
        weights = [x for more in (0, 32) for x in ptx.load_shared(first + more, Float32, 2) * 2]
        block = _by_row(elements(lower, 8 * distance, 8), factors)
        _store_block(thread, rows.LOWER, thread.warp, column, times(block, weights))

    store(0)
    for distance in range(1, WARPS):
        only_if(thread.warp >= distance, functools.partial(store, distance))
    invert_diagonal_block(thread, _triangles(thread, rows.LOWER))


def weight_powers(thread: ThreadCoords) -> tuple[Float32, Float32]:
    """The power of two that brings the chunk's largest weight to about 8, and its inverse."""
    pair = ptx.load_shared(thread.smem + rows.WEIGHTS + 8 * thread.lane, Int32, 2)
    own = Int32(cutlass.max(*((x >> 23) & 255 for x in pair)))
    largest = asm("redux.sync.max.s32 $0, $1, 0xffffffff;", [Int32], own)[0]
    exponent = cutlass.max(largest - 3, Int32(1))
    grow, shrink = (ptx.widen(Int32(x << 23), torch.float32) for x in (254 - exponent, exponent))
    return grow, shrink


def store_inverse(thread: ThreadCoords, grow: Float32, kept: Any = None) -> Boolean:
    """Its rows times their weights. This synchronises the block, and says if it is large."""
    squares = cute.make_rmem_tensor(1, Float32)
    squares.fill(0.0)
    weights = rows.load_by_token(thread, rows.WEIGHTS, grow)

    def store(row: int) -> None:
        total = Float32(0.0)
        for column, block in substitute(thread, _triangles(thread, rows.LOWER), row):
            _store_block(thread, rows.INVERSE, row, column, _by_row(block, weights))
            if kept is not None:
                kept.store(thread, row, column, block)
            total = sum(times(block, block), total)
        squares[0] = total

    for row in reversed(range(WARPS)):
        only_if(thread.warp == row, functools.partial(store, row))
    own = Int32(cute.arch.fmin(squares[0], 1e4) * 16.0)  # a warp adds up integers at once
    total = asm("redux.sync.add.s32 $0, $1, 0xffffffff;", [Int32], own)[0]
    return ptx.named_barrier_any(
        Int32(0), WARP_GROUP, total > int(16 * BLOCK * INVERSE_LIMIT.value)
    )


def _load_inverse(thread: ThreadCoords, row: Int32, column: Int32) -> ptx.Parts:
    triangles = _triangles(thread, rows.INVERSE)
    return [ptx.ldmatrix(block_address(thread, x, row, column), True) for x in triangles]


def _stage_scores(
    thread: ThreadCoords, column: Int32, pairs: list[ptx.Parts], factors: list[Float32]
) -> None:
    sums = cute.make_rmem_tensor(8, Float32)
    sums.fill(0.0)

    def add(distance: int) -> None:
        inverse = _load_inverse(thread, thread.warp - distance, column)
        for i, j in ptx.part_pairs(2):
            for half in range(2):
                b, acc = inverse[j][2 * half : 2 * half + 2], elements(sums, 4 * half, 4)
                assign(sums, mma_sync(pairs[distance][i], b, acc, Float16), 4 * half)

    for distance in range(WARPS):
        only_if(thread.warp - distance >= column, functools.partial(add, distance))
    parts = split(_by_row(elements(sums), factors), BFloat16, 2)
    for tile, words in zip(_triangles(thread, rows.STAGING), parts, strict=True):
        ptx.stmatrix(matrix_address(thread, tile, column), words)


def _copy_scores(thread: ThreadCoords, chunk: Chunk, tile: int, matrix: int) -> None:
    first = thread.warp * BLOCK * ROW_BYTES + 16 * thread.lane
    offsets = range(0, BLOCK * ROW_BYTES, 16 * WARP)
    pieces = [ptx.load_shared(thread.smem + tile + first + x, Int32, 4) for x in offsets]
    for offset, words in zip(offsets, pieces, strict=True):
        ptx.store_global(chunk.record + Int64(first) + (matrix + offset), words)


def _pair_operands(scores: cute.Tensor) -> list[ptx.Parts]:
    entries = [x * (1 / _PAIR_SHRINKAGE) for x in elements(scores)]
    return [split(entries[8 * i : 8 * i + 8], Float16, 2) for i in range(WARPS)]


@cute.jit
def store_scores(
    thread: ThreadCoords, chunk: Chunk, scores: cute.Tensor, shrink: Float32, is_split: Boolean
) -> None:
    pairs = _pair_operands(scores)
    factors = rows.load_by_token(thread, rows.QUERY_FACTORS, shrink * _PAIR_SHRINKAGE)
    for column in cutlass.range(WARPS, unroll=1):
        _stage_scores(thread, column, pairs, factors)
    cute.arch.sync_warp()
    _copy_scores(thread, chunk, rows.STAGING[0], record.SCORES)
    if is_split:
        _copy_scores(thread, chunk, rows.STAGING[1], record.HIGH_BYTES + record.LOW_SCORES)


def _add_writes(
    thread: ThreadCoords,
    block: Int32,
    tile: Int32,
    sums: cute.Tensor,
    decays: bool,
    low_from: Chunk | None = None,
) -> None:
    """`sums` has four entries for each word of a row, in the tile's two groups."""
    inverse = _load_inverse(_crosswise(thread), block, thread.warp)
    for more in range(2):
        group, entries = 2 * tile + more, elements(sums, 16 * more, 16)
        if decays:
            over = rows.load_decays(thread, rows.OVER, block, group)
            entries = [x * over[i // 4 * 2 + i % 2] for i, x in enumerate(entries)]
        for step in range(2):
            address = rows.operand(thread, rows.CARRIED, block, group, step) + 16 * thread.lane
            keys = ptx.ldmatrix(address, transposed=True)
            terms = [(part, keys) for part in reversed(inverse)]
            if low_from is not None:
                low = ptx.load_global(
                    rows.low_carried(thread, low_from, block, group, step), Int32, 4
                )
                terms.append((inverse[0], [ptx.movmatrix(word) for word in low]))
            for word in (step, step + 2):
                acc = entries[4 * word : 4 * word + 4]
                for a, b in terms:
                    acc = mma_sync(a, b[word & 2 :][:2], acc, Float16)
                assign(sums, acc, 16 * more + 4 * word)


def _store_part(
    thread: ThreadCoords, chunk: Chunk, first_group: Int32, sums: list[Float32], part: int
) -> None:
    matrix = record.HIGH_BYTES + record.LOW_WRITES if part else record.WRITES
    for more in range(2):
        for half in range(2):
            entries = [sums[16 * more + 4 * (i // 2) + 2 * half + i % 2] for i in range(8)]
            words = split(entries, BFloat16, part + 1)[part]
            ptx.store_global(_piece(thread, chunk, matrix, first_group + more, half), words)


@cute.jit
def store_writes(
    thread: ThreadCoords, chunk: Chunk, shrink: Float32, is_split: Boolean, repeats: Boolean
) -> None:
    """By Horner's rule, so that the decay from a block's end to the chunk's is applied in fp32."""
    for tile in cutlass.range(GROUPS // 2, unroll=1):
        sums = cute.make_rmem_tensor(32, Float32)
        sums.fill(0.0)
        if repeats:
            for block in cutlass.range(thread.warp, WARPS, unroll=1):
                _add_writes(thread, block, tile, sums, True, chunk)
            cute.arch.sync_threads()  # the low writes take the room of what that read
        else:
            _add_writes(thread, thread.warp, tile, sums, False)
            for block in cutlass.range(thread.warp + 1, WARPS, unroll=1):
                _add_writes(thread, block, tile, sums, True)
        writes = times(elements(sums), [shrink] * 32)
        _store_part(thread, chunk, 2 * tile, writes, 0)
        if is_split:
            _store_part(thread, chunk, 2 * tile, writes, 1)
