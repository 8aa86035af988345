"""What the norm ops share: argument checks, and the choice between kernels and reference."""

import torch
from torch import Tensor

from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_dtype,
    check_finite,
    check_same_device,
    check_shape,
    show_shape,
)
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import on_device_of
from gdn_ops.norm.backward_triton import launch_backward
from gdn_ops.norm.formula import Formula, InputGradients, Inputs, OutputGradients, Outputs, Saved
from gdn_ops.norm.forward_triton import launch_forward
from gdn_ops.norm.reference import backward_reference, forward_reference

MAX_WIDTH = 262_144
ACTIVATIONS = ("silu", "sigmoid")
PARAMETER_DTYPES = (*FLOAT_DTYPES, torch.float64)


def check_dropout_p(dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")


def check_inputs(formula: Formula, inputs: Inputs) -> None:
    x = inputs.x
    check_dtype("x", x)
    if x.dim() == 0 or not 1 <= int(x.shape[-1]) <= MAX_WIDTH:
        raise ValueError(
            f"x must have shape [..., D] with D from 1 to {MAX_WIDTH}, got {show_shape(x.shape)}"
        )
    for name in ("x1", "residual", "gate"):
        if (tensor := getattr(inputs, name)) is not None:
            check_dtype(name, tensor)
            check_shape(name, tensor, "..., D", x.shape)
    for name in ("weight", "bias", "weight1", "bias1"):
        if (tensor := getattr(inputs, name)) is not None:
            check_dtype(name, tensor, PARAMETER_DTYPES)
            check_shape(name, tensor, "D", x.shape[-1:])
    if inputs.bias1 is not None and inputs.weight1 is None:
        raise ValueError("bias1 needs weight1, got weight1=None")
    if inputs.rowscale is not None:
        _check_rowscale(inputs.rowscale, x)
    check_finite("eps", formula.eps, at_least=0)
    check_choice("activation", formula.activation, ACTIVATIONS)
    _check_dropout(formula.dropout_p, inputs.seed)
    check_same_device("x", x, **inputs._asdict())


def _check_rowscale(rowscale: Tensor, x: Tensor) -> None:
    check_dtype("rowscale", rowscale, PARAMETER_DTYPES)
    if rowscale.numel() * x.shape[-1] != x.numel():
        raise ValueError(
            f"rowscale must have one element for each row of x, {show_shape(x.shape[:-1])}, "
            f"got shape {show_shape(rowscale.shape)}"
        )


def _check_dropout(dropout_p: float, seed: Tensor | None) -> None:
    check_dropout_p(dropout_p)
    if seed is None:
        if dropout_p > 0:
            raise ValueError(f"dropout_p={dropout_p} needs seed, an int64 tensor of shape [1]")
    elif dropout_p == 0:
        raise ValueError("seed needs dropout_p above 0, got dropout_p=0")
    else:
        check_dtype("seed", seed, (torch.int64,))
        check_shape("seed", seed, "1", (1,))


def run_forward(formula: Formula, inputs: Inputs, outputs: Outputs, backend: str) -> None:
    if choose_backend(backend, inputs.x.device) == "reference":
        forward_reference(formula, inputs, outputs)
    else:
        with on_device_of(inputs.x):
            launch_forward(formula, inputs, outputs)


def run_backward(
    formula: Formula,
    saved: Saved,
    incoming: OutputGradients,
    gradients: InputGradients,
    backend: str,
) -> None:
    device = incoming.y.device
    if choose_backend(backend, device) == "reference":
        backward_reference(formula, saved, incoming, gradients)
    else:
        with on_device_of(incoming.y):
            launch_backward(formula, saved, incoming, gradients, gpu_of(device))


def or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """A schema has no optional results."""
    return like.new_empty(0) if tensor is None else tensor
