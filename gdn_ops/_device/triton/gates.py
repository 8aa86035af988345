"""The delta rule's gates as device functions, so that every kernel computes the same values."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# exp(-104) is zero in fp32. Lower gates would only swamp a cumsum, and -inf make it NaN.
LOWEST_GATE = tl.constexpr(-104.0)


@triton.jit
def log1p_exp(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x)), keeping its relative accuracy where 1 + exp(x) rounds to 1."""
    small = tl.exp(-tl.abs(x))
    # log(1 + s) = 2 atanh(s / (2 + s)), and that argument is at most 1/3.
    u = small / (2.0 + small)
    u2 = u * u
    series = 1.0 / 9.0 + u2 * (1.0 / 11.0 + u2 * (1.0 / 13.0))
    series = 1.0 + u2 * (1.0 / 3.0 + u2 * (1.0 / 5.0 + u2 * (1.0 / 7.0 + u2 * series)))
    return tl.maximum(x, 0.0) + 2.0 * u * series
