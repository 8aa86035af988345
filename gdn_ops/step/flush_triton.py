"""Flushing: each value head's program applies its pending entries and clears its cursors."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._runtime.launch import STRIDE_UNIT
from gdn_ops.step.layout import Sizes
from gdn_ops.step.tiles_triton import (
    RING_GEOMETRY,
    STATE_GEOMETRY,
    below,
    clamp_cursor,
    replay,
    ring_arguments,
    rounded,
    state_arguments,
    tile_keys,
    tile_offsets,
)

SEARCH_BLOCK = tl.constexpr(256)


@triton.jit(
    do_not_specialize=["slots", *STATE_GEOMETRY, *RING_GEOMETRY],
    do_not_specialize_on_alignment=["indices", "seed"],
)
def _flush_kernel(
    pool: tl.tensor,
    ring: tl.tensor,
    indices: tl.tensor,
    seed: tl.tensor,
    folded: tl.tensor,
    slots: tl.tensor,
    state_offset: tl.tensor,
    state_by_slot: tl.tensor,
    state_by_head: tl.tensor,
    state_by_k: tl.tensor,
    state_by_v: tl.tensor,
    ring_offset: tl.tensor,
    ring_by_slot: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    V_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_V: tl.constexpr,
    RING_SIZE: tl.constexpr,
    ENTRY: tl.constexpr,
) -> None:
    GATES_AT: tl.constexpr = HV * V + H * K
    row, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    slot = (row if indices is None else tl.load(indices + row)).to(tl.int64)
    live = (slot >= 0) & (slot < slots)
    if indices is not None:  # a slot belongs to the first row that names it
        for start in range(0, row, SEARCH_BLOCK):
            others = start + tl.arange(0, SEARCH_BLOCK)
            same = tl.load(indices + others, others < row, -1) == slot
            live &= tl.sum(same.to(tl.int32)) == 0
    ring += (slot * ring_by_slot + ring_offset) * STRIDE_UNIT
    cursors = ring + GATES_AT + HV + head
    pending = clamp_cursor(tl.load(cursors, live, 0.0), RING_SIZE)

    pool += (slot * state_by_slot + head.to(tl.int64) * state_by_head + state_offset) * STATE_UNIT
    keys, gates = tile_keys(BLOCK_K, RUN), ring + GATES_AT + head
    key_mask, ring_keys = below(keys, K, BLOCK_K), ring + HV * V + head // (HV // H) * K + keys
    for block in range(tl.where(pending > 0, (V + BLOCK_V - 1) // BLOCK_V, 0)):
        columns = block * BLOCK_V + tl.arange(0, BLOCK_V)[None, :, None]
        column_mask, corrections = below(columns, V, BLOCK_V), ring + head * V + columns
        tile = tile_offsets(keys, columns, state_by_k, state_by_v, K, V, K_CONTIGUOUS, V_CONTIGUOUS)
        state = tl.load(pool + tile, key_mask & column_mask, 0.0).to(tl.float32)
        state = replay(
            state, ring_keys, corrections, gates, pending, key_mask, column_mask, RING_SIZE, ENTRY
        )
        tl.debug_barrier()  # several threads may hold one element of a small tile
        settled = rounded(state, seed, slot, head, keys * V + columns)
        tl.store(pool + tile, settled, key_mask & column_mask)

    tl.debug_barrier()  # every thread reads the cursor
    tl.store(cursors, 0.0, live)
    tl.store(cursors + HV, 0.0, live)
    tl.store(folded + row, pending, head == 0)


def launch_flush(
    pool: Tensor, ring: Tensor, indices: Tensor | None, seed: Tensor | None, sizes: Sizes
) -> Tensor:
    rows = pool.shape[0] if indices is None else indices.shape[0]
    folded = pool.new_empty(rows, dtype=torch.int32)
    if rows == 0:
        return folded
    wrap_triton(_flush_kernel)[(rows * sizes.HV,)](
        indices=None if indices is None else indices.contiguous(),
        seed=seed,
        folded=folded,
        **state_arguments(pool, sizes, has_ring=True),
        **ring_arguments(ring, sizes),
    )
    return folded
