"""Checks of the layers' arguments.

The ops check too, but by their own names, and the second would do so after the first had written.
"""

from torch import Tensor

from gdn_ops._pools import indices
from gdn_ops._runtime import debug
from gdn_ops._runtime.checks import (
    INDEX_DTYPES,
    check_cu_seqlens,
    check_dtype,
    check_optional_tensors,
    check_rank,
    check_same_device,
    check_shape,
    check_tensors,
    show_shape,
)
from gdn_ops.core.step.layout import MAX_DRAFTS
from gdn_ops.nn.state_pool import RingPool, StatePool


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int):
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if size < 1:
            raise ValueError(f"{name} must be positive, got {size}")


def check_flags(**flags: bool) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be a bool, got {type(flag).__name__}")


def check_multiple(name: str, size: int, divisor_name: str, divisor: int) -> None:
    if size % divisor:
        raise ValueError(f"{name} must be a multiple of {divisor_name}, {divisor}, got {size}")


def check_sequences(
    x: Tensor, cu_seqlens: Tensor | None, hidden_size: int, parameter: Tensor
) -> int:
    """Return their number. Any `parameter` of the layer tells its device."""
    check_tensors(x=x)
    check_optional_tensors(cu_seqlens=cu_seqlens)
    check_rank("x", x, "B, T, E")
    check_shape("x", x, "B, T, E", (x.shape[0], x.shape[1], hidden_size))
    check_dtype("x", x)
    check_same_device("the layer", parameter, x=x, cu_seqlens=cu_seqlens)
    return check_cu_seqlens(cu_seqlens, x.shape[0])


def check_tokens(x: Tensor, slots: Tensor, hidden_size: int) -> None:
    N, E = slots.shape[0], hidden_size
    if x.dim() == 3 and x.shape[1] == 1:
        expected: tuple[int, ...] = (N, 1, E)
    else:
        expected = (1, N, E) if x.dim() == 3 else (N, E)
    if x.dim() != len(expected) or x.shape != expected:
        raise ValueError(
            f"x must have shape [N, E], [N, 1, E] or [1, N, E] with N = {int(N)} slots and "
            f"E = {E}, got {show_shape(x.shape)}; use prefill for longer sequences"
        )
    check_dtype("x", x)


def check_drafts(x: Tensor, pool: RingPool, slots: Tensor, hidden_size: int) -> None:
    check_rank("x", x, "N, T, E")
    check_shape("x", x, "N, T, E", (slots.shape[0], x.shape[1], hidden_size))
    check_dtype("x", x)
    most = min(MAX_DRAFTS, int(pool.ring.shape[1]))
    if x.shape[1] < 1 or x.shape[1] > most:
        raise ValueError(
            f"x must hold from 1 to {most} drafts a sequence with this pool's ring, "
            f"got {int(x.shape[1])}"
        )


def check_ring_pool(pool: StatePool) -> None:
    if not isinstance(pool, RingPool):
        raise TypeError(
            f"pool must be a RingPool, as from new_pool with a ring_size, got {type(pool).__name__}"
        )


def check_slots(slots: Tensor | None) -> None:
    check_tensors(slots=slots)
    assert slots is not None
    check_rank("slots", slots, "N")
    check_dtype("slots", slots, INDEX_DTYPES)


def check_slot_values(pool: StatePool, slots: Tensor, backend: str) -> None:
    if debug.is_checking(slots, backend):
        indices.check_slots(slots, pool.conv.shape[0], name="slots")
