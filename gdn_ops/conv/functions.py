"""The public functions of the convolution."""

from typing import Literal

from torch import Tensor

from gdn_ops._runtime.backend import BACKENDS, Backend
from gdn_ops._runtime.checks import (
    check_choice,
    check_no_grad,
    check_optional_tensors,
    check_tensors,
)
from gdn_ops.conv.arguments import ACTIVATIONS
from gdn_ops.conv.ops import causal_conv1d_op, causal_conv1d_update_op

Activation = Literal["silu", "none"]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    activation: Activation = "silu",
    output_final_state: bool = False,
    state_width: int | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Causal depthwise convolution over tokens, computed in fp32 and rounded once.

        y[t] = activation(bias + sum(weight[:, j] * x[t - (W - 1) + j] for j in range(W)))

    Before a sequence's first token come the columns of its initial state, or zeros.
    Differentiable in x, weight, bias and initial_state, through both results.

    Args:
        x: `[B, T, C]`; bf16, fp16 or fp32.
        weight: `[C, W]`, W from 2 to 4. The last tap multiplies the current token.
        bias: `[C]`.
        initial_state: `[N, C, W - 1]` or `[N, C, W]`: each sequence's latest inputs, oldest first.
        cu_seqlens: `[N + 1]` boundaries of packed sequences, with B = 1. Without it N = B.
            Tokens outside every sequence give zeros.
        activation: "silu" or "none".
        output_final_state: whether to return the state that continues each sequence.
        state_width: that state's columns, W - 1 or W. By default initial_state's, else W - 1.
        backend: "auto", "triton" or "reference".

    Returns:
        y, shaped and typed like x, and the final state `[N, C, state_width]` or None. The state
        has the dtype of initial_state, or else of x.
    """
    check_tensors(x=x, weight=weight)
    check_optional_tensors(bias=bias, initial_state=initial_state, cu_seqlens=cu_seqlens)
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("backend", backend, BACKENDS)
    if isinstance(state_width, float | str):
        raise TypeError(f"state_width must be an int or None, got {type(state_width).__name__}")
    y, final_state = causal_conv1d_op(
        x,
        weight,
        bias,
        initial_state,
        cu_seqlens,
        activation,
        output_final_state,
        state_width,
        backend,
    )
    return y, final_state if output_final_state else None


def causal_conv1d_update(
    x: Tensor,
    pool: Tensor,
    indices: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation = "silu",
    backend: Backend = "auto",
) -> Tensor:
    """Continue `causal_conv1d` from the states `pool[indices]`, and advance them in place.

    Args:
        x: `[N, C]`, `[N, 1, C]` or `[1, N, C]` for one token a sequence; `[N, T, C]` for T.
        pool: `[P, C, W - 1]` or `[P, C, W]`, of any strides. It is never copied.
        indices: `[N]` distinct slots. An index outside `[0, P)` marks padding: it leaves the
            pool untouched and gives zeros.
        weight: `[C, W]`, W from 2 to 4.
        bias: `[C]`.
        activation: "silu" or "none".
        backend: "auto", "triton" or "reference".

    Returns:
        y, shaped and typed like x.
    """
    check_tensors(x=x, pool=pool, indices=indices, weight=weight)
    check_optional_tensors(bias=bias)
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("backend", backend, BACKENDS)
    check_no_grad("causal_conv1d_update", "causal_conv1d", x=x, pool=pool, weight=weight, bias=bias)
    return causal_conv1d_update_op(x, pool, indices, weight, bias, activation, backend)
