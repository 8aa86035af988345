"""The scans of all three passes. A warp group holds 64 columns of the state or of its gradient.

Forwards, a scan finds a segment's map, or replays the states and u. Backwards, it carries the
state's gradient, and in the last pass takes the other gradients on its way.

The formulas are those of `steps_triton`. As there, everything is held transposed, so that the state
and all that derives from it is an A operand in registers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute.fragments import load_columns, own_rows, own_transposed_rows, times
from gdn_ops._device.cute.ptx import (
    ELEMENT_TYPES,
    Parts,
    await_copies,
    is_set,
    load_matrices,
    load_shared,
    multiply_here,
    pack,
    part_pairs,
    select,
    split,
    store_matrices,
    unpack,
)
from gdn_ops._device.cute.threads import Seat, afresh
from gdn_ops._device.cute.tiles import (
    TILE_BYTES,
    assign,
    elements,
    new_product,
    start_product,
    store_tile,
)
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward.copy_cute import (
    Job,
    await_departure,
    d_v_window,
    fetch_rows,
    load_is_split,
    request_forward,
    request_replay,
    request_reverse,
    send_rows,
    snapshot_corners,
    tokens_from,
    unpack_split_chunk,
    zero_rows_past,
)
from gdn_ops.delta_rule.chunked.sm90.backward.gradients_cute import take_gradients
from gdn_ops.delta_rule.chunked.sm90.backward.shared_cute import (
    FORWARD_STAGES,
    REVERSE_STAGES,
    Stage,
    TensorMaps,
)
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.tasks_cute import chunks_of
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM

_AHEAD = FORWARD_STAGES - 1


@dataclasses.dataclass(frozen=True)
class Step:
    """Plain Python that unrolls as it is traced."""

    seat: Seat
    stage: Stage
    dtype: Any
    parts: int  # of each operand: 2 in a split chunk
    is_silent: Boolean
    snapshot: Int32  # where the state goes as it comes in, unless the step is silent
    results: Int32  # and where u or dv goes
    hand_over: Callable[[], None]  # called when both are there, under the last product

    def forwards(self, state: cute.Tensor) -> None:
        values, gains = unpack(self._values(), self.dtype), self._gains(shared.KEY_GAIN)
        recalled = self._recall(state)
        self._keep_and_decay(state)
        warpgroup.wait_group(0)

        known = zip(values, elements(recalled), gains, strict=True)
        residual = self._split([value - x * gain for value, x, gain in known])
        corrections = self._times_triangle(residual, 0, transposed=True)
        gains = self._gains(shared.CARRY_GAIN)
        warpgroup.wait_group(0)
        self._finish(state, corrections, gains)

    def backwards(self, d_state: cute.Tensor) -> None:
        # Loads come first: while products run, one takes over 100 cycles.
        d_outputs, query_gains = self._values(), self._gains(shared.QUERY_GAIN)
        carry_gains = self._gains(shared.CARRY_GAIN)
        recalled = self._recall(d_state)
        direct = self._times_triangle([d_outputs], 1, transposed=False)
        self._keep_and_decay(d_state)
        read = times(unpack(d_outputs, self.dtype), query_gains)
        self._start_update(d_state, read, self.stage.queries)
        warpgroup.wait_group(1)

        paths = zip(elements(direct), elements(recalled), carry_gains, strict=True)
        d_corrections = self._split([first + x * gain for first, x, gain in paths])
        d_values = self._times_triangle(d_corrections, 0, transposed=False)
        gains = [-gain for gain in self._gains(shared.KEY_GAIN)]
        warpgroup.wait_group(0)
        if self.parts > 1:
            shared.hand_over()  # dv takes the room of the low parts
        self._finish(d_state, d_values, gains)

    def _recall(self, state: cute.Tensor) -> cute.Tensor:
        """Start k S."""
        recalled, operands = new_product(), self._split(elements(state))
        warpgroup.fence()
        for part, left in enumerate(operands):
            start_product(recalled, left, self.stage.keys, self.dtype, columns=DIM, add=part > 0)
        warpgroup.commit_group()
        if self.parts > 1:  # which leave no registers for anything else
            warpgroup.wait_group(0)
        return recalled

    def _keep_and_decay(self, state: cute.Tensor) -> None:
        half = self.snapshot + self.seat.group * shared.ROWS_BYTES
        for step in range(DIM // 16):
            words = pack(elements(state, 8 * step, 8), self.dtype)
            store_matrices(own_rows(self.seat, half, step), words, only_if=~self.is_silent)
        gain = load_shared(self.stage.gains + shared.STATE_GAIN, Float32)[0]
        assign(state, [multiply_here(x, gain) for x in elements(state)])

    def _times_triangle(self, parts: Parts, which: int, transposed: bool) -> cute.Tensor:
        """Start a product with the inverse (0) or the scores (1)."""
        total = new_product()
        tiles = [self.stage.inverse + which * TILE_BYTES, shared.low_triangles(self.seat)[which]]
        pairs = [(i, j) for i, j in part_pairs(self.parts) if i < len(parts)]
        warpgroup.fence()
        for count, (i, j) in enumerate(pairs):
            flipped = transposed != (j == 1)
            start_product(total, parts[i], tiles[j], self.dtype, transposed=flipped, add=count > 0)
        warpgroup.commit_group()
        return total

    def _start_update(self, state: cute.Tensor, entries: list[Float32], rows: Int32) -> None:
        operands = self._split(entries)
        warpgroup.fence()
        for left in operands:
            start_product(state, left, rows, self.dtype, columns=DIM, transposed=False, add=True)
        warpgroup.commit_group()

    def _finish(self, state: cute.Tensor, results: cute.Tensor, gains: list[Float32]) -> None:
        self._start_update(state, times(elements(results), gains), self.stage.keys)
        for block in range(4):
            address = own_transposed_rows(self.seat, self._half_of(self.results), block)
            words = pack(elements(results, 8 * block, 8), self.dtype)
            store_matrices(address, words, transposed=True, only_if=~self.is_silent)
        self.hand_over()
        warpgroup.wait_group(0)

    def _split(self, entries: list[Float32]) -> Parts:
        return split(entries, self.dtype, self.parts)

    def _half_of(self, rows: Int32) -> Int32:
        return rows + self.seat.group * TILE_BYTES

    def _values(self) -> list[Int32]:
        half = self._half_of(self.stage.values)
        addresses = [own_transposed_rows(self.seat, half, block) for block in range(4)]
        return [word for address in addresses for word in load_matrices(address, transposed=True)]

    def _gains(self, vector: int) -> list[Float32]:
        return load_columns(self.seat, self.stage.gains + vector)


@cute.jit
def _sync_forwards(
    call: Call, maps: TensorMaps, seat: Seat, job: Job, chunk: Int32, turn: Int32
) -> None:
    """Past this barrier the chunk before is done with, and this one's results can leave."""
    await_departure(seat)
    shared.hand_over()
    request_forward(call, maps, seat, job, chunk + _AHEAD, turn + _AHEAD)
    if ~job.is_silent:
        if shared.is_mover(seat):
            corners = snapshot_corners(job, chunk)
            for i in cutlass.range_constexpr(4):
                tile = shared.leaving_snapshot(seat, turn) + i * TILE_BYTES
                store_tile(maps.new_snapshots, corners[i], tile)
        corrections = shared.forward_stage(seat, turn).values
        send_rows(seat, corrections, d_v_window(call, job, chunk), maps.d_v)


def _sync_backwards() -> None:
    """Past this barrier the chunk's factors are there too."""
    await_copies()
    shared.hand_over()


def _step(
    variant: Variant,
    call: Call,
    maps: TensorMaps,
    seat: Seat,
    job: Job,
    chunk: Int32,
    turn: Int32,
    parts: int,
    reverse: bool,
) -> Step:
    seat = afresh(seat)
    stage = (shared.reverse_stage if reverse else shared.forward_stage)(seat, turn)
    if parts > 1:
        unpack_split_chunk(variant, call, seat, job, chunk, stage, reverse)
    step = functools.partial(Step, seat, stage, ELEMENT_TYPES[variant.dtype], parts, job.is_silent)
    if reverse:
        return step(shared.d_snapshot(seat), shared.d_values(seat), _sync_backwards)
    sync = functools.partial(_sync_forwards, call, maps, seat, job, chunk, turn)
    return step(shared.leaving_snapshot(seat, turn), stage.values, sync)


@cute.jit
def begin_forwards(call: Call, maps: TensorMaps, seat: Seat, job: Job, first_turn: Int32) -> None:
    for chunk in cutlass.range(_AHEAD, unroll=1):
        request_forward(call, maps, seat, job, chunk, first_turn + chunk)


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
        flag = load_is_split(call, job, Int32(0))
    for chunk in cutlass.range(chunks, unroll=1):
        turn = first_turn + chunk
        is_split, stage = is_set(flag), shared.forward_stage(seat, turn)
        flag = load_is_split(call, job, cutlass.min(chunk + 1, chunks - 1))
        shared.wait_for(stage.loaded, stage.phase)
        if tokens_from(job, chunk) < CHUNK:
            size = shared.FORWARD_STAGE_BYTES
            zero_rows_past(afresh(seat), stage.keys, size, tokens_from(job, chunk))
            shared.hand_over()
        if is_split:
            _step(variant, call, maps, seat, job, chunk, turn, 2, False).forwards(state)
        else:
            _step(variant, call, maps, seat, job, chunk, turn, 1, False).forwards(state)
    await_departure(seat)


def _mend_last_chunk(call: Call, seat: Seat, job: Job, chunk: Int32, turn: Int32) -> None:
    """No silent job reads u, which has yet to be written."""
    tokens, size = tokens_from(job, chunk), shared.REVERSE_STAGE_BYTES
    zero_rows_past(seat, shared.reverse_stage(seat, turn).keys, size, tokens)
    window = d_v_window(call, job, chunk)._replace(tokens=select(job.is_silent, Int32(0), tokens))
    fetch_rows(seat, shared.corrections(seat), window)
    shared.hand_over()


@cute.jit
def begin_backwards(call: Call, maps: TensorMaps, seat: Seat, job: Job, first_turn: Int32) -> None:
    last = chunks_of(job.task.tokens) - 1
    for step in cutlass.range(REVERSE_STAGES, unroll=1):
        request_reverse(call, maps, seat, job, last - step, first_turn + step)
    request_replay(call, maps, seat, job, select(job.is_silent, Int32(-1), last))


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
        flag = load_is_split(call, job, chunks - 1)
    for step in cutlass.range(chunks, unroll=1):
        chunk, turn = chunks - 1 - step, first_turn + step
        is_split, stage = is_set(flag), shared.reverse_stage(seat, turn)
        flag = load_is_split(call, job, cutlass.max(chunk - 1, Int32(0)))
        shared.wait_for(stage.loaded, stage.phase)
        if tokens_from(job, chunk) < CHUNK:
            _mend_last_chunk(call, afresh(seat), job, chunk, turn)
        if is_split:
            _step(variant, call, maps, seat, job, chunk, turn, 2, True).backwards(d_state)
        else:
            _step(variant, call, maps, seat, job, chunk, turn, 1, True).backwards(d_state)
        if job.is_silent:
            shared.hand_over()
            request_reverse(call, maps, seat, job, chunk - REVERSE_STAGES, turn + REVERSE_STAGES)
        else:
            await_departure(seat)  # the last dq and dk left from the other stage
            request_reverse(call, maps, seat, job, select(step > 0, chunk - 1, -1), turn + 1)
            take_gradients(variant, call, maps, seat, job, chunk, turn, is_split, adds)
    cute.arch.cp_async_bulk_wait_group(0)  # so that the next head's sums come after these
