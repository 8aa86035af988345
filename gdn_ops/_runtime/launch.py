"""What every Triton launcher needs to behave alike when eager, compiled and exported."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._runtime.device import gpu_of

# Strides reach kernels in units of this many elements and are multiplied back there. Inductor
# drops the divisibility hint of a symbolic stride, and 16-byte accesses would go with it.
STRIDE_UNIT = tl.constexpr(8)
_ROUTINE_KEYS = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
).raw_repr()


def is_traced(tensor: Tensor) -> bool:
    """Whether `tensor` is a tracer's stand-in, without memory."""
    return type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta


def is_observed(tensor: Tensor) -> bool:
    """Whether a tracer, a mode or the profiler expects to see the op that takes `tensor`."""
    return (
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function_unary(tensor)  # true in any function mode
        or torch._C._dispatch_tls_local_include_set().raw_repr() & ~_ROUTINE_KEYS != 0
        or torch.autograd._profiler_enabled()
    )


def is_on_current_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.get_device() == torch._C._cuda_getDevice()


def on_device_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, whatever its arguments are on."""
    if tensor.is_cuda and not is_traced(tensor):
        return torch.cuda.device(tensor.get_device())
    return contextlib.nullcontext()


def pdl_options(tensor: Tensor) -> dict[str, Any]:
    """Programmatic dependent launch, to overlap the kernel before. Inductor has no such launch."""
    if tensor.is_cuda and not is_traced(tensor) and gpu_of(tensor.device).arch >= 90:
        return {"PDL": True, "launch_pdl": True}
    return {"PDL": False}


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether the last dimension is dense and every row starts on a 16-byte boundary."""
    *outer, inner = tensor.stride()
    unit = STRIDE_UNIT.value
    if inner != 1 or any(stride % unit != 0 for stride in outer):
        return False
    if is_traced(tensor):  # Inductor aligns the graph's inputs itself
        return tensor.storage_offset() % unit == 0
    return tensor.data_ptr() % 16 == 0


def with_aligned_rows(tensor: Tensor) -> Tensor:
    """`tensor` if it has aligned rows, else a dense copy. Needs rows of whole stride units."""
    if has_aligned_rows(tensor):
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def unit_stride(tensor: Tensor, dim: int) -> int:
    return tensor.stride(dim) // STRIDE_UNIT.value


def cdiv(numerator: int, denominator: int) -> int:
    """As `triton.cdiv`, which costs microseconds on the host. Takes symbolic sizes."""
    return (numerator + denominator - 1) // denominator


def next_power_of_2(size: int) -> int:
    """For static sizes only: it pins a symbolic one."""
    return 1 << max(int(size) - 1, 0).bit_length()


def _descriptor_scratch(size: int, alignment: int, stream: int | None) -> Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


def allow_device_descriptors() -> None:
    """Call before each launch that builds TMA descriptors: the setting is per thread."""
    triton.set_allocator(_descriptor_scratch)
