"""The core's conv and delta rule as one autograd node, which runs the conv again in the backward.

The conv is one pass at the memory's speed, and its output is the core's largest activation.
"""

from typing import Any

import torch
from torch import Tensor

from gdn_ops._runtime import torch_private
from gdn_ops._runtime.backend import Backend
from gdn_ops.conv.arguments import Conv
from gdn_ops.conv.ops import conv_gradients, conv_op, gradients_from_parts
from gdn_ops.core.arguments import Core, Heads
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.ops import chunked_op, delta_rule_gradients

# Each stage's differentiable arguments, and the core's names for them.
CONV_INPUTS = {
    "x": "qkv",
    "weight": "conv_weight",
    "bias": "conv_bias",
    "initial_state": "initial_conv_state",
}
RULE_INPUTS = {"g": "a", "beta": "b"} | {x: x for x in ("initial_state", "A_log", "dt_bias")}
SAVED = (*CONV_INPUTS.values(), *RULE_INPUTS.values(), "cu_seqlens")
Results = tuple[Tensor, Tensor | None, Tensor]


def _conv(call: Core, backend: Backend, output_final_state: bool) -> Conv:
    inputs = {own: getattr(call, name) for own, name in CONV_INPUTS.items()}
    return Conv(
        **inputs, cu_seqlens=call.cu_seqlens, output_final_state=output_final_state, backend=backend
    )


def _delta_rule(call: Core, heads: Heads, convolved: Tensor) -> DeltaRule:
    shared = {name: x for name, x in call._asdict().items() if name in DeltaRule._fields}
    q, k, v = heads.split(convolved)
    return DeltaRule(q, k, v, g=call.a, beta=call.b, l2norm_qk=True, sigmoid_beta=True, **shared)


def _forward(call: Core, heads: Heads, conv_backend: Backend) -> Results:
    convolved, conv_state = conv_op(_conv(call, conv_backend, call.output_final_state))
    output, state = chunked_op(_delta_rule(call, heads, convolved))
    return output, conv_state, state


def conv_and_rule(call: Core, heads: Heads, conv_backend: Backend) -> Results:
    """The rule's output, the final conv state and the final recurrent state."""
    inputs = [getattr(call, name) for name in SAVED]
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    if trains and not torch_private.is_transformed():  # `torch.func` takes the stages' own nodes
        return _ConvAndRule.apply(*inputs, (call, heads, conv_backend))
    return _forward(call, heads, conv_backend)


class _ConvAndRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Results:
        *inputs, (call, ctx.heads, ctx.conv_backend) = arguments
        output, conv_state, state = _forward(call, ctx.heads, ctx.conv_backend)
        ctx.call = call._replace(z=None, norm_weight=None, **dict.fromkeys(SAVED))
        ctx.rule_dtype = output.dtype  # autocast's, which may be off in the backward
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)  # autograd's zeros are plain tensors, even among DTensors
        needed = dict(zip(SAVED, ctx.needs_input_grad, strict=False))
        ctx.conv_needs_grad = any(needed[name] for name in CONV_INPUTS.values())
        constant = [] if call.output_final_state else [state]
        if conv_state is not None and not (call.output_final_state and ctx.conv_needs_grad):
            constant.append(conv_state)
        ctx.mark_non_differentiable(*constant)
        return output, conv_state, state

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call._replace(**dict(zip(SAVED, ctx.saved_tensors, strict=True)))
        conv, (d_output, d_conv_state, d_state) = _conv(call, ctx.conv_backend, False), incoming
        gradients, parts = {}, None
        if d_output is not None or d_state is not None:
            rule = _delta_rule(call, ctx.heads, conv_op(conv)[0].to(ctx.rule_dtype))
            found: dict[str, Any] = dict(delta_rule_gradients(rule, d_output, d_state))
            del rule  # what follows can have its memory
            gradients = {name: found[own] for own, name in RULE_INPUTS.items()}
            if ctx.conv_needs_grad:
                d_q, d_k, d_v = (found.pop(name).flatten(-2).to(call.qkv.dtype) for name in "qkv")
                parts = d_q, d_k, d_v
        if ctx.conv_needs_grad:
            if parts is None:
                found = dict(conv_gradients(conv, None, d_conv_state))
            else:
                found = gradients_from_parts(conv, parts, d_conv_state)
            gradients |= {name: found[own] for own, name in CONV_INPUTS.items()}
        wanted = zip(SAVED, ctx.needs_input_grad, strict=False)
        return *(gradients.get(name) if is_needed else None for name, is_needed in wanted), None
