"""The norms' ops. `layer_norm` and `rms_norm` share their arguments and one backward op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.ops import define_op
from gdn_ops._runtime.replay import Launch
from gdn_ops._runtime.vmap import Batching
from gdn_ops.norm.arguments import (
    DIFFERENTIABLE,
    GRADIENT_DTYPES,
    FusedNorm,
    FusedNormBackward,
    GatedNorm,
    GatedNormBackward,
    L2Norm,
    L2NormBackward,
    Norm,
    check_norm,
    fields_of,
)
from gdn_ops.norm.backward_triton import launch_backward
from gdn_ops.norm.formula import InputGradients, Inputs, OutputGradients, Outputs, Saved
from gdn_ops.norm.forward_triton import launch_forward
from gdn_ops.norm.reference import backward_reference, forward_reference

Maybe = Tensor | None
PARAMETERS = ("weight", "bias", "weight1", "bias1")


def _forward(call: Norm, outputs: Outputs, backend: str, launch: Launch) -> Outputs:
    if backend == "reference":
        forward_reference(call.formula, fields_of(call, Inputs), outputs)
    else:
        launch_forward(call.formula, fields_of(call, Inputs), outputs, launch)
    return outputs


def _backward(
    call: Norm | FusedNormBackward,
    incoming: OutputGradients,
    gradients: InputGradients,
    backend: str,
    launch: Launch,
) -> None:
    arguments = (call.formula, fields_of(call, Saved), incoming, gradients)
    if backend == "reference":
        backward_reference(*arguments)
    else:
        launch_backward(*arguments, gpu_of(incoming.y.device), launch)


@define_op("l2norm", check=check_norm, fake=L2Norm.new_output)
def l2norm_op(call: L2Norm, backend: str, launch: Launch) -> Tensor:
    return _forward(call, Outputs(call.new_output(launch)), backend, launch).y


@define_op("_l2norm_backward", fake=L2NormBackward.new_gradient)
def l2norm_backward_op(call: L2NormBackward, backend: str, launch: Launch) -> Tensor:
    dx = call.new_gradient(launch)
    _backward(call.forward, OutputGradients(call.dy), InputGradients(dx), backend, launch)
    return dx


@l2norm_op.register_backward()
def _l2norm_gradients(call: L2Norm, dy: Tensor) -> dict[str, Tensor]:
    return {"x": l2norm_backward_op(L2NormBackward(dy, call))}


@define_op("gated_rms_norm", check=check_norm, fake=GatedNorm.new_output, rehearses=("triton",))
def gated_norm_op(call: GatedNorm, backend: str, launch: Launch) -> Tensor:
    return _forward(call, Outputs(call.new_output(launch)), backend, launch).y


@define_op("_gated_rms_norm_backward", fake=GatedNormBackward.new_gradients, rehearses=("triton",))
def gated_norm_backward_op(
    call: GatedNormBackward, backend: str, launch: Launch
) -> tuple[Maybe, Maybe, Maybe]:
    dx, dgate, dweight = call.new_gradients(launch)
    gradients = InputGradients(dx, gate=dgate, weight=dweight)
    _backward(call.forward, OutputGradients(call.dy), gradients, backend, launch)
    return dx, dgate, dweight


@gated_norm_op.register_backward(
    save=lambda call, y: (call.weight is not None and call.weight.requires_grad, call)
)
def _gated_norm_gradients(saved: tuple[bool, GatedNorm], dy: Tensor) -> dict[str, Maybe]:
    dx, dgate, dweight = gated_norm_backward_op(GatedNormBackward(dy, *saved))
    return {"x": dx, "gate": dgate, "weight": dweight}


def _run_fused(
    call: FusedNorm, backend: str, launch: Launch
) -> tuple[Tensor, Maybe, Maybe, Maybe, Maybe]:
    return _forward(call, call.new_outputs(launch), backend, launch)


layer_norm_op, rms_norm_op = (
    define_op(f"{kind}_norm", check=check_norm, fake=FusedNorm.new_outputs, fixed={"kind": kind})(
        _run_fused
    )
    for kind in ("layer", "rms")
)


@define_op("_layer_norm_backward", fake=lambda call: list(call.new_gradients().values()))
def fused_backward_op(call: FusedNormBackward, backend: str, launch: Launch) -> list[Tensor]:
    wanted = call.new_gradients(launch)
    gradients = InputGradients._make(map(wanted.get, InputGradients._fields))
    _backward(call, OutputGradients(call.dy, call.dy1, call.dsummed), gradients, backend, launch)
    return list(wanted.values())


def _save_fused(call: FusedNorm, results: Any) -> tuple[FusedNormBackward, dict[str, str]]:
    """The backward's arguments, and for each input the one whose gradient it takes.

    Terms that enter the sum untouched have one gradient, which is written once for each dtype.
    """
    untouched = {"residual"}
    if call.seed is None:
        untouched |= {"x1"} if call.rowscale is not None else {"x", "x1"}
    codes, sources = [], {}
    writers: dict[torch.dtype, str] = {}
    for name in DIFFERENTIABLE:
        tensor = getattr(call, name)
        if tensor is not None and tensor.requires_grad:
            sources[name] = writers.setdefault(tensor.dtype, name) if name in untouched else name
        codes.append(GRADIENT_DTYPES.index(tensor.dtype) if sources.get(name) == name else 0)
    backward = fields_of(call, FusedNormBackward)._replace(gradient_dtypes=codes)
    if call.residual is not None:  # one tensor to keep and to read, in place of two or three
        x = call.x if "rowscale" in sources else None
        backward = backward._replace(x=x, x1=None, summed=Outputs(*results).summed)
    return backward, sources


@layer_norm_op.register_backward(save=_save_fused)
@rms_norm_op.register_backward(save=_save_fused)
def _fused_gradients(
    saved: tuple[Any, dict[str, str]], dy: Maybe, dy1: Maybe, dsummed: Maybe, *masks: None
) -> dict[str, Maybe]:
    call, sources = saved
    if dy is None:
        dy = torch.zeros_like(call.x if call.summed is None else call.summed)
    codes = dict(zip(DIFFERENTIABLE, call.gradient_dtypes, strict=True))
    if dy1 is None:
        codes["weight1"] = codes["bias1"] = 0
    call = call._replace(dy=dy, dy1=dy1, dsummed=dsummed, gradient_dtypes=tuple(codes.values()))
    written = dict(zip(filter(codes.get, codes), fused_backward_op(call), strict=True))
    return {name: written.get(source) for name, source in sources.items()}


def _by_rows(can_fold: Callable[[Any], bool]) -> Batching:
    return Batching(can_fold, PARAMETERS, takes_any_rank=True)


def _can_fold_backward(call: FusedNormBackward) -> bool:
    codes = dict(zip(DIFFERENTIABLE, call.gradient_dtypes, strict=True))
    return call.seed is None and not any(codes[name] for name in PARAMETERS)


for op in (l2norm_op, l2norm_backward_op, gated_norm_op):
    op.register_batching(_by_rows(lambda call: True))
for fused in (layer_norm_op, rms_norm_op):  # a dropout mask follows from a row's place in its call
    fused.register_batching(_by_rows(lambda call: call.seed is None))
gated_norm_backward_op.register_batching(_by_rows(lambda call: not call.weight_needs_grad))
fused_backward_op.register_batching(_by_rows(_can_fold_backward))
