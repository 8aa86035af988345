"""A thread's coordinates in a block of warp groups, and what neighbouring threads do together."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from gdn_ops._device.cute.ptx import WARP, asm, named_barrier_sync, opaque, uniform

WARP_GROUP = 128
WARPS = WARP_GROUP // WARP  # of a warp group


class ThreadCoords(NamedTuple):
    smem: Int32  # the address of the block's smem
    warp_group: Int32
    warp: Int32  # within the warp group
    lane: Int32


def dynamic_smem(alignment: int = 1024) -> Int32:
    return Int32(cute.arch.get_dyn_smem(cutlass.Int8, alignment=alignment).toint())


def thread_coords() -> tuple[ThreadCoords, Int32, Int32]:
    """With them come the numbers of the thread and of its warp in the block."""
    tidx, warp = Int32(cute.arch.thread_idx()[0]), uniform(cute.arch.warp_idx())
    return ThreadCoords(dynamic_smem(), warp >> 2, warp & 3, tidx & (WARP - 1)), tidx, warp


def rematerialize(thread: ThreadCoords) -> ThreadCoords:
    """For a loop's body. Addresses made from the lane would be hoisted, and take up registers."""
    warp_group, warp = opaque(thread.warp_group), opaque(thread.warp)
    return ThreadCoords(thread.smem, warp_group, warp, asm("mov.u32 $0, %laneid;", [Int32])[0])


@cute.jit
def run_if(condition: cutlass.Boolean, work: cutlass.Constexpr) -> None:
    """For a condition that all lanes share. Without the vote, ptxas would take them to part."""
    if cute.arch.vote_any_sync(condition):
        work()


def warp_group_barrier(thread: ThreadCoords) -> Int32:
    return thread.warp_group + 1  # 0 is the whole block's


def sync_warp_group(thread: ThreadCoords) -> None:
    named_barrier_sync(warp_group_barrier(thread), WARP_GROUP)


def pingpong_wait(thread: ThreadCoords) -> None:
    """Until it is the turn of this one of the first two warp groups to issue its MMAs."""
    named_barrier_sync(3 + thread.warp_group, 2 * WARP_GROUP)


def pingpong_arrive(thread: ThreadCoords) -> None:
    """Gives the other its turn."""
    asm(f"bar.arrive $0, {2 * WARP_GROUP};", [], 3 + (thread.warp_group ^ 1))


def quad_reduce(values: list[Float32], combine: Callable[..., Any] = operator.add) -> list[Float32]:
    """Over the four lanes that share a row of an accumulator."""
    for distance in (1, 2):
        values = [combine(x, cute.arch.shuffle_sync_bfly(x, distance)) for x in values]
    return values
