"""Moves a scanning group's half of a state between its registers and global memory."""

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from gdn_ops._runtime.ptx_cute import load_global, opaque, select, store_global
from gdn_ops._runtime.tiles_cute import SIDE, assign, elements
from gdn_ops.chunk.hopper.shared_cute import Seat
from gdn_ops.chunk.hopper.tasks_cute import IDENTITY, NO_STATE, scratch_address, scratch_state
from gdn_ops.chunk.hopper.variant import DIM, STATE_BYTES, Call

# The key and the column of each of a thread's entries, from those of its first.
_ENTRIES = [(8 * (i // 4) + i % 2, 8 * (i // 2 % 2)) for i in range(DIM // 2)]


def _first_entry(seat: Seat) -> tuple[Int32, Int32]:
    return 2 * (seat.lane & 3), SIDE * seat.group + 16 * seat.warp + (seat.lane >> 2)


def _addresses(
    seat: Seat, matrix: Int64, by_key: Int64 | int, by_column: Int64 | int
) -> Iterator[Int64]:
    key, column = _first_entry(seat)
    first = matrix + 4 * (Int64(key) * by_key + Int64(column) * by_column)
    for index, (key, column) in enumerate(_ENTRIES):
        if index > 0 and index % 4 == 0:
            first += 4 * 8 * by_key
            if not isinstance(by_key, int):  # or 64 offsets would crowd the uniform registers
                first = opaque(first)
        yield first + 4 * (key % 8 * by_key + column * by_column)


@cute.jit
def load_state(call: Call, seat: Seat, source: Int32, head: Int32, state: cute.Tensor) -> None:
    if (source == NO_STATE) | (source == IDENTITY):
        key, column = _first_entry(seat)
        one = select(source == IDENTITY, Float32(1.0), 0.0)
        assign(state, [select(column - key == i - j, one, 0.0) for i, j in _ENTRIES])
    else:
        by_sequence, by_head, by_key, by_column = call.strides.initial_state
        matrix = call.at.initial_state + 4 * (source * by_sequence + head * by_head)
        is_given = source >= 0
        matrix = select(is_given, matrix, scratch_address(call, scratch_state(source), head))
        by_key, by_column = select(is_given, by_key, DIM), select(is_given, by_column, 1)
        addresses = _addresses(seat, matrix, by_key, by_column)
        assign(state, [load_global(address, Float32)[0] for address in addresses])


def _store_matrix(seat: Seat, matrix: Int64, state: cute.Tensor) -> None:
    for address, entry in zip(_addresses(seat, matrix, DIM, 1), elements(state), strict=True):
        store_global(address, [entry])


@cute.jit
def store_state(call: Call, seat: Seat, target: Int32, head: Int32, state: cute.Tensor) -> None:
    if target != NO_STATE:
        final = call.at.final_state + (Int64(target) * call.sizes.value_heads + head) * STATE_BYTES
        matrix = select(target >= 0, final, scratch_address(call, scratch_state(target), head))
        _store_matrix(seat, matrix, state)
