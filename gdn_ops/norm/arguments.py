"""The arguments of the norm ops as cases of the one formula, and their checks."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gdn_ops._runtime.backend import Backend
from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_dtype,
    check_finite,
    check_out_dtype,
    check_same_device,
    check_shape,
    show_shape,
)
from gdn_ops._runtime.replay import UNRECORDED, Launch
from gdn_ops.norm.formula import Formula, Inputs, Outputs

MAX_WIDTH = 262_144
ACTIVATIONS = ("silu", "sigmoid")
PARAMETER_DTYPES = (*FLOAT_DTYPES, torch.float64)
# The fused norms' arguments that take gradients, in the order of their backward op's results.
DIFFERENTIABLE = ("x", "weight", "bias", "residual", "x1", "weight1", "bias1", "rowscale")
# A schema cannot hold a list of dtypes, so that op takes positions in this.
GRADIENT_DTYPES = (None, *PARAMETER_DTYPES)


class L2Norm(NamedTuple):
    x: Tensor
    eps: float = 1e-6
    out_dtype: torch.dtype | None = None
    backend: Backend = "auto"

    @property
    def formula(self) -> Formula:
        return Formula("l2", self.eps)

    def new_output(self, launch: Launch = UNRECORDED) -> Tensor:
        return launch.empty(self.x, self.x.shape, self.out_dtype)


class L2NormBackward(NamedTuple):
    dy: Tensor
    forward: L2Norm

    def new_gradient(self, launch: Launch = UNRECORDED) -> Tensor:
        return launch.empty(self.forward.x, self.forward.x.shape)


class GatedNorm(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor | None = None
    eps: float = 1e-6
    activation: str = "silu"
    backend: Backend = "auto"

    @property
    def formula(self) -> Formula:
        return Formula("rms", self.eps, self.activation)

    def new_output(self, launch: Launch = UNRECORDED) -> Tensor:
        return launch.empty(self.x, self.x.shape)


class GatedNormBackward(NamedTuple):
    dy: Tensor
    weight_needs_grad: bool
    forward: GatedNorm

    def new_gradients(self, launch: Launch = UNRECORDED) -> tuple[Tensor | None, ...]:
        call = self.forward
        inputs = (call.x, call.gate, call.weight if self.weight_needs_grad else None)
        return tuple(x if x is None else launch.empty(x, x.shape) for x in inputs)


class FusedNorm(NamedTuple):
    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    x1: Tensor | None = None
    weight1: Tensor | None = None
    bias1: Tensor | None = None
    rowscale: Tensor | None = None
    seed: Tensor | None = None
    eps: float = 1e-6
    dropout_p: float = 0.0
    zero_centered_weight: bool = False
    prenorm: bool = False
    residual_in_fp32: bool = False
    return_dropout_mask: bool = False
    out_dtype: torch.dtype | None = None
    backend: Backend = "auto"
    kind: Literal["layer", "rms"] = "rms"

    @property
    def formula(self) -> Formula:
        return Formula(self.kind, self.eps, "silu", self.dropout_p, self.zero_centered_weight)

    def new_outputs(self, launch: Launch = UNRECORDED) -> Outputs:
        x, residual = self.x, self.residual

        def result(wanted: bool, dtype: torch.dtype | None) -> Tensor | None:
            return launch.empty(x, x.shape, dtype) if wanted else None

        sum_dtype = (x if residual is None else residual).dtype
        sum_dtype = torch.float32 if self.residual_in_fp32 else sum_dtype
        masks = self.return_dropout_mask and self.seed is not None
        return Outputs(
            y=launch.empty(x, x.shape, self.out_dtype),
            y1=result(self.weight1 is not None, self.out_dtype),
            summed=result(self.prenorm or residual is not None, sum_dtype),
            kept=result(masks, torch.bool),
            kept1=result(masks and self.x1 is not None, torch.bool),
        )


class FusedNormBackward(NamedTuple):
    """Its results are for those of DIFFERENTIABLE whose entry of `gradient_dtypes` is not 0."""

    dy: Tensor
    dy1: Tensor | None
    dsummed: Tensor | None
    x: Tensor | None
    x1: Tensor | None
    summed: Tensor | None
    weight: Tensor | None
    weight1: Tensor | None
    rowscale: Tensor | None
    seed: Tensor | None
    kind: Literal["layer", "rms"]
    eps: float
    dropout_p: float
    zero_centered_weight: bool
    gradient_dtypes: Sequence[int]
    backend: Backend

    @property
    def formula(self) -> Formula:
        return Formula(self.kind, self.eps, "silu", self.dropout_p, self.zero_centered_weight)

    def new_gradients(self, launch: Launch = UNRECORDED) -> dict[str, Tensor]:
        dy, shapes = self.dy, dict.fromkeys(("x", "x1", "residual"), self.dy.shape)
        if self.rowscale is not None:
            shapes["rowscale"] = self.rowscale.shape
        return {
            name: launch.empty(dy, shapes.get(name, dy.shape[-1:]), GRADIENT_DTYPES[code])
            for name, code in zip(DIFFERENTIABLE, self.gradient_dtypes, strict=True)
            if code
        }


Norm = L2Norm | GatedNorm | FusedNorm


def fields_of(call: tuple[Any, ...], wanted: Any) -> Any:
    """The NamedTuple `wanted`, from the call's fields of the same names, and None for the rest."""
    return wanted._make([getattr(call, name, None) for name in wanted._fields])


def check_norm(call: Norm) -> None:
    _check_inputs(call.formula, fields_of(call, Inputs))
    check_out_dtype("out_dtype", getattr(call, "out_dtype", None))


def check_dropout_p(dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")


def _check_inputs(formula: Formula, inputs: Inputs) -> None:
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
