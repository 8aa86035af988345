"""Where a task's chunks lie in global memory, and what the consumers copy or change themselves.

TMA moves a whole chunk, and would take a sequence's last one on into the next sequence's rows.
There a load is zeroed afterwards, and the consumers do a store, half a warp to a row.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP, asm, pack, unpack
from gdn_ops._device.cute.threads import WARPS, ThreadCoords, rematerialize
from gdn_ops._device.cute.tiles import (
    TILE_BYTES,
    swizzled_offset,
)
from gdn_ops.delta_rule.chunked.sm90.backward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.backward.jobs_cute import Job
from gdn_ops.delta_rule.chunked.sm90.backward.smem_cute import Stage
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import power_of_two
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import chunks_of
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM, STATE_BYTES

_ROWS_AT_ONCE = smem.THREADS // 16


class Window(NamedTuple):
    """One head's rows of a chunk, in a dense `[tokens, heads, 128]` tensor."""

    tensor: Int64
    heads: Int32
    head: Int32
    top: Int32
    tokens: Int32  # from there to the task's end


def state_at(call: Call, states: Int64, index: Int32, head: Int32) -> Int64:
    """In a tensor of fp32 states, by sequence or by task."""
    return states + (Int64(index) * call.sizes.value_heads + head) * STATE_BYTES


def flat_chunk_index(call: Call, job: Job, chunk: Int32) -> Int64:
    """In the tensors that are laid out `[HV, max_chunks, ...]`."""
    return Int64(job.head) * call.sizes.max_chunks + (job.task.chunk_index + chunk)


def top_of(job: Job, chunk: Int32) -> Int32:
    return job.task.start + chunk * CHUNK


def tokens_from(job: Job, chunk: Int32) -> Int32:
    """To the task's end."""
    return job.task.tokens - chunk * CHUNK


def d_v_window(call: Call, job: Job, chunk: Int32) -> Window:
    rows = (top_of(job, chunk), tokens_from(job, chunk))
    return Window(call.at.d_v, call.sizes.value_heads, job.head, *rows)


def _tidx(thread: ThreadCoords) -> Int32:
    return (WARPS * thread.warp_group + thread.warp) * WARP + thread.lane


def added_flag(call: Call, job: Job, chunk: Int32, side: Int32 | int) -> Int64:
    """`side` is 0 for dq and 1 for dk."""
    return call.at.added + 8 * flat_chunk_index(call, job, chunk) + Int64(4 * side)


@cute.jit
def wait_for_earlier_head(call: Call, job: Job, chunk: Int32, side: Int32) -> None:
    """Its block started before this one, so it is running or has ended."""
    flag = added_flag(call, job._replace(head=job.head - 1), chunk, side)
    waits = call.sizes.side_by_side != 0
    while waits:
        waits = ptx.is_set(asm("ld.acquire.gpu.global.b32 $0, [$1];", [Int32], flag)[0] ^ 1)


def load_split_chunks(call: Call, job: Job, chunk: Int32) -> Int32:
    """A bit for each lane's chunk, which may lie outside the task."""
    chunk = cutlass.min(cutlass.max(chunk, Int32(0)), chunks_of(job.task.tokens) - 1)
    flag = ptx.load_global(call.at.is_split + 4 * flat_chunk_index(call, job, chunk), Int32)[0]
    return Int32(cute.arch.vote_ballot_sync(flag != 0))


def _own_pieces(thread: ThreadCoords) -> tuple[Int32, list[Int32]]:
    """A thread's row of a tile, and its two pieces of that row."""
    tidx = _tidx(thread)
    return tidx >> 2, [2 * (tidx & 3) + i for i in range(2)]


@cute.jit
def zero_rows_past(thread: ThreadCoords, first_tile: Int32, size: Constexpr, tokens: Int32) -> None:
    """They are another sequence's, and a NaN among them would spread as 0 * NaN."""
    row, pieces = _own_pieces(thread)
    for tile in cutlass.range(first_tile, first_tile + size, TILE_BYTES, unroll=1):
        for i in cutlass.range_constexpr(2):
            ptx.store_shared(tile + swizzled_offset(row, pieces[i]), [Int32(0)] * 4, row >= tokens)


def _unpack_triangle(thread: ThreadCoords, tile: Int32, low: Int32) -> None:
    row, pieces = _own_pieces(thread)
    for piece in pieces:
        offset = swizzled_offset(row, piece)
        words = ptx.load_shared(tile + offset, Int32, 4)
        shifts = [cutlass.max(16 * (8 * piece + 2 * i + 1 - row), Int32(0)) for i in range(4)]
        masks = [asm("shr.u32 $0, $1, $2;", [Int32], Int32(-1), Int32(x))[0] for x in shifts]
        pairs = list(zip(words, masks, strict=True))
        ptx.store_shared(tile + offset, [x & mask for x, mask in pairs])
        ptx.store_shared(low + offset, [x & (mask ^ -1) for x, mask in pairs])


def _rescale_rows(thread: ThreadCoords, matrix: Int32, factors: Int64, gains: list[Int32]) -> None:
    """Move most of an extreme factor from these gains into the rows."""
    row, pieces = _own_pieces(thread)
    power = power_of_two(ptx.load_global(factors + Int64(4 * row), Float32)[0])
    (both,) = pack([power, power], cutlass.Float16)
    for address in (matrix + i + swizzled_offset(row, x) for i in (0, TILE_BYTES) for x in pieces):
        words = ptx.load_shared(address, Int32, 4)
        words = [asm("mul.f16x2 $0, $1, $2;", [Int32], x, both)[0] for x in words]
        ptx.store_shared(address, words)
    scaled = [ptx.load_shared(gain + 4 * row, Float32)[0] / power for gain in gains]
    cute.arch.sync_warp()
    for gain, value in zip(gains, scaled, strict=True):
        ptx.store_shared(gain + 4 * row, [value], only_if=pieces[0] == 0)


def unpack_split_chunk(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    job: Job,
    chunk: Int32,
    stage: Stage,
    reverse: bool,
) -> None:
    smem.sync_consumers()  # the last chunk may have been reading its low parts
    triangles = [stage.inverse, stage.scores] if reverse else [stage.inverse]
    for tile, low in zip(triangles, smem.low_triangles(thread), strict=False):
        _unpack_triangle(thread, tile, low)
    if variant.rescales_rows:
        factors = call.at.factors + flat_chunk_index(call, job, chunk) * smem.FACTORS_BYTES
        gains = [stage.gains + smem.KEY_GAIN, stage.gains + smem.CARRY_GAIN]
        _rescale_rows(thread, stage.keys, factors + smem.KEY_FACTOR, gains)
        if reverse:
            gains = [stage.gains + smem.QUERY_GAIN]
            _rescale_rows(thread, stage.queries, factors + smem.QUERY_FACTOR, gains)
    smem.fence_and_sync()


def _piece(
    thread: ThreadCoords, matrix: Int32, window: Window, first: Int32
) -> tuple[Int32, Int64, Boolean]:
    """A thread's addresses in smem and global memory, and whether the sequence has their row."""
    row = first + 2 * (WARPS * thread.warp_group + thread.warp) + (thread.lane >> 4)
    tile = matrix + ((thread.lane >> 3) & 1) * TILE_BYTES
    offset = (Int64(window.top + row) * window.heads + window.head) * (2 * DIM)
    address = window.tensor + offset + Int64(16 * (thread.lane & 15))
    return tile + swizzled_offset(row, thread.lane & 7), address, row < window.tokens


def _store_piece(
    thread: ThreadCoords, matrix: Int32, window: Window, first: Int32, sums: Any
) -> None:
    source, target, is_owned = _piece(rematerialize(thread), matrix, window, first)
    words = ptx.load_shared(source, Int32, 4)
    if sums is not None:
        olds = unpack(ptx.load_global_or_zero(target, is_owned), sums)
        words = pack([x + y for x, y in zip(olds, unpack(words, sums), strict=True)], sums)
    ptx.store_global(target, words, only_if=is_owned)


@cute.jit
def store_rows_masked(
    thread: ThreadCoords, matrix: Int32, window: Window, sums: Constexpr = None
) -> None:
    """Store a last chunk's rows, or add them if `sums` is their type."""
    smem.fence_and_sync()
    for first in cutlass.range(0, window.tokens, _ROWS_AT_ONCE, unroll=1):
        _store_piece(thread, matrix, window, first, sums)
    smem.fence_and_sync()


@cute.jit
def load_rows_masked(thread: ThreadCoords, matrix: Int32, window: Window) -> None:
    """Rows past the end become zero."""
    for first in cutlass.range(0, CHUNK, _ROWS_AT_ONCE, unroll=1):
        target, source, is_owned = _piece(rematerialize(thread), matrix, window, first)
        ptx.store_shared(target, ptx.load_global_or_zero(source, is_owned))
