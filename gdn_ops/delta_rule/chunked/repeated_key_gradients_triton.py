"""The gate's gradient in a sequence that repeats one key from its first token to its last.

There each write erases most of what the state holds. The gradient is then far smaller than the
state times its own gradient, and the rounding of those two to 16 bits drowns it. A single other key
leaves something in the state that is not erased, and 16 bits are good enough again.

What follows a token is linear in the state before it and in the later values. With S the initial
state, that gives

    dg[t] = <S, dS> + sum over s < t of (dv[s] . v[s] - do[s] . o[s])

which a program takes token by token in fp32. Under strong decay this sum would cancel, so such a
sequence is left alone. The state's columns are independent: each block gives a partial sum.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gdn_ops._device.triton.sequences import Sequences, first_chunk_index, sequence_span
from gdn_ops._runtime.launch import STRIDE_UNIT, pdl_options
from gdn_ops._runtime.replay import UNRECORDED, Launch
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.layout import head_strides, state_layout
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.prepare_triton import (
    BETA,
    FACTORS,
    G_CUMSUM,
    KEY_FACTOR,
    QUERY_FACTOR,
)
from gdn_ops.delta_rule.chunked.tiles_triton import load_state

SAME_KEY = tl.constexpr(0.999)  # a cosine. Up to here 16-bit states leave dg within 2%
WEAKEST_DECAY = tl.constexpr(0.25)
ROWS_AT_ONCE = tl.constexpr(16)  # ordinary keys are told apart by the first of these tiles


class RepeatedKeys(NamedTuple):
    repeats: Tensor  # [N, HV]: 0 or 1
    dg_partials: Tensor  # of dg where it is 1: [HV, blocks, B * T]


@triton.jit
def token_factors(factors: tl.tensor, token: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Where a token's first factor lies. `factors` is where its sequence's do."""
    return factors + token // CHUNK * (FACTORS * CHUNK) + token % CHUNK


@triton.jit
def token_decay(factors: tl.tensor, token: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    g_cumsum = token_factors(factors, token, CHUNK) + G_CUMSUM * CHUNK
    return tl.exp2(tl.load(g_cumsum) - tl.load(g_cumsum - 1, token % CHUNK > 0, 0.0))


@triton.jit
def repeats_one_key(
    keys: tl.tensor,
    stride: tl.tensor,
    in_key: tl.tensor,
    factors: tl.tensor,
    seqlen: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """`keys` points at the channels of the sequence's first."""
    first = tl.load(keys, in_key & (seqlen > 0), 0.0).to(tl.float32)
    first *= tl.rsqrt(tl.sum(first * first) + 1e-30)
    top, repeats = 0, seqlen > 0
    while repeats & (top < seqlen):
        token = tl.minimum(top + tl.arange(0, ROWS_AT_ONCE), seqlen - 1)
        rows = tl.load(keys[None, :] + token[:, None] * stride, in_key[None, :], 0.0).to(tl.float32)
        along = tl.abs(tl.sum(rows * first[None, :], 1))
        is_same = along > SAME_KEY * tl.sqrt(tl.sum(rows * rows, 1))
        is_remembered = token_decay(factors, token, CHUNK) > WEAKEST_DECAY
        repeats = tl.min((is_same & is_remembered).to(tl.int32)) != 0
        top += ROWS_AT_ONCE
    return repeats


@triton.jit
def load_token(
    rows: tl.tensor,
    strides: tl.tensor,
    masks: tl.tensor,
    factors: tl.tensor,
    token: tl.tensor,
    scale: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """q, k, v, do, the decay and beta, as the recurrence sees them."""
    loaded: tl.tuple = ()
    for i in tl.static_range(4):
        loaded += (tl.load(rows[i] + token * strides[i], masks[i // 2], 0.0).to(tl.float32),)
    own = token_factors(factors, token, CHUNK)
    query = loaded[0] * (tl.load(own + QUERY_FACTOR * CHUNK) * tl.cast(scale, tl.float32))
    key, beta = loaded[1] * tl.load(own + KEY_FACTOR * CHUNK), tl.load(own + BETA * CHUNK)
    decay = token_decay(factors, token, CHUNK)
    return query[None, :], key[None, :], loaded[2], loaded[3], decay, beta


@triton.jit(
    do_not_specialize=["length", "tokens", "max_chunks"],
    do_not_specialize_on_alignment=["cu_seqlens"],
)
def repeated_key_gradients_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_output: tl.tensor,
    initial_state: tl.tensor,
    d_final: tl.tensor,
    factors: tl.tensor,
    repeats: tl.tensor,
    dg_partials: tl.tensor,
    write_terms: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    max_chunks: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    do_stride: tl.tensor,
    do_head_stride: tl.tensor,
    state_stride: tl.tensor,
    state_head_stride: tl.tensor,
    state_row_stride: tl.tensor,
    d_final_stride: tl.tensor,
    d_final_head_stride: tl.tensor,
    d_final_row_stride: tl.tensor,
    scale: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    D_K_CONTIGUOUS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    sequence = (tl.program_id(0) // (HV * BLOCKS)).to(tl.int64)
    head, block = (tl.program_id(0) // BLOCKS % HV).to(tl.int64), tl.program_id(0) % BLOCKS
    start, seqlen = sequence_span(cu_seqlens, sequence, length)
    first_chunk = head * max_chunks + first_chunk_index(cu_seqlens, sequence, start, length, CHUNK)
    factors += first_chunk * (FACTORS * CHUNK)
    column = block * BLOCK_V + tl.arange(0, BLOCK_V)
    channel = tl.arange(0, BLOCK_K)
    key_head = head // (HV // H)
    rows = (
        q + (start * q_stride + key_head * q_head_stride) * STRIDE_UNIT + channel,
        k + (start * k_stride + key_head * k_head_stride) * STRIDE_UNIT + channel,
        v + (start * v_stride + head * v_head_stride) * STRIDE_UNIT + column,
        d_output + (start * do_stride + head * do_head_stride) * STRIDE_UNIT + column,
    )
    strides = (
        tl.cast(q_stride, tl.int64) * STRIDE_UNIT,
        tl.cast(k_stride, tl.int64) * STRIDE_UNIT,
        tl.cast(v_stride, tl.int64) * STRIDE_UNIT,
        tl.cast(do_stride, tl.int64) * STRIDE_UNIT,
    )
    masks = (channel < K, column < V)
    is_repeated = repeats_one_key(rows[1], strides[1], masks[0], factors, seqlen, CHUNK)
    if PDL:  # the kernel before writes nothing that was read so far, but may use this memory
        gdc_launch_dependents()
        gdc_wait()
    tl.store(repeats + sequence * HV + head, is_repeated, block == 0)
    if not is_repeated:
        return

    place = (sequence, head, column[:, None], channel[None, :])
    in_state = masks[1][:, None] & masks[0][None, :]
    d_strides = (d_final_stride, d_final_head_stride, d_final_row_stride)
    d_state = load_state(d_final, d_strides, place, in_state, D_K_CONTIGUOUS)
    own = (head * BLOCKS + block) * tokens + start
    for step in range(seqlen):
        token = seqlen - 1 - step
        query, key, value, d_out, decay, beta = load_token(
            rows, strides, masks, factors, token, scale, CHUNK
        )
        d_state += d_out[:, None] * query
        d_value = beta * tl.sum(d_state * key, 1)
        d_state = (d_state - d_value[:, None] * key) * decay
        tl.store(write_terms + own + token, tl.sum(d_value * value))
    tl.debug_barrier()  # other threads read those

    state_strides = (state_stride, state_head_stride, state_row_stride)
    state = load_state(initial_state, state_strides, place, in_state, K_CONTIGUOUS)
    dg_partial = tl.sum(tl.sum(state * d_state, 1))
    for token in range(seqlen):
        tl.store(dg_partials + own + token, dg_partial)
        query, key, value, d_out, decay, beta = load_token(
            rows, strides, masks, factors, token, scale, CHUNK
        )
        state *= decay
        state += (beta * (value - tl.sum(state * key, 1)))[:, None] * key
        dg_partial += tl.load(write_terms + own + token) - tl.sum(tl.sum(state * query, 1) * d_out)


def launch_repeated_key_gradients(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    factors: Tensor,
    d_output: Tensor,
    d_final: Tensor | None,
    launch: Launch = UNRECORDED,
) -> RepeatedKeys | None:
    if call.k.dtype == torch.float32:  # its saved states are wide enough
        return None
    tokens = call.k.shape[0]
    found = RepeatedKeys(
        launch.empty(factors, (sequences.number, plan.value_heads), torch.int32),
        launch.empty(factors, (plan.value_heads, plan.value_blocks, tokens)),
    )
    state, state_strides, k_contiguous = state_layout(call.initial_state)
    d_final, d_final_strides, d_k_contiguous = state_layout(d_final)
    rows = (call.q, call.k, call.v, d_output)
    launch.triton(
        repeated_key_gradients_kernel,
        (sequences.number * plan.value_heads * plan.value_blocks,),
        *rows,
        state,
        d_final,
        factors,
        *found,
        launch.empty(factors, found.dg_partials.shape),
        sequences.cu_seqlens,
        sequences.length,
        tokens,
        sequences.max_chunks(plan.chunk),
        *(stride for x in rows for stride in head_strides(x)),
        *state_strides,
        *d_final_strides,
        call.query_scale,
        **plan.constants,
        BLOCK_K=plan.key_block,
        BLOCK_V=plan.value_block,
        K_CONTIGUOUS=k_contiguous,
        D_K_CONTIGUOUS=d_k_contiguous,
        **pdl_options(factors),
        num_warps=4,
        num_stages=1,
    )
    return found
