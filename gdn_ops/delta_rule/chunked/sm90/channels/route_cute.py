"""The routing kernel, which shares the tasks of a ragged batch between the two ways to run them.

The fused kernel does less work, but a sequence's chunks take their turns on one SM. So if the
longest sequence would hold it up, all those that are not short are *recorded*: the prepare kernel
spreads their chunks over all SMs, and the scan keeps their tasks.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP, asm, select
from gdn_ops._device.cute.threads import WARP_GROUP, WARPS
from gdn_ops.delta_rule.chunked.sm90.channels.variant import (
    FUSED_QUARTERS,
    RECORDED_QUARTERS,
    Routes,
)
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import (
    BOTH_HALVES,
    NO_STATE,
    Task,
    chunks_of,
    load_uniform,
    record_address,
    span_of,
    write_task,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import Call

THREADS = WARP_GROUP
_NEVER = 2**31 - 1


class Recorded(NamedTuple):
    listed: Int64  # their number and then the sequences, in order. Without a list, all are
    number: Int32

    def sequence(self, rank: Int32) -> Int32:
        has_list = self.listed != 0
        (entry,) = ptx.load_global_or_zero(self.listed + 4 * Int64(rank + 1), has_list, 1)
        return select(has_list, entry, rank)


def load_recorded(call: Call, listed: Int64 | None) -> Recorded:
    if listed is None:
        return Recorded(Int64(0), call.sizes.sequences)
    (number,) = ptx.load_global_or_zero(listed, listed != 0, 1)
    return Recorded(listed, ptx.uniform(select(listed != 0, number, call.sizes.sequences)))


def planned_table(call: Call) -> Int64:
    """The one that has the whole sequences."""
    return select(load_uniform(call.at.tasks, 1)[0] > 0, call.at.tasks, call.at.later_tasks)


def _by_warp(smem: Int32, tidx: Int32, value: Int32) -> list[Int32]:
    ptx.store_shared(smem + 4 * (tidx // WARP), [value], only_if=tidx % WARP == 0)
    cute.arch.sync_threads()
    values = ptx.load_shared(smem, Int32, WARPS)
    cute.arch.sync_threads()
    return values


def _total(smem: Int32, tidx: Int32, value: Int32) -> Int32:
    sums = _by_warp(smem, tidx, asm("redux.sync.add.s32 $0, $1, 0xffffffff;", [Int32], value)[0])
    return sum(sums[1:], sums[0])


def _count(smem: Int32, tidx: Int32, holds: Boolean) -> tuple[Int32, Int32]:
    """In how many of the earlier threads it holds, and in how many of all."""
    lanes = Int32(cute.arch.vote_ballot_sync(holds))
    counts = _by_warp(smem, tidx, Int32(cute.arch.popc(lanes)))
    in_warp = Int32(cute.arch.popc(lanes & ~(Int32(-1) << (tidx % WARP))))
    earlier = (select(warp < tidx // WARP, count, 0) for warp, count in enumerate(counts))
    return sum(earlier, in_warp), sum(counts[1:], counts[0])


def _load_task(table: Int64, index: Int32, count: Int32) -> tuple[Task, Boolean]:
    """With it comes whether it is a part of a sequence."""
    address, exists = record_address(table, index), index < count
    task = Task(*(x for i in (0, 16) for x in ptx.load_global_or_zero(address + i, exists)))
    return task, exists & ((task.halves != BOTH_HALVES) | (task.target < NO_STATE))


@cute.jit
def _fewest_chunks(call: Call, smem: Int32, tidx: Int32, table: Int64, count: Int32) -> Int32:
    """Of a recorded sequence. The planning kernel divides none that has fewer."""
    sizes, total, longest, divides = call.sizes, Int32(0), Int32(0), Boolean(False)
    for sequence in cutlass.range(tidx, sizes.sequences, THREADS, unroll=1):
        chunks = chunks_of(span_of(call, sequence)[1])
        total, longest = total + chunks, cutlass.max(longest, chunks)
    for index in cutlass.range(tidx, count, THREADS, unroll=1):
        divides |= _load_task(table, index, count)[1]
    work = Int64(_total(smem, tidx, total)) * sizes.value_heads
    is_long = Int64(longest) * (4 * sizes.blocks) >= FUSED_QUARTERS * work
    records = ptx.named_barrier_any(Int32(0), THREADS, divides | is_long)
    fewest = (RECORDED_QUARTERS * work - 1) // (4 * sizes.blocks) + 1
    return select(records, cutlass.max(Int32(fewest), Int32(1)), _NEVER)


@cute.kernel
def route_kernel(call: Call, routes: Routes) -> None:
    tidx = Int32(cute.arch.thread_idx()[0])
    smem = Int32(cute.arch.alloc_smem(Int32, WARPS, 16).toint())
    ptx.wait_for_previous_grid()
    table = planned_table(call)
    count = load_uniform(table, 1)[0]
    fewest, listed, kept = _fewest_chunks(call, smem, tidx, table, count), Int32(0), Int32(0)
    for first in cutlass.range(
        0, select(fewest < _NEVER, call.sizes.sequences, 0), THREADS, unroll=1
    ):
        sequence = cutlass.min(first + tidx, call.sizes.sequences - 1)
        is_recorded = (chunks_of(span_of(call, sequence)[1]) >= fewest) & (sequence == first + tidx)
        earlier, found = _count(smem, tidx, is_recorded)
        fits = is_recorded & (listed + earlier < routes.most_recorded)  # edges may be wrong
        ptx.store_global(routes.listed + 4 * Int64(listed + earlier + 1), [sequence], only_if=fits)
        listed += found
    for first in cutlass.range(0, count, THREADS, unroll=1):  # both tables stay sorted by cost
        task, is_part = _load_task(table, first + tidx, count)
        stays = is_part | (chunks_of(task.tokens) >= fewest)
        earlier, found = _count(smem, tidx, stays)
        if stays:
            write_task(table, kept + earlier, task)
        elif first + tidx < count:
            write_task(routes.fused_tasks, first + tidx - kept - earlier, task)
        kept += found
    if tidx == 0:
        ptx.store_global(routes.listed, [cutlass.min(listed, routes.most_recorded)])
        ptx.store_global(table, [kept])
        ptx.store_global(routes.fused_tasks, [count - kept])
