"""What the prepare kernel's warps do together: pairs across blocks, the inverse and its products.

The inverse keeps two parts throughout: among similar keys its columns must sum to almost nothing.
"""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import BFloat16, Boolean, Constexpr, Float16, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import matrix_address, store_fragment, times
from gdn_ops._device.cute.ptx import (
    WARP,
    asm,
    mma_sync,
    multiply_words,
    pack,
    select,
    split,
    unpack,
)
from gdn_ops._device.cute.threads import (
    WARP_GROUP,
    WARPS,
    ThreadCoords,
    sync_warp_group,
    warp_group_barrier,
)
from gdn_ops._device.cute.tiles import assign, elements, make_accumulator, wgmma
from gdn_ops.delta_rule.chunked.channels.prepare_triton import INVERSE_LIMIT
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute as rows
from gdn_ops.delta_rule.chunked.sm90.channels import variant as record
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import BLOCK, GROUPS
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


def any_thread(thread: ThreadCoords, condition: Boolean) -> Boolean:
    """This synchronises the warp group."""
    return ptx.named_barrier_any(warp_group_barrier(thread), WARP_GROUP, condition)


def _multiply_add(xs: list[Int32], ys: list[Int32], zs: list[Int32], sign: str) -> list[Int32]:
    text = f"{{.reg .b32 z; {sign} z, $3; fma.rn.f16x2 $0, $1, $2, z;}}"
    return [asm(text, [Int32], *words, pure=True)[0] for words in zip(xs, ys, zs, strict=True)]


def rounding_errors(xs: list[Int32], ys: list[Int32], products: list[Int32]) -> list[Int32]:
    return _multiply_add(xs, ys, products, "neg.f16x2")


def share_decays(thread: ThreadCoords) -> None:
    """A thread turns one channel's sums of gates into decays."""
    channel, zero = WARP * thread.warp + thread.lane, Float32(0.0)
    logs = [
        ptx.load_shared(thread.smem + rows.OVER + 4 * (block * DIM + channel), Float32)[0]
        for block in range(WARPS)
    ]

    def store_half(vector: int, block: int, log: Float32) -> None:
        address = thread.smem + vector + 2 * (block * DIM + channel)
        asm("st.shared.b16 [$0], $1;", [], address, *pack([ptx.exp2(log), zero], Float16))

    for block in range(WARPS):
        before = ptx.exp2(sum(logs[1:block], logs[0])) if block else Float32(1.0)
        ptx.store_shared(thread.smem + rows.BEFORE + 4 * (block * DIM + channel), [before])
        if block < WARPS - 1:
            store_half(rows.AFTER, block, sum(logs[block + 2 :], logs[block + 1]))
        if 0 < block < WARPS - 1:
            store_half(rows.ACROSS, block, logs[block])
    # 16 bytes hold the four of 16 keys that one of the scan's threads has.
    offset = 4 * (channel & 0x71) + 8 * (channel & 6) + (channel & 8)
    gain = ptx.exp2(sum(logs[1:], logs[0]))
    ptx.store_shared(thread.smem + rows.RECORD + record.GAINS + offset, [gain])


def _pair_group(thread: ThreadCoords, group: Int32, *sums: cute.Tensor) -> None:
    own = cute.make_rmem_tensor(16, Int32)  # the operands of q, and then of k
    for index, source in enumerate((rows.QUERIES, rows.KEYS)):
        for step in range(2):
            address = rows.operand(thread, source, thread.warp, group, step) + 16 * thread.lane
            assign(own, ptx.load_shared(address, Int32, 4), 8 * index + 4 * step)
    before = rows.load_decays(thread, rows.BEFORE, thread.warp, group)
    for index, (target, by_row) in enumerate(
        (
            (record.QUERIES, rows.load_by_token(thread, rows.QUERY_FACTORS)),
            (record.READS, rows.load_by_token(thread, rows.KEY_FACTORS, -1.0)),
        )
    ):
        for half in range(2):
            entries = unpack([Int32(own[8 * index + i + half]) for i in (0, 4, 2, 6)], Float16)
            words = pack([x * by_row[half] for x in times(entries, before)], BFloat16)
            ptx.store_shared(rows.piece_address(thread, rows.RECORD + target, group, half), words)

    def add(block: int) -> None:
        for step in range(2):
            address = rows.step_address(_crosswise(thread), rows.CARRIED, block, group, step)
            keys = ptx.ldmatrix(address)
            for index, acc in enumerate(sums):
                a = elements(own, 8 * index + 4 * step, 4)
                for half in range(2):
                    first, b = 8 * block + 4 * half, keys[2 * half : 2 * half + 2]
                    assign(acc, mma_sync(a, b, elements(acc, first, 4), Float16), first)
        if block > 0:  # back to the end of the block before
            decays = rows.load_decay_words(thread, rows.ACROSS, block, group)
            assign(own, multiply_words(elements(own), decays * 2, Float16))

    for block in reversed(range(WARPS - 1)):
        only_if(thread.warp > block, functools.partial(add, block))


def row_of_blocks(thread: ThreadCoords, diagonal: cute.Tensor) -> cute.Tensor:
    row = cute.make_rmem_tensor(8 * WARPS, Float32)
    for block in range(WARPS):
        assign(row, [select(thread.warp == block, x, 0.0) for x in elements(diagonal)], 8 * block)
    return row


@cute.jit
def pair_across_blocks(thread: ThreadCoords, scores: cute.Tensor, lower: cute.Tensor) -> None:
    """Add to the blocks left of the diagonal, and store the queries and the reads."""
    for group in cutlass.range(GROUPS, unroll=1):
        _pair_group(thread, group, scores, lower)


def store_lower(thread: ThreadCoords, lower: cute.Tensor, diagonal: cute.Tensor) -> None:
    """The matrix to invert, with its diagonal blocks inverted."""
    factors, triangles = (
        rows.load_by_token(thread, rows.KEY_FACTORS, -1.0),
        _triangles(thread, rows.LOWER),
    )

    def store(column: Int32 | int, entries: list[Float32]) -> None:
        first = thread.smem + rows.WEIGHTS + 4 * BLOCK * column + 8 * (thread.lane & 3)
        weights = [x for more in (0, 32) for x in ptx.load_shared(first + more, Float32, 2) * 2]
        parts = split(times(_by_row(entries, factors), weights), Float16, 2)
        for triangle, words in zip(triangles, parts, strict=True):
            ptx.stmatrix(block_address(thread, triangle, thread.warp, column), words)

    store(thread.warp, elements(diagonal))
    for column in range(WARPS - 1):
        only_if(
            thread.warp > column, functools.partial(store, column, elements(lower, 8 * column, 8))
        )
    invert_diagonal_block(thread, triangles)


def weight_powers(thread: ThreadCoords) -> tuple[Float32, Float32]:
    """The power of two that brings the chunk's largest weight to about 8, and its inverse."""
    pair = ptx.load_shared(thread.smem + rows.WEIGHTS + 8 * thread.lane, Int32, 2)
    own = Int32(cutlass.max(*((x >> 23) & 255 for x in pair)))
    largest = asm("redux.sync.max.s32 $0, $1, 0xffffffff;", [Int32], own)[0]
    exponent = cutlass.max(largest - 3, Int32(1))
    grow, shrink = (ptx.widen(Int32(x << 23), torch.float32) for x in (254 - exponent, exponent))
    return grow, shrink


def _carry_to_end(thread: ThreadCoords, block: int, group: int, has_low: bool) -> None:
    """Decay a block of the carried keys on to the chunk's end."""
    after = rows.load_decay_words(thread, rows.AFTER, block, group)
    addresses = [rows.step_address(thread, rows.CARRIED, block, group, step) for step in range(2)]
    for step, (address, keys) in enumerate([(x, ptx.ldmatrix(x)) for x in addresses]):
        decays = after[4 * step : 4 * step + 4]
        carried = multiply_words(keys, decays, Float16)
        ptx.stmatrix(address, carried)
        if has_low:
            address += rows.LOW_CARRIED - rows.CARRIED
            errors = rounding_errors(keys, decays, carried)
            ptx.stmatrix(address, _multiply_add(ptx.ldmatrix(address), decays, errors, "mov.b32"))


@cute.jit
def carry_to_end(thread: ThreadCoords, repeats: Boolean) -> None:
    """The last warp has nothing to do here, and the longest row of the inverse."""
    if thread.warp < WARPS - 1:
        if repeats:
            for group in cutlass.range(GROUPS, unroll=1):
                _carry_to_end(thread, thread.warp, group, True)
        else:
            for group in cutlass.range_constexpr(GROUPS):
                _carry_to_end(thread, thread.warp, group, False)


def store_inverse(thread: ThreadCoords, grow: Float32, kept: Any = None) -> Boolean:
    """Its rows times their weights. This synchronises the warp group, and says if it is large."""
    squares = cute.make_rmem_tensor(1, Float32)
    squares.fill(0.0)
    weights, tiles = (
        rows.load_by_token(thread, rows.WEIGHTS, grow),
        _triangles(thread, rows.INVERSE),
    )

    def store(row: int) -> None:
        total = Float32(0.0)
        for column, block in substitute(thread, _triangles(thread, rows.LOWER), row):
            for tile, words in zip(tiles, split(_by_row(block, weights), Float16, 2), strict=True):
                ptx.stmatrix(matrix_address(thread, tile, column), words)
            if kept is not None:
                kept.store(thread, row, column, block)
            total = sum(times(block, block), total)
        for column in range(row + 1, WARPS):
            for tile in tiles:
                ptx.stmatrix(matrix_address(thread, tile, column), [Int32(0)] * 4)
        squares[0] = total

    for row in reversed(range(WARPS)):
        only_if(thread.warp == row, functools.partial(store, row))
    own = Int32(cute.arch.fmin(squares[0], 1e4) * 16.0)  # a warp adds up integers at once
    total = asm("redux.sync.add.s32 $0, $1, 0xffffffff;", [Int32], own)[0]
    ptx.fence_proxy_async()
    return any_thread(thread, total > int(16 * BLOCK * INVERSE_LIMIT.value))


def pair_operands(scores: cute.Tensor) -> ptx.Parts:
    return split([x * (1 / _PAIR_SHRINKAGE) for x in elements(scores)], Float16, 2)


def _add_writes(
    thread: ThreadCoords, writes: cute.Tensor, part: int, keys: int, is_first: bool
) -> None:
    inverse, options = thread.smem + rows.INVERSE[part], {"columns": DIM, "transposed": False}
    wgmma(
        writes,
        inverse,
        thread.smem + keys,
        Float16,
        a_transposed=True,
        accumulate=not is_first,
        **options,
    )


def _add_low_keys(thread: ThreadCoords, writes: cute.Tensor) -> None:
    warpgroup.fence()
    _add_writes(thread, writes, 0, rows.LOW_CARRIED, False)
    warpgroup.commit_group()
    warpgroup.wait_group(0)


def _store_writes(
    thread: ThreadCoords, writes: cute.Tensor, shrink: Float32, matrix: int, part: int
) -> None:
    factors = pack([shrink, shrink], BFloat16) * 4
    for group in range(GROUPS):
        for half in range(2):
            firsts = [16 * group + 4 * piece + 2 * half for piece in (0, 2, 1, 3)]
            words = split([x for i in firsts for x in elements(writes, i, 2)], BFloat16, part + 1)
            address = rows.piece_address(thread, matrix, group, half)
            ptx.store_shared(address, multiply_words(words[part], factors, BFloat16))


def store_products(
    thread: ThreadCoords, pairs: ptx.Parts, shrink: Float32, is_split: Boolean, repeats: Boolean
) -> None:
    """The scores and the writes. The rows of the latter follow the warps' true order."""
    scores, writes = make_accumulator(), make_accumulator(DIM)
    warpgroup.fence()
    for index, (i, j) in enumerate(ptx.part_pairs(2)):
        inverse = thread.smem + rows.INVERSE[j]
        wgmma(scores, pairs[i], inverse, Float16, transposed=False, accumulate=index > 0)
    warpgroup.commit_group()
    factors = rows.load_by_token(thread, rows.QUERY_FACTORS, shrink * _PAIR_SHRINKAGE)
    warpgroup.wait_group(0)
    warpgroup.fence()
    for part in (1, 0):
        _add_writes(thread, writes, part, rows.CARRIED, part == 1)
    warpgroup.commit_group()

    def store_scores(tile: int, part: int) -> None:
        words = split(_by_row(elements(scores), factors), BFloat16, part + 1)[part]
        store_fragment(thread, thread.smem + tile, words)

    store_scores(rows.RECORD + record.SCORES, 0)
    only_if(is_split, functools.partial(store_scores, rows.LOW_RECORD + record.LOW_SCORES, 1))
    warpgroup.wait_group(0)
    only_if(repeats, functools.partial(_add_low_keys, thread, writes))
    sync_warp_group(thread)  # the MMAs' operands will be overwritten
    in_order = thread._replace(warp=ptx.uniform(cute.arch.warp_idx()) & 3)
    _store_writes(in_order, writes, shrink, rows.RECORD + record.WRITES, 0)
    low = rows.LOW_RECORD + record.LOW_WRITES
    only_if(is_split, functools.partial(_store_writes, in_order, writes, shrink, low, 1))
