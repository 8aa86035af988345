"""The last pass's work on a chunk: dq, dk and the terms of the gates' gradients, from smem.

The formulas are those of `inter_gradients_triton` and `intra_gradients_triton`, and `terms_triton`
lays out the terms. Rows are tokens. The first warp group makes dq from do, the second dk from dv:

    slopes = (source u^T * D) diag(beta)
    gradient = gain (source S^T) + slopes k

The second also adds what only dk has: its path through dS, and both groups' slopes transposed.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute.fragments import (
    load_columns,
    load_rows,
    own_entries,
    own_row,
    row_dots,
    scale_rows,
    store_words,
)
from gdn_ops._device.cute.ptx import (
    ELEMENT_TYPES,
    WARP,
    asm,
    exp2,
    load_global,
    load_shared,
    pack,
    select,
    split,
    store_global,
    sync_threads,
    warp_product,
)
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS, Seat, afresh, quad_reduce
from gdn_ops._device.cute.tiles import (
    TILE_BYTES,
    TensorMap,
    assign,
    elements,
    new_product,
    start_product,
)
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward import terms_triton as terms
from gdn_ops.delta_rule.chunked.sm90.backward.copy_cute import (
    Job,
    Window,
    await_departure,
    chunk_number,
    d_v_window,
    request_replay,
    send_rows,
    tokens_from,
    top_of,
)
from gdn_ops.delta_rule.chunked.sm90.backward.shared_cute import VECTOR_BYTES, Stage, TensorMaps
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call, Variant
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import power_of_two
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM

_PAIRS_ADDED = 1  # a named barrier


def _term_address(call: Call, job: Job, chunk: Int32, row: Int32 | int, token: Int32) -> Int64:
    first = chunk_number(call, job, chunk) * (terms.HOPPER_TERMS.value * VECTOR_BYTES)
    return call.at.terms + first + Int64(row * VECTOR_BYTES + 4 * token)


def _store_row_term(
    call: Call, seat: Seat, job: Job, chunk: Int32, row: Int32 | int, parts: list[Float32]
) -> None:
    """A term, from each thread's parts for its two rows."""
    address = _term_address(call, job, chunk, row, own_row(seat) + 8 * (seat.lane & 1))
    total = select((seat.lane & 1) == 0, *quad_reduce(parts))
    store_global(address, [total], only_if=(seat.lane & 2) == 0)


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
    address = _term_address(call, job, chunk, terms.ACROSS_ROW.value, thread >> 1)
    store_global(address, [total], only_if=(thread & 1) == 0)


def _after_rescaling(variant: Variant, factors: list[Float32]) -> list[Float32]:
    """What is left of the l2norm's factors for the rows as they lie in shared memory."""
    return [x / power_of_two(x) for x in factors] if variant.rescales_rows else factors


def _own_factors(seat: Seat) -> Int32:
    return select(seat.group == 0, Int32(shared.QUERY_FACTOR), shared.KEY_FACTOR)


def _l2norm_factors(variant: Variant, seat: Seat) -> list[Float32]:
    if not variant.l2norm_qk:
        return [Float32(1.0)] * 2
    return load_rows(seat, shared.factors(seat) + _own_factors(seat))


def _fetch_l2norm_factors(call: Call, seat: Seat, job: Job, chunk: Int32) -> list[Float32]:
    """The same from global memory, once the next chunk's are on their way to shared memory."""
    first = call.at.factors + chunk_number(call, job, chunk) * shared.FACTORS_BYTES
    first += Int64(_own_factors(seat) + 4 * own_row(seat))
    return [load_global(first + more, Float32)[0] for more in (0, 32)]


def _through_l2norm(
    variant: Variant, seat: Seat, gradient: cute.Tensor, rows: Int32, factors: list[Float32]
) -> None:
    """The gradient already carries the factors; this takes off its part along the rows."""
    dtype = ELEMENT_TYPES[variant.dtype]
    dots = quad_reduce(row_dots(seat, gradient, rows, dtype))
    along = [x * f * f for x, f in zip(dots, _after_rescaling(variant, factors), strict=True)]
    for step in range(DIM // 16):
        entries = zip(
            elements(gradient, 8 * step, 8), own_entries(seat, rows, step, dtype), strict=True
        )
        assign(gradient, [x - y * along[i // 2 % 2] for i, (x, y) in enumerate(entries)], 8 * step)
    if variant.rescales_rows:
        scale_rows(gradient, [power_of_two(factor) for factor in factors])


def _start_state_product(total: cute.Tensor, rows: Int32, snapshot: Int32, dtype: Any) -> None:
    for half in range(2):
        left, right = rows + half * TILE_BYTES, snapshot + half * shared.ROWS_BYTES
        start_product(total, left, right, dtype, columns=DIM, transposed=False, add=half > 0)
    warpgroup.commit_group()


def _plus(xs: list[Float32], ys: list[Float32]) -> list[Float32]:
    return [x + y for x, y in zip(xs, ys, strict=True)]


def _begin_d_queries(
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
    scale_rows(d_queries, gains)
    entering = row_dots(seat, d_queries, stage.queries, dtype)
    _store_row_term(call, seat, job, chunk, terms.AS_READER_ROW.value, _plus(as_reader, entering))


def _begin_d_keys(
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
    _store_row_term(
        call, seat, job, chunk, terms.AS_READER_ROW.value + 1, _plus(as_reader, entering)
    )
    _store_row_term(call, seat, job, chunk, terms.LEAVING_ROW.value, leaving)


class PairSums(NamedTuple):
    as_reader: list[Float32]  # the thread's parts, for its two rows
    diagonal: list[Float32]  # likewise: OWN in the first group, WRITE_SCALE in the second
    as_writer: list[Float32]  # the warp's parts, for tokens 2 lane and 2 lane + 1


def _sum_columns(lane: Int32, sums: list[Float32]) -> list[Float32]:
    """Over the warp's rows. At each level a lane passes on half of its columns."""
    for distance in (16, 8, 4):
        is_upper, half = (lane & distance) != 0, len(sums) // 2
        sums = [
            select(is_upper, upper, lower)
            + cute.arch.shuffle_sync_bfly(select(is_upper, lower, upper), distance)
            for lower, upper in zip(sums[:half], sums[half:], strict=True)
        ]
    return sums


def _weights(variant: Variant, seat: Seat, row_factors: list[Float32]) -> list[Float32]:
    """The decay and both factors of each entry. Above the diagonal they may overflow."""
    running = shared.factors(seat) + shared.RUNNING
    rows, columns = load_rows(seat, running), load_columns(seat, running)
    weights = [exp2(rows[i // 2 % 2] - x) * row_factors[i // 2 % 2] for i, x in enumerate(columns)]
    if not variant.l2norm_qk:
        return weights
    keys = _after_rescaling(variant, load_columns(seat, shared.factors(seat) + shared.KEY_FACTOR))
    return [x * key for x, key in zip(weights, keys, strict=True)]


def _weigh_pairs(
    variant: Variant,
    seat: Seat,
    slopes: cute.Tensor,
    overlaps: cute.Tensor,
    row_factors: list[Float32],
) -> PairSums:
    """Await two products, and turn `slopes` into the gradient of `overlaps`.

    They are `do u.T` and `q k.T` in the first group, and `dv u.T` and `k k.T` in the second, where
    the diagonal has no gradient.
    """
    factors, zero = shared.factors(seat), Float32(0.0)
    diagonal = own_row(seat) - 2 * (seat.lane & 3)  # from the thread's first column
    last = diagonal - seat.group
    as_reader, as_writer = [zero] * 2, [zero] * 16
    own_slopes, own_pairs = [zero] * 2, [zero] * 2
    strengths = load_columns(seat, factors + shared.STRENGTH)
    weights = _weights(variant, seat, row_factors)
    warpgroup.wait_group(0)
    for block in range(4):
        entries = zip(elements(slopes, 8 * block, 8), elements(overlaps, 8 * block, 8), strict=True)
        for i, (slope, overlap) in enumerate(entries):
            right, half = i // 4, i // 2 % 2
            column = 16 * block + 8 * (right - half) + i % 2
            weight, strength = weights[8 * block + i], strengths[8 * block + i]
            weighted = select(last >= column, slope * weight, 0.0)
            pair = weighted * overlap
            if right == half:
                is_own = diagonal == column
                own_slopes[half] = select(is_own, slope, own_slopes[half])
                own_pairs[half] = select(is_own, pair, own_pairs[half])
                pair = select(is_own, zero, pair)
            as_reader[half] += pair * strength
            index = 4 * block + 2 * right + i % 2
            as_writer[index] = pair if half == 0 else as_writer[index] + pair
            assign(slopes, [weighted * strength], 8 * block + i)
    own = [select(seat.group == 0, *both) for both in zip(own_pairs, own_slopes, strict=True)]
    return PairSums(as_reader, own, _sum_columns(seat.lane, as_writer))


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
    factors = [x * sign for x in _after_rescaling(variant, _l2norm_factors(variant, seat))]
    sums = _weigh_pairs(variant, seat, slopes, overlaps, factors)
    store_words(seat, side.slopes, pack(elements(slopes), dtype))
    _store_row_term(call, seat, job, chunk, terms.OWN_ROW.value + seat.group, sums.diagonal)
    row = terms.AS_WRITER_ROW.value + WARPS * seat.group + seat.warp
    store_global(_term_address(call, job, chunk, row, 2 * seat.lane), sums.as_writer)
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
        _begin_d_queries(call, afresh(seat), job, chunk, stage, gradient, as_reader, dtype)
    else:
        _begin_d_keys(variant, call, afresh(seat), job, chunk, stage, gradient, as_reader)
    await_departure(seat)
    if is_split:
        shared.hand_over()
        here = afresh(seat)
        store_words(here, _own_side(here, stage).source, elements(low))
    shared.hand_over()
    request_replay(call, maps, seat, job, chunk - 1)
    if cutlass.const_expr(variant.l2norm_qk):
        factors = _fetch_l2norm_factors(call, afresh(seat), job, chunk)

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
        _through_l2norm(variant, here, gradient, side.rows, factors)
    store_words(here, side.gradient, pack(elements(gradient), dtype))
    shared.hand_over()
    if adds:
        _send(call, seat, job, chunk, stage, [maps.more_d_q, maps.more_d_k], dtype)
    else:
        _send(call, seat, job, chunk, stage, [maps.d_q, maps.d_k], None)
