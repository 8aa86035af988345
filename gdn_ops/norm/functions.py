"""The public functions of the norms."""

from typing import Any

import torch
from torch import Tensor

from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import check_tensors
from gdn_ops._runtime.ops import Op
from gdn_ops.norm.arguments import FusedNorm, GatedNorm, L2Norm
from gdn_ops.norm.ops import gated_norm_op, l2norm_op, layer_norm_op, rms_norm_op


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
    return l2norm_op(L2Norm(x, eps, out_dtype, backend))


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
    return gated_norm_op(GatedNorm(x, gate, weight, eps, activation, backend))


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
    inputs = (x, weight, bias, residual, x1, weight1, bias1, rowscale, None, eps, dropout_p)
    flags = (zero_centered_weight, prenorm, residual_in_fp32, return_dropout_mask)
    return _fused_norm(layer_norm_op, FusedNorm(*inputs, *flags, out_dtype, backend, kind="layer"))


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
    inputs = (x, weight, bias, residual, x1, weight1, bias1, rowscale, None, eps, dropout_p)
    flags = (zero_centered_weight, prenorm, residual_in_fp32, return_dropout_mask)
    return _fused_norm(rms_norm_op, FusedNorm(*inputs, *flags, out_dtype, backend, kind="rms"))


def _fused_norm(op: Op[FusedNorm], call: FusedNorm) -> Any:
    if call.dropout_p > 0:
        check_tensors(x=call.x)
        # Drawn outside the op, where compilers, CUDA graphs and checkpointing see a random draw.
        call = call._replace(seed=torch.randint(2**62, (1,), device=call.x.device))
    y, y1, summed, kept, kept1 = op(call)
    results = [y]
    if call.weight1 is not None:
        results.append(y1)
    if call.prenorm or call.residual is not None:
        results.append(summed)
    if call.return_dropout_mask:
        results.append(None if call.seed is None else kept)
        results.append(None if call.seed is None or call.x1 is None else kept1)
    return y if len(results) == 1 else tuple(results)
