"""The arguments of the attention ops, and their checks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gdn_ops._pools.indices import check_counts, check_cu_seqlens_values
from gdn_ops._runtime import debug
from gdn_ops._runtime.autograd import new_gradients
from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import (
    INDEX_DTYPES,
    check_cu_seqlens,
    check_dtype,
    check_head_dim,
    check_rank,
    check_same_device,
    check_same_dtype,
    check_shape,
    show_shape,
)
from gdn_ops._runtime.replay import UNRECORDED, Launch

DIFFERENTIABLE = ("q", "k", "v", "gate")
INDICES = ("cu_seqlens", "cu_seqlens_k", "key_lengths", "key_starts", "page_table")


class Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None = None
    cu_seqlens: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    key_lengths: Tensor | None = None
    key_starts: Tensor | None = None
    page_table: Tensor | None = None
    scale: float | None = None
    causal: bool = False
    backend: Backend = "auto"

    @property
    def score_scale(self) -> float:
        return int(self.q.shape[-1]) ** -0.5 if self.scale is None else self.scale

    @property
    def group(self) -> int:
        """The query heads of one KV head."""
        return int(self.q.shape[2]) // int(self.k.shape[2])

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def has_cache(self) -> bool:
        return self.key_lengths is not None or self.key_starts is not None

    @property
    def key_cu_seqlens(self) -> Tensor | None:
        """None unless the keys are packed."""
        if self.cu_seqlens_k is not None or self.has_cache:
            return self.cu_seqlens_k
        return self.cu_seqlens

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def is_empty(self) -> bool:
        return self.q.numel() == 0 or self.k.numel() == 0 or self.sequences * self.capacity == 0

    def new_outputs(self, launch: Launch = UNRECORDED) -> tuple[Tensor, Tensor]:
        """Uninitialised: the output and the log-sum-exp."""
        q = self.q
        batch, tokens, heads, _ = q.shape
        return launch.empty(q, q.shape), launch.empty(q, (batch, heads, tokens), torch.float32)

    def outputs_without_keys(self) -> tuple[Tensor, Tensor]:
        output, lse = self.new_outputs()
        return output.zero_(), lse.fill_(-math.inf)

    def check(self) -> None:
        q, k, v, gate = self.q, self.k, self.v, self.gate
        check_rank("q", q, "B, T, H, D")
        check_rank("k", k, "B, S, HK, D")
        check_dtype("q", q)
        check_head_dim("q", int(q.shape[3]))
        heads, kv_heads = int(q.shape[2]), int(k.shape[2])
        if heads < 1 or kv_heads < 1 or heads % kv_heads:
            raise ValueError(
                f"q must have a positive multiple of the {kv_heads} heads of k, got {heads}"
            )
        check_cu_seqlens(self.cu_seqlens, q.shape[0])
        self._check_indices()
        self._check_key_shape()
        check_shape("v", v, "B, S, HK, D", k.shape)
        check_same_dtype("k", k, "q", q)
        check_same_dtype("v", v, "q", q)
        if gate is not None:
            check_shape("gate", gate, "B, T, H, D", q.shape)
            check_same_dtype("gate", gate, "q", q)
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be positive and finite, got {self.scale}")
        check_same_device("q", q, **self._asdict())
        given = [x for x in (getattr(self, name) for name in INDICES) if x is not None]
        if given and all(debug.is_checking(x, self.backend) for x in given):
            self._check_index_values()

    def _check_index_values(self) -> None:
        if self.cu_seqlens is not None:
            check_cu_seqlens_values(self.cu_seqlens, self.q.shape[1])
        if self.cu_seqlens_k is not None:
            check_cu_seqlens_values(self.cu_seqlens_k, self.k.shape[1], "cu_seqlens_k")
        for name in ("key_lengths", "key_starts"):
            if (counts := getattr(self, name)) is not None:
                check_counts(name, counts, 0, self.capacity)
        if (table := self.page_table) is not None and self.key_lengths is not None:
            pages, page_size = self.k.shape[:2]
            firsts = page_size * torch.arange(table.shape[1], device=table.device)
            is_wrong = (firsts < self.key_lengths[:, None]) & ((table < 0) | (table >= pages))
            for n, i in is_wrong.nonzero()[:1].tolist():
                raise ValueError(
                    f"page_table[{n}, {i}] holds keys, so it must be one of the {pages} pages of "
                    f"k, got {int(table[n, i])}"
                )

    def _check_indices(self) -> None:
        for name in INDICES:
            if (indices := getattr(self, name)) is not None:
                check_dtype(name, indices, INDEX_DTYPES)
        for name, indices in (("key_lengths", self.key_lengths), ("key_starts", self.key_starts)):
            if indices is not None:
                check_shape(name, indices, "N", (self.sequences,))
        if self.cu_seqlens_k is not None:
            if self.cu_seqlens is None:
                raise ValueError("cu_seqlens_k needs packed queries and their cu_seqlens, got None")
            if self.has_cache:
                raise ValueError(
                    "cu_seqlens_k is for packed keys, and key_lengths and key_starts for a cache; "
                    "got both kinds"
                )
            check_shape("cu_seqlens_k", self.cu_seqlens_k, "N + 1", self.cu_seqlens.shape)
        if (table := self.page_table) is not None:
            if self.key_lengths is None:
                raise ValueError("page_table needs key_lengths, got None")
            if self.key_starts is not None:
                raise ValueError("key_starts must be None with a page_table, got a tensor")
            check_rank("page_table", table, "N, pages")
            check_shape("page_table", table, "N, pages", (self.sequences, table.shape[1]))

    def _check_key_shape(self) -> None:
        q, k = self.q, self.k
        rows, tokens, heads, _ = k.shape
        if self.page_table is not None:
            check_shape("k", k, "P, page size, HK, D", (rows, tokens, heads, q.shape[3]))
        elif self.has_cache:
            check_shape("k", k, "N, S, HK, D", (self.sequences, tokens, heads, q.shape[3]))
        else:
            check_shape("k", k, "B, S, HK, D", (q.shape[0], tokens, heads, q.shape[3]))
        if self.key_cu_seqlens is not None and self.cu_seqlens_k is None and tokens != q.shape[1]:
            raise ValueError(
                f"k must have the {int(q.shape[1])} tokens of q when cu_seqlens describes both, "
                f"got {show_shape(k.shape)}; pass cu_seqlens_k or key_lengths"
            )


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor  # an empty stand-in without one


class AttentionBackward(NamedTuple):
    d_output: Tensor
    output: Tensor
    lse: Tensor
    deterministic: bool  # an argument, so that graphs and replays tell the two modes apart
    forward: Attention

    def new_gradients(self, launch: Launch = UNRECORDED) -> Gradients:
        return Gradients(*new_gradients(self.forward, DIFFERENTIABLE, launch))
