"""A consumer warp group's mainloop: 64 packed rows against the block's keys.

As in FlashAttention-3, an iteration's softmax runs under the PV MMA of the one before, and two
consumers ping-pong at the tensor cores, so that the softmax also runs under the other's MMAs.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, pack
from gdn_ops._device.cute.threads import (
    ThreadCoords,
    pingpong_arrive,
    pingpong_wait,
    sync_warp_group,
)
from gdn_ops._device.cute.tiles import assign, elements, make_accumulator, wgmma
from gdn_ops.attention.sm90 import smem_cute as smem
from gdn_ops.attention.sm90.epilogue_cute import epilogue, packed_row, request_rows
from gdn_ops.attention.sm90.scheduler_cute import WorkTile, quotient
from gdn_ops.attention.sm90.smem_cute import KEYS, VALUES, Stage
from gdn_ops.attention.sm90.softmax_cute import (
    HALVES,
    Softmax,
    finalize,
    mask,
    new_softmax,
    online_softmax,
    rescale_output,
    rescale_output_if_needed,
)
from gdn_ops.attention.sm90.variant import Call, Variant


class Registers(NamedTuple):
    output: cute.Tensor
    probs: cute.Tensor  # the latest iteration's P, rounded and packed in words
    softmax: Softmax


def _pingpong_wait(variant: Variant, thread: ThreadCoords) -> None:
    if variant.consumers > 1:
        pingpong_wait(thread)


def _pingpong_arrive(variant: Variant, thread: ThreadCoords) -> None:
    if variant.consumers > 1:
        pingpong_arrive(thread)


def _wait_full(variant: Variant, thread: ThreadCoords, kind: int, iteration: Int32 | int) -> Stage:
    stage = smem.stage_of(variant, thread, kind, iteration)
    cute.arch.mbarrier_wait(stage.full, stage.phase)
    return stage


def _tile_shape(variant: Variant) -> dict[str, Any]:
    return {"rows": variant.keys, "columns": variant.columns}


def _mma_qk(variant: Variant, thread: ThreadCoords, keys: Stage) -> cute.Tensor:
    scores, dtype = make_accumulator(variant.keys), ELEMENT_TYPES[variant.dtype]
    queries = smem.own_tile(variant, thread)
    warpgroup.fence()
    wgmma(scores, queries, keys.tile, dtype, **_tile_shape(variant), k_steps=variant.dim // 16)
    warpgroup.commit_group()
    return scores


def _mma_pv(variant: Variant, registers: Registers, values: Stage) -> None:
    dtype, shape = ELEMENT_TYPES[variant.dtype], _tile_shape(variant)
    probs = elements(registers.probs)
    warpgroup.fence()
    wgmma(registers.output, probs, values.tile, dtype, **shape, transposed=False, accumulate=True)
    warpgroup.commit_group()


def _mask(
    variant: Variant,
    thread: ThreadCoords,
    work: WorkTile,
    iteration: Int32 | int,
    scores: cute.Tensor,
) -> None:
    first = (work.last_key_tile - iteration) * variant.keys + 2 * (thread.lane & 3)
    tokens = (quotient(packed_row(variant, thread, work, half), variant.group) for half in HALVES)
    mask(scores, [cutlass.min(token + work.reach, work.length) - first for token in tokens])


def _pack_probs(variant: Variant, registers: Registers, scores: cute.Tensor) -> None:
    assign(registers.probs, pack(elements(scores), ELEMENT_TYPES[variant.dtype]))


def _first_iteration(
    variant: Variant, call: Call, thread: ThreadCoords, work: WorkTile, registers: Registers
) -> None:
    keys = _wait_full(variant, thread, KEYS, 0)
    scores = _mma_qk(variant, thread, keys)
    warpgroup.wait_group(0)
    ptx.arrive_as_warp(keys.empty)
    _mask(variant, thread, work, 0, scores)
    online_softmax(registers.softmax, scores, call.scale)
    _pack_probs(variant, registers, scores)


def _iteration(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    work: WorkTile,
    registers: Registers,
    iteration: Int32,
    is_masked: bool,
) -> None:
    keys = _wait_full(variant, thread, KEYS, iteration)
    _pingpong_wait(variant, thread)
    scores = _mma_qk(variant, thread, keys)
    values = _wait_full(variant, thread, VALUES, iteration - 1)
    _mma_pv(variant, registers, values)
    _pingpong_arrive(variant, thread)
    warpgroup.wait_group(1)
    ptx.arrive_as_warp(keys.empty)
    if is_masked:
        _mask(variant, thread, work, iteration, scores)
    online_softmax(registers.softmax, scores, call.scale)
    warpgroup.wait_group(0)
    ptx.arrive_as_warp(values.empty)
    _pack_probs(variant, registers, scores)
    rescale = rescale_output_if_needed if variant.columns == 256 else rescale_output
    rescale(registers.softmax, registers.output)


@cute.jit
def run_consumer(variant: Constexpr, call: Call, thread: ThreadCoords, work: WorkTile) -> None:
    request_rows(variant, thread, work, call.at.q, call.strides.q)
    output = make_accumulator(variant.columns)
    probs = cute.make_rmem_tensor(variant.keys // 4, Int32)
    registers = Registers(output, probs, new_softmax())
    output.fill(0.0)
    if thread.warp_group == 1:
        _pingpong_arrive(variant, thread)
    cute.arch.cp_async_wait_group(0)
    ptx.fence_proxy_async()
    sync_warp_group(thread)

    _first_iteration(variant, call, thread, work, registers)
    for iteration in cutlass.range(1, work.masked_iterations, unroll=1):
        _iteration(variant, call, thread, work, registers, iteration, True)
    for iteration in cutlass.range(work.masked_iterations, work.iterations, unroll=1):
        _iteration(variant, call, thread, work, registers, iteration, False)
    if thread.warp_group == 0:  # no barrier is left waiting for an arrival
        _pingpong_wait(variant, thread)

    sync_warp_group(thread)  # every warp has done with the queries
    if call.at.gate != 0:
        request_rows(variant, thread, work, call.at.gate, call.strides.gate)
    _mma_pv(variant, registers, _wait_full(variant, thread, VALUES, work.iterations - 1))
    rows = finalize(registers.softmax)
    warpgroup.wait_group(0)
    epilogue(variant, call, thread, work, rows, output)
