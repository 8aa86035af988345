"""The persistent tile scheduler, which deals out the planning kernel's tasks in waves.

A task is a stretch of one sequence. With a value head it makes a work tile, for one block.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP, asm, select
from gdn_ops._device.cute.tiles import SIDE
from gdn_ops.delta_rule.chunked.sm90.forward.variant import (
    CHECKPOINT_BYTES,
    CHUNK,
    DIM,
    FLAG_BYTES,
    RECORD_BYTES,
    STATE_BYTES,
    Call,
    Variant,
)

# A state is named by its sequence's number or its slot, by one of these, or by `scratch_state`.
NO_STATE = -1  # zero as a source
IDENTITY = -2  # as a source; v is then taken for zero, which leaves the stretch's M
BOTH_HALVES = 0b11
EARLIER_PART, LATER_PART = 0b100, 0b1000  # further bits of a task's halves


class Task(NamedTuple):
    start: Int32
    tokens: Int32
    state_only: Int32  # how many of its first tokens only advance the state
    halves: Int32  # of V, as bits
    source: Int32
    target: Int32
    first_checkpoint: Int32 | int = 0
    checkpoints: Int32 | int = 0  # how many lie after its start, and at or before its end


class Checkpoint(NamedTuple):
    sequence: Int32
    boundary: Int32  # the token before which the state is stored
    slot: Int32


class Leg(NamedTuple):
    """Checkpoints cut a task into legs. The state stays in registers from one to the next."""

    start: Int32
    tokens: Int32
    state_only: Int32  # chunks
    target: Int32


def scratch_state(index: Int32) -> Int32:
    """Index 2 s enters segment s; its B and M are at 2 s + 2 and 3. This is its own inverse."""
    return IDENTITY - 1 - index


def scratch_address(call: Call, index: Int32, head: Int32) -> Int64:
    return call.at.maps + Int64(index * call.sizes.value_heads + head) * STATE_BYTES


def scratch_offset(columns: Int32 | int, keys: Int32 | int, lane: Int32) -> Int32:
    """A scratch state lies as a consumer's registers do: by 16 columns, then 8 keys, then lane.

    Lanes trade places within a cache line, which spares the chain kernel bank conflicts.
    """
    return 16 * ((columns * (DIM // 8) + keys) * WARP + (lane ^ (2 * (lane >> 3) + (keys & 1))))


def chunks_of(tokens: Int32) -> Int32:
    return Int32((Uint32(tokens) + (CHUNK - 1)) // CHUNK)


def load_cu_seqlen(call: Call, index: Int32) -> Int32:
    """Clamped to the tensor, as in `gdn_ops._device.triton.sequences`."""
    cu_seqlens = call.at.cu_seqlens
    entry = ptx.load_integer(cu_seqlens, index, call.widths.cu_seqlens, cu_seqlens != 0)
    return Int32(cutlass.min(cutlass.max(entry, Int64(0)), Int64(call.sizes.length)))


def span_of(call: Call, sequence: Int32) -> tuple[Int32, Int32]:
    """Its first token, and how many it has."""
    is_packed, length = call.at.cu_seqlens != 0, call.sizes.length
    start, end = (load_cu_seqlen(call, sequence + i) for i in range(2))
    tokens = cutlass.max(end - start, Int32(0))
    return select(is_packed, start, sequence * length), select(is_packed, tokens, length)


def checkpoint_address(call: Call, index: Int32) -> Int64:
    return call.at.sorted_checkpoints + Int64(index) * CHECKPOINT_BYTES


def load_checkpoint(call: Call, index: Int32, only_if: Boolean) -> Checkpoint:
    return Checkpoint(*ptx.load_global_or_zero(checkpoint_address(call, index), only_if)[:3])


def record_address(table: Int64, index: Int32) -> Int64:
    return table + (Int64(index) + 1) * RECORD_BYTES


def write_task(table: Int64, index: Int32, task: Task) -> None:
    fields = [Int32(field) for field in task]
    ptx.store_global(record_address(table, index), fields[:4])
    ptx.store_global(record_address(table, index) + 16, fields[4:])


def load_uniform(address: Int64, count: int) -> list[Int32]:
    return [ptx.uniform(x) for x in ptx.load_global(address, Int32, count)]


def legs_of(variant: Variant, task: Task) -> Int32 | int:
    return 1 if variant.pool is None else task.checkpoints + 1


def leg_of(variant: Variant, call: Call, task: Task, index: Int32) -> Leg:
    if variant.pool is None:
        return Leg(task.start, task.tokens, chunks_of(task.state_only), task.target)
    is_last, silent_until = index == task.checkpoints, task.start + task.state_only
    before = load_checkpoint(call, task.first_checkpoint + index - 1, index > 0)
    after = load_checkpoint(call, task.first_checkpoint + index, ~is_last)
    start = select(index > 0, before.boundary, task.start)
    end = select(is_last, task.start + task.tokens, after.boundary)
    state_only = cutlass.max(cutlass.min(silent_until, end) - start, Int32(0))
    # Another task has the output of the state-only tokens, and stores the checkpoints among them.
    target = select(is_last, task.target, select(end > silent_until, after.slot, NO_STATE))
    fields = (start, end - start, chunks_of(state_only), target)
    return Leg(*map(ptx.uniform, fields))


@cute.jit
def sync_with_other_part(call: Call, task: Task, warp: Int32) -> None:
    """After loading a slot. The later part may overwrite it, so it waits until the earlier has.

    The same warp of both holds the same entries. Parts are the costliest tasks and no more than
    the blocks, so they all begin the first wave, the earlier ones on blocks that start earlier.
    """
    block = Int32(cute.arch.block_idx()[0])
    flag = call.at.flags + Int64(block * FLAG_BYTES + 4 * warp)
    if task.halves & EARLIER_PART != 0:
        cute.arch.sync_warp()
        asm("st.release.gpu.global.b32 [$0], $1;", [], flag, Int32(1))
    flag -= Int64(2 * call.sizes.value_heads * FLAG_BYTES)
    waits = task.halves & LATER_PART != 0
    while waits:
        waits = ptx.is_set(asm("ld.acquire.gpu.global.b32 $0, [$1];", [Int32], flag)[0] ^ 1)


def waves_of_block(call: Call, table: Int64) -> Int32:
    blocks, work_tiles = call.sizes.blocks, load_uniform(table, 1)[0] * call.sizes.value_heads
    whole = Int32(Uint32(work_tiles) // Uint32(blocks))
    return whole + select(_work_index(call, whole) < work_tiles, Int32(1), 0)


def _work_index(call: Call, wave: Int32) -> Int32:
    """Tasks are sorted by cost, so dealing them forwards and backwards in turn evens the load."""
    block, blocks = Int32(cute.arch.block_idx()[0]), call.sizes.blocks
    return wave * blocks + select((wave & 1) == 0, block, blocks - 1 - block)


def task_of_wave(call: Call, table: Int64, wave: Int32) -> tuple[Task, Int32]:
    """The block's task and value head."""
    work_index, heads = Uint32(_work_index(call, wave)), Uint32(call.sizes.value_heads)
    record = record_address(table, Int32(work_index // heads))
    task = Task(*load_uniform(record, 4), *load_uniform(record + 16, 4))
    return task, ptx.uniform(work_index % heads)


def value_heads(variant: Variant, call: Call) -> Int32:
    return Int32(Uint32(call.sizes.value_heads) // variant.slabs)


def locate_slab(variant: Variant, slab: Int32) -> tuple[Int32, Int32]:
    """Its value head, and its first column."""
    return Int32(Uint32(slab) // variant.slabs), Int32(Uint32(slab) % variant.slabs) * DIM


def task_within_head(variant: Variant, call: Call, table: Int64, wave: Int32) -> tuple[Task, Int32]:
    """As `task_of_wave`, with a slab for the head. A half that lies beyond V is left out."""
    task, slab = task_of_wave(call, table, wave)
    if variant.V % DIM == 0:
        return task, slab
    is_narrow = (locate_slab(variant, slab)[1] + SIDE >= variant.V) & (task.source != IDENTITY)
    halves = select(is_narrow, task.halves & ~0b10, task.halves)
    tokens, checkpoints = (
        select(halves & BOTH_HALVES != 0, Int32(x), 0) for x in (task.tokens, task.checkpoints)
    )
    return task._replace(halves=halves, tokens=tokens, checkpoints=checkpoints), slab
