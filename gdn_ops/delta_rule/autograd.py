"""The delta rule's backward op. It recomputes what it needs, so a forward saves only its inputs."""

from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef, custom_op, triton_op

from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import is_traced, on_device_of
from gdn_ops.delta_rule.arguments import DIFFERENTIABLE, SCHEMA, DeltaRule
from gdn_ops.delta_rule.chunked.passes import launch_backward
from gdn_ops.delta_rule.chunked.reference import reference_backward
from gdn_ops.delta_rule.chunked.sm90.backward.launch import (
    launch_hopper_backward,
    suits_hopper_backward,
)
from gdn_ops.delta_rule.chunked.sm90.forward.launch import hopper_obstacle

SAVED = (*DIFFERENTIABLE, "cu_seqlens")


@triton_op("gdn::_delta_rule_backward", mutates_args=())
def _backward_op(
    d_output: Tensor,
    d_final: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    l2norm_qk: bool,
    sigmoid_beta: bool,
    beta_scale: float,
    backend: str,
    batch_invariant: bool = False,
) -> list[Tensor]:
    inputs = (q, k, v, g, beta, scale, initial_state, cu_seqlens, A_log, dt_bias)
    call = DeltaRule(*inputs, d_final is not None, l2norm_qk, sigmoid_beta, beta_scale)
    gpu = gpu_of(q.device)
    chosen = choose_backend(backend, q.device, hopper_obstacle(call, gpu), prefer_cute=True)
    if chosen == "reference":
        return _reference_op(d_output, d_final, *call)
    on_hopper = chosen == "cute" and suits_hopper_backward(call)
    if on_hopper and is_traced(q):
        return _hopper_op(d_output, d_final, *call, batch_invariant)
    with on_device_of(q):
        if on_hopper and v.numel() > 0 and call.state_shape[0] > 0:  # TMA takes no empty tensor
            return launch_hopper_backward(call, d_output, d_final, batch_invariant, gpu)
        return launch_backward(call, d_output, d_final, gpu)


# Opaque, because no tracer can look into a CuTe DSL launch.
@custom_op(
    "gdn::_delta_rule_backward_hopper",
    mutates_args=(),
    schema=f"(Tensor d_output, Tensor? d_final, {SCHEMA}, bool batch_invariant) -> Tensor[]",
)
def _hopper_op(d_output: Tensor, d_final: Tensor | None, *arguments: Any) -> list[Tensor]:
    # Outside a `triton_op`, each of the Triton launches would go through the dispatcher.
    return _backward_op(
        d_output, d_final, *arguments[:10], *arguments[11:-1], "cute", arguments[-1]
    )


_hopper_op.register_fake(lambda _, __, *arguments: DeltaRule(*arguments[:-1]).new_gradients())


@custom_op(
    "gdn::_delta_rule_backward_reference",
    mutates_args=(),
    schema=f"(Tensor d_output, Tensor? d_final, {SCHEMA}) -> Tensor[]",
)
def _reference_op(d_output: Tensor, d_final: Tensor | None, *arguments: Any) -> list[Tensor]:
    return reference_backward(DeltaRule(*arguments), d_output, d_final)


_reference_op.register_fake(lambda _, __, *arguments: DeltaRule(*arguments).new_gradients())


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    fields = len(DeltaRule._fields)
    call, backend = DeltaRule(*inputs[:fields]), inputs[fields]
    ctx.backend, ctx.batch_invariant = backend, all(inputs[fields + 1 :])
    ctx.other_arguments = len(inputs) - fields
    ctx.save_for_backward(*(getattr(call, name) for name in SAVED))
    ctx.options = {name: value for name, value in call._asdict().items() if name not in SAVED}
    ctx.set_materialize_grads(False)
    if not call.output_final_state:
        ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_output: Tensor | None, d_final: Tensor | None) -> tuple[Any, ...]:
    call = DeltaRule(**dict(zip(SAVED, ctx.saved_tensors, strict=True)), **ctx.options)
    d_output = torch.zeros_like(call.v) if d_output is None else d_output
    d_final = d_final if call.output_final_state else None
    gradients = _backward_op(
        d_output, d_final, *call[:10], *call[11:], ctx.backend, ctx.batch_invariant
    )
    by_name = dict(zip(DIFFERENTIABLE, gradients, strict=True))
    given = (None if x is None else by_name.get(name) for name, x in call._asdict().items())
    return *given, *[None] * ctx.other_arguments


def register_delta_rule_autograd(op: CustomOpDef) -> None:
    """For any op that takes the fields of DeltaRule and then `backend` and `batch_invariant`.

    An op without that flag is always batch invariant.
    """
    op.register_autograd(_backward, setup_context=_save_inputs)
