"""The corrections u = inverse r, and the gradients of the products between a chunk's tokens.

For a token i that reads what j wrote, those of <q_i, beta k_j> and <k_i, beta k_j> are

    scale do_i . u_j        and        -dv_i . u_j

Each is stored as a symmetric matrix, so that one MMA serves the readers and the writers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.mma import mma
from gdn_ops._device.triton.sequences import Sequences, locate_chunk
from gdn_ops._runtime.launch import STRIDE_UNIT
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.channels.spans_triton import fp16_scale
from gdn_ops.delta_rule.chunked.layout import head_strides
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.scan_triton import Scanned

# The rows of `PairGradients.terms`.
OWN = tl.constexpr(0)  # the gradient of a token's <q, beta k> with itself
WRITE_SCALE = tl.constexpr(1)  # that of the log of its beta: dv . u
UNSCALE = tl.constexpr(2)  # what the matrices are to be multiplied by, the same for all
PAIR_TERMS = tl.constexpr(3)


class PairGradients(NamedTuple):
    matrices: Tensor  # [HV, chunks, 2, chunk, chunk], in fp16 unless the tokens are fp32
    terms: Tensor  # [HV, chunks, PAIR_TERMS, chunk]


@triton.jit
def store_symmetric(matrix: tl.tensor, upper: tl.tensor, CHUNK: tl.constexpr) -> None:
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    upper = upper.to(matrix.dtype.element_ty)
    tl.store(matrix + (row * CHUNK + column), tl.where(row < column, upper, tl.trans(upper)))


@triton.jit(
    do_not_specialize=["sequences", "length", "max_chunks"],
    do_not_specialize_on_alignment=["cu_seqlens"],
)
def pair_gradients_kernel(
    d_output: tl.tensor,
    corrections: tl.tensor,
    d_value: tl.tensor,
    inverses: tl.tensor,
    matrices: tl.tensor,
    terms: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    max_chunks: tl.tensor,
    do_stride: tl.tensor,
    do_head_stride: tl.tensor,
    scale: tl.tensor,
    HV: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = d_value.dtype.element_ty
    chunk_index, head = tl.program_id(0) // HV, (tl.program_id(0) % HV).to(tl.int64)
    _, start, seqlen, position = locate_chunk(cu_seqlens, chunk_index, sequences, length, CHUNK)
    if position >= seqlen:
        return
    token, top, chunk = tl.arange(0, CHUNK), start + position, head * max_chunks + chunk_index
    row, column = token[:, None], token[None, :]
    inverse = tl.trans(tl.load(inverses + chunk * (CHUNK * CHUNK) + (row * CHUNK + column)))
    d_output += (top * do_stride + head * do_head_stride) * STRIDE_UNIT

    # Rows are writers here. Among similar keys their u cancel, so it is not rounded.
    by_query, by_key = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for left in range(0, V, BLOCK_V):
        value = left + tl.arange(0, BLOCK_V)[None, :]
        tile = (top * HV + head) * V + (row * (HV * V) + value)
        in_value = (row < seqlen - position) & (value < V)
        d_outputs = tl.load(d_output + (row * do_stride * STRIDE_UNIT + value), in_value, 0.0)
        d_values = tl.load(d_value + tile, in_value, 0.0)
        u = mma(inverse, tl.load(corrections + tile, in_value, 0.0), None, DTYPE, True)
        tl.store(corrections + tile, u, in_value)
        by_query = mma(u, tl.trans(d_outputs), by_query, DTYPE, True)
        by_key = mma(u, tl.trans(d_values), by_key, DTYPE, True)

    by_query *= tl.cast(scale, tl.float32)
    terms += chunk * (PAIR_TERMS * CHUNK) + token
    tl.store(terms + OWN * CHUNK, tl.sum(tl.where(row == column, by_query, 0.0), 1))
    tl.store(terms + WRITE_SCALE * CHUNK, tl.sum(tl.where(row == column, by_key, 0.0), 1))
    by_query, by_key = tl.where(row < column, by_query, 0.0), tl.where(row < column, by_key, 0.0)
    factor, unscale = fp16_scale(tl.max(tl.max(tl.maximum(tl.abs(by_query), tl.abs(by_key)), 1)))
    tl.store(terms + UNSCALE * CHUNK, unscale)
    matrices += chunk * (2 * CHUNK * CHUNK)
    store_symmetric(matrices, by_query * factor, CHUNK)
    store_symmetric(matrices + CHUNK * CHUNK, by_key * -factor, CHUNK)


def launch_pair_gradients(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    d_output: Tensor,
    scanned: Scanned,
    inverses: Tensor,
) -> PairGradients:
    """The scan left the residuals in `scanned.corrections`, which this replaces."""
    heads, max_chunks, chunk = plan.value_heads, sequences.max_chunks(plan.chunk), plan.chunk
    dtype = torch.float32 if call.v.dtype == torch.float32 else torch.float16
    pairs = PairGradients(
        inverses.new_empty((heads, max_chunks, 2, chunk, chunk), dtype=dtype),
        inverses.new_empty(heads, max_chunks, PAIR_TERMS.value, chunk),
    )
    wrap_triton(pair_gradients_kernel)[(max_chunks * heads,)](
        d_output,
        scanned.corrections,
        scanned.d_value,
        inverses,
        *pairs,
        *sequences,
        max_chunks,
        *head_strides(d_output),
        call.query_scale,
        HV=heads,
        V=plan.value_dim,
        CHUNK=chunk,
        BLOCK_V=plan.value_block,
        num_warps=4,
        num_stages=2,
    )
    return pairs
