"""Requests a chunk's tiles, and mends them where TMA's copy will not do."""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from gdn_ops._device.cute.ptx import (
    WARP,
    asm,
    copy_to_shared,
    expect_bytes,
    load_bytes,
    load_global,
    load_shared,
    mbarrier,
    pack,
    select,
    store_shared,
)
from gdn_ops._device.cute.tiles import (
    SIDE,
    TILE_BYTES,
    TensorMap,
    load_tile,
    piece_offset,
    prefetch_tile,
)
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward.shared_cute import Stage, TensorMaps, is_mover
from gdn_ops.delta_rule.chunked.sm90.backward.tasks_cute import (
    Job,
    chunk_number,
    tokens_from,
    top_of,
)
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import power_of_two
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import WARPS, Seat, afresh
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM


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
