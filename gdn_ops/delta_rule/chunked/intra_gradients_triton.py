"""The intra-chunk gradients, which pass between a chunk's tokens. They complete dq and dk.

With q and k normalised, D the decays, and rows i reading what columns j wrote:

    d_scores = (do u^T * D) diag(beta)          d_lower = strict_lower(-dv u^T * D) diag(beta)
    dq += d_scores k                            dk += d_scores^T q + (d_lower + d_lower^T) k

Both matrices are summed over a key head's value heads first.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.mma import mma
from gdn_ops._device.triton.sequences import Sequences, locate_chunk, unowned_rows
from gdn_ops._runtime.launch import STRIDE_UNIT
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.gates_triton import intra_decays
from gdn_ops.delta_rule.chunked.layout import head_strides
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.prepare_triton import (
    BETA,
    FACTORS,
    G_CUMSUM,
    G_CUMSUM_LOW,
    KEY_FACTOR,
    QUERY_FACTOR,
)
from gdn_ops.delta_rule.chunked.scan_triton import Scanned
from gdn_ops.delta_rule.chunked.tiles_triton import zero_rows

# The rows of the intra-chunk terms, which hold for each token the gradient of ...
OWN = tl.constexpr(0)  # its beta, through its own output
AS_WRITER = tl.constexpr(1)  # its beta, through the chunk's later tokens
AS_READER = tl.constexpr(2)  # the log of its decay from the chunk's earlier tokens
WRITE_SCALE = tl.constexpr(3)  # the log of its beta, through everything: dv . u
INTRA_TERMS = tl.constexpr(4)


@triton.jit
def l2norm_backward(gradient: tl.tensor, x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """`gradient` already carries the factor; this takes off its part along x."""
    along = tl.sum(gradient * x, 1) * factor * factor
    return gradient - x * along[:, None]


@triton.jit(
    do_not_specialize=["sequences", "length", "max_chunks"],
    do_not_specialize_on_alignment=["cu_seqlens"],
)
def intra_gradients_kernel(
    q: tl.tensor,
    k: tl.tensor,
    d_output: tl.tensor,
    corrections: tl.tensor,
    d_value: tl.tensor,
    factors: tl.tensor,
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
    scale: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    L2NORM: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = k.dtype.element_ty
    chunk_index, key_head = tl.program_id(0) // H, (tl.program_id(0) % H).to(tl.int64)
    if cu_seqlens is not None:
        rows, unowned, any_unowned = unowned_rows(cu_seqlens, chunk_index, sequences, length, CHUNK)
        if any_unowned:
            zero_rows(d_q + (rows * H + key_head) * K, unowned, K)
            zero_rows(d_k + (rows * H + key_head) * K, unowned, K)
    _, start, seqlen, position = locate_chunk(cu_seqlens, chunk_index, sequences, length, CHUNK)
    if position >= seqlen:
        return
    token, channel = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    row, top, first_head = token[:, None], start + position, key_head * (HV // H)
    valid, earlier = row < seqlen - position, row > token[None, :]

    in_key = valid & (channel < K)
    q += (top * q_stride + key_head * q_head_stride) * STRIDE_UNIT
    k += (top * k_stride + key_head * k_head_stride) * STRIDE_UNIT
    q_tile, k_tile = row * q_stride * STRIDE_UNIT + channel, row * k_stride * STRIDE_UNIT + channel
    queries, keys = tl.load(q + q_tile, in_key, 0.0), tl.load(k + k_tile, in_key, 0.0)

    d_query_key = tl.zeros([CHUNK, CHUNK], tl.float32)
    d_key_key = tl.zeros([CHUNK, CHUNK], tl.float32)
    # The key products are redone for each head: keeping them would spill registers.
    for index in tl.range(HV // H, disable_licm=True):
        head = first_head + index
        first_value = (top * HV + head) * V
        first_do = d_output + (top * do_stride + head * do_head_stride) * STRIDE_UNIT
        d_scores = tl.zeros([CHUNK, CHUNK], tl.float32)
        d_lower = tl.zeros([CHUNK, CHUNK], tl.float32)
        for left in range(0, V, BLOCK_V):
            column = left + tl.arange(0, BLOCK_V)[None, :]
            tile, in_value = row * (HV * V) + column, valid & (column < V)
            u = tl.trans(tl.load(corrections + first_value + tile, in_value, 0.0))
            d_outputs = tl.load(first_do + (row * do_stride * STRIDE_UNIT + column), in_value, 0.0)
            d_values = tl.load(d_value + first_value + tile, in_value, 0.0)
            d_scores = mma(d_outputs, u, d_scores, DTYPE)
            d_lower = mma(d_values, u, d_lower, DTYPE)

        term = terms + (head * max_chunks + chunk_index) * (INTRA_TERMS * CHUNK) + token
        tl.store(
            term + WRITE_SCALE * CHUNK, tl.sum(tl.where(row == token[None, :], d_lower, 0.0), 1)
        )
        factor = factors + (head * max_chunks + chunk_index) * (FACTORS * CHUNK) + token
        low = tl.load(factor + G_CUMSUM_LOW * CHUNK) if DTYPE == tl.float32 else None
        decay = intra_decays(tl.load(factor + G_CUMSUM * CHUNK), low, CHUNK)
        d_scores *= decay * tl.cast(scale, tl.float32)
        d_lower = tl.where(earlier, -d_lower * decay, 0.0)
        if L2NORM:
            key_factor = tl.load(factor + KEY_FACTOR * CHUNK)
            d_scores *= tl.load(factor + QUERY_FACTOR * CHUNK)[:, None] * key_factor[None, :]
            d_lower *= key_factor[:, None] * key_factor[None, :]
        betas = tl.load(factor + BETA * CHUNK)[None, :]
        d_query_key += d_scores * betas
        d_key_key += d_lower * betas

        pairs = d_scores * mma(queries, tl.trans(keys), None, DTYPE)
        pairs += d_lower * mma(keys, tl.trans(keys), None, DTYPE)
        tl.store(term + OWN * CHUNK, tl.sum(tl.where(earlier, 0.0, pairs), 1))
        pairs = tl.where(earlier, pairs, 0.0)
        tl.store(term + AS_READER * CHUNK, tl.sum(pairs * betas, 1))
        tl.store(term + AS_WRITER * CHUNK, tl.sum(pairs, 0))

    # Split MMAs: among similar keys these sums cancel, and in fp16 they can leave its range.
    key_tile = (top * H + key_head) * K + (row * (H * K) + channel)
    shared = factors + (first_head * max_chunks + chunk_index) * (FACTORS * CHUNK) + token
    d_keys = mma(d_key_key + tl.trans(d_key_key), keys, None, DTYPE, True)
    d_keys = mma(tl.trans(d_query_key), queries, d_keys, DTYPE, True)
    d_keys += tl.load(d_k + key_tile, in_key, 0.0)
    if L2NORM:
        norm = tl.load(shared + KEY_FACTOR * CHUNK)
        d_keys = l2norm_backward(d_keys, tl.load(k + k_tile, in_key, 0.0), norm)
    tl.store(d_k + key_tile, d_keys, in_key)
    d_queries = mma(d_query_key, keys, None, DTYPE, True)
    d_queries += tl.load(d_q + key_tile, in_key, 0.0)
    if L2NORM:
        norm = tl.load(shared + QUERY_FACTOR * CHUNK)
        d_queries = l2norm_backward(d_queries, tl.load(q + q_tile, in_key, 0.0), norm)
    tl.store(d_q + key_tile, d_queries, in_key)


def launch_intra_gradients(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    d_output: Tensor,
    scanned: Scanned,
    factors: Tensor,
    d_q: Tensor,
    d_k: Tensor,
) -> Tensor:
    """Finish `d_q` and `d_k`. Return the terms, `[HV, chunks, INTRA_TERMS, chunk]`."""
    max_chunks = sequences.max_chunks(plan.chunk)
    terms = factors.new_empty(plan.value_heads, max_chunks, INTRA_TERMS.value, plan.chunk)
    wrap_triton(intra_gradients_kernel)[(max_chunks * plan.key_heads,)](
        call.q,
        call.k,
        d_output,
        scanned.corrections,
        scanned.d_value,
        factors,
        d_q,
        d_k,
        terms,
        *sequences,
        max_chunks,
        *head_strides(call.q),
        *head_strides(call.k),
        *head_strides(d_output),
        call.query_scale,
        **plan.constants,
        BLOCK_K=plan.key_block,
        BLOCK_V=plan.value_block,
        L2NORM=call.l2norm_qk,
        num_warps=4,
        num_stages=1,
    )
    return terms
