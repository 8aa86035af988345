"""The gradients of the normalised q and k, and of the gates, for a block of a chunk's channels.

With S the state before the chunk and dS the gradient of the one after it, the states give

    dq = scale from_start do S^T        dk = beta to_end u dS^T - from_start dv S^T

and each level of the chunk's pairs adds to both. An operand times its gradient is the gradient of
the sum of the gates in its span. No term is added to a gate that it does not span, so none has to
cancel, and a gate that forgets everything has a gradient of exactly zero.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.mma import mma, split_operand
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
    LONGEST,
    QUERY_FACTOR,
)
from gdn_ops.delta_rule.chunked.channels.spans_triton import (
    NEAR,
    NEAR_LEVELS,
    by_block,
    fp16_scale,
    is_later,
    is_spanned,
    levels_of,
    meet,
    ones_where,
    product,
    span_decays,
    split_gates,
)
from gdn_ops.delta_rule.chunked.layout import head_strides
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.scan_triton import Scanned

# A program holds eight such tiles in registers. The state's columns go by as many, so that all of
# wgmma's operands in shared memory have one width: see the traps in docs/contributing.md.
CHANNEL_BLOCK = 32


class Partials(NamedTuple):
    """What remains to be summed."""

    d_q: Tensor | None  # [B * T, HV, K]. None if H = HV, when they go straight to the gradients
    d_k: Tensor | None
    d_betas: Tensor  # [HV, chunks, blocks of channels, chunk]
    d_parameters: Tensor | None  # of A_log and of dt_bias: [chunks, 2, HV, K]


@triton.jit
def spread(
    spanning: tl.tensor, d_sums: tl.tensor, d_g: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Add each span's gradient to its gates, in two parts: among similar keys these cancel."""
    high, low = split_operand(d_sums, tl.bfloat16)
    return product(spanning, high, product(spanning, low, d_g, TRANSPOSED), TRANSPOSED)


@triton.jit
def add_level(
    gradients: tl.tensor,
    tiles: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    HALF: tl.constexpr,
    GATE_PARTS: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The tokens of later halves read what those of earlier halves wrote.

    Near levels have transposed tiles, which go from one MMA to the next in registers.
    """
    d_queries, d_keys, d_g, d_betas = gradients
    queries, keys, betas, gates = tiles
    grow, shrink = scales
    row, column, token = places  # of the matrices, and of the tiles
    TRANSPOSED: tl.constexpr = len(keys.shape) == 3
    spanned = ones_where(is_spanned(row, column, HALF), matrices[0], tl.bfloat16)
    decays = span_decays(spanned, gates, GATE_PARTS, TRANSPOSED)
    reads = is_later(token, HALF)
    weights = tl.where(reads, 1.0, betas)
    decayed_keys = decays * keys
    in_lower = decayed_keys * (weights * grow)
    in_scores = tl.where(reads, decays * grow * queries, in_lower)
    by_query = tl.where(meet(row, column, HALF), matrices[0], 0.0).to(OPERAND)
    by_key = tl.where(meet(row, column, HALF), matrices[1], 0.0).to(OPERAND)
    d_scores = product(by_query, in_scores, None, TRANSPOSED)
    d_lower = product(by_key, in_lower, None, TRANSPOSED)
    d_sums = (d_scores * in_scores + d_lower * in_lower) * (shrink / grow)
    spanning = ones_where(is_spanned(column, row, HALF), matrices[0], tl.bfloat16)
    d_g = spread(spanning, d_sums, d_g, TRANSPOSED)
    d_queries += d_scores * decays * tl.where(reads, shrink, 0.0)
    d_lower += d_scores * tl.where(reads, 0.0, 1.0)
    d_keys += d_lower * decays * (weights * shrink)
    along_keys = tl.sum(d_lower * decayed_keys, 1, keep_dims=True)
    return d_queries, d_keys, d_g, d_betas + along_keys * tl.where(reads, 0.0, shrink)


@triton.jit
def to_near(tile: tl.tensor) -> tl.tensor:
    return tl.permute(by_block(tile), (0, 2, 1))


@triton.jit
def from_near(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tile, (0, 2, 1)), (tile.shape[0] * NEAR, tile.shape[1]))


@triton.jit
def near_gradients(
    tiles: tl.tensor, matrices: tl.tensor, scales: tl.tensor, GATE_PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    queries, keys, betas, gates = tiles
    CHUNK: tl.constexpr = keys.shape[0]
    OPERAND: tl.constexpr = matrices.dtype.element_ty
    inner = tl.arange(0, NEAR)
    row, column = inner[None, :, None], inner[None, None, :]
    corner = tl.arange(0, CHUNK // NEAR)[:, None, None] * (NEAR * (CHUNK + 1))
    matrices += corner + row * CHUNK + column
    by_query, by_key = tl.load(matrices), tl.load(matrices + CHUNK * CHUNK)
    if OPERAND != tl.float32:  # this brings them into an MMA's layout
        identity = tl.broadcast_to(tl.where(row == column, 1.0, 0.0), by_key.shape).to(OPERAND)
        by_query, by_key = tl.dot(identity, by_query), tl.dot(identity, by_key)
    blocks = (to_near(queries), to_near(keys), to_near(betas), [to_near(x) for x in gates])
    zeros = tl.zeros(blocks[0].shape, tl.float32)
    sums = (zeros, zeros, zeros, tl.zeros(blocks[2].shape, tl.float32))
    for level in tl.static_range(NEAR_LEVELS):
        # fmt: off
        sums = add_level(
            sums, blocks, (by_query, by_key), scales, (row, column, column),
            1 << level, GATE_PARTS, OPERAND,
        )
        # fmt: on
    return from_near(sums[0]), from_near(sums[1]), from_near(sums[2]), from_near(sums[3])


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
    STATE: tl.constexpr,
    L2NORM: tl.constexpr,
    SKIPS_ZEROS: tl.constexpr,
    D_SKIPS_ZEROS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = k.dtype.element_ty
    BLOCKS: tl.constexpr = (K + BLOCK_C - 1) // BLOCK_C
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

    parameters = gate_parameters(A_log, dt_bias, head, channel, K)
    log_decays = activate_gates(raw, parameters, lower_bound, in_key, A_log is not None)
    gates = split_gates(log_decays, tl.bfloat16)
    grow, shrink = fp16_scale(tl.load(factors + (chunk * FACTORS + LONGEST) * CHUNK))
    factors += chunk * (FACTORS * CHUNK) + row
    terms += chunk * (PAIR_TERMS * CHUNK)
    betas = tl.load(factors + BETA * CHUNK)
    queries, keys = queries.to(tl.float32), keys.to(tl.float32)
    if L2NORM:
        queries *= tl.load(factors + QUERY_FACTOR * CHUNK)
        keys *= tl.load(factors + KEY_FACTOR * CHUNK)

    matrices += chunk * (2 * CHUNK * CHUNK)
    tiles, scales = (queries, keys, betas, gates), (grow, shrink * tl.load(terms + UNSCALE * CHUNK))
    near = near_gradients(tiles, matrices, scales, GATE_PARTS)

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
    across = tl.zeros([BLOCK_V, BLOCK_C], tl.float32)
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
        across += state.to(tl.float32) * d_state.to(tl.float32)

    column = tl.arange(0, CHUNK)[None, :]
    matrices += row * CHUNK + column
    far = (tl.load(matrices), tl.load(matrices + CHUNK * CHUNK))
    before = ones_where(column <= row, far[0], tl.bfloat16)
    after = ones_where(column > row, far[0], tl.bfloat16)
    from_start = span_decays(before, gates, GATE_PARTS, False)
    d_queries *= from_start * tl.cast(scale, tl.float32)
    d_reads *= from_start
    d_writes *= span_decays(after, gates, GATE_PARTS, False)
    readers = ones_where(column >= row, far[0], tl.bfloat16)
    d_gates = spread(readers, d_queries * queries - d_reads * keys, near[2], False)
    writers = ones_where(column < row, far[0], tl.bfloat16)
    d_gates = spread(writers, d_writes * keys * betas, d_gates, False)
    d_gates += (tl.sum(across, 0) * tl.exp(tl.sum(log_decays, 0)))[None, :]
    own = tl.load(terms + OWN * CHUNK + row) * ones_where(True, d_writes, tl.float32)
    d_queries += own * betas * keys
    d_writes += own * queries
    d_betas = tl.sum(d_writes * keys, 1)[:, None]

    d_keys = d_writes * betas - d_reads + near[1]
    gradients = (d_queries + near[0], d_keys, d_gates, d_betas + near[3])
    places = (row, column, row)
    for level in tl.static_range(NEAR_LEVELS, LEVELS):
        gradients = add_level(
            gradients, tiles, far, scales, places, 1 << level, GATE_PARTS, far[0].dtype
        )
    d_queries, d_keys, d_gates, d_betas = gradients

    key_tile = (top * HV + head) * K + (row * (HV * K) + channel)
    tl.store(d_q + key_tile, d_queries, in_key)
    tl.store(d_k + key_tile, d_keys, in_key)
    tl.store(d_beta_parts + (chunk * BLOCKS + block) * CHUNK + row, d_betas)
    if A_log is not None:
        raw = tl.load(g + g_tile, in_key, 0.0) * ones_where(True, d_gates, tl.float32)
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
        BLOCK_V=min(plan.value_block, CHANNEL_BLOCK),
        STATE=plan.value_blocks * plan.value_block * plan.key_dim,
        L2NORM=call.l2norm_qk,
        SKIPS_ZEROS=sequences.skips_zeros(call.initial_state),
        D_SKIPS_ZEROS=sequences.skips_zeros(d_final),
        BLOCK_C=block,
        num_warps=4,
        num_stages=4,
    )
    return Partials(d_q if is_grouped else None, d_k if is_grouped else None, d_betas, d_parameters)
