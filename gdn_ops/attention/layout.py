"""Copies of the arguments that the kernels cannot read where they lie."""

from typing import Any

from torch import Tensor

from gdn_ops._runtime.launch import with_aligned_rows
from gdn_ops.attention.arguments import DIFFERENTIABLE, INDICES, Attention, AttentionBackward


def kernel_layout(call: Attention) -> Attention:
    changes: dict[str, Any] = {}
    for name in (*DIFFERENTIABLE, *INDICES):
        if (x := getattr(call, name)) is not None:
            changes[name] = x.contiguous() if name in INDICES else with_aligned_rows(x)
    return call._replace(**changes)


def backward_layout(call: AttentionBackward) -> AttentionBackward:
    d_output, output = with_aligned_rows(call.d_output), with_aligned_rows(call.output)
    forward, lse = kernel_layout(call.forward), call.lse.contiguous()
    return call._replace(d_output=d_output, output=output, lse=lse, forward=forward)


def without_zero_strides(x: Tensor) -> Tensor:
    """TMA takes none."""
    return x if all(x.stride()) else x.new_empty(x.shape).copy_(x)
