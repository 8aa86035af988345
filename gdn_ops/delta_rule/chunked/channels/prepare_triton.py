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

from gdn_ops._device.triton.gates import LOG2_E
from gdn_ops._device.triton.mma import mma, split_operand
from gdn_ops._device.triton.sequences import Sequences, locate_chunk, unowned_rows
from gdn_ops._device.triton.triangular import unit_lower_inverse
from gdn_ops._runtime.launch import STRIDE_UNIT
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.channels.gates_triton import activate_gates, gate_parameters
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
    span_decays,
    split_gates,
)
from gdn_ops.delta_rule.chunked.gates_triton import activate_beta, compute_once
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
LONGEST = tl.constexpr(3)  # the length of the chunk's longest normalised q or k, the same for all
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
def anew(index: tl.tensor, TURN: tl.constexpr) -> tl.tensor:
    """`index`, since the grid has one axis. Masks kept from an earlier turn would be spilled."""
    return index + tl.program_id(1) * TURN


@triton.jit
def own_products(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Each token's a . b, on a diagonal. An MMA takes fewer instructions than a sum of products."""
    token = tl.arange(0, a[0].shape[0])
    products = mma(a[0], tl.trans(b[0]), None, a[0].dtype)
    for block in tl.static_range(1, len(a)):
        products = mma(a[block], tl.trans(b[block]), products, a[0].dtype)
    return tl.where(token[:, None] == token[None, :], products, 0.0)


@triton.jit
def widen(tile: tl.tensor, like: tl.tensor) -> tl.tensor:
    """In fp32. As an operand the tile waits in shared memory, and arrives in an MMA's layout."""
    if tile.dtype != tl.float32:
        token = tl.arange(0, tile.shape[0])
        tile = tl.dot(ones_where(token[:, None] == token[None, :], like, tile.dtype), tile)
    return tile


@triton.jit
def measure_rows(
    queries: tl.tensor, keys: tl.tensor, L2NORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's two l2norm factors, and the length of the longest normalised row."""
    query_squares = tl.sum(own_products(queries, queries), 1)
    key_squares = tl.sum(own_products(keys, keys), 1)
    if L2NORM:
        query_factor, key_factor = tl.rsqrt(query_squares + 1e-6), tl.rsqrt(key_squares + 1e-6)
        longest = tl.full([], 1.0, tl.float32)
    else:
        query_factor = tl.full(key_squares.shape, 1.0, tl.float32)
        key_factor = query_factor
        longest = tl.sqrt(tl.max(tl.maximum(query_squares, key_squares)))
    return query_factor, key_factor, longest


@triton.jit
def add_level(
    pairs: tl.tensor, tiles: tl.tensor, places: tl.tensor, HALF: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Add these channels' <q, k> below the diagonal, and their <k, k> above it."""
    OPERAND: tl.constexpr = tl.float32 if DTYPE == tl.float32 else tl.float16
    queries, keys, gates = tiles
    row, column = places
    spanned = ones_where(is_spanned(row, column, HALF), pairs, tl.float16)
    decays = span_decays(spanned, gates, 2 if DTYPE == tl.float32 else 1, False)
    columns = decays * keys
    rows = tl.where(is_later(row, HALF), decays * queries, columns)
    columns = tl.permute(columns, (0, 2, 1)) if len(keys.shape) == 3 else tl.trans(columns)
    return tl.where(meet(row, column, HALF), mma(rows, columns, pairs, OPERAND), pairs)


@triton.jit
def join_pairs(far: tl.tensor, near: tl.tensor) -> tl.tensor:
    BLOCKS: tl.constexpr = near.shape[0]
    block = tl.arange(0, BLOCKS)
    on_diagonal = tl.where(block[:, None, None, None] == block[None, None, :, None], 1.0, 0.0)
    tiled = tl.reshape(far, (BLOCKS, NEAR, BLOCKS, NEAR))
    return tl.reshape(tiled + near[:, :, None, :] * on_diagonal, far.shape)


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

    # Registers hold BLOCK_C channels at a time, while the others wait in shared memory.
    BLOCKS: tl.constexpr = BLOCK_K // BLOCK_C
    raw_q, raw_k, raw_g, gates = (), (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple, tl.tuple
    for left in tl.static_range(0, BLOCK_K, BLOCK_C):
        channel = left + tl.arange(0, BLOCK_C)[None, :]
        in_key = valid[:, None] & (channel < K)
        raw_q += (tl.load(q + (q_row + channel), in_key, 0.0),)
        raw_k += (tl.load(k + (k_row + channel), in_key, 0.0),)
        raw_g += (tl.load(g + (g_row + channel), in_key, 0.0),)
    for block in tl.static_range(BLOCKS):
        channel = block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        in_key = valid[:, None] & (channel < K)
        parameters = gate_parameters(A_log, dt_bias, head, channel, K)
        logs = activate_gates(raw_g[block], parameters, lower_bound, in_key, A_log is not None)
        tl.store(gains + chunk * BLOCK_K + channel, tl.exp2(tl.sum(logs, 0) * LOG2_E)[None, :])
        gates += (split_gates(logs, tl.float16),)

    query_factor, key_factor, longest = measure_rows(raw_q, raw_k, L2NORM)
    column, inner = token[None, :], tl.arange(0, NEAR)
    far = own_products(raw_q, raw_k)
    own = tl.sum(far, 1) * query_factor * key_factor
    betas = compute_once(betas, own)
    if factors is not None:
        factors += chunk * (FACTORS * CHUNK) + token
        tl.store(factors + BETA * CHUNK, betas)
        tl.store(factors + KEY_FACTOR * CHUNK, key_factor)
        tl.store(factors + QUERY_FACTOR * CHUNK, query_factor)
        tl.store(factors + LONGEST * CHUNK, longest)
    grow, shrink = fp16_scale(longest)
    in_block = (inner[None, :, None], inner[None, None, :])
    near = tl.zeros([CHUNK // NEAR, NEAR, NEAR], tl.float16)
    near = tl.dot(near, near)  # zeros in an MMA's layout
    for block in tl.static_range(BLOCKS):
        channel = block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        queries = widen(raw_q[block], far) * (query_factor * grow)[:, None]
        keys = widen(raw_k[block], far) * (key_factor * grow)[:, None]
        near_gates = (by_block(gates[block][0]), by_block(gates[block][1]))
        tiles = (by_block(queries), by_block(keys), near_gates)
        for level in tl.static_range(NEAR_LEVELS):
            near = add_level(near, tiles, in_block, 1 << level, DTYPE)
        places = (anew(row, block), column)
        before = ones_where(column <= places[0], far, tl.float16)
        from_start = span_decays(before, gates[block], 2, False) * -shrink
        tl.store(decayed_q + (decayed_row + channel), from_start * -scale * queries, valid[:, None])
        key_tile = KEY_KINDS * decayed_row + READS * BLOCK_K + channel
        tl.store(decayed_k + key_tile, from_start * keys, valid[:, None])
        for level in tl.static_range(NEAR_LEVELS, LEVELS):
            far = add_level(far, (queries, keys, gates[block]), places, 1 << level, DTYPE)

    row, valid = anew(row, BLOCKS), anew(token, BLOCKS) < seqlen - position
    pairs = tl.where(row == column, own[:, None], join_pairs(far, near) * (shrink * shrink))
    upper = tl.where(row < column, pairs * betas[:, None], 0.0)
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

    after = ones_where(column > row, pairs, tl.float16)
    scores = tl.where(row >= column, pairs * (scale * betas)[None, :], 0.0)
    scores = mma(scores, tl.trans(inverse), None, DTYPE, True)
    triangles += (head * tokens + top) * (2 * CHUNK) + (row * (2 * CHUNK) + column)
    store_in_parts(triangles, scores, valid[:, None], split, CHUNK)
    for block in tl.static_range(BLOCKS):
        channel = block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        keys = widen(raw_k[block], pairs)
        to_end = span_decays(after, gates[block], 2, False)
        writes = mma(inverse, to_end * keys * (key_factor * betas)[:, None], None, DTYPE, True)
        store_in_parts(
            decayed_k + ((row * (HV * KEY_KINDS) + WRITES) * BLOCK_K + channel),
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
        L2NORM=call.l2norm_qk,
        SIGMOID_BETA=call.sigmoid_beta,
        num_warps=4,
        num_stages=1,
    )
    return call._replace(q=decayed_q, k=decayed_k), prepared
