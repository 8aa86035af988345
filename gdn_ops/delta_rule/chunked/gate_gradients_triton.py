"""The gradients of g, beta, A_log and dt_bias, from the terms that the other kernels leave.

A gate's gradient is the sum over everything whose decay spans its token: reads of the entering
state from that token on, writes to the leaving state before it, and pairs of tokens around it.
What spans no token is left out, not added and subtracted: under strong decay its rounding error
would dwarf the result.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from gdn_ops._device.triton.gates import LOWEST_GATE
from gdn_ops._device.triton.sequences import Sequences, locate_chunk, unowned_rows
from gdn_ops._runtime.launch import pdl_options
from gdn_ops._runtime.replay import UNRECORDED, Launch
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.gates_triton import (
    activate_beta,
    activate_gate,
    beta_gradient,
    gate_cumsum,
    inter_decays,
    softplus_input,
)
from gdn_ops.delta_rule.chunked.inter_gradients_triton import ACROSS, ENTERING, INTER_TERMS, LEAVING
from gdn_ops.delta_rule.chunked.intra_gradients_triton import (
    AS_READER,
    AS_WRITER,
    INTRA_TERMS,
    OWN,
    WRITE_SCALE,
)
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.prepare_triton import FACTORS, KEY_FACTOR
from gdn_ops.delta_rule.chunked.repeated_key_gradients_triton import RepeatedKeys
from gdn_ops.delta_rule.chunked.sm90.backward.terms_triton import load_hopper_terms

MOST_HEADS, HEADS_PER_WARP = 8, 2  # of a program


@triton.jit
def sum_parts(
    terms: tl.tensor, ROW: tl.constexpr, PARTS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    total = tl.load(terms + ROW * CHUNK)
    for part in tl.static_range(1, PARTS):
        total += tl.load(terms + (part * INTER_TERMS + ROW) * CHUNK)
    return total


@triton.jit
def load_terms(
    inter_terms: tl.tensor,
    intra_terms: tl.tensor,
    chunk: tl.tensor,
    PARTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    inter_terms += chunk * (PARTS * INTER_TERMS * CHUNK) + tl.arange(0, CHUNK)[:, None]
    intra_terms += chunk * (INTRA_TERMS * CHUNK) + tl.arange(0, CHUNK)[:, None]
    entering = sum_parts(inter_terms, ENTERING, PARTS, CHUNK)
    return (
        entering + tl.load(intra_terms + AS_READER * CHUNK),
        tl.load(intra_terms + AS_WRITER * CHUNK),
        tl.load(intra_terms + OWN * CHUNK),
        tl.load(intra_terms + WRITE_SCALE * CHUNK),
        sum_parts(inter_terms, LEAVING, PARTS, CHUNK),
        sum_parts(inter_terms, ACROSS, PARTS, CHUNK),
    )


@triton.jit(
    do_not_specialize=["sequences", "length", "tokens", "max_chunks", "g_stride", "beta_stride"],
    do_not_specialize_on_alignment=["g", "beta", "A_log", "dt_bias", "cu_seqlens"],
)
def gate_gradients_kernel(
    g: tl.tensor,
    beta: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    factors: tl.tensor,
    inter_terms: tl.tensor,
    intra_terms: tl.tensor,
    repeats: tl.tensor,
    dg_partials: tl.tensor,
    d_g: tl.tensor,
    d_beta: tl.tensor,
    parameter_sums: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    max_chunks: tl.tensor,
    g_stride: tl.tensor,
    beta_stride: tl.tensor,
    beta_scale: tl.tensor,
    HV: tl.constexpr,
    CHUNK: tl.constexpr,
    PARTS: tl.constexpr,
    VALUE_BLOCKS: tl.constexpr,
    SIGMOID_BETA: tl.constexpr,
    HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Tiles are `[CHUNK, HEADS]`, so that a token's gates move together."""
    chunk_index, block = tl.program_id(0) // (HV // HEADS), tl.program_id(0) % (HV // HEADS)
    head = (block * HEADS + tl.arange(0, HEADS)[None, :]).to(tl.int64)
    if PDL:
        gdc_wait()
    if cu_seqlens is not None:
        rows, unowned, _any = unowned_rows(cu_seqlens, chunk_index, sequences, length, CHUNK)
        tl.store(d_g + rows[:, None] * HV + head, 0.0, unowned[:, None])
        tl.store(d_beta + rows[:, None] * HV + head, 0.0, unowned[:, None])
    sequence, start, seqlen, position = locate_chunk(
        cu_seqlens, chunk_index, sequences, length, CHUNK
    )
    if position >= seqlen:
        if A_log is not None:
            tl.store(
                parameter_sums + (head + HV * tl.arange(0, 2)[:, None]) * max_chunks + chunk_index,
                0.0,
            )
        return
    token, chunk = tl.arange(0, CHUNK)[:, None], head * max_chunks + chunk_index
    row, count = start + position + token, tl.minimum(seqlen - position, CHUNK)
    valid = token < count
    raw_g = tl.load(g + row * g_stride + head, valid, 0.0).to(tl.float32)
    raw_beta = tl.load(beta + row * beta_stride + head, valid, 0.0).to(tl.float32)
    key_factor = tl.load(factors + (chunk * FACTORS + KEY_FACTOR) * CHUNK + token)
    if intra_terms is None:
        terms = load_hopper_terms(inter_terms, chunk, CHUNK)
    else:
        terms = load_terms(inter_terms, intra_terms, chunk, PARTS, CHUNK)
    as_reader, as_writer, own, write_scale, leaving, across = terms

    betas = activate_beta(raw_beta, beta_scale, valid, SIGMOID_BETA)
    gate = activate_gate(raw_g, A_log, dt_bias, head, valid)
    _from_start, to_end, total = inter_decays(gate_cumsum(gate))
    leaving *= key_factor * to_end
    summed = own + as_writer + leaving
    d_betas = beta_gradient(raw_beta, betas, write_scale, summed, beta_scale, SIGMOID_BETA)
    tl.store(d_beta + row * HV + head, d_betas, valid)

    carried = tl.where(token < count - 1, leaving * betas, 0.0)
    d_gate = tl.cumsum(as_reader - as_writer * betas, 0, reverse=True)
    d_gate += (tl.cumsum(carried, 0) - carried) + total * across
    if repeats is not None:
        is_repeated = tl.load(repeats + sequence.to(tl.int64) * HV + head) != 0
        d_gate = tl.where(is_repeated, 0.0, d_gate)
        for part in tl.static_range(VALUE_BLOCKS):
            partial = dg_partials + (head * VALUE_BLOCKS + part) * tokens + row
            d_gate += tl.load(partial, valid & is_repeated, 0.0)
    d_gate = tl.where(valid & (gate != LOWEST_GATE), d_gate, 0.0)
    if A_log is not None:
        tl.store(parameter_sums + chunk, tl.sum(d_gate * gate, 0, keep_dims=True))
        rate = tl.exp(tl.load(A_log + head).to(tl.float32))
        d_gate *= -rate * tl.sigmoid(softplus_input(raw_g, dt_bias, head))
        tl.store(
            parameter_sums + (HV + head) * max_chunks + chunk_index,
            tl.sum(d_gate, 0, keep_dims=True),
        )
    tl.store(d_g + row * HV + head, d_gate, valid)


@triton.jit(do_not_specialize=["max_chunks"])
def gate_parameters_kernel(
    parameter_sums: tl.tensor,
    d_A_log: tl.tensor,
    d_dt_bias: tl.tensor,
    max_chunks: tl.tensor,
    HV: tl.constexpr,
) -> None:
    """Adds up a head's chunks in a fixed order."""
    BLOCK: tl.constexpr = 512
    head = tl.program_id(0).to(tl.int64)
    of_A_log, of_dt_bias = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, max_chunks, BLOCK):
        chunks = first + tl.arange(0, BLOCK)
        sums, exists = parameter_sums + chunks, chunks < max_chunks
        of_A_log += tl.load(sums + head * max_chunks, exists, 0.0)
        of_dt_bias += tl.load(sums + (HV + head) * max_chunks, exists, 0.0)
    tl.store(d_A_log + head, tl.sum(of_A_log, 0))
    if d_dt_bias is not None:
        tl.store(d_dt_bias + head, tl.sum(of_dt_bias, 0))


def launch_gate_gradients(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    factors: Tensor,
    terms: tuple[Tensor, Tensor | None],
    repeated: RepeatedKeys | None,
    gradients: tuple[Tensor, Tensor, Tensor, Tensor],
    launch: Launch = UNRECORDED,
) -> None:
    """`terms` are the inter- and intra-chunk terms, or the Hopper backward's and None."""
    (inter_terms, intra_terms), (d_g, d_beta, d_A_log, d_dt_bias) = terms, gradients
    max_chunks, parameter_sums = sequences.max_chunks(plan.chunk), None
    heads = math.gcd(plan.value_heads, MOST_HEADS)
    if call.A_log is not None:
        parameter_sums = launch.empty(factors, (2, plan.value_heads, max_chunks))
    launch.triton(
        gate_gradients_kernel,
        (max_chunks * (plan.value_heads // heads),),
        call.g,
        call.beta,
        call.A_log,
        call.dt_bias,
        factors,
        inter_terms,
        intra_terms,
        *(repeated or (None, None)),
        d_g,
        d_beta,
        parameter_sums,
        *sequences,
        call.g.shape[0],
        max_chunks,
        call.g.stride(0),
        call.beta.stride(0),
        call.beta_scale,
        HV=plan.value_heads,
        CHUNK=plan.chunk,
        PARTS=int(inter_terms.shape[2]),
        VALUE_BLOCKS=plan.value_blocks,
        SIGMOID_BETA=call.sigmoid_beta,
        HEADS=heads,
        **pdl_options(factors),
        num_warps=max(heads // HEADS_PER_WARP, 1),
    )
    if parameter_sums is not None:
        wanted = (d_A_log, None if call.dt_bias is None else d_dt_bias)
        launch.triton(
            gate_parameters_kernel,
            (plan.value_heads,),
            parameter_sums,
            *wanted,
            max_chunks,
            HV=plan.value_heads,
        )
