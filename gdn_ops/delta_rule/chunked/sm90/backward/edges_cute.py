"""The gradients that pass through the states at a chunk's edges, as in `inter_gradients_triton`."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute.ptx import ELEMENT_TYPES
from gdn_ops._device.cute.tiles import TILE_BYTES, assign, elements, new_product, start_product
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward import terms_triton as terms
from gdn_ops.delta_rule.chunked.sm90.backward.fragments_cute import (
    load_rows,
    own_entries,
    row_dots,
    scale_rows,
)
from gdn_ops.delta_rule.chunked.sm90.backward.shared_cute import Stage
from gdn_ops.delta_rule.chunked.sm90.backward.tasks_cute import Job
from gdn_ops.delta_rule.chunked.sm90.backward.terms_cute import store_across, store_row_term
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import power_of_two
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import Seat
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM


def _start_state_product(total: cute.Tensor, rows: Int32, snapshot: Int32, dtype: Any) -> None:
    for half in range(2):
        left, right = rows + half * TILE_BYTES, snapshot + half * shared.ROWS_BYTES
        start_product(total, left, right, dtype, columns=DIM, transposed=False, add=half > 0)
    warpgroup.commit_group()


def _plus(xs: list[Float32], ys: list[Float32]) -> list[Float32]:
    return [x + y for x, y in zip(xs, ys, strict=True)]


def begin_d_queries(
    call: Call,
    seat: Seat,
    job: Job,
    chunk: Int32,
    stage: Stage,
    d_queries: cute.Tensor,
    as_reader: list[Float32],
    dtype: Any,
) -> None:
    """dq through the entering state."""
    warpgroup.fence()
    _start_state_product(d_queries, stage.values, shared.snapshot(seat), dtype)
    store_across(call, seat, job, chunk, dtype)
    gains = load_rows(seat, stage.gains + shared.QUERY_GAIN)
    warpgroup.wait_group(0)
    scale_rows(d_queries, gains)
    entering = row_dots(seat, d_queries, stage.queries, dtype)
    store_row_term(call, seat, job, chunk, terms.AS_READER_ROW.value, _plus(as_reader, entering))


def begin_d_keys(
    variant: Variant,
    call: Call,
    seat: Seat,
    job: Job,
    chunk: Int32,
    stage: Stage,
    d_keys: cute.Tensor,
    as_reader: list[Float32],
) -> None:
    """dk through the entering state, and through the leaving one."""
    dtype, carried = ELEMENT_TYPES[variant.dtype], new_product(DIM)
    warpgroup.fence()
    _start_state_product(d_keys, shared.d_values(seat), shared.snapshot(seat), dtype)
    _start_state_product(carried, shared.corrections(seat), shared.d_snapshot(seat), dtype)
    key_gains = load_rows(seat, stage.gains + shared.KEY_GAIN)
    carry_gains = load_rows(seat, stage.gains + shared.CARRY_GAIN)
    warpgroup.wait_group(0)
    entering, leaving = [Float32(0.0)] * 2, [Float32(0.0)] * 2
    for step in range(DIM // 16):
        both = zip(elements(d_keys, 8 * step, 8), elements(carried, 8 * step, 8), strict=True)
        keys = own_entries(seat, stage.keys, step, dtype)
        for i, (recalled, written) in enumerate(both):
            half = i // 2 % 2
            erased = recalled * -key_gains[half]
            entering[half] += erased * keys[i]
            leaving[half] += written * keys[i]
            assign(d_keys, [erased + written * carry_gains[half]], 8 * step + i)
    if variant.rescales_rows:
        factors = load_rows(seat, shared.factors(seat) + shared.KEY_FACTOR)
        leaving = [x / power_of_two(factor) for x, factor in zip(leaving, factors, strict=True)]
    store_row_term(
        call, seat, job, chunk, terms.AS_READER_ROW.value + 1, _plus(as_reader, entering)
    )
    store_row_term(call, seat, job, chunk, terms.LEAVING_ROW.value, leaving)
