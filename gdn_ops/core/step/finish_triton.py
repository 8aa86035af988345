"""A step's second launch, a program for each value head: the gated norm, and the shared writes.

The first launch has finished reading, so it can move the conv window, or save the drafts' inputs,
append the staged keys and gates to the ring and move the cursors.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gdn_ops._device.triton.arming import is_armed
from gdn_ops._pools.assertions_triton import assert_slots
from gdn_ops._runtime.launch import STRIDE_UNIT, next_power_of_2, pdl_options
from gdn_ops._runtime.replay import Launch
from gdn_ops.conv.window_triton import fast_sigmoid
from gdn_ops.core.step.arguments import Step
from gdn_ops.core.step.layout import MAX_DRAFTS, Sizes
from gdn_ops.core.step.tiles_triton import (
    RING_GEOMETRY,
    clamp_cursor,
    in_bounds,
    ring_arguments,
)
from gdn_ops.core.step.windows_triton import (
    WINDOW_GEOMETRY,
    channel_block_arguments,
    window_arguments,
    window_offsets,
    window_part,
)

WARPS = 4
_TOKEN_STRIDES = ["qkv_batch_stride", "qkv_token_stride", "z_batch_stride", "z_token_stride"]


@triton.jit(
    debug=True,
    do_not_specialize=["tokens", "slots", *_TOKEN_STRIDES, *WINDOW_GEOMETRY, *RING_GEOMETRY],
    do_not_specialize_on_alignment=["qkv", "z", "norm_weight", "conv_pool", "indices"],
)
def _finish_kernel(
    staged: tl.tensor,
    qkv: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    conv_pool: tl.tensor,
    ring: tl.tensor,
    indices: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    qkv_batch_stride: tl.tensor,
    qkv_token_stride: tl.tensor,
    z_batch_stride: tl.tensor,
    z_token_stride: tl.tensor,
    conv_offset: tl.tensor,
    conv_slot_stride: tl.tensor,
    channel_stride: tl.tensor,
    column_stride: tl.tensor,
    ring_offset: tl.tensor,
    ring_slot_stride: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    COLUMNS: tl.constexpr,
    DENSE_WINDOW: tl.constexpr,
    BLOCK_C: tl.constexpr,
    RING_SIZE: tl.constexpr,
    ENTRY: tl.constexpr,
    INPUTS_AT: tl.constexpr,
    STAGED: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    SILU: tl.constexpr,
    DRAFTS: tl.constexpr,
    PDL: tl.constexpr,
    armed: tl.tensor,
) -> None:
    C: tl.constexpr = 2 * H * K + HV * V
    GATES_AT: tl.constexpr = HV * V + H * K
    if PDL:
        gdc_launch_dependents()
    sequence, head = (tl.program_id(0) // HV).to(tl.int64), tl.program_id(0) % HV
    count = tokens if DRAFTS else 1
    rows, lanes = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_V)[None, :]
    rows_i64, columns = rows.to(tl.int64), head * V + lanes
    has_column = in_bounds(lanes, V, BLOCK_V)
    has_output = (rows < count) & has_column

    # Loads before the wait overlap the first launch. They bypass L1, which only the wait renews.
    slot = tl.load(indices + sequence, cache_modifier=".cg").to(tl.int64)
    z += sequence * z_batch_stride + rows_i64 * z_token_stride + columns
    gate = tl.load(z, has_output, cache_modifier=".cg").to(tl.float32)
    weight = tl.load(norm_weight + lanes, has_column, cache_modifier=".cg").to(tl.float32)
    live = (slot >= 0) & (slot < slots)
    qkv += sequence * qkv_batch_stride
    if ring is not None:
        ring += (slot * ring_slot_stride + ring_offset) * STRIDE_UNIT
        cursors = ring + GATES_AT + HV + head
        pending = clamp_cursor(tl.load(cursors, live, 0.0, cache_modifier=".cg"), RING_SIZE)
        first = tl.where(pending + count > RING_SIZE, 0, pending)
    if DRAFTS:
        channels = head * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        has_input = (rows < count) & (channels < C) & live
        drafts = qkv + rows_i64 * qkv_token_stride + channels
        inputs = tl.load(drafts, has_input, cache_modifier=".cg")
    else:
        conv_pool += slot * conv_slot_stride + conv_offset
        strides = (channel_stride, column_stride)
        shifted: tl.tuple = ()
        for part in tl.static_range(COLUMNS):
            channels, column = window_part(head, part, BLOCK_C, COLUMNS)
            inside, last = (channels < C) & live, column == COLUMNS - 1
            at = window_offsets(channels, column + 1, strides, COLUMNS, DENSE_WINDOW)
            kept = tl.load(conv_pool + at, inside & ~last, cache_modifier=".cg")
            newest = tl.load(qkv + channels, inside & last, cache_modifier=".cg")
            shifted += (tl.where(last, newest.to(kept.dtype), kept),)
    weight *= gate * fast_sigmoid(gate) if SILU else fast_sigmoid(gate)
    if is_armed(armed):
        assert_slots(indices, 1, None, tl.num_programs(0) // HV, slots, BYPASS_L1=True)
    if PDL:
        gdc_wait()

    staged += (sequence * count + rows) * STAGED
    o = tl.load(staged + columns, has_output & live, 0.0)
    if ring is not None:
        key_lanes = tl.arange(0, BLOCK_K)[None, :]
        keys_at = HV * V + head // (HV // H) * K + key_lanes
        has_entry = (rows < count) & live
        has_key = has_entry & (key_lanes < K) & (head % (HV // H) == 0)
        keys = tl.load(staged + keys_at, has_key)
        gates = tl.load(staged + GATES_AT + head, has_entry)
    o *= tl.rsqrt(tl.sum(o * o, 1, keep_dims=True) * (1.0 / V) + tl.cast(eps, tl.float32))
    y += (sequence * count + rows) * (HV * V) + columns
    tl.store(y, tl.where(live, o * weight, 0.0), has_output)

    tl.debug_barrier()  # threads overwrite the window and the cursor that others read
    if ring is not None:
        entries = ring + (first + rows) * ENTRY
        tl.store(entries + keys_at, keys, has_key)
        tl.store(entries + GATES_AT + head, gates, has_entry)
        tl.store(cursors, tl.cast(first if DRAFTS else first + 1, tl.float32), live)
        tl.store(cursors + HV, tl.cast(count if DRAFTS else 0, tl.float32), live)
    if DRAFTS:
        saved = (entries + INPUTS_AT).to(conv_pool.dtype)
        tl.store(saved + channels, inputs, has_input)
    else:
        for part in tl.static_range(COLUMNS):
            channels, column = window_part(head, part, BLOCK_C, COLUMNS)
            at = window_offsets(channels, column, strides, COLUMNS, DENSE_WINDOW)
            tl.store(conv_pool + at, shifted[part], (channels < C) & live)


def launch_finish(step: Step, sizes: Sizes, staged: Tensor, y: Tensor, launch: Launch) -> None:
    qkv, z, pool, ring = step.qkv, step.z, step.pool, step.ring
    launch.triton(
        _finish_kernel,
        (qkv.shape[0] * sizes.HV,),
        staged=staged,
        qkv=qkv,
        z=z,
        norm_weight=step.norm_weight,
        indices=step.indices,
        y=y,
        tokens=qkv.shape[1],
        slots=pool.shape[0],
        eps=step.norm_eps,
        STAGED=int(staged.shape[2]),
        BLOCK_T=MAX_DRAFTS if step.drafts else 1,
        BLOCK_K=next_power_of_2(sizes.K),
        BLOCK_V=next_power_of_2(sizes.V),
        SILU=step.gate_activation == "silu",
        DRAFTS=step.drafts,
        num_warps=WARPS,
        **dict(zip(_TOKEN_STRIDES, (*qkv.stride()[:2], *z.stride()[:2]), strict=True)),
        **window_arguments(step.conv_pool),
        **channel_block_arguments(sizes),
        **ring_arguments(ring, sizes),
        **pdl_options(pool),
    )
