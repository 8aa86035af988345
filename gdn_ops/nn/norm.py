"""The norms as modules. Each normalises the last dimension."""

import torch
from torch import Tensor, nn

from gdn_ops._runtime.backend import BACKENDS, Backend
from gdn_ops._runtime.checks import check_choice, check_finite
from gdn_ops.norm import gated_rms_norm, l2norm
from gdn_ops.norm.execute import ACTIVATIONS, MAX_WIDTH, check_out_dtype

__all__ = ["GatedRMSNorm", "L2Norm"]


def _check_options(eps: float, backend: str) -> None:
    check_finite("eps", eps, at_least=0)
    check_choice("backend", backend, BACKENDS)


def _new_parameter(
    hidden_size: int, device: torch.device | str | None, dtype: torch.dtype | None
) -> nn.Parameter:
    if not isinstance(hidden_size, int):
        raise TypeError(f"hidden_size must be an int, got {type(hidden_size).__name__}")
    if not 1 <= hidden_size <= MAX_WIDTH:
        raise ValueError(f"hidden_size must be from 1 to {MAX_WIDTH}, got {hidden_size}")
    return nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))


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
        self.weight = _new_parameter(hidden_size, device, dtype)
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
