"""A chunk's dq and dk, and the terms of its gates' gradients, from tiles in shared memory.

The formulas are those of `edge_gradients_triton` and `pair_gradients_triton`. Rows are tokens. The
first warp group makes dq from do, and the second dk from dv, by the same code:

    gradient = gain (source S^T) + weigh(source u^T) k

The second then adds what only dk has, while the first sends dv out and takes <S, dS>.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._runtime.ptx_cute import (
    ELEMENT_TYPES,
    WARP,
    load_matrices,
    load_shared,
    pack,
    select,
    split,
    store_global,
    store_matrices,
    unpack,
    warp_product,
)
from gdn_ops._runtime.tiles_cute import (
    TILE_BYTES,
    WARP_GROUP,
    assign,
    elements,
    new_product,
    start_product,
)
from gdn_ops.chunk.hopper.backward import shared_cute as shared
from gdn_ops.chunk.hopper.backward import terms_triton as terms
from gdn_ops.chunk.hopper.backward.pairs_cute import (
    after_rescaling,
    load_rows,
    own_row,
    weigh_pairs,
)
from gdn_ops.chunk.hopper.backward.rows_cute import accumulate_rows, send_rows, window_of
from gdn_ops.chunk.hopper.backward.shared_cute import VECTOR_BYTES, Stage, TensorMaps
from gdn_ops.chunk.hopper.backward.stages_cute import request_replay
from gdn_ops.chunk.hopper.backward.tasks_cute import Job, chunk_number, tokens_from, top_of
from gdn_ops.chunk.hopper.backward.variant import Call, Variant
from gdn_ops.chunk.hopper.gates_cute import power_of_two
from gdn_ops.chunk.hopper.shared_cute import WARPS, Seat, afresh, own_rows
from gdn_ops.chunk.hopper.variant import DIM


class Side(NamedTuple):
    """A group's tiles."""

    source: Int32  # do or dv. Its room then takes the low part of `slopes`, and the gradient
    rows: Int32  # q or k
    slopes: Int32  # the gradient of `rows k.T`, in the room of the scores or the inverse


def _sides(seat: Seat, stage: Stage) -> tuple[Side, Side]:
    return (
        Side(stage.values, stage.queries, stage.scores),
        Side(shared.d_values(seat), stage.keys, stage.inverse),
    )


def _own_side(seat: Seat, stage: Stage) -> Side:
    return Side(
        *(select(seat.group == 0, *both) for both in zip(*_sides(seat, stage), strict=True))
    )


def _term(call: Call, job: Job, chunk: Int32, row: Int32 | int, token: Int32) -> Int64:
    first = chunk_number(call, job, chunk) * (terms.HOPPER_TERMS.value * VECTOR_BYTES)
    return call.at.terms + first + Int64(row * VECTOR_BYTES + 4 * token)


def _start_state_product(total: cute.Tensor, rows: Int32, snapshot: Int32, dtype: Any) -> None:
    for half in range(2):
        left, right = rows + half * TILE_BYTES, snapshot + half * shared.ROWS_BYTES
        start_product(total, left, right, dtype, columns=DIM, transposed=False, add=half > 0)
    warpgroup.commit_group()


def _own_entries(seat: Seat, rows: Int32, step: int, dtype: Any) -> list[Float32]:
    return unpack(load_matrices(own_rows(seat, rows, step)), dtype)


def _row_dots(seat: Seat, product: cute.Tensor, rows: Int32, dtype: Any) -> list[Float32]:
    """The thread's parts, for its two rows."""
    sums = [Float32(0.0)] * 4
    for step in range(DIM // 16):
        entries = zip(
            elements(product, 8 * step, 8), _own_entries(seat, rows, step, dtype), strict=True
        )
        for i, (x, y) in enumerate(entries):
            sums[i % 4] += x * y
    return [sums[0] + sums[1], sums[2] + sums[3]]


def _whole_rows(parts: list[Float32]) -> list[Float32]:
    for distance in (1, 2):
        parts = [x + cute.arch.shuffle_sync_bfly(x, distance) for x in parts]
    return parts


def _scale_rows(product: cute.Tensor, factors: list[Float32]) -> None:
    assign(product, [x * factors[i // 2 % 2] for i, x in enumerate(elements(product))])


def _store_across(call: Call, seat: Seat, job: Job, chunk: Int32, dtype: Any) -> None:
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
    address = _term(call, job, chunk, terms.ACROSS_ROW.value, thread >> 1)
    store_global(address, [total], only_if=(thread & 1) == 0)


def _plus(xs: list[Float32], ys: list[Float32]) -> list[Float32]:
    return [x + y for x, y in zip(xs, ys, strict=True)]


def _store_rows(
    call: Call, seat: Seat, job: Job, chunk: Int32, row: Int32 | int, parts: list[Float32]
) -> None:
    """A term, from each thread's parts for its two rows."""
    address = _term(call, job, chunk, row, own_row(seat) + 8 * (seat.lane & 1))
    total = select((seat.lane & 1) == 0, *_whole_rows(parts))
    store_global(address, [total], only_if=(seat.lane & 2) == 0)


def _store_words(seat: Seat, tiles: Int32, words: list[Int32]) -> None:
    for step in range(len(words) // 4):
        store_matrices(own_rows(seat, tiles, step), words[4 * step : 4 * step + 4])


def _start_queries(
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
    _store_across(call, seat, job, chunk, dtype)
    gains = load_rows(seat, stage.gains + shared.QUERY_GAIN)
    warpgroup.wait_group(0)
    _scale_rows(d_queries, gains)
    entering = _row_dots(seat, d_queries, stage.queries, dtype)
    _store_rows(call, seat, job, chunk, terms.AS_READER_ROW.value, _plus(as_reader, entering))


def _start_keys(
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
        keys = _own_entries(seat, stage.keys, step, dtype)
        for i, (recalled, written) in enumerate(both):
            half = i // 2 % 2
            erased = recalled * -key_gains[half]
            entering[half] += erased * keys[i]
            leaving[half] += written * keys[i]
            assign(d_keys, [erased + written * carry_gains[half]], 8 * step + i)
    if variant.rescales_rows:
        factors = load_rows(seat, shared.factors(seat) + shared.KEY_FACTOR)
        leaving = [x / power_of_two(factor) for x, factor in zip(leaving, factors, strict=True)]
    _store_rows(call, seat, job, chunk, terms.AS_READER_ROW.value + 1, _plus(as_reader, entering))
    _store_rows(call, seat, job, chunk, terms.LEAVING_ROW.value, leaving)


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


def _through_l2norm(
    variant: Variant, seat: Seat, gradient: cute.Tensor, rows: Int32, factors: list[Float32]
) -> None:
    """The gradient already carries the factors; this takes off its part along the rows."""
    dtype = ELEMENT_TYPES[variant.dtype]
    dots = _whole_rows(_row_dots(seat, gradient, rows, dtype))
    along = [x * f * f for x, f in zip(dots, after_rescaling(variant, factors), strict=True)]
    for step in range(DIM // 16):
        entries = zip(
            elements(gradient, 8 * step, 8), _own_entries(seat, rows, step, dtype), strict=True
        )
        assign(gradient, [x - y * along[i // 2 % 2] for i, (x, y) in enumerate(entries)], 8 * step)
    if variant.rescales_rows:
        _scale_rows(gradient, [power_of_two(factor) for factor in factors])


def _l2norm_factors(variant: Variant, seat: Seat) -> list[Float32]:
    if not variant.l2norm_qk:
        return [Float32(1.0)] * 2
    vector = select(seat.group == 0, Int32(shared.QUERY_FACTOR), shared.KEY_FACTOR)
    return load_rows(seat, shared.factors(seat) + vector)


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
    factors = [x * sign for x in after_rescaling(variant, _l2norm_factors(variant, seat))]
    sums = weigh_pairs(variant, seat, slopes, overlaps, factors)
    _store_words(seat, side.slopes, pack(elements(slopes), dtype))
    _store_rows(call, seat, job, chunk, terms.OWN_ROW.value + seat.group, sums.diagonal)
    row = terms.AS_WRITER_ROW.value + WARPS * seat.group + seat.warp
    store_global(_term(call, job, chunk, row, 2 * seat.lane), sums.as_writer)
    return sums.as_reader


def _send_d_values(call: Call, seat: Seat, job: Job, chunk: Int32) -> None:
    rows = (top_of(job, chunk), tokens_from(job, chunk), job.head, call.sizes.value_heads)
    send_rows(seat, shared.d_values(seat), window_of(call.at.d_v, *rows))


def _send(
    call: Call,
    seat: Seat,
    job: Job,
    chunk: Int32,
    tiles: Int32,
    gradient: cute.Tensor,
    adds: Boolean,
    dtype: Any,
) -> None:
    _store_words(seat, tiles, pack(elements(gradient), dtype))
    cute.arch.sync_warp()
    rows = (top_of(job, chunk), tokens_from(job, chunk), job.key_head, call.sizes.key_heads)
    window = window_of(select(seat.group == 0, call.at.d_q, call.at.d_k), *rows)
    accumulate_rows(seat, tiles, window, adds, dtype)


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
    if seat.group == 0:
        _send_d_values(call, afresh(seat), job, chunk)
    as_reader = _find_slopes(variant, call, afresh(seat), job, chunk, stage, slopes)
    low = cute.make_rmem_tensor(cute.size(slopes) // 2, Int32)
    low.fill(0)
    if is_split:  # among similar keys the sums over the slopes cancel
        assign(low, split(elements(slopes), dtype, 2)[1])
    if seat.group == 0:
        _start_queries(call, afresh(seat), job, chunk, stage, gradient, as_reader, dtype)
    else:
        _start_keys(variant, call, afresh(seat), job, chunk, stage, gradient, as_reader)
    if is_split:
        shared.hand_over()
        here = afresh(seat)
        _store_words(here, _own_side(here, stage).source, elements(low))
    factors = _l2norm_factors(variant, afresh(seat))
    shared.hand_over()
    request_replay(call, maps, seat, job, chunk - 1)

    for part in cutlass.range(select(is_split, Int32(2), 1), unroll=1):
        if seat.group == 0:
            _add_pairs(seat, stage, gradient, part == 1, 0, dtype)
        else:
            _add_pairs(seat, stage, gradient, part == 1, 1, dtype)
    if is_split:
        shared.hand_over()  # the gradient takes the room of the low parts
    here = afresh(seat)
    side = _own_side(here, stage)
    if cutlass.const_expr(variant.l2norm_qk):
        _through_l2norm(variant, here, gradient, side.rows, factors)
    _send(call, here, job, chunk, side.source, gradient, adds, dtype)
