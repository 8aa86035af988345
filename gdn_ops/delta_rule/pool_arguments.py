"""Checks the arguments of the pooled update and brings its input layouts to one."""

from typing import NamedTuple

from torch import Tensor

from gdn_ops._runtime.checks import (
    INDEX_DTYPES,
    check_cu_seqlens,
    check_dtype,
    check_finite,
    check_head_dim,
    check_head_groups,
    check_not_expanded,
    check_rank,
    check_same_device,
    check_same_dtype,
    check_shape,
    show_shape,
)
from gdn_ops._runtime.launch import with_aligned_rows
from gdn_ops.delta_rule.recurrent.steps import Options, Steps

# scale, l2norm_qk, beta_scale, softplus_beta and softplus_threshold, as the caller gave them
Settings = tuple[float | None, bool, float, float, float]


class Update(NamedTuple):
    """The tensors of `gated_delta_rule_update` as the caller gave them, in the op's order."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    pool: Tensor
    indices: Tensor
    cu_seqlens: Tensor | None

    def for_kernels(self) -> "Update":
        """Tensors that no kernel can read in place are replaced by copies; the pool never is."""
        q, k, v = (with_aligned_rows(x) for x in (self.q, self.k, self.v))
        A_log, dt_bias, indices = (x.contiguous() for x in (self.A_log, self.dt_bias, self.indices))
        cu_seqlens = None if self.cu_seqlens is None else self.cu_seqlens.contiguous()
        return Update(q, k, v, self.a, self.b, A_log, dt_bias, self.pool, indices, cu_seqlens)

    def steps(self) -> Steps:
        """Views only. An output computed from them has the memory layout of a dense `v`."""
        batch, length = self.v.shape[:2]
        gates = [x.unflatten(0, (batch, length)) if x.dim() == 2 else x for x in (self.a, self.b)]
        inputs = [self.q, self.k, self.v, *gates]
        if self.cu_seqlens is None and batch != self.indices.shape[0]:
            inputs = [x.transpose(0, 1) for x in inputs]
        q, k, v, a, b = inputs
        return Steps(q, k, v, a, b, self.A_log, self.dt_bias, self.cu_seqlens)


def check_update(update: Update) -> None:
    q, k, v, a, b, A_log, dt_bias, pool, indices, _ = update
    check_rank("q", q, "B, T, H, K")
    check_rank("v", v, "B, T, HV, V")
    check_rank("pool", pool, "P, HV, K, V")
    check_rank("indices", indices, "N")
    B, T = q.shape[:2]
    H, K, HV, V = (int(size) for size in (*q.shape[2:], *v.shape[2:]))
    check_head_dim("q", K)
    check_head_dim("v", V)
    check_shape("k", k, "B, T, H, K", (B, T, H, K))
    check_shape("v", v, "B, T, HV, V", (B, T, HV, V))
    check_head_groups(H, HV)
    for name, gate in (("a", a), ("b", b)):
        if gate.dim() == 2:
            check_shape(name, gate, "B * T, HV", (B * T, HV))
        else:
            check_shape(name, gate, "B, T, HV", (B, T, HV))
    check_shape("A_log", A_log, "HV", (HV,))
    check_shape("dt_bias", dt_bias, "HV", (HV,))
    check_shape("pool", pool, "P, HV, K, V", (pool.shape[0], HV, K, V))
    check_not_expanded("pool", pool)
    _check_sequence_count(update)

    for name in ("q", "a", "b", "A_log", "dt_bias", "pool"):
        check_dtype(name, getattr(update, name))
    check_same_dtype("k", k, "q", q)
    check_same_dtype("v", v, "q", q)
    check_dtype("indices", indices, INDEX_DTYPES)
    check_same_device("q", q, **update._asdict())


def _check_sequence_count(update: Update) -> None:
    (batch, length), count = update.q.shape[:2], update.indices.shape[0]
    if update.cu_seqlens is not None:
        sequences = check_cu_seqlens(update.cu_seqlens, batch)
        check_shape("indices", update.indices, "len(cu_seqlens) - 1", (sequences,))
    elif not ((batch == 1 and length == count) or batch == count):
        raise ValueError(
            "indices must have shape [N] for q of shape [N, T, H, K] or [1, N, H, K], got "
            f"{show_shape(update.indices.shape)} for {show_shape(update.q.shape)}; "
            "pass cu_seqlens for packed sequences"
        )


def update_options(update: Update, settings: Settings) -> Options:
    """Checks the settings."""
    scale, l2norm_qk, beta_scale, softplus_beta, softplus_threshold = settings
    scale = int(update.k.shape[-1]) ** -0.5 if scale is None else scale
    check_finite("scale", scale)
    check_finite("beta_scale", beta_scale)
    check_finite("softplus_beta", softplus_beta)
    check_finite("softplus_threshold", softplus_threshold)
    if softplus_beta <= 0:
        raise ValueError(f"softplus_beta must be positive, got {softplus_beta}")
    return Options(scale, l2norm_qk, True, beta_scale, softplus_beta, softplus_threshold)
