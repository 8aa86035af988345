"""Describes tensors of one shape `[..., width]` to the kernels, copying as few as it can.

Row r of each starts at `(r // heads) * stride + (r % heads) * width`, with `heads` in common and a
stride of its own. That covers evenly spaced rows (heads = 1), and heads that lie side by side in a
slice of a wider projection.
"""

import math
from typing import NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gdn_ops._runtime.launch import STRIDE_UNIT, is_traced


class Rows(NamedTuple):
    number: int
    width: int
    heads: int
    unit: int  # of the strides, in elements
    tensors: list[Tensor | None]
    strides: list[int | None]

    @classmethod
    def of(cls, first: Tensor, *others: Tensor | None) -> "Rows":
        width = int(first.shape[-1])
        unit = math.gcd(width, STRIDE_UNIT.value)
        given = (first, *others)
        heads = 1
        strides = [_row_stride(tensor, unit) for tensor in given]
        if first.dim() > 2 and (copies := _copies(strides)):
            grouped = [_token_stride(tensor, width, unit) for tensor in given]
            if _copies(grouped) < copies:
                heads, strides = first.shape[-2], grouped
        rows = cls(first.numel() // width, width, heads, unit, [], [])
        for tensor, stride in zip(given, strides, strict=True):
            if tensor is not None and stride is None:
                tensor, stride = tensor.new_empty(tensor.shape).copy_(tensor), heads * width
            rows.tensors.append(tensor)
            rows.strides.append(None if tensor is None or stride is None else stride // unit)
        return rows


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _copies(strides: list[int | None]) -> int:
    return sum(stride is None for stride in strides)


def _row_stride(tensor: Tensor | None, unit: int) -> int | None:
    return 0 if tensor is None else _spacing(tensor, tensor.dim() - 1, unit)


def _token_stride(tensor: Tensor | None, width: int, unit: int) -> int | None:
    if tensor is None:
        return 0
    if not statically_known_true(tensor.stride(-2) == width):
        return None
    return _spacing(tensor, tensor.dim() - 2, unit)


def _spacing(tensor: Tensor, dims: int, unit: int) -> int | None:
    """The one stride that walks the first `dims` dimensions, if there is one and it is aligned.

    What is not known of symbolic sizes counts as false: that costs a copy, but never a guard on
    the number of rows.
    """
    sizes, strides = tensor.shape, tensor.stride()
    traced = is_traced(tensor)
    # Inductor aligns the graph's inputs itself.
    if (tensor.storage_offset() * tensor.itemsize if traced else tensor.data_ptr()) % 16 != 0:
        return None
    if not traced and tensor.is_contiguous():
        return math.prod(sizes[dims:])
    if strides[-1] != 1 and sizes[-1] != 1:
        return None
    spacing, following = 0, None
    for dim in reversed(range(dims)):
        if statically_known_true(sizes[dim] == 1):
            continue
        if following is None:
            spacing = strides[dim]
        elif not statically_known_true(strides[dim] == following):
            return None
        following = strides[dim] * sizes[dim]
    return spacing if spacing % unit == 0 else None
