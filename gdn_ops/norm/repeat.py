"""A weighted RMS norm that remembers its launches, for the many norms of an eager model's step.

The op's dispatch, checks and launch arguments take the host longer than PyTorch's eight kernels do.
Their results depend on metadata alone, so that is the key, as in `decode/repeat.py`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.triton import set_wrap_triton_enabled

from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import is_on_current_gpu, is_traced
from gdn_ops.delta_rule.recurrent.repeat import MOST_REMEMBERED, _is_observed
from gdn_ops.norm.backward_triton import launch_backward
from gdn_ops.norm.formula import Formula, InputGradients, Inputs, OutputGradients, Outputs, Saved
from gdn_ops.norm.forward_triton import launch_forward
from gdn_ops.norm.functions import rms_norm
from gdn_ops.norm.layer_ops import DIFFERENTIABLE, GRADIENT_DTYPES, layer_norm_backward

Key = tuple[object, ...]
# None after a first call, which has passed the op's checks.
_relaunches: dict[Key, Callable[..., object] | None] = {}


def _facts(x: Tensor) -> Key:
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16


def _needs_op(x: Tensor, weight: Tensor) -> bool:
    return _is_observed(x) or is_traced(x) or is_traced(weight) or not is_on_current_gpu(x)


def _remember(key: Key, relaunch: Callable[..., object] | None) -> None:
    if len(_relaunches) >= MOST_REMEMBERED:
        _relaunches.clear()
    _relaunches[key] = relaunch


def repeated_rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    key = None if _needs_op(x, weight) else (_facts(x), _facts(weight), eps, zero_centered)
    if key is None or key not in _relaunches:
        y = rms_norm(x, weight, eps=eps, zero_centered_weight=zero_centered)
        if key is not None:
            _remember(key, None)
        return y
    formula = Formula("rms", eps, zero_centered_weight=zero_centered)
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return _RepeatedNorm.apply(x, weight, formula, key)
    return _forward(x, weight, formula, key)


def _forward(x: Tensor, weight: Tensor, formula: Formula, key: Key) -> Tensor:
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    if (relaunch := _relaunches.get(key)) is not None:
        relaunch(x, weight, y)
    else:
        with set_wrap_triton_enabled(False):  # as inside an eager op: the launch returns its kernel
            _remember(key, launch_forward(formula, Inputs(x, weight=weight), Outputs(y)))
    return y


def _backward(
    dy: Tensor, x: Tensor, weight: Tensor, formula: Formula, needed: tuple[bool, bool]
) -> list[Tensor | None]:
    # A saved tensor's hooks may have changed its layout since the forward.
    key = (_facts(dy), _facts(x), _facts(weight), formula, needed)
    dx, dweight = (
        torch.empty_like(each, memory_format=torch.contiguous_format) if need else None
        for each, need in zip((x, weight), needed, strict=True)
    )
    if (relaunch := _relaunches.get(key)) is not None:
        relaunch(dy, x, weight, dx, dweight)
    else:
        tensors = Saved(x, weight=weight), OutputGradients(dy), InputGradients(dx, weight=dweight)
        with set_wrap_triton_enabled(False):
            _remember(key, launch_backward(formula, *tensors, gpu_of(x.device)))
    return [dx, dweight]


def _backward_by_op(
    dy: Tensor, x: Tensor, weight: Tensor, formula: Formula, needed: tuple[bool, bool]
) -> list[Tensor | None]:
    codes = [0] * len(DIFFERENTIABLE)
    for n, each in enumerate((x, weight)):
        codes[n] = GRADIENT_DTYPES.index(each.dtype) if needed[n] else 0
    tensors = (dy, None, None, x, None, None, weight, None, None, None)
    options = (False, formula.eps, 0.0, formula.zero_centered_weight, codes, "auto")
    gradients = layer_norm_backward(*tensors, *options)
    return [gradients[0] if needed[0] else None, gradients[-1] if needed[1] else None]


class _RepeatedNorm(torch.autograd.Function):
    """It saves what the op saves, so a checkpoint may run one and recompute with the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, formula: Formula, key: Key) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(x, weight)
        return _forward(x, weight, formula, key)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (dy,), (x, weight) = incoming, ctx.saved_tensors
        # With gradients on, the op is what refuses a second derivative.
        by_op = _needs_op(x, weight) or is_traced(dy) or torch.is_grad_enabled()
        backward = _backward_by_op if by_op else _backward
        return *backward(dy, x, weight, ctx.formula, ctx.needs_input_grad[:2]), None, None
