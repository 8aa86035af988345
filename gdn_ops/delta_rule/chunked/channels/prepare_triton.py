"""Everything about a chunk that needs no state, for all chunks at once.

With q and k normalised, D[i, j] the decays from token j to token i, and <x, y> = sum(x y D[i, j]):

    inverse = (I + strict_lower(<k, k>) diag(beta))^-1
    scores = scale <q, k> diag(beta) inverse           reads = -k from_start
    writes = inverse^T (beta k to_end)                 queries = scale q from_start

Decayed keys must be rounded for the scan, and among similar keys those errors would not cancel as
the tokens' writes do. So the inverse is applied here, before anything is rounded to the tokens'
dtype. A chunk whose inverse is large is marked *split*, and keeps a low part of both products.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.mma import masked_operand, mma, split_operand
from gdn_ops._device.triton.sequences import Sequences, locate_chunk, unowned_rows
from gdn_ops._device.triton.triangular import unit_lower_inverse
from gdn_ops._runtime.launch import STRIDE_UNIT
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.channels.gates_triton import activate_gates, gate_parameters
from gdn_ops.delta_rule.chunked.channels.spans_triton import (
    FIRST_LEVEL,
    FROM_START,
    TO_END,
    fp16_scale,
    level_pairs,
    levels_of,
    load_spans,
    make_spans,
    span_decays,
    split_gates,
)
from gdn_ops.delta_rule.chunked.gates_triton import activate_beta, compute_once, l2norm_factors
from gdn_ops.delta_rule.chunked.layout import head_strides
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.prepare_triton import Prepared
from gdn_ops.delta_rule.chunked.tiles_triton import zero_rows

# The blocks of a token's decayed keys.
READS = tl.constexpr(0)
WRITES = tl.constexpr(1)  # followed by their low part
KEY_KINDS = tl.constexpr(3)

# The rows of `Saved.factors`.
BETA = tl.constexpr(0)
KEY_FACTOR = tl.constexpr(1)  # 1 / |k|
QUERY_FACTOR = tl.constexpr(2)  # 1 / |q|
LARGEST = tl.constexpr(3)  # a bound on the entries of the normalised q and k, the same for all
FACTORS = tl.constexpr(4)

# A chunk is split when the mean of the squares in a row of its inverse is above this. It is at most
# 2 wherever beta <= 1 and no key is longer than 1. One repeated key passes it at a beta of 1.6.
INVERSE_LIMIT = tl.constexpr(5.0)
CHANNEL_BLOCK = 64


class Saved(NamedTuple):
    """What the backward pass needs beyond the scans' operands. Both are fp32."""

    inverses: Tensor  # transposed: [HV, chunks, chunk, chunk]
    factors: Tensor  # [HV, chunks, FACTORS, chunk]


@triton.jit
def measure_rows(
    queries: tl.tensor, keys: tl.tensor, L2NORM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each token's two l2norm factors and normalised q . k, and a bound on their entries."""
    queries, keys = queries.to(tl.float32), keys.to(tl.float32)
    query_factor, key_factor = l2norm_factors(queries, L2NORM), l2norm_factors(keys, L2NORM)
    if L2NORM:
        largest = tl.full([], 1.0, tl.float32)
    else:
        largest = tl.max(tl.max(tl.maximum(tl.abs(queries), tl.abs(keys)), 1))
    return query_factor, key_factor, tl.sum(queries * keys, 1) * query_factor * key_factor, largest


@triton.jit
def add_pairs(
    pairs: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    gates: tl.tensor,
    spans: tl.tensor,
    DTYPE: tl.constexpr,
    LEVELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Add these channels' <q, k> below the diagonal, and <k, k> above it."""
    CHUNK: tl.constexpr = pairs.shape[0]
    OPERAND: tl.constexpr = tl.float32 if DTYPE == tl.float32 else tl.float16
    for level in tl.range(LEVELS, num_stages=STAGES):
        spanned = load_spans(spans, FIRST_LEVEL + level, CHUNK)
        decays = span_decays(spanned, gates, 2 if DTYPE == tl.float32 else 1)
        is_later, meet = level_pairs(level, CHUNK)
        columns = decays * keys
        rows = tl.where(is_later, decays * queries, columns)  # so it stays in the MMA's layout
        products = mma(rows, tl.trans(columns), None, OPERAND)
        pairs = tl.where(meet, pairs + products, pairs)
    return pairs


@triton.jit
def store_in_parts(
    pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, split: tl.tensor, LOW: tl.constexpr
) -> None:
    """The low part goes LOW elements further on."""
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if DTYPE != tl.float32 and split:
        high, low = split_operand(x, DTYPE)
        tl.store(pointers, high, mask)
        tl.store(pointers + LOW, low, mask)
    else:
        tl.store(pointers, x, mask)


@triton.jit(
    do_not_specialize=["sequences", "length", "tokens", "max_chunks", "beta_stride"],
    do_not_specialize_on_alignment=["beta", "A_log", "dt_bias", "cu_seqlens"],
)
def channel_prepare_kernel(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    spans: tl.tensor,
    decayed_q: tl.tensor,
    decayed_k: tl.tensor,
    triangles: tl.tensor,
    gains: tl.tensor,
    is_split: tl.tensor,
    inverses: tl.tensor,
    factors: tl.tensor,
    output: tl.tensor,
    skipped: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    max_chunks: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    g_stride: tl.tensor,
    g_head_stride: tl.tensor,
    beta_stride: tl.tensor,
    scale: tl.tensor,
    beta_scale: tl.tensor,
    lower_bound: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
    L2NORM: tl.constexpr,
    SIGMOID_BETA: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = k.dtype.element_ty
    chunk_index, head = tl.program_id(0) // HV, (tl.program_id(0) % HV).to(tl.int64)
    if cu_seqlens is not None:
        rows, unowned, any_unowned = unowned_rows(cu_seqlens, chunk_index, sequences, length, CHUNK)
        if any_unowned:
            zero_rows(output + rows * (HV * V) + head * V, unowned, V)
    sequence, start, seqlen, position = locate_chunk(
        cu_seqlens, chunk_index, sequences, length, CHUNK
    )
    if skipped is not None:
        position = tl.where(tl.load(skipped + sequence) != 0, seqlen, position)
    if position >= seqlen:
        return
    token, top, key_head = tl.arange(0, CHUNK), start + position, head // (HV // H)
    row, chunk, valid = token[:, None], head * max_chunks + chunk_index, token < seqlen - position
    q += (top * q_stride + key_head * q_head_stride) * STRIDE_UNIT
    k += (top * k_stride + key_head * k_head_stride) * STRIDE_UNIT
    g += (top * g_stride + head * g_head_stride) * STRIDE_UNIT
    q_row, k_row = row * q_stride * STRIDE_UNIT, row * k_stride * STRIDE_UNIT
    g_row, decayed_row = row * g_stride * STRIDE_UNIT, row * (HV * BLOCK_K)
    decayed_q += (top * HV + head) * BLOCK_K
    decayed_k += (top * HV + head) * (KEY_KINDS * BLOCK_K)
    scale = tl.cast(scale, tl.float32)

    raw_beta = tl.load(beta + (top + token) * beta_stride + head, valid, 0.0).to(tl.float32)
    betas = activate_beta(raw_beta, beta_scale, valid, SIGMOID_BETA)
    whole = tl.arange(0, BLOCK_K)[None, :]
    in_row = valid[:, None] & (whole < K)
    queries, keys = (
        tl.load(q + (q_row + whole), in_row, 0.0),
        tl.load(k + (k_row + whole), in_row, 0.0),
    )

    # Registers hold BLOCK_C channels at a time, while the gates wait in shared memory.
    gates = ()  # type: tuple[tl.tensor, ...]
    for left in tl.static_range(0, BLOCK_K, BLOCK_C):
        channel = left + tl.arange(0, BLOCK_C)[None, :]
        in_key = valid[:, None] & (channel < K)
        parameters = gate_parameters(A_log, dt_bias, head, channel, K)
        raw = tl.load(g + (g_row + channel), in_key, 0.0)
        log_decays = activate_gates(raw, parameters, lower_bound, in_key, A_log is not None)
        tl.store(gains + chunk * BLOCK_K + channel, tl.exp(tl.sum(log_decays, 0))[None, :])
        gates += (split_gates(log_decays, tl.float16),)

    query_factor, key_factor, own, largest = measure_rows(queries, keys, L2NORM)
    betas = compute_once(betas, own)
    if factors is not None:
        factors += chunk * (FACTORS * CHUNK) + token
        tl.store(factors + BETA * CHUNK, betas)
        tl.store(factors + KEY_FACTOR * CHUNK, key_factor)
        tl.store(factors + QUERY_FACTOR * CHUNK, query_factor)
        tl.store(factors + LARGEST * CHUNK, largest)
    grow, shrink = fp16_scale(largest)
    pairs, before = tl.zeros([CHUNK, CHUNK], tl.float32), load_spans(spans, FROM_START, CHUNK)
    for block in tl.static_range(BLOCK_K // BLOCK_C):
        channel = block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        in_key = valid[:, None] & (channel < K)
        queries = (
            tl.load(q + (q_row + channel), in_key, 0.0).to(tl.float32)
            * (query_factor * grow)[:, None]
        )
        keys = (
            tl.load(k + (k_row + channel), in_key, 0.0).to(tl.float32)
            * (key_factor * grow)[:, None]
        )
        from_start = span_decays(before, gates[block], 2) * -shrink
        tl.store(decayed_q + (decayed_row + channel), from_start * -scale * queries, valid[:, None])
        reads = from_start * keys
        tl.store(
            decayed_k + (KEY_KINDS * decayed_row + READS * BLOCK_K + channel), reads, valid[:, None]
        )
        pairs = add_pairs(pairs, queries, keys, gates[block], spans, DTYPE, LEVELS, STAGES)

    column = token[None, :]
    pairs = tl.where(row == column, own[:, None], pairs * (shrink * shrink))
    upper = masked_operand(row < column, pairs * betas[:, None])
    inverse = unit_lower_inverse(upper, CHUNK, 3 if DTYPE == tl.float32 else 1)  # transposed
    split = False
    if DTYPE != tl.float32:
        split = tl.sum(tl.sum(inverse * inverse, 1)) > INVERSE_LIMIT * CHUNK
        if split:
            inverse = unit_lower_inverse(upper, CHUNK, 2)
        if inverses is None:  # a short sequence's final state gets more than 16 bits
            split |= seqlen < CHUNK
        tl.store(is_split + chunk, split)
    if inverses is not None:
        tl.store(inverses + chunk * (CHUNK * CHUNK) + (row * CHUNK + column), inverse)

    after = load_spans(spans, TO_END, CHUNK)
    scores = masked_operand(row >= column, pairs * (scale * betas)[None, :])
    scores = mma(scores, tl.trans(inverse), None, DTYPE, True)
    triangles += (head * tokens + top) * (2 * CHUNK) + (row * (2 * CHUNK) + column)
    store_in_parts(triangles, scores, valid[:, None], split, CHUNK)
    for block in tl.static_range(BLOCK_K // BLOCK_C):
        channel = block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        keys = tl.load(k + (k_row + channel), valid[:, None] & (channel < K), 0.0).to(tl.float32)
        to_end = span_decays(after, gates[block], 2)
        writes = mma(inverse, to_end * keys * (key_factor * betas)[:, None], None, DTYPE, True)
        store_in_parts(
            decayed_k + (KEY_KINDS * decayed_row + WRITES * BLOCK_K + channel),
            writes,
            valid[:, None],
            split,
            BLOCK_K,
        )


def new_saved(like: Tensor, sequences: Sequences, plan: Plan) -> Saved:
    chunks = (plan.value_heads, sequences.max_chunks(plan.chunk))
    shapes = ((*chunks, rows, plan.chunk) for rows in (plan.chunk, FACTORS.value))
    return Saved._make(like.new_empty(shape, dtype=torch.float32) for shape in shapes)


def launch_channel_prepare(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    output: Tensor,
    saved: Saved | None = None,
    skipped: Tensor | None = None,
) -> tuple[DeltaRule, Prepared]:
    """The call with its decayed queries and keys, and the rest of what the scans read.

    The triangles hold the scores and their low part, and the gains each channel's decay over the
    chunk. `output` and `skipped` are as for the scalar gate's `launch_prepare`.
    """
    q, k, g, beta = call.q, call.k, call.g, call.beta
    heads, tokens, max_chunks = plan.value_heads, k.shape[0], sequences.max_chunks(plan.chunk)
    decayed_q = k.new_empty(tokens, heads, plan.key_block)
    decayed_k = k.new_empty(tokens, heads, KEY_KINDS.value * plan.key_block)
    prepared = Prepared(
        triangles=k.new_empty(heads, tokens, 2 * plan.chunk),
        gains=k.new_empty((heads, max_chunks, plan.key_block), dtype=torch.float32),
        is_split=k.new_empty((heads, max_chunks), dtype=torch.int32),
    )
    wrap_triton(channel_prepare_kernel)[(max_chunks * heads,)](
        q,
        k,
        g,
        beta,
        call.A_log,
        call.dt_bias,
        make_spans(k, plan.chunk, torch.float16),
        decayed_q,
        decayed_k,
        *prepared,
        *(saved or (None, None)),
        output,
        skipped,
        *sequences,
        tokens,
        max_chunks,
        *head_strides(q),
        *head_strides(k),
        *head_strides(g),
        beta.stride(0),
        call.query_scale,
        call.beta_scale,
        call.lower_bound,
        **plan.constants,
        LEVELS=levels_of(plan.chunk),
        BLOCK_K=plan.key_block,
        BLOCK_C=min(plan.key_block, CHANNEL_BLOCK),
        STAGES=2,
        L2NORM=call.l2norm_qk,
        SIGMOID_BETA=call.sigmoid_beta,
        num_warps=4,
        num_stages=1,
    )
    return call._replace(q=decayed_q, k=decayed_k), prepared
