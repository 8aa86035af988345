"""The kernels' side of `_runtime.arming`."""

import triton
import triton.language as tl


@triton.jit
def is_armed(armed: tl.tensor) -> tl.tensor:
    """Whether to assert. `Launch.triton` fills in the argument `armed`, a kernel's last."""
    if armed is None:
        result = tl.full((), 1, tl.int1)
    else:
        result = tl.load(armed) != 0
    return result
