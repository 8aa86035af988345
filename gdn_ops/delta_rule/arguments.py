"""The arguments of the functional delta rule ops, and their checks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gdn_ops._pools.indices import check_packing
from gdn_ops._runtime.autograd import new_gradients
from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    check_cu_seqlens,
    check_dtype,
    check_finite,
    check_head_dim,
    check_head_groups,
    check_rank,
    check_same_device,
    check_same_dtype,
    check_shape,
)
from gdn_ops._runtime.replay import UNRECORDED, Launch

DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "initial_state", "A_log", "dt_bias")


def check_raw_gate(
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    heads: int,
    channels: int | None,
) -> None:
    """`channels` is K if each has a gate, or None for one gate to a head."""
    if A_log is None:
        for name, value in (("dt_bias", dt_bias), ("lower_bound", lower_bound)):
            if value is not None:
                raise ValueError(f"{name} is part of the in-kernel gate and needs A_log, got None")
        return
    check_shape("A_log", A_log, "HV", (heads,))
    check_dtype("A_log", A_log)
    if dt_bias is not None:
        layout = "HV" if channels is None else "HV * K"
        check_shape("dt_bias", dt_bias, layout, (heads * (channels or 1),))
        check_dtype("dt_bias", dt_bias)
    if lower_bound is not None:
        if channels is None:
            raise ValueError(
                "lower_bound needs a gate for each key channel, [B, T, HV, K], got one per head"
            )
        if not -math.inf < lower_bound < 0:
            raise ValueError(f"lower_bound must be finite and negative, got {lower_bound}")


class DeltaRule(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    scale: float | None = None
    initial_state: Tensor | None = None
    cu_seqlens: Tensor | None = None
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    output_final_state: bool = False
    l2norm_qk: bool = False
    sigmoid_beta: bool = False
    beta_scale: float = 1.0
    backend: Backend = "auto"
    batch_invariant: bool = False
    lower_bound: float | None = None

    @property
    def per_token(self) -> tuple[Tensor, ...]:
        return self.q, self.k, self.v, self.g, self.beta

    @property
    def has_channel_gates(self) -> bool:
        return self.g.dim() == self.beta.dim() + 1

    @property
    def query_scale(self) -> float:
        return int(self.k.shape[-1]) ** -0.5 if self.scale is None else self.scale

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        batch, _, value_heads, value_dim = self.v.shape
        sequences = batch if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        return sequences, value_heads, self.k.shape[-1], value_dim

    def new_outputs(self, launch: Launch = UNRECORDED) -> tuple[Tensor, Tensor]:
        """Uninitialised: the output, and the final state or an empty stand-in."""
        v, output = self.v, launch.empty(self.v, self.v.shape)
        if not self.output_final_state:
            return output, v.new_empty(0, dtype=torch.float32)
        return output, launch.empty(v, self.state_shape, torch.float32)

    def new_gradients(self, launch: Launch = UNRECORDED) -> list[Tensor]:
        return new_gradients(self, DIFFERENTIABLE, launch)

    def check(self) -> None:
        self.check_metadata()
        check_packing(self.cu_seqlens, self.q, self.backend)

    def check_metadata(self) -> None:
        q, k, v, g, beta = self.per_token
        initial_state = self.initial_state
        check_rank("q", q, "B, T, H, K")
        check_shape("k", k, "B, T, H, K", q.shape)
        check_rank("v", v, "B, T, HV, V")
        batch, tokens, key_heads, key_dim = q.shape
        _, _, value_heads, value_dim = v.shape
        check_shape("v", v, "B, T, HV, V", (batch, tokens, value_heads, value_dim))
        check_head_dim("q", int(key_dim))
        check_head_dim("v", int(value_dim))
        check_head_groups(int(key_heads), int(value_heads))
        check_dtype("q", q)
        check_same_dtype("k", k, "q", q)
        check_same_dtype("v", v, "q", q)
        if g.dim() == 4:
            check_shape("g", g, "B, T, HV, K", (batch, tokens, value_heads, key_dim))
        else:
            check_shape("g", g, "B, T, HV", (batch, tokens, value_heads))
        check_dtype("g", g)
        check_shape("beta", beta, "B, T, HV", (batch, tokens, value_heads))
        check_dtype("beta", beta)
        check_cu_seqlens(self.cu_seqlens, batch)
        if initial_state is not None:
            check_shape("initial_state", initial_state, "N, HV, K, V", self.state_shape)
            check_dtype("initial_state", initial_state, (*FLOAT_DTYPES, torch.float64))
        channels = key_dim if self.has_channel_gates else None
        check_raw_gate(self.A_log, self.dt_bias, self.lower_bound, value_heads, channels)
        check_finite("scale", self.scale)
        check_finite("beta_scale", self.beta_scale)
        check_same_device("q", q, **self._asdict())


class DeltaRuleBackward(NamedTuple):
    d_output: Tensor
    d_final: Tensor | None
    forward: DeltaRule
