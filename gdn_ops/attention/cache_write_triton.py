"""Copies dense states `[N, rows, columns]` into the slots of a strided pool.

Tiles are two-dimensional, so both sides coalesce whichever dimension of the pool is contiguous.
"""

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._runtime.launch import cdiv, next_power_of_2
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch

TILE_ELEMENTS = 4096


@triton.jit(
    do_not_specialize=["pool_offset", "pool_size", "slot_stride"],
    do_not_specialize_on_alignment=["pool", "slots"],
)
def scatter_kernel(
    states: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    pool_offset: tl.tensor,
    pool_size: tl.tensor,
    slot_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS
    program = tl.program_id(0).to(tl.int64)
    state, block = program // BLOCKS, program % BLOCKS
    rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_COLUMNS).to(tl.int64)[None, :]
    inside = (rows < ROWS) & (columns < COLUMNS)

    slot = tl.load(slots + state).to(tl.int64)
    live = (slot >= 0) & (slot < pool_size)
    pooled = pool + pool_offset + slot * slot_stride + rows * row_stride + columns * column_stride
    dense = states + (state * ROWS + rows) * COLUMNS + columns
    tl.store(pooled, tl.load(dense, inside), inside & live)


def launch_scatter(states: Tensor, pool: PoolView, slots: Tensor, launch: Launch) -> None:
    rows, columns = int(pool.shape[1]), int(pool.shape[2])
    block_columns = next_power_of_2(columns)
    block_rows = min(next_power_of_2(rows), max(1, TILE_ELEMENTS // block_columns))
    launch.triton(
        scatter_kernel,
        (slots.shape[0] * cdiv(rows, block_rows),),
        *(states, pool.base, slots, pool.offset, pool.shape[0], *pool.strides),
        ROWS=rows,
        COLUMNS=columns,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
    )
