"""A producer warp group: it drives TMA, and does all that needs no state.

The first warps have the least of the inverse, so they have chores: one works out the gates of the
producer's next chunk, and two drive TMA. All four run the same code for the triangles, because the
producers' and the consumers' loops must together fit in the 32 KiB of the instruction cache.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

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
    TILE_BYTES,
    assign,
    elements,
)
from gdn_ops.delta_rule.chunked.sm90.forward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.forward.copies_cute import (
    Job,
    note_no_output,
    prefetch_values,
    request_qk,
    request_values,
    store_output,
)
from gdn_ops.delta_rule.chunked.sm90.forward.gates_cute import (
    chunk_gates,
    fetch_gates,
    fold_factors,
    head_parameters,
    key_entries,
    key_factors_from,
    l2norm_factors,
    query_entries,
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
    clear_tile,
    mma_of_rows,
    store_inverse,
    store_lower,
    store_scores,
    store_split_lower,
    store_split_scores,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, Call, Variant

GATES_WARP = 0


def _request_gates(
    variant: Variant, call: Call, lane: Int32, job: Job, chunk: Int32
) -> list[Int32]:
    return fetch_gates(variant, call, lane, job.head, job.start + chunk * CHUNK, job.end)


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
def _multiply_keys(
    variant: Constexpr, thread: ThreadCoords, iteration: Int32, tokens: Int32, has_output: Boolean
) -> cute.Tensor:
    """Issue `k k.T`, and fold the l2norm's factors into the vectors."""
    keys, vectors = smem.keys(thread, iteration), smem.vectors(thread, iteration)
    smem.wait_qk_full(thread, iteration)
    if tokens < CHUNK:
        _zero_keys_past(thread, iteration, tokens)
    if cutlass.const_expr(rescales_rows(variant)):
        fold_factors(key_entries(thread, vectors), l2norm_factors(variant, thread, keys))
        sync_warp_group(thread)
    acc = mma_of_rows(variant, keys, keys)
    if cutlass.const_expr(variant.l2norm_qk):
        if has_output:
            queries = smem.queries(thread, iteration)
            fold_factors(query_entries(thread, vectors), l2norm_factors(variant, thread, queries))
        if cutlass.const_expr(not rescales_rows(variant)):
            fold_factors(key_entries(thread, vectors), key_factors_from(thread, acc))
        sync_warp_group(thread)
    return acc


@cute.jit
def _split_triangles(
    variant: Constexpr, thread: ThreadCoords, iteration: Int32, scale: Float32, has_output: Boolean
) -> None:
    """Start afresh, and keep two parts of everything. The warp group must have synchronised."""
    dtype, keys = ELEMENT_TYPES[variant.dtype], smem.keys(thread, iteration)
    flag = smem.vectors(thread, iteration) + smem.IS_SPLIT
    ptx.store_shared(flag, [Int32(1)], only_if=smem.is_leader(thread))
    store_split_lower(thread, iteration, mma_of_rows(variant, keys, keys))
    invert_diagonal_block(thread, smem.lower(thread, iteration))
    smem.wait_chunk_empty(thread, iteration - 1)  # which may still read the low parts
    clear_tile(thread, smem.inverse(thread, iteration)[1])
    sync_warp_group(thread)
    store_inverse(thread, iteration, dtype, 2)
    sync_warp_group(thread)  # the inverse borrowed the scores' room
    if has_output:
        scores = mma_of_rows(variant, smem.queries(thread, iteration), keys)
        store_split_scores(thread, iteration, scores, scale, dtype)
    else:
        clear_tile(thread, smem.scores(thread, iteration)[0])


def _finish_scores(
    variant: Variant,
    maps: TensorMaps,
    thread: ThreadCoords,
    job: Job,
    chunk: Int32,
    iteration: Int32,
    has_output: bool,
) -> None:
    """Store the scores, and drive TMA while their MMA runs."""
    if has_output:
        acc = mma_of_rows(variant, smem.keys(thread, iteration), smem.queries(thread, iteration))
    sync_warp_group(thread)  # the diagonal blocks are inverted
    smem.wait_chunk_empty(thread, iteration - PRODUCERS)  # frees the triangles and the other stage
    request_qk(maps, thread, job, chunk + PRODUCERS, iteration + PRODUCERS)
    store_output(maps, thread, iteration)
    if has_output:
        store_scores(thread, iteration, acc, ELEMENT_TYPES[variant.dtype])


def _store_gates(
    variant: Variant,
    call: Call,
    thread: ThreadCoords,
    fetched: list[Int32],
    parameters: cute.Tensor,
    iteration: Int32,
    tokens: Int32,
) -> None:
    gates = chunk_gates(variant, call, thread.lane, fetched, elements(parameters), tokens)
    store_vectors(thread.lane, smem.vectors(thread, iteration), gates, call.scale)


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
    head, column = locate_slab(variant, slab)
    key_head = Uint32(slab * call.sizes.key_heads) // Uint32(call.sizes.value_heads)
    value_head = select(task.source == IDENTITY, call.sizes.value_heads, head)
    heads = (head, key_head, value_head, column, task.halves & BOTH_HALVES)
    job = Job(*map(ptx.uniform, (leg.start, leg.start + leg.tokens, leg.state_only, *heads)))
    first = (thread.warp_group - first_iteration) & 1
    request_qk(maps, thread, job, first, first_iteration + first)
    parameters = cute.make_rmem_tensor(2, Float32)
    parameters.fill(0.0)
    if cute.arch.vote_any_sync(thread.warp == GATES_WARP):
        bits = _request_gates(variant, call, thread.lane, job, first)
        assign(parameters, head_parameters(variant, call, head))
        ahead = (first_iteration + first, leg.tokens - first * CHUNK)
        _store_gates(variant, call, thread, bits, parameters, *ahead)
    sync_warp_group(thread)

    for chunk in cutlass.range(first, chunks_of(leg.tokens), PRODUCERS, unroll=1):
        iteration, tokens = first_iteration + chunk, leg.tokens - chunk * CHUNK
        has_output = chunk >= job.state_only
        acc = _multiply_keys(variant, rematerialize(thread), iteration, tokens, has_output)
        store_lower(rematerialize(thread), iteration, acc)
        here, fetched = rematerialize(thread), cute.make_rmem_tensor(4, Int32)
        fetched.fill(0)  # what one path leaves unset, ptxas keeps alive all around the loop
        if cute.arch.vote_any_sync(here.warp == GATES_WARP):
            assign(fetched, _request_gates(variant, call, here.lane, job, chunk + PRODUCERS))
        prefetch_values(maps, here, job, chunk)
        invert_diagonal_block(here, smem.lower(thread, iteration)[:1])
        place = (variant, maps, rematerialize(thread), job, chunk, iteration)
        if has_output:
            _finish_scores(*place, True)
        else:
            _finish_scores(*place, False)
        here = rematerialize(thread)
        request_values(maps, here, job, chunk, iteration)
        is_split = store_inverse(here, iteration, ELEMENT_TYPES[variant.dtype], 1)
        if cute.arch.vote_any_sync(here.warp == GATES_WARP):
            is_negative = ptx.load_shared(smem.vectors(here, iteration) + smem.IS_SPLIT, Int32)[0]
            later = (iteration + PRODUCERS, tokens - PRODUCERS * CHUNK)
            _store_gates(variant, call, here, elements(fetched), parameters, *later)
            is_split |= is_negative != 0
        if ptx.named_barrier_any(warp_group_barrier(here), WARP_GROUP, is_split):
            _split_triangles(variant, here, iteration, call.scale, has_output)
            # Again, so that they need no registers meanwhile.
            assign(parameters, head_parameters(variant, call, job.head))
        ptx.fence_proxy_async()
        cute.arch.mbarrier_arrive(smem.chunk_full(here, iteration))


@cute.jit
def run_producer(
    variant: Constexpr, call: Call, maps: TensorMaps, table: Int64, thread: ThreadCoords
) -> None:
    first_iteration = Int32(0)
    clear_tile(thread, smem.inverse(thread, thread.warp_group)[0])
    clear_tile(thread, smem.scores(thread, thread.warp_group)[0])
    note_no_output(thread)
    for wave in cutlass.range(waves_of_block(call, table), unroll=1):
        task, slab = task_within_head(variant, call, table, wave)
        head = locate_slab(variant, slab)[0]
        prefetch_state(variant, call, rematerialize(thread), task.source, head)
        for index in cutlass.range(legs_of(variant, task), unroll=1):
            leg = leg_of(variant, call, task, index)
            if leg.tokens > 0:
                _prepare_leg(
                    variant, call, maps, rematerialize(thread), task, leg, slab, first_iteration
                )
            first_iteration += chunks_of(leg.tokens)
    latest = first_iteration - 1 - ((first_iteration - 1 - thread.warp_group) & 1)
    smem.wait_chunk_empty(thread, latest)
    store_output(maps, thread, latest)
    cute.arch.cp_async_bulk_wait_group(0, read=True)
