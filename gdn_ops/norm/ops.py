"""`gdn::l2norm` and `gdn::gated_rms_norm`, with their backward ops."""

from typing import Any

import torch
from torch import Tensor
from torch.library import triton_op

from gdn_ops._runtime.checks import check_out_dtype
from gdn_ops.norm.execute import check_inputs, or_empty, run_backward, run_forward
from gdn_ops.norm.formula import Formula, InputGradients, Inputs, OutputGradients, Outputs, Saved


@triton_op("gdn::l2norm", mutates_args=())
def l2norm(
    x: Tensor, eps: float = 1e-6, out_dtype: torch.dtype | None = None, backend: str = "auto"
) -> Tensor:
    formula, inputs = Formula("l2", eps), Inputs(x)
    check_inputs(formula, inputs)
    check_out_dtype("out_dtype", out_dtype)
    y = x.new_empty(x.shape, dtype=out_dtype)
    run_forward(formula, inputs, Outputs(y), backend)
    return y


@triton_op("gdn::_l2norm_backward", mutates_args=())
def l2norm_backward(dy: Tensor, x: Tensor, eps: float, backend: str) -> Tensor:
    dx = x.new_empty(x.shape)
    run_backward(Formula("l2", eps), Saved(x), OutputGradients(dy), InputGradients(dx), backend)
    return dx


def _save_l2norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.eps, _, ctx.backend = inputs
    ctx.save_for_backward(x)


def _differentiate_l2norm(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return l2norm_backward(dy, *ctx.saved_tensors, ctx.eps, ctx.backend), None, None, None


l2norm.register_autograd(_differentiate_l2norm, setup_context=_save_l2norm)


@triton_op("gdn::gated_rms_norm", mutates_args=())
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    activation: str = "silu",
    backend: str = "auto",
) -> Tensor:
    formula, inputs = Formula("rms", eps, activation), Inputs(x, gate=gate, weight=weight)
    check_inputs(formula, inputs)
    y = x.new_empty(x.shape)
    run_forward(formula, inputs, Outputs(y), backend)
    return y


@triton_op("gdn::_gated_rms_norm_backward", mutates_args=())
def gated_rms_norm_backward(
    dy: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    activation: str,
    weight_needs_grad: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dgate = x.new_empty(x.shape), gate.new_empty(gate.shape)
    dweight = weight.new_empty(weight.shape) if weight is not None and weight_needs_grad else None
    run_backward(
        Formula("rms", eps, activation),
        Saved(x, gate=gate, weight=weight),
        OutputGradients(dy),
        InputGradients(dx, gate=dgate, weight=dweight),
        backend,
    )
    return dx, dgate, or_empty(dweight, x)


def _save_gated(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, gate, weight, ctx.eps, ctx.activation, ctx.backend = inputs
    ctx.weight_needs_grad = weight is not None and weight.requires_grad
    ctx.save_for_backward(x, gate, weight)


def _differentiate_gated(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx, dgate, dweight = gated_rms_norm_backward(
        dy, *ctx.saved_tensors, ctx.eps, ctx.activation, ctx.weight_needs_grad, ctx.backend
    )
    return dx, dgate, dweight if ctx.weight_needs_grad else None, None, None, None


gated_rms_norm.register_autograd(_differentiate_gated, setup_context=_save_gated)
