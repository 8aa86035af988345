"""Where a task's chunks lie in global memory, and their copies to and from smem.

TMA moves a whole chunk, and would take a sequence's last one on into the next sequence's rows.
There a load is zeroed afterwards, and the block's threads do a store, half a warp to a row.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP, asm, pack, select, unpack
from gdn_ops._device.cute.threads import WARPS, ThreadCoords, rematerialize
from gdn_ops._device.cute.tiles import (
    SIDE,
    TILE_BYTES,
    TensorMap,
    swizzled_offset,
    tma_load,
    tma_prefetch,
    tma_reduce_add,
    tma_store,
)
from gdn_ops.delta_rule.chunked.sm90.backward import plan_triton
from gdn_ops.delta_rule.chunked.sm90.backward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.backward.smem_cute import Stage, TensorMaps, is_tma_warp
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import power_of_two
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import load_uniform
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, STATE_BYTES

_TASK_BYTES = 4 * plan_triton.TASK_FIELDS.value
_ROWS_AT_ONCE = smem.THREADS // 16


class Task(NamedTuple):
    """A stretch of one sequence, as `plan_triton` writes it."""

    start: Int32
    tokens: Int32
    chunk_index: Int32  # of its first chunk
    sequence: Int32
    place: Int32  # among the sequence's tasks
    number: Int32  # of those, or 0 if this is no task


class Job(NamedTuple):
    """A task for one value head."""

    task: Task
    head: Int32
    key_head: Int32
    value_head: Int32  # past the last one if v is to be zero, which TMA then supplies
    is_state_only: Boolean  # whether it only advances its state


class Window(NamedTuple):
    """One head's rows of a chunk, in a dense `[tokens, heads, 128]` tensor."""

    tensor: Int64
    heads: Int32
    head: Int32
    top: Int32
    tokens: Int32  # from there to the task's end


def load_task(call: Call, record: Int32) -> Task:
    address = call.at.tasks + Int64(record) * _TASK_BYTES
    return Task(*load_uniform(address, 4), *load_uniform(address + 16, 2))


def state_at(call: Call, states: Int64, index: Int32, head: Int32) -> Int64:
    """In a tensor of fp32 states, by sequence or by task."""
    return states + (Int64(index) * call.sizes.value_heads + head) * STATE_BYTES


def flat_chunk_index(call: Call, job: Job, chunk: Int32) -> Int64:
    """In the tensors that are laid out `[HV, max_chunks, ...]`."""
    return Int64(job.head) * call.sizes.max_chunks + (job.task.chunk_index + chunk)


def top_of(job: Job, chunk: Int32) -> Int32:
    return job.task.start + chunk * CHUNK


def tokens_from(job: Job, chunk: Int32) -> Int32:
    """To the task's end."""
    return job.task.tokens - chunk * CHUNK


def d_v_window(call: Call, job: Job, chunk: Int32) -> Window:
    rows = (top_of(job, chunk), tokens_from(job, chunk))
    return Window(call.at.d_v, call.sizes.value_heads, job.head, *rows)


def _tidx(thread: ThreadCoords) -> Int32:
    return (WARPS * thread.warp_group + thread.warp) * WARP + thread.lane


def _tma_load_rows(
    tensor: TensorMap, top: Int32, head: Int32, matrix: Int32, barrier: Int32
) -> None:
    for half in range(2):
        tile = matrix + half * TILE_BYTES
        tma_load(tensor, (top, head, half * SIDE), tile, ptx.mbarrier(barrier))


def snapshot_coords(call: Call, job: Job, chunk: Int32) -> list[tuple[Int32, Int32, int]]:
    """Past the last slot TMA stores nothing, and loads zeros."""
    task, sizes = job.task, call.sizes
    by_token = select(
        (task.place | chunk) == 0, sizes.slots, task.chunk_index + chunk - task.sequence
    )
    first = select(sizes.skips_zeros != 0, by_token, task.chunk_index + chunk) * DIM
    return [(first + row, job.head, column) for row in (0, SIDE) for column in (0, SIDE)]


def _request_gains(call: Call, job: Job, chunk: Int32, stage: Stage, tile_bytes: int) -> None:
    ptx.arrive_expect_tx(ptx.mbarrier(stage.full), Int32(tile_bytes + smem.GAINS_BYTES))
    gains = call.at.gains + flat_chunk_index(call, job, chunk) * smem.GAINS_PITCH
    ptx.cp_async_bulk(stage.gains, gains, smem.GAINS_BYTES, stage.full)


@cute.jit
def request_forward(
    call: Call, maps: TensorMaps, thread: ThreadCoords, job: Job, chunk: Int32, iteration: Int32
) -> None:
    if is_tma_warp(thread) & (tokens_from(job, chunk) > 0):
        stage, top = smem.forward_stage(thread, iteration), top_of(job, chunk)
        _request_gains(call, job, chunk, stage, smem.FORWARD_STAGE_BYTES)
        _tma_load_rows(maps.k, top, job.key_head, stage.keys, stage.full)
        _tma_load_rows(maps.v, top, job.value_head, stage.values, stage.full)
        tma_load(maps.triangles, (top, job.head, 0), stage.inverse, ptx.mbarrier(stage.full))


@cute.jit
def request_reverse(
    call: Call, maps: TensorMaps, thread: ThreadCoords, job: Job, chunk: Int32, iteration: Int32
) -> None:
    if is_tma_warp(thread) & (chunk >= 0):
        stage, top = smem.reverse_stage(thread, iteration), top_of(job, chunk)
        _request_gains(call, job, chunk, stage, smem.REVERSE_STAGE_BYTES)
        _tma_load_rows(maps.k, top, job.key_head, stage.keys, stage.full)
        _tma_load_rows(maps.d_output, top, job.head, stage.values, stage.full)
        _tma_load_rows(maps.triangles, top, job.head, stage.inverse, stage.full)
        _tma_load_rows(maps.q, top, job.key_head, stage.queries, stage.full)


def _request_factors(call: Call, thread: ThreadCoords, job: Job, chunk: Int32) -> None:
    """The first threads copy a piece each, and wait for it before the next step's barrier."""
    offset = 16 * _tidx(rematerialize(thread))
    factors = call.at.factors + flat_chunk_index(call, job, chunk) * smem.FACTORS_BYTES
    is_wanted = (offset < smem.FACTORS_BYTES) & (chunk >= 0)
    ptx.cp_async(smem.factors(thread) + offset, factors + Int64(offset), is_wanted)


@cute.jit
def request_replay(
    call: Call, maps: TensorMaps, thread: ThreadCoords, job: Job, chunk: Int32
) -> None:
    """What the replay left. It has one stage, so the chunk before this one should wait in L2."""
    _request_factors(call, thread, job, chunk)
    if is_tma_warp(thread) & (chunk >= 0):
        barrier, is_whole = smem.replay_full(thread), tokens_from(job, chunk) >= CHUNK
        size = select(is_whole, Int32(smem.ROWS_BYTES), 0)
        ptx.arrive_expect_tx(ptx.mbarrier(barrier), size + smem.SNAPSHOT_BYTES)
        coords = snapshot_coords(call, job, chunk)
        for i in cutlass.range_constexpr(4):
            tile = smem.snapshot(thread) + i * TILE_BYTES
            tma_load(maps.snapshots, coords[i], tile, ptx.mbarrier(barrier))
        if is_whole:  # else another block may be writing the rest
            top = top_of(job, chunk)
            _tma_load_rows(maps.corrections, top, job.head, smem.corrections(thread), barrier)
    if (thread.warp_group == 0) & (thread.warp == 1) & (chunk > 0):
        earlier = snapshot_coords(call, job, chunk - 1)
        for i in cutlass.range_constexpr(4):
            tma_prefetch(maps.snapshots, earlier[i])
        for half in cutlass.range_constexpr(2):
            tma_prefetch(maps.corrections, (top_of(job, chunk - 1), job.head, half * SIDE))


def load_is_split(call: Call, job: Job, chunk: Int32) -> Int32:
    """Load it a chunk ahead, and test it with `is_set`."""
    return ptx.load_global(call.at.is_split + 4 * flat_chunk_index(call, job, chunk), Int32)[0]


def _own_pieces(thread: ThreadCoords) -> tuple[Int32, list[Int32]]:
    """A thread's row of a tile, and its two pieces of that row."""
    tidx = _tidx(thread)
    return tidx >> 2, [2 * (tidx & 3) + i for i in range(2)]


@cute.jit
def zero_rows_past(thread: ThreadCoords, first_tile: Int32, size: Constexpr, tokens: Int32) -> None:
    """They are another sequence's, and a NaN among them would spread as 0 * NaN."""
    row, pieces = _own_pieces(thread)
    for tile in cutlass.range(first_tile, first_tile + size, TILE_BYTES, unroll=1):
        for i in cutlass.range_constexpr(2):
            ptx.store_shared(tile + swizzled_offset(row, pieces[i]), [Int32(0)] * 4, row >= tokens)


def _unpack_triangle(thread: ThreadCoords, tile: Int32, low: Int32) -> None:
    row, pieces = _own_pieces(thread)
    for piece in pieces:
        offset = swizzled_offset(row, piece)
        words = ptx.load_shared(tile + offset, Int32, 4)
        shifts = [cutlass.max(16 * (8 * piece + 2 * i + 1 - row), Int32(0)) for i in range(4)]
        masks = [asm("shr.u32 $0, $1, $2;", [Int32], Int32(-1), Int32(x))[0] for x in shifts]
        pairs = list(zip(words, masks, strict=True))
        ptx.store_shared(tile + offset, [x & mask for x, mask in pairs])
        ptx.store_shared(low + offset, [x & (mask ^ -1) for x, mask in pairs])


def _rescale_rows(thread: ThreadCoords, matrix: Int32, factors: Int64, gains: list[Int32]) -> None:
    """Move most of an extreme factor from these gains into the rows."""
    row, pieces = _own_pieces(thread)
    power = power_of_two(ptx.load_global(factors + Int64(4 * row), Float32)[0])
    (both,) = pack([power, power], cutlass.Float16)
    for address in (matrix + i + swizzled_offset(row, x) for i in (0, TILE_BYTES) for x in pieces):
        words = ptx.load_shared(address, Int32, 4)
        words = [asm("mul.f16x2 $0, $1, $2;", [Int32], x, both)[0] for x in words]
        ptx.store_shared(address, words)
    scaled = [ptx.load_shared(gain + 4 * row, Float32)[0] / power for gain in gains]
    cute.arch.sync_warp()
    for gain, value in zip(gains, scaled, strict=True):
        ptx.store_shared(gain + 4 * row, [value], only_if=pieces[0] == 0)


def unpack_split_chunk(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    job: Job,
    chunk: Int32,
    stage: Stage,
    reverse: bool,
) -> None:
    cute.arch.sync_threads()  # the last chunk may have been reading its low parts
    triangles = [stage.inverse, stage.scores] if reverse else [stage.inverse]
    for tile, low in zip(triangles, smem.low_triangles(thread), strict=False):
        _unpack_triangle(thread, tile, low)
    if variant.rescales_rows:
        factors = call.at.factors + flat_chunk_index(call, job, chunk) * smem.FACTORS_BYTES
        gains = [stage.gains + smem.KEY_GAIN, stage.gains + smem.CARRY_GAIN]
        _rescale_rows(thread, stage.keys, factors + smem.KEY_FACTOR, gains)
        if reverse:
            gains = [stage.gains + smem.QUERY_GAIN]
            _rescale_rows(thread, stage.queries, factors + smem.QUERY_FACTOR, gains)
    smem.fence_and_sync()


def _piece(
    thread: ThreadCoords, matrix: Int32, window: Window, first: Int32
) -> tuple[Int32, Int64, Boolean]:
    """A thread's addresses in smem and global memory, and whether the sequence has their row."""
    row = first + 2 * (WARPS * thread.warp_group + thread.warp) + (thread.lane >> 4)
    tile = matrix + ((thread.lane >> 3) & 1) * TILE_BYTES
    offset = (Int64(window.top + row) * window.heads + window.head) * (2 * DIM)
    address = window.tensor + offset + Int64(16 * (thread.lane & 15))
    return tile + swizzled_offset(row, thread.lane & 7), address, row < window.tokens


def _store_piece(
    thread: ThreadCoords, matrix: Int32, window: Window, first: Int32, sums: Any
) -> None:
    source, target, is_owned = _piece(rematerialize(thread), matrix, window, first)
    words = ptx.load_shared(source, Int32, 4)
    if sums is not None:
        olds = unpack(ptx.load_global_or_zero(target, is_owned), sums)
        words = pack([x + y for x, y in zip(olds, unpack(words, sums), strict=True)], sums)
    ptx.store_global(target, words, only_if=is_owned)


@cute.jit
def store_rows(
    thread: ThreadCoords, matrix: Int32, window: Window, tensor: TensorMap, sums: Constexpr = None
) -> None:
    """Store them, or add them if `sums` is their type and `tensor` a map that adds."""
    if window.tokens < CHUNK:
        for first in cutlass.range(0, window.tokens, _ROWS_AT_ONCE, unroll=1):
            _store_piece(thread, matrix, window, first, sums)
        smem.fence_and_sync()
    elif is_tma_warp(thread):
        for half in cutlass.range_constexpr(2):
            coord, tile = (window.top, window.head, half * SIDE), matrix + half * TILE_BYTES
            (tma_store if cutlass.const_expr(sums is None) else tma_reduce_add)(tensor, coord, tile)


@cute.jit
def wait_for_tma_stores(thread: ThreadCoords) -> None:
    """Until TMA has read all that it is to store. Other warps know it after the next barrier."""
    if is_tma_warp(thread):
        cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def load_rows_masked(thread: ThreadCoords, matrix: Int32, window: Window) -> None:
    """Rows past the end become zero."""
    for first in cutlass.range(0, CHUNK, _ROWS_AT_ONCE, unroll=1):
        target, source, is_owned = _piece(rematerialize(thread), matrix, window, first)
        ptx.store_shared(target, ptx.load_global_or_zero(source, is_owned))
