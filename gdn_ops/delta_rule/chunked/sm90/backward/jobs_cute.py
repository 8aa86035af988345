"""What a block of the scan kernel has to do. Its consumers and its producers each work it out."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import select
from gdn_ops.delta_rule.chunked.sm90.backward import plan_triton
from gdn_ops.delta_rule.chunked.sm90.backward.variant import (
    FIND_D_OFFSET,
    FIND_TRANSITION,
    FINDINGS,
    GRADIENTS,
    MAPS,
    REPLAY,
    Call,
    Sizes,
)
from gdn_ops.delta_rule.chunked.sm90.forward.scheduler_cute import load_uniform

_TASK_BYTES = 4 * plan_triton.TASK_FIELDS.value


class Task(NamedTuple):
    """A stretch of one sequence, as `plan_triton` writes it."""

    start: Int32
    tokens: Int32
    chunk_index: Int32  # of its first chunk
    sequence: Int32
    place: Int32  # among the sequence's tasks
    number: Int32  # of those, or 0 if this is no task


class Job(NamedTuple):
    """A task for one value head."""

    task: Task
    record: Int32  # the task's place in the table
    head: Int32
    key_head: Int32
    value_head: Int32  # past the last one if v is to be zero, which TMA then supplies
    is_state_only: Boolean  # whether it only advances its state
    adds: Boolean  # whether an earlier value head begins dq and dk


class Work(NamedTuple):
    """A block's jobs: from this task and head on, a group's heads or a sequence's segments."""

    record: Int32
    head: Int32
    key_head: Int32
    is_reversed: Boolean
    is_transition: Boolean
    is_state_only: Boolean

    @property
    def takes_gradients(self) -> Boolean:
        return self.is_reversed & ~self.is_state_only


def load_task(call: Call, record: Int32) -> Task:
    address = call.at.tasks + Int64(record) * _TASK_BYTES
    return Task(*load_uniform(address, 4), *load_uniform(address + 16, 2))


def _pairs(sizes: Sizes, which: Int32) -> Int32:
    """How many of the first tasks have a second block, which goes backwards."""
    return select((which == REPLAY) & (sizes.in_turn != 0), sizes.segments, 0)


def _heads(sizes: Sizes, which: Int32) -> Int32:
    return select(
        (which == GRADIENTS) & (sizes.side_by_side == 0), sizes.key_heads, sizes.value_heads
    )


def blocks_of_pass(sizes: Sizes, which: Int32) -> Int32:
    items = select(which == MAPS, FINDINGS * sizes.segments, sizes.tasks + _pairs(sizes, which))
    return items * _heads(sizes, which)


def _group(sizes: Sizes) -> Int32:
    return ptx.uniform(Uint32(sizes.value_heads) // Uint32(sizes.key_heads))


def _heads_of_block(sizes: Sizes) -> Int32:
    """The value heads whose gradients it takes."""
    return select(sizes.side_by_side != 0, Int32(1), _group(sizes))


def work_of_block(call: Call, which: Int32) -> Work:
    block, sizes = Uint32(cute.arch.block_idx()[0]), call.sizes
    heads, pairs = Uint32(_heads(sizes, which)), _pairs(sizes, which)
    head = ptx.uniform(block % heads) * select(which == GRADIENTS, _heads_of_block(sizes), 1)
    key_head, item = ptx.uniform(Uint32(head) // Uint32(_group(sizes))), ptx.uniform(block // heads)
    record = select(item < 2 * pairs, item >> 1, item - pairs)
    record = select(which == MAPS, Int32(Uint32(item) // FINDINGS), record)
    finding = select(which == MAPS, Int32(Uint32(item) % FINDINGS), -1)
    is_second = (item < 2 * pairs) & ((item & 1) != 0)
    is_reversed = (which == GRADIENTS) | (finding == FIND_D_OFFSET) | is_second
    is_state_only = (which == MAPS) | is_second
    return Work(record, head, key_head, is_reversed, finding == FIND_TRANSITION, is_state_only)


def count_jobs(call: Call, work: Work) -> Int32:
    task, is_reversed = load_task(call, work.record), work.is_reversed
    is_first, is_last = task.place == 0, task.place == task.number - 1
    leads_nowhere = (is_first & (is_reversed | work.is_transition)) | (is_last & ~is_reversed)
    by_maps = select(work.is_state_only & leads_nowhere, Int32(0), 1)
    in_turn = select(is_reversed, select(is_last, task.place, 0), select(is_first, Int32(1), 0))
    jobs = select(call.sizes.in_turn != 0, in_turn, by_maps)
    return select(
        task.number > 0, select(work.takes_gradients, _heads_of_block(call.sizes), jobs), 0
    )


def load_job(call: Call, work: Work, index: Int32) -> Job:
    record = work.record - select(work.is_state_only, index, 0)
    head, task = work.head + select(work.is_state_only, Int32(0), index), load_task(call, record)
    # A replay in turn takes all of the sequence's segments as one.
    more = select((call.sizes.in_turn != 0) & ~work.is_reversed, task.number - 1, 0)
    last = load_task(call, record + more)
    task = task._replace(tokens=last.start + last.tokens - task.start)
    value_head = select(work.is_transition, call.sizes.value_heads, head)
    adds = head > work.key_head * _group(call.sizes)
    return Job(task, record, head, work.key_head, value_head, work.is_state_only, adds)
