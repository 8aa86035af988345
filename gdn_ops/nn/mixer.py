"""What the delta-rule layers share: their parameters, their stages and `forward`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gdn_ops._pools.indices import check_packing
from gdn_ops._runtime.backend import BACKENDS, Backend
from gdn_ops._runtime.checks import check_choice, check_finite, check_head_dim
from gdn_ops.conv import causal_conv1d
from gdn_ops.conv.arguments import WIDTHS
from gdn_ops.core import gated_delta_core
from gdn_ops.core.arguments import Heads
from gdn_ops.delta_rule import chunk_gated_delta_rule
from gdn_ops.nn.arguments import check_flags, check_multiple, check_positive, check_sequences
from gdn_ops.nn.norm import GatedRMSNorm
from gdn_ops.nn.unfused import convolve_with, is_plain


class Mixer(nn.Module):
    """Four projections, the conv, the delta rule, the gated norm and the output's projection."""

    _has_channel_gates = False  # or else a decay for each head
    lower_bound: float | None = None

    def __init__(
        self,
        hidden_size: int,
        heads: Heads,
        *,
        conv_width: int,
        norm_eps: float,
        gate_activation: str,
        beta_scale: float,
        backend: Backend,
        batch_invariant: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        gate_rank: int | None = None,
        lower_bound: float | None = None,
    ) -> None:
        super().__init__()
        num_key_heads, num_value_heads, key_head_dim, value_head_dim = heads
        check_positive(
            hidden_size=hidden_size,
            num_key_heads=num_key_heads,
            num_value_heads=num_value_heads,
            key_head_dim=key_head_dim,
            value_head_dim=value_head_dim,
            conv_width=conv_width,
        )
        check_head_dim("key_head_dim", key_head_dim)
        check_head_dim("value_head_dim", value_head_dim)
        check_choice("conv_width", conv_width, WIDTHS)
        check_multiple("num_value_heads", num_value_heads, "num_key_heads", num_key_heads)
        check_choice("gate_activation", gate_activation, ("silu", "sigmoid"))
        check_finite("norm_eps", norm_eps, at_least=0)
        if not 0 < beta_scale <= 2:
            raise ValueError(f"beta_scale must be above 0 and at most 2, got {beta_scale}")
        check_flags(batch_invariant=batch_invariant)
        if gate_rank is not None:
            check_positive(gate_rank=gate_rank)
        if lower_bound is not None and not -math.inf < lower_bound < 0:
            raise ValueError(f"lower_bound must be finite and negative, got {lower_bound}")
        self.lower_bound = lower_bound
        self.hidden_size, self.conv_width, self.beta_scale = hidden_size, conv_width, beta_scale
        self.num_key_heads, self.num_value_heads = num_key_heads, num_value_heads
        self.key_head_dim, self.value_head_dim = key_head_dim, value_head_dim
        value_width = num_value_heads * value_head_dim
        self.conv_channels = channels = 2 * num_key_heads * key_head_dim + value_width
        decays = num_value_heads * (key_head_dim if self._has_channel_gates else 1)

        def linear(inputs: int, outputs: int) -> nn.Module:
            return nn.Linear(inputs, outputs, bias=False, device=device, dtype=dtype)

        def gate(outputs: int) -> nn.Module:
            if gate_rank is None:
                return linear(hidden_size, outputs)
            return nn.Sequential(linear(hidden_size, gate_rank), linear(gate_rank, outputs))

        self.in_proj_qkv = linear(hidden_size, channels)
        self.in_proj_z = gate(value_width)
        self.in_proj_b = linear(hidden_size, num_value_heads)
        self.in_proj_a = gate(decays)
        self.conv1d = nn.Conv1d(
            channels, channels, conv_width, groups=channels, bias=False, device=device, dtype=dtype
        )
        self.A_log = nn.Parameter(torch.empty(num_value_heads, device=device, dtype=dtype))
        self.dt_bias = nn.Parameter(torch.empty(decays, device=device, dtype=dtype))
        self.norm = GatedRMSNorm(
            value_head_dim, eps=norm_eps, activation=gate_activation, device=device, dtype=dtype
        )
        self.out_proj = linear(value_width, hidden_size)
        self.backend, self.batch_invariant = backend, batch_invariant
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw `A_log` and `dt_bias` as Mamba-2 does: memories of about 1 to 1000 tokens.

        A bounded gate starts with `A_log` at 0, as in GLM: a higher rate would saturate it.
        Submodules reset their own parameters.
        """
        draw = torch.empty_like(self.A_log, dtype=torch.float32)
        self.A_log.copy_(draw.uniform_(1, 16).log())
        if self.lower_bound is not None:
            self.A_log.zero_()
        draw = torch.empty_like(self.dt_bias, dtype=torch.float32)
        step = draw.uniform_(math.log(1e-3), math.log(1e-1)).exp()
        self.dt_bias.copy_(step.expm1().log())  # the inverse of softplus

    @property
    def backend(self) -> Backend:
        return self._backend

    @backend.setter
    def backend(self, backend: Backend) -> None:
        check_choice("backend", backend, BACKENDS)
        self._backend = backend
        self._portable_backend: Backend = "triton" if backend == "cute" else backend
        self.norm.backend = self._portable_backend

    def extra_repr(self) -> str:
        return (
            f"key_heads={self.num_key_heads}x{self.key_head_dim}, "
            f"value_heads={self.num_value_heads}x{self.value_head_dim}, "
            f"beta_scale={self.beta_scale}, backend={self.backend!r}, "
            f"batch_invariant={self.batch_invariant}"
        )

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        """Map whole sequences `[B, T, E]` to `[B, T, E]`, each from a zero state.

        With `cu_seqlens` (`[N + 1]`), B is 1 and holds N packed sequences.
        """
        check_sequences(x, cu_seqlens, self.hidden_size, self.A_log)
        if not self._can_fuse():
            return self._forward_in_stages(x, cu_seqlens)
        norm = self.norm
        y, _, _ = gated_delta_core(
            *self._project(x),
            *self._head_parameters(),
            self._norm_weight(),
            self._heads().H,
            conv_bias=self._conv_bias(),
            cu_seqlens=cu_seqlens,
            beta_scale=self.beta_scale,
            norm_eps=norm.variance_epsilon,
            gate_activation=norm.activation,
            backend=self._rule_backend(x),
            batch_invariant=self.batch_invariant,
            lower_bound=self.lower_bound,
        )
        return self.out_proj(y)

    def _forward_in_stages(self, x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        qkv, z, a, b = self._project(x)
        if self._has_plain_conv():
            conv = (self._head_parameters()[0], self._conv_bias())
            qkv, _ = causal_conv1d(
                qkv, *conv, cu_seqlens=cu_seqlens, backend=self._portable_backend
            )
        else:
            check_packing(cu_seqlens, x, self.backend)
            qkv = F.silu(convolve_with(self.conv1d, qkv, None, cu_seqlens))
        o, _ = chunk_gated_delta_rule(
            **self._rule_arguments(qkv, a, b),
            cu_seqlens=cu_seqlens,
            backend=self._rule_backend(x),
            batch_invariant=self.batch_invariant,
            lower_bound=self.lower_bound,
        )
        return self._gate_and_project(o, z)

    def _rule_backend(self, x: Tensor) -> Backend:
        """A "cute" layer may have sizes that the Hopper kernels do not take."""
        return "auto" if self.backend == "cute" and x.is_cuda else self._portable_backend

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x)

    def _rule_arguments(self, qkv: Tensor, a: Tensor, b: Tensor) -> dict[str, Any]:
        """For the functional delta rule ops."""
        (q, k, v), (_, A_log, dt_bias) = self._heads().split(qkv), self._head_parameters()
        gates = {"g": a, "beta": b, "A_log": A_log, "dt_bias": dt_bias}
        options = {"l2norm_qk": True, "sigmoid_beta": True, "beta_scale": self.beta_scale}
        return {"q": q, "k": k, "v": v, **gates, **options}

    def _like_tokens(self) -> Tensor:
        """A parameter with the dtype of the layer's input."""
        return self.conv1d.weight

    def _has_plain_conv(self) -> bool:
        return is_plain(self.conv1d, nn.Conv1d.forward)

    def _can_fuse(self) -> bool:
        return self._has_plain_conv() and is_plain(self.norm, GatedRMSNorm.forward)

    # Under `HeadParallel`, the methods below cover one rank's heads.

    def _heads(self) -> Heads:
        H, HV = self.num_key_heads, self.num_value_heads
        return Heads(H, HV, self.key_head_dim, self.value_head_dim)

    def _head_parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        """The conv's weight as `[C, W]`, `A_log` and `dt_bias`."""
        return self.conv1d.weight.squeeze(1), self.A_log, self.dt_bias

    def _conv_bias(self) -> Tensor | None:
        return self.conv1d.bias

    def _norm_weight(self) -> Tensor:
        return self.norm.weight

    def _gate_and_project(self, o: Tensor, z: Tensor) -> Tensor:
        y = self.norm(o, torch.unflatten(z, -1, o.shape[-2:])).flatten(-2)
        return self.out_proj(y if y.dtype == z.dtype else y.to(z.dtype))
