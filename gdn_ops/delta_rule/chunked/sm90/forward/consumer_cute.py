"""A consumer warp group: it carries half of a state through a task, loading v and storing o."""

import functools
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, WARP, select
from gdn_ops._device.cute.threads import (
    WARP_GROUP,
    WARPS,
    ThreadCoords,
    rematerialize,
    sync_warp_group,
)
from gdn_ops._device.cute.tiles import (
    SIDE,
    TILE_BYTES,
    assign,
    elements,
    make_accumulator,
    swizzled_offset,
    tma_load,
    tma_store,
)
from gdn_ops.delta_rule.chunked.sm90.forward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import (
    IDENTITY,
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
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import TensorMaps
from gdn_ops.delta_rule.chunked.sm90.forward.states_cute import load_state, store_state
from gdn_ops.delta_rule.chunked.sm90.forward.step_cute import Step, fp16_halvings, times_power
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, Call, Variant


class Position(NamedTuple):
    top: Int32  # the chunk's first token
    tokens: Int32  # from there to the task's end
    head: Int32  # past the last one for a task whose v is zero, which TMA then supplies
    column: Int32  # the slab's first
    step: Int32  # how many chunks this consumer has scanned before


def _later(position: Position, chunks: Int32 | int) -> Position:
    top, tokens, head, column, step = position
    return Position(top + chunks * CHUNK, tokens - chunks * CHUNK, head, column, step + chunks)


@cute.jit
def _request_values(maps: TensorMaps, thread: ThreadCoords, position: Position) -> None:
    if (thread.warp == 0) & (position.tokens > 0):
        cute.arch.cp_async_bulk_wait_group(0, read=True)  # an output may still be leaving the tile
        barrier = smem.v_full(thread, position.step)
        ptx.arrive_expect_tx(barrier, Int32(TILE_BYTES))
        coord = (position.top, position.head, position.column + thread.warp_group * SIDE)
        tma_load(maps.v, coord, smem.values(thread, position.step), barrier)


@cute.jit
def _wait_for_values(thread: ThreadCoords, position: Position) -> None:
    smem.wait_v_full(thread, position.step)
    if position.tokens < CHUNK:  # the rest is another sequence's
        first, piece = position.tokens + (thread.lane >> 1), 2 * thread.warp + (thread.lane & 1)
        for more in cutlass.range_constexpr(0, CHUNK, WARP // 2):
            address = smem.values(thread, position.step) + swizzled_offset(first + more, piece)
            ptx.store_shared(address, [Int32(0)] * 4, only_if=first + more < CHUNK)
        cute.arch.sync_warp()


def _fence_and_sync(thread: ThreadCoords) -> None:
    ptx.fence_proxy_async()
    sync_warp_group(thread)


@cute.jit
def _store_whole_output(maps: TensorMaps, thread: ThreadCoords, position: Position) -> None:
    _fence_and_sync(thread)
    if (thread.warp == 0) & (position.tokens >= CHUNK):
        coord = (position.top, position.head, position.column + thread.warp_group * SIDE)
        tma_store(maps.output, coord, smem.values(thread, position.step))


def _store_partial_output(
    variant: Variant, call: Call, thread: ThreadCoords, position: Position
) -> None:
    """TMA would write over the next sequence's rows."""
    first, piece = 4 * thread.warp + (thread.lane >> 3), thread.lane & 7
    for token in (first + more for more in range(0, CHUNK, WARP_GROUP // 8)):
        source = smem.values(thread, position.step) + swizzled_offset(token, piece)
        words = ptx.load_shared(source, Int32, 4)
        row = Int64(position.top + token) * value_heads(variant, call) + position.head
        column = position.column + thread.warp_group * SIDE + 8 * piece
        address = call.at.output + 2 * (row * variant.V + column)
        ptx.store_global(address, words, only_if=token < position.tokens)
    _fence_and_sync(thread)


def _step(
    dtype: Any,
    maps: TensorMaps,
    thread: ThreadCoords,
    iteration: Int32,
    position: Position,
    has_output: bool,
    halvings: Int32,
) -> Step:
    thread = rematerialize(thread)
    store = functools.partial(_store_whole_output, maps, thread, position)
    return Step(
        thread,
        iteration,
        smem.values(thread, position.step),
        dtype,
        has_output,
        halvings if dtype is cutlass.Float16 else None,
        wait_for_values=functools.partial(_wait_for_values, thread, position),
        request_values=functools.partial(_request_values, maps, thread, _later(position, 1)),
        release_values=store if has_output else functools.partial(_fence_and_sync, thread),
    )


@cute.jit
def _scan_chunks(
    dtype: Constexpr,
    maps: TensorMaps,
    thread: ThreadCoords,
    first_iteration: Int32,
    first: Position,
    begin: Int32,
    end: Int32,
    state: cute.Tensor,
    has_output: Constexpr,
    halvings: Int32,
) -> None:
    for chunk in cutlass.range(begin, end, unroll=1):
        iteration, position = first_iteration + chunk, _later(first, chunk)
        smem.wait_chunk_full(thread, iteration)
        if ptx.is_set(ptx.load_shared(smem.vectors(thread, iteration) + smem.IS_SPLIT, Int32)[0]):
            _step(dtype, maps, thread, iteration, position, has_output, halvings).advance_split(
                state
            )
        else:
            _step(dtype, maps, thread, iteration, position, has_output, halvings).advance(
                state, first.tokens < CHUNK
            )
        cute.arch.mbarrier_arrive(smem.chunk_empty(thread, iteration))


@cute.jit
def _scan_task(
    variant: Constexpr,
    call: Call,
    maps: TensorMaps,
    thread: ThreadCoords,
    task: Task,
    slab: Int32,
    first_iteration: Int32,
    first_step: Int32,
) -> Int32:
    """Return how many chunks it took."""
    dtype, state, done = ELEMENT_TYPES[variant.dtype], make_accumulator(variant.K), Int32(0)
    head, column = locate_slab(variant, slab)
    head = select(task.source == IDENTITY, call.sizes.value_heads, head)
    load_state(variant, call, rematerialize(thread), task.source, slab, state)
    if cutlass.const_expr(variant.pool is not None):
        sync_with_other_part(call, task, WARPS * thread.warp_group + thread.warp)
    for index in cutlass.range(legs_of(variant, task), unroll=1):
        leg = leg_of(variant, call, task, index)
        iteration, chunks = first_iteration + done, chunks_of(leg.tokens)
        first = Position(leg.start, leg.tokens, head, column, first_step + done)
        _request_values(maps, thread, first)
        halvings = Int32(0)
        if cutlass.const_expr(dtype is cutlass.Float16):
            halvings = fp16_halvings(state)
            assign(state, times_power(elements(state), halvings, -1))
        scan = functools.partial(_scan_chunks, dtype, maps, thread, iteration, first)
        scan(Int32(0), leg.state_only, state, False, halvings)
        scan(leg.state_only, chunks, state, True, halvings)
        if cutlass.const_expr(dtype is cutlass.Float16):
            assign(state, times_power(elements(state), halvings, 1))
        store_state(variant, call, rematerialize(thread), leg.target, slab, state)
        if (leg.tokens & (CHUNK - 1) != 0) & (leg.state_only < chunks):
            _store_partial_output(variant, call, rematerialize(thread), _later(first, chunks - 1))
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
        smem.wait_chunk_full(thread, iteration)
        cute.arch.mbarrier_arrive(smem.chunk_empty(thread, iteration))
    return done


@cute.jit
def run_consumer(
    variant: Constexpr, call: Call, maps: TensorMaps, table: Int64, thread: ThreadCoords
) -> None:
    first_iteration, first_step = Int32(0), Int32(0)
    for wave in cutlass.range(waves_of_block(call, table), unroll=1):
        task, slab = task_within_head(variant, call, table, wave)
        if (task.halves >> thread.warp_group) & 1 != 0:
            chunks = _scan_task(
                variant, call, maps, thread, task, slab, first_iteration, first_step
            )
            first_iteration += chunks
            first_step += chunks
        else:
            first_iteration += _skip_task(variant, call, thread, task, first_iteration)
    cute.arch.cp_async_bulk_wait_group(0, read=True)
