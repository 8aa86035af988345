"""Argument checks. Each message names the argument, what came and what was expected.

They read metadata only, so they cost no host sync and say the same when traced.
"""

import functools
import math
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from gdn_ops._runtime.launch import is_traced

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
MAX_HEAD_DIM = 256


def show_shape(sizes: Iterable[int]) -> str:
    """For error messages only: it pins symbolic sizes to their values."""
    return f"[{', '.join([f'{int(size)}' for size in sizes])}]"  # Dynamo cannot trace str(list)


def check_tensors(**arguments: object) -> None:
    """For public functions: the dispatcher would answer a wrong type with a RuntimeError."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_optional_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor or None, got {type(value).__name__}")


def check_no_grad(op: str, instead: str, names: Iterable[str], values: Iterable[object]) -> None:
    """For an op that mutates, before the dispatcher: its body always sees grad mode off."""
    if torch.is_grad_enabled():
        for name, value in zip(names, values, strict=True):
            if isinstance(value, Tensor) and value.requires_grad:
                raise ValueError(
                    f"{name} requires grad, but {op} updates a pool in place and has no "
                    f"backward; use {instead} to train, or call it under torch.no_grad()"
                )


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")


def check_finite(name: str, value: float | None, at_least: float = -math.inf) -> None:
    if value is not None and not (at_least <= value < math.inf and value > -math.inf):
        bound = "" if at_least == -math.inf else f" and at least {at_least}"
        raise ValueError(f"{name} must be finite{bound}, got {value}")


def check_dtype(name: str, tensor: Tensor, dtypes: Collection[torch.dtype] = FLOAT_DTYPES) -> None:
    if tensor.dtype not in dtypes:
        expected = " or ".join([f"{dtype}" for dtype in dtypes])
        raise TypeError(f"{name} must have dtype {expected}, got {tensor.dtype}")


def check_out_dtype(name: str, dtype: object) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        expected = " or ".join(str(allowed) for allowed in FLOAT_DTYPES)
        raise TypeError(f"{name} must be {expected} or None, got {dtype!r}")


def check_same_dtype(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.dtype != other.dtype:
        raise TypeError(
            f"{name} must have the dtype of {other_name}, {other.dtype}, got {tensor.dtype}"
        )


def check_rank(name: str, tensor: Tensor, layout: str) -> None:
    """`layout` names the dimensions, as in "B, T, H, K"."""
    if tensor.dim() != layout.count(",") + 1:
        raise ValueError(f"{name} must have shape [{layout}], got {show_shape(tensor.shape)}")


def check_shape(name: str, tensor: Tensor, layout: str, sizes: tuple[int, ...]) -> None:
    if tensor.dim() != len(sizes) or tensor.shape != sizes:
        raise ValueError(
            f"{name} must have shape [{layout}] = {show_shape(sizes)}, "
            f"got {show_shape(tensor.shape)}"
        )


def check_no_overlap(name: str, tensor: Tensor) -> None:
    """For a tensor that is written: each dimension must step over all those of smaller stride."""
    if torch.compiler.is_dynamo_compiling() or tensor.is_contiguous():
        return  # the op's body checks again, where it can tell symbolic sizes from others
    overlaps = _overlaps if is_traced(tensor) else _overlaps_cached
    if overlaps(tensor.shape, tensor.stride()):
        raise ValueError(
            f"{name} must not be an expanded tensor or overlap itself, since it is written in "
            f"place; got strides {show_shape(tensor.stride())} for shape {show_shape(tensor.shape)}"
        )


def _overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    # Comparing a symbolic size would pin it. It is at least 2, or the tracer would have pinned it.
    sizes = [size if isinstance(size, int) else 2 for size in shape]
    steps, extent = zip(strides, sizes, strict=True), 1
    for stride, size in sorted(step for step in steps if isinstance(step[0], int) and step[1] > 1):
        if stride < extent:
            return True
        extent += stride * (size - 1)
    return False


_overlaps_cached = functools.lru_cache(_overlaps)


def check_same_device(first_name: str, first: Tensor, /, **others: object) -> None:
    """Of `others`, only tensors count."""
    device = first.device
    for name, tensor in others.items():
        if isinstance(tensor, Tensor) and tensor.device != device:
            raise ValueError(
                f"{name} must be on the device of {first_name}, {device}, got {tensor.device}"
            )


def check_head_dim(name: str, size: int) -> None:
    if size % 16 or not 16 <= size <= MAX_HEAD_DIM:
        raise ValueError(
            f"{name} must have a head size that is a multiple of 16 from 16 to {MAX_HEAD_DIM}, "
            f"got {size}"
        )


def check_head_groups(key_heads: int, value_heads: int) -> None:
    if key_heads < 1 or value_heads < 1 or value_heads % key_heads:
        raise ValueError(
            f"v must have a positive multiple of the {key_heads} heads of k, got {value_heads}"
        )


def check_cu_seqlens(cu_seqlens: Tensor | None, batch: int) -> int:
    """Return the number of sequences: those of `cu_seqlens`, or else `batch`."""
    if cu_seqlens is None:
        return batch
    check_dtype("cu_seqlens", cu_seqlens, INDEX_DTYPES)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [N + 1], got {show_shape(cu_seqlens.shape)}")
    if batch != 1:
        raise ValueError(f"cu_seqlens needs packed input with a batch size of 1, got {int(batch)}")
    return cu_seqlens.shape[0] - 1
