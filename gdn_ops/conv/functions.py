"""The public functions of the convolution."""

from torch import Tensor

from gdn_ops._runtime.backend import Backend
from gdn_ops.conv.arguments import Activation, Conv, ConvPrefill, ConvUpdate, ConvVerify
from gdn_ops.conv.ops import conv_op, conv_prefill_op, conv_update_op, conv_verify_op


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
    options = (activation, output_final_state, state_width, backend)
    y, final_state = conv_op(Conv(x, weight, bias, initial_state, cu_seqlens, *options))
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
        indices: `[N]` distinct slots. A negative index marks padding: it leaves the
            pool untouched and gives zeros.
        weight: `[C, W]`, W from 2 to 4.
        bias: `[C]`.
        activation: "silu" or "none".
        backend: "auto", "triton" or "reference".

    Returns:
        y, shaped and typed like x.
    """
    return conv_update_op(ConvUpdate(x, pool, indices, weight, bias, activation, backend))


def causal_conv1d_prefill(
    x: Tensor,
    pool: Tensor,
    indices: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    sources: Tensor | None = None,
    fresh: Tensor | None = None,
    start_positions: Tensor | None = None,
    checkpoints: Tensor | None = None,
    activation: Activation = "silu",
    backend: Backend = "auto",
) -> Tensor:
    """`causal_conv1d` for sequences of any lengths, from and into a pool.

    Args:
        x: `[B, T, C]`.
        pool: `[P, C, W - 1]` or `[P, C, W]`, of any strides.
        weight: `[C, W]`, W from 2 to 4.
        bias: `[C]`.
        indices, cu_seqlens, sources, fresh, start_positions, checkpoints: as for
            `gated_delta_rule_prefill`.
        activation: "silu" or "none".
        backend: "auto", "triton" or "reference".

    Returns:
        y, shaped and typed like x.
    """
    routing = (cu_seqlens, sources, fresh, start_positions, checkpoints)
    call = ConvPrefill(x, pool, indices, weight, bias, *routing, activation, backend)
    return conv_prefill_op(call)


def causal_conv1d_verify(
    x: Tensor,
    pool: Tensor,
    indices: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    offsets: Tensor | None = None,
    parents: Tensor | None = None,
    source_pool: Tensor | None = None,
    sources: Tensor | None = None,
    activation: Activation = "silu",
    backend: Backend = "auto",
) -> Tensor:
    """`causal_conv1d` over draft tokens. It keeps the window of W - 1 inputs after each draft.

    Sequence n starts from the window at column `offsets[n]` of `pool[indices[n]]`. The window after
    its draft t goes to column t of the same slot, so windows overlap, and passing t as the next
    call's offset accepts that draft. Later columns keep their values.

    Args:
        x: `[B, T, C]`.
        pool: `[P, C, W - 2 + D]`, of any strides, for up to D drafts a sequence; D is 1 to 64. With
            a source_pool it may be `[P, D, C, W - 1]`, which keeps the windows apart.
        indices: `[N]` distinct slots. A negative index marks padding: it leaves the
            pool untouched and gives zeros.
        weight: `[C, W]`, W from 2 to 4.
        bias: `[C]`.
        cu_seqlens: `[N + 1]` boundaries of packed sequences, with B = 1. Without it N = B.
        offsets: `[N]`. It may be left out if the slots that are read have W - 1 columns.
        parents: `[N, D]`, the earlier draft that each one follows, or negative for none. It needs
            the windows apart. By default the drafts are a chain.
        source_pool: `[R, C, W - 1 or more]`, to start from in place of the pool. It is only read,
            and must not overlap the slots that are written.
        sources: `[N]` slots of source_pool, or negative for a window of zeros.
        activation: "silu" or "none".
        backend: "auto", "triton" or "reference".

    Returns:
        y, shaped and typed like x.
    """
    drafts = (cu_seqlens, offsets, parents, source_pool, sources)
    return conv_verify_op(ConvVerify(x, pool, indices, weight, bias, *drafts, activation, backend))
