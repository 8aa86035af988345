"""Moves a consumer's half of a state between its registers and global memory."""

from collections.abc import Iterator
from itertools import islice

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Constexpr, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, WARP, select, unpack
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS, ThreadCoords
from gdn_ops._device.cute.tiles import SIDE, assign, elements
from gdn_ops._pools.rounding_cute import dither, dither_words
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import (
    IDENTITY,
    NO_STATE,
    locate_slab,
    scratch_address,
    scratch_offset,
    scratch_state,
    value_heads,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM, Call, Variant

# The key and the column of each of a thread's entries, from those of its first.
_ENTRIES = [(8 * (i // 4) + i % 2, 8 * (i // 2 % 2)) for i in range(DIM // 2)]
_LINE_BYTES = 128
# Moving its states is half the time of a one-chunk sequence, and none is read again.
_STREAMING = ".cs"


def first_entry(thread: ThreadCoords) -> tuple[Int32, Int32]:
    return 2 * (thread.lane & 3), SIDE * thread.warp_group + 16 * thread.warp + (thread.lane >> 2)


def _addresses(
    thread: ThreadCoords,
    matrix: Int64,
    by_key: Int64 | int,
    by_column: Int64 | int,
    itemsize: int = 4,
    K: int = DIM,
) -> Iterator[Int64]:
    key, column = first_entry(thread)
    first = matrix + itemsize * (Int64(key) * by_key + Int64(column) * by_column)
    for index, (key, column) in enumerate(_ENTRIES[: K // 2]):
        if index > 0 and index % 4 == 0:
            first += itemsize * 8 * by_key
            if not isinstance(by_key, int):  # or 64 offsets would crowd the uniform registers
                first = ptx.opaque(first)
        yield first + itemsize * (key % 8 * by_key + column * by_column)


def _given(variant: Variant, call: Call, index: Int32, head: Int32, column: Int32 | int) -> Int64:
    """A matrix of the initial states, or of the pool, from this column on."""
    by_index, by_head, _, by_column = call.strides.initial_state
    offset = index * by_index + head * by_head + column * by_column
    return call.at.initial_state + variant.state_dtype.itemsize * offset


def _scratch_addresses(thread: ThreadCoords, matrix: Int64) -> list[Int64]:
    """Of each four entries."""
    columns = WARPS * thread.warp_group + thread.warp
    firsts = [matrix + Int64(scratch_offset(columns, keys, thread.lane)) for keys in range(2)]
    return [first + 16 * WARP * keys for keys in range(0, DIM // 8, 2) for first in firsts]


def _given_addresses(
    variant: Variant, call: Call, thread: ThreadCoords, matrix: Int64, layout: str
) -> list[Int64]:
    """Of each entry, or of each pair if the matrix is K-contiguous.

    With constant strides, no access waits for the register of another's address. Other strides are
    opaque, or their multiples would be held in registers through every task. Pairing neighbours
    along V through shuffles is slower, since each half of a warp would then move half sectors.
    """
    dense = {"V": (variant.V, 1), "K": (1, variant.K)}
    by_key, by_column = dense.get(layout) or map(ptx.opaque, call.strides.initial_state[2:])
    itemsize = variant.state_dtype.itemsize
    addresses = list(_addresses(thread, matrix, by_key, by_column, itemsize, variant.K))
    return addresses[::2] if layout == "K" else addresses


def _load_given(
    variant: Variant, call: Call, thread: ThreadCoords, matrix: Int64, layout: str
) -> list[Float32]:
    dtype, addresses = variant.state_dtype, _given_addresses(variant, call, thread, matrix, layout)
    if layout != "K":
        loaded = [ptx.load_bits(address, dtype, _STREAMING) for address in addresses]
        return [ptx.widen(bits, dtype) for bits in loaded]
    if dtype == torch.float32:
        return [x for pair in addresses for x in ptx.load_global(pair, Float32, 2)]
    return unpack([ptx.load_global(pair, Int32)[0] for pair in addresses], ELEMENT_TYPES[dtype])


def prefetch_state(
    variant: Variant, call: Call, thread: ThreadCoords, source: Int32, head: Int32
) -> None:
    """Both producers call this, some chunks before the consumers load a dense given state."""
    K, V, (by_key, by_column) = variant.K, variant.V, call.strides.initial_state[2:]
    tidx = ((thread.warp_group & 1) * WARPS + thread.warp) * WARP + thread.lane
    first = _given(variant, call, source, head, 0) + Int64(tidx * _LINE_BYTES)
    is_dense = (by_key == V) & (by_column == 1) | (by_key == 1) & (by_column == K)
    lines = K * V * variant.state_dtype.itemsize // _LINE_BYTES
    for line in range(0, lines, 2 * WARP_GROUP):
        is_wanted = (source >= 0) & is_dense & (tidx < lines - line)
        ptx.prefetch_line(first + line * _LINE_BYTES, is_wanted)


def load_dense(thread: ThreadCoords, matrix: Int64) -> list[Float32]:
    return [ptx.load_global(address, Float32)[0] for address in _addresses(thread, matrix, DIM, 1)]


def load_scratch(thread: ThreadCoords, matrix: Int64, K: int = DIM) -> list[Float32]:
    addresses = _scratch_addresses(thread, matrix)[: K // 8]
    return [x for address in addresses for x in ptx.load_global(address, Float32, 4)]


def identity_times(thread: ThreadCoords, factor: Float32, K: int = DIM) -> list[Float32]:
    key, column = first_entry(thread)
    return [select(column - key == i - j, factor, 0.0) for i, j in _ENTRIES[: K // 2]]


@cute.jit
def load_state(
    variant: Constexpr,
    call: Call,
    thread: ThreadCoords,
    source: Int32,
    slab: Int32,
    state: cute.Tensor,
) -> None:
    K, (by_key, by_column) = variant.K, call.strides.initial_state[2:]
    matrix = _given(variant, call, source, *locate_slab(variant, slab))
    if source < IDENTITY:
        assign(state, load_scratch(thread, scratch_address(call, scratch_state(source), slab), K))
    elif source < 0:
        assign(state, identity_times(thread, select(source == IDENTITY, Float32(1.0), 0.0), K))
    elif cutlass.const_expr(variant.pool is not None):
        assign(state, _load_given(variant, call, thread, matrix, variant.pool_layout))
    elif (by_key == variant.V) & (by_column == 1):
        assign(state, _load_given(variant, call, thread, matrix, "V"))
    else:
        assign(state, _load_given(variant, call, thread, matrix, "strided"))


def _store_final(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    target: Int32,
    slab: Int32,
    state: cute.Tensor,
) -> None:
    dtype, (head, column) = variant.state_dtype, locate_slab(variant, slab)
    if variant.pool is None:
        index = Int64(target) * value_heads(variant, call) + head
        matrix = call.at.final_state + 4 * (index * (variant.K * variant.V) + column)
    else:
        matrix = _given(variant, call, target, head, column)
    addresses = _given_addresses(variant, call, thread, matrix, variant.pool_layout)
    if variant.pool_layout == "K":
        words = dither_words(elements(state), dtype)
        for address in addresses:
            ptx.store_global(address, list(islice(words, dtype.itemsize // 2)))
    else:
        for address, x in zip(addresses, dither(elements(state), dtype), strict=True):
            ptx.store_rounded(address, x, dtype, hint=_STREAMING)


def store_dense(thread: ThreadCoords, matrix: Int64, state: cute.Tensor) -> None:
    for address, entry in zip(_addresses(thread, matrix, DIM, 1), elements(state), strict=True):
        ptx.store_global(address, [entry])


def store_scratch(thread: ThreadCoords, matrix: Int64, state: cute.Tensor) -> None:
    """The chain reads DIM keys, so any that the state lacks are zero."""
    entries = elements(state) + [Float32(0.0)] * (DIM // 2 - cute.size(state))
    for i, address in enumerate(_scratch_addresses(thread, matrix)):
        ptx.store_global(address, entries[4 * i : 4 * i + 4])


@cute.jit
def store_state(
    variant: Constexpr,
    call: Call,
    thread: ThreadCoords,
    target: Int32,
    slab: Int32,
    state: cute.Tensor,
) -> None:
    if target >= 0:
        _store_final(variant, call, thread, target, slab, state)
    elif target != NO_STATE:
        store_scratch(thread, scratch_address(call, scratch_state(target), slab), state)
