"""`gdn::causal_conv1d`, its backward, and `gdn::causal_conv1d_update`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op, triton_op

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._runtime import debug
from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.launch import on_device_of
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.conv.arguments import check_conv_arguments, check_update_arguments
from gdn_ops.conv.backward_triton import launch_conv_backward
from gdn_ops.conv.forward_triton import launch_conv_forward
from gdn_ops.conv.layout import new_final_state, new_gradients
from gdn_ops.conv.reference import conv_backward_reference, conv_reference, conv_update_reference
from gdn_ops.conv.update_triton import launch_conv_update

# The references read cu_seqlens and indices, so they are traced as opaque ops.
_forward_reference = custom_op("gdn::_causal_conv1d_reference", conv_reference, mutates_args=())
_backward_reference = custom_op(
    "gdn::_causal_conv1d_backward_reference", conv_backward_reference, mutates_args=()
)


@_forward_reference.register_fake
def _forward_fake(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    final_width: int,
) -> tuple[Tensor, Tensor]:
    sequences = Sequences.of(x, cu_seqlens)
    return x.new_empty(x.shape), new_final_state(x, initial_state, sequences, final_width)


_backward_reference.register_fake(lambda dy, d_final, *inputs: new_gradients(*inputs[:4]))


@custom_op("gdn::_causal_conv1d_update_reference", mutates_args=("base",))
def _update_reference(
    x: Tensor,
    base: Tensor,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    indices: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
) -> Tensor:
    pool = PoolView(base, offset, tuple(shape), tuple(strides)).tensor()
    return conv_update_reference(x, pool, indices, weight, bias, silu)


_update_reference.register_fake(lambda x, *rest: x.new_empty(x.shape))


@triton_op("gdn::causal_conv1d", mutates_args=())
def causal_conv1d_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    activation: str = "silu",
    output_final_state: bool = False,
    state_width: int | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    inputs = (x, weight, bias, initial_state, cu_seqlens)
    columns = check_conv_arguments(*inputs, activation, state_width)
    silu, final_width = activation == "silu", columns if output_final_state else 0
    if choose_backend(backend, x.device) == "reference":
        return _forward_reference(*inputs, silu, final_width)
    with on_device_of(x):
        return launch_conv_forward(*inputs, silu, final_width)


@triton_op("gdn::_causal_conv1d_backward", mutates_args=())
def causal_conv1d_backward_op(
    dy: Tensor,
    d_final: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    arguments = (dy, d_final, x, weight, bias, initial_state, cu_seqlens, activation == "silu")
    if choose_backend(backend, x.device) == "reference":
        return _backward_reference(*arguments)
    with on_device_of(x):
        return launch_conv_backward(*arguments)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.activation, ctx.has_final_state, _, ctx.backend = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)  # autograd's own zeros are plain tensors, even among DTensors


def _differentiate(
    ctx: Any, dy: Tensor | None, d_final: Tensor | None
) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    dy = torch.zeros_like(inputs[0]) if dy is None else dy
    gradients = causal_conv1d_backward_op(
        dy, d_final if ctx.has_final_state else None, *inputs, ctx.activation, ctx.backend
    )
    given = zip(inputs[:4], gradients, strict=True)
    return *(None if tensor is None else gradient for tensor, gradient in given), *[None] * 5


causal_conv1d_op.register_autograd(_differentiate, setup_context=_save_inputs)


@triton_op("gdn::causal_conv1d_update", mutates_args=("pool",))
def causal_conv1d_update_op(
    x: Tensor,
    pool: Tensor,
    indices: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "silu",
    backend: str = "auto",
) -> Tensor:
    check_update_arguments(x, pool, indices, weight, bias, activation)
    if debug.is_checking(indices):
        debug.check_slots(indices, pool.shape[0])
    if x.dim() == 2:
        tokens = x.unsqueeze(1)
    else:
        tokens = x if x.shape[0] == indices.shape[0] else x.transpose(0, 1)
    view, silu = PoolView.of(pool), activation == "silu"
    if choose_backend(backend, x.device) == "reference":
        y = _update_reference(tokens, *view, indices, weight, bias, silu)
    else:
        with on_device_of(x):
            y = launch_conv_update(tokens, view, indices, weight, bias, silu)
    return y.view(x.shape)
