"""A preparing warp group: it loads q and k, and does all that needs no state."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gdn_ops._device.cute.ptx import (
    ELEMENT_TYPES,
    any_thread,
    expect_bytes,
    publish_to_async_proxy,
    select,
    store_shared,
)
from gdn_ops._device.cute.threads import WARP_GROUP, Seat, afresh, group_barrier, sync_group
from gdn_ops._device.cute.tiles import (
    ROW_BYTES,
    SIDE,
    TILE_BYTES,
    assign,
    elements,
    load_tile,
    prefetch_tile,
)
from gdn_ops.delta_rule.chunked.sm90.forward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import (
    chunk_gates,
    fetch_gates,
    head_parameters,
    key_factors_from,
    publish_vectors,
    rescales_rows,
    row_factors,
)
from gdn_ops.delta_rule.chunked.sm90.forward.inverse_cute import invert_diagonal_block
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import PREPARERS, TensorMaps
from gdn_ops.delta_rule.chunked.sm90.forward.states_cute import prefetch_state
from gdn_ops.delta_rule.chunked.sm90.forward.tasks_cute import (
    BOTH_HALVES,
    IDENTITY,
    Leg,
    Task,
    chunks_of,
    leg_of,
    legs_of,
    rounds_of_block,
    task_of_round,
)
from gdn_ops.delta_rule.chunked.sm90.forward.triangles_cute import (
    start_key_product,
    store_inverse,
    store_lower,
    store_scores,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, Call, Variant


class Job(NamedTuple):
    """What a preparer needs of a leg and a head."""

    start: Any
    end: Any
    silent: Any
    prefetches: Any  # whether this warp fetches a half of v
    head: Any
    key_head: Any


def _hold(job: Job, lane: Int32) -> Int32:
    """One register with a field in each lane. The products' descriptors need the uniform ones."""
    held = Int32(0)
    for index, field in enumerate(job):
        held = select(lane == index, Int32(field), held)
    return held


def _recall(held: Int32, *fields: str) -> list[Int32]:
    return [Int32(cute.arch.shuffle_sync(held, Job._fields.index(field))) for field in fields]


@cute.jit
def _request_tiles(maps: TensorMaps, seat: Seat, held: Int32, chunk: Int32, turn: Int32) -> None:
    """Start a chunk's tiles on their way, if the leg has that chunk."""
    start, end, prefetches = _recall(held, "start", "end", "prefetches")
    top = start + chunk * CHUNK
    if (top < end) & (seat.warp == 0):
        key_head, silent = _recall(held, "key_head", "silent")
        barrier, reads_out = shared.keys_loaded(seat, turn), chunk >= silent
        expect_bytes(barrier, select(reads_out, Int32(4 * TILE_BYTES), 2 * TILE_BYTES))
        for half in cutlass.range_constexpr(2):
            corner, offset = (top, key_head, half * SIDE), half * TILE_BYTES
            load_tile(maps.k, corner, shared.keys(seat, turn) + offset, barrier)
            if reads_out:
                load_tile(maps.q, corner, shared.queries(seat, turn) + offset, barrier)
    # The scanners have room to request v only one chunk ahead, so it should wait in L2.
    if (top < end) & (prefetches != 0):
        prefetch_tile(maps.v, (top, *_recall(held, "head"), (seat.warp - 1) * SIDE))


def _request_gates(
    variant: Variant, call: Call, lane: Int32, held: Int32, chunk: Int32
) -> list[Int32]:
    start, end, head = _recall(held, "start", "end", "head")
    return fetch_gates(variant, call, lane, head, start + chunk * CHUNK, end)


def _zero_keys_past(seat: Seat, turn: Int32, tokens: Int32) -> None:
    """They are another sequence's, and a NaN among them would spread as 0 * NaN."""
    for four in range(0, 16, 4):
        row = 16 * seat.warp + four + (seat.lane >> 3)
        address = shared.keys(seat, turn) + row * ROW_BYTES + 16 * (seat.lane & 7)
        for half in range(2):
            store_shared(address + half * TILE_BYTES, [Int32(0)] * 4, only_if=row >= tokens)
    publish_to_async_proxy()
    sync_group(seat)


@cute.jit
def _await_rows(
    variant: Constexpr, seat: Seat, turn: Int32, tokens: Int32, reads_out: cutlass.Boolean
) -> tuple[tuple[Float32, Float32], tuple[Float32, Float32]]:
    """Make k and q ready to multiply, and return the row factors that are needed by then."""
    shared.wait_for_keys(seat, turn)
    if tokens < CHUNK:
        _zero_keys_past(seat, turn, tokens)
    first, second = Float32(1.0), Float32(1.0)
    key_factors = (first, second)
    if reads_out:
        first, second = row_factors(variant, seat, shared.queries(seat, turn))
    if cutlass.const_expr(rescales_rows(variant)):
        key_factors = row_factors(variant, seat, shared.keys(seat, turn))
        sync_group(seat)
    return key_factors, (first, second)


@cute.jit
def _split_triangles(
    dtype: Constexpr, seat: Seat, turn: Int32, scale: Float32, reads_out: cutlass.Boolean
) -> None:
    """Start afresh, and keep two parts of everything. The group must have synchronised."""
    store_lower(seat, turn, start_key_product(seat, turn, shared.keys(seat, turn), dtype), 2)
    invert_diagonal_block(seat, shared.lower(seat, turn))
    sync_group(seat)
    shared.wait_until_scanned(seat, turn - 1)  # which may still read the low parts
    store_inverse(seat, turn, dtype, 2)
    if reads_out:
        sync_group(seat)  # the inverse borrowed their room
        product = start_key_product(seat, turn, shared.queries(seat, turn), dtype)
        store_scores(seat, turn, product, scale, dtype, 2)


def _look_ahead(
    variant: Variant,
    call: Call,
    maps: TensorMaps,
    seat: Seat,
    held: Int32,
    fetched: cute.Tensor,
    chunk: Int32,
    turn: Int32,
    reads_out: bool,
) -> None:
    """Store the scores, and request the group's next chunk while their product runs."""
    dtype, later = ELEMENT_TYPES[variant.dtype], chunk + PREPARERS
    if reads_out:
        product = start_key_product(seat, turn, shared.queries(seat, turn), dtype)
    assign(fetched, _request_gates(variant, call, seat.lane, held, later))
    sync_group(seat)  # the diagonal blocks are inverted
    shared.wait_until_scanned(seat, turn - PREPARERS)  # frees the triangles and the other stage
    _request_tiles(maps, seat, held, later, turn + PREPARERS)
    if reads_out:
        store_scores(seat, turn, product, call.scale, dtype, 1)


@cute.jit
def _prepare_leg(
    variant: Constexpr,
    call: Call,
    maps: TensorMaps,
    seat: Seat,
    task: Task,
    leg: Leg,
    head: Int32,
    first_turn: Int32,
) -> None:
    dtype, sizes = ELEMENT_TYPES[variant.dtype], call.sizes
    key_head = Uint32(head * sizes.key_heads) // Uint32(sizes.value_heads)
    halves = select(task.source != IDENTITY, task.halves & BOTH_HALVES, 0)
    prefetches = (halves << 1 >> seat.warp) & 1
    job = Job(leg.start, leg.start + leg.tokens, leg.silent, prefetches, head, key_head)
    held = _hold(job, seat.lane)
    first, fetched = (seat.group - first_turn) & 1, cute.make_rmem_tensor(4, Int32)
    _request_tiles(maps, seat, held, first, first_turn + first)
    assign(fetched, _request_gates(variant, call, seat.lane, held, first))
    parameters = cute.make_rmem_tensor(2, Float32)
    assign(parameters, head_parameters(variant, call, head))

    for chunk in cutlass.range(first, chunks_of(leg.tokens), PREPARERS, unroll=1):
        turn, tokens = first_turn + chunk, leg.tokens - chunk * CHUNK
        here, (silent,) = afresh(seat), _recall(held, "silent")
        reads_out = chunk >= silent
        key_factors, query_factors = _await_rows(variant, here, turn, tokens, reads_out)
        product = start_key_product(here, turn, shared.keys(here, turn), dtype)
        gates = chunk_gates(
            variant, call, here.lane, elements(fetched), elements(parameters), tokens
        )
        if cutlass.const_expr(variant.l2norm_qk and not rescales_rows(variant)):
            key_factors = key_factors_from(here, product)
        vectors = shared.vectors(here, turn)
        publish_vectors(variant, here, vectors, gates, key_factors, query_factors, call.scale)
        is_negative = cute.arch.fmin(*gates.strength) < 0.0
        sync_group(here)
        store_lower(afresh(seat), turn, product, 1)
        invert_diagonal_block(afresh(seat), shared.lower(seat, turn)[:1])
        ahead = (variant, call, maps, afresh(seat), held, fetched, chunk, turn)
        if reads_out:
            _look_ahead(*ahead, True)
        else:
            _look_ahead(*ahead, False)
        here = afresh(seat)
        is_large = store_inverse(here, turn, dtype, 1)
        is_split = any_thread(group_barrier(here), WARP_GROUP, is_negative | is_large)
        flag = [select(is_split, Int32(1), 0)]
        store_shared(shared.vectors(here, turn) + shared.IS_SPLIT, flag, only_if=shared.leads(here))
        if is_split:
            _split_triangles(dtype, here, turn, call.scale, reads_out)
            # Again, so that they need no registers meanwhile.
            assign(fetched, _request_gates(variant, call, here.lane, held, chunk + PREPARERS))
            assign(parameters, head_parameters(variant, call, *_recall(held, "head")))
        publish_to_async_proxy()
        cute.arch.mbarrier_arrive(shared.prepared(here, turn))


@cute.jit
def run_preparer(
    variant: Constexpr, call: Call, maps: TensorMaps, table: Int64, seat: Seat
) -> None:
    first_turn = Int32(0)
    for round in cutlass.range(rounds_of_block(call, table), unroll=1):
        task, head = task_of_round(call, table, round)
        prefetch_state(variant, call, afresh(seat), task.source, head)
        for index in cutlass.range(legs_of(variant, task), unroll=1):
            leg = leg_of(variant, call, task, index)
            if leg.tokens > 0:
                _prepare_leg(variant, call, maps, afresh(seat), task, leg, head, first_turn)
            first_turn += chunks_of(leg.tokens)
