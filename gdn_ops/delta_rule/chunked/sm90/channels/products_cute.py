"""What the prepare kernel's warps do together: pairs across blocks, the inverse and its products.

The inverse keeps two parts throughout: among similar keys its columns must sum to almost nothing.
"""

import functools
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import BFloat16, Boolean, Float16, Float32, Int32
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
from gdn_ops._device.cute.tiles import (
    TILE_BYTES,
    assign,
    elements,
    make_accumulator,
    swizzled_offset,
    wgmma,
)
from gdn_ops.delta_rule.chunked.channels.prepare_triton import INVERSE_LIMIT
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute as rows
from gdn_ops.delta_rule.chunked.sm90.channels import variant as record
from gdn_ops.delta_rule.chunked.sm90.channels.blocks_cute import multiply_add
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import BLOCK, STEPS, only_if
from gdn_ops.delta_rule.chunked.sm90.forward.inverse_cute import (
    block_address,
    invert_diagonal_block,
    substitute,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM

_ONES = 0x3C003C00
_PAIR_SHRINKAGE = 2.0**8  # a product of two scaled rows is below 2^22


def _by_row(entries: list[Float32], factors: list[Float32]) -> list[Float32]:
    return [x * factors[i // 2 % 2] for i, x in enumerate(entries)]


def _triangles(thread: ThreadCoords, parts: list[int]) -> list[Int32]:
    return [thread.smem + part for part in parts]


def any_thread(thread: ThreadCoords, condition: Boolean) -> Boolean:
    """This synchronises the warp group."""
    return ptx.named_barrier_any(warp_group_barrier(thread), WARP_GROUP, condition)


def share_decays(thread: ThreadCoords) -> Float32:
    """A thread turns one channel's sums of gates into decays, and returns that over the chunk."""
    entry, zero = WARP * thread.warp + thread.lane, Float32(0.0)
    addresses = [thread.smem + rows.BEFORE + 4 * (block * DIM + entry) for block in range(WARPS)]
    logs = [ptx.load_shared(address, Float32)[0] for address in addresses]

    def store_half(vector: int, block: int, log: Float32) -> None:
        address = thread.smem + vector + 2 * (block * DIM + entry)
        asm("st.shared.b16 [$0], $1;", [], address, *pack([ptx.exp2(log), zero], Float16))

    for block, address in enumerate(addresses):
        before = ptx.exp2(sum(logs[1:block], logs[0])) if block else Float32(1.0)
        ptx.store_shared(address, [before])
        if block < WARPS - 1:
            store_half(rows.AFTER, block, sum(logs[block + 2 :], logs[block + 1]))
        if 0 < block < WARPS - 1:
            store_half(rows.ACROSS, block, logs[block])
    return ptx.exp2(sum(logs[1:], logs[0]))


def store_gain(thread: ThreadCoords, gain: Float32) -> None:
    entry = WARP * thread.warp + thread.lane
    ptx.store_shared(thread.smem + rows.RECORD + record.GAINS + 4 * entry, [gain])


def _load_step(thread: ThreadCoords, step: Int32) -> list[Int32]:
    """The block's q and k, and the bits of the decays before it."""
    address = rows.at_step(thread, rows.fragment_offset(thread.lane), thread.warp, step)
    before = thread.smem + rows.BEFORE + 4 * (thread.warp * DIM + 16 * step + 4 * (thread.lane & 3))
    words = ptx.ldmatrix(address + rows.QUERIES) + ptx.ldmatrix(address + rows.KEYS)
    return words + ptx.load_shared(before, Int32, 4)


def _pair_step(
    thread: ThreadCoords,
    step: Int32,
    factors: list[list[Float32]],
    ahead: cute.Tensor,
    *sums: cute.Tensor,
) -> None:
    """The decays across whole blocks go to the earlier keys, which are fewer."""
    lane, own = thread.lane, [elements(ahead, first, 4) for first in (0, 4)]
    before = ptx.widen_words(elements(ahead, 8), torch.float32)
    crosswise = swizzled_offset((lane & 7) + ((lane >> 4) << 3), (lane >> 3) & 1)
    others = [
        ptx.ldmatrix(rows.at_step(thread, crosswise, block, step) + rows.CARRIED)
        for block in range(WARPS - 1)
    ]
    across = {block: rows.load_decays(thread, rows.ACROSS, block, step)[::2] for block in (1, 2)}
    assign(ahead, _load_step(thread, cutlass.min(step + 1, STEPS - 1)))

    address = rows.at_step(thread, rows.fragment_offset(lane), thread.warp, step) + rows.RECORD
    for words, target, by_row in zip(own, (record.QUERIES, record.READS), factors, strict=True):
        entries = [x * before[i // 4 * 2 + i % 2] for i, x in enumerate(unpack(words, Float16))]
        ptx.stmatrix(address + target, pack(_by_row(entries, by_row), BFloat16))

    last = [select(thread.warp == 3, word, _ONES) for word in across[2]]
    both = [select(thread.warp > 1, x, _ONES) for x in multiply_words(across[1], last, Float16)]
    for block, decays in enumerate((both, last)):
        others[block] = multiply_words(others[block], decays * 2, Float16)

    def add(block: int) -> None:
        for a, acc in zip(own, sums, strict=True):
            for half in range(2):
                first, b = 8 * block + 4 * half, others[block][2 * half : 2 * half + 2]
                assign(acc, mma_sync(a, b, elements(acc, first, 4), Float16), first)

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
    factors = [
        rows.load_by_token(thread, rows.QUERY_FACTORS),
        rows.load_by_token(thread, rows.KEY_FACTORS, -1.0),
    ]
    ahead = cute.make_rmem_tensor(12, Int32)
    assign(ahead, _load_step(thread, Int32(0)))
    for step in cutlass.range(STEPS, unroll=2):
        _pair_step(thread, step, factors, ahead, scores, lower)


def load_weights(thread: ThreadCoords) -> list[list[Float32]]:
    """Minus the keys' factors by row, and the weights by column: of its own block and others."""

    def by_column(block: Int32 | int) -> list[Float32]:
        first = thread.smem + rows.WEIGHTS + 4 * BLOCK * block + 8 * (thread.lane & 3)
        return [x for more in (0, 32) for x in ptx.load_shared(first + more, Float32, 2) * 2]

    blocks = (thread.warp, *range(WARPS - 1))
    return [rows.load_by_token(thread, rows.KEY_FACTORS, -1.0), *map(by_column, blocks)]


def store_lower(
    thread: ThreadCoords, lower: cute.Tensor, diagonal: cute.Tensor, weights: list[list[Float32]]
) -> None:
    """The matrix to invert, with its diagonal blocks inverted.

    There is no branch, so that the other blocks fill the waits of that long chain.
    """
    triangles, (factors, own, *others) = _triangles(thread, rows.LOWER), weights

    def store(column: Any, entries: list[Float32], by_column: list[Float32], exists: Any) -> None:
        parts = split(times(_by_row(entries, factors), by_column), Float16, 2)
        for triangle, words in zip(triangles, parts, strict=True):
            address = block_address(thread, triangle, thread.warp, column)
            ptx.stmatrix(address, words, only_if=exists)

    store(thread.warp, elements(diagonal), own, None)
    invert_diagonal_block(thread, triangles)
    for column, by_column in enumerate(others):
        store(column, elements(lower, 8 * column, 8), by_column, thread.warp > column)


def weight_powers(thread: ThreadCoords) -> tuple[Float32, Float32]:
    """The power of two that brings the chunk's largest weight to about 8, and its inverse."""
    pair = ptx.load_shared(thread.smem + rows.WEIGHTS + 8 * thread.lane, Int32, 2)
    own = Int32(cutlass.max(*((x >> 23) & 255 for x in pair)))
    largest = asm("redux.sync.max.s32 $0, $1, 0xffffffff;", [Int32], own)[0]
    exponent = cutlass.max(largest - 3, Int32(1))
    grow, shrink = (ptx.widen(Int32(x << 23), torch.float32) for x in (254 - exponent, exponent))
    return grow, shrink


def _carry_to_end(thread: ThreadCoords, steps: list[Any], has_low: bool) -> None:
    """Decay the block's carried keys on to the chunk's end."""
    offset = rows.fragment_offset(thread.lane)
    addresses = [rows.at_step(thread, offset, thread.warp, step) for step in steps]
    after = [rows.load_decays(thread, rows.AFTER, thread.warp, step) for step in steps]
    loaded = [ptx.ldmatrix(address + rows.CARRIED) for address in addresses]
    for address, keys, decays in zip(addresses, loaded, after, strict=True):
        carried = multiply_words(keys, decays, Float16)
        ptx.stmatrix(address + rows.CARRIED, carried)
        if has_low:
            errors, low = multiply_add(keys, decays, carried, -1), address + rows.LOW_CARRIED
            ptx.stmatrix(low, multiply_add(ptx.ldmatrix(low), decays, errors, 1))


@cute.jit
def carry_to_end(thread: ThreadCoords, repeats: Boolean) -> None:
    """The last warp has nothing to do here, and the longest row of the inverse."""
    if thread.warp < WARPS - 1:
        if repeats:
            for step in cutlass.range(STEPS, unroll=1):
                _carry_to_end(thread, [step], True)
        else:
            _carry_to_end(thread, list(range(STEPS)), False)


def inverse_tiles(thread: ThreadCoords, repeats: Boolean) -> list[Int32]:
    """For both parts. If it can, the inverse leaves the room of q and k to the next chunk."""
    first = thread.smem + select(repeats, Int32(rows.QUERIES), rows.LOW_CARRIED)
    return [first, first + TILE_BYTES]


def store_inverse(
    thread: ThreadCoords, tiles: list[Int32], grow: Float32, kept: Any = None
) -> Boolean:
    """Its rows times their weights. This synchronises the warp group, and says if it is large."""
    squares = cute.make_rmem_tensor(1, Float32)
    squares.fill(0.0)
    weights = rows.load_by_token(thread, rows.WEIGHTS, grow)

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


def pair_operands(scores: cute.Tensor) -> list[Int32]:
    return pack([x * (1 / _PAIR_SHRINKAGE) for x in elements(scores)], Float16)


def _store_scaled(
    thread: ThreadCoords, writes: cute.Tensor, shrink: Float32, matrix: int, part: int
) -> None:
    factors = pack([shrink, shrink], BFloat16) * 4
    for step in range(STEPS):
        words = split(elements(writes, 8 * step, 8), BFloat16, part + 1)[part]
        address = matrix_address(thread, thread.smem + matrix, step)
        ptx.stmatrix(address, multiply_words(words, factors, BFloat16))


def store_products(
    thread: ThreadCoords,
    pairs: list[Int32],
    inverse: list[Int32],
    shrink: Float32,
    is_split: Boolean,
    repeats: Boolean,
) -> None:
    """The scores and the writes. The rows of the latter follow the warps' true order."""
    scores, writes = make_accumulator(), make_accumulator(DIM)

    def add_writes(*terms: tuple[int, int, bool]) -> None:
        warpgroup.fence()
        for part, keys, accumulate in terms:
            options: dict[str, Any] = {"columns": DIM, "transposed": False, "a_transposed": True}
            wgmma(
                writes, inverse[part], thread.smem + keys, Float16, accumulate=accumulate, **options
            )
        warpgroup.commit_group()

    def add_low_keys() -> None:
        add_writes((0, rows.LOW_CARRIED, True))
        warpgroup.wait_group(0)

    def store_scores(tile: int, part: int) -> None:
        words = split(_by_row(elements(scores), factors), BFloat16, part + 1)[part]
        store_fragment(thread, thread.smem + tile, words)

    warpgroup.fence()
    for part in (1, 0):
        wgmma(scores, pairs, inverse[part], Float16, transposed=False, accumulate=part == 0)
    warpgroup.commit_group()
    factors = rows.load_by_token(thread, rows.QUERY_FACTORS, shrink * _PAIR_SHRINKAGE)
    warpgroup.wait_group(0)
    add_writes((1, rows.CARRIED, False), (0, rows.CARRIED, True))
    store_scores(rows.RECORD + record.SCORES, 0)
    only_if(is_split, functools.partial(store_scores, rows.LOW_RECORD + record.LOW_SCORES, 1))
    warpgroup.wait_group(0)
    only_if(repeats, add_low_keys)
    sync_warp_group(thread)  # the MMAs' operands will be overwritten
    in_order = thread._replace(warp=ptx.uniform(cute.arch.warp_idx()) & 3)
    _store_scaled(in_order, writes, shrink, rows.RECORD + record.WRITES, 0)
    low = rows.LOW_RECORD + record.LOW_WRITES
    only_if(is_split, functools.partial(_store_scaled, in_order, writes, shrink, low, 1))
