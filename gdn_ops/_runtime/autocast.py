"""What autocast does to an op: it casts the operands of the op's matrix products, as for SDPA.

`torch.library.register_autocast` would cast gates, states and pools too, and to one fixed dtype.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gdn_ops._runtime.checks import FLOAT_DTYPES

DISPATCH_KEYS = ("AutocastCPU", "AutocastCUDA")


def autocast_dtype(like: object) -> torch.dtype | None:
    """None if autocast is off on the device of `like`, which may be unchecked."""
    if not isinstance(like, Tensor):
        return None
    device = "cuda" if like.is_cuda else "cpu" if like.is_cpu else None  # `.device` is slower
    return (
        torch.get_autocast_dtype(device) if device and torch.is_autocast_enabled(device) else None
    )


def cast(call: Any, names: Iterable[str], dtype: torch.dtype) -> Any:
    """What the op would refuse stays as it is, and so does the call if nothing changes."""
    for name in names:
        x = getattr(call, name)
        if isinstance(x, Tensor) and x.dtype is not dtype and x.dtype in FLOAT_DTYPES:
            call = call._replace(**{name: x.to(dtype)})
    return call
