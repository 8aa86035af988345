"""The chain kernel: from each segment's map `S -> M S + B` to the states between segments.

A block owns a few columns of one head's state, in fp32, and overwrites each B with the state that
leaves its segment. Four lanes share a row of M.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from gdn_ops._runtime.ptx_cute import (
    follow_last_kernel,
    load_global,
    load_shared,
    select,
    store_global,
    store_shared,
)
from gdn_ops._runtime.tiles_cute import assign, elements
from gdn_ops.chunk.hopper.tasks_cute import record_address, scratch_address
from gdn_ops.chunk.hopper.variant import DIM, Call

COLUMNS = 8
CHAIN_THREADS = 4 * DIM
CHAIN_BLOCKS = DIM // COLUMNS  # of a head
_PITCH = 4 * (DIM + 4)  # bytes from column to column, padded so that writes spread over the banks


def _fetch_row(matrix: Int64, row: Int32, quarter: Int32) -> list[Float32]:
    first = matrix + Int64(4 * (row * DIM + 4 * quarter))
    return [x for step in range(DIM // 16) for x in load_global(first + 64 * step, Float32, 4)]


def _multiply(row_of_m: list[Float32], columns: Int32, quarter: Int32) -> list[Float32]:
    """The lane's two entries of that row of M S."""
    sums = []
    for column in range(COLUMNS):
        total = Float32(0.0)
        for step in range(DIM // 16):
            four = load_shared(columns + column * _PITCH + 64 * step + 16 * quarter, Float32, 4)
            for i in range(4):
                total += row_of_m[4 * step + i] * four[i]
        for distance in (1, 2):
            total += cute.arch.shuffle_sync_bfly(total, distance)
        sums.append(total)
    own = sums[:2]
    for other in range(1, 4):
        own = [select(quarter == other, sums[2 * other + i], own[i]) for i in range(2)]
    return own


@cute.kernel
def chain_kernel(call: Call) -> None:
    thread, (block, head, chain) = Int32(cute.arch.thread_idx()[0]), cute.arch.block_idx()
    row, quarter = thread >> 2, thread & 3
    buffers = Int32(cute.arch.alloc_smem(Int32, 2 * COLUMNS * _PITCH // 4, 16).toint())
    follow_last_kernel()
    if chain < load_global(call.at.chains, Int32)[0]:
        first, count = load_global(record_address(call.at.chains, chain), Int32, 2)
        own = Int64(4 * (row * DIM + block * COLUMNS + 2 * quarter))
        state, row_of_m = cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(32, Float32)
        assign(state, load_global(scratch_address(call, 2 * first, head) + own, Float32, 2))
        assign(row_of_m, _fetch_row(scratch_address(call, 2 * first + 3, head), row, quarter))
        last = first + count - 2
        for segment in cutlass.range(first + 1, last + 1, unroll=1):
            b = scratch_address(call, 2 * segment, head) + own
            offset = load_global(b, Float32, 2)
            next_m = scratch_address(call, 2 * cutlass.min(segment + 1, last) + 1, head)
            next_row = _fetch_row(next_m, row, quarter)
            columns = buffers + (segment & 1) * (COLUMNS * _PITCH)
            for i in cutlass.range_constexpr(2):
                store_shared(columns + (2 * quarter + i) * _PITCH + 4 * row, elements(state, i, 1))
            cute.arch.sync_threads()
            product = _multiply(elements(row_of_m), columns, quarter)
            assign(state, [product[0] + offset[0], product[1] + offset[1]])
            store_global(b, elements(state))
            assign(row_of_m, next_row)
