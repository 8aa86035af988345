"""The chain kernel: from each segment's map `S -> M S + B` to the states between segments.

A block owns 16 columns of one head's state, and overwrites each B with the state that leaves its
segment. It works on the transpose, of which a warp makes 16 keys on tensor cores, from two bf16
parts of each operand. Keys are permuted so that a lane has four neighbours, in M and in S.
"""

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
from gdn_ops.chunk.hopper.tasks_cute import record_address, scratch_address
from gdn_ops.chunk.hopper.variant import DIM, Call

STEPS = DIM // 16  # of a sum over keys, and also the warps
CHAIN_THREADS = STEPS * WARP
CHAIN_BLOCKS = DIM // 16  # of a head
_PART_BYTES = 16 * CHAIN_THREADS
# The key and the column of each of a lane's entries, from those of its first.
_ENTRIES = [(i // 4 * 2 + i % 2, 8 * (i // 2 % 2)) for i in range(8)]


def _entries(matrix: Int64, thread: Int32, block: Int32) -> list[Int64]:
    key, column = 16 * (thread >> 5) + 4 * (thread & 3), 16 * block + ((thread >> 2) & 7)
    first = matrix + Int64(4 * (key * DIM + column))
    return [first + 4 * (key * DIM + column) for key, column in _ENTRIES]


def _load_state(matrix: Int64, thread: Int32, block: Int32) -> list[Float32]:
    return [load_global(address, Float32)[0] for address in _entries(matrix, thread, block)]


def _load_map(matrix: Int64, thread: Int32, step: int) -> list[Float32]:
    """The lane's share of the two right operands of a step."""
    row = 16 * (thread >> 5) + 4 * ((thread >> 3) & 3) + ((thread >> 2) & 1)
    first = matrix + Int64(4 * (row * DIM + 4 * (thread & 3))) + 64 * step
    return [x for tile in range(2) for x in load_global(first + 8 * DIM * tile, Float32, 4)]


def _apply_map(
    state: list[Float32], held_map: cute.Tensor, next_map: Int64, thread: Int32, exchange: Int32
) -> list[Float32]:
    """M S. Each piece of the next M is requested as soon as its registers are free."""
    for part, words in enumerate(split(state, BFloat16, 2)):
        store_shared(exchange + part * _PART_BYTES + 16 * thread, words)
    cute.arch.sync_threads()
    totals = [[Float32(0.0)] * 4] * 2
    for step in range(STEPS):
        own = exchange + 16 * (WARP * step + (thread & (WARP - 1)))
        left = [load_shared(own + part * _PART_BYTES, Int32, 4) for part in range(2)]
        right = split(elements(held_map, 8 * step, 8), BFloat16, 2)
        assign(held_map, _load_map(next_map, thread, step), 8 * step)
        for i, j in part_pairs(2):
            totals = [
                warp_product(left[i], right[j][2 * tile : 2 * tile + 2], total, BFloat16)
                for tile, total in enumerate(totals)
            ]
    return totals[0] + totals[1]


def _store_state(matrix: Int64, thread: Int32, block: Int32, state: list[Float32]) -> None:
    for address, entry in zip(_entries(matrix, thread, block), state, strict=True):
        store_global(address, [entry])


@cute.kernel
def chain_kernel(call: Call) -> None:
    thread, (block, head, chain) = Int32(cute.arch.thread_idx()[0]), cute.arch.block_idx()
    buffers = Int32(cute.arch.alloc_smem(Int32, _PART_BYTES, 16).toint())  # two of two parts
    follow_last_kernel()
    if chain < load_global(call.at.chains, Int32)[0]:
        first, count = load_global(record_address(call.at.chains, chain), Int32, 2)
        last = first + count - 1
        state = cute.make_rmem_tensor(8, Float32)
        held_map = cute.make_rmem_tensor(8 * STEPS, Float32)
        assign(state, _load_state(scratch_address(call, 2 * first, head), thread, block))
        for step in cutlass.range_constexpr(STEPS):
            piece = _load_map(scratch_address(call, 2 * first + 3, head), thread, step)
            assign(held_map, piece, 8 * step)
        for segment in cutlass.range(first + 1, last + 1, unroll=1):
            b = scratch_address(call, 2 * segment, head)
            offsets = _load_state(b, thread, block)
            next_map = scratch_address(call, 2 * cutlass.min(segment + 1, last) + 1, head)
            exchange = buffers + (segment & 1) * (2 * _PART_BYTES)
            product = _apply_map(elements(state), held_map, next_map, thread, exchange)
            assign(state, [product[i] + offsets[i] for i in range(8)])
            _store_state(b, thread, block, elements(state))
