"""The scan kernel, with the formulas of `channels.steps_triton` and the scalar gate's schedule.

One warp copies records and v into a ring of stages. Two consumer warp groups each hold half of V,
transposed. A split chunk takes a second stage for its low parts.
"""

import functools
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Constexpr, Float32, Int32, Int64, Uint32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import transposed_matrix_address
from gdn_ops._device.cute.ptx import WARP, pack, select, split, unpack
from gdn_ops._device.cute.threads import (
    WARP_GROUP,
    WARPS,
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
    swizzled_offset,
    tma_load,
    wgmma,
)
from gdn_ops.delta_rule.chunked.sm90.channels import variant as record
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import place_entry, record_of
from gdn_ops.delta_rule.chunked.sm90.channels.variant import CHUNK_RECORD_BYTES, Channels
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import (
    BOTH_HALVES,
    IDENTITY,
    Leg,
    Task,
    chunks_of,
    leg_of,
    legs_of,
    load_uniform,
    sync_with_other_part,
    task_of_wave,
    waves_of_block,
)
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import CONSUMERS
from gdn_ops.delta_rule.chunked.sm90.forward.states_cute import load_state, store_state
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, Call

THREADS = (CONSUMERS + 1) * WARP_GROUP
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 224, 56
STAGES = 3
_VALUES = record.HIGH_BYTES  # a tile for each consumer, which its output replaces
_STAGE_BYTES = _VALUES + CONSUMERS * TILE_BYTES
_FULL = STAGES * _STAGE_BYTES
_EMPTY = _FULL + 8 * STAGES
SMEM_BYTES = _EMPTY + 8 * STAGES


class Stage(NamedTuple):
    address: Int32
    full: Int32
    empty: Int32
    phase: Int32

    def wait_full(self) -> None:
        cute.arch.mbarrier_wait(ptx.mbarrier(self.full), self.phase)

    def release(self) -> None:
        cute.arch.mbarrier_arrive(ptx.mbarrier(self.empty))

    def wait_empty(self) -> None:
        cute.arch.mbarrier_wait(ptx.mbarrier(self.empty), self.phase ^ 1)

    def acquire(self, count: Int32) -> None:
        """For the producer, which will copy so many bytes."""
        self.wait_empty()
        ptx.arrive_expect_tx(ptx.mbarrier(self.full), count)

    def is_split(self) -> Int32:
        return ptx.uniform(ptx.load_shared(self.address + record.IS_SPLIT, Int32)[0]) & 1


def _stage(thread: ThreadCoords, iteration: Int32) -> Stage:
    lap = Int32(Uint32(iteration) // STAGES)
    index = iteration - lap * STAGES
    barriers = thread.smem + 8 * index
    return Stage(thread.smem + index * _STAGE_BYTES, barriers + _FULL, barriers + _EMPTY, lap & 1)


@cute.jit
def _request_leg(
    call: Call,
    channels: Channels,
    values: TensorMap,
    thread: ThreadCoords,
    task: Task,
    leg: Leg,
    head: Int32,
    iteration: Int32,
) -> Int32:
    chunks, stride = chunks_of(leg.tokens), Int64(call.sizes.value_heads) * CHUNK_RECORD_BYTES
    # Under wrong edges, prepare may have written neither the place nor its records.
    place = load_uniform(place_entry(call, channels, leg.start), 1)[0]
    place = cutlass.max(cutlass.min(place, channels.places - chunks), 0)
    first = record_of(call, channels, place, head)
    value_head = select(task.source == IDENTITY, call.sizes.value_heads, head)  # TMA gives zeros
    tiles = select(task.halves & BOTH_HALVES == BOTH_HALVES, Int32(2), 1)
    flags = Int32(0)
    for chunk in cutlass.range(chunks, unroll=1):
        stage, source = _stage(thread, iteration), first + chunk * stride
        has_output = chunk >= leg.state_only
        count = select(has_output, Int32(record.HIGH_BYTES), record.QUERIES)
        stage.acquire(count + tiles * TILE_BYTES)
        ptx.cp_async_bulk(stage.address, source, record.QUERIES, stage.full)
        for half in cutlass.range_constexpr(CONSUMERS):
            if (task.halves >> half) & 1 != 0:
                coord = (leg.start + chunk * CHUNK, value_head, half * SIDE)
                tile = stage.address + _VALUES + half * TILE_BYTES
                tma_load(values, coord, tile, ptx.mbarrier(stage.full))
        if has_output:
            rest = (stage.address + record.QUERIES, source + record.QUERIES)
            ptx.cp_async_bulk(*rest, record.HIGH_BYTES - record.QUERIES, stage.full)
        if chunk & (WARP - 1) == 0:  # a lane for each chunk, not to wait for them one by one
            own = first + cutlass.min(chunk + thread.lane, chunks - 1) * stride
            flags = ptx.load_global(own + record.IS_SPLIT, Int32)[0] & 1
        iteration += 1
        if ptx.is_set(select(thread.lane == chunk & (WARP - 1), flags, 0)):
            low = _stage(thread, iteration)
            low.acquire(Int32(record.LOW_BYTES))
            ptx.cp_async_bulk(low.address, source + record.HIGH_BYTES, record.LOW_BYTES, low.full)
            iteration += 1
    return iteration


@cute.jit
def _run_producer(
    variant: Constexpr,
    call: Call,
    channels: Channels,
    values: TensorMap,
    table: Int64,
    thread: ThreadCoords,
) -> None:
    iteration = Int32(0)
    for wave in cutlass.range(waves_of_block(call, table), unroll=1):
        task, head = task_of_wave(call, table, wave)
        for index in cutlass.range(legs_of(variant, task), unroll=1):
            leg = leg_of(variant, call, task, index)
            if leg.tokens > 0:
                iteration = _request_leg(call, channels, values, thread, task, leg, head, iteration)


class Step(NamedTuple):
    """One chunk, for a consumer."""

    call: Call
    thread: ThreadCoords
    stage: Stage
    top: Int32
    tokens: Int32  # from there to the leg's end
    head: Int32

    @property
    def values(self) -> Int32:
        return self.stage.address + _VALUES + self.thread.warp_group * TILE_BYTES

    def zero_neighbours(self) -> None:
        """Their rows of v may hold NaN."""
        lane = self.thread.lane
        first, piece = self.tokens + (lane >> 1), 2 * self.thread.warp + (lane & 1)
        for row in (first + more for more in range(0, CHUNK, WARP // 2)):
            address = self.values + swizzled_offset(row, piece)
            ptx.store_shared(address, [Int32(0)] * 4, only_if=row < CHUNK)
        cute.arch.sync_warp()

    def advance(self, state: cute.Tensor, has_output: bool) -> None:
        at, known, output = self.stage.address, make_accumulator(), make_accumulator()
        values, words = self._load_values(), pack(elements(state), BFloat16)
        assign(known, unpack(values, BFloat16))
        _mma(known, words, at + record.READS, columns=DIM)
        if has_output:
            _mma(output, words, at + record.QUERIES, columns=DIM, accumulate=False)
        self._decay(state)
        warpgroup.wait_group(int(has_output))
        words = pack(elements(known), BFloat16)
        if has_output:
            _mma(output, words, at + record.SCORES)
        _mma(state, words, at + record.WRITES, columns=DIM, transposed=False)
        if has_output:
            warpgroup.wait_group(1)
        self._finish(output, has_output)
        warpgroup.wait_group(0)

    def advance_split(self, state: cute.Tensor, low: Stage, has_output: bool) -> None:
        at, known, output = self.stage.address, make_accumulator(), make_accumulator()
        assign(known, unpack(self._load_values(), BFloat16))
        for k_step in range(DIM // 16):  # in the order for which the fused kernel has registers
            options = {"columns": DIM, "first_k_step": k_step}
            for part, words in enumerate(split(elements(state, 8 * k_step, 8), BFloat16, 2)):
                _mma(known, words, at + record.READS, **options)
                if has_output:
                    _mma(
                        output, words, at + record.QUERIES, accumulate=k_step + part > 0, **options
                    )
            warpgroup.wait_group(2 + 2 * has_output)
        warpgroup.wait_group(0)
        self._decay(state)
        parts = split(elements(known), BFloat16, 2)
        scores = (at + record.SCORES, low.address + record.LOW_SCORES)
        writes = (at + record.WRITES, low.address + record.LOW_WRITES)
        low.wait_full()
        for i, j in ptx.part_pairs(2):
            if has_output:
                _mma(output, parts[i], scores[j])
            _mma(state, parts[i], writes[j], columns=DIM, transposed=False)
        warpgroup.wait_group(0)
        low.release()
        self._finish(output, has_output)

    def _load_values(self) -> list[Int32]:
        addresses = [transposed_matrix_address(self.thread, self.values, i) for i in range(4)]
        return [word for address in addresses for word in ptx.ldmatrix(address, transposed=True)]

    def _decay(self, state: cute.Tensor) -> None:
        first = self.stage.address + record.GAINS + 16 * (self.thread.lane & 3)
        for block in range(DIM // 16):
            gains = ptx.load_shared(first + 64 * block, Float32, 4)
            for i, x in enumerate(elements(state, 8 * block, 8)):
                state[8 * block + i] = ptx.volatile_mul(x, gains[i // 4 * 2 + i % 2])

    def _finish(self, output: cute.Tensor, has_output: bool) -> None:
        """The output leaves without TMA, which would keep the stage from the producer meanwhile."""
        if not has_output:
            ptx.fence_proxy_async()
            return
        thread, heads = self.thread, self.call.sizes.value_heads
        for block in range(4):
            words = pack(elements(output, 8 * block, 8), BFloat16)
            ptx.stmatrix(transposed_matrix_address(thread, self.values, block), words, True)
        sync_warp_group(thread)
        first, piece = 4 * thread.warp + (thread.lane >> 3), thread.lane & 7
        tokens = [first + more for more in range(0, CHUNK, WARP_GROUP // 8)]
        rows = [ptx.load_shared(self.values + swizzled_offset(x, piece), Int32, 4) for x in tokens]
        ptx.fence_proxy_async()  # later, it would wait for the stores
        row = Int64(self.top + first) * heads + self.head
        address = self.call.at.output + 2 * (row * DIM + thread.warp_group * SIDE + 8 * piece)
        for token, words in zip(tokens, rows, strict=True):
            ptx.store_global(address, words, only_if=token < self.tokens)
            address += Int64(heads) * (2 * DIM * WARP_GROUP // 8)


def _mma(acc: cute.Tensor, words: list[Int32], matrix: Int32, **options: Any) -> None:
    warpgroup.fence()
    wgmma(acc, words, matrix, BFloat16, **{"accumulate": True, **options})
    warpgroup.commit_group()


@cute.jit
def _scan_chunks(
    call: Call,
    thread: ThreadCoords,
    leg: Leg,
    head: Int32,
    state: cute.Tensor,
    iteration: Int32,
    has_output: Constexpr,
) -> Int32:
    """Those of the leg that have an output, or those before them."""
    begin, end = Int32(0), leg.state_only
    if cutlass.const_expr(has_output):
        begin, end = leg.state_only, chunks_of(leg.tokens)
    for chunk in cutlass.range(begin, end, unroll=1):
        stage, done = _stage(thread, iteration), chunk * CHUNK
        step = functools.partial(
            Step, call, rematerialize(thread), stage, leg.start + done, leg.tokens - done, head
        )
        stage.wait_full()
        is_split = stage.is_split()
        _advance(step, state, _stage(thread, iteration + 1), ptx.is_set(is_split), has_output)
        stage.release()
        iteration += 1 + is_split
    return iteration


@cute.jit
def _advance(
    step: Constexpr, state: cute.Tensor, low: Stage, is_split: Boolean, has_output: Constexpr
) -> None:
    if step().tokens < CHUNK:
        step().zero_neighbours()
    if is_split:
        step().advance_split(state, low, has_output)
    else:
        step().advance(state, has_output)


@cute.jit
def _scan_task(
    variant: Constexpr, call: Call, thread: ThreadCoords, task: Task, head: Int32, iteration: Int32
) -> Int32:
    state = make_accumulator(DIM)
    load_state(variant, call, rematerialize(thread), task.source, head, state)
    if cutlass.const_expr(variant.pool is not None):
        sync_with_other_part(call, task, WARPS * thread.warp_group + thread.warp)
    for index in cutlass.range(legs_of(variant, task), unroll=1):
        leg = leg_of(variant, call, task, index)
        iteration = _scan_chunks(call, thread, leg, head, state, iteration, False)
        iteration = _scan_chunks(call, thread, leg, head, state, iteration, True)
        store_state(variant, call, rematerialize(thread), leg.target, head, state)
    return iteration


@cute.jit
def _skip_task(
    variant: Constexpr, call: Call, thread: ThreadCoords, task: Task, iteration: Int32
) -> Int32:
    """Another block has this consumer's half of V."""
    for index in cutlass.range(legs_of(variant, task), unroll=1):
        for _ in cutlass.range(chunks_of(leg_of(variant, call, task, index).tokens), unroll=1):
            _stage(thread, iteration).wait_full()
            is_split = _stage(thread, iteration).is_split()
            ptx.fence_proxy_async()
            _stage(thread, iteration).release()
            if is_split != 0:
                _stage(thread, iteration + 1).wait_full()
                _stage(thread, iteration + 1).release()
            iteration += 1 + is_split
    return iteration


@cute.kernel
def scan_kernel(
    variant: Constexpr, call: Call, channels: Channels, values: TensorMap, table: Int64
) -> None:
    thread, tidx, _ = thread_coords()
    if tidx == 0:
        for index in cutlass.range_constexpr(STAGES):
            first = thread.smem + 8 * index
            cute.arch.mbarrier_init(ptx.mbarrier(first + _FULL), 1)
            cute.arch.mbarrier_init(ptx.mbarrier(first + _EMPTY), CONSUMERS * WARP_GROUP)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    ptx.wait_for_previous_grid()
    if thread.warp_group < CONSUMERS:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        iteration = Int32(0)
        for wave in cutlass.range(waves_of_block(call, table), unroll=1):
            task, head = task_of_wave(call, table, wave)
            if (task.halves >> thread.warp_group) & 1 != 0:
                iteration = _scan_task(variant, call, thread, task, head, iteration)
            else:
                iteration = _skip_task(variant, call, thread, task, iteration)
    else:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if thread.warp == 0:
            _run_producer(variant, call, channels, values, table, thread)
