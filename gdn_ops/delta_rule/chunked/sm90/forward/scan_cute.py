"""A scanning warp group: it carries half of a state through a task, loading v and storing o."""

import functools
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from gdn_ops._device.cute.ptx import (
    ELEMENT_TYPES,
    WARP,
    expect_bytes,
    is_set,
    load_shared,
    publish_to_async_proxy,
    select,
    store_global,
    store_shared,
)
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS, Seat, afresh, sync_group
from gdn_ops._device.cute.tiles import (
    SIDE,
    TILE_BYTES,
    load_tile,
    new_product,
    piece_offset,
    store_tile,
)
from gdn_ops.delta_rule.chunked.sm90.forward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import TensorMaps
from gdn_ops.delta_rule.chunked.sm90.forward.states_cute import load_state, store_state
from gdn_ops.delta_rule.chunked.sm90.forward.step_cute import Step
from gdn_ops.delta_rule.chunked.sm90.forward.tasks_cute import (
    IDENTITY,
    Task,
    chunks_of,
    leg_of,
    legs_of,
    meet_other_part,
    rounds_of_block,
    task_of_round,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, Call


class Position(NamedTuple):
    top: Int32  # the chunk's first token
    tokens: Int32  # from there to the task's end
    head: Int32  # past the last one for a task whose v is zero, which TMA then supplies
    step: Int32  # how many chunks the group has scanned before


def _later(position: Position, chunks: Int32 | int) -> Position:
    top, tokens, head, step = position
    return Position(top + chunks * CHUNK, tokens - chunks * CHUNK, head, step + chunks)


@cute.jit
def _request_values(maps: TensorMaps, seat: Seat, position: Position) -> None:
    if (seat.warp == 0) & (position.tokens > 0):
        cute.arch.cp_async_bulk_wait_group(0, read=True)  # an output may still be leaving the tile
        barrier = shared.values_loaded(seat, position.step)
        expect_bytes(barrier, Int32(TILE_BYTES))
        corner = (position.top, position.head, seat.group * SIDE)
        load_tile(maps.v, corner, shared.values(seat, position.step), barrier)


@cute.jit
def _await_values(seat: Seat, position: Position) -> None:
    shared.wait_for_values(seat, position.step)
    if position.tokens < CHUNK:  # the rest is another sequence's
        first, piece = position.tokens + (seat.lane >> 1), 2 * seat.warp + (seat.lane & 1)
        for more in cutlass.range_constexpr(0, CHUNK, WARP // 2):
            address = shared.values(seat, position.step) + piece_offset(first + more, piece)
            store_shared(address, [Int32(0)] * 4, only_if=first + more < CHUNK)
        cute.arch.sync_warp()


def _hand_tile_to_tma(seat: Seat) -> None:
    publish_to_async_proxy()
    sync_group(seat)


@cute.jit
def _send_whole_output(maps: TensorMaps, seat: Seat, position: Position) -> None:
    _hand_tile_to_tma(seat)
    if (seat.warp == 0) & (position.tokens >= CHUNK):
        corner = (position.top, position.head, seat.group * SIDE)
        store_tile(maps.output, corner, shared.values(seat, position.step))


def _send_partial_output(call: Call, seat: Seat, position: Position) -> None:
    """TMA would write over the next sequence's rows."""
    first, piece = 4 * seat.warp + (seat.lane >> 3), seat.lane & 7
    for token in (first + more for more in range(0, CHUNK, WARP_GROUP // 8)):
        words = load_shared(
            shared.values(seat, position.step) + piece_offset(token, piece), Int32, 4
        )
        row = Int64(position.top + token) * call.sizes.value_heads + position.head
        address = call.at.output + 2 * (row * DIM + seat.group * SIDE + 8 * piece)
        store_global(address, words, only_if=token < position.tokens)
    _hand_tile_to_tma(seat)


def _step(
    dtype: Any, maps: TensorMaps, seat: Seat, turn: Int32, position: Position, reads_out: bool
) -> Step:
    seat = afresh(seat)
    send = functools.partial(_send_whole_output, maps, seat, position)
    return Step(
        seat,
        turn,
        shared.values(seat, position.step),
        dtype,
        reads_out,
        await_values=functools.partial(_await_values, seat, position),
        request_values=functools.partial(_request_values, maps, seat, _later(position, 1)),
        release_values=send if reads_out else functools.partial(_hand_tile_to_tma, seat),
    )


@cute.jit
def _scan_chunks(
    dtype: Constexpr,
    maps: TensorMaps,
    seat: Seat,
    first_turn: Int32,
    first: Position,
    chunks: tuple[Int32, Int32],
    state: cute.Tensor,
    reads_out: Constexpr,
) -> None:
    for chunk in cutlass.range(chunks[0], chunks[1], unroll=1):
        turn, position = first_turn + chunk, _later(first, chunk)
        shared.wait_until_prepared(seat, turn)
        if is_set(load_shared(shared.vectors(seat, turn) + shared.IS_SPLIT, Int32)[0]):
            _step(dtype, maps, seat, turn, position, reads_out).advance_split(state)
        else:
            _step(dtype, maps, seat, turn, position, reads_out).advance(state, first.tokens < CHUNK)
        cute.arch.mbarrier_arrive(shared.scanned(seat, turn))


@cute.jit
def _scan_task(
    variant: Constexpr,
    call: Call,
    maps: TensorMaps,
    seat: Seat,
    task: Task,
    head: Int32,
    first_turn: Int32,
    first_step: Int32,
) -> Int32:
    """Return how many chunks it took."""
    dtype, state, done = ELEMENT_TYPES[variant.dtype], new_product(DIM), Int32(0)
    value_head = select(task.source == IDENTITY, call.sizes.value_heads, head)
    load_state(variant, call, afresh(seat), task.source, head, state)
    if cutlass.const_expr(variant.pool is not None):
        meet_other_part(call, task, WARPS * seat.group + seat.warp)
    for index in cutlass.range(legs_of(variant, task), unroll=1):
        leg = leg_of(variant, call, task, index)
        turn, chunks = first_turn + done, chunks_of(leg.tokens)
        first = Position(leg.start, leg.tokens, value_head, first_step + done)
        _request_values(maps, seat, first)
        _scan_chunks(dtype, maps, seat, turn, first, (Int32(0), leg.silent), state, False)
        _scan_chunks(dtype, maps, seat, turn, first, (leg.silent, chunks), state, True)
        store_state(variant, call, afresh(seat), leg.target, head, state)
        if (leg.tokens & (CHUNK - 1) != 0) & (leg.silent < chunks):
            _send_partial_output(call, afresh(seat), _later(first, chunks - 1))
        done += chunks
    return done


@cute.jit
def _sit_out(variant: Constexpr, call: Call, seat: Seat, task: Task, first_turn: Int32) -> Int32:
    """Another block has this group's half of V. Return how many chunks went by."""
    done = Int32(0)
    for index in cutlass.range(legs_of(variant, task), unroll=1):
        done += chunks_of(leg_of(variant, call, task, index).tokens)
    for turn in cutlass.range(first_turn, first_turn + done, unroll=1):
        shared.wait_until_prepared(seat, turn)
        cute.arch.mbarrier_arrive(shared.scanned(seat, turn))
    return done


@cute.jit
def run_scanner(variant: Constexpr, call: Call, maps: TensorMaps, table: Int64, seat: Seat) -> None:
    first_turn, first_step = Int32(0), Int32(0)
    for round in cutlass.range(rounds_of_block(call, table), unroll=1):
        task, head = task_of_round(call, table, round)
        if (task.halves >> seat.group) & 1 != 0:
            chunks = _scan_task(variant, call, maps, seat, task, head, first_turn, first_step)
            first_turn += chunks
            first_step += chunks
        else:
            first_turn += _sit_out(variant, call, seat, task, first_turn)
    cute.arch.cp_async_bulk_wait_group(0, read=True)
