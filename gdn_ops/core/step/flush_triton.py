"""Flushing: each value head's program applies its pending entries and clears its cursors."""

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.arming import is_armed
from gdn_ops._pools.assertions_triton import SLOT_OUTSIDE
from gdn_ops._runtime.launch import STRIDE_UNIT, next_power_of_2
from gdn_ops._runtime.replay import Launch
from gdn_ops.core.step.arguments import Flush
from gdn_ops.core.step.layout import Sizes
from gdn_ops.core.step.tiles_triton import (
    RING_GEOMETRY,
    apply_pending,
    clamp_cursor,
    in_bounds,
    load_pending,
    ring_arguments,
    rounded,
    state_arguments,
    tile_elements,
)
from gdn_ops.delta_rule.pool_triton import STATE_GEOMETRY

SEARCH_BLOCK = tl.constexpr(256)


@triton.jit(
    debug=True,
    do_not_specialize=["slots", *STATE_GEOMETRY, *RING_GEOMETRY],
    do_not_specialize_on_alignment=["indices", "seed"],
)
def _flush_kernel(
    pool: tl.tensor,
    ring: tl.tensor,
    indices: tl.tensor,
    seed: tl.tensor,
    flushed: tl.tensor,
    slots: tl.tensor,
    state_offset: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    ring_offset: tl.tensor,
    ring_slot_stride: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_V: tl.constexpr,
    RING_SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
    ENTRY: tl.constexpr,
    armed: tl.tensor,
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
    ring += (slot * ring_slot_stride + ring_offset) * STRIDE_UNIT
    cursors = ring + GATES_AT + HV + head
    pending = clamp_cursor(tl.load(cursors, live, 0.0), RING_SIZE)

    pool += (slot * slot_stride + head.to(tl.int64) * head_stride + state_offset) * STATE_UNIT
    key_lanes, gates = tl.arange(0, BLOCK_K), ring + GATES_AT + head
    keys = ring + HV * V + head // (HV // H) * K + key_lanes
    has_key = in_bounds(key_lanes, K, BLOCK_K)
    for block in range(tl.where(pending > 0, (V + BLOCK_V - 1) // BLOCK_V, 0)):
        value_lanes = block * BLOCK_V + tl.arange(0, BLOCK_V)
        corrections, has_column = ring + head * V + value_lanes, in_bounds(value_lanes, V, BLOCK_V)
        offsets, positions, in_tile = tile_elements(
            block, key_stride, value_stride, K, V, K_CONTIGUOUS, STATE_UNIT, BLOCK_K, RUN, BLOCK_V
        )
        state = tl.load(pool + offsets, in_tile, 0.0).to(tl.float32)
        state = state.reshape(BLOCK_K // RUN, BLOCK_V, RUN)
        entries = load_pending(
            keys, corrections, gates, pending, has_key, has_column, ENTRIES, ENTRY
        )
        state = apply_pending(state, entries, pending)
        tl.debug_barrier()  # several threads may hold one element of a small tile
        stored = rounded(state, pool.dtype.element_ty, seed, slot, head, positions)
        tl.store(pool + offsets, stored, in_tile)

    tl.debug_barrier()  # every thread reads the cursor
    tl.store(cursors, 0.0, live)
    tl.store(cursors + HV, 0.0, live)
    tl.store(flushed + row, pending, head == 0)
    if is_armed(armed):
        tl.device_assert(slot < slots, SLOT_OUTSIDE)


def launch_flush(call: Flush, launch: Launch) -> Tensor:
    pool, ring, indices, seed = call.pool, call.ring, call.indices, call.seed
    sizes, flushed = Sizes.of(call.conv_pool, pool), call.new_output(launch)
    if (rows := flushed.shape[0]) == 0:
        return flushed
    launch.triton(
        _flush_kernel,
        (rows * sizes.HV,),
        indices=None if indices is None else indices.contiguous(),
        seed=seed,
        flushed=flushed,
        ENTRIES=next_power_of_2(ring.shape[1]),
        **state_arguments(pool, sizes, "flush"),
        **ring_arguments(ring, sizes),
    )
    return flushed
