"""An attending warp group: 64 packed rows against the block's keys.

The softmax of one turn runs under the product of the turn before with its values. Two groups take
the tensor cores alternately, so that the softmax of each also runs under the other's products.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute.ptx import (
    ELEMENT_TYPES,
    arrive_as_warp,
    asm,
    pack,
    publish_to_async_proxy,
    sync_threads,
)
from gdn_ops._device.cute.threads import WARP_GROUP, Seat, sync_group
from gdn_ops._device.cute.tiles import assign, elements, new_product, start_product
from gdn_ops.attention.sm90 import shared_cute as shared
from gdn_ops.attention.sm90.rows_cute import packed_row, request_rows, store_results
from gdn_ops.attention.sm90.shared_cute import KEYS, VALUES, Stage
from gdn_ops.attention.sm90.softmax_cute import (
    HALVES,
    Softmax,
    decay_output,
    finish_rows,
    mask,
    new_softmax,
    weigh,
)
from gdn_ops.attention.sm90.variant import Call, Variant
from gdn_ops.attention.sm90.work_cute import Work, quotient


class Registers(NamedTuple):
    output: cute.Tensor
    weights: cute.Tensor  # the latest turn's, rounded and packed in words
    softmax: Softmax


def _await_go(variant: Variant, seat: Seat) -> None:
    if variant.attenders > 1:
        sync_threads(shared.tensor_core_barrier(seat.group), 2 * WARP_GROUP)


def _pass_go(variant: Variant, seat: Seat) -> None:
    if variant.attenders > 1:
        asm(f"bar.arrive $0, {2 * WARP_GROUP};", [], shared.tensor_core_barrier(seat.group ^ 1))


def _await_stage(variant: Variant, seat: Seat, kind: int, turn: Int32 | int) -> Stage:
    stage = shared.stage_of(variant, seat, kind, turn)
    cute.arch.mbarrier_wait(stage.loaded, stage.phase)
    return stage


def _start_scores(variant: Variant, seat: Seat, keys: Stage) -> cute.Tensor:
    scores, dtype = new_product(variant.keys), ELEMENT_TYPES[variant.dtype]
    warpgroup.fence()
    start_product(
        scores,
        shared.own_tile(variant, seat),
        keys.tile,
        dtype,
        columns=variant.columns,
        rows=variant.keys,
        steps=variant.dim // 16,
    )
    warpgroup.commit_group()
    return scores


def _start_mixing(variant: Variant, registers: Registers, values: Stage) -> None:
    dtype = ELEMENT_TYPES[variant.dtype]
    weights = elements(registers.weights)
    warpgroup.fence()
    start_product(
        registers.output,
        weights,
        values.tile,
        dtype,
        columns=variant.columns,
        rows=variant.keys,
        transposed=False,
        add=True,
    )
    warpgroup.commit_group()


def _mask(variant: Variant, seat: Seat, work: Work, turn: Int32 | int, scores: cute.Tensor) -> None:
    first = (work.last - turn) * variant.keys + 2 * (seat.lane & 3)
    tokens = (quotient(packed_row(variant, seat, work, half), variant.group) for half in HALVES)
    mask(scores, [cutlass.min(token + work.reach, work.length) - first for token in tokens])


def _keep_weights(variant: Variant, registers: Registers, scores: cute.Tensor) -> None:
    assign(registers.weights, pack(elements(scores), ELEMENT_TYPES[variant.dtype]))


def _first_turn(variant: Variant, call: Call, seat: Seat, work: Work, registers: Registers) -> None:
    keys = _await_stage(variant, seat, KEYS, 0)
    scores = _start_scores(variant, seat, keys)
    warpgroup.wait_group(0)
    arrive_as_warp(keys.released)
    _mask(variant, seat, work, 0, scores)
    weigh(registers.softmax, scores, call.scale)
    _keep_weights(variant, registers, scores)


def _turn(
    variant: Variant,
    call: Call,
    seat: Seat,
    work: Work,
    registers: Registers,
    turn: Int32,
    is_masked: bool,
) -> None:
    keys = _await_stage(variant, seat, KEYS, turn)
    _await_go(variant, seat)
    scores = _start_scores(variant, seat, keys)
    values = _await_stage(variant, seat, VALUES, turn - 1)
    _start_mixing(variant, registers, values)
    _pass_go(variant, seat)
    warpgroup.wait_group(1)
    arrive_as_warp(keys.released)
    if is_masked:
        _mask(variant, seat, work, turn, scores)
    weigh(registers.softmax, scores, call.scale)
    warpgroup.wait_group(0)
    arrive_as_warp(values.released)
    _keep_weights(variant, registers, scores)
    decay_output(registers.softmax, registers.output)


@cute.jit
def attend(variant: Constexpr, call: Call, seat: Seat, work: Work) -> None:
    request_rows(variant, seat, work, call.at.q, call.strides.q)
    output, weights = new_product(variant.columns), cute.make_rmem_tensor(variant.keys // 4, Int32)
    registers = Registers(output, weights, new_softmax())
    output.fill(0.0)
    if seat.group == 1:
        _pass_go(variant, seat)
    cute.arch.cp_async_wait_group(0)
    publish_to_async_proxy()
    sync_group(seat)

    _first_turn(variant, call, seat, work, registers)
    for turn in cutlass.range(1, work.masked_turns, unroll=1):
        _turn(variant, call, seat, work, registers, turn, True)
    for turn in cutlass.range(work.masked_turns, work.turns, unroll=1):
        _turn(variant, call, seat, work, registers, turn, False)
    if seat.group == 0:  # no barrier is left half full
        _await_go(variant, seat)

    sync_group(seat)  # every warp has done with the queries
    if call.at.gate != 0:
        request_rows(variant, seat, work, call.at.gate, call.strides.gate)
    _start_mixing(variant, registers, _await_stage(variant, seat, VALUES, work.turns - 1))
    rows = finish_rows(registers.softmax)
    warpgroup.wait_group(0)
    store_results(variant, call, seat, work, rows, output)
