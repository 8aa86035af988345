"""The core's conv and delta rule as one autograd node, which runs the conv again in the backward.

The conv is one pass at the memory's speed, and its output is the core's largest activation.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gdn_ops.core.arguments import Core, Heads
from gdn_ops.delta_rule.arguments import DeltaRule


class Tensors(NamedTuple):
    """The conv's differentiable arguments, then the rule's, each in the order of its gradients."""

    qkv: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    initial_conv_state: Tensor | None
    a: Tensor
    b: Tensor
    initial_state: Tensor | None
    A_log: Tensor
    dt_bias: Tensor
    cu_seqlens: Tensor | None

    @property
    def of_conv(self) -> tuple[Tensor | None, ...]:
        return *self[:CONV_INPUTS], self.cu_seqlens


CONV_INPUTS = Tensors._fields.index("a")


class Options(NamedTuple):
    heads: Heads
    scale: float | None
    beta_scale: float
    output_final_state: bool
    conv_backend: str
    rule_backend: str
    batch_invariant: bool


def _delta_rule(x: Tensors, options: Options, convolved: Tensor) -> DeltaRule:
    return DeltaRule(
        *options.heads.split(convolved),
        g=x.a,
        beta=x.b,
        scale=options.scale,
        initial_state=x.initial_state,
        cu_seqlens=x.cu_seqlens,
        A_log=x.A_log,
        dt_bias=x.dt_bias,
        output_final_state=options.output_final_state,
        l2norm_qk=True,
        sigmoid_beta=True,
        beta_scale=options.beta_scale,
    )


def mix(call: Core, heads: Heads, conv_backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """The rule's output, the final conv state and the final recurrent state."""
    x = Tensors._make(getattr(call, name) for name in Tensors._fields)
    shared = (call.scale, call.beta_scale, call.output_final_state)
    options = Options(heads, *shared, conv_backend, call.backend, call.batch_invariant)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in x):
        return _Mix.apply(*x, options)
    return _forward(x, options)


def _convolve(x: Tensors, options: Options, output_final_state: bool) -> tuple[Tensor, Tensor]:
    return torch.ops.gdn.causal_conv1d.default(
        *x.of_conv, "silu", output_final_state, None, options.conv_backend
    )


def _forward(x: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    convolved, conv_state = _convolve(x, options, options.output_final_state)
    output, state = torch.ops.gdn.chunk_gated_delta_rule.default(
        *_delta_rule(x, options, convolved), options.rule_backend, options.batch_invariant
    )
    return output, conv_state, state


def _rule_gradients(
    x: Tensors, options: Options, d_output: Tensor | None, d_state: Tensor | None
) -> list[Tensor]:
    rule = _delta_rule(x, options, _convolve(x, options, False)[0])
    return torch.ops.gdn._delta_rule_backward.default(
        torch.zeros_like(rule.v) if d_output is None else d_output,
        d_state,
        *rule[:10],
        *rule[11:],  # all but output_final_state
        options.rule_backend,
        options.batch_invariant,
    )


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        x, ctx.options = Tensors._make(arguments[:-1]), arguments[-1]
        output, conv_state, state = _forward(x, ctx.options)
        ctx.save_for_backward(*x)
        ctx.set_materialize_grads(False)  # autograd's zeros are plain tensors, even among DTensors
        if not ctx.options.output_final_state:
            ctx.mark_non_differentiable(conv_state, state)
        elif not any(ctx.needs_input_grad[:CONV_INPUTS]):
            ctx.mark_non_differentiable(conv_state)
        return output, conv_state, state

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        x, options, needed = Tensors._make(ctx.saved_tensors), ctx.options, ctx.needs_input_grad
        d_output, d_conv_state, d_state = incoming
        gradients: list[Tensor | None] = [None] * len(needed)
        d_heads: list[Tensor] = []
        if d_output is not None or d_state is not None:
            d_heads = _rule_gradients(x, options, d_output, d_state)
            gradients[CONV_INPUTS:-2], d_heads = d_heads[3:], d_heads[:3]
        if any(needed[:CONV_INPUTS]):
            d_heads = [each.flatten(-2) for each in d_heads]
            d_convolved = torch.cat(d_heads, -1) if d_heads else torch.zeros_like(x.qkv)
            del d_heads  # the conv's backward can have their memory
            gradients[:CONV_INPUTS] = torch.ops.gdn._causal_conv1d_backward.default(
                d_convolved, d_conv_state, *x.of_conv, "silu", options.conv_backend
            )
        return tuple(each if need else None for each, need in zip(gradients, needed, strict=True))
