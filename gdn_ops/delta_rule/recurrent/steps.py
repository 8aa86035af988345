"""A call of the recurrence in the one form that the reference and both kernels take."""

from typing import NamedTuple

from torch import Tensor

from gdn_ops._runtime.launch import with_aligned_rows


class Options(NamedTuple):
    scale: float
    l2norm_qk: bool
    sigmoid_beta: bool
    beta_scale: float
    softplus_beta: float = 1.0
    softplus_threshold: float = 20.0
    lower_bound: float | None = None


class Steps(NamedTuple):
    """Row n of the batch is sequence n, unless `cu_seqlens` divides a batch of one."""

    q: Tensor  # [B, T, H, K]
    k: Tensor
    v: Tensor  # [B, T, HV, V]
    g: Tensor  # [B, T, HV] or [B, T, HV, K]: the log decay, or its raw input if there is an A_log
    beta: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    cu_seqlens: Tensor | None

    @property
    def per_token(self) -> tuple[Tensor, ...]:
        return self.q, self.k, self.v, self.g, self.beta

    @property
    def has_channel_gates(self) -> bool:
        return self.g.dim() == 4

    @property
    def sequences(self) -> int:
        return self.v.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def for_kernels(self) -> "Steps":
        """Slices of a projection stay where they are; only what no kernel can read is copied."""
        A_log, dt_bias, cu_seqlens = (
            None if vector is None else vector.contiguous()
            for vector in (self.A_log, self.dt_bias, self.cu_seqlens)
        )
        q, k, v = with_aligned_rows(self.q), with_aligned_rows(self.k), with_aligned_rows(self.v)
        g = with_aligned_rows(self.g) if self.has_channel_gates else self.g
        return Steps(q, k, v, g, self.beta, A_log, dt_bias, cu_seqlens)

    def sequence_strides(self, tensor: Tensor) -> tuple[int, int, int]:
        """Strides by sequence, token and head. A packed sequence is found by its first token."""
        by_row, by_token, by_head = tensor.stride()[:3]
        return (by_row if self.cu_seqlens is None else by_token), by_token, by_head


class Drafts(NamedTuple):
    """Where a verification's states come from and go to."""

    sources: Tensor  # [N], of `pool`
    token_slots: Tensor  # [N, T], of `token_pool`
    parents: Tensor | None  # [N, T]
    pool: Tensor | None  # None if it is `token_pool`
    token_pool: Tensor

    @property
    def source_pool(self) -> Tensor:
        return self.token_pool if self.pool is None else self.pool
