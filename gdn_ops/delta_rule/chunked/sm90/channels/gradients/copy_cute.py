"""A chunk's way into smem. Lanes copy it, which lets them reorder its tokens and zero the rest."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import ROW_BYTES, TILE_BYTES, swizzled_offset
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM

_LINE_BYTES = 128
_ROWS_AT_ONCE = 16  # each has 16 pieces of 16 bytes


class Chunk(NamedTuple):
    index: Int32
    key_head: Int32
    head: Int32
    top: Int32  # from here on, its entry in the table
    tokens: Int32
    slot: Int32
    d_slot: Int32


def row_address(first: Int64, strides: Any, token: Int32, head: Int32, itemsize: int = 2) -> Int64:
    return first + itemsize * (Int64(token) * strides[0] + Int64(head) * strides[1])


def dense_strides(heads: Int32) -> tuple[Int64, int]:
    return Int64(heads) * DIM, DIM


def _row_and_piece(thread: ThreadCoords) -> tuple[Int32, Int32]:
    return 2 * smem.warp_in_block(thread) + (thread.lane >> 4), thread.lane & 15


def _copy_tokens(
    target: int, source: Int64, strides: Any, chunk: Chunk, thread: ThreadCoords
) -> None:
    place, piece = _row_and_piece(thread)
    token = smem.token_at(place)
    address = thread.smem + target + (piece >> 3) * TILE_BYTES + swizzled_offset(place, piece & 7)
    source = row_address(source, strides, chunk.top + token, chunk.head) + Int64(16 * piece)
    for step in range(CHUNK // _ROWS_AT_ONCE):
        offset, exists = step * _ROWS_AT_ONCE * ROW_BYTES, token < chunk.tokens - 4 * step
        ptx.cp_async_or_zero(address + offset, source + 8 * step * strides[0], exists)


def _copy_state(
    target: int, source: Int64, slots: Int32, slot: Int32, chunk: Chunk, thread: ThreadCoords
) -> None:
    row, piece = _row_and_piece(thread)
    address = thread.smem + target + (piece >> 3) * 2 * TILE_BYTES + swizzled_offset(row, piece & 7)
    source += (Int64(chunk.head) * slots + slot) * (2 * DIM * DIM)
    source += Int64(16 * smem.thread_in_block(thread))
    exists = (slot >= 0) & (chunk.tokens > 0)
    for first in range(0, DIM, _ROWS_AT_ONCE):
        ptx.cp_async_or_zero(address + first * ROW_BYTES, source + first * 2 * DIM, exists)


def _copy_inverse(call: Call, chunk: Chunk, thread: ThreadCoords) -> None:
    """The pieces of a row are swizzled by its block."""
    row, piece = _row_and_piece(thread)
    source = (Int64(chunk.head) * call.sizes.max_chunks + chunk.index) * (4 * CHUNK * CHUNK)
    source += call.at.inverses + Int64(16 * smem.thread_in_block(thread))
    for block in range(CHUNK // smem.BLOCK):
        offset = block * smem.BLOCK * 4 * CHUNK
        address = thread.smem + smem.INVERSE + 4 * CHUNK * row + 16 * (piece ^ block)
        ptx.cp_async_or_zero(address + offset, source + offset, chunk.tokens > 0)


def copies(call: Call, chunk: Chunk) -> list[Callable[[ThreadCoords], None]]:
    """One to start at each level of the chunk before, so that no warp queues behind them all."""
    at, sizes, dense = call.at, call.sizes, dense_strides(call.sizes.value_heads)
    return [
        functools.partial(_copy_state, smem.STATE, at.states, sizes.slots, chunk.slot, chunk),
        functools.partial(
            _copy_state, smem.D_STATE, at.d_states, sizes.d_slots, chunk.d_slot, chunk
        ),
        functools.partial(_copy_inverse, call, chunk),
        functools.partial(_copy_tokens, smem.RESIDUALS, at.residuals, dense, chunk),
        functools.partial(_copy_tokens, smem.D_OUTPUT, at.d_output, call.strides.d_output, chunk),
        functools.partial(_copy_tokens, smem.D_VALUE, at.d_value, dense, chunk),
    ]


def prefetch(variant: Variant, call: Call, thread: ThreadCoords, chunk: Chunk) -> None:
    """Into L2: q, k, g and beta, which go straight to registers."""
    at, strides, size = call.at, call.strides, variant.g.itemsize
    row, line = smem.thread_in_block(thread) >> 2, thread.lane & 3
    token, exists = chunk.top + row, row < chunk.tokens
    queries = row_address(at.q, strides.q, token, chunk.key_head)
    keys = row_address(at.k, strides.k, token, chunk.key_head)
    ptx.prefetch_line(ptx.select(line < 2, queries, keys) + Int64(_LINE_BYTES * (line & 1)), exists)
    gates = row_address(at.g, strides.g, token, chunk.head, size) + Int64(_LINE_BYTES * line)
    ptx.prefetch_line(gates, exists & (line < size))
    beta = row_address(at.beta, strides.beta, token, chunk.head, variant.beta.itemsize)
    ptx.prefetch_line(beta, exists & (line == 0))
