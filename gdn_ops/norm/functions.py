"""The public functions of the norms."""

import torch
from torch import Tensor

import gdn_ops.norm.ops  # noqa: F401
from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import check_optional_tensors, check_tensors
from gdn_ops.norm.execute import check_out_dtype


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
