"""The backward kernel of every norm. Absent tensors are None, and compile to nothing.

With dn the gradient of the normalised row n, that of the sum s is

    ds = scale * (dn - n * sum(dn * n) / count - mean(dn))      the last term for LayerNorm only

The moments of s are taken again, beside those two sums: s is read anyway, and forward then has
nothing to save. Each program walks a fixed set of tiles and keeps its own share of the parameters'
gradients, which a second kernel adds up in a fixed order. So a rerun gives equal bits.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import cdiv, next_power_of_2
from gdn_ops.norm.formula import Formula, InputGradients, OutputGradients, Saved
from gdn_ops.norm.rows import Rows, dense
from gdn_ops.norm.tiles_triton import (
    activate,
    drift_and_scale,
    drop,
    first_block_mean,
    load_tile,
    load_weight,
    locate_rows,
    scale_rows,
    sum_pair,
)
from gdn_ops.norm.tiling import WIDEST_REGISTER_SHARE, backward_tiling

# Takes dy, x and weight, then the gradients of x and weight; an unwanted one is None.
Relaunch = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None], None]


@triton.jit
def add_to_share(
    shares: tl.tensor,
    held: tl.tensor,
    addend: tl.tensor,
    column: tl.tensor,
    begun: tl.tensor,
    WIDTH: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
) -> tl.tensor:
    """Add a tile to this program's share of a parameter's gradient; return what registers hold."""
    if shares is not None:
        if IN_REGISTERS:
            held += addend
        else:
            share = shares + tl.program_id(0).to(tl.int64) * WIDTH + column
            earlier = tl.load(share, (column < WIDTH) & begun, other=0.0)
            tl.store(share, earlier + tl.sum(addend, axis=0, keep_dims=True), column < WIDTH)
    return held


@triton.jit
def store_share(shares: tl.tensor, held: tl.tensor, WIDTH: tl.constexpr) -> None:
    if shares is not None:
        column = tl.arange(0, held.shape[1])
        share = shares + tl.program_id(0).to(tl.int64) * WIDTH + column
        tl.store(share, tl.sum(held, axis=0), column < WIDTH)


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
    weight_shares: tl.tensor,
    bias_shares: tl.tensor,
    weight1_shares: tl.tensor,
    bias1_shares: tl.tensor,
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
        held_w = load_weight(weight, tl.arange(0, BLOCK)[None, :], WIDTH, ZERO_CENTERED)
        held_w1 = load_weight(weight1, tl.arange(0, BLOCK)[None, :], WIDTH, ZERO_CENTERED)

    SWEEPS: tl.constexpr = 1 if WIDTH <= BLOCK else 2
    tiles = ((tl.cast(rows, tl.int64) + (ROWS - 1)) // ROWS).to(tl.int32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row, token, head = locate_rows(tile, heads, ROWS)
        token *= UNIT
        pivot = tl.zeros((ROWS, 1), tl.float32)
        total, squares, dn_total, dn_along, drow = pivot, pivot, pivot, pivot, pivot
        for sweep in tl.static_range(SWEEPS):
            for start in range(0, WIDTH, BLOCK):
                column = start + tl.arange(0, BLOCK)[None, :]
                within = head * WIDTH + column
                mask = (row < rows) & (column < WIDTH)

                if summed is not None:
                    s = load_tile(summed, summed_stride, token, within, mask)
                else:
                    s = scale_rows(load_tile(x, x_stride, token, within, mask), rowscale, row, rows)
                    s = drop(s, seed, dropout_p, row, start, 0)
                    if x1 is not None:
                        s1 = load_tile(x1, x1_stride, token, within, mask)
                        s += drop(s1, seed, dropout_p, row, start, 1)
                dout = load_tile(dy, dy_stride, token, within, mask)
                daffine = dout
                if gate is not None:
                    opening, slope = activate(
                        load_tile(gate, gate_stride, token, within, mask), SILU
                    )
                    daffine *= opening
                w = held_w if IN_REGISTERS else load_weight(weight, column, WIDTH, ZERO_CENTERED)
                dn = daffine * w
                if dy1 is not None:
                    dout1 = load_tile(dy1, dy1_stride, token, within, mask)
                    if IN_REGISTERS:
                        dn += dout1 * held_w1
                    else:
                        dn += dout1 * load_weight(weight1, column, WIDTH, ZERO_CENTERED)
                if dsummed is not None and sweep == SWEEPS - 1:
                    passed_on = load_tile(dsummed, dsummed_stride, token, within, mask)

                if CENTER:
                    if sweep == 0:
                        if start == 0:
                            pivot = first_block_mean(s, WIDTH)
                    s = tl.where(column < WIDTH, s - pivot, 0.0)
                if sweep == 0:
                    block_squares, block_along = sum_pair(s * s, dn * s)
                    squares += block_squares
                    dn_along += block_along
                    if CENTER:
                        block_total, block_dn_total = sum_pair(s, dn)
                        total += block_total
                        dn_total += block_dn_total

                if sweep == SWEEPS - 1:
                    drift, scale = drift_and_scale(total, squares, eps, COUNT, CENTER)
                    # With eps = 0, a row past the end would put 0 * inf into the shares.
                    scale = tl.where(row < rows, scale, 0.0)
                    n = (s - drift if CENTER else s) * scale
                    along = (dn_along - drift * dn_total if CENTER else dn_along) * scale
                    if CENTER:
                        dn -= dn_total * (1.0 / COUNT)
                    ds = (dn - n * (along * (1.0 / COUNT))) * scale
                    if dsummed is not None:
                        ds += passed_on

                    place = row * WIDTH + column
                    dscaled = drop(ds, seed, dropout_p, row, start, 0)
                    if dx is not None:
                        tl.store(dx + place, scale_rows(dscaled, rowscale, row, rows), mask)
                    if dx1 is not None:
                        tl.store(dx1 + place, drop(ds, seed, dropout_p, row, start, 1), mask)
                    if dresidual is not None:
                        tl.store(dresidual + place, ds, mask)
                    if dgate is not None:
                        tl.store(dgate + place, dout * w * slope * n, mask)
                    if drowscale is not None:
                        unscaled = load_tile(x, x_stride, token, within, mask)
                        drow += tl.sum(dscaled * unscaled, axis=1, keep_dims=True)

                    begun = tile > tl.program_id(0)
                    dw = add_to_share(
                        weight_shares, dw, daffine * n, column, begun, WIDTH, IN_REGISTERS
                    )
                    db = add_to_share(bias_shares, db, daffine, column, begun, WIDTH, IN_REGISTERS)
                    if dy1 is not None:
                        dw1 = add_to_share(
                            weight1_shares, dw1, dout1 * n, column, begun, WIDTH, IN_REGISTERS
                        )
                        db1 = add_to_share(
                            bias1_shares, db1, dout1, column, begun, WIDTH, IN_REGISTERS
                        )
        if drowscale is not None:
            tl.store(drowscale + row, drow, row < rows)
        if not IN_REGISTERS:
            tl.debug_barrier()  # the next tile reads the shares that this one wrote

    if IN_REGISTERS:
        store_share(weight_shares, dw, WIDTH)
        store_share(bias_shares, db, WIDTH)
        store_share(weight1_shares, dw1, WIDTH)
        store_share(bias1_shares, db1, WIDTH)


def launch_backward(
    formula: Formula, saved: Saved, incoming: OutputGradients, gradients: InputGradients, gpu: Gpu
) -> Relaunch | None:
    """Return the means to repeat an eager launch that reads only dy, x and weight.

    There is none if one of them had to be copied.
    """
    rows = Rows.of(*incoming, saved.x, saved.x1, saved.summed, saved.gate)
    parameters = (gradients.weight, gradients.bias, gradients.weight1, gradients.bias1)
    sums_rows = any(gradient is not None for gradient in parameters)
    bytes_read = sum(tensor.itemsize for tensor in rows.tensors if tensor is not None)
    tiling = backward_tiling(rows.width, bytes_read, sums_rows)
    most_programs = gpu.sm_count * tiling.programs_per_sm
    shares = [
        None
        if gradient is None
        else gradient.new_empty((most_programs, rows.width), dtype=torch.float32)
        for gradient in parameters
    ]
    programs = cdiv(rows.number, tiling.rows)
    if sums_rows:
        programs = torch.sym_min(programs, most_programs)  # type: ignore[assignment]
    weight, *vectors = map(dense, (saved.weight, saved.weight1, saved.rowscale))
    grid, strides, shares_shape = (programs, 1, 1), rows.strides, (most_programs, rows.width)
    numbers = (rows.number, rows.heads, formula.eps, formula.dropout_p)
    constants = {
        "WIDTH": rows.width,
        "UNIT": rows.unit,
        "COUNT": 1 if formula.kind == "l2" else rows.width,
        "CENTER": formula.kind == "layer",
        "SILU": formula.activation == "silu",
        "ZERO_CENTERED": formula.zero_centered_weight,
        "ROWS": tiling.rows,
        "BLOCK": tiling.block,
        "STAGES": tiling.stages,
        "IN_REGISTERS": rows.width <= min(tiling.block, WIDEST_REGISTER_SHARE),
    }
    written = (gradients.x, gradients.x1, gradients.residual, gradients.gate, gradients.rowscale)
    arguments = (*rows.tensors, *strides, weight, *vectors, saved.seed, *written, *shares, *numbers)
    compiled = wrap_triton(norm_backward_kernel)[grid](
        *arguments, **constants, num_warps=tiling.warps
    )
    sums = [
        launch_sum_shares(share, programs, gradient)
        for share, gradient in zip(shares, parameters, strict=True)
        if share is not None and gradient is not None
    ]
    copied = rows.tensors[0] is not incoming.y or rows.tensors[3] is not saved.x
    if copied or weight is not saved.weight:
        return None

    def relaunch(
        dy: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None, dweight: Tensor | None
    ) -> None:
        share = None if dweight is None else dweight.new_empty(shares_shape, dtype=torch.float32)
        compiled[grid](
            *(dy, None, None, x, None, None, None, *strides, weight, None, None, None),
            *(dx, None, None, None, None, share, None, None, None, *numbers, *constants.values()),
        )
        if share is not None and dweight is not None:
            sums[0](share, dweight)

    return relaunch


@triton.jit(do_not_specialize=["programs"])
def sum_shares_kernel(
    shares: tl.tensor,
    gradient: tl.tensor,
    programs: tl.tensor,
    WIDTH: tl.constexpr,
    SHARES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((SHARES, BLOCK), tl.float32)
    for first in range(0, programs, SHARES):
        program = tl.cast(first, tl.int64) + tl.arange(0, SHARES)[:, None]
        mask = (program < programs) & (column < WIDTH)
        total += tl.load(shares + program * WIDTH + column, mask, other=0.0)
    tl.store(gradient + column, tl.sum(total, axis=0), column < WIDTH)


def launch_sum_shares(
    shares: Tensor, programs: int, gradient: Tensor
) -> Callable[[Tensor, Tensor], object]:
    """Return the means to repeat an eager launch on other shares and another gradient."""
    width = int(gradient.shape[0])
    # About 128 programs whatever the width, so that each has few loads to wait for.
    block = min(max(next_power_of_2(width) // 128, 8), 512)
    grid, at_once = (cdiv(width, block), 1, 1), 8192 // block
    compiled = wrap_triton(sum_shares_kernel)[grid](
        shares, gradient, programs, WIDTH=width, SHARES=at_once, BLOCK=block, num_warps=8
    )
    return lambda *tensors: compiled[grid](*tensors, programs, width, at_once, block)
