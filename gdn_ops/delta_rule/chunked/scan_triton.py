"""The scans, which carry each head's state or its gradient through a sequence's chunks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._runtime.launch import allow_device_descriptors
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.layout import head_strides, state_layout
from gdn_ops.delta_rule.chunked.mainloop_triton import BACKWARD, FORWARD, RECOMPUTE, scan_program
from gdn_ops.delta_rule.chunked.plan import Plan
from gdn_ops.delta_rule.chunked.prepare_triton import Prepared


class Scanned(NamedTuple):
    """What the backward pass's two scans leave."""

    corrections: Tensor  # u, [B * T, HV, V]
    d_value: Tensor  # likewise
    states: Tensor  # before each chunk, transposed: [HV, `Sequences.state_slots`, padded V, K]
    d_states: Tensor  # after each chunk, likewise


@triton.jit(
    do_not_specialize=["length", "tokens", "max_chunks"],
    do_not_specialize_on_alignment=["cu_seqlens"],
)
def forward_scan_kernel(
    q: tl.tensor,
    k: tl.tensor,
    triangles: tl.tensor,
    gains: tl.tensor,
    is_split: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    max_chunks: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    initial_state: tl.tensor,
    state_stride: tl.tensor,
    state_head_stride: tl.tensor,
    state_row_stride: tl.tensor,
    output: tl.tensor,
    final_state: tl.tensor,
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
) -> None:
    # fmt: off
    scan_program(
        tl.program_id(0), (q, q_stride, q_head_stride, k, k_stride, k_head_stride),
        (triangles, gains, is_split), (length, tokens, max_chunks),
        v, (v_stride, v_head_stride),
        initial_state, (state_stride, state_head_stride, state_row_stride),
        output, final_state, None, cu_seqlens,
        H, HV, K, V, CHUNK, BLOCK_K, BLOCK_V, FORWARD, K_CONTIGUOUS, TMA, STAGES, BY_CHANNEL,
    )
    # fmt: on


@triton.jit(
    do_not_specialize=["length", "tokens", "max_chunks"],
    do_not_specialize_on_alignment=["cu_seqlens"],
)
def backward_scans_kernel(
    q: tl.tensor,
    k: tl.tensor,
    triangles: tl.tensor,
    gains: tl.tensor,
    is_split: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    max_chunks: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    initial_state: tl.tensor,
    state_stride: tl.tensor,
    state_head_stride: tl.tensor,
    state_row_stride: tl.tensor,
    d_output: tl.tensor,
    do_stride: tl.tensor,
    do_head_stride: tl.tensor,
    d_final: tl.tensor,
    d_final_stride: tl.tensor,
    d_final_head_stride: tl.tensor,
    d_final_row_stride: tl.tensor,
    corrections: tl.tensor,
    d_value: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    d_initial: tl.tensor,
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
    D_K_CONTIGUOUS: tl.constexpr,
) -> None:
    """The recomputation and the backward scan are independent, so they share the GPU."""
    queries_and_keys = (q, q_stride, q_head_stride, k, k_stride, k_head_stride)
    prepared, sizes = (triangles, gains, is_split), (length, tokens, max_chunks)
    # fmt: off
    if tl.program_id(1) == 0:
        scan_program(
            tl.program_id(0), queries_and_keys, prepared, sizes,
            d_output, (do_stride, do_head_stride),
            d_final, (d_final_stride, d_final_head_stride, d_final_row_stride),
            d_value, d_initial, d_states, cu_seqlens,
            H, HV, K, V, CHUNK, BLOCK_K, BLOCK_V,
            BACKWARD, D_K_CONTIGUOUS, TMA, STAGES, BY_CHANNEL,
        )
    else:
        scan_program(
            tl.program_id(0), queries_and_keys, prepared, sizes,
            v, (v_stride, v_head_stride),
            initial_state, (state_stride, state_head_stride, state_row_stride),
            corrections, None, states, cu_seqlens,
            H, HV, K, V, CHUNK, BLOCK_K, BLOCK_V,
            RECOMPUTE, K_CONTIGUOUS, TMA, STAGES, BY_CHANNEL,
        )
    # fmt: on


def _common_arguments(
    call: DeltaRule, sequences: Sequences, plan: Plan, prepared: Prepared
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    state, state_strides, k_contiguous = state_layout(call.initial_state)
    sizes = (sequences.length, call.k.shape[0], sequences.max_chunks(plan.chunk))
    arguments = (
        *(call.q, call.k, *prepared, sequences.cu_seqlens, *sizes),
        *(*head_strides(call.q), *head_strides(call.k)),
        *(call.v, *head_strides(call.v), state, *state_strides),
    )
    return arguments, {
        **plan.constants,
        "BLOCK_K": plan.key_block,
        "BLOCK_V": plan.value_block,
        "TMA": plan.use_tma,
        "STAGES": plan.scan_stages,
        "BY_CHANNEL": plan.by_channel,
        "K_CONTIGUOUS": k_contiguous,
        "num_warps": 4,
        "num_stages": 1,
    }


def launch_forward_scan(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    prepared: Prepared,
    output: Tensor,
    final_state: Tensor | None,
) -> None:
    arguments, constants = _common_arguments(call, sequences, plan, prepared)
    grid = (sequences.number * plan.value_heads * plan.value_blocks,)
    allow_device_descriptors()
    wrap_triton(forward_scan_kernel)[grid](*arguments, output, final_state, **constants)


def launch_backward_scans(
    call: DeltaRule,
    sequences: Sequences,
    plan: Plan,
    prepared: Prepared,
    d_output: Tensor,
    d_final: Tensor | None,
    d_value: Tensor,
    d_initial: Tensor | None,
) -> Scanned:
    rows = plan.value_blocks * plan.value_block
    new = call.v.new_empty
    slots = (sequences.state_slots(plan.chunk, x) for x in (call.initial_state, d_final))
    states = (new(plan.value_heads, count, rows, plan.key_dim) for count in slots)
    scanned = Scanned(new(call.v.shape), d_value, *states)
    arguments, constants = _common_arguments(call, sequences, plan, prepared)
    d_final, d_final_strides, k_contiguous = state_layout(d_final)
    grid = (sequences.number * plan.value_heads * plan.value_blocks, 2)
    allow_device_descriptors()
    wrap_triton(backward_scans_kernel)[grid](
        *arguments,
        d_output,
        *head_strides(d_output),
        d_final,
        *d_final_strides,
        *scanned,
        d_initial,
        **constants,
        D_K_CONTIGUOUS=k_contiguous,
    )
    return scanned
