"""Stores the terms of the gates' gradients, as `terms_triton` lays them out."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from gdn_ops._device.cute.ptx import WARP, load_shared, select, store_global, warp_product
from gdn_ops._device.cute.tiles import WARP_GROUP
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward import terms_triton as terms
from gdn_ops.delta_rule.chunked.sm90.backward.fragments_cute import own_row, whole_rows
from gdn_ops.delta_rule.chunked.sm90.backward.shared_cute import VECTOR_BYTES
from gdn_ops.delta_rule.chunked.sm90.backward.tasks_cute import Job, chunk_number
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import Seat


def term_address(call: Call, job: Job, chunk: Int32, row: Int32 | int, token: Int32) -> Int64:
    first = chunk_number(call, job, chunk) * (terms.HOPPER_TERMS.value * VECTOR_BYTES)
    return call.at.terms + first + Int64(row * VECTOR_BYTES + 4 * token)


def store_row_term(
    call: Call, seat: Seat, job: Job, chunk: Int32, row: Int32 | int, parts: list[Float32]
) -> None:
    """A term, from each thread's parts for its two rows."""
    address = term_address(call, job, chunk, row, own_row(seat) + 8 * (seat.lane & 1))
    total = select((seat.lane & 1) == 0, *whole_rows(parts))
    store_global(address, [total], only_if=(seat.lane & 2) == 0)


def store_across(call: Call, seat: Seat, job: Job, chunk: Int32, dtype: Any) -> None:
    """On tensor cores: the diagonal of a product pairs up the words that a lane gives it."""
    thread, sums = seat.warp * WARP + seat.lane, [[Float32(0.0)] * 4] * 4
    for index, offset in enumerate(range(0, shared.SNAPSHOT_BYTES, 16 * WARP_GROUP)):
        state, d_state = (
            load_shared(tiles + 16 * thread + offset, Int32, 4)
            for tiles in (shared.snapshot(seat), shared.d_snapshot(seat))
        )
        for half in range(2):
            which = 2 * (index % 2) + half
            sums[which] = warp_product(state, d_state[half::2], sums[which], dtype)
    even, odd = (sums[0][i] + sums[2][i] + sums[1][2 + i] + sums[3][2 + i] for i in range(2))
    column = (seat.lane >> 2) - 2 * (seat.lane & 3)
    total = select(column == 0, even, select(column == 1, odd, 0.0))
    total += cute.arch.shuffle_sync_bfly(total, 1)
    address = term_address(call, job, chunk, terms.ACROSS_ROW.value, thread >> 1)
    store_global(address, [total], only_if=(thread & 1) == 0)
