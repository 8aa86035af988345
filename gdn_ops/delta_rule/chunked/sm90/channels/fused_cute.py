"""The fused kernel, whose records never leave the SM. It takes whole sequences.

Two producer warp groups make the records of alternate chunks, each in its own smem. One consumer
holds the whole state, and does for each half of V in turn what one of the scan's does, bit for bit.
"""

import functools

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Constexpr, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select, split, unpack
from gdn_ops._device.cute.threads import (
    WARP_GROUP,
    ThreadCoords,
    rematerialize,
    sync_warp_group,
    thread_coords,
)
from gdn_ops._device.cute.tiles import (
    SIDE,
    TILE_BYTES,
    TensorMap,
    assign,
    elements,
    make_accumulator,
    tma_load,
    tma_prefetch,
    wgmma,
)
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute as rows
from gdn_ops.delta_rule.chunked.sm90.channels import variant as record
from gdn_ops.delta_rule.chunked.sm90.channels.inputs_cute import Inputs, RowMaps
from gdn_ops.delta_rule.chunked.sm90.channels.prepare_cute import Progress, make_record
from gdn_ops.delta_rule.chunked.sm90.channels.route_cute import planned_table
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import Chunk
from gdn_ops.delta_rule.chunked.sm90.channels.scan_cute import Stage, Step
from gdn_ops.delta_rule.chunked.sm90.channels.variant import Channels
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import (
    chunks_of,
    leg_of,
    legs_of,
    task_of_wave,
    waves_of_block,
)
from gdn_ops.delta_rule.chunked.sm90.forward.states_cute import load_state, store_state
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, Call

PRODUCERS = HALVES = 2
THREADS = (1 + PRODUCERS) * WARP_GROUP
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 240, 128
_VALUES = PRODUCERS * rows.WORK_BYTES  # one tile, through which each half of v and of o passes
_FULL = _VALUES + TILE_BYTES
_EMPTY = _FULL + 8 * PRODUCERS
_VALUES_FULL = _EMPTY + 8 * PRODUCERS
_ROWS_FULL = _VALUES_FULL + 8
SMEM_BYTES = _ROWS_FULL + 8 * PRODUCERS


def _stage(smem: Int32, iteration: Int32) -> Stage:
    """A block's iterations count its chunks, across tasks."""
    index = iteration & 1
    address, barriers = smem + index * rows.WORK_BYTES + rows.RECORD, smem + 8 * index
    return Stage(address, barriers + _FULL, barriers + _EMPTY, (iteration >> 1) & 1)


@cute.jit
def _run_producer(
    variant: Constexpr,
    call: Call,
    channels: Channels,
    maps: RowMaps,
    table: Int64,
    thread: ThreadCoords,
) -> None:
    smem, own = thread.smem, thread.warp_group - 1
    # Barriers are named after warp groups, and the consumer acts as two. The second producer's
    # warps take the blocks in reverse, which evens the load on the schedulers.
    thread = ThreadCoords(
        smem + own * rows.WORK_BYTES, HALVES + own, thread.warp ^ (3 * own), thread.lane
    )
    iteration, progress = Int32(0), Progress(Int32(0), Int32(0), Int32(0))
    for wave in cutlass.range(waves_of_block(call, table), unroll=1):
        task, head = task_of_wave(call, table, wave)
        for index in cutlass.range(legs_of(variant, task), unroll=1):
            leg = leg_of(variant, call, task, index)
            chunks = chunks_of(leg.tokens)
            for position in cutlass.range((iteration ^ own) & 1, chunks, PRODUCERS, unroll=1):
                stage, done = _stage(smem, iteration + position), position * CHUNK
                chunk, ahead = Chunk(leg.start + done, leg.tokens - done, head), PRODUCERS * CHUNK
                following = Chunk(chunk.top + ahead, chunk.tokens - ahead, head)
                inputs = Inputs(variant, call, maps, smem + _ROWS_FULL + 8 * own)
                progress = make_record(
                    inputs,
                    channels,
                    thread,
                    (chunk, following),
                    task.tokens < CHUNK,
                    progress,
                    stage.wait_empty,
                )
                cute.arch.mbarrier_arrive(ptx.mbarrier(stage.full))
            iteration += chunks


class _HalfStep(Step):
    """The thread's warp group is the half of V."""

    @property
    def values(self) -> Int32:
        return self.thread.smem + _VALUES

    def multiply(
        self, state: cute.Tensor, values: cute.Tensor, output: cute.Tensor, parts: int
    ) -> None:
        """For want of registers, the state is rounded a step at a time."""
        at, known = self.stage.address, make_accumulator()
        assign(known, unpack(elements(values), BFloat16))
        for step in range(DIM // 16):
            read = functools.partial(wgmma, dtype=BFloat16, columns=DIM, first_k_step=step)
            for part in range(parts):
                words = split(elements(state, 8 * step, 8), BFloat16, part + 1)[part]
                warpgroup.fence()
                read(known, words, at + record.READS, accumulate=True)
                read(output, words, at + record.QUERIES, accumulate=part + step > 0)
                warpgroup.commit_group()
                warpgroup.wait_group(2 - parts)  # two parts leave no room to work ahead
        self._decay(state)
        warpgroup.wait_group(0)
        residual, low = split(elements(known), BFloat16, parts), at + rows.LOW_RECORD - rows.RECORD
        scores = (at + record.SCORES, low + record.LOW_SCORES)
        writes = (at + record.WRITES, low + record.LOW_WRITES)
        add = functools.partial(wgmma, dtype=BFloat16, accumulate=True)
        warpgroup.fence()
        for i, j in ptx.part_pairs(parts):
            add(output, residual[i], scores[j])
            add(state, residual[i], writes[j], columns=DIM, transposed=False)
        warpgroup.commit_group()
        warpgroup.wait_group(0)


@cute.jit
def _request_values(step: Constexpr, tensor: TensorMap) -> None:
    """Each thread has fenced its accesses to the tile."""
    thread = step().thread
    sync_warp_group(thread)
    if thread.warp == 0:
        full, coord = ptx.mbarrier(thread.smem + _VALUES_FULL), (step().top, step().head)
        ptx.arrive_expect_tx(full, Int32(TILE_BYTES))
        tma_load(tensor, (*coord, thread.warp_group * SIDE), step().values, full)
        if step().tokens > CHUNK:
            tma_prefetch(tensor, (coord[0] + CHUNK, coord[1], thread.warp_group * SIDE))


@cute.jit
def _take_values(step: Constexpr, values: cute.Tensor) -> None:
    thread = step().thread
    cute.arch.mbarrier_wait(ptx.mbarrier(thread.smem + _VALUES_FULL), thread.warp_group)
    if step().tokens < CHUNK:
        step().zero_neighbours()
    assign(values, step()._load_values())


@cute.jit
def _multiply(
    step: Constexpr, state: cute.Tensor, values: cute.Tensor, output: cute.Tensor, is_split: Boolean
) -> None:
    if is_split:
        step().multiply(state, values, output, 2)
    else:
        step().multiply(state, values, output, 1)


def _as_half(thread: ThreadCoords, half: int) -> ThreadCoords:
    return rematerialize(thread)._replace(warp_group=Int32(half))


def _advance(
    call: Call,
    tensor: TensorMap,
    thread: ThreadCoords,
    stage: Stage,
    chunk: Chunk,
    *states: cute.Tensor,
) -> None:
    def step(half: int) -> _HalfStep:
        return _HalfStep(call, _as_half(thread, half), stage, *chunk)

    first, second = (functools.partial(step, half) for half in range(HALVES))
    values, output = cute.make_rmem_tensor(16, Int32), make_accumulator()
    _request_values(first, tensor)
    _take_values(first, values)
    ptx.fence_proxy_async()
    _request_values(second, tensor)
    stage.wait_full()
    is_split = ptx.is_set(stage.is_split())
    _multiply(first, states[0], values, output, is_split)
    _take_values(second, values)
    first()._finish(output, True)
    _multiply(second, states[1], values, output, is_split)
    stage.release()
    sync_warp_group(first().thread)  # the first half's output has left the tile
    second()._finish(output, True)


@cute.jit
def _run_consumer(
    variant: Constexpr, call: Call, values: TensorMap, table: Int64, thread: ThreadCoords
) -> None:
    iteration = Int32(0)
    for wave in cutlass.range(waves_of_block(call, table), unroll=1):
        task, head = task_of_wave(call, table, wave)
        left, right = make_accumulator(DIM), make_accumulator(DIM)
        load_state(variant, call, _as_half(thread, 0), task.source, head, left)
        load_state(variant, call, _as_half(thread, 1), task.source, head, right)
        for index in cutlass.range(legs_of(variant, task), unroll=1):
            leg = leg_of(variant, call, task, index)
            for done in cutlass.range(0, leg.tokens, CHUNK, unroll=1):
                # Or each value that follows from these would get a counter, and so a register.
                chunk = Chunk(*map(ptx.opaque, (leg.start + done, leg.tokens - done, head)))
                _advance(call, values, thread, _stage(thread.smem, iteration), chunk, left, right)
                iteration += 1
            store_state(variant, call, _as_half(thread, 0), leg.target, head, left)
            store_state(variant, call, _as_half(thread, 1), leg.target, head, right)


@cute.kernel
def fused_kernel(
    variant: Constexpr,
    call: Call,
    channels: Channels,
    maps: RowMaps,
    values: TensorMap,
    routed: Int64,
) -> None:
    """With a `routed` table it follows a scan, and runs beside it on the SMs that are idle."""
    thread, tidx, _ = thread_coords()
    if tidx == 0:
        for index in cutlass.range_constexpr(2 * PRODUCERS):
            cute.arch.mbarrier_init(ptx.mbarrier(thread.smem + _FULL + 8 * index), WARP_GROUP)
        for index in cutlass.range_constexpr(1 + PRODUCERS):
            cute.arch.mbarrier_init(ptx.mbarrier(thread.smem + _VALUES_FULL + 8 * index), 1)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if routed == 0:
        cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    table = select(routed != 0, routed, planned_table(call))
    if thread.warp_group == 0:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        _run_consumer(variant, call, values, table, thread)
        if cute.arch.block_idx()[0] == call.sizes.blocks - 1:
            cute.arch.griddepcontrol_wait()  # so that this kernel does not end before the scan
    else:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        _run_producer(variant, call, channels, maps, table, thread)
