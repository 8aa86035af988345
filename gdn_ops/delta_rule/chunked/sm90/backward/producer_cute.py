"""The scan kernel's third warp group, whose warps each drive some of its copies by TMA.

The first fills the stages. The next two store what a consumer has staged: its half of the state
and of u, or else dq or dk. The last loads what the replay left, and stores dv.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import asm, select
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import (
    SIDE,
    TILE_BYTES,
    TensorMap,
    tma_load,
    tma_prefetch,
    tma_reduce_add,
    tma_store,
)
from gdn_ops.delta_rule.chunked.sm90.backward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.backward.copy_cute import (
    added_flag,
    flat_chunk_index,
    tokens_from,
    top_of,
    wait_for_earlier_head,
)
from gdn_ops.delta_rule.chunked.sm90.backward.jobs_cute import (
    Job,
    count_jobs,
    load_job,
    work_of_block,
)
from gdn_ops.delta_rule.chunked.sm90.backward.smem_cute import Stage, TensorMaps
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import chunks_of
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM


def _load_rows(tensor: TensorMap, top: Int32, head: Int32, matrix: Int32, barrier: Int32) -> None:
    for half in range(2):
        tile = matrix + half * TILE_BYTES
        tma_load(tensor, (top, head, half * SIDE), tile, ptx.mbarrier(barrier))


def _store_rows(tensor: TensorMap, top: Int32, head: Int32, matrix: Int32, adds: bool) -> None:
    for half in range(2):
        coord, tile = (top, head, half * SIDE), matrix + half * TILE_BYTES
        (tma_reduce_add if adds else tma_store)(tensor, coord, tile)


def _release(barrier: Int32) -> None:
    """Once TMA has read all that this warp gave it to store."""
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    smem.arrive(barrier)


def _snapshot_top(call: Call, job: Job, chunk: Int32) -> Int32:
    """Past the last slot TMA stores nothing, and loads zeros."""
    task, sizes = job.task, call.sizes
    by_token = select(
        (task.place | chunk) == 0, sizes.slots, task.chunk_index + chunk - task.sequence
    )
    return select(sizes.skips_zeros != 0, by_token, task.chunk_index + chunk) * DIM


def _begin_stage(call: Call, job: Job, chunk: Int32, stage: Stage, tile_bytes: int) -> None:
    gains = call.at.gains + flat_chunk_index(call, job, chunk) * smem.GAINS_PITCH
    smem.wait_for(stage.empty, stage.phase ^ 1)
    ptx.arrive_expect_tx(ptx.mbarrier(stage.full), Int32(tile_bytes + smem.GAINS_BYTES))
    ptx.cp_async_bulk(stage.gains, gains, smem.GAINS_BYTES, stage.full)


def _load_forward(
    call: Call, maps: TensorMaps, thread: ThreadCoords, job: Job, chunk: Int32, iteration: Int32
) -> None:
    stage, top = smem.forward_stage(thread, iteration), top_of(job, chunk)
    _begin_stage(call, job, chunk, stage, smem.FORWARD_STAGE_BYTES)
    _load_rows(maps.k, top, job.key_head, stage.keys, stage.full)
    _load_rows(maps.v, top, job.value_head, stage.values, stage.full)
    tma_load(maps.triangles, (top, job.head, 0), stage.inverse, ptx.mbarrier(stage.full))


def _load_reverse(
    call: Call, maps: TensorMaps, thread: ThreadCoords, job: Job, chunk: Int32, iteration: Int32
) -> None:
    stage, top = smem.reverse_stage(thread, iteration, job.is_state_only), top_of(job, chunk)
    _begin_stage(call, job, chunk, stage, smem.REVERSE_STAGE_BYTES)
    _load_rows(maps.k, top, job.key_head, stage.keys, stage.full)
    _load_rows(maps.d_output, top, job.head, stage.values, stage.full)
    _load_rows(maps.triangles, top, job.head, stage.inverse, stage.full)
    _load_rows(maps.q, top, job.key_head, stage.queries, stage.full)


@cute.jit
def _store_replay(
    call: Call, maps: TensorMaps, thread: ThreadCoords, job: Job, chunk: Int32, iteration: Int32
) -> None:
    consumer = thread.warp - 1
    row = _snapshot_top(call, job, chunk) + consumer * SIDE
    snapshot = smem.leaving_snapshot(thread, iteration) + consumer * smem.ROWS_BYTES
    smem.wait_for(smem.staged(thread, consumer, iteration), (iteration >> 1) & 1)
    _store_rows(maps.new_snapshots, row, job.head, snapshot, False)
    if tokens_from(job, chunk) >= CHUNK:
        tile = smem.leaving_corrections(thread, iteration) + consumer * TILE_BYTES
        tma_store(maps.d_v, (top_of(job, chunk), job.head, consumer * SIDE), tile)
    _release(smem.drained(thread, consumer, iteration))


@cute.jit
def _store_gradient(
    call: Call, maps: TensorMaps, thread: ThreadCoords, job: Job, chunk: Int32, iteration: Int32
) -> None:
    stage, side = smem.reverse_stage(thread, iteration), thread.warp - 1
    place = (top_of(job, chunk), job.key_head)
    smem.wait_for(smem.staged(thread, side, iteration), (iteration >> 1) & 1)
    if tokens_from(job, chunk) >= CHUNK:
        if job.adds:
            wait_for_earlier_head(call, job, chunk, side)
            asm("fence.proxy.async.global;", [])
            if side == 0:
                _store_rows(maps.add_d_q, *place, stage.d_queries, True)
            else:
                _store_rows(maps.add_d_k, *place, stage.d_keys, True)
        elif side == 0:
            _store_rows(maps.d_q, *place, stage.d_queries, False)
        else:
            _store_rows(maps.d_k, *place, stage.d_keys, False)
    _release(stage.empty)
    if call.sizes.side_by_side != 0:
        cute.arch.cp_async_bulk_wait_group(0)
        asm("fence.proxy.async.global;", [])
        cute.arch.sync_warp()
        asm("st.release.gpu.global.b32 [$0], $1;", [], added_flag(call, job, chunk, side), Int32(1))


@cute.jit
def _exchange_values(
    call: Call, maps: TensorMaps, thread: ThreadCoords, job: Job, chunk: Int32, iteration: Int32
) -> None:
    """What the replay left has one stage, so that of the chunk before should wait in L2."""
    full, top, phase = smem.replay_full(thread), top_of(job, chunk), iteration & 1
    is_whole, row = tokens_from(job, chunk) >= CHUNK, _snapshot_top(call, job, chunk)
    size = select(is_whole, Int32(smem.ROWS_BYTES), 0) + smem.SNAPSHOT_BYTES + smem.FACTORS_BYTES
    factors = call.at.factors + flat_chunk_index(call, job, chunk) * smem.FACTORS_BYTES
    smem.wait_for(smem.replay_empty(thread), phase ^ 1)
    ptx.arrive_expect_tx(ptx.mbarrier(full), size)
    ptx.cp_async_bulk(smem.factors(thread), factors, smem.FACTORS_BYTES, full)
    if is_whole:  # else another block may be writing the rest
        _load_rows(maps.corrections, top, job.head, smem.corrections(thread), full)
    for half in cutlass.range_constexpr(2):
        snapshot = smem.snapshot(thread) + half * smem.ROWS_BYTES
        _load_rows(maps.snapshots, row + half * SIDE, job.head, snapshot, full)
    if chunk > 0:
        earlier = _snapshot_top(call, job, chunk - 1)
        for i in cutlass.range_constexpr(4):
            tma_prefetch(maps.snapshots, (earlier + i // 2 * SIDE, job.head, i % 2 * SIDE))
        for half in cutlass.range_constexpr(2):
            tma_prefetch(maps.corrections, (top - CHUNK, job.head, half * SIDE))
    smem.wait_for(full, phase)  # dv replaces u
    smem.wait_for(smem.d_values_staged(thread), phase)
    if is_whole:
        _store_rows(maps.d_v, top, job.head, smem.d_values(thread), False)
    _release(smem.d_values_drained(thread))


@cute.jit
def run_producer(call: Call, maps: TensorMaps, thread: ThreadCoords, which: Int32) -> None:
    work = work_of_block(call, which)
    jobs = count_jobs(call, work)
    warps = select(work.is_state_only, Int32(1), select(work.is_reversed, Int32(4), 3))
    iteration = Int32(0)
    for index in cutlass.range(select(thread.warp < warps, jobs, 0), unroll=1):
        job = load_job(call, work, index)
        chunks = chunks_of(job.task.tokens)
        for step in cutlass.range(chunks, unroll=1):
            chunk = select(work.is_reversed, chunks - 1 - step, step)
            if thread.warp == 0:
                if work.is_reversed:
                    _load_reverse(call, maps, thread, job, chunk, iteration)
                else:
                    _load_forward(call, maps, thread, job, chunk, iteration)
            elif thread.warp == 3:
                _exchange_values(call, maps, thread, job, chunk, iteration)
            elif work.is_reversed:
                _store_gradient(call, maps, thread, job, chunk, iteration)
            else:
                _store_replay(call, maps, thread, job, chunk, iteration)
            iteration += 1
        cute.arch.cp_async_bulk_wait_group(0)  # so that the next head's sums come after these
