"""Tiled copies between dense states `[N, heads, rows, columns]` and the slots of a strided pool.

Tiles are two-dimensional, so both sides coalesce whichever dimension of the pool is contiguous.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._runtime.launch import cdiv, next_power_of_2
from gdn_ops._runtime.pool_view import PoolView

TILE_ELEMENTS = 4096


@triton.jit(
    do_not_specialize=["pool_offset", "pool_size", "slot_stride", "head_stride"],
    do_not_specialize_on_alignment=["pool", "slots", "fresh"],
)
def copy_slots_kernel(
    states: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    fresh: tl.tensor,
    pool_offset: tl.tensor,
    pool_size: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    INTO_POOL: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS
    program = tl.program_id(0).to(tl.int64)
    matrix, block = program // BLOCKS, program % BLOCKS
    sequence, head = matrix // HEADS, matrix % HEADS
    rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_COLUMNS).to(tl.int64)[None, :]
    inside = (rows < ROWS) & (columns < COLUMNS)

    slot = tl.load(slots + sequence).to(tl.int64)
    live = (slot >= 0) & (slot < pool_size)
    if fresh is not None:
        live &= tl.load(fresh + sequence) == 0
    pooled = pool + pool_offset + slot * slot_stride + head * head_stride
    pooled += rows * row_stride + columns * column_stride
    dense = states + (matrix * ROWS + rows) * COLUMNS + columns
    if INTO_POOL:
        tl.store(pooled, tl.load(dense, inside), inside & live)
    else:
        tl.store(dense, tl.load(pooled, inside & live, other=0.0), inside)


def launch_copy_slots(
    states: Tensor, pool: PoolView, slots: Tensor, fresh: Tensor | None, into_pool: bool
) -> None:
    if states.numel() == 0:
        return
    has_heads = len(pool.shape) == 4
    heads = int(pool.shape[1]) if has_heads else 1
    rows, columns = int(pool.shape[-2]), int(pool.shape[-1])
    block_columns = next_power_of_2(columns)
    block_rows = min(next_power_of_2(rows), max(1, TILE_ELEMENTS // block_columns))
    wrap_triton(copy_slots_kernel)[(slots.shape[0] * heads * cdiv(rows, block_rows),)](
        states,
        pool.base,
        slots.contiguous(),
        None if fresh is None else fresh.contiguous(),
        pool.offset,
        pool.shape[0],
        pool.strides[0],
        pool.strides[1] if has_heads else 0,
        pool.strides[-2],
        pool.strides[-1],
        INTO_POOL=into_pool,
        HEADS=heads,
        ROWS=rows,
        COLUMNS=columns,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
    )
