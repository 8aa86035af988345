"""The online softmax, in base 2, over a thread's two accumulator rows."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import asm, select, volatile_exp2
from gdn_ops._device.cute.threads import quad_reduce
from gdn_ops._device.cute.tiles import assign, elements

HALVES = range(2)


class Softmax(NamedTuple):
    """One fp32 register a row in each."""

    row_max: cute.Tensor  # of the scaled scores so far
    row_sum: cute.Tensor  # of this thread's columns alone
    row_scale: cute.Tensor  # by which the latest tile rescales the earlier ones


def new_softmax() -> Softmax:
    softmax = Softmax(*(cute.make_rmem_tensor(2, Float32) for _ in Softmax._fields))
    for registers, value in zip(softmax, (-math.inf, 0.0, 1.0), strict=True):
        registers.fill(value)
    return softmax


def half_of(index: int) -> int:
    """Which of the thread's rows an element of an accumulator is in."""
    return index >> 1 & 1


def _reduce(values: list[Float32], combine: Callable[..., Any], chains: int = 2) -> Float32:
    """Several chains, so that each step need not wait for the one before."""
    results = values[:chains]
    for i, value in enumerate(values[chains:]):
        results[i % chains] = combine(results[i % chains], value)
    return _reduce(results, combine, 1) if chains > 1 else results[0]


def mask(scores: cute.Tensor, visible: list[Int32]) -> None:
    """`visible` counts each row's columns from this thread's first."""
    for i, score in enumerate(elements(scores)):
        column = 8 * (i // 4) + i % 2
        scores[i] = select(visible[half_of(i)] > column, score, -math.inf)


def online_softmax(softmax: Softmax, scores: cute.Tensor, scale: Float32) -> None:
    """Turn a tile's scores into unnormalised probabilities, in place."""
    entries, shifts = elements(scores), []
    for half in HALVES:
        row = [x for i, x in enumerate(entries) if half_of(i) == half]
        (tile_max,) = quad_reduce([_reduce(row, cute.arch.fmax)], cute.arch.fmax)
        row_max = cute.arch.fmax(softmax.row_max[half], ptx.volatile_mul(tile_max, scale))
        shifts.append(select(row_max == -math.inf, Float32(0.0), row_max))
        softmax.row_scale[half] = ptx.exp2(softmax.row_max[half] - shifts[half])
        softmax.row_max[half] = row_max
    assign(scores, [volatile_exp2(x * scale - shifts[half_of(i)]) for i, x in enumerate(entries)])
    for half in HALVES:
        row = [x for i, x in enumerate(elements(scores)) if half_of(i) == half]
        earlier = softmax.row_sum[half] * softmax.row_scale[half]
        softmax.row_sum[half] = earlier + _reduce(row, operator.add)


def rescale_output(softmax: Softmax, output: cute.Tensor) -> None:
    scale = elements(softmax.row_scale)
    assign(output, [ptx.volatile_mul(x, scale[half_of(i)]) for i, x in enumerate(elements(output))])


@cute.jit
def rescale_output_if_needed(softmax: Softmax, output: cute.Tensor) -> None:
    """Far into a sequence, few tiles raise the maximum of any of a warp's rows."""
    if cute.arch.vote_any_sync((softmax.row_scale[0] != 1.0) | (softmax.row_scale[1] != 1.0)):
        rescale_output(softmax, output)


class Row(NamedTuple):
    is_empty: Boolean  # it has seen no key
    factor: Float32  # normalises its output
    lse: Float32


def finalize(softmax: Softmax) -> list[Row]:
    rows = []
    for half in HALVES:
        (row_sum,) = quad_reduce([softmax.row_sum[half]])
        logarithm = asm("lg2.approx.ftz.f32 $0, $1;", [Float32], row_sum, pure=True)[0]
        lse = (softmax.row_max[half] + logarithm) * math.log(2)
        rows.append(Row(row_sum == 0.0, cute.arch.rcp_approx(row_sum), lse))
    return rows
