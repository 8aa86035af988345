"""The forward kernel of every norm. Absent tensors are None, and compile to nothing.

A program holds a tile of whole rows in registers, so each input is read and each output written
once. A row too long for that is streamed twice: for its moments, and then for its outputs.
"""

import triton
import triton.language as tl

from gdn_ops._runtime.launch import cdiv
from gdn_ops._runtime.replay import Launch
from gdn_ops.norm.formula import Formula, Inputs, Outputs
from gdn_ops.norm.rows import Rows, dense
from gdn_ops.norm.tiles_triton import (
    activate,
    dropout,
    dropout_mask,
    first_block_mean,
    load_tile,
    load_weight,
    locate_rows,
    mean_and_rstd,
    scale_rows,
    shared_constants,
    sum_pair,
)
from gdn_ops.norm.tiling import forward_tiling


@triton.jit(
    do_not_specialize=["rows", "heads", "x_stride", "x1_stride", "residual_stride", "gate_stride"],
    do_not_specialize_on_alignment=["rowscale", "seed"],
)
def norm_forward_kernel(
    x: tl.tensor,
    x1: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    x_stride: tl.tensor,
    x1_stride: tl.tensor,
    residual_stride: tl.tensor,
    gate_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    weight1: tl.tensor,
    bias1: tl.tensor,
    rowscale: tl.tensor,
    seed: tl.tensor,
    y: tl.tensor,
    y1: tl.tensor,
    summed: tl.tensor,
    kept: tl.tensor,
    kept1: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    eps: tl.tensor,
    dropout_p: tl.tensor,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    COUNT: tl.constexpr,
    CENTER: tl.constexpr,
    SILU: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, token, head = locate_rows(tl.program_id(0), heads, ROWS)
    token *= UNIT
    pivot = tl.zeros((ROWS, 1), tl.float32)
    total, squares = pivot, pivot

    # A row that fits is measured and written in one sweep; a longer one takes a sweep for each.
    SWEEPS: tl.constexpr = 1 if WIDTH <= BLOCK else 2
    for sweep in tl.static_range(SWEEPS):
        for start in range(0, WIDTH, BLOCK):
            # A whole tile, so that parameters are loaded in its layout and need no exchange.
            column = tl.broadcast_to(start + tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
            within = head * WIDTH + column
            mask = (row < rows) & (column < WIDTH)

            s = scale_rows(load_tile(x, x_stride, token, within, mask), rowscale, row, rows)
            s = dropout(s, seed, dropout_p, row, start, 0)
            if x1 is not None:
                s1 = load_tile(x1, x1_stride, token, within, mask)
                s += dropout(s1, seed, dropout_p, row, start, 1)
            if residual is not None:
                s += load_tile(residual, residual_stride, token, within, mask)
            if sweep == SWEEPS - 1:
                # Issued before the sums, whose barriers no load can cross.
                w = load_weight(weight, column, WIDTH, ZERO_CENTERED)
                if gate is not None:
                    g = load_tile(gate, gate_stride, token, within, mask)

            if sweep == 0:
                if CENTER:
                    if start == 0:
                        pivot = first_block_mean(s, WIDTH)
                    c = tl.where(column < WIDTH, s - pivot, 0.0)
                    block_total, block_squares = sum_pair(c, c * c)
                    total += block_total
                    squares += block_squares
                else:
                    squares += tl.sum(s * s, axis=1, keep_dims=True)

            if sweep == SWEEPS - 1:
                mean, rstd = mean_and_rstd(total, squares, eps, COUNT, CENTER)
                n = (s - pivot - mean if CENTER else s) * rstd
                offsets = row * WIDTH + column
                out = n * w
                if bias is not None:
                    out += load_weight(bias, column, WIDTH, False)
                if gate is not None:
                    out *= activate(g, SILU)[0]
                tl.store(y + offsets, out, mask)
                if y1 is not None:
                    out1 = n * load_weight(weight1, column, WIDTH, ZERO_CENTERED)
                    if bias1 is not None:
                        out1 += load_weight(bias1, column, WIDTH, False)
                    tl.store(y1 + offsets, out1, mask)
                if summed is not None:
                    tl.store(summed + offsets, s, mask)
                if kept is not None:
                    keeps = dropout_mask(seed, dropout_p, row, start, 0, BLOCK)
                    tl.store(kept + offsets, keeps, mask)
                if kept1 is not None:
                    keeps1 = dropout_mask(seed, dropout_p, row, start, 1, BLOCK)
                    tl.store(kept1 + offsets, keeps1, mask)


def launch_forward(formula: Formula, inputs: Inputs, outputs: Outputs, launch: Launch) -> None:
    rows = Rows.of(inputs.x, inputs.x1, inputs.residual, inputs.gate)
    tiling = forward_tiling(rows.width, inputs.x.itemsize)
    vectors = (inputs.weight, inputs.bias, inputs.weight1, inputs.bias1, inputs.rowscale)
    launch.triton(
        norm_forward_kernel,
        (cdiv(rows.number, tiling.rows),),
        *(*rows.tensors, *rows.strides, *map(dense, vectors), inputs.seed, *outputs),
        *(rows.number, rows.heads, formula.eps, formula.dropout_p),
        **shared_constants(formula, rows, tiling),
        num_warps=tiling.warps,
    )
