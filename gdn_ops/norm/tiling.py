"""How the kernels cut rows into tiles.

A tiling depends on a row's width and dtype alone. So no row count compiles a kernel, and a row is
summed in the same order however many others there are.
"""

from typing import NamedTuple

from gdn_ops._runtime.launch import next_power_of_2

ONE_PASS_BYTES = 64 * 1024  # a longer row does not fit in registers, and is read twice
STREAMED_BLOCK = 8192
NARROWEST_BLOCK = 4  # one Philox call serves four columns


class Tiling(NamedTuple):
    rows: int
    block: int  # columns; fewer than the width if the row is streamed
    warps: int
    stages: int = 1  # backward: tiles in flight
    programs_per_sm: int = 1  # backward


def _block(width: int, itemsize: int) -> int:
    if width * itemsize > ONE_PASS_BYTES:
        return STREAMED_BLOCK
    return max(next_power_of_2(width), NARROWEST_BLOCK)


def _warps(elements: int, per_thread: int) -> int:
    return min(max(elements // (32 * per_thread), 1), 32)


def forward_tiling(width: int, itemsize: int) -> Tiling:
    block = _block(width, itemsize)
    rows = max(2048 // block, 1)
    return Tiling(rows, block, _warps(rows * block, 16))


def backward_tiling(width: int, itemsize: int) -> Tiling:
    block = _block(width, itemsize)
    rows = max(2048 // block, 1)
    return Tiling(rows, block, _warps(rows * block, 16), 1, max(8192 // (rows * block), 1))
