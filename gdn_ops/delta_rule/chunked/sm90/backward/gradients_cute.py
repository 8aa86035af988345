"""A chunk's dq and dk, and the terms of its gates' gradients, from tiles in shared memory.

Rows are tokens. The first warp group makes dq from do, and the second dk from dv:

    slopes = weigh(source u^T)
    gradient = gain (source S^T) + slopes k

The second also adds what only dk has: its path through dS, and both groups' slopes transposed.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute.ptx import (
    ELEMENT_TYPES,
    asm,
    pack,
    select,
    split,
    store_global,
    sync_threads,
)
from gdn_ops._device.cute.tiles import TensorMap, assign, elements, new_product, start_product
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward import terms_triton as terms
from gdn_ops.delta_rule.chunked.sm90.backward.edges_cute import begin_d_keys, begin_d_queries
from gdn_ops.delta_rule.chunked.sm90.backward.fragments_cute import store_words
from gdn_ops.delta_rule.chunked.sm90.backward.l2norm_cute import (
    after_rescaling,
    fetch_l2norm_factors,
    l2norm_factors,
    through_l2norm,
)
from gdn_ops.delta_rule.chunked.sm90.backward.pairs_cute import weigh_pairs
from gdn_ops.delta_rule.chunked.sm90.backward.rows_cute import Window, await_departure, send_rows
from gdn_ops.delta_rule.chunked.sm90.backward.shared_cute import Stage, TensorMaps
from gdn_ops.delta_rule.chunked.sm90.backward.stages_cute import request_replay
from gdn_ops.delta_rule.chunked.sm90.backward.tasks_cute import Job, d_v_window, tokens_from, top_of
from gdn_ops.delta_rule.chunked.sm90.backward.terms_cute import store_row_term, term_address
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import WARPS, Seat, afresh
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM

_PAIRS_ADDED = 1  # a barrier


class Side(NamedTuple):
    """A group's tiles."""

    source: Int32  # do or dv. Its room then takes the low part of `slopes`
    rows: Int32  # q or k
    slopes: Int32  # the gradient of `rows k.T`, in the room of the scores or the inverse
    gradient: Int32  # where dq or dk waits for TMA


def _sides(seat: Seat, stage: Stage) -> tuple[Side, Side]:
    return (
        Side(stage.values, stage.queries, stage.scores, stage.values),
        Side(shared.d_values(seat), stage.keys, stage.inverse, stage.inverse),
    )


def _own_side(seat: Seat, stage: Stage) -> Side:
    return Side(
        *(select(seat.group == 0, *both) for both in zip(*_sides(seat, stage), strict=True))
    )


def _add_pairs(
    seat: Seat, stage: Stage, gradient: cute.Tensor, is_low: Boolean, group: int, dtype: Any
) -> None:
    sides = _sides(seat, stage)
    slopes = [select(is_low, side.source, side.slopes) for side in sides]
    options: dict[str, Any] = {"columns": DIM, "transposed": False, "add": True}
    warpgroup.fence()
    start_product(gradient, slopes[group], stage.keys, dtype, **options)
    for left, side in zip(slopes if group == 1 else [], sides, strict=False):
        start_product(gradient, left, side.rows, dtype, left_transposed=True, **options)
    warpgroup.commit_group()
    warpgroup.wait_group(0)


def _find_slopes(
    variant: Variant,
    call: Call,
    seat: Seat,
    job: Job,
    chunk: Int32,
    stage: Stage,
    slopes: cute.Tensor,
) -> list[Float32]:
    """Store them and their terms, but return the thread's parts of AS_READER."""
    dtype, side, overlaps = ELEMENT_TYPES[variant.dtype], _own_side(seat, stage), new_product()
    warpgroup.fence()
    start_product(slopes, side.source, shared.corrections(seat), dtype, columns=DIM)
    start_product(overlaps, side.rows, stage.keys, dtype, columns=DIM)
    warpgroup.commit_group()
    sign = select(seat.group == 0, call.scale, -1.0)
    factors = [x * sign for x in after_rescaling(variant, l2norm_factors(variant, seat))]
    sums = weigh_pairs(variant, seat, slopes, overlaps, factors)
    store_words(seat, side.slopes, pack(elements(slopes), dtype))
    store_row_term(call, seat, job, chunk, terms.OWN_ROW.value + seat.group, sums.diagonal)
    row = terms.AS_WRITER_ROW.value + WARPS * seat.group + seat.warp
    store_global(term_address(call, job, chunk, row, 2 * seat.lane), sums.as_writer)
    return sums.as_reader


def _send(
    call: Call, seat: Seat, job: Job, chunk: Int32, stage: Stage, maps: list[TensorMap], sums: Any
) -> None:
    rows = (call.sizes.key_heads, job.key_head, top_of(job, chunk), tokens_from(job, chunk))
    for side, address, tensor in zip(
        _sides(seat, stage), (call.at.d_q, call.at.d_k), maps, strict=True
    ):
        send_rows(seat, side.gradient, Window(address, *rows), tensor, sums)


@cute.jit
def take_gradients(
    variant: Constexpr,
    call: Call,
    maps: TensorMaps,
    seat: Seat,
    job: Job,
    chunk: Int32,
    turn: Int32,
    is_split: Boolean,
    adds: Boolean,
) -> None:
    """dv and the gradient of the leaving state must be in shared memory."""
    dtype, stage = ELEMENT_TYPES[variant.dtype], shared.reverse_stage(seat, turn)
    gradient, slopes = new_product(DIM), new_product()
    shared.wait_for(shared.replay_loaded(seat), turn & 1)
    send_rows(seat, shared.d_values(seat), d_v_window(call, job, chunk), maps.d_v)
    as_reader = _find_slopes(variant, call, afresh(seat), job, chunk, stage, slopes)
    low = cute.make_rmem_tensor(cute.size(slopes) // 2, Int32)
    low.fill(0)
    if is_split:  # among similar keys the sums over the slopes cancel
        assign(low, split(elements(slopes), dtype, 2)[1])
    if seat.group == 0:
        begin_d_queries(call, afresh(seat), job, chunk, stage, gradient, as_reader, dtype)
    else:
        begin_d_keys(variant, call, afresh(seat), job, chunk, stage, gradient, as_reader)
    await_departure(seat)
    if is_split:
        shared.hand_over()
        here = afresh(seat)
        store_words(here, _own_side(here, stage).source, elements(low))
    shared.hand_over()
    request_replay(call, maps, seat, job, chunk - 1)
    if cutlass.const_expr(variant.l2norm_qk):
        factors = fetch_l2norm_factors(call, afresh(seat), job, chunk)

    for part in cutlass.range(select(is_split, Int32(2), 1), unroll=1):
        if seat.group == 0:
            _add_pairs(seat, stage, gradient, part == 1, 0, dtype)
        else:
            _add_pairs(seat, stage, gradient, part == 1, 1, dtype)
    # The gradients take the room of operands: dk always, and dq if there were low parts.
    if is_split | (seat.group == 1):
        sync_threads(_PAIRS_ADDED, shared.THREADS)
    else:
        asm(f"bar.arrive {_PAIRS_ADDED}, {shared.THREADS};", [])
    here = afresh(seat)
    side = _own_side(here, stage)
    if cutlass.const_expr(variant.l2norm_qk):
        through_l2norm(variant, here, gradient, side.rows, factors)
    store_words(here, side.gradient, pack(elements(gradient), dtype))
    shared.hand_over()
    if adds:
        _send(call, seat, job, chunk, stage, [maps.more_d_q, maps.more_d_k], dtype)
    else:
        _send(call, seat, job, chunk, stage, [maps.d_q, maps.d_k], None)
