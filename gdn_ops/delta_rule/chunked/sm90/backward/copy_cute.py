"""Where a task's chunks lie in global memory, and their copies to and from smem.

TMA moves a whole chunk, and would take a sequence's last one on into the next sequence's rows.
There a load is zeroed afterwards, and the block's threads do a store, half a warp to a row.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from gdn_ops._device.cute.ptx import (
    WARP,
    asm,
    copy_to_shared,
    expect_bytes,
    load_bytes,
    load_global,
    load_global_or_zero,
    load_shared,
    mbarrier,
    pack,
    select,
    store_global,
    store_shared,
    unpack,
)
from gdn_ops._device.cute.threads import WARPS, Seat, afresh
from gdn_ops._device.cute.tiles import (
    SIDE,
    TILE_BYTES,
    TensorMap,
    add_tile,
    load_tile,
    piece_offset,
    prefetch_tile,
    store_tile,
)
from gdn_ops.delta_rule.chunked.sm90.backward import plan_triton
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward.shared_cute import (
    THREADS,
    Stage,
    TensorMaps,
    hand_over,
    is_mover,
)
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import power_of_two
from gdn_ops.delta_rule.chunked.sm90.forward.tasks_cute import load_uniform
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, STATE_BYTES

_TASK_BYTES = 4 * plan_triton.TASK_FIELDS.value
_ROWS_AT_ONCE = THREADS // 16


class Task(NamedTuple):
    """A stretch of one sequence, as `plan_triton` writes it."""

    start: Int32
    tokens: Int32
    slot: Int32
    sequence: Int32
    place: Int32  # among the sequence's tasks
    number: Int32  # of those, or 0 if this is no task


class Job(NamedTuple):
    """A task for one value head."""

    task: Task
    head: Int32
    key_head: Int32
    value_head: Int32  # past the last one if v is to be zero, which TMA then supplies
    is_silent: Boolean  # whether it only advances its state


class Window(NamedTuple):
    """One head's rows of a chunk, in a dense `[tokens, heads, 128]` tensor."""

    tensor: Int64
    heads: Int32
    head: Int32
    top: Int32
    tokens: Int32  # from there to the task's end


def load_task(call: Call, record: Int32) -> Task:
    address = call.at.tasks + Int64(record) * _TASK_BYTES
    return Task(*load_uniform(address, 4), *load_uniform(address + 16, 2))


def state_at(call: Call, states: Int64, index: Int32, head: Int32) -> Int64:
    """In a tensor of fp32 states, by sequence or by task."""
    return states + (Int64(index) * call.sizes.value_heads + head) * STATE_BYTES


def chunk_number(call: Call, job: Job, chunk: Int32) -> Int64:
    """In the tensors that are laid out `[HV, slots, ...]`."""
    return Int64(job.head) * call.sizes.slots + (job.task.slot + chunk)


def top_of(job: Job, chunk: Int32) -> Int32:
    return job.task.start + chunk * CHUNK


def tokens_from(job: Job, chunk: Int32) -> Int32:
    """To the task's end."""
    return job.task.tokens - chunk * CHUNK


def d_v_window(call: Call, job: Job, chunk: Int32) -> Window:
    rows = (top_of(job, chunk), tokens_from(job, chunk))
    return Window(call.at.d_v, call.sizes.value_heads, job.head, *rows)


def _thread(seat: Seat) -> Int32:
    return (WARPS * seat.group + seat.warp) * WARP + seat.lane


def _load_rows(tensor: TensorMap, top: Int32, head: Int32, matrix: Int32, barrier: Int32) -> None:
    for half in range(2):
        load_tile(tensor, (top, head, half * SIDE), matrix + half * TILE_BYTES, mbarrier(barrier))


def snapshot_corners(job: Job, chunk: Int32) -> list[tuple[Int32, Int32, int]]:
    first = (job.task.slot + chunk) * DIM
    return [(first + row, job.head, column) for row in (0, SIDE) for column in (0, SIDE)]


def _request_gains(call: Call, job: Job, chunk: Int32, stage: Stage, tile_bytes: int) -> None:
    expect_bytes(mbarrier(stage.loaded), Int32(tile_bytes + shared.GAINS_BYTES))
    gains = call.at.gains + chunk_number(call, job, chunk) * shared.GAINS_PITCH
    load_bytes(stage.gains, gains, shared.GAINS_BYTES, stage.loaded)


@cute.jit
def request_forward(
    call: Call, maps: TensorMaps, seat: Seat, job: Job, chunk: Int32, turn: Int32
) -> None:
    if is_mover(seat) & (tokens_from(job, chunk) > 0):
        stage, top = shared.forward_stage(seat, turn), top_of(job, chunk)
        _request_gains(call, job, chunk, stage, shared.FORWARD_STAGE_BYTES)
        _load_rows(maps.k, top, job.key_head, stage.keys, stage.loaded)
        _load_rows(maps.v, top, job.value_head, stage.values, stage.loaded)
        load_tile(maps.triangles, (top, job.head, 0), stage.inverse, mbarrier(stage.loaded))


@cute.jit
def request_reverse(
    call: Call, maps: TensorMaps, seat: Seat, job: Job, chunk: Int32, turn: Int32
) -> None:
    if is_mover(seat) & (chunk >= 0):
        stage, top = shared.reverse_stage(seat, turn), top_of(job, chunk)
        _request_gains(call, job, chunk, stage, shared.REVERSE_STAGE_BYTES)
        _load_rows(maps.k, top, job.key_head, stage.keys, stage.loaded)
        _load_rows(maps.d_output, top, job.head, stage.values, stage.loaded)
        _load_rows(maps.triangles, top, job.head, stage.inverse, stage.loaded)
        _load_rows(maps.q, top, job.key_head, stage.queries, stage.loaded)


def _request_factors(call: Call, seat: Seat, job: Job, chunk: Int32) -> None:
    """The first threads copy a piece each, and await it before the next step's barrier."""
    offset = 16 * _thread(afresh(seat))
    factors = call.at.factors + chunk_number(call, job, chunk) * shared.FACTORS_BYTES
    is_wanted = (offset < shared.FACTORS_BYTES) & (chunk >= 0)
    copy_to_shared(shared.factors(seat) + offset, factors + Int64(offset), is_wanted)


@cute.jit
def request_replay(call: Call, maps: TensorMaps, seat: Seat, job: Job, chunk: Int32) -> None:
    """What the replay left. It has one stage, so the chunk before this one should wait in L2."""
    _request_factors(call, seat, job, chunk)
    if is_mover(seat) & (chunk >= 0):
        barrier, is_whole = shared.replay_loaded(seat), tokens_from(job, chunk) >= CHUNK
        size = select(is_whole, Int32(shared.ROWS_BYTES), 0)
        expect_bytes(mbarrier(barrier), size + shared.SNAPSHOT_BYTES)
        corners = snapshot_corners(job, chunk)
        for i in cutlass.range_constexpr(4):
            tile = shared.snapshot(seat) + i * TILE_BYTES
            load_tile(maps.snapshots, corners[i], tile, mbarrier(barrier))
        if is_whole:  # else another block may be writing the rest
            top = top_of(job, chunk)
            _load_rows(maps.corrections, top, job.head, shared.corrections(seat), barrier)
    if (seat.group == 0) & (seat.warp == 1) & (chunk > 0):
        earlier = snapshot_corners(job, chunk - 1)
        for i in cutlass.range_constexpr(4):
            prefetch_tile(maps.snapshots, earlier[i])
        for half in cutlass.range_constexpr(2):
            prefetch_tile(maps.corrections, (top_of(job, chunk - 1), job.head, half * SIDE))


def load_is_split(call: Call, job: Job, chunk: Int32) -> Int32:
    """Load it a chunk ahead, and test it with `is_set`."""
    return load_global(call.at.is_split + 4 * chunk_number(call, job, chunk), Int32)[0]


def _own_pieces(seat: Seat) -> tuple[Int32, list[Int32]]:
    """A thread's row of a tile, and its two pieces of that row."""
    thread = _thread(seat)
    return thread >> 2, [2 * (thread & 3) + i for i in range(2)]


@cute.jit
def zero_rows_past(seat: Seat, first_tile: Int32, size: Constexpr, tokens: Int32) -> None:
    """They are another sequence's, and a NaN among them would spread as 0 * NaN."""
    row, pieces = _own_pieces(seat)
    for tile in cutlass.range(first_tile, first_tile + size, TILE_BYTES, unroll=1):
        for i in cutlass.range_constexpr(2):
            store_shared(tile + piece_offset(row, pieces[i]), [Int32(0)] * 4, only_if=row >= tokens)


def _unpack_triangle(seat: Seat, tile: Int32, low: Int32) -> None:
    row, pieces = _own_pieces(seat)
    for piece in pieces:
        offset = piece_offset(row, piece)
        words = load_shared(tile + offset, Int32, 4)
        shifts = [cutlass.max(16 * (8 * piece + 2 * i + 1 - row), Int32(0)) for i in range(4)]
        masks = [asm("shr.u32 $0, $1, $2;", [Int32], Int32(-1), Int32(x))[0] for x in shifts]
        store_shared(tile + offset, [x & mask for x, mask in zip(words, masks, strict=True)])
        store_shared(low + offset, [x & (mask ^ -1) for x, mask in zip(words, masks, strict=True)])


def _rescale_rows(seat: Seat, matrix: Int32, factors: Int64, gains: list[Int32]) -> None:
    """Move most of an extreme factor from these gains into the rows."""
    row, pieces = _own_pieces(seat)
    power = power_of_two(load_global(factors + Int64(4 * row), Float32)[0])
    (both,) = pack([power, power], cutlass.Float16)
    for address in (matrix + i + piece_offset(row, x) for i in (0, TILE_BYTES) for x in pieces):
        words = load_shared(address, Int32, 4)
        store_shared(address, [asm("mul.f16x2 $0, $1, $2;", [Int32], x, both)[0] for x in words])
    scaled = [load_shared(gain + 4 * row, Float32)[0] / power for gain in gains]
    cute.arch.sync_warp()
    for gain, value in zip(gains, scaled, strict=True):
        store_shared(gain + 4 * row, [value], only_if=pieces[0] == 0)


def unpack_split_chunk(
    variant: Variant, call: Call, seat: Seat, job: Job, chunk: Int32, stage: Stage, reverse: bool
) -> None:
    cute.arch.sync_threads()  # the last chunk may have been reading its low parts
    triangles = [stage.inverse, stage.scores] if reverse else [stage.inverse]
    for tile, low in zip(triangles, shared.low_triangles(seat), strict=False):
        _unpack_triangle(seat, tile, low)
    if variant.rescales_rows:
        factors = call.at.factors + chunk_number(call, job, chunk) * shared.FACTORS_BYTES
        gains = [stage.gains + shared.KEY_GAIN, stage.gains + shared.CARRY_GAIN]
        _rescale_rows(seat, stage.keys, factors + shared.KEY_FACTOR, gains)
        if reverse:
            gains = [stage.gains + shared.QUERY_GAIN]
            _rescale_rows(seat, stage.queries, factors + shared.QUERY_FACTOR, gains)
    shared.hand_over()


def _piece(seat: Seat, matrix: Int32, window: Window, first: Int32) -> tuple[Int32, Int64, Boolean]:
    """A thread's addresses in shared and global memory, and whether the sequence has their row."""
    row = first + 2 * (WARPS * seat.group + seat.warp) + (seat.lane >> 4)
    tile = matrix + ((seat.lane >> 3) & 1) * TILE_BYTES
    offset = (Int64(window.top + row) * window.heads + window.head) * (2 * DIM)
    address = window.tensor + offset + Int64(16 * (seat.lane & 15))
    return tile + piece_offset(row, seat.lane & 7), address, row < window.tokens


def _send_piece(seat: Seat, matrix: Int32, window: Window, first: Int32, sums: Any) -> None:
    source, target, is_owned = _piece(afresh(seat), matrix, window, first)
    words = load_shared(source, Int32, 4)
    if sums is not None:
        olds = unpack(load_global_or_zero(target, is_owned), sums)
        words = pack([x + y for x, y in zip(olds, unpack(words, sums), strict=True)], sums)
    store_global(target, words, only_if=is_owned)


@cute.jit
def send_rows(
    seat: Seat, matrix: Int32, window: Window, tensor: TensorMap, sums: Constexpr = None
) -> None:
    """Store them, or add them if `sums` is their type and `tensor` a map that adds."""
    if window.tokens < CHUNK:
        for first in cutlass.range(0, window.tokens, _ROWS_AT_ONCE, unroll=1):
            _send_piece(seat, matrix, window, first, sums)
        hand_over()
    elif is_mover(seat):
        for half in cutlass.range_constexpr(2):
            corner, tile = (window.top, window.head, half * SIDE), matrix + half * TILE_BYTES
            (store_tile if cutlass.const_expr(sums is None) else add_tile)(tensor, corner, tile)


@cute.jit
def await_departure(seat: Seat) -> None:
    """Until TMA has read all that was sent. Other warps know it after the next barrier."""
    if is_mover(seat):
        cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def fetch_rows(seat: Seat, matrix: Int32, window: Window) -> None:
    """Rows past the end become zero."""
    for first in cutlass.range(0, CHUNK, _ROWS_AT_ONCE, unroll=1):
        target, source, is_owned = _piece(afresh(seat), matrix, window, first)
        store_shared(target, load_global_or_zero(source, is_owned))
