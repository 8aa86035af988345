"""The debug switch: checks of indices that lie on the device, at the price of a host sync.

Without it a wrong index gives wrong numbers in silence, though never a stray access. An op's body
asks `is_checking`, and then calls the checks before it writes anything.
"""

import itertools
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gdn_ops._runtime.launch import is_traced

PADDING = -1  # the one index outside a pool that is not taken for a mistake
enabled = False


class debug_indices:
    """Make every op on a pool check its indices and `cu_seqlens`, and name the first fault.

    Call it to set the switch for the process, or use it in a `with` statement. The checks copy
    the indices to the host, so they run in eager calls only: not in compiled code, nor in a CUDA
    graph. An op raises ValueError, before it writes, for:

    - an index that is neither a slot of the pool nor -1, which marks padding;
    - a slot that is written twice, or written by one sequence and read by another;
    - `cu_seqlens` that decrease or leave the tokens.
    """

    def __init__(self, on: bool = True) -> None:
        global enabled
        if not isinstance(on, bool):
            raise TypeError(f"on must be a bool, got {type(on).__name__}")
        self._previous, enabled = enabled, on

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global enabled
        enabled = self._previous


def is_checking(indices: Tensor) -> bool:
    """Whether the switch is on and the host can read `indices`."""
    if not enabled:
        return False
    if is_traced(indices) or (indices.is_cuda and torch.cuda.is_current_stream_capturing()):
        warnings.warn(
            "debug_indices cannot check compiled code or a CUDA graph; run the step eagerly, "
            "as under torch.compiler.set_stance('force_eager')",
            stacklevel=1,
        )
        return False
    return True


class Access(NamedTuple):
    """One sequence's use of one slot."""

    label: str  # where the caller finds the index, such as "indices[3]"
    sequence: int
    slot: int


def accesses(name: str, indices: Tensor) -> list[Access]:
    return [Access(f"{name}[{n}]", n, slot) for n, slot in enumerate(indices.tolist())]


def check_accesses(pool_size: int, writes: Iterable[Access], reads: Iterable[Access] = ()) -> None:
    def in_pool(access: Access) -> bool:
        if not PADDING <= access.slot < pool_size:
            raise ValueError(
                f"{access.label} must be one of the pool's {pool_size} slots, or {PADDING} for "
                f"none, got {access.slot}"
            )
        return access.slot != PADDING

    writers: dict[int, Access] = {}
    for write in filter(in_pool, writes):
        if (first := writers.setdefault(write.slot, write)) is not write:
            raise ValueError(
                f"{first.label} and {write.label} must differ, but both write slot {write.slot}"
            )
    for read in filter(in_pool, reads):
        if (writer := writers.get(read.slot, read)).sequence != read.sequence:
            raise ValueError(
                f"{read.label} reads slot {read.slot}, which another sequence writes in the same "
                f"call through {writer.label}"
            )


def check_edges(cu_seqlens: Tensor, tokens: int) -> list[int]:
    """Return each sequence's number of tokens."""
    edges = cu_seqlens.tolist()
    for n, edge in enumerate(edges):
        if not 0 <= edge <= tokens:
            raise ValueError(f"cu_seqlens[{n}] must be from 0 to the {tokens} tokens, got {edge}")
        if n > 0 and edge < edges[n - 1]:
            raise ValueError(
                f"cu_seqlens must not decrease, got cu_seqlens[{n}] = {edge} after {edges[n - 1]}"
            )
    return [end - start for start, end in itertools.pairwise(edges)]


def check_slots(
    indices: Tensor,
    pool_size: int,
    cu_seqlens: Tensor | None = None,
    tokens: int = 0,
    name: str = "indices",
) -> None:
    """For an op that updates `pool[indices]` in place, and leaves an empty sequence's alone."""
    writes = accesses(name, indices)
    if cu_seqlens is not None:
        writes = list(itertools.compress(writes, check_edges(cu_seqlens, tokens)))
    check_accesses(pool_size, writes)


def check_counts(name: str, counts: Tensor, low: int, high: int) -> None:
    for n, count in enumerate(counts.tolist()):
        if not low <= count <= high:
            raise ValueError(f"{name}[{n}] must be from {low} to {high}, got {count}")
