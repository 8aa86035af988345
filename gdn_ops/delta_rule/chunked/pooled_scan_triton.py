"""The serial pass over the sequences that are not stepped: from a slot, through each segment.

A scan program fills an SM's shared memory, so even idle ones queue. The grid therefore has a few
*lanes* rather than every sequence, and the lanes take the sequences of `Table.chunked` in turn.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.sequences import sequence_span
from gdn_ops._pools.table_triton import FIELDS, FIRST_SEGMENT, LAST_SEGMENT, SOURCE, Table
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import allow_device_descriptors, cdiv
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.layout import head_strides
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.prepare_triton import Prepared
from gdn_ops.delta_rule.chunked.runs_triton import FORWARD
from gdn_ops.delta_rule.chunked.stream_triton import scan_sequence
from gdn_ops.delta_rule.pool_triton import STATE_GEOMETRY, pool_arguments, state_pointers

PROGRAMS_PER_SM = 8  # more balance unequal sequences better; fewer idle less


@triton.jit(do_not_specialize=["tokens", "slots", *STATE_GEOMETRY])
def pooled_scan_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    triangles: tl.tensor,
    gains: tl.tensor,
    is_split: tl.tensor,
    records: tl.tensor,
    chunked: tl.tensor,
    edges: tl.tensor,
    targets: tl.tensor,
    pool: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    state_offset: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BV - 1) // BV
    program = tl.program_id(0)
    head, left = (program // BLOCKS % HV).to(tl.int64), program % BLOCKS * BV
    column, channel = left + tl.arange(0, BV)[:, None], tl.arange(0, BK)[None, :]
    in_state = ((column < V) | (V % BV == 0)) & (channel < K)
    geometry = (state_offset, slot_stride, head_stride, key_stride, value_stride)

    # What is hoisted out of these loops would take registers from the loop over chunks.
    turn = program // (HV * BLOCKS)
    while tl.condition(turn < tl.load(chunked), disable_licm=True):
        record = records + tl.load(chunked + 1 + turn) * FIELDS
        slot, segment = tl.load(record + SOURCE), tl.load(record + FIRST_SEGMENT)
        source = state_pointers(
            pool, geometry, slot, head, channel, column, K, V, K_CONTIGUOUS, STATE_UNIT
        )
        state = tl.load(source, in_state & (slot >= 0), 0.0).to(tl.float32)
        while tl.condition(segment <= tl.load(record + LAST_SEGMENT), disable_licm=True):
            start, size = sequence_span(edges, segment, tokens)
            # fmt: off
            state = scan_sequence(
                state, (segment, start, size), head, left,
                (q, q_stride, q_head_stride, k, k_stride, k_head_stride),
                (triangles, gains, is_split), (tokens, tokens, slots),
                v, (v_stride, v_head_stride), output, None, edges,
                H, HV, K, V, CHUNK, BK, BV, FORWARD, TMA, STAGES,
            )
            # fmt: on
            slot = tl.load(targets + segment)
            target = state_pointers(
                pool, geometry, slot, head, channel, column, K, V, K_CONTIGUOUS, STATE_UNIT
            )
            tl.store(target, state, in_state & (slot >= 0))
            segment += 1
        turn += tl.num_programs(0) // (HV * BLOCKS)


def launch_pooled_scan(
    call: DeltaRule,
    table: Table,
    plan: Plan,
    prepared: Prepared,
    pool: PoolView,
    output: Tensor,
    gpu: Gpu,
) -> None:
    lane = plan.value_heads * plan.value_blocks
    lanes = torch.sym_min(table.records.shape[0], cdiv(PROGRAMS_PER_SM * gpu.sm_count, lane))
    geometry, layout = pool_arguments(pool)
    allow_device_descriptors()
    wrap_triton(pooled_scan_kernel)[(lanes * lane,)](
        call.q,
        call.k,
        call.v,
        *prepared,
        table.records,
        table.chunked,
        table.segment_cu_seqlens,
        table.targets,
        pool.base,
        output,
        call.k.shape[0],
        prepared.is_split.shape[1],
        *head_strides(call.q),
        *head_strides(call.k),
        *head_strides(call.v),
        *geometry,
        **plan.constants,
        BK=plan.key_block,
        BV=plan.value_block,
        TMA=plan.use_tma,
        STAGES=plan.scan_stages,
        **layout,
        num_warps=4,
        num_stages=1,
    )
