"""The chain kernel: from each segment's map `S -> M S + B` to the states between segments.

A block owns 16 columns of one head's state, and overwrites each B with the state that leaves its
segment. It works on the transpose, of which a warp makes 16 keys on tensor cores, from two bf16
parts of each operand. A lane pairs key i with key i + 8, as the scratch does in M.
"""

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64

from gdn_ops._runtime.ptx_cute import (
    WARP,
    asm,
    expect_bytes,
    follow_last_kernel,
    load_global,
    load_shared,
    mbarrier,
    part_pairs,
    publish_to_async_proxy,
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
CHAIN_BLOCKS = DIM // 16  # of a head
STAGES = 3  # of M: one in use and two arriving
_PART_BYTES = 16 * CHAIN_THREADS
_EXCHANGES = STAGES * STATE_BYTES  # two, of two parts of the state each
_BARRIERS = _EXCHANGES + 4 * _PART_BYTES
CHAIN_BYTES = _BARRIERS + 8 * STAGES


def _entries(matrix: Int64, thread: Int32, block: Int32) -> list[Int64]:
    """Of each four."""
    keys, lane = 2 * (thread >> 5), thread & (WARP - 1)
    return [matrix + Int64(scratch_offset(block, keys + i, lane)) for i in range(2)]


def _paired(entries: list[Float32]) -> list[Float32]:
    """From the scratch's order to that of a product, or back: key i + 8 trades with key i + 1."""
    return [entries[i & ~5 | i >> 2 & 1 | (i & 1) << 2] for i in range(len(entries))]


def _load_state(matrix: Int64, thread: Int32, block: Int32) -> list[Float32]:
    addresses = _entries(matrix, thread, block)
    return _paired([x for address in addresses for x in load_global(address, Float32, 4)])


@cute.jit
def _request_map(call: Call, shared: Int32, head: Int32, segment: Int32, last: Int32) -> None:
    """The M that leads into this segment, if there is one."""
    if (segment <= last) & (cute.arch.warp_idx() == 0):
        stage = segment % STAGES
        barrier, source = (
            shared + _BARRIERS + 8 * stage,
            scratch_address(call, 2 * segment + 1, head),
        )
        expect_bytes(mbarrier(barrier), Int32(STATE_BYTES))
        copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        with cute.arch.elect_one():
            asm(
                f"{copy} [$0], [$1], {STATE_BYTES}, [$2];",
                [],
                shared + stage * STATE_BYTES,
                source,
                barrier,
            )


def _share_state(state: list[Float32], thread: Int32, exchange: Int32) -> None:
    for part, words in enumerate(split(state, BFloat16, 2)):
        store_shared(exchange + part * _PART_BYTES + 16 * thread, words)
    publish_to_async_proxy()  # the last M has been read
    cute.arch.sync_threads()


def _apply_map(
    matrix: Int32, thread: Int32, exchange: Int32, offsets: list[Float32]
) -> list[Float32]:
    """M S + B. Each pair of parts has its own sum, so that fewer products wait for each other."""
    keys, lane = 2 * (thread >> 5) + ((thread >> 2) & 1), 8 * (thread & 3) + ((thread >> 3) & 3)
    rows = [matrix + scratch_offset(0, keys, lane + 4 * i) for i in range(2)]
    totals = [offsets, [Float32(0.0)] * 8, [Float32(0.0)] * 8]
    for step in range(STEPS):
        own = exchange + 16 * (WARP * step + (thread & (WARP - 1)))
        left = [load_shared(own + part * _PART_BYTES, Int32, 4) for part in range(2)]
        low, high = (load_shared(row + STATE_BYTES // STEPS * step, Float32, 4) for row in rows)
        right = split(low[0::2] + high[0::2] + low[1::2] + high[1::2], BFloat16, 2)
        totals = [
            warp_product(left[i], right[j][:2], total[:4], BFloat16)
            + warp_product(left[i], right[j][2:], total[4:], BFloat16)
            for (i, j), total in zip(part_pairs(2), totals, strict=True)
        ]
    return [a + b + c for a, b, c in zip(*totals, strict=True)]


def _store_state(matrix: Int64, thread: Int32, block: Int32, state: list[Float32]) -> None:
    entries = _paired(state)
    for i, address in enumerate(_entries(matrix, thread, block)):
        store_global(address, entries[4 * i : 4 * i + 4])


@cute.kernel
def chain_kernel(call: Call) -> None:
    thread, (block, head, chain) = Int32(cute.arch.thread_idx()[0]), cute.arch.block_idx()
    shared = Int32(cute.arch.get_dyn_smem(cutlass.Int8, alignment=1024).toint())
    if thread == 0:
        for stage in cutlass.range_constexpr(STAGES):
            cute.arch.mbarrier_init(mbarrier(shared + _BARRIERS + 8 * stage), 1)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    follow_last_kernel()
    if chain < load_global(call.at.chains, Int32)[0]:
        first, count = load_global(record_address(call.at.chains, chain), Int32, 2)
        last = first + count - 1
        for ahead in cutlass.range_constexpr(1, STAGES):
            _request_map(call, shared, head, first + ahead, last)
        state, offsets = cute.make_rmem_tensor(8, Float32), cute.make_rmem_tensor(8, Float32)
        assign(state, _load_state(scratch_address(call, 2 * first, head), thread, block))
        assign(offsets, _load_state(scratch_address(call, 2 * first + 2, head), thread, block))
        for segment in cutlass.range(first + 1, last + 1, unroll=1):
            later = scratch_address(call, 2 * cutlass.min(segment + 1, last), head)
            next_offsets = _load_state(later, thread, block)
            exchange, turn = (
                shared + _EXCHANGES + (segment & 1) * (2 * _PART_BYTES),
                segment % STAGES,
            )
            _share_state(elements(state), thread, exchange)
            _request_map(call, shared, head, segment + STAGES - 1, last)
            phase = ((segment - first - 1) // STAGES) & 1
            cute.arch.mbarrier_wait(mbarrier(shared + _BARRIERS + 8 * turn), phase)
            assign(
                state, _apply_map(shared + turn * STATE_BYTES, thread, exchange, elements(offsets))
            )
            _store_state(scratch_address(call, 2 * segment, head), thread, block, elements(state))
            assign(offsets, next_offsets)
