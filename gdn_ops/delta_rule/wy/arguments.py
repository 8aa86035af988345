"""The arguments of the WY ops, and their checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from gdn_ops._pools.indices import check_packing
from gdn_ops._runtime.autograd import new_gradients
from gdn_ops._runtime.backend import Backend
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
# The arguments that take gradients, in the order of the backward ops' results.
INVERSE_INPUTS = ("k", "beta", "g_cumsum")
RECOMPUTE_INPUTS = ("k", "v", "beta", "g_cumsum", "A")


class GateCumsum(NamedTuple):
    g: Tensor
    cu_seqlens: Tensor | None = None
    chunk_size: int = 64
    backend: Backend = "auto"

    def new_output(self) -> Tensor:
        return self.g.new_empty(self.g.shape, dtype=torch.float32)

    def check(self) -> None:
        check_choice("chunk_size", int(self.chunk_size), CHUNK_SIZES)
        check_dtype("g", self.g)
        check_rank("g", self.g, "B, T, HV")
        check_same_device("g", self.g, cu_seqlens=self.cu_seqlens)
        check_cu_seqlens(self.cu_seqlens, self.g.shape[0])
        check_packing(self.cu_seqlens, self.g, self.backend)


class GateCumsumBackward(NamedTuple):
    d_sums: Tensor
    forward: GateCumsum

    def new_gradient(self) -> Tensor:
        return self.forward.g.new_empty(self.forward.g.shape)


class Inverse(NamedTuple):
    k: Tensor
    beta: Tensor
    g_cumsum: Tensor
    cu_seqlens: Tensor | None = None
    chunk_size: int = 64
    out_dtype: torch.dtype | None = None
    backend: Backend = "auto"

    def new_output(self) -> Tensor:
        return self.k.new_empty(*self.beta.shape, int(self.chunk_size), dtype=self.out_dtype)

    def check(self) -> None:
        k, beta = self.k, self.beta
        check_choice("chunk_size", int(self.chunk_size), CHUNK_SIZES)
        _check_keys(k, self.cu_seqlens)
        check_choice("out_dtype", self.out_dtype, (None, *FLOAT_DTYPES))
        check_rank("beta", beta, "B, T, HV")
        key_heads, value_heads = int(k.shape[2]), int(beta.shape[2])
        if min(key_heads, value_heads) < 1 or value_heads % key_heads:
            raise ValueError(
                f"beta must have a positive multiple of the {key_heads} heads of k, "
                f"got {value_heads}"
            )
        _check_gates(k, value_heads, beta=beta, g_cumsum=self.g_cumsum)
        check_same_device("k", k, **self._asdict())
        check_packing(self.cu_seqlens, k, self.backend)


class InverseBackward(NamedTuple):
    dA: Tensor
    A: Tensor
    forward: Inverse

    def new_gradients(self) -> list[Tensor]:
        return new_gradients(self.forward, INVERSE_INPUTS)


class Recompute(NamedTuple):
    k: Tensor
    v: Tensor
    beta: Tensor
    g_cumsum: Tensor
    A: Tensor
    cu_seqlens: Tensor | None = None
    backend: Backend = "auto"

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        k, v = self.k, self.v
        return k.new_empty(*v.shape[:3], k.shape[3]), v.new_empty(v.shape)

    def check(self) -> None:
        k, v, A = self.k, self.v, self.A
        _check_keys(k, self.cu_seqlens)
        check_dtype("v", v)
        check_rank("v", v, "B, T, HV, V")
        check_shape("v", v, "B, T, HV, V", (*k.shape[:2], *v.shape[2:]))
        check_head_dim("v", int(v.shape[3]))
        check_head_groups(int(k.shape[2]), int(v.shape[2]))
        _check_gates(k, v.shape[2], beta=self.beta, g_cumsum=self.g_cumsum)
        check_dtype("A", A)
        if A.dim() != 4 or int(A.shape[3]) not in CHUNK_SIZES:
            raise ValueError(
                "A must have shape [B, T, HV, chunk_size] with a chunk size in "
                f"{list(CHUNK_SIZES)}, got {show_shape(A.shape)}"
            )
        check_shape("A", A, "B, T, HV, chunk_size", (*v.shape[:3], A.shape[3]))
        check_same_device("k", k, **self._asdict())
        check_packing(self.cu_seqlens, k, self.backend)


class RecomputeBackward(NamedTuple):
    dw: Tensor
    du: Tensor
    forward: Recompute

    def new_gradients(self) -> list[Tensor]:
        return new_gradients(self.forward, RECOMPUTE_INPUTS)


def _check_keys(k: Tensor, cu_seqlens: Tensor | None) -> None:
    check_dtype("k", k)
    check_rank("k", k, "B, T, H, K")
    check_head_dim("k", int(k.shape[3]))
    check_cu_seqlens(cu_seqlens, k.shape[0])


def _check_gates(k: Tensor, value_heads: int, **gates: Tensor) -> None:
    for name, gate in gates.items():
        check_dtype(name, gate)
        check_shape(name, gate, "B, T, HV", (*k.shape[:2], value_heads))
