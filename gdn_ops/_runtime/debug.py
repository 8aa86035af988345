"""The debug switch: checks of indices that lie on the device, at the price of a host sync.

Without it a wrong index gives wrong numbers in silence, though never a stray access. An op's body
asks `is_checking`, and then calls the checks of `_pools.indices` before it writes anything.
"""

import warnings

import torch
from torch import Tensor

from gdn_ops._runtime.launch import is_traced

enabled = False


class debug_indices:
    """Make every op on a pool check its indices and `cu_seqlens`, and name the first fault.

    Call it to set the switch for the process, or use it in a `with` statement. The checks copy
    the indices to the host, so they run in eager calls only: not in compiled code, nor in a CUDA
    graph. An op raises ValueError, before it writes, for:

    - an index that is neither a slot of the pool nor -1, which marks padding;
    - a slot that is written twice, or written by one sequence and read by another;
    - `cu_seqlens` that decrease or leave the tokens.
    """

    def __init__(self, on: bool = True) -> None:
        global enabled
        if not isinstance(on, bool):
            raise TypeError(f"on must be a bool, got {type(on).__name__}")
        self._previous, enabled = enabled, on

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global enabled
        enabled = self._previous


def is_checking(indices: Tensor) -> bool:
    """Whether the switch is on and the host can read `indices`."""
    if not enabled:
        return False
    if is_traced(indices) or (indices.is_cuda and torch.cuda.is_current_stream_capturing()):
        warnings.warn(
            "debug_indices cannot check compiled code or a CUDA graph; run the step eagerly, "
            "as under torch.compiler.set_stance('force_eager')",
            stacklevel=1,
        )
        return False
    return True
