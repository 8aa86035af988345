"""The arguments of the functional delta rule ops, and their checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    check_cu_seqlens,
    check_dtype,
    check_finite,
    check_head_dim,
    check_head_groups,
    check_optional_tensors,
    check_rank,
    check_same_device,
    check_same_dtype,
    check_shape,
    check_tensors,
)

DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "initial_state", "A_log", "dt_bias")
SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float? scale, Tensor? initial_state, "
    "Tensor? cu_seqlens, Tensor? A_log, Tensor? dt_bias, bool output_final_state, bool l2norm_qk, "
    "bool sigmoid_beta, float beta_scale"
)


class DeltaRule(NamedTuple):
    """In the order of the ops' schemas, less the final `backend`."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    scale: float | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    output_final_state: bool
    l2norm_qk: bool
    sigmoid_beta: bool
    beta_scale: float

    @property
    def query_scale(self) -> float:
        return int(self.k.shape[-1]) ** -0.5 if self.scale is None else self.scale

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        batch, _, value_heads, value_dim = self.v.shape
        sequences = batch if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        return sequences, value_heads, self.k.shape[-1], value_dim

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        """Uninitialised: the output, and the final state or an empty stand-in."""
        state_shape = self.state_shape if self.output_final_state else (0,)
        return self.v.new_empty(self.v.shape), self.v.new_empty(state_shape, dtype=torch.float32)

    def new_gradients(self) -> list[Tensor]:
        """Uninitialised, for the arguments in DIFFERENTIABLE; an absent one's is empty."""
        arguments = (getattr(self, name) for name in DIFFERENTIABLE)
        return [self.v.new_empty(0) if x is None else x.new_empty(x.shape) for x in arguments]

    def check_types(self) -> None:
        check_tensors(q=self.q, k=self.k, v=self.v, g=self.g, beta=self.beta)
        check_optional_tensors(
            initial_state=self.initial_state,
            cu_seqlens=self.cu_seqlens,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
        )

    def check(self) -> None:
        q, k, v, g, beta, scale, initial_state, cu_seqlens, A_log, dt_bias = self[:10]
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
        for name, gate in (("g", g), ("beta", beta)):
            check_shape(name, gate, "B, T, HV", (batch, tokens, value_heads))
            check_dtype(name, gate)
        check_cu_seqlens(cu_seqlens, batch)
        if initial_state is not None:
            check_shape("initial_state", initial_state, "N, HV, K, V", self.state_shape)
            check_dtype("initial_state", initial_state, (*FLOAT_DTYPES, torch.float64))
        if dt_bias is not None and A_log is None:
            raise ValueError("dt_bias is part of the in-kernel gate and needs A_log, got None")
        for name, parameter in (("A_log", A_log), ("dt_bias", dt_bias)):
            if parameter is not None:
                check_shape(name, parameter, "HV", (value_heads,))
                check_dtype(name, parameter)
        if scale is not None:
            check_finite("scale", scale)
        check_finite("beta_scale", self.beta_scale)
        check_same_device(
            "q",
            q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            initial_state=initial_state,
            cu_seqlens=cu_seqlens,
            A_log=A_log,
            dt_bias=dt_bias,
        )
