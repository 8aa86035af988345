"""The factors of the in-kernel l2norm, and the gradient through it."""

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from gdn_ops._device.cute.ptx import ELEMENT_TYPES, load_global, select
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward.fragments_cute import (
    load_rows,
    own_entries,
    own_row,
    row_dots,
    scale_rows,
    whole_rows,
)
from gdn_ops.delta_rule.chunked.sm90.backward.tasks_cute import Job, chunk_number
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import power_of_two
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import Seat
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM


def after_rescaling(variant: Variant, factors: list[Float32]) -> list[Float32]:
    """What is left of the l2norm's factors for the rows as they lie in shared memory."""
    return [x / power_of_two(x) for x in factors] if variant.rescales_rows else factors


def _own_factors(seat: Seat) -> Int32:
    return select(seat.group == 0, Int32(shared.QUERY_FACTOR), shared.KEY_FACTOR)


def l2norm_factors(variant: Variant, seat: Seat) -> list[Float32]:
    if not variant.l2norm_qk:
        return [Float32(1.0)] * 2
    return load_rows(seat, shared.factors(seat) + _own_factors(seat))


def fetch_l2norm_factors(call: Call, seat: Seat, job: Job, chunk: Int32) -> list[Float32]:
    """The same from global memory, once the next chunk's are on their way to shared memory."""
    first = call.at.factors + chunk_number(call, job, chunk) * shared.FACTORS_BYTES
    first += Int64(_own_factors(seat) + 4 * own_row(seat))
    return [load_global(first + more, Float32)[0] for more in (0, 32)]


def through_l2norm(
    variant: Variant, seat: Seat, gradient: cute.Tensor, rows: Int32, factors: list[Float32]
) -> None:
    """The gradient already carries the factors; this takes off its part along the rows."""
    dtype = ELEMENT_TYPES[variant.dtype]
    dots = whole_rows(row_dots(seat, gradient, rows, dtype))
    along = [x * f * f for x, f in zip(dots, after_rescaling(variant, factors), strict=True)]
    for step in range(DIM // 16):
        entries = zip(
            elements(gradient, 8 * step, 8), own_entries(seat, rows, step, dtype), strict=True
        )
        assign(gradient, [x - y * along[i // 2 % 2] for i, (x, y) in enumerate(entries)], 8 * step)
    if variant.rescales_rows:
        scale_rows(gradient, [power_of_two(factor) for factor in factors])
