"""A task is a stretch of one sequence. Every value head does it, each on some block."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from gdn_ops._runtime.ptx_cute import WARP, load_global, select, store_global
from gdn_ops.chunk.hopper.variant import CHUNK, DIM, RECORD_BYTES, STATE_BYTES, Call, Variant

# A state is named by its sequence's number, by one of these, or by `scratch_state`.
NO_STATE = -1  # zero as a source
IDENTITY = -2  # as a source; v is then taken for zero, which leaves the stretch's M
BOTH_HALVES = 0b11


class Task(NamedTuple):
    start: Int32
    tokens: Int32
    silent: Int32  # how many of its first chunks only advance the state
    is_short: Int32  # whether the whole sequence is shorter than a chunk
    halves: Int32  # of V, as bits
    source: Int32
    target: Int32  # in a pooled call, the task's first leg
    legs: Int32 | int = 1


def scratch_state(index: Int32) -> Int32:
    """Index 2 s enters segment s; its B and M are at 2 s + 2 and 3. This is its own inverse."""
    return IDENTITY - 1 - index


def scratch_address(call: Call, index: Int32, head: Int32) -> Int64:
    return call.at.maps + Int64(index * call.sizes.value_heads + head) * STATE_BYTES


def scratch_offset(columns: Int32 | int, keys: Int32 | int, lane: Int32) -> Int32:
    """A scratch state lies as a scanner's registers do: by 16 columns, then 8 keys, then lane.

    Lanes trade places within a cache line, which spares the chain kernel bank conflicts.
    """
    return 16 * ((columns * (DIM // 8) + keys) * WARP + (lane ^ (2 * (lane >> 3) + (keys & 1))))


def chunks_of(tokens: Int32) -> Int32:
    return Int32((Uint32(tokens) + (CHUNK - 1)) // CHUNK)


def record_address(table: Int64, index: Int32) -> Int64:
    return table + (Int64(index) + 1) * RECORD_BYTES


def write_task(table: Int64, index: Int32, task: Task) -> None:
    fields = [Int32(field) for field in task]
    store_global(record_address(table, index), fields[:4])
    store_global(record_address(table, index) + 16, fields[4:])


def load_uniform(address: Int64, count: int) -> list[Int32]:
    """Marked as the same in all lanes, so that they can stay out of the vector registers."""
    return [Int32(cute.arch.make_warp_uniform(x)) for x in load_global(address, Int32, count)]


def legs_of(variant: Variant, task: Task) -> Int32 | int:
    return 1 if variant.pool is None else task.legs


def leg_of(variant: Variant, call: Call, task: Task, index: Int32) -> Task:
    """The state stays in the scanners' registers from one leg to the next."""
    if variant.pool is None:
        return task
    offset = 4 * Int64(task.target + index)
    start, end = (load_uniform(call.at.edges + offset + more, 1)[0] for more in (0, 4))
    tokens = cutlass.max(end - start, Int32(0))
    return task._replace(
        start=start,
        tokens=tokens,
        silent=Int32(0),
        is_short=select(tokens < CHUNK, Int32(1), 0),
        target=load_uniform(call.at.targets + offset, 1)[0],
    )


def rounds_of_block(call: Call, table: Int64) -> Int32:
    blocks, items = call.sizes.blocks, load_uniform(table, 1)[0] * call.sizes.value_heads
    whole = Int32(Uint32(items) // Uint32(blocks))
    return whole + select(_item(call, whole) < items, Int32(1), 0)


def _item(call: Call, round: Int32) -> Int32:
    """Tasks are sorted by cost, so dealing them forwards and backwards in turn evens the load."""
    block, blocks = Int32(cute.arch.block_idx()[0]), call.sizes.blocks
    return round * blocks + select((round & 1) == 0, block, blocks - 1 - block)


def task_of_round(call: Call, table: Int64, round: Int32) -> tuple[Task, Int32]:
    """The block's task and value head."""
    item, heads = Uint32(_item(call, round)), Uint32(call.sizes.value_heads)
    record = record_address(table, Int32(item // heads))
    task = Task(*load_uniform(record, 4), *load_uniform(record + 16, 4))
    return task, Int32(cute.arch.make_warp_uniform(Int32(item % heads)))
