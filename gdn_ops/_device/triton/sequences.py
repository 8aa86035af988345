"""Where sequences and their chunks lie among the B * T tokens of a dense or packed batch.

Kernels work this out from `cu_seqlens` as they run, so there is no table to build or go stale.
Packed sequence n owns the chunk indices from `start // CHUNK + n`, which needs no prefix sum and
leaves at most one of them idle for each sequence.
"""

import itertools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.arming import is_armed
from gdn_ops._runtime import torch_private
from gdn_ops._runtime.launch import cdiv
from gdn_ops._runtime.replay import UNRECORDED

CU_SEQLENS_WRONG = tl.constexpr("cu_seqlens must not decrease or leave the tokens")
KEY_CU_SEQLENS_WRONG = tl.constexpr("cu_seqlens_k must not decrease or leave the keys")
ASSERTION_BLOCK = tl.constexpr(128)


class Sequences(NamedTuple):
    """Kernels take these three as their arguments `cu_seqlens`, `sequences` and `length`."""

    cu_seqlens: Tensor | None
    number: int
    length: int  # T: of each sequence if dense, of all together if packed

    @classmethod
    def of(cls, batch: Tensor, cu_seqlens: Tensor | None, asserts: bool = False) -> "Sequences":
        """`batch` is any `[B, T, ...]` input. `asserts` launches a kernel to check `cu_seqlens`."""
        if cu_seqlens is None:
            return cls(None, batch.shape[0], batch.shape[1])
        if asserts or torch_private.is_functional(cu_seqlens):
            # torch takes every argument of a device function for written once its result reaches
            # a store's address. It may believe that of a private copy, but not of a graph's input.
            cu_seqlens = copy_cu_seqlens(cu_seqlens.contiguous(), batch.shape[1])
        return cls(cu_seqlens.contiguous(), cu_seqlens.shape[0] - 1, batch.shape[1])

    def max_chunks(self, chunk: int) -> int:
        """How many chunk indices there are, the idle ones included."""
        if self.cu_seqlens is None:
            return self.number * cdiv(self.length, chunk)
        return self.length // chunk + self.number

    def skips_zeros(self, first_states: Tensor | None) -> bool:
        return self.cu_seqlens is not None and first_states is None

    def state_slots(self, chunk: int, first_states: Tensor | None) -> int:
        """How many states a scan stores that starts the sequences from these, in either direction.

        A slot is a chunk index, unless packed sequences start from zero. Zeros are not stored, and
        the state between two chunks takes slot `token // chunk`, so empty sequences cost nothing.
        """
        if self.skips_zeros(first_states):
            return self.length // chunk + 1
        return self.max_chunks(chunk)

    def spans(self) -> list[tuple[int, int]]:
        """Each sequence's start and end. It reads `cu_seqlens` on the host: for references only."""
        if self.cu_seqlens is None:
            return [(n * self.length, (n + 1) * self.length) for n in range(self.number)]
        offsets = self.cu_seqlens.clamp(0, self.length).tolist()
        return [(start, max(start, end)) for start, end in itertools.pairwise(offsets)]


@triton.jit
def assert_cu_seqlens(
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
    OF_KEYS: tl.constexpr = False,
) -> None:
    """So many programs share the work. Their kernel needs `debug=True`, and must have no wgmma."""
    MESSAGE: tl.constexpr = KEY_CU_SEQLENS_WRONG if OF_KEYS else CU_SEQLENS_WRONG
    for block in range(program, tl.cdiv(sequences, ASSERTION_BLOCK), programs):
        n = block * ASSERTION_BLOCK + tl.arange(0, ASSERTION_BLOCK)
        start = tl.load(cu_seqlens + n, n < sequences, 0)
        end = tl.load(cu_seqlens + n + 1, n < sequences, 0)
        tl.device_assert((start >= 0) & (start <= end) & (end <= length), MESSAGE)


@triton.jit(
    debug=True, do_not_specialize=["sequences", "length"], do_not_specialize_on_alignment=["source"]
)
def copy_cu_seqlens_kernel(
    source: tl.tensor,
    copy: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    armed: tl.tensor,
) -> None:
    n = tl.program_id(0) * ASSERTION_BLOCK + tl.arange(0, ASSERTION_BLOCK)
    tl.store(copy + n, tl.load(source + n, n <= sequences), n <= sequences)
    if is_armed(armed):
        assert_cu_seqlens(source, sequences, length, tl.program_id(0), tl.num_programs(0))


def copy_cu_seqlens(cu_seqlens: Tensor, length: int) -> Tensor:
    """It asserts them too. Inductor would drop a `clone`, and merge repeats of other ATen ops."""
    count = cu_seqlens.shape[0]
    copy, grid = cu_seqlens.new_empty(count), (cdiv(count, ASSERTION_BLOCK.value),)
    UNRECORDED.triton(copy_cu_seqlens_kernel, grid, cu_seqlens, copy, count - 1, length)
    return copy


@triton.jit
def clamp_cu_seqlen(offset: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """An assertion may run beside or after a kernel, which must make no stray access till then."""
    return tl.minimum(tl.maximum(offset, low), high)


@triton.jit
def load_cu_seqlen(cu_seqlens: tl.tensor, index: tl.tensor, length: tl.tensor) -> tl.tensor:
    return clamp_cu_seqlen(tl.load(cu_seqlens + index).to(tl.int64), 0, length)


@triton.jit
def sequence_span(
    cu_seqlens: tl.tensor, sequence: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's first token (int64) and its number of tokens (int32)."""
    if cu_seqlens is None:
        start = tl.cast(sequence, tl.int64) * length
        end = start + length
    else:
        start = load_cu_seqlen(cu_seqlens, sequence, length)
        end = tl.maximum(load_cu_seqlen(cu_seqlens, sequence + 1, length), start)
    return start, (end - start).to(tl.int32)


@triton.jit
def first_chunk_index(
    cu_seqlens: tl.tensor,
    sequence: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    if cu_seqlens is None:
        chunk_index = tl.cast(sequence, tl.int64) * tl.cdiv(length, CHUNK)
    else:
        chunk_index = start // CHUNK + sequence
    return chunk_index


@triton.jit
def locate_chunk(
    cu_seqlens: tl.tensor,
    chunk_index: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sequence that owns a chunk index, its start and length, and the chunk's position in it.

    The index is idle if `position >= seqlen`. There must be at least one sequence.
    """
    if cu_seqlens is None:
        sequence = (chunk_index // tl.cdiv(length, CHUNK)).to(tl.int32)
    else:
        sequence = 0
        beyond = tl.cast(sequences, tl.int32)
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = load_cu_seqlen(cu_seqlens, middle, length) // CHUNK + middle <= chunk_index
            sequence = tl.where(reached, middle, sequence)
            beyond = tl.where(reached, beyond, middle)
    start, seqlen = sequence_span(cu_seqlens, sequence, length)
    first = first_chunk_index(cu_seqlens, sequence, start, length, CHUNK)
    index = (chunk_index - first).to(tl.int32)
    return sequence, start, seqlen, tl.where(index < 0, seqlen, index * CHUNK)


@triton.jit
def unowned_rows(
    cu_seqlens: tl.tensor,
    chunk_index: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Packed input: block `chunk_index` of CHUNK tokens, which are in no sequence, and if any.

    Outputs and gradients are zero on such rows. There is a chunk index for every block.
    """
    first = load_cu_seqlen(cu_seqlens, 0, length)
    end = load_cu_seqlen(cu_seqlens, sequences, length)
    top = tl.cast(chunk_index, tl.int64) * CHUNK
    rows = top + tl.arange(0, CHUNK)
    unowned = ((rows < first) | (rows >= end)) & (rows < length)
    return rows, unowned, (top < first) | ((top + CHUNK > end) & (end < length))
