"""The scan kernel, which runs both directions side by side, as tasks of the forward's schedule.

Forwards it stores the state before each chunk, and the residuals. Backwards it stores the gradient
of the state after each chunk, and dv. One warp copies records, and two consumer warp groups each
hold half of V, transposed.
"""

import functools
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP, select
from gdn_ops._device.cute.threads import WARPS, ThreadCoords, rematerialize, thread_coords
from gdn_ops._device.cute.tiles import (
    ROW_BYTES,
    SIDE,
    TILE_BYTES,
    TensorMap,
    make_accumulator,
    tma_load,
    tma_store,
)
from gdn_ops.delta_rule.chunked.sm90.channels import variant as record
from gdn_ops.delta_rule.chunked.sm90.channels.backward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.channels.backward.smem_cute import MAIN, SIDE_RING
from gdn_ops.delta_rule.chunked.sm90.channels.backward.steps_cute import ScanStep
from gdn_ops.delta_rule.chunked.sm90.channels.backward.variant import DIRECTIONS, Scans
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import record_of
from gdn_ops.delta_rule.chunked.sm90.channels.scan_cute import (
    CONSUMER_REGISTERS,
    PRODUCER_REGISTERS,
)
from gdn_ops.delta_rule.chunked.sm90.channels.variant import CHUNK_RECORD_BYTES, Channels
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import (
    BOTH_HALVES,
    NO_STATE,
    chunks_of,
    task_of_wave,
    waves_of_block,
)
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import CONSUMERS
from gdn_ops.delta_rule.chunked.sm90.forward.states_cute import load_state, store_dense
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, STATE_BYTES, Call

WARP_ROWS = SIDE // WARPS  # of a transposed state


class TensorMaps(NamedTuple):
    v: TensorMap
    d_output: TensorMap
    states: TensorMap  # these two have a state for a head, and a warp's rows for a box
    d_states: TensorMap


class Job(NamedTuple):
    """A sequence and a value head, in one direction."""

    sequence: Int32
    start: Int32
    tokens: Int32
    halves: Int32
    head: Int32
    is_reversed: Boolean

    @property
    def chunks(self) -> Int32:
        return chunks_of(self.tokens)

    @property
    def first_place(self) -> Int32:
        return self.start // CHUNK + self.sequence

    def chunk_at(self, step: Int32) -> Int32:
        return select(self.is_reversed, self.chunks - 1 - step, step)


def _both_ways(call: Call) -> Call:
    """For the scheduler, each direction of a head is a head."""
    return call._replace(sizes=call.sizes._replace(value_heads=DIRECTIONS * call.sizes.value_heads))


def _job_of_wave(call: Call, wave: Int32) -> Job:
    task, index = task_of_wave(_both_ways(call), call.at.tasks, wave)
    return Job(task.target, task.start, task.tokens, task.halves, index >> 1, (index & 1) != 0)


def _request_side(thread: ThreadCoords, iteration: Int32, source: Int64) -> None:
    stage = SIDE_RING.stage(thread, iteration)
    stage.acquire(Int32(smem.SIDE_BYTES))
    ptx.cp_async_bulk(stage.address, source, smem.SIDE_BYTES, stage.full)


@cute.jit
def _request_job(
    call: Call,
    channels: Channels,
    maps: TensorMaps,
    thread: ThreadCoords,
    job: Job,
    main: Int32,
    side: Int32,
) -> tuple[Int32, Int32]:
    first = record_of(call, channels, job.first_place, job.head)
    stride = Int64(call.sizes.value_heads) * CHUNK_RECORD_BYTES
    tiles, flags = select(job.halves == BOTH_HALVES, Int32(2), 1), Int32(0)
    for step in cutlass.range(job.chunks, unroll=1):
        stage, chunk = MAIN.stage(thread, main), job.chunk_at(step)
        source = first + chunk * stride
        stage.acquire(smem.MAIN_RECORD_BYTES + tiles * TILE_BYTES)
        ptx.cp_async_bulk(stage.address, source, smem.MAIN_RECORD_BYTES, stage.full)
        for half in cutlass.range_constexpr(CONSUMERS):
            if (job.halves >> half) & 1 != 0:
                coord = (job.start + chunk * CHUNK, job.head, half * SIDE)
                tile = stage.address + smem.VALUES + half * TILE_BYTES
                if job.is_reversed:
                    tma_load(maps.d_output, coord, tile, ptx.mbarrier(stage.full))
                else:
                    tma_load(maps.v, coord, tile, ptx.mbarrier(stage.full))
        main += 1
        if job.is_reversed:
            _request_side(thread, side, source + record.QUERIES)
            side += 1
        if step & (WARP - 1) == 0:  # a lane for each chunk, not to wait for them one by one
            own = first + job.chunk_at(cutlass.min(step + thread.lane, job.chunks - 1)) * stride
            flags = ptx.load_global(own + record.IS_SPLIT, Int32)[0] & 1
        if ptx.is_set(select(thread.lane == step & (WARP - 1), flags, 0)):
            _request_side(thread, side, source + record.HIGH_BYTES)
            side += 1
    return main, side


@cute.jit
def _send_state(states: TensorMap, thread: ThreadCoords, slot: Int32, is_wanted: Boolean) -> None:
    if is_wanted:
        rows = smem.staged_state(thread) + thread.warp * WARP_ROWS * ROW_BYTES
        top = thread.warp_group * SIDE + thread.warp * WARP_ROWS
        for tile in cutlass.range_constexpr(2):
            tma_store(states, (top, slot, tile * SIDE), rows + tile * TILE_BYTES, WARP_ROWS)


def _first_slot(call: Call, scans: Scans, job: Job, is_reversed: bool) -> tuple[Int32, Boolean]:
    """That of the sequence's first chunk, among all heads', and whether zeros are skipped."""
    slots = scans.sizes.d_states if is_reversed else scans.sizes.states
    first = select(call.at.cu_seqlens != 0, job.first_place, job.sequence * job.chunks)
    skips_zeros = slots.skips_zeros != 0
    first = select(skips_zeros, job.start // CHUNK + int(is_reversed), first)
    return job.head * slots.number + first, skips_zeros


@cute.jit
def _advance(
    step: Constexpr,
    state: cute.Tensor,
    send: Constexpr,
    side: Int32,
    is_split: Boolean,
    is_reversed: Constexpr,
) -> None:
    sides = functools.partial(SIDE_RING.stage, step().thread)
    if step().tokens < CHUNK:
        step().zero_neighbours()
    if cutlass.const_expr(is_reversed):
        if is_split:
            step().backwards_split(state, send, sides(side), sides(side + 1))
        else:
            step().backwards(state, send, sides(side))
    elif is_split:
        step().forwards_split(state, send, sides(side))
    else:
        step().forwards(state, send)


@cute.jit
def _scan_chunks(
    call: Call,
    scans: Scans,
    states: TensorMap,
    thread: ThreadCoords,
    job: Job,
    state: cute.Tensor,
    main: Int32,
    side: Int32,
    is_reversed: Constexpr,
) -> tuple[Int32, Int32]:
    first_slot, skips_zeros = _first_slot(call, scans, job, is_reversed)
    for index in cutlass.range(job.chunks, unroll=1):
        here, stage, chunk = rematerialize(thread), MAIN.stage(thread, main), job.chunk_at(index)
        rows = (job.start + chunk * CHUNK, job.tokens - chunk * CHUNK, job.head)
        step = functools.partial(ScanStep, call, here, stage, *rows)
        is_wanted = (index > 0) | ~skips_zeros
        send = functools.partial(_send_state, states, thread, first_slot + chunk, is_wanted)
        stage.wait_full()
        is_split = stage.is_split()
        _advance(step, state, send, side, ptx.is_set(is_split), is_reversed)
        stage.release()
        main, side = main + 1, side + is_split + int(is_reversed)
    return main, side


def _load_first(
    variant: Constexpr, call: Call, scans: Scans, thread: ThreadCoords, job: Job, state: cute.Tensor
) -> None:
    given = select(job.is_reversed, scans.at.d_final, call.at.initial_state)
    pairs = zip(scans.sizes.d_final, call.strides.initial_state, strict=True)
    strides = call.strides._replace(initial_state=[select(job.is_reversed, *x) for x in pairs])
    call = call._replace(at=call.at._replace(initial_state=given), strides=strides)
    load_state(variant, call, thread, select(given != 0, job.sequence, NO_STATE), job.head, state)


@cute.jit
def _scan_job(
    variant: Constexpr,
    call: Call,
    scans: Scans,
    maps: TensorMaps,
    thread: ThreadCoords,
    job: Job,
    main: Int32,
    side: Int32,
) -> tuple[Int32, Int32]:
    state, d_initial = make_accumulator(2 * SIDE), scans.at.d_initial
    forwards = call._replace(at=call.at._replace(output=scans.at.corrections))
    _load_first(variant, call, scans, rematerialize(thread), job, state)
    if job.is_reversed:
        main, side = _scan_chunks(call, scans, maps.d_states, thread, job, state, main, side, True)
        if d_initial != 0:
            matrix = Int64(job.sequence) * call.sizes.value_heads + job.head
            store_dense(rematerialize(thread), d_initial + matrix * STATE_BYTES, state)
    else:
        main, side = _scan_chunks(
            forwards, scans, maps.states, thread, job, state, main, side, False
        )
    return main, side


@cute.jit
def _skip_job(thread: ThreadCoords, job: Job, main: Int32, side: Int32) -> tuple[Int32, Int32]:
    """Another block has this consumer's half of V."""
    for _ in cutlass.range(job.chunks, unroll=1):
        MAIN.stage(thread, main).wait_full()
        sides = MAIN.stage(thread, main).is_split() + select(job.is_reversed, Int32(1), 0)
        ptx.fence_proxy_async()
        MAIN.stage(thread, main).release()
        for more in cutlass.range(sides, unroll=1):
            SIDE_RING.stage(thread, side + more).wait_full()
            SIDE_RING.stage(thread, side + more).release()
        main, side = main + 1, side + sides
    return main, side


@cute.kernel
def scan_kernel(
    variant: Constexpr, call: Call, channels: Channels, scans: Scans, maps: TensorMaps
) -> None:
    thread, tidx, _ = thread_coords()
    if tidx == 0:
        smem.init_barriers(thread)
    cute.arch.sync_threads()
    ptx.wait_for_previous_grid()
    waves, main, side = waves_of_block(_both_ways(call), call.at.tasks), Int32(0), Int32(0)
    if thread.warp_group < CONSUMERS:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        for wave in cutlass.range(waves, unroll=1):
            job = _job_of_wave(call, wave)
            if (job.halves >> thread.warp_group) & 1 != 0:
                main, side = _scan_job(variant, call, scans, maps, thread, job, main, side)
            else:
                main, side = _skip_job(thread, job, main, side)
        cute.arch.cp_async_bulk_wait_group(0, read=True)
    else:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if thread.warp == 0:
            for wave in cutlass.range(waves, unroll=1):
                job = _job_of_wave(call, wave)
                main, side = _request_job(call, channels, maps, thread, job, main, side)
