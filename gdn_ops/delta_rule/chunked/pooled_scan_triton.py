"""The scan over the sequences that are not stepped: from a slot, through each segment.

A scan program fills an SM's shared memory, so even idle ones queue. The grid therefore has a few
persistent workers rather than every sequence, and they take those of `Table.chunked` in turn.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.sequences import sequence_span
from gdn_ops._pools.rounding_triton import dither
from gdn_ops._pools.table_triton import FIELDS, FIRST_SEGMENT, LAST_SEGMENT, SOURCE, Table
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import allow_device_descriptors, cdiv
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.layout import head_strides
from gdn_ops.delta_rule.chunked.mainloop_triton import FORWARD, scan_sequence
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.prepare_triton import Prepared
from gdn_ops.delta_rule.pool_triton import STATE_GEOMETRY, pool_arguments, state_pointers

PROGRAMS_PER_SM = 8  # more balance unequal sequences better; fewer idle less


@triton.jit(do_not_specialize=["tokens", "max_chunks", *STATE_GEOMETRY])
def pooled_scan_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    triangles: tl.tensor,
    gains: tl.tensor,
    is_split: tl.tensor,
    records: tl.tensor,
    chunked: tl.tensor,
    segment_cu_seqlens: tl.tensor,
    targets: tl.tensor,
    pool: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    max_chunks: tl.tensor,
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
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    TMA: tl.constexpr,
    STAGES: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    head, left = (program // BLOCKS % HV).to(tl.int64), program % BLOCKS * BLOCK_V
    column, channel = left + tl.arange(0, BLOCK_V)[:, None], tl.arange(0, BLOCK_K)[None, :]
    in_state = ((column < V) | (V % BLOCK_V == 0)) & (channel < K)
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
            start, seqlen = sequence_span(segment_cu_seqlens, segment, tokens)
            # fmt: off
            state = scan_sequence(
                state, (segment, start, seqlen), head, left,
                (q, q_stride, q_head_stride, k, k_stride, k_head_stride),
                (triangles, gains, is_split), (tokens, tokens, max_chunks),
                v, (v_stride, v_head_stride), output, None, segment_cu_seqlens,
                H, HV, K, V, CHUNK, BLOCK_K, BLOCK_V, FORWARD, TMA, STAGES, BY_CHANNEL,
            )
            # fmt: on
            slot = tl.load(targets + segment)
            target = state_pointers(
                pool, geometry, slot, head, channel, column, K, V, K_CONTIGUOUS, STATE_UNIT
            )
            tl.store(target, dither(state, pool.dtype.element_ty), in_state & (slot >= 0))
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
    programs = plan.value_heads * plan.value_blocks  # of each worker
    most_workers = cdiv(PROGRAMS_PER_SM * gpu.sm_count, programs)
    workers = torch.sym_min(table.records.shape[0], most_workers)
    geometry, layout = pool_arguments(pool)
    allow_device_descriptors()
    wrap_triton(pooled_scan_kernel)[(workers * programs,)](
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
        BLOCK_K=plan.key_block,
        BLOCK_V=plan.value_block,
        TMA=plan.use_tma,
        STAGES=plan.scan_stages,
        BY_CHANNEL=plan.by_channel,
        **layout,
        num_warps=4,
        num_stages=1,
    )
