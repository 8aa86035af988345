"""A step's first launch: conv, l2norm, gates and the recurrence, for a block of a state's columns.

Many programs share a key head's conv columns, its ring entries and a value head's cursors. So this
kernel only reads them: each program repeats the conv of q and k, and what must go into shared
places is staged for the second launch. It writes only its own columns of the state and the ring.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gdn_ops._device.triton.gates import log1p_exp
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, next_power_of_2, pdl_options
from gdn_ops._runtime.replay import Launch
from gdn_ops.conv.window_triton import activate, apply_filter, fast_sigmoid, load_filter
from gdn_ops.core.step.arguments import Step
from gdn_ops.core.step.layout import Sizes
from gdn_ops.core.step.tiles_triton import (
    RING_GEOMETRY,
    along_keys,
    apply_pending,
    broadcast_row,
    clamp_cursor,
    in_bounds,
    load_pending,
    ring_arguments,
    rounded,
    state_arguments,
    tile_elements,
)
from gdn_ops.core.step.windows_triton import WINDOW_GEOMETRY, load_window, window_arguments
from gdn_ops.delta_rule.pool_triton import STATE_GEOMETRY

_TOKEN_STRIDES = [f"{x}_stride" for x in ("qkv_batch", "a_batch", "a_head", "b_batch", "b_head")]


@triton.jit
def _l2norm_qk(q: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """q and k of unit length, and their product. Joined, the three sums share their barriers."""
    squares, products = tl.split(tl.sum(tl.join(tl.join(q * q, k * k), tl.join(q * k, q * k)), 0))
    q_factor, k_factor = tl.split(tl.rsqrt(squares + 1e-6))
    return q * q_factor, k * k_factor, tl.split(products)[0] * (q_factor * k_factor)


@triton.jit(
    do_not_specialize=[
        "slots",
        *_TOKEN_STRIDES,
        *WINDOW_GEOMETRY,
        *STATE_GEOMETRY,
        *RING_GEOMETRY,
    ],
    do_not_specialize_on_alignment=[
        *("qkv", "a", "b", "conv_weight", "conv_bias", "A_log", "dt_bias"),
        *("conv_pool", "indices", "seed"),
    ],
)
def _advance_kernel(
    qkv: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    conv_weight: tl.tensor,
    conv_bias: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    conv_pool: tl.tensor,
    pool: tl.tensor,
    ring: tl.tensor,
    indices: tl.tensor,
    seed: tl.tensor,
    staged: tl.tensor,
    slots: tl.tensor,
    qkv_batch_stride: tl.tensor,
    a_batch_stride: tl.tensor,
    a_head_stride: tl.tensor,
    b_batch_stride: tl.tensor,
    b_head_stride: tl.tensor,
    conv_offset: tl.tensor,
    conv_slot_stride: tl.tensor,
    channel_stride: tl.tensor,
    column_stride: tl.tensor,
    state_offset: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    ring_offset: tl.tensor,
    ring_slot_stride: tl.tensor,
    scale: tl.tensor,
    beta_scale: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DENSE_WINDOW: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_V: tl.constexpr,
    RING_SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
    ENTRY: tl.constexpr,
    STAGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    GATES_AT: tl.constexpr = HV * V + H * K
    program = tl.program_id(0)
    sequence = (program // (BLOCKS * HV)).to(tl.int64)
    head, block = program // BLOCKS % HV, program % BLOCKS
    key_head = head // (HV // H)
    key_lanes, value_lanes = tl.arange(0, BLOCK_K), block * BLOCK_V + tl.arange(0, BLOCK_V)
    offsets, positions, in_tile = tile_elements(
        block, key_stride, value_stride, K, V, K_CONTIGUOUS, STATE_UNIT, BLOCK_K, RUN, BLOCK_V
    )
    own_columns, has_column = head * V + value_lanes, in_bounds(value_lanes, V, BLOCK_V)
    # The conv's channels of q, k and v, one a thread.
    own_keys, has_key = key_head * K + key_lanes, in_bounds(key_lanes, K, BLOCK_K)
    channels = (own_keys, H * K + own_keys, 2 * H * K + own_columns)
    masks = (has_key, has_key, has_column)
    if PDL:
        gdc_wait()
        gdc_launch_dependents()

    slot = tl.load(indices + sequence).to(tl.int64)
    if (slot < 0) | (slot >= slots):
        return

    # Every load that needs only the slot is issued before any is used.
    qkv += sequence * qkv_batch_stride
    conv_pool += slot * conv_slot_stride + conv_offset
    strides = (channel_stride, column_stride)
    convolutions: tl.tuple = ()
    for part in tl.static_range(3):
        own, mask = channels[part], masks[part]
        taps, biases = load_filter(conv_weight, conv_bias, own, mask, WIDTH)
        window = load_window(conv_pool, own, mask, strides, WIDTH, COLUMNS, DENSE_WINDOW)
        convolutions += ((taps, biases, window + (tl.load(qkv + own, mask).to(tl.float32),)),)
    raw_decay = tl.load(a + sequence * a_batch_stride + head.to(tl.int64) * a_head_stride)
    raw_beta = tl.load(b + sequence * b_batch_stride + head.to(tl.int64) * b_head_stride)
    log_rate, step_bias = tl.load(A_log + head), tl.load(dt_bias + head)
    pool += (slot * slot_stride + head.to(tl.int64) * head_stride + state_offset) * STATE_UNIT
    state = tl.load(pool + offsets, in_tile, 0.0).to(tl.float32)
    state = state.reshape(BLOCK_K // RUN, BLOCK_V, RUN)
    tl.debug_barrier()  # or ptxas waits for some of these loads before it issues the rest
    if ring is not None:
        ring += (slot * ring_slot_stride + ring_offset) * STRIDE_UNIT
        pending = clamp_cursor(tl.load(ring + GATES_AT + HV + head), RING_SIZE)
        keys, gates = ring + HV * V + own_keys, ring + GATES_AT + head
        entries = load_pending(
            keys, ring + own_columns, gates, pending, has_key, has_column, ENTRIES, ENTRY
        )

    conv_out: tl.tuple = ()
    for part in tl.static_range(3):
        taps, biases, inputs = convolutions[part]
        result = activate(apply_filter(taps, biases, inputs), True)
        conv_out += (tl.where(masks[part], result, 0.0),)
    q, k, qk = _l2norm_qk(conv_out[0], conv_out[1])
    step_size = log1p_exp(raw_decay.to(tl.float32) + step_bias.to(tl.float32))
    gate = -tl.exp(log_rate.to(tl.float32)) * step_size
    decay = tl.exp(gate)
    beta = tl.cast(beta_scale, tl.float32) * fast_sigmoid(raw_beta.to(tl.float32))
    staged += sequence * STAGED
    if ring is not None:
        tl.store(staged + GATES_AT + head, gate, block == 0)
        tl.store(staged + HV * V + own_keys, k, has_key & (block == 0) & (head % (HV // H) == 0))
        state = apply_pending(state, entries, pending)
        if pending == RING_SIZE:
            tl.debug_barrier()  # other threads may still be reading what is now overwritten
            stored = rounded(state, pool.dtype.element_ty, seed, slot, head, positions)
            tl.store(pool + offsets, stored, in_tile)

    # The output is formed from the old state, so that no sum waits for another.
    q, k = along_keys(q, 0, state), along_keys(k, 0, state)
    q_state, k_state = tl.split(tl.sum(tl.join(tl.sum(state * q, 0), tl.sum(state * k, 0)), 1))
    correction = beta * (broadcast_row(conv_out[2], 0, BLOCK_V) - decay * k_state)
    if ring is None:
        state = decay * state + k * correction[None, :, None]
        stored = rounded(state, pool.dtype.element_ty, seed, slot, head, positions)
        tl.store(pool + offsets, stored, in_tile)
    else:
        tl.store(ring + pending % RING_SIZE * ENTRY + own_columns, correction, has_column)
    o = tl.cast(scale, tl.float32) * (decay * q_state + qk * correction)
    tl.store(staged + own_columns, o, has_column)


def launch_advance(step: Step, sizes: Sizes, launch: Launch) -> Tensor:
    """Return `[N, 1, width]`: an entry's front, with the output where its correction would be."""
    qkv, a, b, pool, ring = step.qkv, step.a, step.b, step.pool, step.ring
    width = sizes.keys_at if ring is None else sizes.inputs_at
    staged = launch.empty(qkv, (*qkv.shape[:2], width), torch.float32)
    state = state_arguments(pool, sizes, "step" if ring is None else "deferred")
    strides = (qkv.stride(0), a.stride(0), a.stride(2), b.stride(0), b.stride(2))
    launch.triton(
        _advance_kernel,
        (qkv.shape[0] * sizes.HV * cdiv(sizes.V, state["BLOCK_V"]),),
        qkv=qkv,
        a=a,
        b=b,
        conv_weight=step.conv_weight,
        conv_bias=step.conv_bias,
        A_log=step.A_log,
        dt_bias=step.dt_bias,
        indices=step.indices,
        seed=step.seed,
        staged=staged,
        scale=step.query_scale,
        beta_scale=step.beta_scale,
        WIDTH=int(step.conv_weight.shape[1]),
        STAGED=width,
        ENTRIES=1 if ring is None else next_power_of_2(ring.shape[1]),
        **dict(zip(_TOKEN_STRIDES, strides, strict=True)),
        **window_arguments(step.conv_pool),
        **state,
        **ring_arguments(ring, sizes),
        **pdl_options(pool),
    )
    return staged
