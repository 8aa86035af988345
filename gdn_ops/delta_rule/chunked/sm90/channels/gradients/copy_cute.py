"""A chunk's way into smem. Lanes copy it, which lets them reorder its tokens and zero the rest."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from cutlass import BFloat16, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import ROW_BYTES, TILE_BYTES, swizzled_offset
from gdn_ops.delta_rule.chunked.sm90.channels.gradients import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM

_LINE_BYTES = 128
_ROWS_AT_ONCE = 16  # each has 16 pieces of 16 bytes
_INVERSE_BLOCKS = 10
_BLOCK_ROWS = 0b11_11_11_11_10_10_10_01_01_00  # two bits for each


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


def next_rows(address: Int64, pitch: Int32, rows: int) -> Int64:
    """In one instruction, which waits for no load that reads the address before it."""
    return ptx.asm(f"mad.wide.u32 $0, $1, {rows}, $2;", [Int64], pitch, address, pure=True)[0]


def _copy_tokens(
    target: int, source: Int64, strides: Any, chunk: Chunk, thread: ThreadCoords
) -> None:
    row, piece = _row_and_piece(thread)
    token, stride, tile_bytes = smem.token_at(row), 4, 2 * TILE_BYTES
    if target == smem.RESIDUALS:
        token, stride, tile_bytes = 2 * (row >> 2) + 4 * (row & 2) + (row & 1), 16, TILE_BYTES
    address = thread.smem + target + (piece >> 3) * tile_bytes + swizzled_offset(row, piece & 7)
    source = row_address(source, strides, chunk.top + token, chunk.head) + Int64(16 * piece)
    for step in range(CHUNK // _ROWS_AT_ONCE):
        offset, exists = step * _ROWS_AT_ONCE * ROW_BYTES, token < chunk.tokens - stride * step
        first = next_rows(source, Int32(strides[0]), 2 * stride * step)
        ptx.cp_async_or_zero(address + offset, first, exists)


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


def _inverse_blocks(thread: ThreadCoords) -> list[Int32]:
    """Two warps take a block at a time."""
    return [first + (smem.warp_in_block(thread) >> 1) for first in range(0, _INVERSE_BLOCKS, 4)]


def _inverse_address(call: Call, chunk: Chunk) -> Int64:
    index = Int64(chunk.head) * call.sizes.max_chunks + chunk.index
    return call.at.inverses + index * (_INVERSE_BLOCKS * 1024)


def fetch_inverse(call: Call, chunk: Chunk, thread: ThreadCoords) -> list[list[Int32]]:
    first = _inverse_address(call, chunk) + Int64(16 * smem.thread_in_block(thread))
    return [
        ptx.load_global_or_zero(first + 4096 * i, (block < _INVERSE_BLOCKS) & (chunk.tokens > 0))
        for i, block in enumerate(_inverse_blocks(thread))
    ]


def store_inverse(pieces: list[list[Int32]], thread: ThreadCoords) -> None:
    row, lane = 8 * (thread.warp & 1) + (thread.lane >> 2), thread.lane & 3
    for block, words in zip(_inverse_blocks(thread), pieces, strict=True):
        above = Int32(_BLOCK_ROWS) >> 2 * block & 3
        left = block - (above * (above + 1) >> 1)
        place = 8 * (row >> 1) + 2 * above + (row & 1)
        address = thread.smem + swizzled_offset(place, 2 * left + (lane >> 1)) + 8 * (lane & 1)
        parts = ptx.split(ptx.widen_words(words, torch.float32), BFloat16, 2)
        for tile, part in zip(smem.INVERSE, parts, strict=True):
            ptx.store_shared(address + tile, part, only_if=block < _INVERSE_BLOCKS)


def copies(call: Call, chunk: Chunk) -> list[Callable[[ThreadCoords], None]]:
    """Each starts at a level of the chunk before, so that no warp queues behind them all."""
    at, sizes, dense = call.at, call.sizes, dense_strides(call.sizes.value_heads)
    return [
        functools.partial(_copy_state, smem.STATE, at.states, sizes.slots, chunk.slot, chunk),
        functools.partial(
            _copy_state, smem.D_STATE, at.d_states, sizes.d_slots, chunk.d_slot, chunk
        ),
        functools.partial(_copy_tokens, smem.RESIDUALS, at.residuals, dense, chunk),
        functools.partial(_copy_tokens, smem.READERS, at.d_output, call.strides.d_output, chunk),
        functools.partial(_copy_tokens, smem.READERS + TILE_BYTES, at.d_value, dense, chunk),
    ]


def prefetch(variant: Variant, call: Call, chunk: Chunk, thread: ThreadCoords) -> None:
    """Into L2: q, k, g, beta and the inverse, for which smem has no room yet."""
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
    offset = _LINE_BYTES * smem.thread_in_block(thread)
    exists = (offset < _INVERSE_BLOCKS * 1024) & (chunk.tokens > 0)
    ptx.prefetch_line(_inverse_address(call, chunk) + Int64(offset), exists)
