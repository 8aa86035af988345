"""The norms as modules. Each normalises the last dimension."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gdn_ops._runtime.backend import BACKENDS, Backend
from gdn_ops._runtime.checks import (
    check_choice,
    check_finite,
    check_out_dtype,
    check_tensors,
    show_shape,
)
from gdn_ops.norm import gated_rms_norm, l2norm, layer_norm, rms_norm
from gdn_ops.norm.arguments import ACTIVATIONS, MAX_WIDTH, check_dropout_p

__all__ = ["GatedRMSNorm", "L2Norm", "LayerNorm", "RMSNorm"]


def _check_options(eps: float, backend: str) -> None:
    check_finite("eps", eps, at_least=0)
    check_choice("backend", backend, BACKENDS)


def _check_hidden_size(hidden_size: int) -> None:
    if not isinstance(hidden_size, int):
        raise TypeError(f"hidden_size must be an int, got {type(hidden_size).__name__}")
    if not 1 <= hidden_size <= MAX_WIDTH:
        raise ValueError(f"hidden_size must be from 1 to {MAX_WIDTH}, got {hidden_size}")


class L2Norm(nn.Module):
    """`gdn_ops.l2norm` as a module. It has no parameters."""

    def __init__(
        self,
        eps: float = 1e-6,
        output_dtype: torch.dtype | None = None,
        *,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        _check_options(eps, backend)
        check_out_dtype("output_dtype", output_dtype)
        self.eps = eps
        self.output_dtype = output_dtype
        self.backend: Backend = backend

    def forward(self, x: Tensor) -> Tensor:
        return l2norm(x, eps=self.eps, out_dtype=self.output_dtype, backend=self.backend)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, output_dtype={self.output_dtype}"


class GatedRMSNorm(nn.Module):
    """`gdn_ops.gated_rms_norm` with a `weight` that starts at 1, under transformers' names."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        activation: str = "silu",
        *,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_options(eps, backend)
        check_choice("activation", activation, ACTIVATIONS)
        _check_hidden_size(hidden_size)
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.variance_epsilon = eps
        self.activation = activation
        self.backend: Backend = backend
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, hidden_states: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(
            hidden_states,
            gate,
            self.weight,
            eps=self.variance_epsilon,
            activation=self.activation,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.variance_epsilon}, activation={self.activation!r}"


class _FusedNorm(nn.Module):
    _function: Callable[..., Any]
    _has_bias_by_default: bool
    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        bias: bool | None = None,
        *,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_hidden_size(hidden_size)
        _check_options(eps, backend)
        check_dropout_p(dropout_p)
        self.hidden_size = hidden_size
        self.eps = eps
        self.dropout_p = dropout_p
        self.zero_centered_weight = zero_centered_weight
        self.backend: Backend = backend
        has_bias = elementwise_affine and (self._has_bias_by_default if bias is None else bias)
        for name, present in (("weight", elementwise_affine), ("bias", has_bias)):
            values = torch.empty(hidden_size, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if present else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        """Return `y`, or `(y, dropout(x) + residual)` with `residual` or `prenorm`."""
        check_tensors(x=x)
        if x.shape[-1:] != (self.hidden_size,):
            raise ValueError(
                f"x must have shape [..., {self.hidden_size}], got {show_shape(x.shape)}"
            )
        return self._function(
            x,
            self.weight,
            self.bias,
            residual=residual,
            eps=self.eps,
            dropout_p=self.dropout_p if self.training else 0.0,
            zero_centered_weight=self.zero_centered_weight,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_size}, eps={self.eps}, dropout_p={self.dropout_p}, "
            f"zero_centered_weight={self.zero_centered_weight}"
        )


class LayerNorm(_FusedNorm):
    """`gdn_ops.layer_norm` with a `weight` and, unless `bias=False`, a `bias`.

    It starts as the plain norm. Dropout applies in training mode only.
    """

    _function = staticmethod(layer_norm)
    _has_bias_by_default = True


class RMSNorm(_FusedNorm):
    """`gdn_ops.rms_norm` with a `weight` and, if `bias=True`, a `bias`.

    It starts as the plain norm. Dropout applies in training mode only. With
    `zero_centered_weight=True` it is the norm of Qwen3-Next and Qwen3.5.
    """

    _function = staticmethod(rms_norm)
    _has_bias_by_default = False
