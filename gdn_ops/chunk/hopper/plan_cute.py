"""The planning kernel, whose first block turns the sequences into tasks, the costliest first.

A sequence's share of the tokens earns each of its heads a share of the SMs, which it uses so:

    under 2 SMs   one task
    from 2        a task for each half of V
    from 4        also two parts, of which the later first runs silently through the earlier
    from 8        segments, if they are allowed

Only segments change the result's bits. Segment s maps its entering state S to `M S + B`. The map
tasks compute M and B, a chain turns each B into the state that leaves the segment, and the tasks
proper start from those.

A pooled call goes no further than halves: a later part could overwrite a slot that the earlier has
yet to read, and without segments a request's bits never depend on its batch.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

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
    SHORTEST_SEGMENT,
    Call,
    Variant,
)

PLAN_THREADS = 256
RANKS = 64  # of cost; tasks of one rank are in no particular order
EARLIER_PART = 0.78  # of the chunks: both parts end together if a silent chunk costs 0.72
SHORTEST_IN_PARTS = 8  # chunks
COST_OF_A_HALF = 0.6

# Counters in shared memory, in bytes.
_TOTAL_CHUNKS, _LONGEST, _SEGMENTS, _MAP_TASKS, _CHAINS = 0, 8, 12, 16, 20
_RANK_SIZES = 32
_RANK_CURSORS = _RANK_SIZES + 4 * RANKS
_COUNTER_BYTES = _RANK_CURSORS + 4 * RANKS


class Division(NamedTuple):
    segments: Int32  # 0 if there are none
    tasks: Int32
    rank: Int32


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
    """A sequence's tasks beyond the first never outnumber its SMs, which bounds the tables."""
    sizes, chunks = call.sizes, chunks_of(whole.tokens)
    total = cutlass.max(
        asm("ld.shared.b64 $0, [$1];", [Int64], counters + _TOTAL_CHUNKS)[0], Int64(1)
    )
    quarters = Int32(Int64(chunks) * (4 * sizes.blocks) // (total * sizes.value_heads))
    segments = cutlass.min(quarters >> 2, chunks // SHORTEST_SEGMENT)
    segments = select((segments >= FEWEST_SEGMENTS) & (sizes.segments > 0), Int32(segments), 0)
    # An outlier would finish last, and the short tasks can fill any gap that its halves leave.
    is_outlier = (quarters >= 5) & (Int64(chunks) * sizes.sequences >= 2 * total)
    tasks = select((quarters >= 8) | is_outlier, Int32(2), 1)
    if variant.pool is None:
        tasks = select((quarters >= 16) & (chunks >= SHORTEST_IN_PARTS), Int32(4), tasks)
    tasks = select(whole.legs > 0, tasks, 0)
    cost = cutlass.Float32(chunks) * select(tasks > 1, cutlass.Float32(COST_OF_A_HALF), 1.0)
    cost = select(segments > 0, cutlass.Float32(chunks) / cutlass.Float32(segments), cost)
    longest = cutlass.Float32(load_shared(counters + _LONGEST, Int32)[0] + 1)
    rank = cutlass.max(RANKS - 1 - Int32(cost * RANKS / longest), Int32(0))
    return Division(segments, select(segments > 0, segments, tasks), rank)


@cute.jit
def _write_halves(call: Call, first: Int32, tasks: Int32, whole: Task) -> None:
    earlier = Int32(cutlass.Float32(chunks_of(whole.tokens)) * EARLIER_PART)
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
def _write_segments(call: Call, counters: Int32, first: Int32, count: Int32, whole: Task) -> None:
    """The first segment needs no M, since its entering state is known. The last needs no map."""
    at, chunks = call.at, Int64(chunks_of(whole.tokens))
    first_segment = _claim(counters + _SEGMENTS, count)
    first_map = _claim(counters + _MAP_TASKS, 2 * count - 3)
    chain = record_address(at.chains, _claim(counters + _CHAINS, Int32(1)))
    store_global(chain, [first_segment, count])
    for index in cutlass.range(count, unroll=1):
        top = Int32(chunks * index // count) * CHUNK
        end = Int32(cutlass.min(chunks * (index + 1) // count * CHUNK, Int64(whole.tokens)))
        b, is_last = 2 * (first_segment + index), index == count - 1
        source = select(index == 0, whole.source, scratch_state(b - 2))
        target = select(is_last, whole.target, NO_STATE)
        start, tokens = whole.start + top, end - top
        write_task(at.tasks, first + index, Task(start, tokens, 0, 0, BOTH_HALVES, source, target))
        stretch = (start, tokens, chunks_of(tokens), 0, BOTH_HALVES)
        if index < count - 1:
            source = select(index == 0, whole.source, NO_STATE)
            write_task(
                at.map_tasks, first_map + 2 * index, Task(*stretch, source, scratch_state(b))
            )
            if index > 0:
                task = Task(*stretch, IDENTITY, scratch_state(b + 1))
                write_task(at.map_tasks, first_map + 2 * index - 1, task)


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
            _write_segments(call, counters, first, division.segments, whole)
        else:
            _write_halves(call, first, division.tasks, whole)
    cute.arch.sync_threads()
    if thread == 0:
        store_global(call.at.map_tasks, load_shared(counters + _MAP_TASKS, Int32))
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
