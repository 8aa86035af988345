"""A weighted RMS norm that remembers its launches, for the many tiny norms of an eager decode step.

The op's dispatch, checks and launch arguments take the host longer than PyTorch's eight kernels do.
Their results depend on metadata alone, so that is the key, as in `decode/repeat.py`.
"""

import torch
from torch import Tensor
from torch._library.triton import set_wrap_triton_enabled

from gdn_ops._runtime.launch import is_on_current_gpu, is_traced
from gdn_ops.decode.repeat import MOST_REMEMBERED, _is_observed
from gdn_ops.norm.formula import Formula, Inputs, Outputs
from gdn_ops.norm.forward_triton import Relaunch, launch_forward
from gdn_ops.norm.functions import rms_norm

# None after a first call, which has passed the op's checks.
_relaunches: dict[tuple[object, ...], Relaunch | None] = {}


def _facts(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16


def repeated_rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    key = None
    if not (
        _is_observed(x)
        or is_traced(x)
        or is_traced(weight)
        or (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
        or not is_on_current_gpu(x)
    ):
        key = (_facts(x), _facts(weight), eps, zero_centered)
    if key is None or key not in _relaunches:
        y = rms_norm(x, weight, eps=eps, zero_centered_weight=zero_centered)
        if key is not None:
            if len(_relaunches) >= MOST_REMEMBERED:
                _relaunches.clear()
            _relaunches[key] = None
        return y

    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    if (relaunch := _relaunches.get(key)) is not None:
        relaunch(x, weight, y)
    else:
        formula = Formula("rms", eps, zero_centered_weight=zero_centered)
        with set_wrap_triton_enabled(False):  # as inside an eager op: the launch returns its kernel
            _relaunches[key] = launch_forward(formula, Inputs(x, weight=weight), Outputs(y))
    return y
