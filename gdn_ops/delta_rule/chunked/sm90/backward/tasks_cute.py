"""A task is a stretch of one sequence, as `plan_triton` writes it."""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from gdn_ops.delta_rule.chunked.sm90.backward import plan_triton
from gdn_ops.delta_rule.chunked.sm90.backward.rows_cute import Window
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Call
from gdn_ops.delta_rule.chunked.sm90.forward.tasks_cute import load_uniform
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, STATE_BYTES

_TASK_BYTES = 4 * plan_triton.TASK_FIELDS.value


class Task(NamedTuple):
    start: Int32
    tokens: Int32
    slot: Int32
    sequence: Int32
    place: Int32  # among the sequence's tasks
    number: Int32  # of those, or 0 if this is no task


class Job(NamedTuple):
    """A task for one value head."""

    task: Task
    head: Int32
    key_head: Int32
    value_head: Int32  # past the last one if v is to be zero, which TMA then supplies
    is_silent: Boolean  # whether it only advances its state


def load_task(call: Call, record: Int32) -> Task:
    address = call.at.tasks + Int64(record) * _TASK_BYTES
    return Task(*load_uniform(address, 4), *load_uniform(address + 16, 2))


def state_at(call: Call, states: Int64, index: Int32, head: Int32) -> Int64:
    """In a tensor of fp32 states, by sequence or by task."""
    return states + (Int64(index) * call.sizes.value_heads + head) * STATE_BYTES


def chunk_number(call: Call, job: Job, chunk: Int32) -> Int64:
    """In the tensors that are laid out `[HV, slots, ...]`."""
    return Int64(job.head) * call.sizes.slots + (job.task.slot + chunk)


def top_of(job: Job, chunk: Int32) -> Int32:
    return job.task.start + chunk * CHUNK


def tokens_from(job: Job, chunk: Int32) -> Int32:
    """To the task's end."""
    return job.task.tokens - chunk * CHUNK


def d_v_window(call: Call, job: Job, chunk: Int32) -> Window:
    rows = (top_of(job, chunk), tokens_from(job, chunk))
    return Window(call.at.d_v, call.sizes.value_heads, job.head, *rows)
