"""Checks of the WY ops' arguments."""

import torch
from torch import Tensor

from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_cu_seqlens,
    check_dtype,
    check_head_dim,
    check_head_groups,
    check_rank,
    check_same_device,
    check_shape,
    show_shape,
)

CHUNK_SIZES = (16, 32, 64)


def check_cumsum_arguments(g: Tensor, cu_seqlens: Tensor | None, chunk_size: int) -> None:
    check_choice("chunk_size", chunk_size, CHUNK_SIZES)
    check_dtype("g", g)
    check_rank("g", g, "B, T, HV")
    check_same_device("g", g, cu_seqlens=cu_seqlens)
    check_cu_seqlens(cu_seqlens, g.shape[0])


def _check_keys(k: Tensor, cu_seqlens: Tensor | None) -> None:
    check_dtype("k", k)
    check_rank("k", k, "B, T, H, K")
    check_head_dim("k", int(k.shape[3]))
    check_cu_seqlens(cu_seqlens, k.shape[0])


def _check_gates(k: Tensor, value_heads: int, **gates: Tensor) -> None:
    for name, gate in gates.items():
        check_dtype(name, gate)
        check_shape(name, gate, "B, T, HV", (*k.shape[:2], value_heads))


def check_inverse_arguments(
    k: Tensor,
    beta: Tensor,
    g_cumsum: Tensor,
    cu_seqlens: Tensor | None,
    chunk_size: int,
    out_dtype: torch.dtype,
) -> None:
    check_choice("chunk_size", chunk_size, CHUNK_SIZES)
    _check_keys(k, cu_seqlens)
    check_choice("out_dtype", out_dtype, FLOAT_DTYPES)
    check_rank("beta", beta, "B, T, HV")
    key_heads, value_heads = int(k.shape[2]), int(beta.shape[2])
    if min(key_heads, value_heads) < 1 or value_heads % key_heads:
        raise ValueError(
            f"beta must have a positive multiple of the {key_heads} heads of k, got {value_heads}"
        )
    _check_gates(k, value_heads, beta=beta, g_cumsum=g_cumsum)
    check_same_device("k", k, beta=beta, g_cumsum=g_cumsum, cu_seqlens=cu_seqlens)


def check_recompute_arguments(
    k: Tensor, v: Tensor, beta: Tensor, g_cumsum: Tensor, A: Tensor, cu_seqlens: Tensor | None
) -> None:
    _check_keys(k, cu_seqlens)
    check_dtype("v", v)
    check_rank("v", v, "B, T, HV, V")
    check_shape("v", v, "B, T, HV, V", (*k.shape[:2], *v.shape[2:]))
    check_head_dim("v", int(v.shape[3]))
    check_head_groups(int(k.shape[2]), int(v.shape[2]))
    _check_gates(k, v.shape[2], beta=beta, g_cumsum=g_cumsum)
    check_dtype("A", A)
    if A.dim() != 4 or int(A.shape[3]) not in CHUNK_SIZES:
        raise ValueError(
            f"A must have shape [B, T, HV, chunk_size] with a chunk size in {list(CHUNK_SIZES)}, "
            f"got {show_shape(A.shape)}"
        )
    check_shape("A", A, "B, T, HV, chunk_size", (*v.shape[:3], A.shape[3]))
    check_same_device("k", k, v=v, beta=beta, g_cumsum=g_cumsum, A=A, cu_seqlens=cu_seqlens)
