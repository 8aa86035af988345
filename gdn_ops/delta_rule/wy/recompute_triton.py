"""w = A @ (k beta exp(G)) and u = A @ (v beta) of each chunk and value head, and the gradients."""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.mma import mma
from gdn_ops._device.triton.sequences import Sequences
from gdn_ops.delta_rule.wy.arguments import (
    Recompute,
    RecomputeBackward,
)
from gdn_ops.delta_rule.wy.layout import (
    KEY_STRIDES,
    VALUE_STRIDES,
    has_no_tokens,
    key_constants,
    with_strides,
)
from gdn_ops.delta_rule.wy.tiles_triton import (
    BLOCK,
    find_chunk,
    load_matrix,
    load_tile,
    load_valid_matrix,
    row_products,
    store_tile,
    strided_rows,
    zero_unowned,
)


@triton.jit
def apply_matrix(matrix: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """`matrix @ tile` in fp32. A matrix of another dtype is split, not rounded to the tile's."""
    return mma(matrix, tile, None, tile.dtype, matrix.dtype != tile.dtype)


@triton.jit
def transform_rows(
    matrix: tl.tensor,
    factor: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    valid: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    for first in range(0, WIDTH, BLOCK):
        tile = load_tile(inputs, valid, first, WIDTH)
        scaled = (tile.to(tl.float32) * factor[:, None]).to(tile.dtype)
        store_tile(outputs, valid, first, apply_matrix(matrix, scaled), WIDTH)


@triton.jit(
    do_not_specialize=["sequences", "length", *KEY_STRIDES, *VALUE_STRIDES],
    do_not_specialize_on_alignment=["beta", "g_cumsum", "cu_seqlens"],
)
def recompute_w_u_kernel(
    k: tl.tensor,
    k_batch_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v: tl.tensor,
    v_batch_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    beta: tl.tensor,
    g_cumsum: tl.tensor,
    A: tl.tensor,
    w: tl.tensor,
    u: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program a chunk and value head."""
    zero_unowned(w, cu_seqlens, sequences, length, HV, K, CHUNK)
    zero_unowned(u, cu_seqlens, sequences, length, HV, V, CHUNK)
    batch, token, head, count = find_chunk(cu_seqlens, sequences, length, HV, CHUNK)
    if count <= 0:
        return
    steps = tl.arange(0, CHUNK)
    rows, valid = (batch * length + token + steps) * HV + head, steps < count
    betas = tl.load(beta + rows, valid, 0.0).to(tl.float32)
    decay = tl.exp(tl.load(g_cumsum + rows, valid, 0.0).to(tl.float32))
    matrix = load_valid_matrix(A + rows[:, None] * CHUNK, valid, CHUNK)
    values = strided_rows(
        v, batch, token, head, v_batch_stride, v_token_stride, v_head_stride, CHUNK
    )
    transform_rows(matrix, betas, values, u + rows[:, None] * V, valid, V)
    keys = strided_rows(
        k, batch, token, head // (HV // H), k_batch_stride, k_token_stride, k_head_stride, CHUNK
    )
    transform_rows(matrix, betas * decay, keys, w + rows[:, None] * K, valid, K)


def launch_recompute(call: Recompute) -> tuple[Tensor, Tensor]:
    k, v, beta, g_cumsum, A = call.k, call.v, call.beta, call.g_cumsum, call.A
    sequences, chunk_size = Sequences.of(k, call.cu_seqlens, asserts=True), int(A.shape[3])
    w, u = call.new_outputs()
    if has_no_tokens(sequences):
        return w.zero_(), u.zero_()
    wrap_triton(recompute_w_u_kernel)[(sequences.max_chunks(chunk_size) * int(v.shape[2]),)](
        *with_strides(k),
        *with_strides(v),
        beta.contiguous(),
        g_cumsum.contiguous(),
        A.contiguous(),
        w,
        u,
        *sequences,
        V=int(v.shape[3]),
        **key_constants(k, beta, chunk_size),
    )
    return w, u


@triton.jit(
    do_not_specialize=["sequences", "length", *KEY_STRIDES, *VALUE_STRIDES],
    do_not_specialize_on_alignment=["beta", "g_cumsum", "cu_seqlens"],
)
def recompute_w_u_backward_kernel(
    k: tl.tensor,
    k_batch_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v: tl.tensor,
    v_batch_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    beta: tl.tensor,
    g_cumsum: tl.tensor,
    A: tl.tensor,
    dw: tl.tensor,
    du: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    d_beta: tl.tensor,
    d_sums: tl.tensor,
    dA: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program a chunk and key head, so that it adds up dk over the value heads itself."""
    GROUP: tl.constexpr = HV // H
    zero_unowned(dk, cu_seqlens, sequences, length, H, K, CHUNK)
    zero_unowned(dv, cu_seqlens, sequences, length, H, GROUP * V, CHUNK)
    zero_unowned(d_beta, cu_seqlens, sequences, length, H, GROUP, CHUNK)
    zero_unowned(d_sums, cu_seqlens, sequences, length, H, GROUP, CHUNK)
    zero_unowned(dA, cu_seqlens, sequences, length, H, GROUP * CHUNK, CHUNK)
    batch, token, key_head, count = find_chunk(cu_seqlens, sequences, length, H, CHUNK)
    if count <= 0:
        return
    steps = tl.arange(0, CHUNK)
    tokens, valid = batch * length + token + steps, steps < count
    keys = strided_rows(
        k, batch, token, key_head, k_batch_stride, k_token_stride, k_head_stride, CHUNK
    )

    for member in range(GROUP):
        head = key_head * GROUP + member
        rows = tokens * HV + head
        betas = tl.load(beta + rows, valid, 0.0).to(tl.float32)
        decay = tl.exp(tl.load(g_cumsum + rows, valid, 0.0).to(tl.float32))
        matrix = load_valid_matrix(A + rows[:, None] * CHUNK, valid, CHUNK)
        values = strided_rows(
            v, batch, token, head, v_batch_stride, v_token_stride, v_head_stride, CHUNK
        )
        # The gradient of A diag(beta), which is all that the gates and A enter through.
        through_w = row_products(dw + rows[:, None] * K, keys, valid, K) * decay[None, :]
        tl.store(d_sums + rows, betas * tl.sum(matrix.to(tl.float32) * through_w, 0), valid)
        d_scaled = through_w + row_products(du + rows[:, None] * V, values, valid, V)
        tl.store(d_beta + rows, tl.sum(matrix.to(tl.float32) * d_scaled, 0), valid)
        store_tile(dA + rows[:, None] * CHUNK, valid, 0, d_scaled * betas[None, :], CHUNK)
        for first in range(0, V, BLOCK):
            tile = load_tile(du + rows[:, None] * V, valid, first, V)
            d_tile = apply_matrix(tl.trans(matrix), tile) * betas[:, None]
            store_tile(dv + rows[:, None] * V, valid, first, d_tile, V)

    for first in range(0, K, BLOCK):
        d_keys = tl.zeros([CHUNK, BLOCK], tl.float32)
        for member in range(GROUP):
            rows = tokens * HV + key_head * GROUP + member
            factor = tl.load(beta + rows, valid, 0.0).to(tl.float32)
            factor *= tl.exp(tl.load(g_cumsum + rows, valid, 0.0).to(tl.float32))
            # Columns beyond a partial chunk reach only rows of dk that are not stored.
            matrix = load_matrix(A + rows[:, None] * CHUNK, valid, CHUNK)
            d_rows = load_tile(dw + rows[:, None] * K, valid, first, K)
            d_keys += apply_matrix(tl.trans(matrix), d_rows) * factor[:, None]
        store_tile(dk + (tokens[:, None] * H + key_head) * K, valid, first, d_keys, K)


def launch_recompute_backward(backward: RecomputeBackward) -> list[Tensor]:
    dw, du, call = backward
    k, v, beta, g_cumsum, A = call.k, call.v, call.beta, call.g_cumsum, call.A
    sequences, chunk_size = Sequences.of(k, call.cu_seqlens), int(A.shape[3])
    gradients = backward.new_gradients()
    if has_no_tokens(sequences):
        return [gradient.zero_() for gradient in gradients]
    grid = (sequences.max_chunks(chunk_size) * int(k.shape[2]),)
    wrap_triton(recompute_w_u_backward_kernel)[grid](
        *with_strides(k),
        *with_strides(v),
        *(tensor.contiguous() for tensor in (beta, g_cumsum, A, dw, du)),
        *gradients,
        *sequences,
        V=int(v.shape[3]),
        **key_constants(k, beta, chunk_size),
    )
    return gradients
