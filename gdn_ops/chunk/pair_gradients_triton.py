"""The gradients that pass between the tokens of one chunk, and the finishing of all gradients.

With q and k normalised, D the decays, and rows i reading what columns j wrote:

    d_scores = (do u^T * D) diag(beta)          d_lower = strict_lower(-dv u^T * D) diag(beta)
    dq += d_scores k                            dk += d_scores^T q + (d_lower + d_lower^T) k

Both matrices are summed over a key head's value heads first. A gate's gradient is the sum over all
the pairs that span its token. Pairs i = j span none: they are left out, not added and subtracted,
since under strong decay their rounding would dwarf everything else.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._runtime.gates import LOWEST_GATE
from gdn_ops._runtime.launch import STRIDE_UNIT
from gdn_ops._runtime.products import product
from gdn_ops._runtime.sequences import Sequences, locate_chunk, unowned_rows
from gdn_ops.chunk.arguments import DeltaRule
from gdn_ops.chunk.edge_gradients_triton import ACROSS, ENTERING, LEAVING, TERMS
from gdn_ops.chunk.gates_triton import (
    chunk_decays,
    gate_step,
    log_decays,
    once,
    row_factors,
    write_strengths,
)
from gdn_ops.chunk.layout import head_strides
from gdn_ops.chunk.plan import Plan
from gdn_ops.chunk.scan_triton import Scanned
from gdn_ops.chunk.tiles_triton import zero_rows


@triton.jit
def sum_term(
    terms: tl.tensor, ROW: tl.constexpr, PARTS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    total = tl.load(terms + ROW * CHUNK)
    for part in tl.static_range(1, PARTS):
        total += tl.load(terms + (part * TERMS + ROW) * CHUNK)
    return total


@triton.jit
def through_l2norm(gradient: tl.tensor, x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """`gradient` already carries the factor; this takes off its part along x."""
    along = tl.sum(gradient * x, 1) * factor * factor
    return gradient - x * along[:, None]


@triton.jit(
    do_not_specialize=["sequences", "length", "slots", "g_stride", "beta_stride"],
    do_not_specialize_on_alignment=["g", "beta", "A_log", "dt_bias", "cu_seqlens"],
)
def pair_gradients_kernel(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    d_output: tl.tensor,
    corrections: tl.tensor,
    d_value: tl.tensor,
    terms: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_g: tl.tensor,
    d_beta: tl.tensor,
    parameter_sums: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    do_stride: tl.tensor,
    do_head_stride: tl.tensor,
    g_stride: tl.tensor,
    beta_stride: tl.tensor,
    scale: tl.tensor,
    beta_scale: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    PARTS: tl.constexpr,
    L2NORM: tl.constexpr,
    SIGMOID_BETA: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = k.dtype.element_ty
    slot, key_head = tl.program_id(0) // H, (tl.program_id(0) % H).to(tl.int64)
    first_head = key_head * (HV // H)
    if cu_seqlens is not None:
        rows, unowned, any_unowned = unowned_rows(cu_seqlens, slot, sequences, length, CHUNK)
        if any_unowned:
            zero_rows(d_q + (rows * H + key_head) * K, unowned, K)
            zero_rows(d_k + (rows * H + key_head) * K, unowned, K)
            for index in range(HV // H):
                tl.store(d_g + rows * HV + first_head + index, 0.0, unowned)
                tl.store(d_beta + rows * HV + first_head + index, 0.0, unowned)
    _sequence, start, size, position = locate_chunk(cu_seqlens, slot, sequences, length, CHUNK)
    if position >= size:
        return
    token, channel = tl.arange(0, CHUNK), tl.arange(0, BK)[None, :]
    row, count = start + position + token, tl.minimum(size - position, CHUNK)
    valid, earlier = token < count, token[:, None] > token[None, :]

    in_key = valid[:, None] & (channel < K)
    q += (row * q_stride + key_head * q_head_stride)[:, None] * STRIDE_UNIT
    k += (row * k_stride + key_head * k_head_stride)[:, None] * STRIDE_UNIT
    queries, keys = tl.load(q + channel, in_key, 0.0), tl.load(k + channel, in_key, 0.0)
    query_norm, key_factor = row_factors(queries, L2NORM), row_factors(keys, L2NORM)
    query_factor = query_norm * tl.cast(scale, tl.float32)

    d_query_key = tl.zeros([CHUNK, CHUNK], tl.float32)
    d_key_key = tl.zeros([CHUNK, CHUNK], tl.float32)
    # The key products are redone for each head: keeping them would spill registers.
    for index in tl.range(HV // H, disable_licm=True):
        head = first_head + index
        raw_g = tl.load(g + row * g_stride + head, valid, 0.0).to(tl.float32)
        raw_beta = tl.load(beta + row * beta_stride + head, valid, 0.0).to(tl.float32)
        chunk = head * slots + slot
        term = terms + chunk * (PARTS * TERMS * CHUNK)
        from_state = sum_term(term + token, ENTERING, PARTS, CHUNK)
        to_state = sum_term(term + token, LEAVING, PARTS, CHUNK)
        across = sum_term(term + token, ACROSS, PARTS, CHUNK)

        read, recalled = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
        for first_column in range(0, V, BV):
            column = first_column + tl.arange(0, BV)[None, :]
            in_value = valid[:, None] & (column < V)
            value_tile = (row * HV + head)[:, None] * V + column
            do_tile = (row * do_stride + head * do_head_stride)[:, None] * STRIDE_UNIT + column
            written = tl.trans(tl.load(corrections + value_tile, in_value, 0.0))
            read = product(tl.load(d_output + do_tile, in_value, 0.0), written, read, DTYPE)
            recalled = product(
                tl.load(d_value + value_tile, in_value, 0.0), written, recalled, DTYPE
            )

        strength = write_strengths(raw_beta, beta_scale, valid, SIGMOID_BETA)
        gate = log_decays(raw_g, A_log, dt_bias, head, valid)
        decay, _, to_end, total = chunk_decays(gate, CHUNK, DTYPE == tl.float32)
        strength = once(strength, to_end)
        decay *= key_factor[None, :]
        read *= decay * query_factor[:, None]
        recalled = tl.where(earlier, -recalled * decay * key_factor[:, None], 0.0)
        d_query_key += read * strength[None, :]
        d_key_key += recalled * strength[None, :]
        pairs = read * product(queries, tl.trans(keys), None, DTYPE)  # each pair's share of dbeta
        pairs += recalled * product(keys, tl.trans(keys), None, DTYPE)
        own = tl.sum(tl.where(token[:, None] == token[None, :], pairs, 0.0), 1)
        pairs = tl.where(earlier, pairs, 0.0)
        as_writer, as_reader = tl.sum(pairs, 0), tl.sum(pairs * strength[None, :], 1)

        to_state *= key_factor * to_end
        d_strength = (own + as_writer + to_state) * tl.cast(beta_scale, tl.float32)
        if SIGMOID_BETA:
            d_strength *= tl.sigmoid(raw_beta) * tl.sigmoid(-raw_beta)
        tl.store(d_beta + row * HV + head, d_strength, valid)

        carried = tl.where(token < count - 1, to_state * strength, 0.0)
        spanning = from_state + as_reader - as_writer * strength
        d_gate = tl.cumsum(spanning, 0, reverse=True) + (tl.cumsum(carried, 0) - carried)
        d_gate += total * across
        d_gate = tl.where(valid & (gate != LOWEST_GATE), d_gate, 0.0)
        if A_log is not None:
            tl.store(parameter_sums + chunk, tl.sum(d_gate * gate, 0))
            rate = tl.exp(tl.load(A_log + head).to(tl.float32))
            d_gate *= -rate * tl.sigmoid(gate_step(raw_g, dt_bias, head))
            tl.store(parameter_sums + (HV + head) * slots + slot, tl.sum(d_gate, 0))
        tl.store(d_g + row * HV + head, d_gate, valid)

    # Split products: among similar keys these sums cancel, and in fp16 they can leave its range.
    key_tile = (row * H + key_head)[:, None] * K + channel
    d_queries = tl.load(d_q + key_tile, in_key, 0.0).to(tl.float32)
    d_queries = product(d_query_key, keys, d_queries, DTYPE, True)
    if L2NORM:
        d_queries = through_l2norm(d_queries, tl.load(q + channel, in_key, 0.0), query_norm)
    tl.store(d_q + key_tile, d_queries, in_key)
    d_keys = tl.load(d_k + key_tile, in_key, 0.0).to(tl.float32)
    d_keys = product(tl.trans(d_query_key), queries, d_keys, DTYPE, True)
    d_keys = product(d_key_key + tl.trans(d_key_key), keys, d_keys, DTYPE, True)
    if L2NORM:
        d_keys = through_l2norm(d_keys, tl.load(k + channel, in_key, 0.0), key_factor)
    tl.store(d_k + key_tile, d_keys, in_key)


def launch_pair_gradients(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    d_output: Tensor,
    scanned: Scanned,
    terms: Tensor,
    gradients: tuple[Tensor, Tensor, Tensor, Tensor],
) -> Tensor | None:
    """Finish the `gradients` of q, k, g and beta. Return those of A_log and dt_bias, `[2, HV]`."""
    slots, parameter_sums = sequences.chunk_slots(plan.chunk), None
    if call.A_log is not None:
        parameter_sums = call.k.new_zeros((2, plan.value_heads, slots), dtype=torch.float32)
    wrap_triton(pair_gradients_kernel)[(slots * plan.key_heads,)](
        call.q,
        call.k,
        call.g,
        call.beta,
        call.A_log,
        call.dt_bias,
        d_output,
        scanned.corrections,
        scanned.d_value,
        terms,
        *gradients,
        parameter_sums,
        *sequences,
        slots,
        *head_strides(call.q),
        *head_strides(call.k),
        *head_strides(d_output),
        call.g.stride(0),
        call.beta.stride(0),
        call.query_scale,
        call.beta_scale,
        **plan.constants,
        BK=plan.key_block,
        BV=plan.pair_value_block,
        PARTS=int(terms.shape[2]),
        L2NORM=call.l2norm_qk,
        SIGMOID_BETA=call.sigmoid_beta,
        num_warps=plan.pair_warps,
        num_stages=1,
    )
    return None if parameter_sums is None else parameter_sums.sum(2)
