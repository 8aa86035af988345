"""A tile of per-channel gates, from the op's raw arguments, and their gradients back to those."""

import triton
import triton.language as tl

from gdn_ops._device.triton.gates import LOG2_E, LOWEST_GATE


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """As `log1p_exp`, to a relative 3e-7, in half the instructions: there are K gates a token."""
    small = tl.exp2(tl.abs(x) * -LOG2_E)
    # A least-squares fit of log(1 + s) / s on [0, 1].
    fit = 0.177684528 + small * (-0.107874095 + small * (0.0441569148 - small * 0.00854356394))
    fit = -0.499979274 + small * (0.332795567 + small * (-0.24509302 + small * fit))
    return tl.maximum(x, 0.0) + small * (1.0 + small * fit)


@triton.jit
def gate_parameters(
    A_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor, channel: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A raw gate's rate and bias."""
    rate, bias = 1.0, 0.0
    if A_log is not None:
        rate = tl.exp(tl.load(A_log + head).to(tl.float32))
    if dt_bias is not None:
        bias = tl.load(dt_bias + head * K + channel, channel < K, 0.0).to(tl.float32)
    return rate, bias


@triton.jit
def activate_gates(
    raw: tl.tensor,
    parameters: tl.tensor,
    lower_bound: tl.tensor,
    valid: tl.tensor,
    IS_RAW: tl.constexpr,
) -> tl.tensor:
    """Natural logarithms, zero outside `valid`."""
    rate, bias = parameters
    g = raw.to(tl.float32)
    if lower_bound is not None:
        g = tl.cast(lower_bound, tl.float32) * tl.sigmoid(rate * (g + bias))
    elif IS_RAW:
        g = -rate * softplus(g + bias)
    return tl.where(valid, tl.where(g < LOWEST_GATE, LOWEST_GATE, g), 0.0)


@triton.jit
def raw_gate_gradients(
    d_g: tl.tensor, raw: tl.tensor, parameters: tl.tensor, lower_bound: tl.tensor, valid: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient of the raw gates, and their terms of that of A_log."""
    rate, bias = parameters
    x = raw.to(tl.float32) + bias
    if lower_bound is not None:
        small = tl.exp(-tl.abs(rate * x))
        slope = tl.cast(lower_bound, tl.float32) * rate * small / ((1.0 + small) * (1.0 + small))
        d_raw = d_g * slope
        d_A_log = tl.where(small == 0.0, 0.0, d_raw * x)  # x may be infinite
    else:
        d_raw = d_g * -rate * tl.sigmoid(x)
        d_A_log = d_g * activate_gates(raw, parameters, None, valid, True)
    return d_raw, d_A_log
