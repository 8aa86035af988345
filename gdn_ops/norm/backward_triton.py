"""The backward kernel of every norm. Absent tensors are None, and compile to nothing.

With dn the gradient of the normalised row n, that of the sum s is

    ds = rstd * (dn - n * sum(dn * n) / count - mean(dn))      the last term for LayerNorm only

The moments of s are taken again, beside those two sums: s is read anyway, and forward then has
nothing to save. Each program walks a fixed set of tiles and keeps partial sums of the parameters'
gradients, which a second kernel adds up in a fixed order. So the result is deterministic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import cdiv, next_power_of_2
from gdn_ops._runtime.replay import Launch
from gdn_ops.norm.formula import Formula, InputGradients, OutputGradients, Saved
from gdn_ops.norm.rows import Rows, dense
from gdn_ops.norm.tiles_triton import (
    activate,
    dropout,
    first_block_mean,
    load_tile,
    load_weight,
    locate_rows,
    mean_and_rstd,
    scale_rows,
    shared_constants,
    sum_pair,
)
from gdn_ops.norm.tiling import WIDEST_REGISTER_PARTIAL, backward_tiling

# Takes dy, x and weight, then the gradients of x and weight; an unwanted one is None.


@triton.jit
def accumulate(
    partials: tl.tensor,
    acc: tl.tensor,
    addend: tl.tensor,
    column: tl.tensor,
    begun: tl.tensor,
    WIDTH: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
) -> tl.tensor:
    """Add a tile to this program's partial sum of a gradient. Return the accumulator."""
    if partials is not None:
        if IN_REGISTERS:
            acc += addend
        else:
            partial = partials + tl.program_id(0).to(tl.int64) * WIDTH + column
            earlier = tl.load(partial, (column < WIDTH) & begun, other=0.0)
            tl.store(partial, earlier + tl.sum(addend, axis=0, keep_dims=True), column < WIDTH)
    return acc


@triton.jit
def store_partial(partials: tl.tensor, acc: tl.tensor, WIDTH: tl.constexpr) -> None:
    if partials is not None:
        column = tl.arange(0, acc.shape[1])
        partial = partials + tl.program_id(0).to(tl.int64) * WIDTH + column
        tl.store(partial, tl.sum(acc, axis=0), column < WIDTH)


@triton.jit(
    do_not_specialize=[
        "rows",
        "heads",
        "dy_stride",
        "dy1_stride",
        "dsummed_stride",
        "x_stride",
        "x1_stride",
        "summed_stride",
        "gate_stride",
    ],
    do_not_specialize_on_alignment=["rowscale", "seed"],
)
def norm_backward_kernel(
    dy: tl.tensor,
    dy1: tl.tensor,
    dsummed: tl.tensor,
    x: tl.tensor,
    x1: tl.tensor,
    summed: tl.tensor,
    gate: tl.tensor,
    dy_stride: tl.tensor,
    dy1_stride: tl.tensor,
    dsummed_stride: tl.tensor,
    x_stride: tl.tensor,
    x1_stride: tl.tensor,
    summed_stride: tl.tensor,
    gate_stride: tl.tensor,
    weight: tl.tensor,
    weight1: tl.tensor,
    rowscale: tl.tensor,
    seed: tl.tensor,
    dx: tl.tensor,
    dx1: tl.tensor,
    dresidual: tl.tensor,
    dgate: tl.tensor,
    drowscale: tl.tensor,
    dw_partials: tl.tensor,
    db_partials: tl.tensor,
    dw1_partials: tl.tensor,
    db1_partials: tl.tensor,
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
    STAGES: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
) -> None:
    dw = tl.zeros((ROWS, BLOCK), tl.float32)
    db, dw1, db1 = dw, dw, dw
    if IN_REGISTERS:
        hoisted_w = load_weight(weight, tl.arange(0, BLOCK)[None, :], WIDTH, ZERO_CENTERED)
        hoisted_w1 = load_weight(weight1, tl.arange(0, BLOCK)[None, :], WIDTH, ZERO_CENTERED)

    SWEEPS: tl.constexpr = 1 if WIDTH <= BLOCK else 2
    tiles = ((tl.cast(rows, tl.int64) + (ROWS - 1)) // ROWS).to(tl.int32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row, token, head = locate_rows(tile, heads, ROWS)
        token *= UNIT
        pivot = tl.zeros((ROWS, 1), tl.float32)
        total, squares, dn_total, dn_dot_s, drow = pivot, pivot, pivot, pivot, pivot
        for sweep in tl.static_range(SWEEPS):
            for start in range(0, WIDTH, BLOCK):
                column = start + tl.arange(0, BLOCK)[None, :]
                within = head * WIDTH + column
                mask = (row < rows) & (column < WIDTH)

                if summed is not None:
                    s = load_tile(summed, summed_stride, token, within, mask)
                else:
                    s = scale_rows(load_tile(x, x_stride, token, within, mask), rowscale, row, rows)
                    s = dropout(s, seed, dropout_p, row, start, 0)
                    if x1 is not None:
                        s1 = load_tile(x1, x1_stride, token, within, mask)
                        s += dropout(s1, seed, dropout_p, row, start, 1)
                dout = load_tile(dy, dy_stride, token, within, mask)
                daffine = dout
                if gate is not None:
                    activation, derivative = activate(
                        load_tile(gate, gate_stride, token, within, mask), SILU
                    )
                    daffine *= activation
                w = hoisted_w if IN_REGISTERS else load_weight(weight, column, WIDTH, ZERO_CENTERED)
                dn = daffine * w
                if dy1 is not None:
                    dout1 = load_tile(dy1, dy1_stride, token, within, mask)
                    if IN_REGISTERS:
                        dn += dout1 * hoisted_w1
                    else:
                        dn += dout1 * load_weight(weight1, column, WIDTH, ZERO_CENTERED)
                if dsummed is not None and sweep == SWEEPS - 1:
                    ds_residual = load_tile(dsummed, dsummed_stride, token, within, mask)

                if CENTER:
                    if sweep == 0:
                        if start == 0:
                            pivot = first_block_mean(s, WIDTH)
                    s = tl.where(column < WIDTH, s - pivot, 0.0)
                if sweep == 0:
                    block_squares, block_dot = sum_pair(s * s, dn * s)
                    squares += block_squares
                    dn_dot_s += block_dot
                    if CENTER:
                        block_total, block_dn_total = sum_pair(s, dn)
                        total += block_total
                        dn_total += block_dn_total

                if sweep == SWEEPS - 1:
                    mean, rstd = mean_and_rstd(total, squares, eps, COUNT, CENTER)
                    # With eps = 0, a row past the end would put 0 * inf into the partial sums.
                    rstd = tl.where(row < rows, rstd, 0.0)
                    n = (s - mean if CENTER else s) * rstd
                    dn_dot_n = (dn_dot_s - mean * dn_total if CENTER else dn_dot_s) * rstd
                    if CENTER:
                        dn -= dn_total * (1.0 / COUNT)
                    ds = (dn - n * (dn_dot_n * (1.0 / COUNT))) * rstd
                    if dsummed is not None:
                        ds += ds_residual

                    offsets = row * WIDTH + column
                    dscaled = dropout(ds, seed, dropout_p, row, start, 0)
                    if dx is not None:
                        tl.store(dx + offsets, scale_rows(dscaled, rowscale, row, rows), mask)
                    if dx1 is not None:
                        tl.store(dx1 + offsets, dropout(ds, seed, dropout_p, row, start, 1), mask)
                    if dresidual is not None:
                        tl.store(dresidual + offsets, ds, mask)
                    if dgate is not None:
                        tl.store(dgate + offsets, dout * w * derivative * n, mask)
                    if drowscale is not None:
                        unscaled = load_tile(x, x_stride, token, within, mask)
                        drow += tl.sum(dscaled * unscaled, axis=1, keep_dims=True)

                    begun = tile > tl.program_id(0)
                    dw = accumulate(
                        dw_partials, dw, daffine * n, column, begun, WIDTH, IN_REGISTERS
                    )
                    db = accumulate(db_partials, db, daffine, column, begun, WIDTH, IN_REGISTERS)
                    if dy1 is not None:
                        dw1 = accumulate(
                            dw1_partials, dw1, dout1 * n, column, begun, WIDTH, IN_REGISTERS
                        )
                        db1 = accumulate(
                            db1_partials, db1, dout1, column, begun, WIDTH, IN_REGISTERS
                        )
        if drowscale is not None:
            tl.store(drowscale + row, drow, row < rows)
        if not IN_REGISTERS:
            tl.debug_barrier()  # the next tile reads the partial sums that this one wrote

    if IN_REGISTERS:
        store_partial(dw_partials, dw, WIDTH)
        store_partial(db_partials, db, WIDTH)
        store_partial(dw1_partials, dw1, WIDTH)
        store_partial(db1_partials, db1, WIDTH)


def launch_backward(
    formula: Formula,
    saved: Saved,
    incoming: OutputGradients,
    gradients: InputGradients,
    gpu: Gpu,
    launch: Launch,
) -> None:
    rows = Rows.of(*incoming, saved.x, saved.x1, saved.summed, saved.gate)
    parameters = (gradients.weight, gradients.bias, gradients.weight1, gradients.bias1)
    sums_rows = any(gradient is not None for gradient in parameters)
    bytes_read = sum(tensor.itemsize for tensor in rows.tensors if tensor is not None)
    tiling = backward_tiling(rows.width, bytes_read, sums_rows)
    most_programs = gpu.sm_count * tiling.programs_per_sm
    shape = (most_programs, rows.width)
    partials = [x if x is None else launch.empty(x, shape, torch.float32) for x in parameters]
    programs = cdiv(rows.number, tiling.rows)
    if sums_rows:
        programs = torch.sym_min(programs, most_programs)  # type: ignore[assignment]
    vectors = map(dense, (saved.weight, saved.weight1, saved.rowscale))
    outputs = (gradients.x, gradients.x1, gradients.residual, gradients.gate, gradients.rowscale)
    launch.triton(
        norm_backward_kernel,
        (programs,),
        *(*rows.tensors, *rows.strides, *vectors, saved.seed, *outputs, *partials),
        *(rows.number, rows.heads, formula.eps, formula.dropout_p),
        **shared_constants(formula, rows, tiling),
        STAGES=tiling.stages,
        IN_REGISTERS=rows.width <= min(tiling.block, WIDEST_REGISTER_PARTIAL),
        num_warps=tiling.warps,
    )
    for partial, gradient in zip(partials, parameters, strict=True):
        if partial is not None and gradient is not None:
            _launch_sum_partials(partial, programs, gradient, launch)


@triton.jit(do_not_specialize=["programs"])
def sum_partials_kernel(
    partials: tl.tensor,
    gradient: tl.tensor,
    programs: tl.tensor,
    WIDTH: tl.constexpr,
    PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((PARTIALS, BLOCK), tl.float32)
    for first in range(0, programs, PARTIALS):
        program = tl.cast(first, tl.int64) + tl.arange(0, PARTIALS)[:, None]
        mask = (program < programs) & (column < WIDTH)
        total += tl.load(partials + program * WIDTH + column, mask, other=0.0)
    tl.store(gradient + column, tl.sum(total, axis=0), column < WIDTH)


def _launch_sum_partials(partials: Tensor, programs: int, gradient: Tensor, launch: Launch) -> None:
    width = int(gradient.shape[0])
    # About 128 programs whatever the width, so that each has few loads to wait for.
    block = min(max(next_power_of_2(width) // 128, 8), 512)
    grid, sizes = (cdiv(width, block),), {"WIDTH": width, "PARTIALS": 8192 // block, "BLOCK": block}
    launch.triton(sum_partials_kernel, grid, partials, gradient, programs, **sizes, num_warps=8)
