"""The backward's scan forwards: it finds a segment's map, or replays the states and u."""

import functools

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from gdn_ops._device.cute.ptx import ELEMENT_TYPES, is_set
from gdn_ops._device.cute.tiles import TILE_BYTES, store_tile
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward import stages_cute as stages
from gdn_ops.delta_rule.chunked.sm90.backward.rows_cute import await_departure, send_rows
from gdn_ops.delta_rule.chunked.sm90.backward.shared_cute import FORWARD_STAGES, TensorMaps
from gdn_ops.delta_rule.chunked.sm90.backward.steps_cute import Step
from gdn_ops.delta_rule.chunked.sm90.backward.tasks_cute import Job, d_v_window, tokens_from
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import Seat, afresh
from gdn_ops.delta_rule.chunked.sm90.forward.tasks_cute import chunks_of
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK

_AHEAD = FORWARD_STAGES - 1


@cute.jit
def _hand_over(
    call: Call, maps: TensorMaps, seat: Seat, job: Job, chunk: Int32, turn: Int32
) -> None:
    """Past this barrier the chunk before is done with, and this one's results can leave."""
    await_departure(seat)
    shared.hand_over()
    stages.request_forward(call, maps, seat, job, chunk + _AHEAD, turn + _AHEAD)
    if ~job.is_silent:
        if shared.is_mover(seat):
            corners = stages.snapshot_corners(job, chunk)
            for i in cutlass.range_constexpr(4):
                tile = shared.leaving_snapshot(seat, turn) + i * TILE_BYTES
                store_tile(maps.new_snapshots, corners[i], tile)
        corrections = shared.forward_stage(seat, turn).values
        send_rows(seat, corrections, d_v_window(call, job, chunk), maps.d_v)


def _step(
    variant: Variant,
    call: Call,
    maps: TensorMaps,
    seat: Seat,
    job: Job,
    chunk: Int32,
    turn: Int32,
    parts: int,
) -> Step:
    seat = afresh(seat)
    stage = shared.forward_stage(seat, turn)
    if parts > 1:
        stages.unpack_split_chunk(variant, call, seat, job, chunk, stage, reverse=False)
    return Step(
        seat,
        stage,
        ELEMENT_TYPES[variant.dtype],
        parts,
        job.is_silent,
        snapshot=shared.leaving_snapshot(seat, turn),
        results=stage.values,
        hand_over=functools.partial(_hand_over, call, maps, seat, job, chunk, turn),
    )


@cute.jit
def begin_forwards(call: Call, maps: TensorMaps, seat: Seat, job: Job, first_turn: Int32) -> None:
    for chunk in cutlass.range(_AHEAD, unroll=1):
        stages.request_forward(call, maps, seat, job, chunk, first_turn + chunk)


@cute.jit
def scan_forwards(
    variant: Constexpr,
    call: Call,
    maps: TensorMaps,
    seat: Seat,
    job: Job,
    first_turn: Int32,
    state: cute.Tensor,
) -> None:
    chunks, flag = chunks_of(job.task.tokens), Int32(0)
    if chunks > 0:
        flag = stages.load_is_split(call, job, Int32(0))
    for chunk in cutlass.range(chunks, unroll=1):
        turn = first_turn + chunk
        is_split, stage = is_set(flag), shared.forward_stage(seat, turn)
        flag = stages.load_is_split(call, job, cutlass.min(chunk + 1, chunks - 1))
        shared.wait_for(stage.loaded, stage.phase)
        if tokens_from(job, chunk) < CHUNK:
            size = shared.FORWARD_STAGE_BYTES
            stages.zero_rows_past(afresh(seat), stage.keys, size, tokens_from(job, chunk))
            shared.hand_over()
        if is_split:
            _step(variant, call, maps, seat, job, chunk, turn, 2).forwards(state)
        else:
            _step(variant, call, maps, seat, job, chunk, turn, 1).forwards(state)
    await_departure(seat)
