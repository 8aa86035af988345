"""The last of the backward pass: sums over channels and value heads, and the l2norm's gradient."""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.sequences import Sequences, locate_chunk, unowned_rows
from gdn_ops._runtime.launch import STRIDE_UNIT
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.channels.key_gradients_triton import Partials
from gdn_ops.delta_rule.chunked.channels.pair_gradients_triton import PAIR_TERMS, WRITE_SCALE
from gdn_ops.delta_rule.chunked.gates_triton import activate_beta, beta_gradient, l2norm_factors
from gdn_ops.delta_rule.chunked.intra_gradients_triton import l2norm_backward
from gdn_ops.delta_rule.chunked.layout import head_strides
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.tiles_triton import zero_rows


@triton.jit
def finish_rows(
    gradient: tl.tensor,
    partials: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    L2NORM: tl.constexpr,
) -> None:
    """`rows` counts rows of K in `gradient`, and `x` points at the same ones of q or k."""
    channel = tl.arange(0, BLOCK_K)[None, :]
    in_key = valid[:, None] & (channel < K)
    if partials is None:
        total = tl.load(gradient + rows[:, None] * K + channel, in_key, 0.0).to(tl.float32)
    else:
        total = tl.zeros(in_key.shape, tl.float32)
        for index in range(GROUP):
            total += tl.load(partials + (rows[:, None] * GROUP + index) * K + channel, in_key, 0.0)
    if L2NORM:
        tile = tl.load(x[:, None] + channel, in_key, 0.0)
        factor = l2norm_factors(tile, L2NORM)
        total = l2norm_backward(total * factor[:, None], tile, factor)
    tl.store(gradient + rows[:, None] * K + channel, total, in_key)


@triton.jit(
    do_not_specialize=["sequences", "length", "max_chunks", "beta_stride"],
    do_not_specialize_on_alignment=["beta", "cu_seqlens"],
)
def finish_gradients_kernel(
    q: tl.tensor,
    k: tl.tensor,
    beta: tl.tensor,
    terms: tl.tensor,
    d_q_parts: tl.tensor,
    d_k_parts: tl.tensor,
    d_beta_parts: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_g: tl.tensor,
    d_beta: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    max_chunks: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    beta_stride: tl.tensor,
    beta_scale: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PARTS: tl.constexpr,
    L2NORM: tl.constexpr,
    SIGMOID_BETA: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HV // H
    chunk_index, key_head = tl.program_id(0) // H, (tl.program_id(0) % H).to(tl.int64)
    if cu_seqlens is not None:
        block, unowned, any_unowned = unowned_rows(
            cu_seqlens, chunk_index, sequences, length, CHUNK
        )
        if any_unowned:
            zero_rows(d_q + (block * H + key_head) * K, unowned, K)
            zero_rows(d_k + (block * H + key_head) * K, unowned, K)
            zero_rows(d_g + (block * H + key_head) * (GROUP * K), unowned, GROUP * K)
            for index in range(GROUP):
                tl.store(d_beta + block * HV + key_head * GROUP + index, 0.0, unowned)
    _, start, seqlen, position = locate_chunk(cu_seqlens, chunk_index, sequences, length, CHUNK)
    if position >= seqlen:
        return
    token = tl.arange(0, CHUNK)
    row, valid = start + position + token, token < seqlen - position
    for index in range(GROUP):
        head = key_head * GROUP + index
        chunk = head * max_chunks + chunk_index
        raw = tl.load(beta + row * beta_stride + head, valid, 0.0).to(tl.float32)
        write_scale = tl.load(terms + (chunk * PAIR_TERMS + WRITE_SCALE) * CHUNK + token)
        total = tl.zeros([CHUNK], tl.float32)
        for part in tl.static_range(PARTS):
            total += tl.load(d_beta_parts + (chunk * PARTS + part) * CHUNK + token)
        betas = activate_beta(raw, beta_scale, valid, SIGMOID_BETA)
        d_betas = beta_gradient(raw, betas, write_scale, total, beta_scale, SIGMOID_BETA)
        tl.store(d_beta + row * HV + head, d_betas, valid)
    if L2NORM or GROUP > 1:
        q += (row * q_stride + key_head * q_head_stride) * STRIDE_UNIT
        k += (row * k_stride + key_head * k_head_stride) * STRIDE_UNIT
        finish_rows(d_q, d_q_parts, q, row * H + key_head, valid, GROUP, K, BLOCK_K, L2NORM)
        finish_rows(d_k, d_k_parts, k, row * H + key_head, valid, GROUP, K, BLOCK_K, L2NORM)


def launch_finish(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    terms: Tensor,
    partials: Partials,
    gradients: list[Tensor],
) -> None:
    """`gradients` are those of all the arguments in DIFFERENTIABLE."""
    d_q, d_k, _, d_g, d_beta, _, d_A_log, d_dt_bias = gradients
    max_chunks = sequences.max_chunks(plan.chunk)
    wrap_triton(finish_gradients_kernel)[(max_chunks * plan.key_heads,)](
        call.q,
        call.k,
        call.beta,
        terms,
        partials.d_q,
        partials.d_k,
        partials.d_betas,
        d_q,
        d_k,
        d_g,
        d_beta,
        *sequences,
        max_chunks,
        *head_strides(call.q),
        *head_strides(call.k),
        call.beta.stride(0),
        call.beta_scale,
        H=plan.key_heads,
        HV=plan.value_heads,
        K=plan.key_dim,
        CHUNK=plan.chunk,
        BLOCK_K=plan.key_block,
        PARTS=int(partials.d_betas.shape[2]),
        L2NORM=call.l2norm_qk,
        SIGMOID_BETA=call.sigmoid_beta,
        num_warps=8,
        num_stages=1,
    )
    if partials.d_parameters is not None:
        sums = partials.d_parameters.sum(0)
        d_A_log.copy_(sums[0].sum(1))
        if call.dt_bias is not None:
            d_dt_bias.copy_(sums[1].flatten())
