"""`gdn::chunk_gate_cumsum`, `gdn::wy_inverse`, `gdn::recompute_w_u` and their backward ops."""

import torch
from torch import Tensor

from gdn_ops._runtime.ops import define_op
from gdn_ops._runtime.replay import Launch
from gdn_ops._runtime.vmap import Batching
from gdn_ops.delta_rule.wy import reference
from gdn_ops.delta_rule.wy.arguments import (
    INVERSE_INPUTS,
    RECOMPUTE_INPUTS,
    GateCumsum,
    GateCumsumBackward,
    Inverse,
    InverseBackward,
    Recompute,
    RecomputeBackward,
)
from gdn_ops.delta_rule.wy.cumsum_triton import launch_gate_cumsum
from gdn_ops.delta_rule.wy.inverse_triton import launch_inverse, launch_inverse_backward
from gdn_ops.delta_rule.wy.recompute_triton import launch_recompute, launch_recompute_backward


@define_op("chunk_gate_cumsum", check=GateCumsum.check, fake=GateCumsum.new_output)
def gate_cumsum_op(call: GateCumsum, backend: str, launch: Launch) -> Tensor:
    run = reference.gate_cumsum_reference if backend == "reference" else launch_gate_cumsum
    return run(call, None, call.new_output())


@define_op("_chunk_gate_cumsum_backward", fake=GateCumsumBackward.new_gradient)
def gate_cumsum_backward_op(call: GateCumsumBackward, backend: str, launch: Launch) -> Tensor:
    run = reference.gate_cumsum_reference if backend == "reference" else launch_gate_cumsum
    return run(call.forward, call.d_sums, call.new_gradient())


@gate_cumsum_op.register_backward()
def _gate_cumsum_gradients(call: GateCumsum, d_sums: Tensor) -> dict[str, Tensor]:
    return {"g": gate_cumsum_backward_op(GateCumsumBackward(d_sums, call))}


@define_op("wy_inverse", check=Inverse.check, fake=Inverse.new_output)
def inverse_op(call: Inverse, backend: str, launch: Launch) -> Tensor:
    return reference.inverse_reference(call) if backend == "reference" else launch_inverse(call)


@define_op("_wy_inverse_backward", fake=InverseBackward.new_gradients)
def inverse_backward_op(call: InverseBackward, backend: str, launch: Launch) -> list[Tensor]:
    if backend == "reference":
        return reference.inverse_backward_reference(call)
    return launch_inverse_backward(call)


@inverse_op.register_backward(save=lambda call, A: (A, call))
def _inverse_gradients(saved: tuple[Tensor, Inverse], dA: Tensor) -> dict[str, Tensor]:
    return dict(zip(INVERSE_INPUTS, inverse_backward_op(InverseBackward(dA, *saved)), strict=True))


@define_op("recompute_w_u", check=Recompute.check, fake=Recompute.new_outputs)
def recompute_op(call: Recompute, backend: str, launch: Launch) -> tuple[Tensor, Tensor]:
    return reference.recompute_reference(call) if backend == "reference" else launch_recompute(call)


@define_op("_recompute_w_u_backward", fake=RecomputeBackward.new_gradients)
def recompute_backward_op(call: RecomputeBackward, backend: str, launch: Launch) -> list[Tensor]:
    if backend == "reference":
        return reference.recompute_backward_reference(call)
    return launch_recompute_backward(call)


@recompute_op.register_backward()
def _recompute_gradients(
    call: Recompute, dw: Tensor | None, du: Tensor | None
) -> dict[str, Tensor]:
    dw = call.k.new_zeros(*call.v.shape[:3], call.k.shape[3]) if dw is None else dw
    du = torch.zeros_like(call.v) if du is None else du
    gradients = recompute_backward_op(RecomputeBackward(dw, du, call))
    return dict(zip(RECOMPUTE_INPUTS, gradients, strict=True))


@inverse_op.register_flops
def _inverse_flops(call: Inverse) -> int:
    """The keys' products. torch counts no triangular solve either."""
    return 2 * call.k.numel() * call.chunk_size


@recompute_op.register_flops
def _recompute_flops(call: Recompute) -> int:
    return 2 * call.A.numel() * (call.k.shape[3] + call.v.shape[3])


inverse_backward_op.register_flops(lambda call: 2 * _inverse_flops(call.forward))
recompute_backward_op.register_flops(lambda call: 2 * _recompute_flops(call.forward))

for op in (gate_cumsum_op, inverse_op, recompute_op):
    op.register_batching(Batching(lambda call: call.cu_seqlens is None))
for backward in (gate_cumsum_backward_op, inverse_backward_op, recompute_backward_op):
    backward.register_batching(Batching(lambda call: call.forward.cu_seqlens is None))
