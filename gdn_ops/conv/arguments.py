"""Checks of the convolution ops' arguments."""

from torch import Tensor

from gdn_ops._runtime.checks import (
    INDEX_DTYPES,
    check_choice,
    check_cu_seqlens,
    check_dtype,
    check_not_expanded,
    check_rank,
    check_same_device,
    check_shape,
    show_shape,
)

ACTIVATIONS = ("silu", "none")
WIDTHS = (2, 3, 4)


def _check_filter(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> int:
    """Return the filter's width."""
    check_choice("activation", activation, ACTIVATIONS)
    check_dtype("x", x)
    check_dtype("weight", weight)
    channels = x.shape[-1]
    if weight.dim() != 2 or weight.shape[0] != channels or int(weight.shape[1]) not in WIDTHS:
        raise ValueError(
            f"weight must have shape [C, W] with the C = {int(channels)} of x's last dimension "
            f"and W from {WIDTHS[0]} to {WIDTHS[-1]}, got {show_shape(weight.shape)}"
        )
    if bias is not None:
        check_dtype("bias", bias)
        check_shape("bias", bias, "C", (channels,))
    return int(weight.shape[1])


def _check_states(name: str, states: Tensor, first: str, channels: int, width: int) -> None:
    check_dtype(name, states)
    if (
        states.dim() != 3
        or states.shape[1] != channels
        or int(states.shape[2]) not in (width - 1, width)
    ):
        raise ValueError(
            f"{name} must have shape [{first}, C, W - 1 or W] = "
            f"[{first}, {int(channels)}, {width - 1} or {width}], got {show_shape(states.shape)}"
        )


def check_conv_arguments(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str,
    state_width: int | None,
) -> int:
    """Return the final state's number of columns."""
    check_rank("x", x, "B, T, C")
    width = _check_filter(x, weight, bias, activation)
    check_same_device(
        "x", x, weight=weight, bias=bias, initial_state=initial_state, cu_seqlens=cu_seqlens
    )
    sequences = check_cu_seqlens(cu_seqlens, x.shape[0])
    if initial_state is not None:
        _check_states("initial_state", initial_state, "N", x.shape[2], width)
        check_shape(
            "initial_state", initial_state, "N, C, S", (sequences, *initial_state.shape[1:])
        )
    if state_width is not None:
        check_choice("state_width", int(state_width), (width - 1, width))
        return int(state_width)
    return width - 1 if initial_state is None else int(initial_state.shape[2])


def check_update_arguments(
    x: Tensor, pool: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, activation: str
) -> None:
    check_dtype("indices", indices, INDEX_DTYPES)
    check_rank("indices", indices, "N")
    sequences = indices.shape[0]
    packed = x.dim() == 3 and x.shape[0] == 1 and x.shape[1] == sequences
    if not (packed or (x.dim() in (2, 3) and x.shape[0] == sequences)):
        raise ValueError(
            f"x must have shape [N, C], [N, T, C] or [1, N, C] with the N = {int(sequences)} of "
            f"indices, got {show_shape(x.shape)}"
        )
    check_pool_and_filter(x, pool, weight, bias, activation)
    check_same_device("x", x, indices=indices)


def check_pool_and_filter(
    x: Tensor, pool: Tensor, weight: Tensor, bias: Tensor | None, activation: str
) -> None:
    width = _check_filter(x, weight, bias, activation)
    _check_states("pool", pool, "P", x.shape[-1], width)
    check_not_expanded("pool", pool)
    check_same_device("x", x, pool=pool, weight=weight, bias=bias)
