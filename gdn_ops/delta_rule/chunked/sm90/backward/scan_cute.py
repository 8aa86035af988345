"""The scans of all three passes. A warp group holds 64 columns of the state or of its gradient.

Forwards, a scan finds a segment's map, or replays the states and u. Backwards, it carries the
state's gradient, and in the last pass takes the other gradients on its way.

The formulas are those of `steps_triton`. As there, everything is held transposed, so that the state
and all that derives from it is an A operand in registers.
"""

import dataclasses
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import (
    load_at_columns,
    matrix_address,
    times,
    transposed_matrix_address,
)
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, WARP, Parts, pack, select, split, unpack
from gdn_ops._device.cute.threads import ThreadCoords, rematerialize
from gdn_ops._device.cute.tiles import (
    TILE_BYTES,
    assign,
    elements,
    make_accumulator,
    wgmma,
)
from gdn_ops.delta_rule.chunked.sm90.backward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.backward.copy_cute import (
    d_v_window,
    load_rows_masked,
    load_split_chunks,
    store_rows_masked,
    tokens_from,
    unpack_split_chunk,
    zero_rows_past,
)
from gdn_ops.delta_rule.chunked.sm90.backward.gradients_cute import chunk_gradients
from gdn_ops.delta_rule.chunked.sm90.backward.jobs_cute import Job
from gdn_ops.delta_rule.chunked.sm90.backward.smem_cute import Stage
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import chunks_of
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM


@dataclasses.dataclass(frozen=True)
class Step:
    """Plain Python that unrolls as it is traced."""

    thread: ThreadCoords
    stage: Stage
    dtype: Any
    parts: int  # of each operand: 2 in a split chunk
    is_state_only: Boolean
    snapshot: Int32  # where the state goes as it comes in, unless the step is state-only
    results: Int32  # and where u or dv goes
    staged: Int32  # the barrier that tells when both are there

    def forwards(self, state: cute.Tensor) -> None:
        values, gains = unpack(self._values(), self.dtype), self._gains(smem.KEY_GAIN)
        k_state = self._mma_k_state(state)
        self._snapshot_and_decay(state)
        warpgroup.wait_group(0)

        known = zip(values, elements(k_state), gains, strict=True)
        residual = self._split([value - x * gain for value, x, gain in known])
        corrections = self._mma_triangle(residual, 0, transposed=True)
        gains = self._gains(smem.CARRY_GAIN)
        warpgroup.wait_group(0)
        self._finish(state, corrections, gains)

    def backwards(self, d_state: cute.Tensor) -> None:
        # Loads come first: while MMAs run, one takes over 100 cycles.
        d_outputs, query_gains = self._values(), self._gains(smem.QUERY_GAIN)
        carry_gains = self._gains(smem.CARRY_GAIN)
        k_state = self._mma_k_state(d_state)
        direct = self._mma_triangle([d_outputs], 1, transposed=False)
        self._snapshot_and_decay(d_state)
        read = times(unpack(d_outputs, self.dtype), query_gains)
        self._mma_update(d_state, read, self.stage.queries)
        warpgroup.wait_group(1)

        paths = zip(elements(direct), elements(k_state), carry_gains, strict=True)
        d_corrections = self._split([first + x * gain for first, x, gain in paths])
        d_values = self._mma_triangle(d_corrections, 0, transposed=False)
        gains = [-gain for gain in self._gains(smem.KEY_GAIN)]
        warpgroup.wait_group(0)
        if self.parts > 1:
            smem.fence_and_sync()  # dv takes the room of the low parts
        self._finish(d_state, d_values, gains)

    def _mma_k_state(self, state: cute.Tensor) -> cute.Tensor:
        """Issue k S."""
        k_state, operands = make_accumulator(), self._split(elements(state))
        warpgroup.fence()
        for part, a in enumerate(operands):
            wgmma(k_state, a, self.stage.keys, self.dtype, columns=DIM, accumulate=part > 0)
        warpgroup.commit_group()
        if self.parts > 1:  # which leave no registers for anything else
            warpgroup.wait_group(0)
        return k_state

    def _snapshot_and_decay(self, state: cute.Tensor) -> None:
        half = self.snapshot + self.thread.warp_group * smem.ROWS_BYTES
        for step in range(DIM // 16):
            words = pack(elements(state, 8 * step, 8), self.dtype)
            address = matrix_address(self.thread, half, step)
            ptx.stmatrix(address, words, only_if=~self.is_state_only)
        gain = ptx.load_shared(self.stage.gains + smem.STATE_GAIN, Float32)[0]
        assign(state, [ptx.volatile_mul(x, gain) for x in elements(state)])

    def _mma_triangle(self, parts: Parts, which: int, transposed: bool) -> cute.Tensor:
        """Issue an MMA with the inverse (0) or the scores (1)."""
        acc = make_accumulator()
        tiles = [self.stage.inverse + which * TILE_BYTES, smem.low_triangles(self.thread)[which]]
        pairs = [(i, j) for i, j in ptx.part_pairs(self.parts) if i < len(parts)]
        warpgroup.fence()
        for count, (i, j) in enumerate(pairs):
            flipped = transposed != (j == 1)
            wgmma(acc, parts[i], tiles[j], self.dtype, transposed=flipped, accumulate=count > 0)
        warpgroup.commit_group()
        return acc

    def _mma_update(self, state: cute.Tensor, entries: list[Float32], rows: Int32) -> None:
        operands = self._split(entries)
        warpgroup.fence()
        for a in operands:
            wgmma(state, a, rows, self.dtype, columns=DIM, transposed=False, accumulate=True)
        warpgroup.commit_group()

    def _finish(self, state: cute.Tensor, results: cute.Tensor, gains: list[Float32]) -> None:
        self._mma_update(state, times(elements(results), gains), self.stage.keys)
        for block in range(4):
            address = transposed_matrix_address(self.thread, self._half_of(self.results), block)
            words = pack(elements(results, 8 * block, 8), self.dtype)
            ptx.stmatrix(address, words, transposed=True, only_if=~self.is_state_only)
        smem.fence_and_arrive(self.staged)
        warpgroup.wait_group(0)

    def _split(self, entries: list[Float32]) -> Parts:
        return split(entries, self.dtype, self.parts)

    def _half_of(self, rows: Int32) -> Int32:
        return rows + self.thread.warp_group * TILE_BYTES

    def _values(self) -> list[Int32]:
        half = self._half_of(self.stage.values)
        addresses = [transposed_matrix_address(self.thread, half, block) for block in range(4)]
        return [word for address in addresses for word in ptx.ldmatrix(address, transposed=True)]

    def _gains(self, vector: int) -> list[Float32]:
        return load_at_columns(self.thread, self.stage.gains + vector)


def _step(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    job: Job,
    chunk: Int32,
    iteration: Int32,
    parts: int,
    reverse: bool,
) -> Step:
    thread = rematerialize(thread)
    if reverse:
        stage = smem.reverse_stage(thread, iteration, job.is_state_only)
        results = smem.d_snapshot(thread), smem.d_values(thread), smem.d_values_staged(thread)
    else:
        stage = smem.forward_stage(thread, iteration)
        results = (
            smem.leaving_snapshot(thread, iteration),
            smem.leaving_corrections(thread, iteration),
            smem.staged(thread, thread.warp_group, iteration),
        )
    if parts > 1:
        unpack_split_chunk(variant, call, thread, job, chunk, stage, reverse)
    return Step(thread, stage, ELEMENT_TYPES[variant.dtype], parts, job.is_state_only, *results)


@cute.jit
def scan_forwards(
    variant: Constexpr, call: Call, thread: ThreadCoords, job: Job, state: cute.Tensor
) -> None:
    """It is its block's only job."""
    chunks, splits = chunks_of(job.task.tokens), Int32(0)
    for chunk in cutlass.range(chunks, unroll=1):
        if chunk & (WARP - 1) == 0:
            splits = load_split_chunks(call, job, chunk + rematerialize(thread).lane)
        is_split, stage = ptx.is_set(splits & 1), smem.forward_stage(thread, chunk)
        splits >>= 1
        smem.wait_for(stage.full, stage.phase)
        # A state-only job stages nothing, and waits for the phase before the first.
        lap = select(job.is_state_only, Int32(0), chunk >> 1)
        smem.wait_for(smem.drained(thread, thread.warp_group, chunk), (lap & 1) ^ 1)
        if tokens_from(job, chunk) < CHUNK:
            size = smem.FORWARD_STAGE_BYTES
            zero_rows_past(rematerialize(thread), stage.keys, size, tokens_from(job, chunk))
            smem.fence_and_sync()
        if is_split:
            _step(variant, call, thread, job, chunk, chunk, 2, False).forwards(state)
        else:
            _step(variant, call, thread, job, chunk, chunk, 1, False).forwards(state)
        smem.arrive(stage.empty)
    last = chunks - 1
    if (job.task.tokens % CHUNK != 0) & ~job.is_state_only:
        corrections = smem.leaving_corrections(thread, last)
        store_rows_masked(thread, corrections, d_v_window(call, job, last))


def _mask_last_chunk(
    call: Call, thread: ThreadCoords, job: Job, chunk: Int32, stage: Stage
) -> None:
    """No state-only job reads u, which has yet to be written."""
    tokens = tokens_from(job, chunk)
    zero_rows_past(thread, stage.keys, smem.REVERSE_STAGE_BYTES, tokens)
    window = d_v_window(call, job, chunk)
    window = window._replace(tokens=select(job.is_state_only, Int32(0), tokens))
    load_rows_masked(thread, smem.corrections(thread), window)
    smem.fence_and_sync()


@cute.jit
def scan_backwards(
    variant: Constexpr,
    call: Call,
    thread: ThreadCoords,
    job: Job,
    first_iteration: Int32,
    d_state: cute.Tensor,
) -> None:
    chunks, splits = chunks_of(job.task.tokens), Int32(0)
    for step in cutlass.range(chunks, unroll=1):
        chunk, iteration = chunks - 1 - step, first_iteration + step
        if step & (WARP - 1) == 0:
            splits = load_split_chunks(call, job, chunk - rematerialize(thread).lane)
        is_split = ptx.is_set(splits & 1)
        stage = smem.reverse_stage(thread, iteration, job.is_state_only)
        splits >>= 1
        smem.wait_for(stage.full, stage.phase)
        if tokens_from(job, chunk) < CHUNK:
            _mask_last_chunk(call, rematerialize(thread), job, chunk, stage)
        if is_split:
            _step(variant, call, thread, job, chunk, iteration, 2, True).backwards(d_state)
        else:
            _step(variant, call, thread, job, chunk, iteration, 1, True).backwards(d_state)
        if job.is_state_only:
            smem.arrive(stage.empty)
        else:
            chunk_gradients(variant, call, thread, job, chunk, iteration, is_split)
