"""A = (I + L)^-1 of each chunk and value head, and its gradients."""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.mma import masked_operand, mma, split_mma
from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._device.triton.triangular import unit_lower_inverse
from gdn_ops.delta_rule.wy.arguments import (
    Inverse,
    InverseBackward,
)
from gdn_ops.delta_rule.wy.layout import (
    KEY_STRIDES,
    has_no_tokens,
    key_constants,
    with_strides,
)
from gdn_ops.delta_rule.wy.tiles_triton import (
    BLOCK,
    find_chunk,
    load_matrix,
    load_tile,
    row_products,
    store_tile,
    strided_rows,
    zero_unowned,
)


@triton.jit
def decay_matrix(g_cumsum: tl.tensor, below: tl.tensor) -> tl.tensor:
    """exp(G_i - G_j) where `below`, else 0. As two factors it would overflow."""
    return tl.exp(tl.where(below, g_cumsum[:, None] - g_cumsum[None, :], -float("inf")))


@triton.jit(
    do_not_specialize=["sequences", "length", *KEY_STRIDES],
    do_not_specialize_on_alignment=["beta", "g_cumsum", "cu_seqlens"],
)
def wy_inverse_kernel(
    k: tl.tensor,
    k_batch_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    beta: tl.tensor,
    g_cumsum: tl.tensor,
    A: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program a chunk and key head: its value heads share the products of the keys."""
    GROUP: tl.constexpr = HV // H
    zero_unowned(A, cu_seqlens, sequences, length, H, GROUP * CHUNK, CHUNK)
    batch, token, key_head, count = find_chunk(cu_seqlens, sequences, length, H, CHUNK)
    if count <= 0:
        return
    steps = tl.arange(0, CHUNK)
    valid = steps < count
    below = (steps[:, None] > steps[None, :]) & valid[:, None]
    keys = strided_rows(
        k, batch, token, key_head, k_batch_stride, k_token_stride, k_head_stride, CHUNK
    )
    gram = row_products(keys, keys, valid, K)
    for member in tl.range(GROUP, num_stages=1):
        rows = (batch * length + token + steps) * HV + key_head * GROUP + member
        betas = tl.load(beta + rows, valid, 0.0).to(tl.float32)
        decay = decay_matrix(tl.load(g_cumsum + rows, valid, 0.0).to(tl.float32), below)
        lower = masked_operand(below, betas[:, None] * gram * decay)
        if k.dtype.element_ty == tl.float32:
            inverse = unit_lower_inverse(lower, CHUNK, 3)
        else:
            inverse = unit_lower_inverse(
                lower, CHUNK, 1 if A.dtype.element_ty == tl.bfloat16 else 2
            )
        store_tile(A + rows[:, None] * CHUNK, valid, 0, inverse.to(tl.float32), CHUNK)


def launch_inverse(call: Inverse) -> Tensor:
    k, beta, g_cumsum, chunk_size = call.k, call.beta, call.g_cumsum, int(call.chunk_size)
    sequences, A = Sequences.of(k, call.cu_seqlens, asserts=True), call.new_output()
    if has_no_tokens(sequences):
        return A.zero_()
    wrap_triton(wy_inverse_kernel)[(sequences.max_chunks(chunk_size) * int(k.shape[2]),)](
        *with_strides(k),
        beta.contiguous(),
        g_cumsum.contiguous(),
        A,
        *sequences,
        **key_constants(k, beta, chunk_size),
    )
    return A


@triton.jit(
    do_not_specialize=["sequences", "length", *KEY_STRIDES],
    do_not_specialize_on_alignment=["beta", "g_cumsum", "cu_seqlens"],
)
def wy_inverse_backward_kernel(
    k: tl.tensor,
    k_batch_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    beta: tl.tensor,
    g_cumsum: tl.tensor,
    A: tl.tensor,
    dA: tl.tensor,
    dk: tl.tensor,
    d_beta: tl.tensor,
    d_sums: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """dL is the strictly lower part of -A.T @ dA @ A.T; the rest follows from L's factors."""
    GROUP: tl.constexpr = HV // H
    zero_unowned(dk, cu_seqlens, sequences, length, H, K, CHUNK)
    zero_unowned(d_beta, cu_seqlens, sequences, length, H, GROUP, CHUNK)
    zero_unowned(d_sums, cu_seqlens, sequences, length, H, GROUP, CHUNK)
    batch, token, key_head, count = find_chunk(cu_seqlens, sequences, length, H, CHUNK)
    if count <= 0:
        return
    steps = tl.arange(0, CHUNK)
    tokens, valid = batch * length + token + steps, steps < count
    below = (steps[:, None] > steps[None, :]) & valid[:, None]
    keys = strided_rows(
        k, batch, token, key_head, k_batch_stride, k_token_stride, k_head_stride, CHUNK
    )
    gram = row_products(keys, keys, valid, K)

    d_gram = tl.zeros([CHUNK, CHUNK], tl.float32)
    for member in tl.range(GROUP, num_stages=1):
        rows = tokens * HV + key_head * GROUP + member
        transposed = tl.trans(load_matrix(A + rows[:, None] * CHUNK, valid, CHUNK))
        d_inverse = load_matrix(dA + rows[:, None] * CHUNK, valid, CHUNK)
        d_inverse = tl.where(below, d_inverse, tl.zeros_like(d_inverse))
        half = split_mma(transposed, d_inverse, None, tl.bfloat16)
        d_lower = -split_mma(half, transposed, None, tl.bfloat16)
        betas = tl.load(beta + rows, valid, 0.0).to(tl.float32)[:, None]
        decay = decay_matrix(tl.load(g_cumsum + rows, valid, 0.0).to(tl.float32), below)
        d_undecayed = tl.where(below, d_lower * decay, 0.0)
        d_gram += betas * d_undecayed
        by_beta = d_undecayed * gram
        by_exponent = betas * by_beta
        tl.store(d_beta + rows, tl.sum(by_beta, 1), valid)
        tl.store(d_sums + rows, tl.sum(by_exponent, 1) - tl.sum(by_exponent, 0), valid)

    d_gram += tl.trans(d_gram)
    for first in range(0, K, BLOCK):
        tile = load_tile(keys, valid, first, K)
        d_tile = mma(d_gram, tile, None, tile.dtype, True)
        store_tile(dk + (tokens[:, None] * H + key_head) * K, valid, first, d_tile, K)


def launch_inverse_backward(backward: InverseBackward) -> list[Tensor]:
    dA, A, call = backward
    k, beta, g_cumsum, chunk_size = call.k, call.beta, call.g_cumsum, int(call.chunk_size)
    sequences, gradients = Sequences.of(k, call.cu_seqlens), backward.new_gradients()
    if has_no_tokens(sequences):
        return [gradient.zero_() for gradient in gradients]
    grid = (sequences.max_chunks(chunk_size) * int(k.shape[2]),)
    wrap_triton(wy_inverse_backward_kernel)[grid](
        *with_strides(k),
        beta.contiguous(),
        g_cumsum.contiguous(),
        A.contiguous(),
        dA.contiguous(),
        *gradients,
        *sequences,
        **key_constants(k, beta, chunk_size),
    )
    return gradients
