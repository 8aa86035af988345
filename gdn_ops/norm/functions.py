"""The public functions of the norms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gdn_ops.norm.ops  # noqa: F401
from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import check_optional_tensors, check_out_dtype, check_tensors
from gdn_ops.norm.formula import Inputs
from gdn_ops.norm.layer_ops import DIFFERENTIABLE


def l2norm(
    x: Tensor, *, eps: float = 1e-6, out_dtype: torch.dtype | None = None, backend: Backend = "auto"
) -> Tensor:
    """Scale each row to unit length: `x / sqrt(sum(x * x) + eps)`, in fp32, rounded once.

    Args:
        x: `[..., D]`, bf16, fp16 or fp32, with D from 1 to 262,144.
        eps: added inside the root, so a zero row gives zeros. `F.normalize` clamps instead.
        out_dtype: of the result; by default that of `x`.
        backend: "auto", "triton" or "reference".

    Returns:
        A new contiguous tensor with the shape of `x`.
    """
    check_tensors(x=x)
    check_out_dtype("out_dtype", out_dtype)
    return torch.ops.gdn.l2norm.default(x, eps, out_dtype, backend)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    backend: Backend = "auto",
) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight * activation(gate)`, in fp32, rounded once.

    Args:
        x: `[..., D]`, bf16, fp16 or fp32, with D from 1 to 262,144. The mean is over D.
        gate: the shape of `x`, in any of those dtypes.
        weight: `[D]`, of any float dtype.
        eps: added inside the root.
        activation: "silu" or "sigmoid".
        backend: "auto", "triton" or "reference".

    Returns:
        A new contiguous tensor with the shape and dtype of `x`.
    """
    check_tensors(x=x, gate=gate)
    check_optional_tensors(weight=weight)
    return torch.ops.gdn.gated_rms_norm.default(x, gate, weight, eps, activation, backend)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    rowscale: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    zero_centered_weight: bool = False,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> Any:
    """LayerNorm over the last dimension, fused with what precedes it. In fp32, rounded once:

        s  = dropout(x * rowscale) + dropout(x1) + residual
        n  = (s - mean(s)) / sqrt(var(s) + eps)
        y  = n * weight + bias
        y1 = n * weight1 + bias1

    Args:
        x: `[..., D]`, bf16, fp16 or fp32, with D from 1 to 262,144.
        weight, bias: `[D]`, of any float dtype.
        residual, x1: the shape of `x`, each bf16, fp16 or fp32.
        weight1, bias1: `[D]`. With `weight1` there is a second output.
        rowscale: one factor for each row of `x`, such as `[...]`.
        eps: added inside the root.
        dropout_p: applies whenever it is above 0, with masks drawn from torch's generator.
        zero_centered_weight: add 1 to both weights, in fp32.
        prenorm: return `s` even without `residual`.
        residual_in_fp32: return `s` in fp32, not in the dtype of `residual` or else `x`.
        return_dropout_mask: also return the masks of `x` and `x1`; True means kept.
        out_dtype: of `y` and `y1`; by default that of `x`.
        backend: "auto", "triton" or "reference".

    Returns:
        `y` alone, or a tuple: `y`; `y1` if `weight1` is given; `s` if `prenorm` is set or
        `residual` is given; both masks if `return_dropout_mask` is set, an unused one as None.
    """
    return _fused_norm(
        torch.ops.gdn.layer_norm.default,
        Inputs(x, x1, residual, None, weight, bias, weight1, bias1, rowscale),
        _Options(
            eps,
            dropout_p,
            zero_centered_weight,
            prenorm,
            residual_in_fp32,
            return_dropout_mask,
            out_dtype,
        ),
        backend,
    )


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    rowscale: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    zero_centered_weight: bool = False,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> Any:
    """As `layer_norm`, with `n = s / sqrt(mean(s * s) + eps)`."""
    return _fused_norm(
        torch.ops.gdn.rms_norm.default,
        Inputs(x, x1, residual, None, weight, bias, weight1, bias1, rowscale),
        _Options(
            eps,
            dropout_p,
            zero_centered_weight,
            prenorm,
            residual_in_fp32,
            return_dropout_mask,
            out_dtype,
        ),
        backend,
    )


class _Options(NamedTuple):
    """In the order of the ops' schema."""

    eps: float
    dropout_p: float
    zero_centered_weight: bool
    prenorm: bool
    residual_in_fp32: bool
    return_dropout_mask: bool
    out_dtype: torch.dtype | None


def _fused_norm(op: Callable[..., Any], inputs: Inputs, options: _Options, backend: str) -> Any:
    check_tensors(x=inputs.x)
    tensors = {name: getattr(inputs, name) for name in DIFFERENTIABLE}
    check_optional_tensors(**tensors)
    check_out_dtype("out_dtype", options.out_dtype)
    seed = None
    if options.dropout_p > 0:
        # Drawn outside the op, where compilers, CUDA graphs and checkpointing see a random draw.
        seed = torch.randint(2**62, (1,), device=inputs.x.device)
    y, y1, summed, kept, kept1 = op(*tensors.values(), seed, *options, backend)
    results = [y]
    if inputs.weight1 is not None:
        results.append(y1)
    if options.prenorm or inputs.residual is not None:
        results.append(summed)
    if options.return_dropout_mask:
        results.append(None if seed is None else kept)
        results.append(None if seed is None or inputs.x1 is None else kept1)
    return y if len(results) == 1 else tuple(results)
