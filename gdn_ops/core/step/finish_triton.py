"""A step's second launch, a program for each value head: the gated norm, and the shared writes.

The first launch has finished reading, so it can move the conv window, or file the drafts' inputs,
append the staged keys and gates to the ring and move the cursors.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gdn_ops._runtime.launch import STRIDE_UNIT, early_launch, next_power_of_2
from gdn_ops.conv.window_triton import logistic
from gdn_ops.core.step.arguments import Step
from gdn_ops.core.step.layout import MAX_DRAFTS, Sizes
from gdn_ops.core.step.repeat import Launched
from gdn_ops.core.step.tiles_triton import (
    RING_GEOMETRY,
    below,
    clamp_cursor,
    ring_arguments,
)
from gdn_ops.core.step.windows_triton import (
    WINDOW_GEOMETRY,
    share_arguments,
    window_arguments,
    window_offsets,
    window_part,
)

WARPS = 4
_TOKEN_STRIDES = ["qkv_by_sequence", "qkv_by_token", "z_by_sequence", "z_by_token"]


@triton.jit(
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
    qkv_by_sequence: tl.tensor,
    qkv_by_token: tl.tensor,
    z_by_sequence: tl.tensor,
    z_by_token: tl.tensor,
    window_offset: tl.tensor,
    window_by_slot: tl.tensor,
    window_by_channel: tl.tensor,
    window_by_column: tl.tensor,
    ring_offset: tl.tensor,
    ring_by_slot: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    COLUMNS: tl.constexpr,
    DENSE_WINDOW: tl.constexpr,
    SHARE: tl.constexpr,
    RING_SIZE: tl.constexpr,
    ENTRY: tl.constexpr,
    INPUTS_AT: tl.constexpr,
    STAGED: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    SILU: tl.constexpr,
    DRAFTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    C: tl.constexpr = 2 * H * K + HV * V
    GATES_AT: tl.constexpr = HV * V + H * K
    if EARLY:
        gdc_launch_dependents()
    sequence, head = (tl.program_id(0) // HV).to(tl.int64), tl.program_id(0) % HV
    count = tokens if DRAFTS else 1
    rows, lanes = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_V)[None, :]
    far_rows, columns = rows.to(tl.int64), head * V + lanes
    has_column = below(lanes, V, BLOCK_V)
    has_output = (rows < count) & has_column

    # Loads before the wait overlap the first launch. They bypass L1, which only the wait renews.
    slot = tl.load(indices + sequence, cache_modifier=".cg").to(tl.int64)
    z += sequence * z_by_sequence + far_rows * z_by_token + columns
    gate = tl.load(z, has_output, cache_modifier=".cg").to(tl.float32)
    weight = tl.load(norm_weight + lanes, has_column, cache_modifier=".cg").to(tl.float32)
    live = (slot >= 0) & (slot < slots)
    qkv += sequence * qkv_by_sequence
    if ring is not None:
        ring += (slot * ring_by_slot + ring_offset) * STRIDE_UNIT
        cursors = ring + GATES_AT + HV + head
        pending = clamp_cursor(tl.load(cursors, live, 0.0, cache_modifier=".cg"), RING_SIZE)
        first = tl.where(pending + count > RING_SIZE, 0, pending)
    if DRAFTS:
        channels = head * SHARE + tl.arange(0, SHARE)[None, :]
        has_input = (rows < count) & (channels < C) & live
        inputs = tl.load(qkv + far_rows * qkv_by_token + channels, has_input, cache_modifier=".cg")
    else:
        conv_pool += slot * window_by_slot + window_offset
        slid: tl.tuple = ()
        for part in tl.static_range(COLUMNS):
            channels, column = window_part(head, part, SHARE, COLUMNS)
            inside, last = (channels < C) & live, column == COLUMNS - 1
            at = window_offsets(
                channels, column + 1, window_by_channel, window_by_column, COLUMNS, DENSE_WINDOW
            )
            kept = tl.load(conv_pool + at, inside & ~last, cache_modifier=".cg")
            newest = tl.load(qkv + channels, inside & last, cache_modifier=".cg")
            slid += (tl.where(last, newest.to(kept.dtype), kept),)
    weight *= gate * logistic(gate) if SILU else logistic(gate)
    if EARLY:
        gdc_wait()

    staged += (sequence * count + rows) * STAGED
    o = tl.load(staged + columns, has_output & live, 0.0)
    if ring is not None:
        key_lanes = tl.arange(0, BLOCK_K)[None, :]
        keys_at = HV * V + head // (HV // H) * K + key_lanes
        has_entry = (rows < count) & live
        has_key = has_entry & (key_lanes < K) & (head % (HV // H) == 0)
        keys, gates = (
            tl.load(staged + keys_at, has_key),
            tl.load(staged + GATES_AT + head, has_entry),
        )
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
        filed = (entries + INPUTS_AT).to(conv_pool.dtype)
        tl.store(filed + channels, inputs, has_input)
    else:
        for part in tl.static_range(COLUMNS):
            channels, column = window_part(head, part, SHARE, COLUMNS)
            at = window_offsets(
                channels, column, window_by_channel, window_by_column, COLUMNS, DENSE_WINDOW
            )
            tl.store(conv_pool + at, slid[part], (channels < C) & live)


def launch_finish(step: Step, sizes: Sizes, staged: Tensor) -> tuple[Tensor, Launched]:
    """Return the result, `[N, T, HV * V]`."""
    (qkv, z, _, _), (conv_pool, pool, ring) = step.tokens, step.pools
    y = qkv.new_empty(z.shape)
    programs = qkv.shape[0] * sizes.HV
    arguments = dict(
        staged=staged,
        qkv=qkv,
        z=z,
        norm_weight=step.weights.norm_weight,
        indices=step.indices,
        y=y,
        tokens=qkv.shape[1],
        slots=pool.shape[0],
        eps=step.options.norm_eps,
        STAGED=int(staged.shape[2]),
        BLOCK_T=MAX_DRAFTS if step.drafts else 1,
        BLOCK_K=next_power_of_2(sizes.K),
        BLOCK_V=next_power_of_2(sizes.V),
        SILU=step.options.gate_activation == "silu",
        DRAFTS=step.drafts,
        num_warps=WARPS,
        **dict(zip(_TOKEN_STRIDES, (*qkv.stride()[:2], *z.stride()[:2]), strict=True)),
        **window_arguments(conv_pool),
        **share_arguments(sizes),
        **ring_arguments(ring, sizes),
        **early_launch(pool),
    )
    kernel = wrap_triton(_finish_kernel)[(programs,)](**arguments)
    return y, Launched(kernel, programs, arguments)
