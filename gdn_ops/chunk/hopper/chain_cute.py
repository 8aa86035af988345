"""The chain kernel: from each segment's map `S -> M S + B` to the states between segments.

A block owns 32 columns of one head's state, and overwrites each B with the state that leaves its
segment. It works on the transpose, of which a warp makes 16 keys on tensor cores, from two bf16
parts of each operand. A lane pairs key i with key i + 8, as the scratch does in M.
"""

import itertools

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64

from gdn_ops._runtime.ptx_cute import (
    WARP,
    follow_last_kernel,
    load_global,
    load_shared,
    part_pairs,
    split,
    store_global,
    store_shared,
    warp_product,
)
from gdn_ops._runtime.tiles_cute import assign, elements
from gdn_ops.chunk.hopper.tasks_cute import record_address, scratch_address, scratch_offset
from gdn_ops.chunk.hopper.variant import DIM, STATE_BYTES, Call

STEPS = DIM // 16  # of a sum over keys, and also the warps
CHAIN_THREADS = STEPS * WARP
TILES = 2  # of 16 columns
CHAIN_BLOCKS = DIM // (16 * TILES)  # of a head
_PIECE_BYTES = 16 * CHAIN_THREADS  # one part of one tile
_EXCHANGE_BYTES = 2 * TILES * _PIECE_BYTES


def _entries(matrix: Int64, thread: Int32, block: Int32) -> list[Int64]:
    """Of each four, by tile and then by 8 keys."""
    first = matrix + scratch_offset(TILES * block, 2 * (thread >> 5), thread & (WARP - 1))
    return [first + 16 * WARP * (DIM // 8 * tile + i) for tile in range(TILES) for i in range(2)]


def _paired(entries: list[Float32]) -> list[Float32]:
    """From the scratch's order to that of a product, or back: key i + 8 trades with key i + 1."""
    return [entries[i & ~5 | i >> 2 & 1 | (i & 1) << 2] for i in range(len(entries))]


def _load_state(matrix: Int64, thread: Int32, block: Int32) -> list[Float32]:
    addresses = _entries(matrix, thread, block)
    return _paired([x for address in addresses for x in load_global(address, Float32, 4)])


def _load_map(matrix: Int64, thread: Int32) -> list[Float32]:
    """The lane's share of the two right operands of each step."""
    lane = 8 * (thread & 3) + ((thread >> 3) & 3)
    first = matrix + scratch_offset(Int32(0), 2 * (thread >> 5) + ((thread >> 2) & 1), lane)
    entries = []
    for step in range(STEPS):
        low, high = (
            load_global(first + STATE_BYTES // STEPS * step + 64 * i, Float32, 4) for i in range(2)
        )
        entries += low[0::2] + high[0::2] + low[1::2] + high[1::2]
    return entries


def _in_parts(values: list[Float32]) -> list[Int32]:
    high, low = split(values, BFloat16, 2)
    return high + low


def _apply_map(
    state: list[Float32], words: list[Int32], thread: Int32, exchange: Int32
) -> list[Float32]:
    """M S, given M `_in_parts`."""
    own = _in_parts(state)
    for piece in range(2 * TILES):
        store_shared(exchange + piece * _PIECE_BYTES + 16 * thread, own[4 * piece : 4 * piece + 4])
    cute.arch.sync_threads()
    totals = [[Float32(0.0)] * 4] * (2 * TILES)
    for step in range(STEPS):
        first = exchange + 16 * (WARP * step + (thread & (WARP - 1)))
        left = [load_shared(first + piece * _PIECE_BYTES, Int32, 4) for piece in range(2 * TILES)]
        for (i, j), index in itertools.product(part_pairs(2), range(2 * TILES)):
            tile, half = divmod(index, 2)
            right = words[4 * (j * STEPS + step) + 2 * half :][:2]
            totals[index] = warp_product(left[i * TILES + tile], right, totals[index], BFloat16)
    return [x for total in totals for x in total]


def _store_state(matrix: Int64, thread: Int32, block: Int32, state: list[Float32]) -> None:
    entries = _paired(state)
    for i, address in enumerate(_entries(matrix, thread, block)):
        store_global(address, entries[4 * i : 4 * i + 4])


@cute.kernel
def chain_kernel(call: Call) -> None:
    thread, (block, head, chain) = Int32(cute.arch.thread_idx()[0]), cute.arch.block_idx()
    buffers = Int32(cute.arch.alloc_smem(Int32, 2 * _EXCHANGE_BYTES // 4, 16).toint())
    follow_last_kernel()
    if chain < load_global(call.at.chains, Int32)[0]:
        first, count = load_global(record_address(call.at.chains, chain), Int32, 2)
        last = first + count - 1
        state, offsets = (
            cute.make_rmem_tensor(8 * TILES, Float32),
            cute.make_rmem_tensor(8 * TILES, Float32),
        )
        words = cute.make_rmem_tensor(8 * STEPS, Int32)
        assign(state, _load_state(scratch_address(call, 2 * first, head), thread, block))
        assign(offsets, _load_state(scratch_address(call, 2 * first + 2, head), thread, block))
        assign(words, _in_parts(_load_map(scratch_address(call, 2 * first + 3, head), thread)))
        for segment in cutlass.range(first + 1, last + 1, unroll=1):
            # The next map travels while this one is applied.
            later = 2 * cutlass.min(segment + 1, last)
            next_offsets = _load_state(scratch_address(call, later, head), thread, block)
            next_map = _load_map(scratch_address(call, later + 1, head), thread)
            exchange = buffers + (segment & 1) * _EXCHANGE_BYTES
            product = _apply_map(elements(state), elements(words), thread, exchange)
            assign(state, [product[i] + offsets[i] for i in range(8 * TILES)])
            _store_state(scratch_address(call, 2 * segment, head), thread, block, elements(state))
            assign(offsets, next_offsets)
            assign(words, _in_parts(next_map))
