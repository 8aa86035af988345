"""The planning kernel, whose first block turns the sequences into tasks, the costliest first.

A sequence's share of the tokens earns each of its heads a share of the SMs, which it uses so:

    under 2 SMs   one task
    from 2        a task for each half of V
    from 3        segments, if they are allowed and the sequence is long
    from 4        else the halves in two parts, the later of which runs silently through the earlier

Only segments change the result's bits. With p SMs, a sequence is a *lead* and then p segments. A
segment maps its entering state S to `M S + B`. While one SM runs the lead, each of the others finds
the M and B of one segment, for all but the last. A chain turns each B into the state that leaves
its segment, and a second pass runs the segments side by side.

A pooled call goes no further than halves: a later part could overwrite a slot that the earlier has
yet to read, and without segments a request's bits never depend on its batch.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from gdn_ops._runtime.ptx_cute import (
    asm,
    follow_last_kernel,
    load_global,
    load_shared,
    select,
    store_global,
    store_shared,
)
from gdn_ops.chunk.hopper.tasks_cute import (
    BOTH_HALVES,
    IDENTITY,
    NO_STATE,
    Task,
    chunks_of,
    record_address,
    scratch_state,
    write_task,
)
from gdn_ops.chunk.hopper.variant import (
    CHUNK,
    DIM,
    FEWEST_SEGMENTS,
    SHORTEST_IN_SEGMENTS,
    SHORTEST_SEGMENT,
    Call,
    Variant,
)

PLAN_THREADS = 256
RANKS = 64  # of cost; tasks of one rank are in no particular order
COST_OF_SILENCE = 0.72  # a chunk without output, against one with
EARLIER_PART = 1 / (2 - COST_OF_SILENCE)  # of the chunks, so that both parts end together
LEAD = 2 * COST_OF_SILENCE  # in segments, so that it ends with the maps
SHORTEST_IN_PARTS = 8  # chunks
COST_OF_A_HALF = 0.7

# Counters in shared memory, in bytes.
_TOTAL_CHUNKS, _LONGEST, _SEGMENTS, _CHAINS = 0, 8, 12, 16
_RANK_SIZES = 32
_RANK_CURSORS = _RANK_SIZES + 4 * RANKS
_COUNTER_BYTES = _RANK_CURSORS + 4 * RANKS


class Division(NamedTuple):
    segments: Int32  # 0 if there are none
    tasks: Int32  # the lead, if there are segments
    rank: Int32
    maps: Int32  # tasks that find an M or a B
    map_rank: Int32


@cute.jit
def _edge(call: Call, index: Int32) -> Int32:
    """Clamped to the tensor, as in `gdn_ops._runtime.sequences`."""
    address = call.at.cu_seqlens + Int64(index) * call.sizes.edge_bytes
    edge = Int64(load_global(address, Int32)[0])
    if call.sizes.edge_bytes == 8:
        edge = asm("ld.global.b64 $0, [$1];", [Int64], address)[0]
    return Int32(cutlass.min(cutlass.max(edge, Int64(0)), Int64(call.sizes.length)))


@cute.jit
def _span(call: Call, sequence: Int32) -> tuple[Int32, Int32]:
    start, tokens = sequence * call.sizes.length, call.sizes.length
    if call.at.cu_seqlens != 0:
        start = _edge(call, sequence)
        tokens = cutlass.max(_edge(call, sequence + 1) - start, Int32(0))
    return start, tokens


def _route(call: Call, sequence: Int32) -> list[Int32]:
    """Its row of `Routes.records`."""
    return load_global(call.at.records + 16 * Int64(sequence), Int32, 4)


def _whole(variant: Variant, call: Call, sequence: Int32) -> Task:
    """The sequence as one task, which has no legs if it is to be skipped."""
    start, tokens = _span(call, sequence)
    is_short = select(tokens < CHUNK, Int32(1), 0)
    source = select(call.at.initial_state != 0, sequence, NO_STATE)
    target, legs = select(call.at.final_state != 0, sequence, NO_STATE), Int32(1)
    if variant.pool is not None:
        source, target, last, is_skipped = _route(call, sequence)
        tokens, legs = (select(is_skipped == 0, x, 0) for x in (tokens, last + 1 - target))
    return Task(start, tokens, Int32(0), is_short, Int32(BOTH_HALVES), source, target, legs)


def _claim(counter: Int32, count: Int32) -> Int32:
    return asm("atom.shared.add.s32 $0, [$1], $2;", [Int32], Int32(counter), Int32(count))[0]


def _divide(variant: Variant, call: Call, counters: Int32, whole: Task) -> Division:
    """A sequence's tasks beyond the first are at most twice its SMs, which bounds the tables."""
    sizes, chunks = call.sizes, chunks_of(whole.tokens)
    total = cutlass.max(
        asm("ld.shared.b64 $0, [$1];", [Int64], counters + _TOTAL_CHUNKS)[0], Int64(1)
    )
    quarters = Int32(Int64(chunks) * (4 * sizes.blocks) // (total * sizes.value_heads))
    segments = cutlass.min(quarters >> 2, chunks // SHORTEST_SEGMENT)
    is_long = (segments >= FEWEST_SEGMENTS) & (chunks >= SHORTEST_IN_SEGMENTS)
    segments = select(is_long & (sizes.segments > 0), Int32(segments), 0)
    # An outlier would finish last, and the short tasks can fill any gap that its halves leave.
    is_outlier = (quarters >= 5) & (Int64(chunks) * sizes.sequences >= 2 * total)
    tasks = select((quarters >= 8) | is_outlier, Int32(2), 1)
    if variant.pool is None:
        tasks = select((quarters >= 16) & (chunks >= SHORTEST_IN_PARTS), Int32(4), tasks)
    tasks = select(whole.legs > 0, tasks, 0)
    cost = Float32(chunks) * select(tasks > 1, Float32(COST_OF_A_HALF), 1.0)
    cost = select(segments > 0, _lead_chunks(chunks, segments), cost)
    longest = Float32(load_shared(counters + _LONGEST, Int32)[0] + 1)
    rank, map_rank = (
        cutlass.max(RANKS - 1 - Int32(x * RANKS / longest), Int32(0)) for x in (cost, cost / 2)
    )
    maps = cutlass.max(2 * segments - 2, Int32(0))
    return Division(segments, select(segments > 0, Int32(1), tasks), rank, maps, map_rank)


def _lead_chunks(chunks: Int32, segments: Int32) -> Float32:
    return Float32(chunks) * LEAD / (Float32(segments) + LEAD)


@cute.jit
def _write_halves(call: Call, first: Int32, tasks: Int32, whole: Task) -> None:
    earlier = Int32(Float32(chunks_of(whole.tokens)) * EARLIER_PART)
    for index in cutlass.range(tasks, unroll=1):
        is_earlier = index >= 2
        task = Task(
            whole.start,
            select(is_earlier, earlier * CHUNK, whole.tokens),
            select((tasks == 4) & (index < 2), earlier, 0),
            whole.is_short,
            select(tasks > 1, (index & 1) + 1, BOTH_HALVES),
            whole.source,
            select(is_earlier, Int32(NO_STATE), whole.target),
            whole.legs,
        )
        write_task(call.at.tasks, first + index, task)


@cute.jit
def _write_segments(
    call: Call, counters: Int32, first: Int32, division: Division, whole: Task
) -> None:
    at, count, chunks = call.at, division.segments, chunks_of(whole.tokens)
    first_segment = _claim(counters + _SEGMENTS, count)
    first_map = _claim(counters + _RANK_CURSORS + 4 * division.map_rank, division.maps)
    chain = record_address(at.chains, _claim(counters + _CHAINS, Int32(1)))
    store_global(chain, [first_segment, count])

    leading = Int32(_lead_chunks(chunks, count))
    top, each = leading * CHUNK, (chunks - leading) // count
    left_over = chunks - leading - each * count
    lead = Task(whole.start, top, 0, 0, BOTH_HALVES, whole.source, scratch_state(2 * first_segment))
    write_task(at.tasks, first, lead)
    for index in cutlass.range(count, unroll=1):
        entering, is_last = 2 * (first_segment + index), index == count - 1
        size = (each + select(index >= count - left_over, Int32(1), 0)) * CHUNK
        start, tokens = whole.start + top, cutlass.min(size, whole.tokens - top)
        target = select(is_last, whole.target, NO_STATE)
        task = Task(start, tokens, 0, 0, BOTH_HALVES, scratch_state(entering), target)
        write_task(at.segment_tasks, first_segment + index, task)
        if index < count - 1:
            for is_m in cutlass.range_constexpr(2):
                ends = (IDENTITY if is_m else NO_STATE, scratch_state(entering + 2 + is_m))
                task = Task(start, tokens, chunks_of(tokens), 0, BOTH_HALVES, *ends)
                write_task(at.tasks, first_map + 2 * index + is_m, task)
        top += tokens


@cute.jit
def _plan(variant: Constexpr, call: Call, thread: Int32, counters: Int32) -> None:
    sequences = call.sizes.sequences
    if thread < _COUNTER_BYTES // 4:
        store_shared(counters + 4 * thread, [Int32(0)])
    cute.arch.sync_threads()
    for sequence in cutlass.range(thread, sequences, PLAN_THREADS, unroll=1):
        chunks = chunks_of(_whole(variant, call, sequence).tokens)
        asm("red.shared.add.u64 [$0], $1;", [], counters + _TOTAL_CHUNKS, Int64(chunks))
        asm("red.shared.max.s32 [$0], $1;", [], counters + _LONGEST, chunks)
    cute.arch.sync_threads()
    for sequence in cutlass.range(thread, sequences, PLAN_THREADS, unroll=1):
        division = _divide(variant, call, counters, _whole(variant, call, sequence))
        _claim(counters + _RANK_SIZES + 4 * division.rank, division.tasks)
        _claim(counters + _RANK_SIZES + 4 * division.map_rank, division.maps)
    cute.arch.sync_threads()

    if thread <= RANKS:
        before = Int32(0)
        for four in cutlass.range_constexpr(0, RANKS, 4):
            ranks = load_shared(counters + _RANK_SIZES + 4 * four, Int32, 4)
            for i in cutlass.range_constexpr(4):
                before += select(four + i < thread, ranks[i], 0)
        if thread < RANKS:
            store_shared(counters + _RANK_CURSORS + 4 * thread, [before])
        else:
            store_global(call.at.tasks, [before])
    cute.arch.sync_threads()

    for sequence in cutlass.range(thread, sequences, PLAN_THREADS, unroll=1):
        whole = _whole(variant, call, sequence)
        division = _divide(variant, call, counters, whole)
        first = _claim(counters + _RANK_CURSORS + 4 * division.rank, division.tasks)
        if division.segments > 0:
            _write_segments(call, counters, first, division, whole)
        else:
            _write_halves(call, first, division.tasks, whole)
    cute.arch.sync_threads()
    if thread == 0:
        store_global(call.at.segment_tasks, load_shared(counters + _SEGMENTS, Int32))
        store_global(call.at.chains, load_shared(counters + _CHAINS, Int32))


@cute.jit
def _zero_unowned_rows(call: Call, thread: Int32, block: Int32) -> None:
    """The blocks take turns at the output's rows before the first sequence and after the last."""
    sizes = call.sizes
    first = _edge(call, Int32(0))
    owned = cutlass.max(_edge(call, sizes.sequences) - first, Int32(0))
    row_bytes = 2 * DIM * sizes.value_heads
    for index in cutlass.range(block, sizes.length - owned, sizes.blocks, unroll=1):
        row = call.at.output + Int64(select(index < first, index, index + owned)) * row_bytes
        for offset in cutlass.range(16 * thread, row_bytes, 16 * PLAN_THREADS, unroll=1):
            store_global(row + offset, [Int32(0)] * 4)


@cute.kernel
def plan_kernel(variant: Constexpr, call: Call) -> None:
    thread, block = Int32(cute.arch.thread_idx()[0]), Int32(cute.arch.block_idx()[0])
    counters = Int32(cute.arch.alloc_smem(Int32, _COUNTER_BYTES // 4, 16).toint())
    follow_last_kernel()
    if block == 0:
        _plan(variant, call, thread, counters)
    if call.at.cu_seqlens != 0:
        _zero_unowned_rows(call, thread, block)
