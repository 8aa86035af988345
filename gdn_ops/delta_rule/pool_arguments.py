"""The arguments of the delta rule's ops over a pool, and their checks."""

from typing import NamedTuple

from torch import Tensor

from gdn_ops._pools.indices import Access, check_accesses, check_cu_seqlens_values, check_slots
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
from gdn_ops._runtime.launch import is_traced
from gdn_ops.delta_rule.arguments import DeltaRule, check_raw_gate
from gdn_ops.delta_rule.recurrent.steps import Drafts, Options, Steps


class Update(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    pool: Tensor
    indices: Tensor
    cu_seqlens: Tensor | None = None
    scale: float | None = None
    l2norm_qk: bool = True
    beta_scale: float = 1.0
    softplus_beta: float = 1.0
    softplus_threshold: float = 20.0
    backend: Backend = "auto"
    lower_bound: float | None = None

    def options(self) -> Options:
        scale = int(self.k.shape[-1]) ** -0.5 if self.scale is None else self.scale
        softplus = (self.softplus_beta, self.softplus_threshold)
        is_raw = self.A_log is not None
        return Options(scale, self.l2norm_qk, is_raw, self.beta_scale, *softplus, self.lower_bound)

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
    A_log: Tensor | None
    dt_bias: Tensor | None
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
    lower_bound: float | None = None

    def as_update(self) -> Update:
        return Update(**{name: x for name, x in self._asdict().items() if name in Update._fields})

    def as_delta_rule(self) -> DeltaRule:
        """The chunked rule's form of the call. The routing then gives it states and sequences."""
        shared = {name: x for name, x in self._asdict().items() if name in DeltaRule._fields}
        steps = self.as_update().steps()
        call = DeltaRule(**shared, g=steps.g, beta=steps.beta, sigmoid_beta=self.A_log is not None)
        return call._replace(cu_seqlens=None)

    def check(self) -> None:
        check_rank("q", self.q, "B, T, H, K")
        Routing.of(self).check("q", self.q)
        _check_update(self.as_update())
        if debug.is_checking(self.indices, self.backend):
            Routing.of(self).check_values(self.q, self.pool.shape[0])


class Verify(NamedTuple):
    """Of the two pools only `token_pool` is written, so it is the one that cannot be absent."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    token_pool: Tensor
    sources: Tensor
    token_slots: Tensor
    cu_seqlens: Tensor | None = None
    parents: Tensor | None = None
    pool: Tensor | None = None
    scale: float | None = None
    l2norm_qk: bool = True
    beta_scale: float = 1.0
    backend: Backend = "auto"
    lower_bound: float | None = None

    def drafts(self) -> Drafts:
        return Drafts._make(getattr(self, name) for name in Drafts._fields)

    def as_update(self) -> Update:
        shared = {name: x for name, x in self._asdict().items() if name in Update._fields}
        return Update(**shared, indices=self.sources)._replace(pool=self.drafts().source_pool)

    def check(self) -> None:
        check_rank("q", self.q, "B, T, H, K")
        sequences = check_cu_seqlens(self.cu_seqlens, self.q.shape[0])
        check_shape("sources", self.sources, "N", (sequences,))
        check_dtype("sources", self.sources, INDEX_DTYPES)
        check_rank("token_slots", self.token_slots, "N, T")
        width = self.q.shape[1] if self.cu_seqlens is None else self.token_slots.shape[1]
        for name, table in (("token_slots", self.token_slots), ("parents", self.parents)):
            if table is not None:
                check_shape(name, table, "N, T", (sequences, width))
                check_dtype(name, table, INDEX_DTYPES)
        check_same_device("q", self.q, **self._asdict())
        _check_update(self.as_update())
        if self.pool is not None:
            _check_pool("token_pool", self.token_pool, *self.pool.shape[1:])
        if debug.is_checking(self.sources, self.backend):
            _check_draft_values(self)


class UpdateInto(NamedTuple):
    out: Tensor
    call: Update


class PrefillInto(NamedTuple):
    out: Tensor
    call: Prefill


class VerifyInto(NamedTuple):
    out: Tensor
    call: Verify


def check_into(into: UpdateInto | PrefillInto | VerifyInto) -> None:
    out, call = into.out, into.call
    call.check()
    check_shape("out", out, "B, T, HV, V", call.v.shape)
    check_same_dtype("out", out, "v", call.v)
    check_same_device("q", call.q, out=out)
    check_no_overlap("out", out)
    for name in () if is_traced(out) or out.numel() == 0 else "qkv":
        if getattr(call, name).data_ptr() == out.data_ptr():
            raise ValueError(f"out must not overlap an input, got the memory of {name}")


def _check_draft_values(call: Verify) -> None:
    width, sources = call.token_slots.shape[1], call.sources.tolist()
    counts = [width] * len(sources)
    if call.cu_seqlens is not None:
        counts = check_cu_seqlens_values(call.cu_seqlens, call.v.shape[1])
    parents = None if call.parents is None else call.parents.tolist()
    reads, writes = [], []
    for n, (count, slots) in enumerate(zip(counts, call.token_slots.tolist(), strict=True)):
        if sources[n] < 0 or count == 0:
            continue
        if count > width:
            raise ValueError(
                f"token_slots must have a column for each of the {count} tokens of sequence {n}, "
                f"got {width}"
            )
        reads.append(Access(f"sources[{n}]", n, sources[n]))
        writes += [Access(f"token_slots[{n}, {t}]", n, slots[t]) for t in range(count)]
        for t, parent in enumerate([] if parents is None else parents[n][1:count], 1):
            if parent >= t or (parent >= 0 and slots[parent] < 0):
                raise ValueError(
                    f"parents[{n}, {t}] must be an earlier token that has a slot, or negative for "
                    f"the source, got {parent}"
                )
    check_accesses(len(call.token_pool), writes, reads if call.pool is None else ())
    if call.pool is not None:
        check_accesses(len(call.pool), (), reads)


def _check_pool(name: str, pool: Tensor, HV: int, K: int, V: int) -> None:
    check_rank(name, pool, "P, HV, K, V")
    check_shape(name, pool, "P, HV, K, V", (pool.shape[0], HV, K, V))
    check_no_overlap(name, pool)
    check_dtype(name, pool)


def _check_gates(update: Update, B: int, T: int, HV: int, K: int) -> None:
    for name, gate in (("a", update.a), ("b", update.b)):
        if gate.dim() == 2:
            check_shape(name, gate, "B * T, HV", (B * T, HV))
        elif name == "a" and gate.dim() == 4:
            check_shape(name, gate, "B, T, HV, K", (B, T, HV, K))
        else:
            check_shape(name, gate, "B, T, HV", (B, T, HV))
        check_dtype(name, gate)
    if (update.A_log is None) != (update.dt_bias is None):
        raise ValueError(
            "A_log and dt_bias must both be tensors, or both None for finished gates, got None "
            f"for {'A_log' if update.A_log is None else 'dt_bias'}"
        )
    channels = K if update.a.dim() == 4 else None
    check_raw_gate(update.A_log, update.dt_bias, update.lower_bound, HV, channels)
    has_softplus = update.A_log is not None and update.lower_bound is None
    for name in ("softplus_beta", "softplus_threshold"):
        check_finite(name, value := getattr(update, name))
        if not has_softplus and value != Update._field_defaults[name]:
            raise ValueError(f"{name} needs a softplus: A_log and no lower_bound, got {value}")
    if update.softplus_beta <= 0:
        raise ValueError(f"softplus_beta must be positive, got {update.softplus_beta}")


def _check_update(update: Update) -> None:
    q, k, v, indices = update.q, update.k, update.v, update.indices
    check_rank("q", q, "B, T, H, K")
    check_rank("v", v, "B, T, HV, V")
    check_rank("indices", indices, "N")
    B, T = q.shape[:2]
    H, K, HV, V = (int(size) for size in (*q.shape[2:], *v.shape[2:]))
    check_head_dim("q", K)
    check_head_dim("v", V)
    check_shape("k", k, "B, T, H, K", (B, T, H, K))
    check_shape("v", v, "B, T, HV, V", (B, T, HV, V))
    check_head_groups(H, HV)
    _check_gates(update, B, T, HV, K)
    _check_pool("pool", update.pool, HV, K, V)
    _check_sequence_count(update)

    check_dtype("q", q)
    check_same_dtype("k", k, "q", q)
    check_same_dtype("v", v, "q", q)
    check_dtype("indices", indices, INDEX_DTYPES)
    check_same_device("q", q, **update._asdict())
    check_finite("scale", update.scale)
    check_finite("beta_scale", update.beta_scale)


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
