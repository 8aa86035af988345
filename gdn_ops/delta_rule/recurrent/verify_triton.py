"""Verifies drafts in Triton: the recurrence, with a store of the state after every token.

A branch of a tree reads its parent's state back from that store, which the caches still hold.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from gdn_ops._device.triton.arming import is_armed
from gdn_ops._device.triton.sequences import assert_cu_seqlens, clamp_cu_seqlen
from gdn_ops._pools.assertions_triton import SEARCH_BLOCK, SOURCE_WRITTEN
from gdn_ops._pools.layout import state_layout
from gdn_ops._pools.rounding_triton import dither
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, next_power_of_2, pdl_options
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.pool_triton import STATE_GEOMETRY, pool_arguments, state_pointers
from gdn_ops.delta_rule.recurrent.recurrence_triton import (
    INPUT_STRIDES,
    choose_tiling,
    gate_decay,
    input_strides,
    load_gate,
    recurrent_step,
    zero_unowned_rows,
)
from gdn_ops.delta_rule.recurrent.steps import Drafts, Options, Steps

SOURCE_OUTSIDE = tl.constexpr("sources must lie in the pool, or be negative for padding")
TOKEN_SLOT_OUTSIDE = tl.constexpr("token_slots must lie in their pool, or be negative for none")
TOKEN_SLOT_REPEATED = tl.constexpr("token_slots must not name one slot twice")
TOO_MANY_TOKENS = tl.constexpr("token_slots must have a column for each token of a sequence")
PARENT_WRONG = tl.constexpr("parents must name earlier tokens that have a slot, or be negative")


@triton.jit
def _draft_count(
    sources: tl.tensor, cu_seqlens: tl.tensor, width: tl.tensor, n: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Sequence n's number of tokens and its source: 0 and -1 if it does nothing."""
    source, count = tl.load(sources + n, mask, -1), width
    if cu_seqlens is not None:
        count = tl.load(cu_seqlens + n + 1, mask, 0) - tl.load(cu_seqlens + n, mask, 0)
    count = tl.where(source >= 0, count, 0)
    return count, tl.where(count > 0, source, -1)


@triton.jit
def _assert_drafts(
    tables: tl.tuple, sizes: tl.tuple, strides: tl.tuple, n: tl.tensor, ONE_POOL: tl.constexpr
) -> None:
    """Of sequence n, with the rules that the host has in `pool_arguments`."""
    sources, cu_seqlens, token_slots, parents = tables
    sequences, width, slots, token_pool_slots = sizes
    slots_by_row, slots_by_column, parents_by_row, parents_by_column = strides
    count, source = _draft_count(sources, cu_seqlens, width, n, n < sequences)
    tl.device_assert(source < slots, SOURCE_OUTSIDE)
    tl.device_assert(count <= width, TOO_MANY_TOKENS)
    count, own = tl.minimum(count, width).to(tl.int32), token_slots + n * slots_by_row
    for first in range(0, count, SEARCH_BLOCK):
        tokens = (first + tl.arange(0, SEARCH_BLOCK)).to(tl.int64)
        given = tl.load(own + tokens * slots_by_column, tokens < count, -1)
        tl.device_assert(given < token_pool_slots, TOKEN_SLOT_OUTSIDE)
        if parents is not None:
            entries = parents + n * parents_by_row + tokens * parents_by_column
            parent = tl.load(entries, (tokens > 0) & (tokens < count), -1).to(tl.int64)
            held = tl.load(own + parent * slots_by_column, (parent >= 0) & (parent < tokens), -1)
            tl.device_assert((parent < 0) | (held >= 0), PARENT_WRONG)
    for first in range(0, sequences * width, SEARCH_BLOCK):
        entry = first + tl.arange(0, SEARCH_BLOCK)
        row, column = (entry // width).to(tl.int64), (entry % width).to(tl.int64)
        counts, read = _draft_count(sources, cu_seqlens, width, row, row < sequences)
        others = token_slots + row * slots_by_row + column * slots_by_column
        written = tl.load(others, column < counts, -1)
        for t in range(count):
            slot = tl.load(own + tl.cast(t, tl.int64) * slots_by_column)
            is_own = (row == n) & (column == t)
            tl.device_assert((slot < 0) | (written != slot) | is_own, TOKEN_SLOT_REPEATED)
            if ONE_POOL:
                tl.device_assert((slot < 0) | (read != slot) | (row == n), SOURCE_WRITTEN)


@triton.jit
def _load_token(
    inputs: tl.tuple,
    exists: tl.tensor,
    channel: tl.tensor,
    column: tl.tensor,
    in_key: tl.tensor,
    in_value: tl.tensor,
    CHANNEL_GATES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """q, k, v, g and beta as they are stored: to convert them would be to wait for them."""
    q, k, v, g, beta = inputs
    in_key &= exists
    q, k = tl.load(q + channel, in_key, 0.0), tl.load(k + channel, in_key, 0.0)
    v = tl.load(v + column, exists & in_value, 0.0)
    g = tl.load(g + channel, in_key, 0.0) if CHANNEL_GATES else tl.load(g, exists, 0.0)
    return q, k, v, g, tl.load(beta, exists, 0.0)


_SIZES = ["sequences", "length", "width", "slots", "token_pool_slots"]
_TABLE_STRIDES = [
    f"{table}_by_{dim}" for table in ("slots", "parents") for dim in ("row", "column")
]
_GEOMETRIES = [*STATE_GEOMETRY, *(f"token_{name}" for name in STATE_GEOMETRY)]
_INDICES = ["sources", "token_slots", "parents", "cu_seqlens"]


@triton.jit(
    debug=True,
    do_not_specialize=[*_SIZES, *_TABLE_STRIDES, *_GEOMETRIES, *INPUT_STRIDES],
    do_not_specialize_on_alignment=["g", "beta", "A_log", "dt_bias", *_INDICES],
)
def verify_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    cu_seqlens: tl.tensor,
    sources: tl.tensor,
    token_slots: tl.tensor,
    parents: tl.tensor,
    pool: tl.tensor,  # None if it is the token pool
    token_pool: tl.tensor,
    o: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    slots: tl.tensor,
    token_pool_slots: tl.tensor,
    slots_by_row: tl.tensor,
    slots_by_column: tl.tensor,
    parents_by_row: tl.tensor,
    parents_by_column: tl.tensor,
    state_offset: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    token_state_offset: tl.tensor,
    token_slot_stride: tl.tensor,
    token_head_stride: tl.tensor,
    token_key_stride: tl.tensor,
    token_value_stride: tl.tensor,
    q_batch_stride: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_batch_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_batch_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    g_batch_stride: tl.tensor,
    g_token_stride: tl.tensor,
    g_head_stride: tl.tensor,
    beta_batch_stride: tl.tensor,
    beta_token_stride: tl.tensor,
    beta_head_stride: tl.tensor,
    scale: tl.tensor,
    beta_scale: tl.tensor,
    lower_bound: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
    TOKEN_K_CONTIGUOUS: tl.constexpr,
    TOKEN_STATE_UNIT: tl.constexpr,
    L2NORM: tl.constexpr,
    CHANNEL_GATES: tl.constexpr,
    PDL: tl.constexpr,
    armed: tl.tensor,
) -> None:
    """The first programs assert one sequence's indices each, beside the others' work."""
    if PDL:
        gdc_wait()
    program = tl.program_id(0) - tl.cast(sequences, tl.int32)
    if program < 0:
        if is_armed(armed):
            if cu_seqlens is not None:
                assert_cu_seqlens(cu_seqlens, sequences, length, tl.program_id(0), sequences)
            _assert_drafts(
                (sources, cu_seqlens, token_slots, parents),
                (sequences, width, slots, token_pool_slots),
                (slots_by_row, slots_by_column, parents_by_row, parents_by_column),
                tl.program_id(0).to(tl.int64),
                pool is None,
            )
        return

    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    sequence = (program // (BLOCKS * HV)).to(tl.int64)
    head = (program // BLOCKS % HV).to(tl.int64)
    key_head = (program // BLOCKS % HV // (HV // H)).to(tl.int64)
    channel, column = tl.arange(0, BLOCK_K), program % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    in_key, in_value = channel < K, (column < V) | (V % BLOCK_V == 0)
    in_state = in_key[:, None] & in_value[None, :]

    source = tl.load(sources + sequence).to(tl.int64)
    if cu_seqlens is None:
        origin, start, seqlen = sequence, sequence * length, length
    else:
        start = clamp_cu_seqlen(tl.load(cu_seqlens + sequence).to(tl.int64), 0, length)
        end = clamp_cu_seqlen(tl.load(cu_seqlens + sequence + 1).to(tl.int64), start, length)
        origin, seqlen = start, (end - start).to(tl.int32)
        first = clamp_cu_seqlen(tl.load(cu_seqlens).to(tl.int64), 0, length)
        last = clamp_cu_seqlen(tl.load(cu_seqlens + sequences).to(tl.int64), first, length)
    live = (source >= 0) & (source < slots) & (seqlen > 0)

    rows, columns, zero = channel[:, None], column[None, :], tl.zeros((), tl.int64)
    # fmt: off
    geometry = (
        token_state_offset, token_slot_stride, token_head_stride, token_key_stride,
        token_value_stride,
    )
    tile = state_pointers(
        token_pool, geometry, zero, head, rows, columns, K, V, TOKEN_K_CONTIGUOUS,
        TOKEN_STATE_UNIT,
    )
    # fmt: on
    if pool is None:
        read = tile + source * token_slot_stride * TOKEN_STATE_UNIT
    else:
        geometry = (state_offset, slot_stride, head_stride, key_stride, value_stride)
        read = state_pointers(
            pool, geometry, source, head, rows, columns, K, V, K_CONTIGUOUS, STATE_UNIT
        )
    initial = tl.load(read, in_state & live, 0.0)

    q += (origin * q_batch_stride + key_head * q_head_stride) * STRIDE_UNIT
    k += (origin * k_batch_stride + key_head * k_head_stride) * STRIDE_UNIT
    v += (origin * v_batch_stride + head * v_head_stride) * STRIDE_UNIT
    g += origin * g_batch_stride + head * g_head_stride
    beta += origin * beta_batch_stride + head * beta_head_stride
    token_slots += sequence * slots_by_row
    o += head * V + column
    if A_log is not None:
        A_log = tl.load(A_log + head).to(tl.float32)
        dt_bias = load_gate(dt_bias + head * (K if CHANNEL_GATES else 1), channel, K, CHANNEL_GATES)

    # Each token's inputs are requested a step ahead. Without the barrier here and the branch
    # below, the compiler would sink those loads to their uses.
    first_inputs = (q, k, v, g, beta)
    ahead = _load_token(first_inputs, seqlen > 0, channel, column, in_key, in_value, CHANNEL_GATES)
    slot_ahead = tl.load(token_slots, width > 0, -1)
    tl.debug_barrier()
    state = initial.to(tl.float32)
    for token in range(seqlen):
        t, slot = tl.cast(token, tl.int64), slot_ahead.to(tl.int64)
        q_t, k_t, v_t, g_t, beta_t = [x.to(tl.float32) for x in ahead]
        if token + 1 < seqlen:
            q += tl.cast(q_token_stride, tl.int64) * STRIDE_UNIT
            k += tl.cast(k_token_stride, tl.int64) * STRIDE_UNIT
            v += tl.cast(v_token_stride, tl.int64) * STRIDE_UNIT
            g += g_token_stride
            beta += beta_token_stride
            inputs = (q, k, v, g, beta)
            ahead = _load_token(inputs, True, channel, column, in_key, in_value, CHANNEL_GATES)
            slot_ahead = tl.load(token_slots + (t + 1) * slots_by_column, token + 1 < width, -1)
        if parents is not None:
            entry = parents + sequence * parents_by_row + t * parents_by_column
            parent = tl.load(entry, (t > 0) & (t < width), -1).to(tl.int64)
            if parent < 0:
                state = initial.to(tl.float32)
            elif parent < t - 1:
                held = tl.load(token_slots + parent * slots_by_column).to(tl.int64)
                is_held = live & (held >= 0) & (held < token_pool_slots)
                tl.debug_barrier()  # another thread may have stored these elements
                stored = tile + held * token_slot_stride * TOKEN_STATE_UNIT
                state = tl.load(stored, in_state & is_held, 0.0).to(tl.float32)
        if A_log is not None:
            beta_t = tl.sigmoid(beta_t)
        beta_t *= tl.cast(beta_scale, tl.float32)
        decay = gate_decay(g_t, A_log, dt_bias, 1.0, 20.0, lower_bound)
        state, o_t = recurrent_step(state, q_t, k_t, v_t, decay, beta_t, L2NORM)
        tl.store(
            tile + slot * token_slot_stride * TOKEN_STATE_UNIT,
            dither(state, token_pool.dtype.element_ty),
            in_state & live & (slot >= 0) & (slot < token_pool_slots),
        )
        o_t = tl.where(live, o_t * tl.cast(scale, tl.float32), 0.0)
        tl.store(o + (start + t) * (HV * V), o_t, in_value)

    if cu_seqlens is not None:
        zero_unowned_rows(o, in_value, sequence, sequences, length, first, last - first, HV * V)


def launch_verify(
    steps: Steps, options: Options, drafts: Drafts, output: Tensor, launch: Launch
) -> None:
    """The inputs must be readable in place and hold a sequence."""
    H, K, HV, V = (int(size) for size in (*steps.k.shape[2:], *steps.v.shape[2:]))
    # A pool that is only read needs no detour through its base.
    pool, token_pool = PoolView.whole(drafts.source_pool), PoolView.of(drafts.token_pool)
    (geometry, layout), (token_geometry, token_layout) = map(pool_arguments, (pool, token_pool))
    block_k, element_size = next_power_of_2(K), token_pool.base.element_size()
    tiling = choose_tiling(state_layout(token_pool), element_size, block_k, pooled=True)
    block_v = min(tiling.columns, next_power_of_2(V))

    tables = (drafts.sources, drafts.token_slots, drafts.parents)
    tensors = (*steps, *tables, drafts.pool, token_pool.base, output)
    sizes = (steps.sequences, steps.v.shape[1], drafts.token_slots.shape[1])
    parent_strides = (0, 0) if drafts.parents is None else drafts.parents.stride()
    launch.triton(
        verify_kernel,
        (steps.sequences * (1 + HV * cdiv(V, block_v)),),
        *tensors,
        *sizes,
        pool.shape[0],
        token_pool.shape[0],
        *drafts.token_slots.stride(),
        *parent_strides,
        *geometry,
        *token_geometry,
        *input_strides(steps),
        options.scale,
        options.beta_scale,
        options.lower_bound,
        H=H,
        HV=HV,
        K=K,
        V=V,
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        **layout,
        **{f"TOKEN_{name}": value for name, value in token_layout.items()},
        L2NORM=options.l2norm_qk,
        CHANNEL_GATES=steps.has_channel_gates,
        **pdl_options(output),
        num_warps=tiling.warps,
    )
