"""The chain kernel: from each segment's map `S -> M S + B` to the states between segments.

A block owns 16 columns of one head's state, and overwrites each B with the state that leaves its
segment. It works on the transpose, of which a warp makes 16 keys on tensor cores, from two bf16
parts of each operand. A lane pairs key i with key i + 8, as the scratch does in M. A chain of
gradients takes the transpose of each M, which needs no such pairing.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP, split
from gdn_ops._device.cute.threads import dynamic_smem
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import (
    record_address,
    scratch_address,
    scratch_offset,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM, STATE_BYTES, Call

STEPS = DIM // 16  # of a sum over keys, and also the warps
CHAIN_THREADS = STEPS * WARP
STAGES = 3  # of M: one in use and two arriving
_PART_BYTES = 16 * CHAIN_THREADS
_EXCHANGES = STAGES * STATE_BYTES  # two, of two parts of the state each
_BARRIERS = _EXCHANGES + 4 * _PART_BYTES
CHAIN_BYTES = _BARRIERS + 8 * STAGES


class Chain(NamedTuple):
    """Step n, from 1, finds its B at `states + n * stride` and its M at `maps + n * stride`."""

    states: Int64  # the first is given
    maps: Int64
    stride: Int64
    steps: Int32


def _entries(matrix: Int64, tidx: Int32, block: Int32) -> list[Int64]:
    """Of each four."""
    keys, lane = 2 * (tidx >> 5), tidx & (WARP - 1)
    return [matrix + Int64(scratch_offset(block, keys + i, lane)) for i in range(2)]


def _paired(entries: list[Float32], transposed: bool) -> list[Float32]:
    """From the scratch's order to an accumulator's, or back: key i + 8 swaps with key i + 1."""
    if transposed:
        return entries
    return [entries[i & ~5 | i >> 2 & 1 | (i & 1) << 2] for i in range(len(entries))]


def _load_state(matrix: Int64, tidx: Int32, block: Int32, transposed: bool) -> list[Float32]:
    addresses = _entries(matrix, tidx, block)
    return _paired([x for at in addresses for x in ptx.load_global(at, Float32, 4)], transposed)


@cute.jit
def _request_map(smem: Int32, chain: Chain, step: Int32) -> None:
    if (step <= chain.steps) & (cute.arch.warp_idx() == 0):
        stage = Int32(Uint32(step) % STAGES)
        barrier, source = smem + _BARRIERS + 8 * stage, chain.maps + step * chain.stride
        ptx.arrive_expect_tx(ptx.mbarrier(barrier), Int32(STATE_BYTES))
        ptx.cp_async_bulk(smem + stage * STATE_BYTES, source, STATE_BYTES, barrier)


def _share_state(state: list[Float32], tidx: Int32, exchange: Int32) -> None:
    for part, words in enumerate(split(state, BFloat16, 2)):
        ptx.store_shared(exchange + part * _PART_BYTES + 16 * tidx, words)
    ptx.fence_proxy_async()  # the last M has been read
    cute.arch.sync_threads()


def _load_block(matrix: Int32, tidx: Int32, step: int, transposed: bool) -> list[Float32]:
    """Of M, as two B operands."""
    warp, lane = tidx >> 5, tidx & (WARP - 1)
    if transposed:
        rows = [matrix + scratch_offset(warp, i, lane) + 32 * WARP * step for i in range(2)]
        low, high = (ptx.load_shared(row, Float32, 4) for row in rows)
        return low[:2] + high[:2] + low[2:] + high[2:]
    keys, lane = 2 * warp + ((lane >> 2) & 1), 8 * (lane & 3) + (lane >> 3)
    rows = [matrix + scratch_offset(0, keys, lane + 4 * i) for i in range(2)]
    low, high = (ptx.load_shared(row + STATE_BYTES // STEPS * step, Float32, 4) for row in rows)
    return low[0::2] + high[0::2] + low[1::2] + high[1::2]


def _apply_map(
    matrix: Int32, tidx: Int32, exchange: Int32, offsets: list[Float32], transposed: bool
) -> list[Float32]:
    """M S + B. Each pair of parts has its own accumulator, to make more MMAs independent."""
    accs = [offsets, [Float32(0.0)] * 8, [Float32(0.0)] * 8]
    for step in range(STEPS):
        own = exchange + 16 * (WARP * step + (tidx & (WARP - 1)))
        a = [ptx.load_shared(own + part * _PART_BYTES, Int32, 4) for part in range(2)]
        b = split(_load_block(matrix, tidx, step, transposed), BFloat16, 2)
        accs = [
            ptx.mma_sync(a[i], b[j][:2], acc[:4], BFloat16)
            + ptx.mma_sync(a[i], b[j][2:], acc[4:], BFloat16)
            for (i, j), acc in zip(ptx.part_pairs(2), accs, strict=True)
        ]
    return [x + y + z for x, y, z in zip(*accs, strict=True)]


def _store_state(matrix: Int64, tidx: Int32, block: Int32, entries: list[Float32]) -> None:
    for i, address in enumerate(_entries(matrix, tidx, block)):
        ptx.store_global(address, entries[4 * i : 4 * i + 4])


@cute.jit
def chain_prologue() -> Int32:
    """Return the address of the block's smem."""
    smem = dynamic_smem()
    if cute.arch.thread_idx()[0] == 0:
        for stage in cutlass.range_constexpr(STAGES):
            cute.arch.mbarrier_init(ptx.mbarrier(smem + _BARRIERS + 8 * stage), 1)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    ptx.wait_for_previous_grid()
    return smem


@cute.jit
def run_chain(smem: Int32, chain: Chain, block: Int32, transposed: Constexpr) -> None:
    """It must have a step."""
    tidx = Int32(cute.arch.thread_idx()[0])
    for ahead in cutlass.range_constexpr(1, STAGES):
        _request_map(smem, chain, Int32(ahead))
    state, offsets = cute.make_rmem_tensor(8, Float32), cute.make_rmem_tensor(8, Float32)
    assign(state, _load_state(chain.states, tidx, block, transposed))
    assign(offsets, _load_state(chain.states + chain.stride, tidx, block, transposed))
    for step in cutlass.range(1, chain.steps + 1, unroll=1):
        later = chain.states + cutlass.min(step + 1, chain.steps) * chain.stride
        next_offsets = _load_state(later, tidx, block, transposed)
        exchange = smem + _EXCHANGES + (step & 1) * (2 * _PART_BYTES)
        stage = Int32(Uint32(step) % STAGES)
        _share_state(elements(state), tidx, exchange)
        _request_map(smem, chain, step + STAGES - 1)
        phase = Int32(Uint32(step - 1) // STAGES) & 1
        cute.arch.mbarrier_wait(ptx.mbarrier(smem + _BARRIERS + 8 * stage), phase)
        matrix = smem + stage * STATE_BYTES
        assign(state, _apply_map(matrix, tidx, exchange, elements(offsets), transposed))
        target = chain.states + step * chain.stride
        _store_state(target, tidx, block, _paired(elements(state), transposed))
        assign(offsets, next_offsets)


@cute.kernel
def chain_kernel(call: Call) -> None:
    block, head, index = cute.arch.block_idx()
    smem = chain_prologue()
    if index < ptx.load_global(call.at.chains, Int32)[0]:
        first, count = ptx.load_global(record_address(call.at.chains, index), Int32, 2)
        states, maps = (scratch_address(call, 2 * first + i, head) for i in (0, 1))
        stride = Int64(call.sizes.value_heads) * (2 * STATE_BYTES)
        run_chain(smem, Chain(states, maps, stride, count - 1), block, False)


def launch_chain(kernel: Any, heads: Int32, chains: Int32, stream: Any) -> None:
    """`kernel` is a chain kernel with its arguments."""
    kernel.launch(
        grid=(DIM // 16, heads, chains),
        block=(CHAIN_THREADS, 1, 1),
        smem=CHAIN_BYTES,
        stream=stream,
        min_blocks_per_mp=1,
        use_pdl=True,
    )
