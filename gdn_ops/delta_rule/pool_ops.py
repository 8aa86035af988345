"""The delta rule's ops over a pool of states: the update for decoding, and the prefill."""

from torch import Tensor

from gdn_ops._pools.routing import Routing
from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.ops import define_op
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.chunked.passes import launch_prefill
from gdn_ops.delta_rule.chunked.reference import prefill_reference
from gdn_ops.delta_rule.chunked.sm90.forward.launch import launch_hopper_prefill
from gdn_ops.delta_rule.ops import choose_chunked_backend
from gdn_ops.delta_rule.pool_arguments import Prefill, Update
from gdn_ops.delta_rule.recurrent.launch_cute import launch_update, unsupported_reason
from gdn_ops.delta_rule.recurrent.recurrence_triton import launch_recurrence
from gdn_ops.delta_rule.recurrent.reference import update_reference


def choose_update_backend(backend: str, pool: Tensor) -> str:
    return choose_backend(backend, pool.device, unsupported_reason(pool), prefer_cute=True)


def _new_output(call: Update | Prefill) -> Tensor:
    return call.v.new_empty(call.v.shape)


@define_op(
    "gated_delta_rule_update",
    check=Update.check,
    choose=lambda call: choose_update_backend(call.backend, call.pool),
    fake=_new_output,
    mutates=("pool",),
    trains_with="chunk_gated_delta_rule",
)
def update_op(call: Update, backend: str, launch: Launch) -> Tensor:
    steps, options, v, pool = call.steps(), call.options(), call.v, call.pool
    if backend == "reference":
        return update_reference(steps, options, pool, call.indices).view(v.shape)
    if call.indices.shape[0] == 0 or v.numel() == 0:
        return v.new_zeros(v.shape)
    steps, indices, output = (
        steps.for_kernels(),
        call.indices.contiguous(),
        launch.empty(v, v.shape),
    )
    if backend == "cute":
        launch_update(steps, options, pool, indices, output, launch)
    else:
        launch_recurrence(steps, options, PoolView.of(pool), indices, output, None, launch)
    return output


@define_op(
    "gated_delta_rule_prefill",
    check=Prefill.check,
    choose=lambda call: choose_chunked_backend(call.backend, call.q, *call.pool.shape[2:]),
    fake=_new_output,
    mutates=("pool",),
    trains_with="chunk_gated_delta_rule",
)
def prefill_op(call: Prefill, backend: str, launch: Launch) -> Tensor:
    rule, routing, gpu = call.as_delta_rule(), Routing.of(call), gpu_of(call.q.device)
    if backend == "reference":
        return prefill_reference(rule, call.pool, routing)
    if call.indices.shape[0] == 0:
        return call.v.new_zeros(call.v.shape)
    if backend == "cute" and call.v.numel() > 0:  # TMA takes no empty tensor
        return launch_hopper_prefill(rule, call.pool, routing, gpu, launch)
    return launch_prefill(rule, PoolView.of(call.pool), routing, gpu)
