"""The launches of the delta rule's prefill: the table, the long sequences, the stepped ones."""

from torch import Tensor

from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import on_device_of
from gdn_ops._runtime.pool import PoolView
from gdn_ops._runtime.sequences import Sequences
from gdn_ops.chunk.arguments import DeltaRule
from gdn_ops.chunk.hopper.launch import launch_hopper_routes
from gdn_ops.chunk.hopper.variant import Routes
from gdn_ops.chunk.layout import kernel_layout
from gdn_ops.chunk.plan import make_plan
from gdn_ops.chunk.prepare_triton import launch_prepare
from gdn_ops.prefill.routing import Routing
from gdn_ops.prefill.scan_triton import launch_pooled_scan
from gdn_ops.prefill.steps_triton import launch_pooled_steps
from gdn_ops.prefill.table_triton import launch_table


def launch_triton(call: DeltaRule, pool: PoolView, routing: Routing, gpu: Gpu) -> Tensor:
    if routing.indices.shape[0] == 0:
        return call.v.new_zeros(call.v.shape)
    with on_device_of(call.v):
        output, plan = call.v.new_empty(call.v.shape), make_plan(call, gpu)
        table = launch_table(routing, call.v, pool.shape[0])
        call = kernel_layout(call)
        segments = Sequences(table.edges, table.targets.shape[0], call.v.shape[0])
        prepared = launch_prepare(call, segments, plan, output, skipped=table.stepped)
        launch_pooled_scan(call, table, plan, prepared, pool, output, gpu)
        launch_pooled_steps(call, table, plan, pool, output, beside_scan=False)
    return output


def launch_hopper(call: DeltaRule, pool: PoolView, routing: Routing, gpu: Gpu) -> Tensor:
    """Not traceable."""
    if routing.indices.shape[0] == 0:
        return call.v.new_zeros(call.v.shape)
    with on_device_of(call.v):
        # Any copies come first, so that the stepped sequences' kernel follows the scan at once.
        rows, plan = kernel_layout(call), make_plan(call, gpu)
        table = launch_table(routing, call.v, pool.shape[0])
        has_tokens = call.v.numel() > 0  # TMA takes no empty tensor, and all sequences are stepped
        if has_tokens:
            packed = DeltaRule(*(x[None] for x in rows[:5]), *rows[5:])
            packed = packed._replace(cu_seqlens=table.bounds, output_final_state=False)
            routes = Routes(table.records, table.edges, table.targets)
            output = launch_hopper_routes(packed, pool.tensor(), routes, gpu).view(call.v.shape)
        else:
            output = call.v.new_empty(call.v.shape)
        launch_pooled_steps(rows, table, plan, pool, output, beside_scan=has_tokens)
    return output
