"""The verification, and the update with per-channel gates, in CuTe DSL. This imports the DSL.

Both have too much work on each token's operands for every thread to repeat it. So while the state
is on its way, each warp *stages* two tokens in smem, and a step is then four instructions for each
element. Launch and prefetch are those of `update_cute`.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr
from cutlass.cute.nvgpu import CacheEvictionPriority
from cutlass.cute.runtime import make_fake_stream

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP, select
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops._pools.rounding_cute import dither_words
from gdn_ops._runtime.launch import VECTOR_BYTES
from gdn_ops.delta_rule.recurrent import block_cute as blocks
from gdn_ops.delta_rule.recurrent import drafts_cute as drafts
from gdn_ops.delta_rule.recurrent import operands_cute as operands
from gdn_ops.delta_rule.recurrent.block_cute import WorkCoords, in_memory_order
from gdn_ops.delta_rule.recurrent.drafts_cute import Tables
from gdn_ops.delta_rule.recurrent.step_cute import dot, widen
from gdn_ops.delta_rule.recurrent.variant_cute import (
    Addresses,
    DraftAddresses,
    DraftGeometry,
    Geometry,
    Scalars,
    Variant,
)

SMEM_CARVEOUT = 40  # per cent: the records of as many blocks as the registers allow


class Call(NamedTuple):
    at: Addresses
    geometry: Geometry
    scalars: Scalars
    tables: Tables


class Pending(NamedTuple):
    """What a warp has requested of one token."""

    token: Int32
    inputs: list[cute.Tensor]
    indices: list[Int64]  # in a verification its slot; in a tree also its parent and that one's


def _tokens_per_warp(variant: Variant) -> int:
    return 1 if variant.tokens == "one" else 2


def _staged_tokens(variant: Variant) -> int:
    return 1 if variant.tokens == "one" else 2 * variant.tiling.warps


def _request(
    variant: Variant, call: Call, work: WorkCoords, start: Int64, firsts: list[Int32]
) -> list[Pending]:
    """Warp w takes the w-th token from each of `firsts`.

    One beyond the sequence's end is loaded too, from some row that exists. In a branch the
    compiler would convert the values at once, and so wait for them.
    """
    at, geometry, tables = call.at, call.geometry, call.tables
    tokens = [first + ptx.uniform(cute.arch.thread_idx()[0] // WARP) for first in firsts]
    readers = [drafts.given_slot] * (variant.drafts is not None)
    readers += [drafts.given_parent] * variant.is_tree
    entries = [[read(tables, work.sequence, Int64(t)) for read in readers] for t in tokens]
    pending = []
    for token, indices in zip(tokens, entries, strict=True):
        origin, row = work.sequence, Int64(0 if variant.tokens == "one" else token)
        if variant.tokens == "packed":
            origin, row = Int64(0), start + row
        if variant.tokens != "one":
            row = cutlass.min(row, geometry.length - 1)
        rows = blocks.token_rows(variant, at, geometry, work, origin, row)
        sources = operands.lane_inputs(variant, rows, work)
        pending.append(Pending(token, [cute.make_fragment_like(x) for x in sources], indices))
        blocks.fetch(sources, pending[-1].inputs)
    for indices in entries if variant.is_tree else ():
        indices.append(drafts.given_slot(tables, work.sequence, indices[1]))
    return pending


def _record_of(variant: Variant, records: Int32, token: Int32) -> operands.Record:
    return operands.record_at(variant, records, token & (_staged_tokens(variant) - 1))


def _stage_indices(call: Call, record: operands.Record, pending: Pending, live: Boolean) -> None:
    if pending.indices:
        t, (slot, *parent) = Int64(pending.token), pending.indices
        indices = [select(live, drafts.slot_or_none(call.tables, slot, t), -1)]
        if parent:
            indices += [select(live, drafts.start_of(call.tables, t, *parent), drafts.PREVIOUS)]
        ptx.store_shared(record.indices, indices, cute.arch.lane_idx() == 0)


@cute.jit
def _stage(
    variant: Constexpr,
    call: Call,
    records: Int32,
    pending: Constexpr,
    parameters: Constexpr,
    size: Int32,
    live: Boolean,
) -> None:
    for turn in cutlass.range_constexpr(len(pending)):
        if pending[turn].token < size:
            record = _record_of(variant, records, pending[turn].token)
            operands.stage(variant, record, pending[turn].inputs, parameters, call.scalars)
            _stage_indices(call, record, pending[turn], live)


@cute.jit
def _stage_later(
    variant: Constexpr, call: Call, records: Int32, block: Int32, first: Int32, live: Boolean
) -> None:
    """It derives all anew, or the registers that it needs would be taken in every step."""
    cute.arch.sync_threads()
    for turn in cutlass.range(_tokens_per_warp(variant), unroll=1):
        work = blocks.locate(variant, ptx.opaque(block))
        start, size = blocks.span(variant, call.at, call.geometry, work.sequence)
        pending = _request(variant, call, work, start, [first + turn * variant.tiling.warps])
        parameters = operands.lane_parameters(variant, call.at, work)
        _stage(variant, call, records, pending, parameters, size, live)
    cute.arch.sync_threads()


def _widen_into(variant: Variant, stored: cute.Tensor, state: cute.Tensor) -> None:
    words = elements(in_memory_order(cute.recast_tensor(stored, Int32)))
    assign(in_memory_order(state), ptx.widen_words(words, variant.dtypes.pool))


def _load_state(variant: Variant, tile: cute.Tensor, state: cute.Tensor) -> None:
    stored = cute.make_fragment_like(tile)
    cute.autovec_copy(tile, stored)
    _widen_into(variant, stored, state)


def _store_state(variant: Variant, state: cute.Tensor, tile: cute.Tensor) -> None:
    stored = cute.make_fragment_like(tile)
    words = dither_words(elements(in_memory_order(state)), variant.dtypes.pool)
    assign(in_memory_order(cute.recast_tensor(stored, Int32)), list(words))
    # A chain's stores are faster past L1, but a branch would find its parent's state there.
    priority = CacheEvictionPriority["NO_ALLOCATE" if variant.is_chain else "EVICT_NORMAL"]
    cute.autovec_copy(stored, tile, l1c_evict_priority=priority)


def _token_tile(variant: Variant, tables: Tables, work: WorkCoords, slot: Int32) -> cute.Tensor:
    return blocks.state_tile(variant, tables.at.token_pool, tables.geometry, work, Int64(slot))


def _step(
    variant: Variant,
    state: cute.Tensor,
    record: operands.Record,
    reduction_buffer: cute.Tensor | None,
    work: WorkCoords,
    token: Int32,
) -> list[Float32]:
    """Return the output. It is formed from the old state, so that no sum waits for another."""
    q, k, decays, v, beta, q_dot_k = operands.load_operands(variant, record, work)
    columns = [
        [x * decay for x, decay in zip(widen(state[None, column]), decays, strict=True)]
        for column in range(len(v))
    ]
    parts = [dot(column, vector) for vector in (k, q) for column in columns]
    sums = blocks.sum_over_keys(variant, reduction_buffer, work, token & 1, parts)
    corrections = [beta * (value - k_state) for value, k_state in zip(v, sums, strict=False)]
    for column, (decayed, correction) in enumerate(zip(columns, corrections, strict=True)):
        assign(state[None, column], [x + y * correction for x, y in zip(decayed, k, strict=True)])
    return [x + q_dot_k * y for x, y in zip(sums[len(v) :], corrections, strict=True)]


@cute.jit
def _run_block(variant: Constexpr, call: Call, block: Int32, block_count: Int32) -> None:
    at, geometry, tables = call.at, call.geometry, call.tables
    work, staged = blocks.locate(variant, block), _staged_tokens(variant)
    reduction_buffer = blocks.make_reduction_buffer(variant)
    smem_bytes = staged * operands.record_bytes(variant)
    records = Int32(cute.arch.alloc_smem(cutlass.Uint8, smem_bytes, VECTOR_BYTES).toint())
    blocks.prefetch_own_and_wait(variant, at, geometry, block, block_count)

    source = Int64(blocks.scalar(at.indices + work.sequence)[0])
    if const_expr(variant.prefetches):
        later_slot = blocks.slot_of_block(variant, at, block + geometry.lookahead, block_count)
    start, size = blocks.span(variant, at, geometry, work.sequence)
    if const_expr(variant.tokens == "packed"):
        first, end = blocks.owned_rows(at, geometry)
    parameters = operands.lane_parameters(variant, at, work)
    firsts = [Int32(turn * variant.tiling.warps) for turn in range(_tokens_per_warp(variant))]
    pending = _request(variant, call, work, start, firsts)
    cute.arch.sync_warp()  # or ptxas sinks these loads to their uses, one latency after another

    live = (source >= 0) & (source < geometry.slots) & (size > 0)
    tile = blocks.state_tile(variant, at.pool, geometry, work, source)
    initial = cute.make_fragment_like(tile)
    initial.fill(0.0)
    if live:
        cute.autovec_copy(tile, initial)
    if const_expr(variant.prefetches):
        blocks.prefetch_share(variant, at, geometry, block + geometry.lookahead, later_slot)
    _stage(variant, call, records, pending, parameters, size, live)
    if const_expr(variant.tokens == "packed"):
        blocks.zero_unowned_rows(variant, at, geometry, work, first, end)
    cute.arch.sync_threads()
    state = cute.make_fragment_like(initial, Float32)
    _widen_into(variant, initial, state)

    for token in cutlass.range(size, unroll=1):
        if (token > 0) & (token & (staged - 1) == 0):
            _stage_later(variant, call, records, block, token, live)
        record = _record_of(variant, records, token)
        if const_expr(variant.is_tree):
            parent = ptx.load_shared(record.indices + operands.WORD, Int32)[0]
            if parent == drafts.SOURCE:
                _widen_into(variant, initial, state)
            if parent >= 0:  # this very thread stored these elements
                _load_state(variant, _token_tile(variant, tables, work, parent), state)
        if const_expr(variant.drafts is not None):
            slot = ptx.load_shared(record.indices, Int32)[0]
        o = _step(variant, state, record, reduction_buffer, work, token)
        if const_expr(variant.drafts is not None):
            if slot >= 0:
                _store_state(variant, state, _token_tile(variant, tables, work, slot))
        blocks.write_output(variant, at.o, work, start + token, [select(live, x, 0.0) for x in o])

    if const_expr(variant.drafts is None):
        if live:
            _store_state(variant, state, tile)


@cute.kernel
def _staged_kernel(variant: Constexpr, call: Call) -> None:
    block, block_count = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    if const_expr(variant.drafts is None):
        _run_block(variant, call, block, block_count)
        blocks.assert_indices(variant, call.at, call.geometry)
    else:
        # The first blocks assert one sequence's indices each, beside the others' work.
        asserting = Int32(call.geometry.sequences)
        if block >= asserting:
            _run_block(variant, call, block - asserting, block_count - asserting)
        else:
            if const_expr(variant.prefetches):
                ptx.wait_for_previous_grid()
            drafts.assert_drafts(variant, call.at, call.geometry, call.tables)


@cute.jit
def _launch(
    variant: Constexpr,
    pointers: tuple,  # type: ignore[type-arg]
    geometry: Geometry,
    scalars: Scalars,
    draft_geometry: DraftGeometry,
    stream: Any,
) -> None:
    count = len(Addresses._fields)
    at, draft_at = Addresses._make(pointers[:count]), DraftAddresses._make(pointers[-3:])
    per_sequence = variant.HV * variant.blocks_per_head + int(variant.drafts is not None)
    _staged_kernel(variant, Call(at, geometry, scalars, Tables(draft_at, draft_geometry))).launch(
        grid=(Int32(geometry.sequences) * per_sequence, 1, 1),
        block=(variant.tiling.threads, 1, 1),
        stream=stream,
        min_blocks_per_mp=variant.blocks_per_sm,
        preferred_smem_carveout=SMEM_CARVEOUT,
        use_pdl=variant.prefetches,
    )


def compile_staged(variant: Variant, options: str) -> Any:
    """Return a function of `(pointers, Geometry, Scalars, DraftGeometry, stream)`.

    The pointers are `Addresses` and then `DraftAddresses`.
    """
    dtypes = [*variant.dtypes, *(variant.drafts or [None] * len(DraftAddresses._fields))]
    pointers = tuple(blocks.null_pointers(dtype or variant.dtypes.indices for dtype in dtypes))
    size = Int64(0)
    draft_geometry = DraftGeometry(size, size, size, size, (size, size), (size, size), Int32(0))
    numbers = (*blocks.sample_numbers(), draft_geometry)
    return cute.compile(_launch, variant, pointers, *numbers, make_fake_stream(), options=options)
