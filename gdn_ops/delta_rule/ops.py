"""The delta rule's ops over sequences, and their one backward, which needs only their inputs."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.ops import define_op
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops._runtime.vmap import Batching
from gdn_ops.delta_rule.arguments import DIFFERENTIABLE, DeltaRule, DeltaRuleBackward
from gdn_ops.delta_rule.chunked.passes import launch_backward, launch_forward
from gdn_ops.delta_rule.chunked.reference import reference_backward, reference_forward
from gdn_ops.delta_rule.chunked.sm90.backward.launch import (
    launch_hopper_backward,
    suits_hopper_backward,
)
from gdn_ops.delta_rule.chunked.sm90.channels.backward.launch import launch_hopper_channel_backward
from gdn_ops.delta_rule.chunked.sm90.forward.launch import launch_hopper_forward, unsupported_reason
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM
from gdn_ops.delta_rule.recurrent.recurrence_triton import launch_recurrence
from gdn_ops.delta_rule.recurrent.reference import recurrent_reference
from gdn_ops.delta_rule.recurrent.steps import Options, Steps

# So many sequences of a token or two take the per-channel backward to Triton, as warm-up must know.
MANY_SEQUENCES = 128


def choose_chunked_backend(
    backend: str, like: Tensor, K: int, V: int, by_channel: bool = False
) -> str:
    """`like` has the dtype and device of q."""
    reason = unsupported_reason(like.dtype, int(K), int(V), gpu_of(like.device), by_channel)
    return choose_backend(backend, like.device, reason, prefer_cute=True)


def _choose(call: DeltaRule) -> str:
    dims = (call.k.shape[-1], call.v.shape[-1])
    return choose_chunked_backend(call.backend, call.q, *dims, call.has_channel_gates)


def _as_results(call: DeltaRule, output: Tensor, final_state: Tensor) -> tuple[Tensor, Tensor]:
    return output, final_state if call.output_final_state else final_state.new_empty(0)


@define_op(
    "chunk_gated_delta_rule",
    check=DeltaRule.check,
    choose=_choose,
    fake=DeltaRule.new_outputs,
    rehearses=("cute",),
)
def chunked_op(call: DeltaRule, backend: str, launch: Launch) -> tuple[Tensor, Tensor]:
    if backend == "cute":
        return launch_hopper_forward(call, gpu_of(call.q.device), launch)
    # The other backends never let a sequence's batch change its bits.
    if backend == "reference":
        return _as_results(call, *reference_forward(call))
    return launch_forward(call, gpu_of(call.q.device))


@define_op(
    "recurrent_gated_delta_rule",
    check=DeltaRule.check,
    fake=DeltaRule.new_outputs,
    fixed={"batch_invariant": True},
)
def recurrent_op(call: DeltaRule, backend: str, launch: Launch) -> tuple[Tensor, Tensor]:
    steps = Steps._make(getattr(call, name) for name in Steps._fields)
    options = Options(call.query_scale, call.l2norm_qk, call.sigmoid_beta, call.beta_scale)
    options = options._replace(lower_bound=call.lower_bound)
    if backend == "reference":
        return _as_results(call, *recurrent_reference(steps, options, call.initial_state))
    output, final_state = call.new_outputs(launch)
    if steps.sequences == 0:
        return output.zero_(), final_state
    # It is only read, so a view needs no detour through its base.
    states = None if call.initial_state is None else PoolView.whole(call.initial_state)
    wanted = final_state if call.output_final_state else None
    launch_recurrence(steps.for_kernels(), options, states, None, output, wanted, launch)
    return output, final_state


def _has_too_many_records(call: DeltaRule) -> bool:
    """The Hopper backward gives even an empty sequence one, which is as large as its state."""
    has_states = call.initial_state is not None or call.output_final_state
    if not call.has_channel_gates or has_states or call.batch_invariant:
        return False
    tokens = call.v.shape[0] * call.v.shape[1]
    return statically_known_true(call.state_shape[0] > MANY_SEQUENCES // 2 + tokens // 32)


def _choose_backward(call: DeltaRuleBackward) -> str:
    chosen = _choose(call.forward)
    suits = call.forward.has_channel_gates or suits_hopper_backward(call.forward)
    suits &= int(call.forward.v.shape[-1]) == DIM  # only the forward has slabs
    suits &= call.forward.backend != "auto" or not _has_too_many_records(call.forward)
    return "triton" if chosen == "cute" and not suits else chosen


@define_op(
    "_chunk_gated_delta_rule_backward",
    choose=_choose_backward,
    fake=lambda call: call.forward.new_gradients(),
    rehearses=("cute",),
)
def backward_op(backward: DeltaRuleBackward, backend: str, launch: Launch) -> list[Tensor]:
    d_output, d_final, call = backward
    if backend == "reference":  # whose own autograd would go on into the caller's graph
        d_final = None if d_final is None else d_final.detach()
        return reference_backward(call, d_output.detach(), d_final)
    is_empty = call.v.numel() == 0 or call.state_shape[0] == 0  # TMA takes no empty tensor
    if backend == "cute" and not is_empty:
        hopper = (
            launch_hopper_channel_backward if call.has_channel_gates else launch_hopper_backward
        )
        return hopper(call, d_output, d_final, gpu_of(call.q.device), launch)
    return launch_backward(call, d_output, d_final, gpu_of(call.q.device))


@chunked_op.register_backward()
@recurrent_op.register_backward()
def delta_rule_gradients(
    call: DeltaRule, d_output: Tensor | None, d_final: Tensor | None
) -> dict[str, Tensor]:
    d_output = torch.zeros_like(call.v) if d_output is None else d_output
    gradients = backward_op(DeltaRuleBackward(d_output, d_final, call))
    return dict(zip(DIFFERENTIABLE, gradients, strict=True))


for op in (chunked_op, recurrent_op):
    op.register_batching(Batching(lambda call: call.cu_seqlens is None, ("A_log", "dt_bias")))
backward_op.register_batching(
    Batching(lambda call: call.forward.cu_seqlens is None and call.forward.A_log is None)
)
