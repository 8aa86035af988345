"""One token's arithmetic for the CuTe DSL update: plain Python that unrolls as it is traced."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32

from gdn_ops._device.cute.gates import exp, inverse_norm, log1p_exp, sigmoid
from gdn_ops._device.cute.ptx import select
from gdn_ops.delta_rule.recurrent.variant_cute import Scalars


def widen(registers: cute.Tensor) -> list[Float32]:
    return [Float32(registers[i]) for i in range(cute.size(registers))]


def gates(
    a: Float32, b: Float32, parameters: list[Any], scalars: Scalars
) -> tuple[Float32, Float32]:
    """The decay factor and beta. `parameters` are A_log and dt_bias, or none for finished gates."""
    if not parameters:
        return exp(a), scalars.beta_scale * b
    A_log, a = Float32(parameters[0]), a + Float32(parameters[1])
    sharpened = scalars.softplus_beta * a
    curved = log1p_exp(sharpened) * cute.arch.rcp_approx(scalars.softplus_beta)
    softplus = select(sharpened > scalars.softplus_threshold, a, curved)
    return exp(-exp(A_log) * softplus), scalars.beta_scale * sigmoid(b)


def _dot(xs: list[Float32], ys: list[Float32]) -> Float32:
    total = xs[0] * ys[0]
    for x, y in zip(xs[1:], ys[1:], strict=True):
        total += x * y
    return total


def partial_sums(state: cute.Tensor, q: list[Float32], k: list[Float32]) -> list[Float32]:
    """A thread's terms of k S and q S for each of its columns, then of q.k, q.q and k.k."""
    columns = [widen(state[None, column]) for column in range(state.shape[1])]
    products = [_dot(column, vector) for vector in (k, q) for column in columns]
    return [*products, _dot(q, k), _dot(q, q), _dot(k, k)]


def advance(
    state: cute.Tensor,
    k: list[Float32],
    v: list[Float32],
    decay: Float32,
    beta: Float32,
    sums: list[Float32],
    l2norm_qk: bool,
) -> list[Float32]:
    """Step `state`, given the totals of `partial_sums`, and return the unscaled output.

    The output is formed from the old state, so that no sum waits for another.
    """
    *products, q_dot_k, q_dot_q, k_dot_k = sums
    k_state, q_state = products[: len(v)], products[len(v) :]
    q_factor = k_factor = Float32(1.0)
    if l2norm_qk:
        q_factor, k_factor = inverse_norm(q_dot_q), inverse_norm(k_dot_k)
    o = []
    for column in range(len(v)):
        correction = (beta * k_factor) * (v[column] - (decay * k_factor) * k_state[column])
        o.append(q_factor * (decay * q_state[column] + q_dot_k * correction))
        for key in range(len(k)):
            state[key, column] = decay * state[key, column] + k[key] * correction
    return o
