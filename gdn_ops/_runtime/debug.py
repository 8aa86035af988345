"""When the host checks the values of indices: if it reads them anyway, or under the debug switch.

An op's body asks `is_checking`, and then calls the checks of `_pools.indices` before it writes.
Otherwise the kernels assert the same on the device.
"""

import warnings

import torch
from torch import Tensor

from gdn_ops._runtime.device import runs_kernels
from gdn_ops._runtime.launch import is_traced

enabled = False


class debug_indices:
    """Turn the device-side assertions of indices and `cu_seqlens` into the errors of the CPU.

    Call it to set the switch for the process, or use it in a `with` statement. The checks copy
    the indices to the host, so they run in eager calls only: not in compiled code, nor in a CUDA
    graph. An op raises ValueError, before it writes, for:

    - a slot or page past the end of its pool. A negative slot marks padding;
    - a slot that is written twice, or written by one sequence and read by another;
    - `cu_seqlens` that decrease or leave the tokens, and keys that overflow their pages.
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


def is_checking(indices: Tensor, backend: str = "auto") -> bool:
    """Whether to check `indices` now. A traced reference checks them when it runs."""
    is_reference = backend == "reference" or not runs_kernels(indices.device)
    if not (enabled or is_reference):
        return False
    if torch.compiler.is_dynamo_compiling():  # it would stop at the host sync
        return False
    if is_traced(indices) or (indices.is_cuda and torch.cuda.is_current_stream_capturing()):
        if not is_reference:
            warnings.warn(
                "debug_indices cannot check compiled code or a CUDA graph; run the step eagerly, "
                "as under torch.compiler.set_stance('force_eager')",
                stacklevel=1,
            )
        return False
    return True
