"""How the kernels cut rows into tiles.

A tile's shape never depends on the number of rows. So no row count compiles a kernel, and a
row is summed in the same order however many others there are.
"""

import functools
from typing import NamedTuple

from gdn_ops._runtime.launch import next_power_of_2

ONE_PASS_BYTES = 64 * 1024  # a longer row does not fit in registers, and is read twice
# Backward holds two rows in fp32. Any wider, their spills cost more than a second read.
ONE_PASS_BACKWARD_COLUMNS = 16384
NARROWEST_BLOCK = 4  # one Philox call serves four columns
WIDEST_REGISTER_PARTIAL = 8192  # columns; longer partial sums of a gradient stay in memory
PREFETCH_BYTES = 64 * 1024  # enough to cover the memory's latency, and every card has it
MOST_STAGES = 4
# A layer's gated norm in 16 bits is 7% faster with two programs an SM, unless its rows are wider.
WIDEST_HEAD, GATED_BYTES = 128, 6


class Tiling(NamedTuple):
    rows: int
    block: int  # columns; fewer than the width if the row is streamed
    warps: int
    stages: int = 1  # of the backward's pipeline over tiles
    programs_per_sm: int = 1  # of a backward that sums over rows


def _whole_rows(width: int, elements: int, per_thread: int) -> Tiling:
    """Tiles of at least `elements`."""
    block = max(next_power_of_2(width), NARROWEST_BLOCK)
    rows = max(elements // block, 1)
    return Tiling(rows, block, min(rows * block // (32 * per_thread), 32))


@functools.cache
def forward_tiling(width: int, itemsize: int) -> Tiling:
    if width * itemsize > ONE_PASS_BYTES:
        return Tiling(1, 8192, warps=16)
    return _whole_rows(width, 1024, per_thread=8 if width <= 1024 else 16)


@functools.cache
def backward_tiling(width: int, bytes_read: int, sums_rows: bool) -> Tiling:
    """`bytes_read` is for one element of every input together."""
    if width > ONE_PASS_BACKWARD_COLUMNS:
        return Tiling(4, 2048, warps=8, programs_per_sm=2)
    if not sums_rows or width > WIDEST_REGISTER_PARTIAL:
        return _whole_rows(width, 1024, per_thread=8)
    # Large programs fill each SM, and prefetch their next tiles into shared memory.
    if width <= WIDEST_HEAD and bytes_read == GATED_BYTES:
        return _whole_rows(width, 2048, per_thread=8)._replace(stages=3, programs_per_sm=2)
    tiling = _whole_rows(width, 4096, per_thread=8)
    prefetched = PREFETCH_BYTES // (tiling.rows * tiling.block * bytes_read)
    return tiling._replace(warps=16, stages=min(prefetched + 1, MOST_STAGES))
