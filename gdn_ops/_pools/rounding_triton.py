"""The rounding of `rounding`, over a program's tile in place of a whole matrix.

The hash is of the tile's sum, which costs half as much as a sum of integers. It also shows a NaN,
which gets no noise: a GPU's has all bits set, and would carry.
"""

import triton
import triton.language as tl

from gdn_ops._pools import rounding

GOLDEN = tl.constexpr(rounding.GOLDEN)
FIRST_MIXER = tl.constexpr(rounding.MIXERS[0])
SECOND_MIXER = tl.constexpr(rounding.MIXERS[1])


@triton.jit
def _times(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return tl.mul(x.to(tl.uint32), tl.cast(factor, tl.uint32), sanitize_overflow=False)


@triton.jit
def _plus(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.add(x, y, sanitize_overflow=False)


@triton.jit
def dither(state: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """What to store of a 2-D fp32 tile in a pool of DTYPE."""
    if DTYPE.primitive_bitwidth == 16:
        DROPPED: tl.constexpr = 23 - DTYPE.fp_mantissa_width
        total = tl.sum(state)
        start = total.to(tl.uint32, bitcast=True)
        start = _times(start ^ (start >> 16), FIRST_MIXER)
        start = _times(start ^ (start >> 16), SECOND_MIXER)
        start = tl.where(total == total, start, 0)
        step = tl.where(total == total, tl.full((), GOLDEN, tl.uint32), 0)
        rows, columns = tl.arange(0, state.shape[0]), tl.arange(0, state.shape[1])
        starts = _plus(_times(columns * state.shape[0], step), start)
        noise = _plus(_times(rows, step)[:, None], starts[None, :]) >> (32 - DROPPED)
        bits = _plus(state.to(tl.uint32, bitcast=True), noise) >> DROPPED
        if DTYPE == tl.bfloat16:
            state = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
        else:
            state = (bits << DROPPED).to(tl.float32, bitcast=True)
    return state
