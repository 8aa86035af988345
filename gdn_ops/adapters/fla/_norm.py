"""The norms of `fla.modules` that lie before and after the delta rule."""

import torch
from torch import Tensor, nn

import gdn_ops
from gdn_ops._runtime.checks import (
    check_choice,
    check_optional_tensors,
    check_shape,
    check_tensors,
    show_shape,
)
from gdn_ops.adapters.fla._keywords import refuse

__all__ = ["FusedRMSNormGated", "l2norm"]


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """`gdn_ops.l2norm` under fla's names."""
    return gdn_ops.l2norm(x, eps=eps, out_dtype=output_dtype)


class FusedRMSNormGated(nn.Module):
    """`gdn_ops.gated_rms_norm` with fla's parameters, and its `eps` of 1e-5."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, ("swish", "silu", "sigmoid"))
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine
        self.eps, self.activation = eps, activation
        ones = torch.ones(hidden_size, device=device, dtype=dtype)
        self.weight = nn.Parameter(ones) if elementwise_affine else None
        self.bias = None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_size}, elementwise_affine={self.elementwise_affine}, eps={self.eps}, "
            f"activation={self.activation}"
        )

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Normalise `s = x + residual` and gate it by g, which has as many rows in any shape.

        With `prenorm` it also returns s, in the dtype of `residual`. Without a `residual` that is
        fp32 if `residual_in_fp32`, and else the dtype of x.
        """
        refuse(bias=self.bias is not None)
        check_tensors(x=x, g=g)
        check_optional_tensors(residual=residual)
        check_shape("x", x, "..., D", (*x.shape[:-1], self.hidden_size))
        if g.shape[-1:] != x.shape[-1:] or g.numel() != x.numel():
            raise ValueError(
                f"g must have the rows of x, {show_shape(x.shape)}, got {show_shape(g.shape)}"
            )
        summed, sum_dtype = x, torch.float32 if residual_in_fp32 else x.dtype
        if residual is not None:
            check_shape("residual", residual, "..., D", x.shape)
            summed, sum_dtype = x.float() + residual, residual.dtype
        activation = "silu" if self.activation == "swish" else self.activation
        y = gdn_ops.gated_rms_norm(
            summed, g.reshape(x.shape), self.weight, eps=self.eps, activation=activation
        ).to(x.dtype)
        return (y, summed.to(sum_dtype)) if prenorm else y
