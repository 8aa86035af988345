"""The scan in reverse: it carries the state's gradient, and takes the others on its way."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from gdn_ops._device.cute.ptx import ELEMENT_TYPES, await_copies, is_set, select
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward import stages_cute as stages
from gdn_ops.delta_rule.chunked.sm90.backward.gradients_cute import take_gradients
from gdn_ops.delta_rule.chunked.sm90.backward.rows_cute import await_departure, fetch_rows
from gdn_ops.delta_rule.chunked.sm90.backward.shared_cute import REVERSE_STAGES, TensorMaps
from gdn_ops.delta_rule.chunked.sm90.backward.steps_cute import Step
from gdn_ops.delta_rule.chunked.sm90.backward.tasks_cute import Job, d_v_window, tokens_from
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import Seat, afresh
from gdn_ops.delta_rule.chunked.sm90.forward.tasks_cute import chunks_of
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK


def _hand_over() -> None:
    """Past this barrier the chunk's factors are there too."""
    await_copies()
    shared.hand_over()


def _step(
    variant: Variant, call: Call, seat: Seat, job: Job, chunk: Int32, turn: Int32, parts: int
) -> Step:
    seat = afresh(seat)
    stage = shared.reverse_stage(seat, turn)
    if parts > 1:
        stages.unpack_split_chunk(variant, call, seat, job, chunk, stage, reverse=True)
    return Step(
        seat,
        stage,
        ELEMENT_TYPES[variant.dtype],
        parts,
        job.is_silent,
        snapshot=shared.d_snapshot(seat),
        results=shared.d_values(seat),
        hand_over=_hand_over,
    )


def _mend_last_chunk(call: Call, seat: Seat, job: Job, chunk: Int32, turn: Int32) -> None:
    """No silent job reads u, which has yet to be written."""
    tokens, size = tokens_from(job, chunk), shared.REVERSE_STAGE_BYTES
    stages.zero_rows_past(seat, shared.reverse_stage(seat, turn).keys, size, tokens)
    window = d_v_window(call, job, chunk)._replace(tokens=select(job.is_silent, Int32(0), tokens))
    fetch_rows(seat, shared.corrections(seat), window)
    shared.hand_over()


@cute.jit
def begin_backwards(call: Call, maps: TensorMaps, seat: Seat, job: Job, first_turn: Int32) -> None:
    last = chunks_of(job.task.tokens) - 1
    for step in cutlass.range(REVERSE_STAGES, unroll=1):
        stages.request_reverse(call, maps, seat, job, last - step, first_turn + step)
    stages.request_replay(call, maps, seat, job, select(job.is_silent, Int32(-1), last))


@cute.jit
def scan_backwards(
    variant: Constexpr,
    call: Call,
    maps: TensorMaps,
    seat: Seat,
    job: Job,
    first_turn: Int32,
    adds: Boolean,
    d_state: cute.Tensor,
) -> None:
    """`adds` tells whether an earlier value head has begun dq and dk."""
    chunks, flag = chunks_of(job.task.tokens), Int32(0)
    if chunks > 0:
        flag = stages.load_is_split(call, job, chunks - 1)
    for step in cutlass.range(chunks, unroll=1):
        chunk, turn = chunks - 1 - step, first_turn + step
        is_split, stage = is_set(flag), shared.reverse_stage(seat, turn)
        flag = stages.load_is_split(call, job, cutlass.max(chunk - 1, Int32(0)))
        shared.wait_for(stage.loaded, stage.phase)
        if tokens_from(job, chunk) < CHUNK:
            _mend_last_chunk(call, afresh(seat), job, chunk, turn)
        if is_split:
            _step(variant, call, seat, job, chunk, turn, 2).backwards(d_state)
        else:
            _step(variant, call, seat, job, chunk, turn, 1).backwards(d_state)
        if job.is_silent:
            shared.hand_over()
            stages.request_reverse(
                call, maps, seat, job, chunk - REVERSE_STAGES, turn + REVERSE_STAGES
            )
        else:
            await_departure(seat)  # the last dq and dk left from the other stage
            stages.request_reverse(call, maps, seat, job, select(step > 0, chunk - 1, -1), turn + 1)
            take_gradients(variant, call, maps, seat, job, chunk, turn, is_split, adds)
    cute.arch.cp_async_bulk_wait_group(0)  # so that the next head's sums come after these
