"""How inputs of any layout reach the kernels, and how results are laid out."""

from typing import NamedTuple

from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._runtime.launch import STRIDE_UNIT, with_aligned_rows


class Tiling(NamedTuple):
    tokens: int  # that one program walks through
    channels: int
    warps: int
    group: int  # tokens loaded together; at least W - 1
    stages: int  # groups in flight

    @property
    def constants(self) -> dict[str, int]:
        tile = {"CHUNK": self.tokens, "BLOCK": self.channels, "GROUP": self.group}
        return {**tile, "STAGES": self.stages, "num_warps": self.warps}


def stride_unit(channels: int) -> int:
    """Rows can be aligned only if they are made of whole units."""
    return 1 if channels % STRIDE_UNIT.value else STRIDE_UNIT.value


def readable(x: Tensor) -> tuple[Tensor, int, int]:
    """`[B, T, C]` input with dense channels, and its batch and token strides in stride units."""
    unit = stride_unit(int(x.shape[2]))
    if unit > 1:
        x = with_aligned_rows(x)
    elif x.stride(2) != 1:
        x = x.contiguous()
    return x, x.stride(0) // unit, x.stride(1) // unit


def state_strides(state: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if state is None else state.stride()


def state_width_of(state: Tensor | None) -> int:
    return 0 if state is None else int(state.shape[2])


def sequences_with_chunks(x: Tensor, cu_seqlens: Tensor | None) -> Sequences:
    """Every sequence gets a chunk index, even an empty one: its state must still pass through."""
    sequences = Sequences.of(x, cu_seqlens)
    if cu_seqlens is None and sequences.length == 0:
        return Sequences(x.new_zeros(sequences.number + 1).int(), sequences.number, 0)
    return sequences


def new_final_state(
    x: Tensor, initial_state: Tensor | None, sequences: Sequences, final_width: int
) -> Tensor:
    """A `final_width` of 0 asks for no final state."""
    if final_width == 0:
        return x.new_empty(0)
    like = x if initial_state is None else initial_state
    return like.new_empty(sequences.number, x.shape[2], final_width)


def new_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial_state: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Dense and uninitialised, and empty for an absent input."""
    dx, d_weight, d_bias, d_initial = (
        x.new_empty(0) if like is None else like.new_empty(like.shape)
        for like in (x, weight, bias, initial_state)
    )
    return dx, d_weight, d_bias, d_initial
