"""The kernels in order: the forward pass, the backward pass and the pooled prefill."""

from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._pools.routing import Routing
from gdn_ops._pools.table_triton import launch_table
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import UNRECORDED
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.channels.backward import launch_channel_backward
from gdn_ops.delta_rule.chunked.channels.prepare_triton import launch_channel_prepare
from gdn_ops.delta_rule.chunked.gate_gradients_triton import launch_gate_gradients
from gdn_ops.delta_rule.chunked.inter_gradients_triton import launch_inter_gradients
from gdn_ops.delta_rule.chunked.intra_gradients_triton import launch_intra_gradients
from gdn_ops.delta_rule.chunked.layout import kernel_layout, token_rows
from gdn_ops.delta_rule.chunked.plan import Plan, make_plan
from gdn_ops.delta_rule.chunked.pooled_scan_triton import launch_pooled_scan
from gdn_ops.delta_rule.chunked.prepare_triton import Prepared, launch_prepare, new_factors
from gdn_ops.delta_rule.chunked.repeated_key_gradients_triton import launch_repeated_key_gradients
from gdn_ops.delta_rule.chunked.scan_triton import launch_backward_scans, launch_forward_scan
from gdn_ops.delta_rule.recurrent.pooled_steps_triton import launch_pooled_steps


def _prepare(
    call: DeltaRule, sequences: Sequences, plan: Plan, output: Tensor, skipped: Tensor | None = None
) -> tuple[DeltaRule, Prepared]:
    """What a forward scan reads: the call, perhaps with other queries and keys, and the rest."""
    if plan.by_channel:
        return launch_channel_prepare(call, sequences, plan, output, skipped=skipped)
    return call, launch_prepare(call, sequences, plan, output, skipped=skipped)


def launch_forward(call: DeltaRule, gpu: Gpu) -> tuple[Tensor, Tensor]:
    output, final_state = call.new_outputs()
    plan, sequences = make_plan(call, gpu), Sequences.of(call.v, call.cu_seqlens, asserts=True)
    if sequences.number == 0:
        return output.zero_(), final_state
    call = kernel_layout(call)
    call, prepared = _prepare(call, sequences, plan, output)
    wanted_state = final_state if call.output_final_state else None
    launch_forward_scan(call, sequences, plan, prepared, output, wanted_state)
    return output, final_state


def launch_backward(
    call: DeltaRule, d_output: Tensor, d_final: Tensor | None, gpu: Gpu
) -> list[Tensor]:
    """The gradients of the arguments in DIFFERENTIABLE; an absent one's is an empty stand-in."""
    gradients = call.new_gradients()
    plan, sequences = make_plan(call, gpu), Sequences.of(call.v, call.cu_seqlens)
    if sequences.number == 0:
        return [gradient.zero_() for gradient in gradients]
    call, d_output = kernel_layout(call), token_rows(d_output)
    if plan.by_channel:
        launch_channel_backward(call, sequences, plan, d_output, d_final, gradients)
        return gradients

    d_q, d_k, d_v, d_g, d_beta, d_initial, d_A_log, d_dt_bias = gradients
    factors = new_factors(d_v, sequences, plan)
    prepared = launch_prepare(call, sequences, plan, d_v, factors)
    wanted = None if call.initial_state is None else d_initial
    scanned = launch_backward_scans(call, sequences, plan, prepared, d_output, d_final, d_v, wanted)

    inter = launch_inter_gradients(
        call, sequences, plan, d_output, d_final, scanned, prepared.gains, d_q, d_k
    )
    intra = launch_intra_gradients(call, sequences, plan, d_output, scanned, factors, d_q, d_k)
    repeated = launch_repeated_key_gradients(call, sequences, plan, factors, d_output, d_final)
    results = (d_g, d_beta, d_A_log, d_dt_bias)
    launch_gate_gradients(call, sequences, plan, factors, (inter, intra), repeated, results)
    return gradients


def launch_prefill(
    call: DeltaRule, pool: PoolView, routing: Routing, output: Tensor, gpu: Gpu
) -> None:
    """The table, the long sequences, and then the stepped ones. There must be a sequence."""
    plan = make_plan(call, gpu)
    table = launch_table(routing, call.v, pool.shape[0])
    call = kernel_layout(call)
    segments = Sequences(table.segment_cu_seqlens, table.targets.shape[0], call.v.shape[0])
    scanned, prepared = _prepare(call, segments, plan, output, table.stepped)
    launch_pooled_scan(scanned, table, plan, prepared, pool, output, gpu)
    launch_pooled_steps(call, table.steps, plan, pool, output, False, UNRECORDED)
