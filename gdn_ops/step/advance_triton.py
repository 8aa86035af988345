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

from gdn_ops._runtime.gates import log1p_exp
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv
from gdn_ops.conv.window_triton import activate, apply_filter, load_filter, logistic
from gdn_ops.step.arguments import Step
from gdn_ops.step.layout import Sizes
from gdn_ops.step.tiles_triton import (
    RING_GEOMETRY,
    STATE_GEOMETRY,
    below,
    clamp_cursor,
    early_launch,
    replay,
    ring_arguments,
    rounded,
    state_arguments,
    tile_keys,
    tile_offsets,
)
from gdn_ops.step.windows_triton import WINDOW_GEOMETRY, window_arguments, window_offsets

_TOKEN_STRIDES = [
    *("qkv_by_sequence", "qkv_by_token"),
    *(f"{gate}_by_{dim}" for gate in "ab" for dim in ("sequence", "token", "head")),
]


@triton.jit
def _over_keys(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit(
    do_not_specialize=[
        *("tokens", "slots"),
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
    tokens: tl.tensor,
    slots: tl.tensor,
    qkv_by_sequence: tl.tensor,
    qkv_by_token: tl.tensor,
    a_by_sequence: tl.tensor,
    a_by_token: tl.tensor,
    a_by_head: tl.tensor,
    b_by_sequence: tl.tensor,
    b_by_token: tl.tensor,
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
    ENTRY: tl.constexpr,
    STAGED: tl.constexpr,
    DRAFTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    GATES_AT: tl.constexpr = HV * V + H * K
    program = tl.program_id(0)
    sequence = (program // (BLOCKS * HV)).to(tl.int64)
    head, block = program // BLOCKS % HV, program % BLOCKS
    key_head = head // (HV // H)
    count = tokens if DRAFTS else 1
    key_lanes, value_lanes = tl.arange(0, BLOCK_K), block * BLOCK_V + tl.arange(0, BLOCK_V)
    keys, columns = tile_keys(BLOCK_K, RUN), value_lanes[None, :, None]
    key_mask, column_mask = below(keys, K, BLOCK_K), below(columns, V, BLOCK_V)
    # The conv's channels of q, k and v, one a thread.
    own_keys, has_key = key_head * K + key_lanes, below(key_lanes, K, BLOCK_K)
    channels = (own_keys, H * K + own_keys, 2 * H * K + head * V + value_lanes)
    exists = (has_key, has_key, below(value_lanes, V, BLOCK_V))
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()

    # What does not depend on the slot travels together with it.
    slot = tl.load(indices + sequence).to(tl.int64)
    qkv += sequence * qkv_by_sequence
    a += sequence * a_by_sequence + head.to(tl.int64) * a_by_head
    b += sequence * b_by_sequence + head.to(tl.int64) * b_by_head
    filters: tl.tuple = ()
    inputs: tl.tuple = ()
    for part in tl.static_range(3):
        filters += (load_filter(conv_weight, conv_bias, channels[part], exists[part], WIDTH),)
        inputs += (tl.load(qkv + channels[part], exists[part]),)
    raw_decay, raw_beta = tl.load(a), tl.load(b)
    log_rate, step_bias = tl.load(A_log + head), tl.load(dt_bias + head)
    if (slot < 0) | (slot >= slots):
        return

    if ring is not None:
        ring += (slot * ring_by_slot + ring_offset) * STRIDE_UNIT
        cursor = tl.load(ring + GATES_AT + HV + head)
    conv_pool += slot * window_by_slot + window_offset
    windows: tl.tuple = ()
    for part in tl.static_range(3):
        window: tl.tuple = ()
        for column in tl.static_range(COLUMNS - WIDTH + 1, COLUMNS):
            at = window_offsets(
                channels[part], column, window_by_channel, window_by_column, COLUMNS, DENSE_WINDOW
            )
            window += (tl.load(conv_pool + at, exists[part]).to(tl.float32),)
        windows += (window,)
    pool += (slot * state_by_slot + head.to(tl.int64) * state_by_head + state_offset) * STATE_UNIT
    pool += tile_offsets(keys, columns, state_by_k, state_by_v, K, V, K_CONTIGUOUS, V_CONTIGUOUS)
    state = tl.load(pool, key_mask & column_mask, 0.0).to(tl.float32)

    if ring is not None:
        pending = clamp_cursor(cursor, RING_SIZE)
        ring_keys, corrections = ring + HV * V + key_head * K + keys, ring + head * V + columns
        gates = ring + GATES_AT + head
        state = replay(
            state, ring_keys, corrections, gates, pending, key_mask, column_mask, RING_SIZE, ENTRY
        )
        is_full = pending + count > RING_SIZE
        if is_full:
            tl.debug_barrier()  # other threads may still be reading what is now overwritten
            settled = rounded(state, seed, slot, head, keys * V + columns)
            tl.store(pool, settled, key_mask & column_mask)
        corrections += tl.where(is_full, 0, pending) * ENTRY

    rate = -tl.exp(log_rate.to(tl.float32))
    staged += sequence * count * STAGED
    for token in range(count):
        mixed: tl.tuple = ()
        slid: tl.tuple = ()
        for part in tl.static_range(3):
            seen = windows[part] + (inputs[part].to(tl.float32),)
            total = apply_filter(filters[part][0], filters[part][1], seen)
            mixed += (tl.where(exists[part], activate(total, True), 0.0),)
            slid += (seen[1:],)
        windows = slid
        gate = rate * log1p_exp(raw_decay.to(tl.float32) + step_bias.to(tl.float32))
        decay, beta = (
            tl.exp(gate),
            tl.cast(beta_scale, tl.float32) * logistic(raw_beta.to(tl.float32)),
        )
        if DRAFTS:  # the next token's inputs travel while this one is computed
            more = token + 1 < count
            qkv, a, b = qkv + qkv_by_token, a + a_by_token, b + b_by_token
            upcoming: tl.tuple = ()
            for part in tl.static_range(3):
                upcoming += (tl.load(qkv + channels[part], exists[part] & more),)
            inputs, raw_decay, raw_beta = upcoming, tl.load(a, more), tl.load(b, more)

        q, k = mixed[0].reshape(keys.shape), mixed[1].reshape(keys.shape)
        v = mixed[2][None, :, None]
        q_factor = tl.cast(scale, tl.float32) * tl.rsqrt(_over_keys(q * q) + 1e-6)
        k_factor = tl.rsqrt(_over_keys(k * k) + 1e-6)
        recalled, answered = _over_keys(state * k), _over_keys(state * q)
        correction = beta * (v - (decay * k_factor) * recalled)
        weighted = k_factor * correction
        o = q_factor * (decay * answered + _over_keys(q * k) * weighted)
        state = decay * state + k * weighted

        tl.store(staged + head * V + columns, o, column_mask)
        if ring is not None:
            tl.store(corrections + token * ENTRY, correction, column_mask)
            if block == 0:
                tl.store(staged + GATES_AT + head, gate)
                if head % (HV // H) == 0:
                    tl.store(staged + HV * V + key_head * K + keys, k * k_factor, key_mask)
        staged += STAGED

    if ring is None:
        tl.store(pool, rounded(state, seed, slot, head, keys * V + columns), key_mask & column_mask)


def launch_advance(step: Step, sizes: Sizes) -> Tensor:
    """Return `[N, T, width]`: an entry's front, with the output where its correction would be."""
    (qkv, _, a, b), weights, (conv_pool, pool, ring) = step.tokens, step.weights, step.pools
    width = sizes.keys_at if ring is None else sizes.inputs_at
    staged = qkv.new_empty(*qkv.shape[:2], width, dtype=torch.float32)
    state = state_arguments(pool, sizes, has_ring=ring is not None)
    strides = (*qkv.stride()[:2], *a.stride(), *b.stride())
    wrap_triton(_advance_kernel)[(qkv.shape[0] * sizes.HV * cdiv(sizes.V, state["BLOCK_V"]),)](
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
        tokens=qkv.shape[1],
        scale=step.options.query_scale(sizes),
        beta_scale=step.options.beta_scale,
        WIDTH=int(weights.conv_weight.shape[1]),
        STAGED=width,
        DRAFTS=step.drafts,
        **dict(zip(_TOKEN_STRIDES, strides, strict=True)),
        **window_arguments(conv_pool),
        **state,
        **ring_arguments(ring, sizes),
        **early_launch(pool),
    )
    return staged
