"""A producer warp group: it loads q and k, and does all that needs no state."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import ELEMENT_TYPES, select
from gdn_ops._device.cute.threads import (
    WARP_GROUP,
    ThreadCoords,
    rematerialize,
    sync_warp_group,
    warp_group_barrier,
)
from gdn_ops._device.cute.tiles import (
    ROW_BYTES,
    SIDE,
    TILE_BYTES,
    assign,
    elements,
    tma_load,
    tma_prefetch,
)
from gdn_ops.delta_rule.chunked.sm90.forward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import (
    chunk_gates,
    fetch_gates,
    head_parameters,
    key_factors_from,
    l2norm_factors,
    rescales_rows,
    store_vectors,
)
from gdn_ops.delta_rule.chunked.sm90.forward.inverse_cute import invert_diagonal_block
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import (
    BOTH_HALVES,
    IDENTITY,
    Leg,
    Task,
    chunks_of,
    leg_of,
    legs_of,
    locate_slab,
    task_within_head,
    waves_of_block,
)
from gdn_ops.delta_rule.chunked.sm90.forward.smem_cute import PRODUCERS, TensorMaps
from gdn_ops.delta_rule.chunked.sm90.forward.states_cute import prefetch_state
from gdn_ops.delta_rule.chunked.sm90.forward.triangles_cute import (
    mma_with_keys,
    store_inverse,
    store_lower,
    store_scores,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, Call, Variant


class Job(NamedTuple):
    """What a producer needs of a leg and a head."""

    start: Any
    end: Any
    state_only: Any
    prefetches: Any  # the first column of the half of v that this warp fetches, or -1
    head: Any
    key_head: Any


def _to_lanes(job: Job, lane: Int32) -> Int32:
    """One register with a field in each lane. wgmma's descriptors need the uniform ones."""
    job_lanes = Int32(0)
    for index, field in enumerate(job):
        job_lanes = select(lane == index, Int32(field), job_lanes)
    return job_lanes


def _from_lanes(job_lanes: Int32, *fields: str) -> list[Int32]:
    return [Int32(cute.arch.shuffle_sync(job_lanes, Job._fields.index(field))) for field in fields]


@cute.jit
def _request_tiles(
    maps: TensorMaps, thread: ThreadCoords, job_lanes: Int32, chunk: Int32, iteration: Int32
) -> None:
    """Start a chunk's tiles on their way, if the leg has that chunk."""
    start, end, prefetches = _from_lanes(job_lanes, "start", "end", "prefetches")
    top = start + chunk * CHUNK
    if (top < end) & (thread.warp == 0):
        key_head, state_only = _from_lanes(job_lanes, "key_head", "state_only")
        barrier, has_output = smem.qk_full(thread, iteration), chunk >= state_only
        ptx.arrive_expect_tx(barrier, select(has_output, Int32(4 * TILE_BYTES), 2 * TILE_BYTES))
        for half in cutlass.range_constexpr(2):
            coord, offset = (top, key_head, half * SIDE), half * TILE_BYTES
            tma_load(maps.k, coord, smem.keys(thread, iteration) + offset, barrier)
            if has_output:
                tma_load(maps.q, coord, smem.queries(thread, iteration) + offset, barrier)
    # The consumers have room to request v only one chunk ahead, so it should wait in L2.
    if (top < end) & (prefetches >= 0):
        tma_prefetch(maps.v, (top, *_from_lanes(job_lanes, "head"), prefetches))


def _request_gates(
    variant: Variant, call: Call, lane: Int32, job_lanes: Int32, chunk: Int32
) -> list[Int32]:
    start, end, head = _from_lanes(job_lanes, "start", "end", "head")
    return fetch_gates(variant, call, lane, head, start + chunk * CHUNK, end)


def _zero_keys_past(thread: ThreadCoords, iteration: Int32, tokens: Int32) -> None:
    """They are another sequence's, and a NaN among them would spread as 0 * NaN."""
    for four in range(0, 16, 4):
        row = 16 * thread.warp + four + (thread.lane >> 3)
        address = smem.keys(thread, iteration) + row * ROW_BYTES + 16 * (thread.lane & 7)
        for half in range(2):
            ptx.store_shared(address + half * TILE_BYTES, [Int32(0)] * 4, only_if=row >= tokens)
    ptx.fence_proxy_async()
    sync_warp_group(thread)


@cute.jit
def _wait_for_qk(
    variant: Constexpr,
    thread: ThreadCoords,
    iteration: Int32,
    tokens: Int32,
    has_output: cutlass.Boolean,
) -> tuple[tuple[Float32, Float32], tuple[Float32, Float32]]:
    """Make k and q ready to multiply, and return the row factors that are needed by then."""
    smem.wait_qk_full(thread, iteration)
    if tokens < CHUNK:
        _zero_keys_past(thread, iteration, tokens)
    first, second = Float32(1.0), Float32(1.0)
    key_factors = (first, second)
    if has_output:
        first, second = l2norm_factors(variant, thread, smem.queries(thread, iteration))
    if cutlass.const_expr(rescales_rows(variant)):
        key_factors = l2norm_factors(variant, thread, smem.keys(thread, iteration))
        sync_warp_group(thread)
    return key_factors, (first, second)


@cute.jit
def _split_triangles(
    variant: Constexpr,
    thread: ThreadCoords,
    iteration: Int32,
    scale: Float32,
    has_output: cutlass.Boolean,
) -> None:
    """Start afresh, and keep two parts of everything. The warp group must have synchronised."""
    dtype = ELEMENT_TYPES[variant.dtype]
    acc = mma_with_keys(variant, thread, iteration, smem.keys(thread, iteration))
    store_lower(thread, iteration, acc, 2)
    invert_diagonal_block(thread, smem.lower(thread, iteration))
    sync_warp_group(thread)
    smem.wait_chunk_empty(thread, iteration - 1)  # which may still read the low parts
    store_inverse(thread, iteration, dtype, 2)
    if has_output:
        sync_warp_group(thread)  # the inverse borrowed their room
        scores = mma_with_keys(variant, thread, iteration, smem.queries(thread, iteration))
        store_scores(thread, iteration, scores, scale, dtype, 2)


def _look_ahead(
    variant: Variant,
    call: Call,
    maps: TensorMaps,
    thread: ThreadCoords,
    job_lanes: Int32,
    fetched: cute.Tensor,
    chunk: Int32,
    iteration: Int32,
    has_output: bool,
) -> None:
    """Store the scores, and request this producer's next chunk while their MMA runs."""
    dtype, later = ELEMENT_TYPES[variant.dtype], chunk + PRODUCERS
    if has_output:
        acc = mma_with_keys(variant, thread, iteration, smem.queries(thread, iteration))
    assign(fetched, _request_gates(variant, call, thread.lane, job_lanes, later))
    sync_warp_group(thread)  # the diagonal blocks are inverted
    smem.wait_chunk_empty(thread, iteration - PRODUCERS)  # frees the triangles and the other stage
    _request_tiles(maps, thread, job_lanes, later, iteration + PRODUCERS)
    if has_output:
        store_scores(thread, iteration, acc, call.scale, dtype, 1)


@cute.jit
def _prepare_leg(
    variant: Constexpr,
    call: Call,
    maps: TensorMaps,
    thread: ThreadCoords,
    task: Task,
    leg: Leg,
    slab: Int32,
    first_iteration: Int32,
) -> None:
    dtype, (head, column) = ELEMENT_TYPES[variant.dtype], locate_slab(variant, slab)
    key_head = Uint32(slab * call.sizes.key_heads) // Uint32(call.sizes.value_heads)
    halves = select(task.source != IDENTITY, task.halves & BOTH_HALVES, 0)
    has_half = (halves << 1 >> thread.warp) & 1 != 0
    prefetches = select(has_half, column + (thread.warp - 1) * SIDE, -1)
    job = Job(leg.start, leg.start + leg.tokens, leg.state_only, prefetches, head, key_head)
    job_lanes = _to_lanes(job, thread.lane)
    first, fetched = (thread.warp_group - first_iteration) & 1, cute.make_rmem_tensor(4, Int32)
    _request_tiles(maps, thread, job_lanes, first, first_iteration + first)
    assign(fetched, _request_gates(variant, call, thread.lane, job_lanes, first))
    parameters = cute.make_rmem_tensor(2, Float32)
    assign(parameters, head_parameters(variant, call, head))

    for chunk in cutlass.range(first, chunks_of(leg.tokens), PRODUCERS, unroll=1):
        iteration, tokens = first_iteration + chunk, leg.tokens - chunk * CHUNK
        here, (state_only,) = rematerialize(thread), _from_lanes(job_lanes, "state_only")
        has_output = chunk >= state_only
        key_factors, query_factors = _wait_for_qk(variant, here, iteration, tokens, has_output)
        acc = mma_with_keys(variant, here, iteration, smem.keys(here, iteration))
        gates = chunk_gates(
            variant, call, here.lane, elements(fetched), elements(parameters), tokens
        )
        if cutlass.const_expr(variant.l2norm_qk and not rescales_rows(variant)):
            key_factors = key_factors_from(here, acc)
        vectors = smem.vectors(here, iteration)
        store_vectors(variant, here, vectors, gates, key_factors, query_factors, call.scale)
        is_negative = cute.arch.fmin(*gates.beta) < 0.0
        sync_warp_group(here)
        store_lower(rematerialize(thread), iteration, acc, 1)
        invert_diagonal_block(rematerialize(thread), smem.lower(thread, iteration)[:1])
        ahead = (variant, call, maps, rematerialize(thread), job_lanes, fetched, chunk, iteration)
        if has_output:
            _look_ahead(*ahead, True)
        else:
            _look_ahead(*ahead, False)
        here = rematerialize(thread)
        is_large = store_inverse(here, iteration, dtype, 1)
        is_split = ptx.named_barrier_any(
            warp_group_barrier(here), WARP_GROUP, is_negative | is_large
        )
        flag = [select(is_split, Int32(1), 0)]
        ptx.store_shared(
            smem.vectors(here, iteration) + smem.IS_SPLIT, flag, only_if=smem.is_leader(here)
        )
        if is_split:
            _split_triangles(variant, here, iteration, call.scale, has_output)
            # Again, so that they need no registers meanwhile.
            assign(fetched, _request_gates(variant, call, here.lane, job_lanes, chunk + PRODUCERS))
            assign(parameters, head_parameters(variant, call, *_from_lanes(job_lanes, "head")))
        ptx.fence_proxy_async()
        cute.arch.mbarrier_arrive(smem.chunk_full(here, iteration))


@cute.jit
def run_producer(
    variant: Constexpr, call: Call, maps: TensorMaps, table: Int64, thread: ThreadCoords
) -> None:
    first_iteration = Int32(0)
    for wave in cutlass.range(waves_of_block(call, table), unroll=1):
        task, slab = task_within_head(variant, call, table, wave)
        prefetch_state(
            variant, call, rematerialize(thread), task.source, locate_slab(variant, slab)[0]
        )
        for index in cutlass.range(legs_of(variant, task), unroll=1):
            leg = leg_of(variant, call, task, index)
            if leg.tokens > 0:
                _prepare_leg(
                    variant, call, maps, rematerialize(thread), task, leg, slab, first_iteration
                )
            first_iteration += chunks_of(leg.tokens)
