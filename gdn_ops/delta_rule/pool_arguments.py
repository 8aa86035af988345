"""The arguments of the delta rule's ops over a pool, and their checks."""

from typing import NamedTuple

from torch import Tensor

from gdn_ops._pools.indices import check_slots
from gdn_ops._pools.routing import Routing
from gdn_ops._runtime import debug
from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import (
    INDEX_DTYPES,
    check_cu_seqlens,
    check_dtype,
    check_finite,
    check_head_dim,
    check_head_groups,
    check_no_overlap,
    check_rank,
    check_same_device,
    check_same_dtype,
    check_shape,
    show_shape,
)
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.recurrent.steps import Options, Steps


class Update(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    pool: Tensor
    indices: Tensor
    cu_seqlens: Tensor | None = None
    scale: float | None = None
    l2norm_qk: bool = True
    beta_scale: float = 1.0
    softplus_beta: float = 1.0
    softplus_threshold: float = 20.0
    backend: Backend = "auto"

    def options(self) -> Options:
        scale = int(self.k.shape[-1]) ** -0.5 if self.scale is None else self.scale
        softplus = (self.softplus_beta, self.softplus_threshold)
        return Options(scale, self.l2norm_qk, True, self.beta_scale, *softplus)

    def steps(self) -> Steps:
        """Views only. An output computed from them has the memory layout of a dense `v`."""
        batch, length = self.v.shape[:2]
        gates = [x.unflatten(0, (batch, length)) if x.dim() == 2 else x for x in (self.a, self.b)]
        inputs = [self.q, self.k, self.v, *gates]
        if self.cu_seqlens is None and batch != self.indices.shape[0]:
            inputs = [x.transpose(0, 1) for x in inputs]
        q, k, v, a, b = inputs
        return Steps(q, k, v, a, b, self.A_log, self.dt_bias, self.cu_seqlens)

    def check(self) -> None:
        _check_update(self)
        if debug.is_checking(self.indices, self.backend):
            check_slots(self.indices, self.pool.shape[0], self.cu_seqlens, self.v.shape[1])


class Prefill(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    pool: Tensor
    indices: Tensor
    cu_seqlens: Tensor | None = None
    sources: Tensor | None = None
    fresh: Tensor | None = None
    start_positions: Tensor | None = None
    checkpoints: Tensor | None = None
    scale: float | None = None
    l2norm_qk: bool = True
    beta_scale: float = 1.0
    backend: Backend = "auto"
    batch_invariant: bool = False

    def as_update(self) -> Update:
        return Update(**{name: x for name, x in self._asdict().items() if name in Update._fields})

    def as_delta_rule(self) -> DeltaRule:
        """The chunked rule's form of the call. The routing then gives it states and sequences."""
        shared = {name: x for name, x in self._asdict().items() if name in DeltaRule._fields}
        steps = self.as_update().steps()
        call = DeltaRule(**shared, g=steps.g, beta=steps.beta, sigmoid_beta=True)
        return call._replace(cu_seqlens=None)

    def check(self) -> None:
        check_rank("q", self.q, "B, T, H, K")
        Routing.of(self).check("q", self.q)
        _check_update(self.as_update())
        if debug.is_checking(self.indices, self.backend):
            Routing.of(self).check_values(self.q, self.pool.shape[0])


def _check_update(update: Update) -> None:
    q, k, v, pool, indices = update.q, update.k, update.v, update.pool, update.indices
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
    for name, gate in (("a", update.a), ("b", update.b)):
        if gate.dim() == 2:
            check_shape(name, gate, "B * T, HV", (B * T, HV))
        else:
            check_shape(name, gate, "B, T, HV", (B, T, HV))
    check_shape("A_log", update.A_log, "HV", (HV,))
    check_shape("dt_bias", update.dt_bias, "HV", (HV,))
    check_shape("pool", pool, "P, HV, K, V", (pool.shape[0], HV, K, V))
    check_no_overlap("pool", pool)
    _check_sequence_count(update)

    for name in ("q", "a", "b", "A_log", "dt_bias", "pool"):
        check_dtype(name, getattr(update, name))
    check_same_dtype("k", k, "q", q)
    check_same_dtype("v", v, "q", q)
    check_dtype("indices", indices, INDEX_DTYPES)
    check_same_device("q", q, **update._asdict())
    for name in ("scale", "beta_scale", "softplus_beta", "softplus_threshold"):
        check_finite(name, getattr(update, name))
    if update.softplus_beta <= 0:
        raise ValueError(f"softplus_beta must be positive, got {update.softplus_beta}")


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
