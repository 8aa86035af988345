"""What the forward and backward kernels share. Tiles are `[ROWS, BLOCK]` fp32."""

import triton
import triton.language as tl

from gdn_ops._device.triton.gates import LOG2_E
from gdn_ops.norm.formula import Formula
from gdn_ops.norm.rows import Rows
from gdn_ops.norm.tiling import Tiling


def shared_constants(formula: Formula, rows: Rows, tiling: Tiling) -> dict[str, int]:
    """The compile-time arguments of both kernels, in their order."""
    return {
        "WIDTH": rows.width,
        "UNIT": rows.unit,
        "COUNT": 1 if formula.kind == "l2" else rows.width,
        "CENTER": formula.kind == "layer",
        "SILU": formula.activation == "silu",
        "ZERO_CENTERED": formula.zero_centered_weight,
        "ROWS": tiling.rows,
        "BLOCK": tiling.block,
    }


@triton.jit
def locate_rows(
    tile: tl.tensor, heads: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows, and the token and head of each, as int64 columns."""
    first = tl.cast(tile, tl.int64) * ROWS
    step = tl.arange(0, ROWS)[:, None]
    row = first + step
    token, head = row, tl.zeros_like(step)
    if heads != 1:
        # One 64-bit division a tile; those of its rows take 32 bits.
        first_token = first // heads
        position = (first - first_token * heads).to(tl.int32) + step
        token = first_token + position // tl.cast(heads, tl.int32)
        head = position % tl.cast(heads, tl.int32)
    return row, token, head.to(tl.int64)


@triton.jit
def load_tile(
    tensor: tl.tensor, stride: tl.tensor, token: tl.tensor, within: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """`token` comes multiplied by the strides' unit; `within` is the offset inside a token."""
    return tl.load(tensor + token * stride + within, mask, other=0.0).to(tl.float32)


@triton.jit
def load_weight(
    weight: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, ZERO_CENTERED: tl.constexpr
) -> tl.tensor:
    if weight is None:
        values = tl.full(column.shape, 1.0, tl.float32)
    else:
        values = tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
        if ZERO_CENTERED:
            values += 1.0
    return values


@triton.jit
def dropout_mask(
    seed: tl.tensor,
    dropout_p: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    STREAM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The mask of columns from `start`. It depends on position alone, so backward redraws it."""
    zeros = tl.zeros((row.shape[0], BLOCK // 4), tl.uint32)
    group = (start // 4 + tl.arange(0, BLOCK // 4)[None, :]).to(tl.uint32)
    low, high = row.to(tl.uint32), (row >> 32).to(tl.uint32)
    a, b, c, d = tl.philox(tl.load(seed), zeros + group, zeros + low, zeros + high, zeros + STREAM)
    bits = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    return ((bits >> 8) + 1).to(tl.float32) * (1.0 / 16777216) > tl.cast(dropout_p, tl.float32)


@triton.jit
def dropout(
    values: tl.tensor,
    seed: tl.tensor,
    dropout_p: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    STREAM: tl.constexpr,
) -> tl.tensor:
    if seed is not None:
        kept = dropout_mask(seed, dropout_p, row, start, STREAM, values.shape[1])
        values = tl.where(kept, values * (1.0 / (1.0 - tl.cast(dropout_p, tl.float32))), 0.0)
    return values


@triton.jit
def scale_rows(
    values: tl.tensor, rowscale: tl.tensor, row: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    if rowscale is not None:
        values *= tl.load(rowscale + row, row < rows, other=0.0).to(tl.float32)
    return values


@triton.jit
def sum_pair(first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row sums of two tiles, with one exchange between warps."""
    return tl.split(tl.sum(tl.join(first, second), axis=1, keep_dims=True))


@triton.jit
def first_block_mean(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """LayerNorm takes its moments about this, so that a large mean cancels before it is squared."""
    COLUMNS: tl.constexpr = WIDTH if WIDTH < values.shape[1] else values.shape[1]
    return tl.sum(values, axis=1, keep_dims=True) * (1.0 / COLUMNS)


@triton.jit
def mean_and_rstd(
    total: tl.tensor, squares: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr, CENTER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """From a row's moments about a pivot: its mean less the pivot, and its rstd."""
    mean = total * (1.0 / COUNT)
    variance = squares * (1.0 / COUNT)
    if CENTER:
        variance = tl.maximum(variance - mean * mean, 0.0, tl.PropagateNan.ALL)
    return mean, tl.rsqrt(variance + tl.cast(eps, tl.float32))


@triton.jit
def activate(gate: tl.tensor, SILU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The gate's activation and its derivative, accurate even where the sigmoid saturates."""
    small = tl.exp2(tl.abs(gate) * -LOG2_E)
    # 1 / (1 + small), without the range checks of a division.
    large_half = tl.rsqrt((1.0 + small) * (1.0 + small))
    small_half = small * large_half
    value = tl.where(gate < 0, small_half, large_half)
    derivative = small_half * large_half
    if SILU:
        derivative = value + gate * derivative
        value *= gate
    return value, derivative
