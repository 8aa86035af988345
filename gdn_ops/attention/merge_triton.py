"""Merges the results of a forward pass whose keys were split among several blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import STRIDE_UNIT, cdiv, unit_stride

COLUMNS = 64


@triton.jit
def gated(output: tl.tensor, gate: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """A row with no keys stays zero, whatever its gate holds."""
    return tl.where(lse == -float("inf"), 0.0, output * tl.sigmoid(gate.to(tl.float32)))


@triton.jit(do_not_specialize=["splits", "rows", "tokens", "gate_batch", "gate_token", "gate_head"])
def merge_kernel(
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    gate: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    gate_batch: tl.tensor,
    gate_token: tl.tensor,
    gate_head: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for row in range(tl.program_id(0), tl.where(splits > 1, rows, 0), tl.num_programs(0)):
        head, token, batch = row % HEADS, row // HEADS % tokens, row // HEADS // tokens
        lse_index = (batch * HEADS + head) * tokens + token
        highest, total = -float("inf"), 0.0
        mixed = tl.zeros([COLUMNS], tl.float32)
        for first in range(0, splits, SPLITS):
            parts = (first + tl.arange(0, SPLITS)).to(tl.int64)
            sums = tl.load(partial_lse + parts * rows + lse_index, parts < splits, -float("inf"))
            places = (parts[:, None] * rows + row) * DIM + columns
            inside = (parts[:, None] < splits) & (columns < DIM)
            outputs = tl.load(partial_outputs + places, inside, 0.0)
            higher = tl.maximum(highest, tl.max(sums))
            shift = tl.where(higher == -float("inf"), 0.0, higher)
            weights, decay = tl.exp(sums - shift), tl.exp(highest - shift)
            mixed = mixed * decay + tl.sum(outputs * weights[:, None], 0)
            highest, total = higher, total * decay + tl.sum(weights)
        total = tl.where(total == 0, 1.0, total)
        mixed, row_lse = mixed / total, highest + tl.log(total)
        if gate is not None:
            units = tl.cast(batch, tl.int64) * gate_batch + tl.cast(token, tl.int64) * gate_token
            units += tl.cast(head, tl.int64) * gate_head
            gates = tl.load(gate + units * STRIDE_UNIT + columns, columns < DIM)
            mixed = gated(mixed, gates, row_lse)
        tl.store(output + tl.cast(row, tl.int64) * DIM + columns, mixed, columns < DIM)
        tl.store(lse + lse_index, row_lse, tl.program_id(1) == 0)


def unit_strides(x: Tensor | None) -> list[int]:
    return [0 if x is None else unit_stride(x, dim) for dim in range(3)]


def launch_merge(
    partials: tuple[Tensor, Tensor],
    splits: int,
    gate: Tensor | None,
    outputs: tuple[Tensor, Tensor],
    gpu: Gpu,
) -> None:
    """`partials` hold `splits` fp32 copies of each of `outputs`. One split leaves those alone."""
    batch, tokens, heads, dim = outputs[0].shape
    rows = batch * tokens * heads
    wrap_triton(merge_kernel)[(torch.sym_min(rows, 4 * gpu.sm_count), cdiv(int(dim), COLUMNS))](
        *partials,
        gate,
        *outputs,
        splits,
        rows,
        tokens,
        *unit_strides(gate),
        HEADS=int(heads),
        DIM=int(dim),
        SPLITS=32,
        COLUMNS=COLUMNS,
    )
