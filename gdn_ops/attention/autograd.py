"""Attention's backward op. A forward saves its inputs, its output and the log-sum-exp."""

from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef, custom_op

from gdn_ops.attention.arguments import DIFFERENTIABLE, INDICES, SCHEMA, Attention
from gdn_ops.attention.flash_backward import flash_backward
from gdn_ops.attention.reference import reference_backward


@custom_op(
    "gdn::_gqa_attention_backward",
    mutates_args=(),
    schema=f"(Tensor d_output, Tensor output, Tensor lse, {SCHEMA}, str backend) -> Tensor[]",
)
def _backward_op(d_output: Tensor, output: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients of q, k and v. The gate is already taken out of the first two arguments."""
    call = Attention(*arguments[:-1])
    if arguments[-1] == "reference" or not call.q.is_cuda:
        return reference_backward(call, d_output)
    return [x.contiguous() for x in flash_backward(call, d_output, output, lse)]


@_backward_op.register_fake
def _fake_gradients(d_output: Tensor, output: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:3]]


def _undo_gate(
    d_output: Tensor, output: Tensor, lse: Tensor, gate: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient and the value of the output before its gate, and the gate's gradient.

    Where a nearly shut gate has cost the output its precision, it shrinks the gradient as much.
    """
    gate = gate.float().masked_fill(lse.isneginf().mT[..., None], 0)  # padding may hold anything
    opening, d_gated, gated = gate.sigmoid(), d_output.float(), output.float()
    largest = torch.finfo(output.dtype).max
    plain = torch.where(opening > 0, gated / opening, 0).clamp(-largest, largest)
    d_gate = d_gated * gated * (-gate).sigmoid()
    return (d_gated * opening).to(output.dtype), plain.to(output.dtype), d_gate.to(output.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors = len(DIFFERENTIABLE) + len(INDICES)
    ctx.save_for_backward(*output, *inputs[:tensors])
    ctx.options = inputs[tensors:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_output: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    output, lse, q, k, v, gate, *indices = ctx.saved_tensors
    d_gate = None
    if gate is not None:
        d_output, output, d_gate = _undo_gate(d_output, output, lse, gate)
    gradients = _backward_op(d_output, output, lse, q, k, v, None, *indices, *ctx.options)
    return *gradients, d_gate, *[None] * (len(indices) + len(ctx.options))


def register_attention_autograd(op: CustomOpDef) -> None:
    op.register_autograd(_backward, setup_context=_save)
