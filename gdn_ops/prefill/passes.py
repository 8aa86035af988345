"""The delta rule's prefill in Triton: the table, the long sequences, the stepped ones."""

from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._pools.routing import Routing
from gdn_ops._pools.table_triton import launch_table
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import on_device_of
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.layout import kernel_layout
from gdn_ops.delta_rule.chunked.plan import make_plan
from gdn_ops.delta_rule.chunked.pooled_scan_triton import launch_pooled_scan
from gdn_ops.delta_rule.chunked.prepare_triton import launch_prepare
from gdn_ops.delta_rule.recurrent.pooled_steps_triton import launch_pooled_steps


def launch_triton(call: DeltaRule, pool: PoolView, routing: Routing, gpu: Gpu) -> Tensor:
    if routing.indices.shape[0] == 0:
        return call.v.new_zeros(call.v.shape)
    with on_device_of(call.v):
        output, plan = call.v.new_empty(call.v.shape), make_plan(call, gpu)
        table = launch_table(routing, call.v, pool.shape[0])
        call = kernel_layout(call)
        segments = Sequences(table.segment_cu_seqlens, table.targets.shape[0], call.v.shape[0])
        prepared = launch_prepare(call, segments, plan, output, skipped=table.stepped)
        launch_pooled_scan(call, table, plan, prepared, pool, output, gpu)
        launch_pooled_steps(call, table.steps, plan, pool, output, beside_scan=False)
    return output
