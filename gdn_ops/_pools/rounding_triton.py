"""The rounding of `rounding`, over a program's tile in place of a whole matrix."""

import triton
import triton.language as tl

from gdn_ops._pools import rounding

GOLDEN = tl.constexpr(rounding.GOLDEN)
FIRST_MIXER = tl.constexpr(rounding.MIXERS[0])
SECOND_MIXER = tl.constexpr(rounding.MIXERS[1])
QUIET_NAN = tl.constexpr(rounding.QUIET_NAN)


@triton.jit
def _times(x: tl.tensor, factor: tl.constexpr) -> tl.tensor:
    return tl.mul(x.to(tl.uint32), tl.full((), factor, tl.uint32), sanitize_overflow=False)


@triton.jit
def dither(state: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """What to store of a 2-D fp32 tile in a pool of DTYPE."""
    if DTYPE.primitive_bitwidth == 16:
        DROPPED: tl.constexpr = 23 - DTYPE.fp_mantissa_width
        bits = tl.minimum(state.to(tl.int32, bitcast=True), QUIET_NAN)
        start = tl.sum(tl.sum(bits.to(tl.int64), 1), 0).to(tl.uint32)
        start = _times(start ^ (start >> 16), FIRST_MIXER)
        start = _times(start ^ (start >> 16), SECOND_MIXER)
        rows, columns = tl.arange(0, state.shape[0]), tl.arange(0, state.shape[1])
        places = _times(rows[:, None] * state.shape[1] + columns[None, :], GOLDEN)
        noise = tl.add(places, start, sanitize_overflow=False) >> (32 - DROPPED)
        state = ((bits + noise.to(tl.int32)) & -(1 << DROPPED)).to(tl.float32, bitcast=True)
    return state
