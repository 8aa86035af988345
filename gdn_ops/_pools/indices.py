"""Checks of the values of slots and `cu_seqlens`, on the host."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from gdn_ops._runtime import debug

PADDING = -1  # as is any negative slot


class Access(NamedTuple):
    """One sequence's use of one slot."""

    label: str  # where the caller finds the index, such as "indices[3]"
    sequence: int
    slot: int


def accesses(name: str, indices: Tensor) -> list[Access]:
    return [Access(f"{name}[{n}]", n, slot) for n, slot in enumerate(indices.tolist())]


def check_accesses(pool_size: int, writes: Iterable[Access], reads: Iterable[Access] = ()) -> None:
    def in_pool(access: Access) -> bool:
        if access.slot >= pool_size:
            raise ValueError(
                f"{access.label} must be one of the pool's {pool_size} slots, or negative for "
                f"none, got {access.slot}"
            )
        return access.slot >= 0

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


def check_cu_seqlens_values(cu_seqlens: Tensor, tokens: int, name: str = "cu_seqlens") -> list[int]:
    """Return each sequence's number of tokens."""
    bounds = cu_seqlens.tolist()
    for n, bound in enumerate(bounds):
        if not 0 <= bound <= tokens:
            raise ValueError(f"{name}[{n}] must be from 0 to the {tokens} tokens, got {bound}")
        if n > 0 and bound < bounds[n - 1]:
            raise ValueError(
                f"{name} must not decrease, got {name}[{n}] = {bound} after {bounds[n - 1]}"
            )
    return [end - start for start, end in itertools.pairwise(bounds)]


def check_packing(cu_seqlens: Tensor | None, batch: Tensor, backend: str) -> None:
    """For an op without a pool, after its other checks. `batch` is any `[B, T, ...]` input."""
    if cu_seqlens is not None and debug.is_checking(cu_seqlens, backend):
        check_cu_seqlens_values(cu_seqlens, batch.shape[1])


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
        writes = list(itertools.compress(writes, check_cu_seqlens_values(cu_seqlens, tokens)))
    check_accesses(pool_size, writes)


def check_counts(name: str, counts: Tensor, low: int, high: int) -> None:
    for n, count in enumerate(counts.tolist()):
        if not low <= count <= high:
            raise ValueError(f"{name}[{n}] must be from {low} to {high}, got {count}")
