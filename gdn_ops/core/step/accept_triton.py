"""Accepting drafts: each value head's program moves its cursors and its block of the window."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gdn_ops._device.triton.arming import is_armed
from gdn_ops._pools.assertions_triton import assert_slots
from gdn_ops._runtime.launch import STRIDE_UNIT, pdl_options
from gdn_ops._runtime.replay import Launch
from gdn_ops.core.step.arguments import Accept
from gdn_ops.core.step.layout import Sizes
from gdn_ops.core.step.tiles_triton import RING_GEOMETRY, clamp_cursor, ring_arguments
from gdn_ops.core.step.windows_triton import (
    WINDOW_GEOMETRY,
    channel_block_arguments,
    window_arguments,
    window_offsets,
    window_part,
)

WARPS = 4


@triton.jit(
    debug=True,
    do_not_specialize=["slots", *WINDOW_GEOMETRY, *RING_GEOMETRY],
    do_not_specialize_on_alignment=["conv_pool", "indices", "accepted"],
)
def _accept_kernel(
    conv_pool: tl.tensor,
    ring: tl.tensor,
    indices: tl.tensor,
    accepted: tl.tensor,
    taken: tl.tensor,
    slots: tl.tensor,
    conv_offset: tl.tensor,
    conv_slot_stride: tl.tensor,
    channel_stride: tl.tensor,
    column_stride: tl.tensor,
    ring_offset: tl.tensor,
    ring_slot_stride: tl.tensor,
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
    PDL: tl.constexpr,
    armed: tl.tensor,
) -> None:
    C: tl.constexpr = 2 * H * K + HV * V
    sequence, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    slot, wanted = tl.load(indices + sequence).to(tl.int64), tl.load(accepted + sequence)
    live = (slot >= 0) & (slot < slots)
    ring += (slot * ring_slot_stride + ring_offset) * STRIDE_UNIT
    cursors = ring + HV * V + H * K + HV + head
    pending = clamp_cursor(tl.load(cursors, live, 0.0), RING_SIZE)
    drafted = clamp_cursor(tl.load(cursors + HV, live, 0.0), RING_SIZE - pending)
    count = tl.minimum(tl.maximum(wanted, 0), drafted).to(tl.int32)

    conv_pool += slot * conv_slot_stride + conv_offset
    strides = (channel_stride, column_stride)
    shifted: tl.tuple = ()
    for part in tl.static_range(COLUMNS):
        channels, column = window_part(head, part, BLOCK_C, COLUMNS)
        moves, source = (channels < C) & (count > 0), column + count
        at = window_offsets(channels, source, strides, COLUMNS, DENSE_WINDOW)
        kept = tl.load(conv_pool + at, moves & (source < COLUMNS))
        saved = (ring + (pending + source - COLUMNS) * ENTRY + INPUTS_AT).to(conv_pool.dtype)
        drafts = tl.load(saved + channels, moves & (source >= COLUMNS))
        shifted += (tl.where(source < COLUMNS, kept, drafts),)

    tl.debug_barrier()  # threads overwrite the window and the cursors that others read
    for part in tl.static_range(COLUMNS):
        channels, column = window_part(head, part, BLOCK_C, COLUMNS)
        at = window_offsets(channels, column, strides, COLUMNS, DENSE_WINDOW)
        tl.store(conv_pool + at, shifted[part], (channels < C) & (count > 0))
    tl.store(cursors, (pending + count).to(tl.float32), live)
    tl.store(cursors + HV, 0.0, live)
    tl.store(taken + sequence, count, head == 0)
    if is_armed(armed):
        assert_slots(indices, 1, None, tl.num_programs(0) // HV, slots)


def launch_accept(call: Accept, launch: Launch) -> Tensor:
    conv_pool, ring, indices, accepted = call.conv_pool, call.ring, call.indices, call.accepted
    sizes, taken = Sizes.of(conv_pool, call.pool), call.new_output(launch)
    if indices.shape[0] == 0:
        return taken
    launch.triton(
        _accept_kernel,
        (indices.shape[0] * sizes.HV,),
        indices=indices.contiguous(),
        accepted=accepted.contiguous(),
        taken=taken,
        slots=conv_pool.shape[0],
        num_warps=WARPS,
        **window_arguments(conv_pool),
        **channel_block_arguments(sizes),
        **ring_arguments(ring, sizes),
        **pdl_options(ring),
    )
    return taken
