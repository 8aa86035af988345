"""The planning kernel, whose first block turns the sequences into tasks, the costliest first.

A sequence's share of the tokens earns each of its heads a share of the SMs, which it uses so:

    under 2 SMs   one task
    from 2        a task for each half of V
    from 3        segments, if they are allowed and the sequence is long
    from 4        else the halves in two parts, the later of which runs the earlier with no output

A variant may ask more SMs for the last two.

Only segments change the result's bits. With p SMs, a sequence is a *lead* and then p segments. A
segment maps its entering state S to `M S + B`. While one SM runs the lead, each of the others finds
the M and B of one segment, for all but the last. A chain turns each B into the state that leaves
its segment, and a second pass runs the segments side by side.

In a pooled call the shortest sequences get no task, but a record for the steps' kernel.
"""

from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import asm, select
from gdn_ops._pools.assertions_cute import assert_cu_seqlens
from gdn_ops.delta_rule.chunked.sm90.forward.assertions_cute import assert_routing
from gdn_ops.delta_rule.chunked.sm90.forward.routes_cute import (
    checkpoints_until,
    sort_checkpoints,
    source_of,
    target_of,
)
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import (
    BOTH_HALVES,
    EARLIER_PART,
    IDENTITY,
    LATER_PART,
    NO_STATE,
    Task,
    chunks_of,
    load_checkpoint,
    load_cu_seqlen,
    record_address,
    scratch_state,
    span_of,
    value_heads,
    write_task,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import (
    CHUNK,
    FLAG_BYTES,
    SHORTEST_IN_SEGMENTS,
    SHORTEST_SEGMENT,
    STEP_BYTES,
    Call,
    Variant,
)

PLAN_THREADS = 256
RANKS = 64  # of cost; tasks of one rank are in no particular order
COST_OF_STATE_ONLY = 0.72  # a chunk without output, against one with
EARLIER_SHARE = 1 / (2 - COST_OF_STATE_ONLY)  # of the chunks, so that both parts end together
LEAD = 2 * COST_OF_STATE_ONLY  # in segments, so that it ends with the maps
COST_OF_A_HALF = 0.7
SHORTEST_IN_PARTS = 8  # chunks

# Counters in smem, in bytes.
_TOTAL_CHUNKS, _LONGEST, _SEGMENTS, _CHAINS, _MAPS = 0, 8, 12, 16, 20
_LOW_BITS = 22  # the total is two counters, since a 64-bit atomic is a slow loop
_RANK_SIZES = 32
_RANK_CURSORS = _RANK_SIZES + 4 * RANKS
_COUNTER_BYTES = _RANK_CURSORS + 4 * RANKS


class Division(NamedTuple):
    segments: Int32  # 0 if there are none
    tasks: Int32  # the lead, if there are segments
    rank: Int32
    maps: Int32  # tasks that find an M or a B
    map_rank: Int32


def _stretch(variant: Variant, call: Call, sequence: Int32, task: Task) -> Task:
    """The task with the sequence's checkpoints that lie in it."""
    if variant.pool is None:
        return task
    first, end = (checkpoints_until(call, sequence, task.start + x) for x in (0, task.tokens))
    return task._replace(first_checkpoint=first, checkpoints=end - first)


def _whole(variant: Variant, call: Call, sequence: Int32) -> tuple[Task, Boolean]:
    """The sequence as one task, and whether it is stepped. With no halves it is to be skipped."""
    start, tokens = span_of(call, sequence)
    if variant.pool is None:
        given = (call.at.initial_state, call.at.final_state)
        source, target = (select(states != 0, sequence, NO_STATE) for states in given)
        return Task(start, tokens, Int32(0), Int32(BOTH_HALVES), source, target), Boolean(False)
    source, target = source_of(call, sequence), target_of(call, sequence)
    task = Task(start, tokens, Int32(0), Int32(BOTH_HALVES), source, target)
    task = _stretch(variant, call, sequence, task)
    moves = (task.tokens > 0) | (source != target)  # padding may name a slot that another writes
    is_stepped = moves & (task.tokens <= call.sizes.most_stepped) & (task.checkpoints == 0)
    return task._replace(halves=select(moves & ~is_stepped, task.halves, 0)), is_stepped


def _write_steps(call: Call, sequence: Int32, whole: Task, is_stepped: Boolean) -> None:
    record = [whole.start, select(is_stepped, whole.tokens, -1), whole.source, whole.target]
    ptx.store_global(call.at.steps + Int64(sequence) * STEP_BYTES, record)


def _atomic_add(counter: Int32, count: Int32) -> Int32:
    return asm("atom.shared.add.s32 $0, [$1], $2;", [Int32], Int32(counter), Int32(count))[0]


def _divide(variant: Variant, call: Call, counters: Int32, whole: Task) -> Division:
    """A sequence's tasks beyond the first are at most twice its SMs, which bounds the tables."""
    sizes, chunks = call.sizes, chunks_of(whole.tokens)
    low, high = ptx.load_shared(counters + _TOTAL_CHUNKS, Int32, 2)
    total = cutlass.max((Int64(high) << _LOW_BITS) + Int64(low), Int64(1))
    quarters = Int32(Int64(chunks) * (4 * sizes.blocks) // (total * sizes.value_heads))
    segments = cutlass.min(quarters >> 2, chunks // SHORTEST_SEGMENT)
    is_long = (segments >= variant.sms_for_segments) & (chunks >= SHORTEST_IN_SEGMENTS)
    if not variant.segments_take_checkpoints:
        is_long &= whole.checkpoints == 0
    segments = select(is_long & (sizes.segments > 0), Int32(segments), 0)
    # An outlier would finish last, and the short tasks can fill any gap that its halves leave.
    is_outlier = (quarters >= 5) & (Int64(chunks) * sizes.sequences >= 2 * total)
    tasks = select((quarters >= 8) | is_outlier, Int32(2), 1)
    in_parts = (quarters >= 4 * variant.sms_for_parts) & (chunks >= SHORTEST_IN_PARTS)
    tasks = select(whole.halves != 0, select(in_parts, Int32(4), tasks), 0)
    cost = Float32(chunks) * select(tasks > 1, Float32(COST_OF_A_HALF), 1.0)
    cost = select(segments > 0, _lead_chunks(chunks, segments), cost)
    longest = Float32(ptx.load_shared(counters + _LONGEST, Int32)[0] + 1)
    rank, map_rank = (
        cutlass.max(RANKS - 1 - Int32(x * RANKS / longest), Int32(0)) for x in (cost, cost / 2)
    )
    rank = select(in_parts & (segments == 0), Int32(0), rank)  # for `sync_with_other_part`
    maps = cutlass.max(2 * segments - 2, Int32(0))
    return Division(segments, select(segments > 0, Int32(1), tasks), rank, maps, map_rank)


def _lead_chunks(chunks: Int32, segments: Int32) -> Float32:
    return Float32(chunks) * LEAD / (Float32(segments) + LEAD)


def _earlier_part(variant: Variant, call: Call, sequence: Int32, whole: Task) -> Task:
    """It ends where a chunk of the whole does, and those start afresh at each checkpoint."""
    tokens = Int32(Float32(chunks_of(whole.tokens)) * EARLIER_SHARE) * CHUNK
    part = _stretch(variant, call, sequence, whole._replace(tokens=tokens, target=Int32(NO_STATE)))
    if variant.pool is None:
        return part
    last = load_checkpoint(call, part.first_checkpoint + part.checkpoints - 1, part.checkpoints > 0)
    before = select(part.checkpoints > 0, last.boundary - whole.start, 0)
    return part._replace(tokens=before + ((tokens - before) & -CHUNK))


@cute.jit
def _write_halves(
    variant: Constexpr,
    call: Call,
    place: tuple[Int64, Int32],
    tasks: Int32,
    sequence: Int32,
    whole: Task,
) -> None:
    table, first = place
    earlier = _earlier_part(variant, call, sequence, whole)
    for index in cutlass.range(tasks, unroll=1):
        is_earlier, is_later = (tasks == 4) & (index < 2), index >= 2
        part = select(is_earlier, Int32(EARLIER_PART), select(is_later, Int32(LATER_PART), 0))
        task = Task(
            whole.start,
            select(is_earlier, earlier.tokens, whole.tokens),
            select(is_later, earlier.tokens, 0),
            select(tasks > 1, (index & 1) + 1, BOTH_HALVES) | part,
            whole.source,
            select(is_earlier, earlier.target, whole.target),
            whole.first_checkpoint,
            select(is_earlier, Int32(earlier.checkpoints), whole.checkpoints),
        )
        write_task(table, first + index, task)


@cute.jit
def _write_segments(
    variant: Constexpr,
    call: Call,
    counters: Int32,
    first: Int32,
    division: Division,
    sequence: Int32,
    whole: Task,
) -> None:
    at, count, chunks = call.at, division.segments, chunks_of(whole.tokens)
    first_segment = _atomic_add(counters + _SEGMENTS, count)
    first_map = _atomic_add(counters + _RANK_CURSORS + 4 * division.map_rank, division.maps)
    chain = record_address(at.chains, _atomic_add(counters + _CHAINS, Int32(1)))
    ptx.store_global(chain, [first_segment, count])

    leading = Int32(_lead_chunks(chunks, count))
    top, each = leading * CHUNK, (chunks - leading) // count
    left_over = chunks - leading - each * count
    lead = Task(whole.start, top, 0, BOTH_HALVES, whole.source, scratch_state(2 * first_segment))
    write_task(at.tasks, first, _stretch(variant, call, sequence, lead))
    for index in cutlass.range(count, unroll=1):
        entering, is_last = 2 * (first_segment + index), index == count - 1
        size = (each + select(index >= count - left_over, Int32(1), 0)) * CHUNK
        start, tokens = whole.start + top, cutlass.min(size, whole.tokens - top)
        target = select(is_last, whole.target, NO_STATE)
        task = Task(start, tokens, 0, BOTH_HALVES, scratch_state(entering), target)
        write_task(at.later_tasks, first_segment + index, _stretch(variant, call, sequence, task))
        if index < count - 1:
            for is_m in cutlass.range_constexpr(2):
                ends = (IDENTITY if is_m else NO_STATE, scratch_state(entering + 2 + is_m))
                map_task = Task(start, tokens, tokens, BOTH_HALVES, *ends)
                write_task(at.tasks, first_map + 2 * index + is_m, map_task)
        top += tokens


@cute.jit
def _count_tasks(variant: Constexpr, call: Call, tidx: Int32, counters: Int32) -> None:
    sequences, total = call.sizes.sequences, Int64(0)
    for sequence in cutlass.range(tidx, sequences, PLAN_THREADS, unroll=1):
        whole, is_stepped = _whole(variant, call, sequence)
        chunks = chunks_of(whole.tokens)
        total += Int64(chunks)
        asm("red.shared.max.s32 [$0], $1;", [], counters + _LONGEST, chunks)
        if cutlass.const_expr(variant.pool is not None):
            _write_steps(call, sequence, whole, is_stepped)
    if total > 0:
        _atomic_add(counters + _TOTAL_CHUNKS, Int32(total & (2**_LOW_BITS - 1)))
        _atomic_add(counters + _TOTAL_CHUNKS + 4, Int32(total >> _LOW_BITS))
    cute.arch.sync_threads()
    for sequence in cutlass.range(tidx, sequences, PLAN_THREADS, unroll=1):
        division = _divide(variant, call, counters, _whole(variant, call, sequence)[0])
        _atomic_add(counters + _RANK_SIZES + 4 * division.rank, division.tasks)
        _atomic_add(counters + _RANK_SIZES + 4 * division.map_rank, division.maps)
        _atomic_add(counters + _MAPS, division.maps)
    cute.arch.sync_threads()


@cute.jit
def _plan(variant: Constexpr, call: Call, tidx: Int32, counters: Int32) -> None:
    at = call.at
    if tidx < _COUNTER_BYTES // 4:
        ptx.store_shared(counters + 4 * tidx, [Int32(0)])
    if cutlass.const_expr(variant.pool is not None):
        for offset in cutlass.range(16 * tidx, call.sizes.blocks * FLAG_BYTES, 16 * PLAN_THREADS):
            ptx.store_global(at.flags + Int64(offset), [Int32(0)] * 4)
        if call.sizes.checkpoints > 0:
            sort_checkpoints(call, tidx, PLAN_THREADS)
    cute.arch.sync_threads()
    _count_tasks(variant, call, tidx, counters)

    # Tasks that need only one of two passes take the second, which the steps' kernel can overlap.
    waits = (call.sizes.segments > 0) & (ptx.load_shared(counters + _MAPS, Int32)[0] == 0)
    table = select(waits, at.later_tasks, at.tasks)
    if tidx <= RANKS:
        before = Int32(0)
        for four in cutlass.range_constexpr(0, RANKS, 4):
            ranks = ptx.load_shared(counters + _RANK_SIZES + 4 * four, Int32, 4)
            for i in cutlass.range_constexpr(4):
                before += select(four + i < tidx, ranks[i], 0)
        if tidx < RANKS:
            ptx.store_shared(counters + _RANK_CURSORS + 4 * tidx, [before])
        else:
            ptx.store_global(table, [before])
    cute.arch.sync_threads()

    for sequence in cutlass.range(tidx, call.sizes.sequences, PLAN_THREADS, unroll=1):
        whole = _whole(variant, call, sequence)[0]
        division = _divide(variant, call, counters, whole)
        first = _atomic_add(counters + _RANK_CURSORS + 4 * division.rank, division.tasks)
        if division.segments > 0:
            _write_segments(variant, call, counters, first, division, sequence, whole)
        else:
            _write_halves(variant, call, (table, first), division.tasks, sequence, whole)
    cute.arch.sync_threads()
    if tidx == 0:
        other = select(waits, at.tasks, at.later_tasks)
        ptx.store_global(other, ptx.load_shared(counters + _SEGMENTS, Int32))
        ptx.store_global(at.chains, ptx.load_shared(counters + _CHAINS, Int32))


@cute.jit
def _zero_unowned_rows(
    variant: Constexpr, call: Call, tidx: Int32, block: Int32, blocks: Int32
) -> None:
    """The blocks take turns at the output's rows before the first sequence and after the last."""
    sizes = call.sizes
    first = load_cu_seqlen(call, Int32(0))
    owned = cutlass.max(load_cu_seqlen(call, sizes.sequences) - first, Int32(0))
    row_bytes = 2 * variant.V * value_heads(variant, call)
    for index in cutlass.range(block, sizes.length - owned, blocks, unroll=1):
        row = call.at.output + Int64(select(index < first, index, index + owned)) * row_bytes
        for offset in cutlass.range(16 * tidx, row_bytes, 16 * PLAN_THREADS, unroll=1):
            ptx.store_global(row + offset, [Int32(0)] * 4)


@cute.jit
def _assert_indices(
    variant: Constexpr, call: Call, tidx: Int32, block: Int32, blocks: Int32
) -> None:
    """The last blocks begin with cu_seqlens, and the first with the routing."""
    sizes = call.sizes
    if call.at.cu_seqlens != 0:
        load = partial(ptx.load_integer, call.at.cu_seqlens, width=call.widths.cu_seqlens)
        first, step = (blocks - 1 - block) * PLAN_THREADS + tidx, blocks * PLAN_THREADS
        for n in cutlass.range(first, sizes.sequences, step, unroll=1):
            assert_cu_seqlens(load, sizes.sequences, Int64(sizes.length), n)
    if cutlass.const_expr(variant.pool is not None):
        rows = cutlass.max(sizes.sequences, sizes.checkpoints)
        for row in cutlass.range(block, rows, blocks, unroll=1):
            assert_routing(call, row, tidx, PLAN_THREADS)


@cute.kernel
def plan_kernel(variant: Constexpr, call: Call) -> None:
    tidx, block = Int32(cute.arch.thread_idx()[0]), Int32(cute.arch.block_idx()[0])
    counters = Int32(cute.arch.alloc_smem(Int32, _COUNTER_BYTES // 4, 16).toint())
    ptx.wait_for_previous_grid()
    if block == 0:
        _plan(variant, call, tidx, counters)
    else:
        others = Int32(cute.arch.grid_dim()[0]) - 1
        _assert_indices(variant, call, tidx, block - 1, others)
        if call.at.cu_seqlens != 0:
            _zero_unowned_rows(variant, call, tidx, block - 1, others)
