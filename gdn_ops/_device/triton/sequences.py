"""Where sequences and their chunks lie among the B * T tokens of a dense or packed batch.

Kernels work this out from `cu_seqlens` as they run, so there is no table to build or go stale.
Packed sequence n owns the chunk slots from `start // CHUNK + n`, which needs no prefix sum and
leaves at most one idle slot a sequence. Bounds are clamped to the tensor, so wrong `cu_seqlens`
give wrong numbers but never a stray access.
"""

import itertools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.library import wrap_triton

from gdn_ops._runtime.launch import cdiv


class Sequences(NamedTuple):
    """Kernels take these three as their arguments `cu_seqlens`, `sequences` and `length`."""

    cu_seqlens: Tensor | None
    number: int
    length: int  # T: of each sequence if dense, of all together if packed

    @classmethod
    def of(cls, batch: Tensor, cu_seqlens: Tensor | None) -> "Sequences":
        """`batch` is any `[B, T, ...]` input."""
        if cu_seqlens is None:
            return cls(None, batch.shape[0], batch.shape[1])
        if isinstance(cu_seqlens, FunctionalTensor):
            # torch takes every argument of a device function for written once its result reaches
            # a store's address. It may believe that of a private copy, but not of a graph's input.
            cu_seqlens = copy_edges(cu_seqlens.contiguous())
        return cls(cu_seqlens.contiguous(), cu_seqlens.shape[0] - 1, batch.shape[1])

    def chunk_slots(self, chunk: int) -> int:
        if self.cu_seqlens is None:
            return self.number * cdiv(self.length, chunk)
        return self.length // chunk + self.number

    def spans(self) -> list[tuple[int, int]]:
        """Each sequence's start and end. It reads `cu_seqlens` on the host: for references only."""
        if self.cu_seqlens is None:
            return [(n * self.length, (n + 1) * self.length) for n in range(self.number)]
        edges = self.cu_seqlens.clamp(0, self.length).tolist()
        return [(start, max(start, end)) for start, end in itertools.pairwise(edges)]


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["source"])
def copy_edges_kernel(
    source: tl.tensor, copy: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(copy + index, tl.load(source + index, index < count), index < count)


def copy_edges(cu_seqlens: Tensor) -> Tensor:
    """Not `clone`, which Inductor drops, nor other ATen ops, whose repeats it merges."""
    count = cu_seqlens.shape[0]
    copy = cu_seqlens.new_empty(count)
    wrap_triton(copy_edges_kernel)[(cdiv(count, 128),)](cu_seqlens, copy, count, BLOCK=128)
    return copy


@triton.jit
def packed_edge(cu_seqlens: tl.tensor, index: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + index).to(tl.int64), 0), length)


@triton.jit
def sequence_span(
    cu_seqlens: tl.tensor, sequence: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's first token (int64) and its number of tokens (int32)."""
    if cu_seqlens is None:
        start = tl.cast(sequence, tl.int64) * length
        end = start + length
    else:
        start = packed_edge(cu_seqlens, sequence, length)
        end = tl.maximum(packed_edge(cu_seqlens, sequence + 1, length), start)
    return start, (end - start).to(tl.int32)


@triton.jit
def first_chunk_slot(
    cu_seqlens: tl.tensor,
    sequence: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    if cu_seqlens is None:
        slot = tl.cast(sequence, tl.int64) * tl.cdiv(length, CHUNK)
    else:
        slot = start // CHUNK + sequence
    return slot


@triton.jit
def locate_chunk(
    cu_seqlens: tl.tensor,
    slot: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sequence that owns a chunk slot, its start and size, and the chunk's position in it.

    The slot is idle if `position >= size`. There must be at least one sequence.
    """
    if cu_seqlens is None:
        sequence = (slot // tl.cdiv(length, CHUNK)).to(tl.int32)
    else:
        sequence = 0
        beyond = tl.cast(sequences, tl.int32)
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = packed_edge(cu_seqlens, middle, length) // CHUNK + middle <= slot
            sequence = tl.where(reached, middle, sequence)
            beyond = tl.where(reached, beyond, middle)
    start, size = sequence_span(cu_seqlens, sequence, length)
    index = (slot - first_chunk_slot(cu_seqlens, sequence, start, length, CHUNK)).to(tl.int32)
    return sequence, start, size, tl.where(index < 0, size, index * CHUNK)


@triton.jit
def unowned_rows(
    cu_seqlens: tl.tensor,
    slot: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Packed input: block `slot` of CHUNK tokens, which of them no sequence owns, and if any.

    Outputs and gradients are zero on such rows. There is a chunk slot for every block.
    """
    first, end = packed_edge(cu_seqlens, 0, length), packed_edge(cu_seqlens, sequences, length)
    top = tl.cast(slot, tl.int64) * CHUNK
    rows = top + tl.arange(0, CHUNK)
    unowned = ((rows < first) | (rows >= end)) & (rows < length)
    return rows, unowned, (top < first) | ((top + CHUNK > end) & (end < length))
