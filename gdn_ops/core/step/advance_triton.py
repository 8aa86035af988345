"""A step's first launch: conv, l2norm, gates and the recurrence, for a block of a state's columns.

Many programs share a key head's conv columns, its ring entries and a value head's cursors. So this
kernel only reads them: each program repeats the conv of q and k, and what must go into shared
places is staged for the second launch. It writes only its own columns of the state and the ring.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gdn_ops._device.triton.gates import log1p_exp
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, early_launch, next_power_of_2
from gdn_ops.conv.window_triton import activate, apply_filter, load_filter, logistic
from gdn_ops.core.step.arguments import Step
from gdn_ops.core.step.layout import Sizes
from gdn_ops.core.step.repeat import Launched
from gdn_ops.core.step.tiles_triton import (
    RING_GEOMETRY,
    STATE_GEOMETRY,
    along_keys,
    below,
    clamp_cursor,
    handed_out,
    load_pending,
    replay,
    ring_arguments,
    rounded,
    state_arguments,
    tile_elements,
)
from gdn_ops.core.step.windows_triton import WINDOW_GEOMETRY, load_window, window_arguments

_TOKEN_STRIDES = ["qkv_by_sequence", "a_by_sequence", "a_by_head", "b_by_sequence", "b_by_head"]


@triton.jit
def _unit_vectors(q: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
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
    qkv_by_sequence: tl.tensor,
    a_by_sequence: tl.tensor,
    a_by_head: tl.tensor,
    b_by_sequence: tl.tensor,
    b_by_head: tl.tensor,
    window_offset: tl.tensor,
    window_by_slot: tl.tensor,
    window_by_channel: tl.tensor,
    window_by_column: tl.tensor,
    state_offset: tl.tensor,
    state_by_slot: tl.tensor,
    state_by_head: tl.tensor,
    state_by_k: tl.tensor,
    state_by_v: tl.tensor,
    ring_offset: tl.tensor,
    ring_by_slot: tl.tensor,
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
    V_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_V: tl.constexpr,
    RING_SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
    ENTRY: tl.constexpr,
    STAGED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    GATES_AT: tl.constexpr = HV * V + H * K
    program = tl.program_id(0)
    sequence = (program // (BLOCKS * HV)).to(tl.int64)
    head, block = program // BLOCKS % HV, program % BLOCKS
    key_head = head // (HV // H)
    key_lanes, value_lanes = tl.arange(0, BLOCK_K), block * BLOCK_V + tl.arange(0, BLOCK_V)
    offsets, positions, in_tile = tile_elements(
        block, state_by_k, state_by_v, K, V, K_CONTIGUOUS, V_CONTIGUOUS, BLOCK_K, RUN, BLOCK_V
    )
    own_columns, has_column = head * V + value_lanes, below(value_lanes, V, BLOCK_V)
    # The conv's channels of q, k and v, one a thread.
    own_keys, has_key = key_head * K + key_lanes, below(key_lanes, K, BLOCK_K)
    channels = (own_keys, H * K + own_keys, 2 * H * K + own_columns)
    exists = (has_key, has_key, has_column)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()

    slot = tl.load(indices + sequence).to(tl.int64)
    if (slot < 0) | (slot >= slots):
        return

    # Every load that needs only the slot is under way before any is awaited.
    qkv += sequence * qkv_by_sequence
    conv_pool += slot * window_by_slot + window_offset
    convolutions: tl.tuple = ()
    for part in tl.static_range(3):
        own, exist = channels[part], exists[part]
        taps, shift = load_filter(conv_weight, conv_bias, own, exist, WIDTH)
        window = load_window(
            conv_pool, own, exist, window_by_channel, window_by_column, WIDTH, COLUMNS, DENSE_WINDOW
        )
        convolutions += ((taps, shift, window + (tl.load(qkv + own, exist).to(tl.float32),)),)
    raw_decay = tl.load(a + sequence * a_by_sequence + head.to(tl.int64) * a_by_head)
    raw_beta = tl.load(b + sequence * b_by_sequence + head.to(tl.int64) * b_by_head)
    log_rate, step_bias = tl.load(A_log + head), tl.load(dt_bias + head)
    pool += (slot * state_by_slot + head.to(tl.int64) * state_by_head + state_offset) * STATE_UNIT
    state = tl.load(pool + offsets, in_tile, 0.0).to(tl.float32)
    state = state.reshape(BLOCK_K // RUN, BLOCK_V, RUN)
    tl.debug_barrier()  # or ptxas awaits some of these loads before it asks for the rest
    if ring is not None:
        ring += (slot * ring_by_slot + ring_offset) * STRIDE_UNIT
        pending = clamp_cursor(tl.load(ring + GATES_AT + HV + head), RING_SIZE)
        keys, gates = ring + HV * V + own_keys, ring + GATES_AT + head
        entries = load_pending(
            keys, ring + own_columns, gates, pending, has_key, has_column, ENTRIES, ENTRY
        )

    mixed: tl.tuple = ()
    for part in tl.static_range(3):
        taps, shift, inputs = convolutions[part]
        mixed += (tl.where(exists[part], activate(apply_filter(taps, shift, inputs), True), 0.0),)
    q, k, overlap = _unit_vectors(mixed[0], mixed[1])
    step_size = log1p_exp(raw_decay.to(tl.float32) + step_bias.to(tl.float32))
    gate = -tl.exp(log_rate.to(tl.float32)) * step_size
    decay, beta = tl.exp(gate), tl.cast(beta_scale, tl.float32) * logistic(raw_beta.to(tl.float32))
    staged += sequence * STAGED
    if ring is not None:
        tl.store(staged + GATES_AT + head, gate, block == 0)
        tl.store(staged + HV * V + own_keys, k, has_key & (block == 0) & (head % (HV // H) == 0))
        state = replay(state, entries, pending)
        if pending == RING_SIZE:
            tl.debug_barrier()  # other threads may still be reading what is now overwritten
            tl.store(pool + offsets, rounded(state, seed, slot, head, positions), in_tile)

    # The output is formed from the old state, so that no sum waits for another.
    q, k = along_keys(q, 0, state), along_keys(k, 0, state)
    answered, recalled = tl.split(tl.sum(tl.join(tl.sum(state * q, 0), tl.sum(state * k, 0)), 1))
    correction = beta * (handed_out(mixed[2], 0, BLOCK_V) - decay * recalled)
    if ring is None:
        state = decay * state + k * correction[None, :, None]
        tl.store(pool + offsets, rounded(state, seed, slot, head, positions), in_tile)
    else:
        tl.store(ring + pending % RING_SIZE * ENTRY + own_columns, correction, has_column)
    o = tl.cast(scale, tl.float32) * (decay * answered + overlap * correction)
    tl.store(staged + own_columns, o, has_column)


def launch_advance(step: Step, sizes: Sizes) -> tuple[Tensor, Launched]:
    """Return `[N, 1, width]`: an entry's front, with the output where its correction would be."""
    (qkv, _, a, b), weights, (conv_pool, pool, ring) = step.tokens, step.weights, step.pools
    width = sizes.keys_at if ring is None else sizes.inputs_at
    staged = qkv.new_empty(*qkv.shape[:2], width, dtype=torch.float32)
    state = state_arguments(pool, sizes, "step" if ring is None else "deferred")
    strides = (qkv.stride(0), a.stride(0), a.stride(2), b.stride(0), b.stride(2))
    programs = qkv.shape[0] * sizes.HV * cdiv(sizes.V, state["BLOCK_V"])
    arguments = dict(
        qkv=qkv,
        a=a,
        b=b,
        conv_weight=weights.conv_weight,
        conv_bias=weights.conv_bias,
        A_log=weights.A_log,
        dt_bias=weights.dt_bias,
        indices=step.indices,
        seed=step.seed,
        staged=staged,
        scale=step.options.query_scale(sizes),
        beta_scale=step.options.beta_scale,
        WIDTH=int(weights.conv_weight.shape[1]),
        STAGED=width,
        ENTRIES=1 if ring is None else next_power_of_2(ring.shape[1]),
        **dict(zip(_TOKEN_STRIDES, strides, strict=True)),
        **window_arguments(conv_pool),
        **state,
        **ring_arguments(ring, sizes),
        **early_launch(pool),
    )
    kernel = wrap_triton(_advance_kernel)[(programs,)](**arguments)
    return staged, Launched(kernel, programs, arguments)
