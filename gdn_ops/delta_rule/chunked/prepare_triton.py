"""Everything about a chunk that needs no state, for all chunks at once.

With G the cumsum of g, D[i, j] = exp(G_i - G_j) for i >= j, and q, k normalised and scaled:

    inverse = (I + strict_lower(k k^T * D) diag(beta))^-1        scores = (q k^T * D) diag(beta)

The l2norm is never applied to q and k themselves. Its row factors go into these matrices and into
the gains, so the scans read the op's own q and k, with no rounding added.

Both matrices are stored in 16 bits. That is too coarse only where the inverse is large, which
takes almost equal keys and a beta near 2. Such a chunk is marked *split*: the rounding errors of
each triangle are kept, transposed, in the unused half of its tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.mma import mma, split_operand
from gdn_ops._device.triton.sequences import Sequences, locate_chunk, unowned_rows
from gdn_ops._device.triton.triangular import unit_lower_inverse
from gdn_ops._runtime.launch import STRIDE_UNIT
from gdn_ops._runtime.replay import UNRECORDED, Launch
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.gates_triton import (
    activate_beta,
    activate_gate,
    compute_once,
    gate_cumsum,
    inter_decays,
    intra_decays,
    l2norm_factors,
)
from gdn_ops.delta_rule.chunked.layout import head_strides
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.tiles_triton import zero_rows

# The rows of `Prepared.gains`: what each token's ...
KEY_GAIN = tl.constexpr(0)  # k @ state is multiplied by: exp(G) / |k|
QUERY_GAIN = tl.constexpr(1)  # q @ state is multiplied by: scale exp(G) / |q|
CARRY_GAIN = tl.constexpr(2)  # write is worth at the chunk's end: beta exp(G_last - G) / |k|
STATE_GAIN = tl.constexpr(3)  # state is multiplied by, the same for all: exp(G_last)
GAINS = tl.constexpr(4)

# The rows of `factors`: what the gains and matrices are made of.
G_CUMSUM = tl.constexpr(0)
G_CUMSUM_LOW = tl.constexpr(1)
BETA = tl.constexpr(2)  # beta
KEY_FACTOR = tl.constexpr(3)  # 1 / |k|
QUERY_FACTOR = tl.constexpr(4)  # 1 / |q|
FACTORS = tl.constexpr(5)

# A chunk is split when the squares in 16 rows of its inverse add up to more than this. A row gives
# at most 2 wherever beta <= 1 and no key is longer than 1. For one repeated key it gives
# 1 + beta / (2 - beta), so that is split above a beta of 1.8; at 2 it would diverge in 16 bits.
INVERSE_LIMIT = tl.constexpr(16 * 11.0)
DITHER_STEP = tl.constexpr(40503)  # 2^16 over the golden ratio


class Prepared(NamedTuple):
    triangles: Tensor  # [HV, B * T, 2 * chunk]: a token's row of its chunk's inverse, and of scores
    gains: Tensor  # [HV, chunks, GAINS, chunk]
    is_split: Tensor  # [HV, chunks]: 0 or 1


@triton.jit
def pack_triangle(matrix: tl.tensor, DTYPE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, CHUNK)
    high, low = split_operand(matrix, DTYPE)
    return tl.where(token[:, None] >= token[None, :], high, tl.trans(low))


@triton.jit
def dithered(inverse: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Rounded to bf16 with a threshold that changes from row to row. Exact entries stay exact.

    A repeated token makes all rows alike, and rounded to nearest their errors would add up: to 2%
    of the state after a run of padding. These thresholds are spread so evenly that they cancel.
    """
    offset = (tl.arange(0, CHUNK)[:, None] * DITHER_STEP + 0x8000) & 0xFFFF
    bits = (inverse.to(tl.int32, bitcast=True) + offset) >> 16
    return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def unpack_triangle(tile: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, CHUNK)
    row, column = token[:, None], token[None, :]
    high = tl.where(row >= column, tile, 0.0).to(tl.float32)
    return high + tl.where(row > column, tl.trans(tile), 0.0).to(tl.float32)


@triton.jit
def decayed_scores(
    queries: tl.tensor, keys: tl.tensor, sums: tl.tensor, factors: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, and the matrix whose part below the diagonal is to be inverted."""
    DTYPE: tl.constexpr = keys.dtype
    query_factor, key_factor, write_factor = factors
    decay = intra_decays(sums[0], sums[1] if DTYPE == tl.float32 else None, CHUNK)
    writes = write_factor[None, :]  # times the decay first, Triton would convert that tile's layout
    score = mma(queries, tl.trans(keys), None, DTYPE) * writes * decay * query_factor[:, None]
    return score, mma(keys, tl.trans(keys), None, DTYPE) * writes * decay * key_factor[:, None]


@triton.jit(
    do_not_specialize=["sequences", "length", "tokens", "max_chunks", "g_stride", "beta_stride"],
    do_not_specialize_on_alignment=["g", "beta", "A_log", "dt_bias", "cu_seqlens"],
)
def prepare_kernel(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    triangles: tl.tensor,
    gains: tl.tensor,
    is_split: tl.tensor,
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
    beta_stride: tl.tensor,
    scale: tl.tensor,
    beta_scale: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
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
    token, channel = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    top, valid = start + position, token < seqlen - position
    in_tile = valid[:, None] & (channel < K)
    q_tile = (token * q_stride * STRIDE_UNIT)[:, None] + channel
    k_tile = (token * k_stride * STRIDE_UNIT)[:, None] + channel
    triangle = token[:, None] * (2 * CHUNK) + token[None, :]

    key_head = head // (HV // H)
    raw_g = tl.load(g + (top + token) * g_stride + head, valid, 0.0).to(tl.float32)
    raw_beta = tl.load(beta + (top + token) * beta_stride + head, valid, 0.0).to(tl.float32)
    first_query = q + (top * q_stride + key_head * q_head_stride) * STRIDE_UNIT
    first_key = k + (top * k_stride + key_head * k_head_stride) * STRIDE_UNIT
    queries = tl.load(first_query + q_tile, in_tile, 0.0)
    keys = tl.load(first_key + k_tile, in_tile, 0.0)

    query_factor, key_factor = l2norm_factors(queries, L2NORM), l2norm_factors(keys, L2NORM)
    if L2NORM and DTYPE == tl.float16:  # extreme factors would take operands out of its range
        is_extreme = tl.maximum(query_factor, key_factor) > 16.0
        is_extreme = valid & (is_extreme | (tl.minimum(query_factor, key_factor) < 1 / 256))
    betas = activate_beta(raw_beta, beta_scale, valid, SIGMOID_BETA)
    sums = gate_cumsum(activate_gate(raw_g, A_log, dt_bias, head, valid))
    chunk = head * max_chunks + chunk_index
    if factors is not None:
        chunk_factors = factors + chunk * (FACTORS * CHUNK) + token
        tl.store(chunk_factors + G_CUMSUM * CHUNK, sums[0])
        tl.store(chunk_factors + G_CUMSUM_LOW * CHUNK, sums[1])
        tl.store(chunk_factors + BETA * CHUNK, betas)
        tl.store(chunk_factors + KEY_FACTOR * CHUNK, key_factor)
        tl.store(chunk_factors + QUERY_FACTOR * CHUNK, query_factor)
    query_factor *= tl.cast(scale, tl.float32)
    write_factor = key_factor * betas
    from_start, to_end, total = inter_decays(sums)
    chunk_gains = gains + chunk * (GAINS * CHUNK) + token
    tl.store(chunk_gains + KEY_GAIN * CHUNK, key_factor * from_start)
    tl.store(chunk_gains + QUERY_GAIN * CHUNK, query_factor * from_start)
    tl.store(chunk_gains + CARRY_GAIN * CHUNK, write_factor * to_end)
    tl.store(chunk_gains + STATE_GAIN * CHUNK, total)

    weights = (query_factor, key_factor, compute_once(write_factor, to_end))
    score, lower = decayed_scores(queries, keys, sums, weights, CHUNK)
    inverse_tile = triangles + (head * tokens + top) * (2 * CHUNK) + triangle
    score_tile = inverse_tile + CHUNK
    tl.store(score_tile, score, valid[:, None])
    inverse = unit_lower_inverse(lower, CHUNK, 3 if DTYPE == tl.float32 else 1)
    rounded = dithered(inverse, CHUNK) if DTYPE == tl.bfloat16 else inverse
    tl.store(inverse_tile, rounded, valid[:, None])
    if DTYPE != tl.float32:
        squares = tl.sum(inverse * inverse, 1)
        if L2NORM and DTYPE == tl.float16:
            squares = tl.where(is_extreme, float("inf"), squares)
        # With an axis for the maximum, Triton 3.6 aborts on sm_100.
        split = tl.max(tl.sum(tl.reshape(squares, (CHUNK // 16, 16)), 1)) > INVERSE_LIMIT
        # The scan's split operands give a short sequence's final state more than 16 bits.
        tl.store(is_split + chunk, split | (seqlen < CHUNK) if factors is None else split)
        if split:
            tl.debug_barrier()  # other threads may have stored what this overwrites
            # All again, from sums that Triton takes for new: holding it would spill registers.
            queries = tl.load(first_query + q_tile, in_tile, 0.0)
            keys = tl.load(first_key + k_tile, in_tile, 0.0)
            score, lower = decayed_scores(queries, keys, (sums[0] * split,), weights, CHUNK)
            tl.store(score_tile, pack_triangle(score, DTYPE, CHUNK), valid[:, None])
            packed = pack_triangle(unit_lower_inverse(lower, CHUNK, 2), DTYPE, CHUNK)
            tl.store(inverse_tile, packed, valid[:, None])


def new_factors(
    like: Tensor, sequences: Sequences, plan: Plan, launch: Launch = UNRECORDED
) -> Tensor:
    shape = (plan.value_heads, sequences.max_chunks(plan.chunk), FACTORS.value, plan.chunk)
    return launch.empty(like, shape, torch.float32)


def new_prepared(k: Tensor, sequences: Sequences, plan: Plan, launch: Launch) -> Prepared:
    heads, max_chunks = plan.value_heads, sequences.max_chunks(plan.chunk)
    return Prepared(
        triangles=launch.empty(k, (heads, k.shape[0], 2 * plan.chunk)),
        gains=launch.empty(k, (heads, max_chunks, GAINS.value, plan.chunk), torch.float32),
        is_split=launch.empty(k, (heads, max_chunks), torch.int32),
    )


def launch_prepare(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    output: Tensor,
    factors: Tensor | None = None,
    skipped: Tensor | None = None,
) -> Prepared:
    """Also zeroes the rows of `output`, the coming scan's, that no sequence owns.

    `factors`, from `new_factors`, is filled for the backward pass. `skipped`, `[N]`, is nonzero
    for the sequences that no scan will read.
    """
    q, k, g, beta = call.q, call.k, call.g, call.beta
    heads, tokens, max_chunks = plan.value_heads, k.shape[0], sequences.max_chunks(plan.chunk)
    prepared = new_prepared(k, sequences, plan, UNRECORDED)
    UNRECORDED.triton(
        prepare_kernel,
        (max_chunks * heads,),
        q,
        k,
        g,
        beta,
        call.A_log,
        call.dt_bias,
        *prepared,
        factors,
        output,
        skipped,
        *sequences,
        tokens,
        max_chunks,
        *head_strides(q),
        *head_strides(k),
        g.stride(0),
        beta.stride(0),
        call.query_scale,
        call.beta_scale,
        **plan.constants,
        BLOCK_K=plan.key_block,
        L2NORM=call.l2norm_qk,
        SIGMOID_BETA=call.sigmoid_beta,
        num_warps=4,
        num_stages=1,
    )
    return prepared
