"""The functions behind the in-kernel gates and l2norm, for CuTe DSL."""

import math

import cutlass.cute as cute
from cutlass import Float32

LOG2_E = math.log2(math.e)


def exp(x: Float32) -> Float32:
    return cute.math.exp2(x * LOG2_E, fastmath=True)


def sigmoid(x: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + exp(-x))


def log1p_exp(x: Float32) -> Float32:
    """The series of `gdn_ops._device.triton.gates.log1p_exp`, so that all kernels decay alike."""
    small = exp(-cute.arch.fmax(x, -x))
    u = small * cute.arch.rcp_approx(2.0 + small)
    series = Float32(1 / 13)
    for odd in range(11, 0, -2):
        series = series * (u * u) + 1 / odd
    return cute.arch.fmax(x, 0.0) + 2.0 * u * series


def inverse_norm(square: Float32) -> Float32:
    """The l2norm's factor, from the sum of a vector's squares."""
    return cute.math.rsqrt(square + 1e-6, fastmath=True)
