"""The convolution's ops: over sequences, with its backward, and over a pool."""

import torch
from torch import Tensor

from gdn_ops._pools.routing import Routing
from gdn_ops._pools.table_triton import launch_table
from gdn_ops._runtime.ops import define_op
from gdn_ops._runtime.replay import Launch
from gdn_ops._runtime.vmap import Batching
from gdn_ops.conv import reference
from gdn_ops.conv.arguments import (
    DIFFERENTIABLE,
    Conv,
    ConvBackward,
    ConvPrefill,
    ConvUpdate,
    ConvVerify,
)
from gdn_ops.conv.backward_triton import launch_conv_backward
from gdn_ops.conv.forward_triton import launch_conv_forward
from gdn_ops.conv.prefill_triton import launch_conv_prefill
from gdn_ops.conv.update_triton import launch_conv_update
from gdn_ops.conv.verify_triton import launch_conv_verify


@define_op("causal_conv1d", check=Conv.check, fake=Conv.new_outputs, rehearses=("triton",))
def conv_op(call: Conv, backend: str, launch: Launch) -> tuple[Tensor, Tensor | None]:
    if backend == "reference":
        return reference.conv_reference(call)
    return launch_conv_forward(call, launch)


@define_op("_causal_conv1d_gradients", fake=ConvBackward.new_gradients, rehearses=("triton",))
def conv_backward_op(call: ConvBackward, backend: str, launch: Launch) -> list[Tensor]:
    if backend == "reference":
        return reference.conv_backward_reference(call)
    return launch_conv_backward(call, launch)


@conv_op.register_backward()
def conv_gradients(call: Conv, dy: Tensor | None, d_final: Tensor | None) -> dict[str, Tensor]:
    return gradients_from_parts(
        call, (torch.zeros_like(call.x) if dy is None else dy, None, None), d_final
    )


def gradients_from_parts(
    call: Conv, parts: tuple[Tensor, Tensor | None, Tensor | None], d_final: Tensor | None
) -> dict[str, Tensor]:
    gradients = conv_backward_op(ConvBackward(*parts, d_final, call))
    return dict(zip(DIFFERENTIABLE, gradients, strict=True))


def _new_output(call: ConvUpdate | ConvPrefill | ConvVerify) -> Tensor:
    return call.x.new_empty(call.x.shape)


@define_op(
    "causal_conv1d_update",
    check=ConvUpdate.check,
    fake=_new_output,
    mutates=("pool",),
    trains_with="causal_conv1d",
)
def conv_update_op(call: ConvUpdate, backend: str, launch: Launch) -> Tensor:
    if backend == "reference":
        return reference.conv_update_reference(call.by_sequence()).view(call.x.shape)
    return launch_conv_update(call.by_sequence(), launch).view(call.x.shape)


@define_op(
    "causal_conv1d_prefill",
    check=ConvPrefill.check,
    fake=_new_output,
    mutates=("pool",),
    trains_with="causal_conv1d",
    rehearses=("triton",),
)
def conv_prefill_op(call: ConvPrefill, backend: str, launch: Launch) -> Tensor:
    if backend == "reference":
        return reference.conv_prefill_reference(call)
    if call.indices.shape[0] == 0 or call.x.shape[2] == 0:
        return call.x.new_zeros(call.x.shape)
    table = launch_table(Routing.of(call), call.x, call.pool.shape[0], launch)
    return launch_conv_prefill(call, table, launch)


@define_op(
    "causal_conv1d_verify",
    check=ConvVerify.check,
    fake=_new_output,
    mutates=("pool",),
    trains_with="causal_conv1d",
)
def conv_verify_op(call: ConvVerify, backend: str, launch: Launch) -> Tensor:
    if backend == "reference":
        return reference.conv_verify_reference(call)
    if call.indices.shape[0] == 0 or call.x.numel() == 0:
        return call.x.new_zeros(call.x.shape)
    return launch_conv_verify(call, launch)


@conv_op.register_flops
@conv_verify_op.register_flops
@conv_update_op.register_flops
@conv_prefill_op.register_flops
def _flops(call: Conv | ConvUpdate | ConvPrefill | ConvVerify) -> int:
    return 2 * call.x.numel() * call.weight.shape[1]


conv_backward_op.register_flops(lambda call: 2 * _flops(call.forward))
conv_op.register_batching(Batching(lambda call: call.cu_seqlens is None, ("weight", "bias")))
