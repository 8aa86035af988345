"""The arguments of the layer's core, and their checks.

Its stages check too, but by their own names, and only once the stages before them have run.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    MAX_HEAD_DIM,
    check_choice,
    check_cu_seqlens,
    check_dtype,
    check_finite,
    check_head_dim,
    check_rank,
    check_same_device,
    check_shape,
    show_shape,
)
from gdn_ops.conv.arguments import WIDTHS
from gdn_ops.delta_rule.arguments import check_raw_gate
from gdn_ops.norm.arguments import ACTIVATIONS, PARAMETER_DTYPES


class Heads(NamedTuple):
    H: int
    HV: int
    K: int
    V: int

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of q, k and v, each `[..., heads, dim]`."""
        H, HV, K, V = self
        # The backward of a split is one concatenation; each slice's would fill a whole tensor.
        q, k, v = qkv.split_with_sizes([H * K, H * K, HV * V], -1)
        unflatten = torch.unflatten  # the method of that name, like `split`, is slow Python
        return unflatten(q, -1, (H, K)), unflatten(k, -1, (H, K)), unflatten(v, -1, (HV, V))


class Core(NamedTuple):
    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    conv_weight: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    num_key_heads: int
    conv_bias: Tensor | None = None
    initial_conv_state: Tensor | None = None
    initial_state: Tensor | None = None
    cu_seqlens: Tensor | None = None
    scale: float | None = None
    beta_scale: float = 1.0
    norm_eps: float = 1e-6
    gate_activation: str = "silu"
    output_final_state: bool = False
    backend: Backend = "auto"
    batch_invariant: bool = False
    lower_bound: float | None = None

    def check(self) -> Heads:
        heads = self._check_heads()
        batch, tokens, channels = self.qkv.shape
        check_shape("z", self.z, "B, T, HV * V", (batch, tokens, heads.HV * heads.V))
        gate_channels = heads.K if self.a.dim() == 4 else None
        if gate_channels is None:
            check_shape("a", self.a, "B, T, HV", (batch, tokens, heads.HV))
        else:
            check_shape("a", self.a, "B, T, HV, K", (batch, tokens, heads.HV, heads.K))
        check_shape("b", self.b, "B, T, HV", (batch, tokens, heads.HV))
        check_raw_gate(self.A_log, self.dt_bias, self.lower_bound, heads.HV, gate_channels)
        sequences = check_cu_seqlens(self.cu_seqlens, batch)
        self._check_conv(sequences, channels)
        if self.initial_state is not None:
            state_shape = (sequences, heads.HV, heads.K, heads.V)
            check_shape("initial_state", self.initial_state, "N, HV, K, V", state_shape)

        for name, tensor in self._asdict().items():
            if isinstance(tensor, Tensor) and name != "cu_seqlens":
                takes_fp64 = name in ("norm_weight", "initial_state")
                check_dtype(name, tensor, PARAMETER_DTYPES if takes_fp64 else FLOAT_DTYPES)
        check_same_device("qkv", self.qkv, **self._asdict())
        check_finite("scale", self.scale)
        check_finite("beta_scale", self.beta_scale)
        check_finite("norm_eps", self.norm_eps, at_least=0)
        check_choice("gate_activation", self.gate_activation, ACTIVATIONS)
        return heads

    def _check_heads(self) -> Heads:
        check_rank("qkv", self.qkv, "B, T, C")
        check_rank("A_log", self.A_log, "HV")
        check_rank("norm_weight", self.norm_weight, "V")
        H, HV, V = self.num_key_heads, int(self.A_log.shape[0]), int(self.norm_weight.shape[0])
        check_head_dim("norm_weight", V)
        if HV == 0:
            raise ValueError("A_log must have shape [HV] with at least one value head, got [0]")
        if H < 1 or HV % H:
            raise ValueError(
                f"num_key_heads must be a positive divisor of the {HV} heads of A_log, got {H}"
            )
        K, rest = divmod(int(self.qkv.shape[2]) - HV * V, 2 * H)
        if rest or K % 16 or not 16 <= K <= MAX_HEAD_DIM:
            raise ValueError(
                f"qkv must have shape [B, T, 2 * H * K + HV * V] with H = {H} (num_key_heads), "
                f"HV = {HV} (A_log), V = {V} (norm_weight) and K a multiple of 16 from 16 to "
                f"{MAX_HEAD_DIM}, got {show_shape(self.qkv.shape)}"
            )
        return Heads(H, HV, K, V)

    def _check_conv(self, sequences: int, channels: int) -> None:
        weight, state = self.conv_weight, self.initial_conv_state
        if weight.dim() != 2 or weight.shape[0] != channels or int(weight.shape[1]) not in WIDTHS:
            raise ValueError(
                f"conv_weight must have shape [C, W] with the C = {int(channels)} of qkv and W "
                f"from {WIDTHS[0]} to {WIDTHS[-1]}, got {show_shape(weight.shape)}"
            )
        if self.conv_bias is not None:
            check_shape("conv_bias", self.conv_bias, "C", (channels,))
        if state is not None:
            width = int(weight.shape[1])
            columns = width if state.dim() == 3 and int(state.shape[2]) == width else width - 1
            shape = (sequences, channels, columns)
            check_shape("initial_conv_state", state, "N, C, W - 1 or W", shape)
