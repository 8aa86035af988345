"""The gradients of the normalised q and k, and of the gates, for a block of a chunk's channels.

With S the state before the chunk and dS the gradient of the one after it, the states give

    dq = scale from_start do S^T        dk = beta to_end u dS^T - from_start dv S^T

and each level of the chunk's pairs adds to both. An operand times its gradient is the gradient of
the sum of the gates in its span. No term is added to a gate that it does not span, so none has to
cancel, and a gate that forgets everything has a gradient of exactly zero.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.mma import mma, split_mma
from gdn_ops._device.triton.sequences import Sequences, locate_chunk
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.channels.gates_triton import (
    activate_gates,
    gate_parameters,
    raw_gate_gradients,
)
from gdn_ops.delta_rule.chunked.channels.pair_gradients_triton import (
    OWN,
    PAIR_TERMS,
    UNSCALE,
    PairGradients,
)
from gdn_ops.delta_rule.chunked.channels.prepare_triton import (
    BETA,
    FACTORS,
    KEY_FACTOR,
    LARGEST,
    QUERY_FACTOR,
)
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
from gdn_ops.delta_rule.chunked.layout import head_strides
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.scan_triton import Scanned

# 32 would spill less, but wgmma's tiles must have one width: see the traps in docs/contributing.md.
CHANNEL_BLOCK = 64


class Partials(NamedTuple):
    """What remains to be summed."""

    d_q: Tensor | None  # [B * T, HV, K]. None if H = HV, when they go straight to the gradients
    d_k: Tensor | None
    d_betas: Tensor  # [HV, chunks, blocks of channels, chunk]
    d_parameters: Tensor | None  # of A_log and of dt_bias: [chunks, 2, HV, K]


@triton.jit
def spread(spanned: tl.tensor, d_sums: tl.tensor, d_g: tl.tensor) -> tl.tensor:
    """Add each span's gradient to its gates, in two parts: among similar keys these cancel."""
    return split_mma(tl.trans(spanned), d_sums, d_g, tl.bfloat16)


@triton.jit
def add_levels(
    gradients: tl.tensor,
    operands: tl.tensor,
    gates: tl.tensor,
    spans: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    LEVELS: tl.constexpr,
    GATE_PARTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """At each level, the tokens of later halves read what those of earlier halves wrote."""
    d_queries, d_keys, d_g, d_betas = gradients
    queries, keys, betas = operands
    CHUNK: tl.constexpr = keys.shape[0]
    OPERAND: tl.constexpr = matrices.dtype.element_ty
    by_query, by_key = load_spans(matrices, 0, CHUNK), load_spans(matrices, 1, CHUNK)
    scale, unscale = scales
    for level in tl.range(LEVELS, num_stages=STAGES):
        spanned = load_spans(spans, FIRST_LEVEL + level, CHUNK)
        decays = span_decays(spanned, gates, GATE_PARTS)
        is_later, meet = level_pairs(level, CHUNK)
        weights = tl.where(is_later, 1.0, betas)
        in_lower = keys * weights
        in_scores = tl.where(is_later, queries, in_lower)
        scaled = decays * scale
        mask = tl.where(meet, 1.0, 0.0).to(OPERAND)  # a product keeps two entries to a register
        d_scores = mma(by_query * mask, scaled * in_scores, None, OPERAND)
        d_lower = mma(by_key * mask, scaled * in_lower, None, OPERAND)
        decays *= unscale
        d_scores, d_lower = d_scores * decays, d_lower * decays
        d_g = spread(spanned, d_scores * in_scores + d_lower * in_lower, d_g)
        d_queries = tl.where(is_later, d_queries + d_scores, d_queries)
        d_lower = tl.where(is_later, d_lower, d_lower + d_scores)
        d_keys += d_lower * weights
        d_betas += tl.where(is_later, 0.0, tl.sum(d_lower * keys, 1)[:, None])
    return d_queries, d_keys, d_g, d_betas


@triton.jit(
    do_not_specialize=["sequences", "length", "max_chunks"],
    do_not_specialize_on_alignment=["A_log", "dt_bias", "cu_seqlens"],
)
def key_gradients_kernel(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    d_output: tl.tensor,
    corrections: tl.tensor,
    d_value: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    matrices: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    spans: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_g: tl.tensor,
    d_beta_parts: tl.tensor,
    d_parameters: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    max_chunks: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    g_stride: tl.tensor,
    g_head_stride: tl.tensor,
    do_stride: tl.tensor,
    do_head_stride: tl.tensor,
    scale: tl.tensor,
    lower_bound: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    L2NORM: tl.constexpr,
    SKIPS_ZEROS: tl.constexpr,
    D_SKIPS_ZEROS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = k.dtype.element_ty
    BLOCKS: tl.constexpr = (K + BLOCK_C - 1) // BLOCK_C
    STATE: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V * BLOCK_V * K
    GATE_PARTS: tl.constexpr = 3 if DTYPE == tl.float32 else 2
    chunk_index, block = tl.program_id(0) // (HV * BLOCKS), tl.program_id(0) % BLOCKS
    head = (tl.program_id(0) // BLOCKS % HV).to(tl.int64)
    _, start, seqlen, position = locate_chunk(cu_seqlens, chunk_index, sequences, length, CHUNK)
    if position >= seqlen:
        return
    top, key_head, chunk = start + position, head // (HV // H), head * max_chunks + chunk_index
    row, channel = tl.arange(0, CHUNK)[:, None], block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    valid = row < seqlen - position
    in_key = valid & (channel < K)
    q += (top * q_stride + key_head * q_head_stride) * STRIDE_UNIT
    k += (top * k_stride + key_head * k_head_stride) * STRIDE_UNIT
    g += (top * g_stride + head * g_head_stride) * STRIDE_UNIT
    d_output += (top * do_stride + head * do_head_stride) * STRIDE_UNIT
    g_tile = row * g_stride * STRIDE_UNIT + channel
    raw = tl.load(g + g_tile, in_key, 0.0)
    queries = tl.load(q + (row * q_stride * STRIDE_UNIT + channel), in_key, 0.0)
    keys = tl.load(k + (row * k_stride * STRIDE_UNIT + channel), in_key, 0.0)

    slot = chunk  # see `Sequences.state_slots`
    packed_slot = head * (length // CHUNK + 1) + top // CHUNK
    states += (packed_slot if SKIPS_ZEROS else slot) * STATE
    d_states += (packed_slot + 1 if D_SKIPS_ZEROS else slot) * STATE
    in_state, in_d_state = channel < K, channel < K
    if SKIPS_ZEROS:
        in_state &= position > 0
    if D_SKIPS_ZEROS:
        in_d_state &= position + CHUNK < seqlen
    d_queries = tl.zeros([CHUNK, BLOCK_C], tl.float32)
    d_reads, d_writes = tl.zeros_like(d_queries), tl.zeros_like(d_queries)
    across = tl.zeros([BLOCK_C, BLOCK_C], tl.float32)
    for left in range(0, V, BLOCK_V):
        value = left + tl.arange(0, BLOCK_V)
        in_value = valid & (value < V)[None, :]
        tile = (top * HV + head) * V + (row * (HV * V) + value[None, :])
        do_tile = row * do_stride * STRIDE_UNIT + value[None, :]
        state = tl.load(states + (value[:, None] * K + channel), in_state, 0.0)
        d_state = tl.load(d_states + (value[:, None] * K + channel), in_d_state, 0.0)
        d_queries = mma(tl.load(d_output + do_tile, in_value, 0.0), state, d_queries, DTYPE)
        d_reads = mma(tl.load(d_value + tile, in_value, 0.0), state, d_reads, DTYPE)
        d_writes = mma(tl.load(corrections + tile, in_value, 0.0), d_state, d_writes, DTYPE)
        # Only its diagonal counts. Triton gives a tile that is also read elementwise one buffer
        # too few, and the next load then races with a wgmma.
        across = mma(tl.trans(state), d_state, across, DTYPE)
    across = tl.sum(tl.where(tl.trans(channel) == channel, across, 0.0), 0)

    parameters = gate_parameters(A_log, dt_bias, head, channel, K)
    log_decays = activate_gates(raw, parameters, lower_bound, in_key, A_log is not None)
    gates = split_gates(log_decays, tl.bfloat16)
    grow, shrink = fp16_scale(tl.load(factors + (chunk * FACTORS + LARGEST) * CHUNK))
    factors += chunk * (FACTORS * CHUNK) + row
    terms += chunk * (PAIR_TERMS * CHUNK)
    betas, own = tl.load(factors + BETA * CHUNK), tl.load(terms + OWN * CHUNK + row)
    queries, keys = queries.to(tl.float32), keys.to(tl.float32)
    if L2NORM:
        queries *= tl.load(factors + QUERY_FACTOR * CHUNK)
        keys *= tl.load(factors + KEY_FACTOR * CHUNK)

    before, after = load_spans(spans, FROM_START, CHUNK), load_spans(spans, TO_END, CHUNK)
    from_start = span_decays(before, gates, GATE_PARTS)
    d_queries *= from_start * tl.cast(scale, tl.float32)
    d_reads *= from_start
    d_writes *= span_decays(after, gates, GATE_PARTS)
    d_gates = spread(before, d_queries * queries - d_reads * keys, None)
    d_gates = spread(after, d_writes * keys * betas, d_gates)
    d_gates += (across * tl.exp(tl.sum(log_decays, 0)))[None, :]
    d_queries += own * betas * keys
    d_writes += own * queries
    d_betas = tl.sum(d_writes * keys, 1)[:, None]

    # fmt: off
    d_queries, d_keys, d_gates, d_betas = add_levels(
        (d_queries, d_writes * betas - d_reads, d_gates, d_betas), (queries, keys, betas), gates,
        spans, matrices + chunk * (2 * CHUNK * CHUNK),
        (grow, shrink * tl.load(terms + UNSCALE * CHUNK)), LEVELS, GATE_PARTS, STAGES,
    )
    # fmt: on

    key_tile = (top * HV + head) * K + (row * (HV * K) + channel)
    tl.store(d_q + key_tile, d_queries, in_key)
    tl.store(d_k + key_tile, d_keys, in_key)
    tl.store(d_beta_parts + (chunk * BLOCKS + block) * CHUNK + row, d_betas)
    if A_log is not None:
        raw = tl.load(g + g_tile, in_key, 0.0)
        d_gates = tl.where(in_key, d_gates, 0.0)
        d_gates, d_A_log = raw_gate_gradients(d_gates, raw, parameters, lower_bound, in_key)
        d_parameters += (tl.cast(chunk_index, tl.int64) * (2 * HV) + head) * K + channel
        tl.store(d_parameters, tl.sum(d_A_log, 0)[None, :], channel < K)
        tl.store(d_parameters + HV * K, tl.sum(d_gates, 0)[None, :], channel < K)
    tl.store(d_g + key_tile, d_gates, in_key)


def launch_key_gradients(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    d_output: Tensor,
    d_final: Tensor | None,
    scanned: Scanned,
    pairs: PairGradients,
    factors: Tensor,
    gradients: tuple[Tensor, Tensor, Tensor],
) -> Partials:
    """`gradients` are those of q, k and g."""
    d_q, d_k, d_g = gradients
    heads, max_chunks = plan.value_heads, sequences.max_chunks(plan.chunk)
    block = min(plan.key_block, CHANNEL_BLOCK)
    blocks, is_grouped = cdiv(plan.key_dim, block), heads != plan.key_heads
    if is_grouped:
        d_q, d_k = (call.k.new_empty(call.g.shape) for _ in range(2))
    d_betas, d_parameters = factors.new_empty(heads, max_chunks, blocks, plan.chunk), None
    if call.A_log is not None:
        d_parameters = factors.new_zeros(max_chunks, 2, heads, plan.key_dim)
    wrap_triton(key_gradients_kernel)[(max_chunks * heads * blocks,)](
        call.q,
        call.k,
        call.g,
        call.A_log,
        call.dt_bias,
        d_output,
        *scanned,
        *pairs,
        factors,
        make_spans(call.k, plan.chunk, torch.bfloat16),
        d_q,
        d_k,
        d_g,
        d_betas,
        d_parameters,
        *sequences,
        max_chunks,
        *head_strides(call.q),
        *head_strides(call.k),
        *head_strides(call.g),
        *head_strides(d_output),
        call.query_scale,
        call.lower_bound,
        **plan.constants,
        LEVELS=levels_of(plan.chunk),
        BLOCK_V=plan.value_block,
        L2NORM=call.l2norm_qk,
        SKIPS_ZEROS=sequences.skips_zeros(call.initial_state),
        D_SKIPS_ZEROS=sequences.skips_zeros(d_final),
        BLOCK_C=block,
        STAGES=2,
        num_warps=4,
        num_stages=2,
    )
    return Partials(d_q if is_grouped else None, d_k if is_grouped else None, d_betas, d_parameters)
