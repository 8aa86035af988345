"""The scan's TMA, which two of a producer's warps drive for the producer's own chunks.

A consumer leaves its output in the place of v. The producer stores it two iterations later, when
it needs those tiles for the next v, and so perhaps in another task.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import (
    SIDE,
    TILE_BYTES,
    TensorMap,
    tma_load,
    tma_prefetch,
    tma_store,
)
from gdn_ops.delta_rule.chunked.sm90.forward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import TensorMaps
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK

KEYS_WARP, VALUES_WARP = 1, 2


class Job(NamedTuple):
    """What a producer needs of a leg and a slab."""

    start: Int32
    end: Int32
    state_only: Int32  # chunks
    head: Int32
    key_head: Int32
    value_head: Int32  # past the last one for a task whose v is zero, which TMA then supplies
    column: Int32  # the slab's first
    halves: Int32


def _load_rows(rows: TensorMap, top: Int32, head: Int32, to: Int32, barrier: cute.Pointer) -> None:
    for half in range(2):
        tma_load(rows, (top, head, half * SIDE), to + half * TILE_BYTES, barrier)


@cute.jit
def request_qk(
    maps: TensorMaps, thread: ThreadCoords, job: Job, chunk: Int32, iteration: Int32
) -> None:
    """If the leg has that chunk."""
    top, has_output = job.start + chunk * CHUNK, chunk >= job.state_only
    if (thread.warp == KEYS_WARP) & (top < job.end):
        barrier, tiles = smem.qk_full(thread, iteration), select(has_output, Int32(4), 2)
        ptx.arrive_expect_tx(barrier, tiles * TILE_BYTES)
        _load_rows(maps.k, top, job.key_head, smem.keys(thread, iteration), barrier)
        if has_output:
            _load_rows(maps.q, top, job.key_head, smem.queries(thread, iteration), barrier)


@cute.jit
def prefetch_values(maps: TensorMaps, thread: ThreadCoords, job: Job, chunk: Int32) -> None:
    """Their tiles come free only shortly before they are needed, so they wait in L2."""
    if thread.warp == KEYS_WARP:
        for half in cutlass.range_constexpr(2):
            if (job.halves >> half) & 1 != 0:
                coord = (job.start + chunk * CHUNK, job.value_head, job.column + half * SIDE)
                tma_prefetch(maps.v, coord)


@cute.jit
def request_values(
    maps: TensorMaps, thread: ThreadCoords, job: Job, chunk: Int32, iteration: Int32
) -> None:
    """After `store_output`, and before the warp arrives at the chunk's full barrier."""
    if thread.warp == VALUES_WARP:
        top, barrier = job.start + chunk * CHUNK, smem.chunk_full(thread, iteration)
        is_stored = (chunk >= job.state_only) & (job.end - top >= CHUNK)
        place = [top, job.value_head, job.column, select(is_stored, job.halves, 0)]
        ptx.store_shared(smem.output_place(thread), place)
        ptx.expect_tx(barrier, ((job.halves + 1) >> 1) * TILE_BYTES)
        cute.arch.cp_async_bulk_wait_group(0, read=True)  # an output may still be leaving the tiles
        for half in cutlass.range_constexpr(2):
            if (job.halves >> half) & 1 != 0:
                coord = (top, job.value_head, job.column + half * SIDE)
                tma_load(maps.v, coord, smem.values(thread, iteration, half), barrier)


def note_no_output(thread: ThreadCoords) -> None:
    ptx.store_shared(smem.output_place(thread), [Int32(0)] * 4, only_if=thread.warp == VALUES_WARP)
    cute.arch.sync_warp()


@cute.jit
def store_output(maps: TensorMaps, thread: ThreadCoords, iteration: Int32) -> None:
    """That of the producer's latest chunk, which the consumers must have finished."""
    if thread.warp == VALUES_WARP:
        place = ptx.load_shared(smem.output_place(thread), Int32, 4)
        ptx.fence_proxy_async()  # for the consumers too, whose accesses the barrier has ordered
        top, head, column, halves = [ptx.uniform(x) for x in place]
        for half in cutlass.range_constexpr(2):
            if (halves >> half) & 1 != 0:
                coord = (top, head, column + half * SIDE)
                tma_store(maps.output, coord, smem.values(thread, iteration, half))
