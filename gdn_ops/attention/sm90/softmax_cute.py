"""The online softmax, in base 2, over a thread's two rows of a product."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from gdn_ops._device.cute.ptx import asm, exp2, multiply_here, select
from gdn_ops._device.cute.threads import quad_reduce
from gdn_ops._device.cute.tiles import assign, elements

HALVES = range(2)


class Softmax(NamedTuple):
    """One fp32 register a row in each."""

    highest: cute.Tensor  # of the scaled scores so far
    total: cute.Tensor  # of this thread's weights alone
    decay: cute.Tensor  # what the latest tile has done to the earlier weights


def new_softmax() -> Softmax:
    softmax = Softmax(*(cute.make_rmem_tensor(2, Float32) for _ in Softmax._fields))
    for registers, value in zip(softmax, (-math.inf, 0.0, 1.0), strict=True):
        registers.fill(value)
    return softmax


def half_of(index: int) -> int:
    """Which of the thread's rows an element of a product is in."""
    return index >> 1 & 1


def _reduce(values: list[Float32], combine: Callable[..., Any], chains: int = 2) -> Float32:
    """Several chains, so that each step need not wait for the one before."""
    results = values[:chains]
    for i, value in enumerate(values[chains:]):
        results[i % chains] = combine(results[i % chains], value)
    return _reduce(results, combine, 1) if chains > 1 else results[0]


def _exp2_here(x: Float32) -> Float32:
    """A plain one would sink past the wait for the product that is meant to hide it."""
    return asm("ex2.approx.ftz.f32 $0, $1;", [Float32], x)[0]


def mask(scores: cute.Tensor, visible: list[Int32]) -> None:
    """`visible` counts each row's columns from this thread's first."""
    for i, score in enumerate(elements(scores)):
        column = 8 * (i // 4) + i % 2
        scores[i] = select(visible[half_of(i)] > column, score, -math.inf)


def weigh(softmax: Softmax, scores: cute.Tensor, scale: Float32) -> None:
    """Turn a tile's scores into weights, in place."""
    entries, shifts = elements(scores), []
    for half in HALVES:
        row = [x for i, x in enumerate(entries) if half_of(i) == half]
        (best,) = quad_reduce([_reduce(row, cute.arch.fmax)], cute.arch.fmax)
        highest = cute.arch.fmax(softmax.highest[half], multiply_here(best, scale))
        shifts.append(select(highest == -math.inf, Float32(0.0), highest))
        softmax.decay[half] = exp2(softmax.highest[half] - shifts[half])
        softmax.highest[half] = highest
    assign(scores, [_exp2_here(x * scale - shifts[half_of(i)]) for i, x in enumerate(entries)])
    for half in HALVES:
        row = [x for i, x in enumerate(elements(scores)) if half_of(i) == half]
        softmax.total[half] = softmax.total[half] * softmax.decay[half] + _reduce(row, operator.add)


def decay_output(softmax: Softmax, output: cute.Tensor) -> None:
    decays = elements(softmax.decay)
    assign(output, [multiply_here(x, decays[half_of(i)]) for i, x in enumerate(elements(output))])


class Row(NamedTuple):
    is_blind: Boolean  # it has seen no key
    factor: Float32  # normalises its output
    lse: Float32


def finish_rows(softmax: Softmax) -> list[Row]:
    rows = []
    for half in HALVES:
        (total,) = quad_reduce([softmax.total[half]])
        logarithm = asm("lg2.approx.ftz.f32 $0, $1;", [Float32], total, pure=True)[0]
        lse = (softmax.highest[half] + logarithm) * math.log(2)
        rows.append(Row(total == 0.0, cute.arch.rcp_approx(total), lse))
    return rows
