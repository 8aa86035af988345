"""`gdn::chunk_gate_cumsum`, `gdn::wy_inverse`, `gdn::recompute_w_u` and their backward ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op, triton_op

from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.launch import on_device_of
from gdn_ops.delta_rule.wy import reference
from gdn_ops.delta_rule.wy.arguments import (
    check_cumsum_arguments,
    check_inverse_arguments,
    check_recompute_arguments,
)
from gdn_ops.delta_rule.wy.cumsum_triton import launch_gate_cumsum
from gdn_ops.delta_rule.wy.inverse_triton import launch_wy_inverse, launch_wy_inverse_backward
from gdn_ops.delta_rule.wy.layout import new_gate_sums, new_inverse, new_like, new_w_u
from gdn_ops.delta_rule.wy.recompute_triton import (
    launch_recompute_w_u,
    launch_recompute_w_u_backward,
)


def _opaque(function: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """The references read cu_seqlens, so each is traced as an op of its own."""
    op = custom_op(f"gdn::_{function.__name__}", function, mutates_args=())
    op.register_fake(fake)
    return op


_cumsum_reference = _opaque(
    reference.gate_cumsum_reference,
    lambda g, d_sums, *rest: new_gate_sums(g) if d_sums is None else g.new_empty(g.shape),
)
_inverse_reference = _opaque(
    reference.wy_inverse_reference,
    lambda k, beta, g_cumsum, cu_seqlens, size, dtype: new_inverse(beta, size, dtype),
)
_inverse_backward_reference = _opaque(
    reference.wy_inverse_backward_reference, lambda dA, A, *inputs: new_like(*inputs[:3])
)
_recompute_reference = _opaque(reference.recompute_w_u_reference, lambda k, v, *rest: new_w_u(k, v))
_recompute_backward_reference = _opaque(
    reference.recompute_w_u_backward_reference, lambda dw, du, *inputs: new_like(*inputs[:5])
)


@triton_op("gdn::chunk_gate_cumsum", mutates_args=())
def chunk_gate_cumsum_op(
    g: Tensor, cu_seqlens: Tensor | None = None, chunk_size: int = 64, backend: str = "auto"
) -> Tensor:
    check_cumsum_arguments(g, cu_seqlens, int(chunk_size))
    if choose_backend(backend, g.device) == "reference":
        return _cumsum_reference(g, None, cu_seqlens, int(chunk_size))
    with on_device_of(g):
        return launch_gate_cumsum(g, None, cu_seqlens, int(chunk_size))


@triton_op("gdn::_chunk_gate_cumsum_backward", mutates_args=())
def chunk_gate_cumsum_backward_op(
    d_sums: Tensor, g: Tensor, cu_seqlens: Tensor | None, chunk_size: int, backend: str
) -> Tensor:
    if choose_backend(backend, g.device) == "reference":
        return _cumsum_reference(g, d_sums, cu_seqlens, int(chunk_size))
    with on_device_of(g):
        return launch_gate_cumsum(g, d_sums, cu_seqlens, int(chunk_size))


def _save_for_cumsum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    g, cu_seqlens, ctx.chunk_size, ctx.backend = inputs
    ctx.save_for_backward(g, cu_seqlens)


def _differentiate_cumsum(ctx: Any, d_sums: Tensor) -> tuple[Tensor | None, ...]:
    dg = chunk_gate_cumsum_backward_op(d_sums, *ctx.saved_tensors, ctx.chunk_size, ctx.backend)
    return dg, None, None, None


chunk_gate_cumsum_op.register_autograd(_differentiate_cumsum, setup_context=_save_for_cumsum)


@triton_op("gdn::wy_inverse", mutates_args=())
def wy_inverse_op(
    k: Tensor,
    beta: Tensor,
    g_cumsum: Tensor,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    arguments = (k, beta, g_cumsum, cu_seqlens, int(chunk_size), out_dtype or k.dtype)
    check_inverse_arguments(*arguments)
    if choose_backend(backend, k.device) == "reference":
        return _inverse_reference(*arguments)
    with on_device_of(k):
        return launch_wy_inverse(*arguments)


@triton_op("gdn::_wy_inverse_backward", mutates_args=())
def wy_inverse_backward_op(
    dA: Tensor,
    A: Tensor,
    k: Tensor,
    beta: Tensor,
    g_cumsum: Tensor,
    cu_seqlens: Tensor | None,
    backend: str,
) -> list[Tensor]:
    if choose_backend(backend, k.device) == "reference":
        return _inverse_backward_reference(dA, A, k, beta, g_cumsum, cu_seqlens)
    with on_device_of(k):
        return launch_wy_inverse_backward(dA, A, k, beta, g_cumsum, cu_seqlens)


def _save_for_inverse(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[:4])
    ctx.backend = inputs[-1]


def _differentiate_inverse(ctx: Any, dA: Tensor) -> tuple[Tensor | None, ...]:
    return *wy_inverse_backward_op(dA, *ctx.saved_tensors, ctx.backend), None, None, None, None


wy_inverse_op.register_autograd(_differentiate_inverse, setup_context=_save_for_inverse)


@triton_op("gdn::recompute_w_u", mutates_args=())
def recompute_w_u_op(
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g_cumsum: Tensor,
    A: Tensor,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    inputs = (k, v, beta, g_cumsum, A, cu_seqlens)
    check_recompute_arguments(*inputs)
    if choose_backend(backend, k.device) == "reference":
        return _recompute_reference(*inputs)
    with on_device_of(k):
        return launch_recompute_w_u(*inputs)


@triton_op("gdn::_recompute_w_u_backward", mutates_args=())
def recompute_w_u_backward_op(
    dw: Tensor,
    du: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g_cumsum: Tensor,
    A: Tensor,
    cu_seqlens: Tensor | None,
    backend: str,
) -> list[Tensor]:
    if choose_backend(backend, k.device) == "reference":
        return _recompute_backward_reference(dw, du, k, v, beta, g_cumsum, A, cu_seqlens)
    with on_device_of(k):
        return launch_recompute_w_u_backward(dw, du, k, v, beta, g_cumsum, A, cu_seqlens)


def _save_for_recompute(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)  # autograd's own zeros are plain tensors, even among DTensors


def _differentiate_recompute(
    ctx: Any, dw: Tensor | None, du: Tensor | None
) -> tuple[Tensor | None, ...]:
    k, v, *_ = inputs = ctx.saved_tensors
    dw = k.new_zeros(*v.shape[:3], k.shape[3]) if dw is None else dw
    du = torch.zeros_like(v) if du is None else du
    return *recompute_w_u_backward_op(dw, du, *inputs, ctx.backend), None, None


recompute_w_u_op.register_autograd(_differentiate_recompute, setup_context=_save_for_recompute)
