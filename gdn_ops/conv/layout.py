"""How inputs of any layout reach the kernels."""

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
