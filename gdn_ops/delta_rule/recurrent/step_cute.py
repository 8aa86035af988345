"""One token's arithmetic for the CuTe DSL update: plain Python that unrolls as it is traced."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32

from gdn_ops._device.cute.gates import exp, inverse_norm, log1p_exp, sigmoid
from gdn_ops._device.cute.ptx import select
from gdn_ops.delta_rule.recurrent.variant_cute import Scalars


def widen(registers: cute.Tensor) -> list[Float32]:
    return [Float32(registers[i]) for i in range(cute.size(registers))]


def decay_of(gate: str, a: Float32, parameters: list[Any], scalars: Scalars) -> Float32:
    """The factor. `parameters` are A_log and dt_bias, unless the gate is finished."""
    if gate == "finished":
        return exp(a)
    rate, a = exp(Float32(parameters[0])), a + Float32(parameters[1])
    if gate == "bounded":
        return exp(scalars.lower_bound * sigmoid(rate * a))
    sharpened = scalars.softplus_beta * a
    curved = log1p_exp(sharpened) * cute.arch.rcp_approx(scalars.softplus_beta)
    return exp(-rate * select(sharpened > scalars.softplus_threshold, a, curved))


def beta_of(gate: str, b: Float32, scalars: Scalars) -> Float32:
    return scalars.beta_scale * (b if gate == "finished" else sigmoid(b))


def dot(xs: list[Float32], ys: list[Float32]) -> Float32:
    total = xs[0] * ys[0]
    for x, y in zip(xs[1:], ys[1:], strict=True):
        total += x * y
    return total


def partial_sums(state: cute.Tensor, q: list[Float32], k: list[Float32]) -> list[Float32]:
    """A thread's terms of k S and q S for each of its columns, then of q.k, q.q and k.k."""
    columns = [widen(state[None, column]) for column in range(state.shape[1])]
    products = [dot(column, vector) for vector in (k, q) for column in columns]
    return [*products, dot(q, k), dot(q, q), dot(k, k)]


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
