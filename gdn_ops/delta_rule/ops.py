"""`gdn::chunk_gated_delta_rule`."""

from typing import Any

from torch import Tensor
from torch.library import custom_op, triton_op

from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import is_traced, on_device_of
from gdn_ops.delta_rule.arguments import SCHEMA, DeltaRule
from gdn_ops.delta_rule.autograd import register_delta_rule_autograd
from gdn_ops.delta_rule.chunked.passes import launch_forward
from gdn_ops.delta_rule.chunked.reference import reference_forward
from gdn_ops.delta_rule.chunked.sm90.forward.launch import (
    hopper_obstacle,
    launch_hopper_forward,
    repeat_hopper_forward,
)


@triton_op("gdn::chunk_gated_delta_rule", mutates_args=())
def chunk_gated_delta_rule_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    output_final_state: bool = False,
    l2norm_qk: bool = False,
    sigmoid_beta: bool = False,
    beta_scale: float = 1.0,
    backend: str = "auto",
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    inputs = (q, k, v, g, beta, scale, initial_state, cu_seqlens, A_log, dt_bias)
    call = DeltaRule(*inputs, output_final_state, l2norm_qk, sigmoid_beta, beta_scale)
    gpu = gpu_of(q.device)
    if (backend == "cute" or (backend == "auto" and q.is_cuda)) and not is_traced(q):
        if results := repeat_hopper_forward(call, batch_invariant, gpu):
            return results
    call.check()
    chosen = choose_backend(backend, q.device, hopper_obstacle(call, gpu), prefer_cute=True)
    if chosen == "cute":
        if is_traced(q):
            return _hopper_op(*call, batch_invariant)
        return launch_hopper_forward(call, batch_invariant, gpu)
    # The other backends never let a sequence's batch change its bits.
    if chosen == "reference":
        return _reference_op(*call)
    with on_device_of(q):
        return launch_forward(call, gpu)


# Opaque, because no tracer can look into a CuTe DSL launch.
@custom_op(
    "gdn::_chunk_gated_delta_rule_hopper",
    mutates_args=(),
    schema=f"({SCHEMA}, bool batch_invariant) -> (Tensor, Tensor)",
)
def _hopper_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = DeltaRule(*arguments[:-1])
    launch = (call, arguments[-1], gpu_of(call.q.device))
    return repeat_hopper_forward(*launch) or launch_hopper_forward(*launch)


_hopper_op.register_fake(lambda *arguments: DeltaRule(*arguments[:-1]).new_outputs())


# Opaque, because the reference loops over tokens and reads cu_seqlens.
@custom_op(
    "gdn::_chunk_gated_delta_rule_reference",
    mutates_args=(),
    schema=f"({SCHEMA}) -> (Tensor, Tensor)",
)
def _reference_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = DeltaRule(*arguments)
    output, final_state = reference_forward(call)
    return output, final_state if call.output_final_state else final_state.new_empty(0)


_reference_op.register_fake(lambda *arguments: DeltaRule(*arguments).new_outputs())
register_delta_rule_autograd(chunk_gated_delta_rule_op)
