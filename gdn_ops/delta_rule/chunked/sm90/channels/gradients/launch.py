"""The gradients of q, k, g and beta, from what the backward's scans leave."""

import torch
from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._runtime.cute_cache import cached_kernel
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.replay import UNRECORDED, Launch
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.scan_triton import Scanned
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.table_triton import (
    FIELDS,
    chunk_table_kernel,
    sum_parameters_kernel,
)
from gdn_ops.delta_rule.chunked.sm90.channels.gradients.variant import (
    GROUP_SUMS,
    Addresses,
    Sizes,
    Strides,
    Variant,
)
from gdn_ops.delta_rule.chunked.sm90.forward.variant import CHUNK, DIM


def _variant_of(call: DeltaRule, plan: Plan) -> Variant:
    return Variant(
        g=call.g.dtype,
        beta=call.beta.dtype,
        A_log=None if call.A_log is None else call.A_log.dtype,
        dt_bias=None if call.dt_bias is None else call.dt_bias.dtype,
        is_bounded=call.lower_bound is not None,
        l2norm_qk=call.l2norm_qk,
        sigmoid_beta=call.sigmoid_beta,
        is_grouped=plan.value_heads > plan.key_heads,
    )


def new_tables(
    call: DeltaRule, sequences: Sequences, launch: Launch = UNRECORDED
) -> tuple[Tensor, Tensor | None]:
    """Room for each chunk's place, and for its terms of the gate parameters' gradients."""
    chunks, heads = sequences.max_chunks(CHUNK), call.v.shape[1]
    table = launch.empty(call.v, (chunks, FIELDS.value), torch.int32)
    if call.A_log is None:
        return table, None
    return table, launch.empty(call.v, (chunks, heads, 2, DIM), torch.float32)


def launch_gradients(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    cotangents: tuple[Tensor, Tensor | None],
    scanned: Scanned,
    inverses: Tensor,
    tables: tuple[Tensor, Tensor | None],
    gradients: list[Tensor],
    gpu: Gpu,
    launch: Launch = UNRECORDED,
) -> None:
    """Fill `gradients` but for those of v and the initial state. `scanned` has the residuals.

    `inverses` is fp32 [HV, chunks, 10, 16, 16]: the lower triangle's blocks, row by row. In a
    block's row, entries 4 c to 4 c + 3 are those of the columns 2 c, 2 c + 1, 2 c + 8 and 2 c + 9.
    """
    from gdn_ops.delta_rule.chunked.sm90.channels.gradients.kernel_cute import compile_gradients

    d_q, d_k, _, d_g, d_beta, _, d_A_log, d_dt_bias = gradients
    variant, heads = _variant_of(call, plan), plan.value_heads
    max_chunks = sequences.max_chunks(CHUNK)
    blocks = min(gpu.sm_count, max_chunks * plan.key_heads)
    (d_output, d_final), (table, d_parameters), group_sums = cotangents, tables, None
    if variant.is_grouped:
        group_sums = launch.empty(d_q, (blocks, GROUP_SUMS), torch.float32)

    launch.triton(
        chunk_table_kernel,
        (max_chunks,),
        *(table, d_q, d_k, d_g, d_beta, *sequences),
        H=plan.key_heads,
        HV=heads,
        K=DIM,
        CHUNK=CHUNK,
        SKIPS_ZEROS=sequences.skips_zeros(call.initial_state),
        D_SKIPS_ZEROS=sequences.skips_zeros(d_final),
    )
    strided = (call.q, call.k, call.g, d_output, call.beta)
    given = (*strided, call.A_log, call.dt_bias, *scanned, inverses)
    slots = (scanned.states.shape[1], scanned.d_states.shape[1])
    head_counts = (plan.key_heads, heads, heads // plan.key_heads)
    launch.cute(
        cached_kernel(compile_gradients, variant, 90),
        Addresses._make((*given, table, group_sums, d_parameters, d_q, d_k, d_g, d_beta)),
        Sizes(blocks, *divmod(blocks, plan.key_heads), max_chunks, *slots, *head_counts),
        Strides._make(x.stride()[:2] for x in strided),
        *(float(x) for x in (call.query_scale, call.beta_scale, call.lower_bound or 0)),
    )
    if d_parameters is not None:
        wanted = (d_A_log, None if call.dt_bias is None else d_dt_bias)
        arguments = (table, d_parameters, *wanted, max_chunks)
        launch.triton(sum_parameters_kernel, (heads, 2), *arguments, HV=heads, K=DIM, num_warps=8)
