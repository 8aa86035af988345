"""Keeps device-side assertions quiet while Inductor tries kernels on stand-in tensors.

To build a C++ wrapper, as for a package, it runs each kernel once with zeros for every integer
tensor. Those are wrong indices, and an assertion would end the build. It replaces the graph's
constants too, so an assertion counts only while a certain constant is not zero.
"""

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from gdn_ops._runtime import torch_private


def new_armed(device: torch.device) -> Tensor:
    """Its first entry is 1. Inductor would compile in a vector, or a tensor of equal entries."""
    if device.type == "meta":  # a tracer cannot make a constant there
        return torch.ones(1, 2, dtype=torch.int32, device=device)
    return torch.tensor([[1, 0]], dtype=torch.int32, device=device)


def armed_for_kernel(like: Tensor) -> Tensor | None:
    """A traced launch's argument `armed`, which a kernel passes to `is_armed`."""
    if not torch_private.tries_kernels_on_stand_ins():
        return None
    if torch_private.builds_a_package():  # other graphs refuse a real tensor
        with torch_private.outside_dispatch_modes():
            return new_armed(like.device)
    if (mode := get_proxy_mode()) is None:
        return new_armed(like.device)
    # A kernel copies each traced constant when the graph runs, so its ops share one.
    constants = vars(mode.tracer).setdefault("gdn_ops_armed", {})
    if like.device not in constants:
        constants[like.device] = new_armed(like.device)
    return constants[like.device]


def assert_on_device(condition: Tensor, message: str) -> None:
    """With no host sync. On a GPU a failure ends the CUDA context, as a bad index does."""
    # What Inductor will build is not known yet when Dynamo or export traces this.
    if condition.is_cuda and torch.compiler.is_compiling():
        condition = condition >= new_armed(condition.device)[0, 0]
    torch_private.assert_async(condition, message)
