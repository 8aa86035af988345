"""The backward's scan forwards: it finds a segment's map, or replays the states and u."""

import functools

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from gdn_ops._runtime.ptx_cute import ELEMENT_TYPES
from gdn_ops._runtime.tiles_cute import TILE_BYTES, store_tile
from gdn_ops.chunk.hopper.backward import shared_cute as shared
from gdn_ops.chunk.hopper.backward import stages_cute as stages
from gdn_ops.chunk.hopper.backward.rows_cute import send_rows, window_of
from gdn_ops.chunk.hopper.backward.shared_cute import FORWARD_STAGES, TensorMaps
from gdn_ops.chunk.hopper.backward.steps_cute import Step
from gdn_ops.chunk.hopper.backward.tasks_cute import Job, tokens_from, top_of
from gdn_ops.chunk.hopper.backward.variant import Call, Variant
from gdn_ops.chunk.hopper.shared_cute import Seat, afresh
from gdn_ops.chunk.hopper.tasks_cute import chunks_of
from gdn_ops.chunk.hopper.variant import CHUNK


@cute.jit
def _hand_over(call: Call, maps: TensorMaps, seat: Seat, job: Job, chunk: Int32) -> None:
    """Past this barrier the chunk before is done with, and this one's results can leave."""
    stores = (seat.group == 1) & (seat.warp == 0)
    if stores:
        cute.arch.cp_async_bulk_wait_group(0, read=True)
    shared.hand_over()
    stages.request_forward(call, maps, seat, job, chunk + FORWARD_STAGES - 1)
    if ~job.is_silent:
        if stores:
            corners = stages.snapshot_corners(job, chunk)
            for i in cutlass.range_constexpr(4):
                tile = shared.leaving_snapshot(seat, chunk) + i * TILE_BYTES
                store_tile(maps.new_snapshots, corners[i], tile)
        rows = (top_of(job, chunk), tokens_from(job, chunk), job.head, call.sizes.value_heads)
        corrections = shared.forward_stage(seat, chunk).values
        send_rows(seat, corrections, window_of(call.at.d_v, *rows), by_block=True)


def _step(
    variant: Variant, call: Call, maps: TensorMaps, seat: Seat, job: Job, chunk: Int32, parts: int
) -> Step:
    seat = afresh(seat)
    stage = shared.forward_stage(seat, chunk)
    if parts > 1:
        stages.unpack_split_chunk(variant, call, seat, job, chunk, stage, reverse=False)
    return Step(
        seat,
        stage,
        ELEMENT_TYPES[variant.dtype],
        parts,
        job.is_silent,
        snapshot=shared.leaving_snapshot(seat, chunk),
        results=stage.values,
        hand_over=functools.partial(_hand_over, call, maps, seat, job, chunk),
    )


@cute.jit
def begin_forwards(call: Call, maps: TensorMaps, seat: Seat, job: Job) -> None:
    for chunk in cutlass.range(FORWARD_STAGES - 1, unroll=1):
        stages.request_forward(call, maps, seat, job, chunk)


@cute.jit
def scan_forwards(
    variant: Constexpr, call: Call, maps: TensorMaps, seat: Seat, job: Job, state: cute.Tensor
) -> None:
    chunks, kinds = chunks_of(job.task.tokens), Int32(0)
    if chunks > 0:
        kinds = stages.load_kinds(call, seat, job, Int32(0))
    for chunk in cutlass.range(chunks, unroll=1):
        is_split, stage = stages.is_split_chunk(kinds), shared.forward_stage(seat, chunk)
        kinds = stages.load_kinds(call, afresh(seat), job, cutlass.min(chunk + 1, chunks - 1))
        shared.wait_for(stage.loaded, stage.phase)
        if tokens_from(job, chunk) < CHUNK:
            size = shared.FORWARD_STAGE_BYTES
            stages.zero_rows_past(afresh(seat), stage.keys, size, tokens_from(job, chunk))
            shared.hand_over()
        if is_split:
            _step(variant, call, maps, seat, job, chunk, 2).forwards(state)
        else:
            _step(variant, call, maps, seat, job, chunk, 1).forwards(state)
    cute.arch.cp_async_bulk_wait_group(0, read=True)
