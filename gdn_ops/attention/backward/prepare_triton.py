"""The pass over the output before the main kernels: the gate's gradient and each row's terms.

With P the softmax and dP = dO V^T, the scores' gradient is P (dP - delta), where delta is the row's
sum of P dP. That equals the sum of dO O, which the gate leaves unchanged.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.gates import LOG2_E
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, next_power_of_2
from gdn_ops._runtime.replay import Launch
from gdn_ops.attention.arguments import AttentionBackward, Gradients
from gdn_ops.attention.merge_triton import unit_strides

BLOCK_ELEMENTS = 4096


def stride_names(*tensors: str) -> list[str]:
    return [f"{x}_{dim}_stride" for x in tensors for dim in ("batch", "token", "head")]


class Prepared(NamedTuple):
    d_output: Tensor  # before the gate
    log2_sums: Tensor  # `[B, H, T]`, like the next
    deltas: Tensor


@triton.jit(do_not_specialize=["tokens", *stride_names("do", "output", "gate")])
def prepare_backward_kernel(
    d_output: tl.tensor,
    output: tl.tensor,
    gate: tl.tensor,
    lse: tl.tensor,
    d_ungated: tl.tensor,
    log2_sums: tl.tensor,
    deltas: tl.tensor,
    d_gate: tl.tensor,
    d_q: tl.tensor,
    d_q_sums: tl.tensor,
    tokens: tl.tensor,
    do_batch_stride: tl.tensor,
    do_token_stride: tl.tensor,
    do_head_stride: tl.tensor,
    output_batch_stride: tl.tensor,
    output_token_stride: tl.tensor,
    output_head_stride: tl.tensor,
    gate_batch_stride: tl.tensor,
    gate_token_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(tokens * HEADS, ROWS)
    entry = (tl.program_id(0) // blocks).to(tl.int64)
    rows, columns = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK_D)
    token, head = (rows // HEADS).to(tl.int64), (rows % HEADS).to(tl.int64)
    is_row, terms = token < tokens, (entry * HEADS + head) * tokens + token
    inside = is_row[:, None] & (columns < HEAD_DIM)
    dense = (entry * tokens * HEADS + rows)[:, None] * HEAD_DIM + columns

    row_lse = tl.load(lse + terms, is_row, 0.0)
    units = entry * do_batch_stride + token * do_token_stride + head * do_head_stride
    d_gated = tl.load(d_output + units[:, None] * STRIDE_UNIT + columns, inside, 0.0).to(tl.float32)
    units = entry * output_batch_stride + token * output_token_stride + head * output_head_stride
    products = d_gated * tl.load(output + units[:, None] * STRIDE_UNIT + columns, inside, 0.0)
    has_no_keys = row_lse == -float("inf")  # padding, which may hold anything
    if gate is not None:
        units = entry * gate_batch_stride + token * gate_token_stride + head * gate_head_stride
        logits = tl.load(gate + units[:, None] * STRIDE_UNIT + columns, inside, 0.0).to(tl.float32)
        d_logits = tl.where(has_no_keys[:, None], 0.0, products * tl.sigmoid(-logits))
        tl.store(d_gate + dense, d_logits, inside)
        exact = d_gated * tl.sigmoid(logits)
        rounded = exact.to(d_ungated.dtype.element_ty)
        tl.store(d_ungated + dense, rounded, inside)
        # dP will have this rounding, and it cancels only if delta has it too.
        products *= tl.where(tl.abs(exact) > 1e-30, rounded.to(tl.float32) / exact, 1.0)
    tl.store(log2_sums + terms, tl.where(has_no_keys, float("inf"), row_lse * LOG2_E), is_row)
    tl.store(deltas + terms, tl.sum(products, 1), is_row)
    if d_q_sums is None:
        tl.store(d_q + dense, 0.0, inside & has_no_keys[:, None])
    else:
        tl.store(d_q_sums + dense, 0.0, inside)


def prepare(
    call: AttentionBackward, gradients: Gradients, d_q_sums: Tensor | None, launch: Launch
) -> Prepared:
    """Also zeroes `d_q_sums` or, without them, the rows of `d_q` that no tile will write."""
    d_output, gate = call.d_output, call.forward.gate
    batch, tokens, heads, dim = d_output.shape
    d_ungated = None if gate is None else launch.empty(d_output, d_output.shape)
    terms = [launch.empty(d_output, call.lse.shape, torch.float32) for _ in range(2)]
    rows = BLOCK_ELEMENTS // next_power_of_2(dim)
    launch.triton(
        prepare_backward_kernel,
        (batch * cdiv(tokens * int(heads), rows),),
        d_output,
        call.output,
        gate,
        call.lse,
        d_ungated,
        *terms,
        None if gate is None else gradients.gate,
        gradients.q,
        d_q_sums,
        tokens,
        *(stride for x in (d_output, call.output, gate) for stride in unit_strides(x)),
        HEADS=int(heads),
        HEAD_DIM=int(dim),
        BLOCK_D=next_power_of_2(dim),
        ROWS=rows,
        num_warps=8,
    )
    return Prepared(d_output if d_ungated is None else d_ungated, *terms)
