"""SGLang's norms, with their signatures."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import gdn_ops
from gdn_ops._runtime.checks import (
    check_dtype,
    check_no_overlap,
    check_optional_tensors,
    check_out_dtype,
    check_rank,
    check_same_device,
    check_shape,
    check_tensors,
)

__all__ = [
    "L2Norm",
    "l2_norm",
    "l2norm",
    "l2norm_fwd",
    "layer_norm_fn",
    "norm_infer",
    "rms_norm_fn",
]


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """`gdn_ops.l2norm`. Unlike the original, it has a backward."""
    check_out_dtype("output_dtype", output_dtype)
    return gdn_ops.l2norm(x, eps=eps, out_dtype=output_dtype)


l2_norm = l2norm
l2norm_fwd = l2norm


class L2Norm(gdn_ops.nn.L2Norm):
    def __init__(self, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> None:
        super().__init__(eps, output_dtype)


def layer_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`gdn_ops.layer_norm` or `gdn_ops.rms_norm`, with the same results in the same order.

    `out` receives y and `residual_out` the sum, each in its own dtype, and they are returned in
    those places. They may be strided or alias an input. As in the original, the dtype of
    `residual` outranks `residual_in_fp32`.
    """
    check_tensors(x=x)
    _check_destinations(x, out, residual_out)
    fp32_sum = residual_in_fp32 and residual is None
    if residual_out is not None:
        # Through fp32, so that the sum is rounded only once.
        fp32_sum = residual_out.dtype != getattr(residual, "dtype", x.dtype)
    returns_sum = prenorm or residual is not None
    tensors = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "x1": x1,
        "weight1": weight1,
        "rowscale": rowscale,
    }
    if out is not None or residual_out is not None:
        tensors = _shielded(tensors, residual, bias1)

    function: Callable[..., Any] = gdn_ops.rms_norm if is_rms_norm else gdn_ops.layer_norm
    results = function(
        **tensors,
        residual=residual,
        bias1=bias1,
        eps=eps,
        dropout_p=dropout_p,
        zero_centered_weight=bool(zero_centered_weight),
        prenorm=bool(prenorm) or residual_out is not None,
        residual_in_fp32=bool(fp32_sum),
        return_dropout_mask=bool(return_dropout_mask),
        out_dtype=out_dtype if out is None else out.dtype,
    )
    results = list(results) if isinstance(results, tuple) else [results]
    if out is not None:
        results[0] = out.copy_(results[0])
    if residual_out is not None:
        place = 1 if weight1 is None else 2
        results[place] = residual_out.copy_(results[place])
        if not returns_sum:
            del results[place]
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn` with `is_rms_norm=True`."""
    return layer_norm_fn(
        x,
        weight,
        bias,
        residual,
        x1,
        weight1,
        bias1,
        eps,
        dropout_p,
        rowscale,
        prenorm,
        residual_in_fp32,
        zero_centered_weight,
        True,
        return_dropout_mask,
        out_dtype,
        out,
        residual_out,
    )


def norm_infer(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    is_rms_norm: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The plain layer or RMS norm of `x`, `[M, D]`. Returns `out` if that is given."""
    check_tensors(x=x)
    check_rank("x", x, "M, D")
    return layer_norm_fn(x, weight, bias, eps=eps, is_rms_norm=is_rms_norm, out=out)


def _check_destinations(x: Tensor, out: Tensor | None, residual_out: Tensor | None) -> None:
    destinations = {"out": out, "residual_out": residual_out}
    check_optional_tensors(**destinations)
    check_same_device("x", x, **destinations)
    for name, tensor in destinations.items():
        if tensor is not None:
            check_dtype(name, tensor)
            check_shape(name, tensor, "..., D", x.shape)
            check_no_overlap(name, tensor)
    if out is not None and out is residual_out:
        raise ValueError("residual_out must be another tensor than out, got the same one")


def _shielded(tensors: dict[str, Any], *others: Tensor | None) -> dict[str, Any]:
    """Copies of what backward will read, if there will be one: a destination may alias them."""
    given = [tensor for tensor in (*tensors.values(), *others) if isinstance(tensor, Tensor)]
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)):
        return tensors
    return {name: t.clone() if isinstance(t, Tensor) else t for name, t in tensors.items()}
