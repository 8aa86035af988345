"""Moves a scanning group's half of a state between its registers and global memory."""

from collections.abc import Iterator

import cutlass.cute as cute
import torch
from cutlass import Constexpr, Float32, Int32, Int64

from gdn_ops._runtime.ptx_cute import load_bits, opaque, select, store_rounded, widen
from gdn_ops._runtime.tiles_cute import SIDE, assign, elements
from gdn_ops.chunk.hopper.shared_cute import Seat
from gdn_ops.chunk.hopper.tasks_cute import IDENTITY, NO_STATE, scratch_address, scratch_state
from gdn_ops.chunk.hopper.variant import DIM, STATE_BYTES, Call, Variant

# The key and the column of each of a thread's entries, from those of its first.
_ENTRIES = [(8 * (i // 4) + i % 2, 8 * (i // 2 % 2)) for i in range(DIM // 2)]


def _first_entry(seat: Seat) -> tuple[Int32, Int32]:
    return 2 * (seat.lane & 3), SIDE * seat.group + 16 * seat.warp + (seat.lane >> 2)


def _addresses(
    seat: Seat, matrix: Int64, by_key: Int64 | int, by_column: Int64 | int, itemsize: int = 4
) -> Iterator[Int64]:
    key, column = _first_entry(seat)
    first = matrix + itemsize * (Int64(key) * by_key + Int64(column) * by_column)
    for index, (key, column) in enumerate(_ENTRIES):
        if index > 0 and index % 4 == 0:
            first += itemsize * 8 * by_key
            if not isinstance(by_key, int):  # or 64 offsets would crowd the uniform registers
                first = opaque(first)
        yield first + itemsize * (key % 8 * by_key + column * by_column)


def _given(call: Call, index: Int32, head: Int32, itemsize: int) -> Int64:
    """A matrix of the initial states, or of the pool."""
    by_index, by_head = call.strides.initial_state[:2]
    return call.at.initial_state + itemsize * (index * by_index + head * by_head)


def _load(variant: Variant, call: Call, seat: Seat, source: Int32, head: Int32) -> list[Float32]:
    dtype = variant.pool or torch.float32
    matrix, (by_key, by_column) = _given(call, source, head, dtype.itemsize), _inner_strides(call)
    if variant.pool is None:
        is_given = source >= 0
        matrix = select(is_given, matrix, scratch_address(call, scratch_state(source), head))
        by_key, by_column = select(is_given, by_key, DIM), select(is_given, by_column, 1)
    addresses = _addresses(seat, matrix, by_key, by_column, dtype.itemsize)
    return [widen(bits, dtype) for bits in [load_bits(address, dtype) for address in addresses]]


def _inner_strides(call: Call) -> list[Int64]:
    """Opaque, or their multiples would be held in registers through every task."""
    return [opaque(stride) for stride in call.strides.initial_state[2:]]


@cute.jit
def load_state(
    variant: Constexpr, call: Call, seat: Seat, source: Int32, head: Int32, state: cute.Tensor
) -> None:
    if (source == NO_STATE) | (source == IDENTITY):
        key, column = _first_entry(seat)
        one = select(source == IDENTITY, Float32(1.0), 0.0)
        assign(state, [select(column - key == i - j, one, 0.0) for i, j in _ENTRIES])
    else:
        assign(state, _load(variant, call, seat, source, head))


def _store(
    variant: Variant, call: Call, seat: Seat, target: Int32, head: Int32, state: cute.Tensor
) -> None:
    dtype = variant.pool or torch.float32
    if variant.pool is None:
        final = call.at.final_state + (Int64(target) * call.sizes.value_heads + head) * STATE_BYTES
        matrix = select(target >= 0, final, scratch_address(call, scratch_state(target), head))
        addresses = _addresses(seat, matrix, DIM, 1)
    else:
        matrix, (by_key, by_column) = (
            _given(call, target, head, dtype.itemsize),
            _inner_strides(call),
        )
        addresses = _addresses(seat, matrix, by_key, by_column, dtype.itemsize)
    for address, entry in zip(addresses, elements(state), strict=True):
        store_rounded(address, entry, dtype)


@cute.jit
def store_state(
    variant: Constexpr, call: Call, seat: Seat, target: Int32, head: Int32, state: cute.Tensor
) -> None:
    if target != NO_STATE:
        _store(variant, call, seat, target, head, state)
