"""The stepped sequences of a prefill, token by token, with decode's arithmetic and tiling."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from gdn_ops._pools.layout import state_layout
from gdn_ops._pools.rounding_triton import dither
from gdn_ops._pools.table_triton import STEP_FIELDS
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, next_power_of_2, pdl_options
from gdn_ops._runtime.pool_view import PoolView
from gdn_ops._runtime.replay import Launch
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.layout import head_strides
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.pool_triton import STATE_GEOMETRY, pool_arguments, state_pointers
from gdn_ops.delta_rule.recurrent.recurrence_triton import (
    choose_tiling,
    gate_decay,
    load_gate,
    recurrent_step,
)

_INPUT_STRIDES = [f"{x}_{stride}" for x in "qkv" for stride in ("stride", "head_stride")]


@triton.jit(
    do_not_specialize=[*_INPUT_STRIDES, "a_stride", "a_head_stride", "b_stride", *STATE_GEOMETRY],
    do_not_specialize_on_alignment=["a", "b", "A_log", "dt_bias"],
)
def pooled_steps_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    steps: tl.tensor,
    pool: tl.tensor,
    output: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    a_stride: tl.tensor,
    a_head_stride: tl.tensor,
    b_stride: tl.tensor,
    state_offset: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    scale: tl.tensor,
    beta_scale: tl.tensor,
    lower_bound: tl.tensor,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    L2NORM: tl.constexpr,
    CHANNEL_GATES: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr,
    STATE_UNIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    sequence, head = program // (HV * BLOCKS), (program // BLOCKS % HV).to(tl.int64)
    if PDL and program == tl.num_programs(0) - 1:
        gdc_wait()  # this kernel needs nothing of the scan, but must not end before it
    # All before the branch, so that the loads overlap.
    record = steps + sequence * STEP_FIELDS
    start, seqlen = tl.load(record), tl.load(record + 1)
    slot, last_slot = tl.load(record + 2), tl.load(record + 3)
    if seqlen < 0:
        return

    channel, column = tl.arange(0, BLOCK_K), program % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    in_key, in_value = channel < K, (column < V) | (V % BLOCK_V == 0)
    in_state = in_key[:, None] & in_value[None, :]
    rows, columns = channel[:, None], column[None, :]
    geometry = (state_offset, slot_stride, head_stride, key_stride, value_stride)
    source = state_pointers(
        pool, geometry, slot, head, rows, columns, K, V, K_CONTIGUOUS, STATE_UNIT
    )
    state = tl.load(source, in_state & (slot >= 0), 0.0).to(tl.float32)
    if A_log is not None:
        A_log = tl.load(A_log + head).to(tl.float32)
        dt_bias = load_gate(dt_bias + head * (K if CHANNEL_GATES else 1), channel, K, CHANNEL_GATES)

    key_head = head // (HV // H)
    for token in range(start, start + seqlen):
        t = tl.cast(token, tl.int64)
        query = q + (t * q_stride + key_head * q_head_stride) * STRIDE_UNIT + channel
        key = k + (t * k_stride + key_head * k_head_stride) * STRIDE_UNIT + channel
        value = v + (t * v_stride + head * v_head_stride) * STRIDE_UNIT + column
        gate = a + t * a_stride + (head * a_head_stride if CHANNEL_GATES else head)
        raw = load_gate(gate, channel, K, CHANNEL_GATES)
        beta = tl.load(b + t * b_stride + head).to(tl.float32)
        if A_log is not None:
            beta = tl.sigmoid(beta)
        state, o = recurrent_step(
            state,
            tl.load(query, in_key, 0.0).to(tl.float32),
            tl.load(key, in_key, 0.0).to(tl.float32),
            tl.load(value, in_value, 0.0).to(tl.float32),
            gate_decay(raw, A_log, dt_bias, 1.0, 20.0, lower_bound),
            beta * tl.cast(beta_scale, tl.float32),
            L2NORM,
        )
        tl.store(output + (t * HV + head) * V + column, o * tl.cast(scale, tl.float32), in_value)

    target = state_pointers(
        pool, geometry, last_slot, head, rows, columns, K, V, K_CONTIGUOUS, STATE_UNIT
    )
    tl.store(target, dither(state, pool.dtype.element_ty), in_state & (last_slot >= 0))


def launch_pooled_steps(
    call: DeltaRule,
    steps: Tensor,
    plan: Plan,
    pool: PoolView,
    output: Tensor,
    beside_scan: bool,
    launch: Launch,
) -> None:
    """`beside_scan` starts it on the SMs left idle by the Hopper scan, launched just before."""
    tiling = choose_tiling(state_layout(pool), pool.base.element_size(), plan.key_block, True)
    columns = min(tiling.columns, next_power_of_2(plan.value_dim))
    geometry, layout = pool_arguments(pool)
    grid = (steps.shape[0] * plan.value_heads * cdiv(plan.value_dim, columns),)
    strides = [stride for x in (call.q, call.k, call.v) for stride in head_strides(x)]
    strides += [*call.g.stride()[:2], call.beta.stride(0)]
    numbers = (*strides, *geometry, call.query_scale, call.beta_scale, call.lower_bound)
    constants = {
        "H": plan.key_heads,
        "HV": plan.value_heads,
        "K": plan.key_dim,
        "V": plan.value_dim,
        "BLOCK_K": plan.key_block,
        "BLOCK_V": columns,
        "L2NORM": call.l2norm_qk,
        "CHANNEL_GATES": plan.by_channel,
        **layout,
    }
    pdl = pdl_options(output) if beside_scan else {"PDL": False}
    arguments = (*call.per_token, call.A_log, call.dt_bias, steps, pool.base, output, *numbers)
    launch.triton(pooled_steps_kernel, grid, *arguments, **constants, **pdl, num_warps=tiling.warps)
