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
VECTOR_BYTES = 16  # the widest access of one thread
PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])


def is_traced(tensor: Tensor) -> bool:
    """Whether `tensor` is a tracer's stand-in, without memory."""
    return type(tensor) not in PLAIN_TYPES or tensor.is_meta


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
    return tensor.data_ptr() % VECTOR_BYTES == 0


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
