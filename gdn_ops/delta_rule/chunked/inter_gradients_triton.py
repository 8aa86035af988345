"""The inter-chunk gradients, which pass through the states, for all chunks at once.

With S the state before the chunk and dS the gradient of the one after it:

    dq = query_gain do S^T
    dk = carry_gain u dS^T - key_gain dv S^T

A program owns a block of one key head's channels and adds up that head's value heads in order, so
it needs no atomics. The same products, dotted with q and k, are this path's terms of the gates'
gradients.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.mma import mma
from gdn_ops._device.triton.sequences import Sequences, locate_chunk
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.layout import head_strides
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.prepare_triton import CARRY_GAIN, GAINS, KEY_GAIN, QUERY_GAIN
from gdn_ops.delta_rule.chunked.scan_triton import Scanned

# The rows of the inter-chunk terms, which hold for each token the gradient of ...
ENTERING = tl.constexpr(0)  # the log of its decay from the chunk's start
LEAVING = tl.constexpr(1)  # its carry gain
ACROSS = tl.constexpr(2)  # the decay over the whole chunk (the same for all)
INTER_TERMS = tl.constexpr(3)


@triton.jit(
    do_not_specialize=["sequences", "length", "max_chunks"],
    do_not_specialize_on_alignment=["cu_seqlens"],
)
def inter_gradients_kernel(
    q: tl.tensor,
    k: tl.tensor,
    d_output: tl.tensor,
    corrections: tl.tensor,
    d_value: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    gains: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    terms: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    max_chunks: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    do_stride: tl.tensor,
    do_head_stride: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    SKIPS_ZEROS: tl.constexpr,
    D_SKIPS_ZEROS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = k.dtype.element_ty
    KEY_BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    VALUE_BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    chunk_index = tl.program_id(0) // (H * KEY_BLOCKS)
    key_head = (tl.program_id(0) // KEY_BLOCKS % H).to(tl.int64)
    key_block = tl.program_id(0) % KEY_BLOCKS
    _, start, seqlen, position = locate_chunk(cu_seqlens, chunk_index, sequences, length, CHUNK)
    if position >= seqlen:
        return
    token, channel = tl.arange(0, CHUNK), key_block * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    top, valid = start + position, (token < seqlen - position)[:, None]
    in_key = valid & (channel < K)
    q += (top * q_stride + key_head * q_head_stride) * STRIDE_UNIT
    k += (top * k_stride + key_head * k_head_stride) * STRIDE_UNIT
    queries = tl.load(q + (token[:, None] * q_stride * STRIDE_UNIT + channel), in_key, 0.0)
    keys = tl.load(k + (token[:, None] * k_stride * STRIDE_UNIT + channel), in_key, 0.0)

    slot, slots, d_slot, d_slots = chunk_index, max_chunks, chunk_index, max_chunks
    in_state, in_d_state = channel < K, channel < K
    if SKIPS_ZEROS:  # see `Sequences.state_slots`
        slot, slots = top // CHUNK, length // CHUNK + 1
        in_state &= position > 0
    if D_SKIPS_ZEROS:
        d_slot, d_slots = top // CHUNK + 1, length // CHUNK + 1
        in_d_state &= position + CHUNK < seqlen
    STATE: tl.constexpr = VALUE_BLOCKS * BLOCK_V * K

    d_queries = tl.zeros([CHUNK, BLOCK_K], tl.float32)
    d_keys = tl.zeros([CHUNK, BLOCK_K], tl.float32)
    # One loop over heads and column blocks, so that loads are pipelined across both.
    for step in range(HV // H * VALUE_BLOCKS):
        head, value_block = key_head * (HV // H) + step // VALUE_BLOCKS, step % VALUE_BLOCKS
        chunk = head * max_chunks + chunk_index
        column = value_block * BLOCK_V + tl.arange(0, BLOCK_V)
        in_value = valid & (column < V)[None, :]
        value_tile = (top * HV + head) * V + (token[:, None] * (HV * V) + column[None, :])
        do_tile = (top * do_stride + head * do_head_stride) * STRIDE_UNIT
        do_tile += token[:, None] * do_stride * STRIDE_UNIT + column[None, :]
        tile = column[:, None] * K + channel
        state = tl.load(states + ((head * slots + slot) * STATE + tile), in_state, 0.0)
        d_state = tl.load(d_states + ((head * d_slots + d_slot) * STATE + tile), in_d_state, 0.0)
        gain = gains + chunk * (GAINS * CHUNK) + token
        part = (chunk * KEY_BLOCKS + key_block) * VALUE_BLOCKS + value_block
        term = terms + part * (INTER_TERMS * CHUNK) + token

        do_state = mma(tl.load(d_output + do_tile, in_value, 0.0), state, None, DTYPE)
        do_state *= tl.load(gain + QUERY_GAIN * CHUNK)[:, None]
        d_queries += do_state
        entering = tl.sum(do_state * queries, 1)
        dv_state = mma(tl.load(d_value + value_tile, in_value, 0.0), state, None, DTYPE)
        dv_state *= tl.load(gain + KEY_GAIN * CHUNK)[:, None]
        d_keys -= dv_state
        tl.store(term + ENTERING * CHUNK, entering - tl.sum(dv_state * keys, 1))
        u_d_state = mma(tl.load(corrections + value_tile, in_value, 0.0), d_state, None, DTYPE)
        d_keys += u_d_state * tl.load(gain + CARRY_GAIN * CHUNK)[:, None]
        tl.store(term + LEAVING * CHUNK, tl.sum(u_d_state * keys, 1))
        tl.store(term + ACROSS * CHUNK, tl.sum(state.to(tl.float32) * d_state.to(tl.float32)))

    key_tile = (top * H + key_head) * K + (token[:, None] * (H * K) + channel)
    tl.store(d_q + key_tile, d_queries, in_key)
    tl.store(d_k + key_tile, d_keys, in_key)


def launch_inter_gradients(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    d_output: Tensor,
    d_final: Tensor | None,
    scanned: Scanned,
    gains: Tensor,
    d_q: Tensor,
    d_k: Tensor,
) -> Tensor:
    """Start `d_q` and `d_k`. Return the terms, `[HV, chunks, parts, INTER_TERMS, chunk]`."""
    max_chunks = sequences.max_chunks(plan.chunk)
    key_blocks = cdiv(plan.key_dim, plan.inter_key_block)
    parts = key_blocks * plan.value_blocks
    shape = (plan.value_heads, max_chunks, parts, INTER_TERMS.value, plan.chunk)
    terms = call.k.new_empty(shape, dtype=torch.float32)
    wrap_triton(inter_gradients_kernel)[(max_chunks * plan.key_heads * key_blocks,)](
        call.q,
        call.k,
        d_output,
        *scanned,
        gains,
        d_q,
        d_k,
        terms,
        *sequences,
        max_chunks,
        *head_strides(call.q),
        *head_strides(call.k),
        *head_strides(d_output),
        **plan.constants,
        BLOCK_K=plan.inter_key_block,
        BLOCK_V=plan.value_block,
        SKIPS_ZEROS=sequences.skips_zeros(call.initial_state),
        D_SKIPS_ZEROS=sequences.skips_zeros(d_final),
        num_warps=4,
        num_stages=2,
    )
    return terms
