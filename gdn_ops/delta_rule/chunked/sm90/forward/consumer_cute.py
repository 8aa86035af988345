"""A consumer warp group: it carries half of a state through a task, and turns v into o."""

import functools
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Constexpr, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, WARP
from gdn_ops._device.cute.threads import (
    WARP_GROUP,
    WARPS,
    ThreadCoords,
    rematerialize,
    sync_warp_group,
)
from gdn_ops._device.cute.tiles import (
    SIDE,
    assign,
    elements,
    make_accumulator,
    swizzled_offset,
)
from gdn_ops.delta_rule.chunked.sm90.forward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import (
    Task,
    chunks_of,
    leg_of,
    legs_of,
    locate_slab,
    sync_with_other_part,
    task_within_head,
    value_heads,
    waves_of_block,
)
from gdn_ops.delta_rule.chunked.sm90.forward.states_cute import load_state, store_state
from gdn_ops.delta_rule.chunked.sm90.forward.step_cute import Step, fp16_halvings, times_power
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, Call, Variant


class Rows(NamedTuple):
    """Of the output."""

    top: Int32  # the first token
    tokens: Int32  # from there to the leg's end
    slab: Int32


def _zero_values_past(thread: ThreadCoords, iteration: Int32, tokens: Int32) -> None:
    """They are another sequence's."""
    first, piece = tokens + (thread.lane >> 1), 2 * thread.warp + (thread.lane & 1)
    values = smem.values(thread, iteration, thread.warp_group)
    for more in range(0, CHUNK, WARP // 2):
        address = values + swizzled_offset(first + more, piece)
        ptx.store_shared(address, [Int32(0)] * 4, only_if=first + more < CHUNK)
    cute.arch.sync_warp()


def _store_partial_output(
    variant: Variant, call: Call, thread: ThreadCoords, iteration: Int32, rows: Rows
) -> None:
    """TMA would write over the next sequence's rows."""
    sync_warp_group(thread)
    first, piece = 4 * thread.warp + (thread.lane >> 3), thread.lane & 7
    head, column = locate_slab(variant, rows.slab)
    column += thread.warp_group * SIDE + 8 * piece
    for token in (first + more for more in range(0, CHUNK, WARP_GROUP // 8)):
        source = smem.values(thread, iteration, thread.warp_group) + swizzled_offset(token, piece)
        words = ptx.load_shared(source, Int32, 4)
        row = Int64(rows.top + token) * value_heads(variant, call) + head
        address = call.at.output + 2 * (row * variant.V + column)
        ptx.store_global(address, words, only_if=token < rows.tokens)


@cute.jit
def _scan_chunks(
    variant: Constexpr,
    call: Call,
    thread: ThreadCoords,
    first_iteration: Int32,
    leg: Rows,
    begin: Int32,
    end: Int32,
    state: cute.Tensor,
    has_output: Constexpr,
    halvings: Int32,
) -> None:
    dtype = ELEMENT_TYPES[variant.dtype]
    options = (dtype, has_output, halvings if dtype is cutlass.Float16 else None)
    for chunk in cutlass.range(begin, end, unroll=1):
        iteration, tokens = first_iteration + chunk, leg.tokens - chunk * CHUNK
        smem.wait_chunk_full(thread, iteration)
        bits, is_split = ptx.load_shared(
            smem.vectors(thread, iteration) + smem.STATE_GAIN, Int32, 2
        )
        gain = ptx.widen(bits, torch.float32)
        if tokens < CHUNK:
            _zero_values_past(rematerialize(thread), iteration, tokens)
        if ptx.is_set(is_split):
            Step(rematerialize(thread), iteration, *options, gain).advance_split(state)
        else:
            Step(rematerialize(thread), iteration, *options, gain).advance(
                state, leg.tokens < CHUNK
            )
        if cutlass.const_expr(has_output):
            if tokens < CHUNK:
                rows = Rows(leg.top + chunk * CHUNK, tokens, leg.slab)
                _store_partial_output(variant, call, rematerialize(thread), iteration, rows)
        cute.arch.mbarrier_arrive(smem.chunk_empty(thread, iteration))


@cute.jit
def _scan_task(
    variant: Constexpr,
    call: Call,
    thread: ThreadCoords,
    task: Task,
    slab: Int32,
    first_iteration: Int32,
) -> Int32:
    """Return how many chunks it took."""
    dtype, state, done = ELEMENT_TYPES[variant.dtype], make_accumulator(variant.K), Int32(0)
    load_state(variant, call, rematerialize(thread), task.source, slab, state)
    if cutlass.const_expr(variant.pool is not None):
        sync_with_other_part(call, task, WARPS * thread.warp_group + thread.warp)
    for index in cutlass.range(legs_of(variant, task), unroll=1):
        leg = leg_of(variant, call, task, index)
        chunks, halvings = chunks_of(leg.tokens), Int32(0)
        if cutlass.const_expr(dtype is cutlass.Float16):
            halvings = fp16_halvings(state)
            assign(state, times_power(elements(state), halvings, -1))
        place = (first_iteration + done, Rows(leg.start, leg.tokens, slab))
        scan = functools.partial(_scan_chunks, variant, call, thread, *place)
        scan(Int32(0), leg.state_only, state, False, halvings)
        scan(leg.state_only, chunks, state, True, halvings)
        if cutlass.const_expr(dtype is cutlass.Float16):
            assign(state, times_power(elements(state), halvings, 1))
        store_state(variant, call, rematerialize(thread), leg.target, slab, state)
        done += chunks
    return done


@cute.jit
def _skip_task(
    variant: Constexpr, call: Call, thread: ThreadCoords, task: Task, first_iteration: Int32
) -> Int32:
    """Another block has this consumer's half of V. Return how many chunks went by."""
    done = Int32(0)
    for index in cutlass.range(legs_of(variant, task), unroll=1):
        done += chunks_of(leg_of(variant, call, task, index).tokens)
    for iteration in cutlass.range(first_iteration, first_iteration + done, unroll=1):
        smem.wait_for_turn(thread)
        smem.pass_turn(thread)
        smem.wait_chunk_full(thread, iteration)
        cute.arch.mbarrier_arrive(smem.chunk_empty(thread, iteration))
    return done


@cute.jit
def run_consumer(variant: Constexpr, call: Call, table: Int64, thread: ThreadCoords) -> None:
    iteration = Int32(0)
    if thread.warp_group == 1:
        smem.pass_turn(thread)
    for wave in cutlass.range(waves_of_block(call, table), unroll=1):
        task, slab = task_within_head(variant, call, table, wave)
        if (task.halves >> thread.warp_group) & 1 != 0:
            iteration += _scan_task(variant, call, thread, task, slab, iteration)
        else:
            iteration += _skip_task(variant, call, thread, task, iteration)
    if thread.warp_group == 0:
        smem.wait_for_turn(thread)
