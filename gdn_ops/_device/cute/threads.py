"""A thread's coordinates in a block of warp groups, and what neighbouring threads do together."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from gdn_ops._device.cute.ptx import WARP, asm, opaque, sync_threads, uniform

WARP_GROUP = 128
WARPS = WARP_GROUP // WARP  # of a warp group


class Seat(NamedTuple):
    shared: Int32  # the address of the block's smem
    group: Int32
    warp: Int32  # within the warp group
    lane: Int32


def dynamic_smem(alignment: int = 1024) -> Int32:
    return Int32(cute.arch.get_dyn_smem(cutlass.Int8, alignment=alignment).toint())


def thread_coords() -> tuple[Seat, Int32, Int32]:
    """With them come the numbers of the thread and of its warp in the block."""
    thread, warp = Int32(cute.arch.thread_idx()[0]), uniform(cute.arch.warp_idx())
    return Seat(dynamic_smem(), warp >> 2, warp & 3, thread & (WARP - 1)), thread, warp


def afresh(seat: Seat) -> Seat:
    """For a loop's body. Addresses made from the lane would be hoisted, and take up registers."""
    group, warp = opaque(seat.group), opaque(seat.warp)
    return Seat(seat.shared, group, warp, asm("mov.u32 $0, %laneid;", [Int32])[0])


def group_barrier(seat: Seat) -> Int32:
    return seat.group + 1  # 0 is the whole block's


def sync_group(seat: Seat) -> None:
    sync_threads(group_barrier(seat), WARP_GROUP)


def quad_reduce(values: list[Float32], combine: Callable[..., Any] = operator.add) -> list[Float32]:
    """Over the four lanes that share a row of an accumulator."""
    for distance in (1, 2):
        values = [combine(x, cute.arch.shuffle_sync_bfly(x, distance)) for x in values]
    return values
