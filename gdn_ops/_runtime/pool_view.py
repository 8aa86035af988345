"""Lets an op mutate a view of a larger buffer correctly under Inductor.

Given a view made inside the graph, such as `buffer[layer]`, Inductor clones it or writes to the
wrong place. So a traced op mutates the view's base, and carries the view's geometry beside it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gdn_ops._runtime import torch_private


class PoolView(NamedTuple):
    base: Tensor
    offset: int  # elements from the first of `base` to the first of the pool
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def whole(cls, pool: Tensor) -> "PoolView":
        return cls(pool, 0, tuple(pool.shape), pool.stride())

    @classmethod
    def of(cls, pool: Tensor) -> "PoolView":
        base = torch_private.traced_base(pool)
        if base is None or base.dtype != pool.dtype:
            return cls.whole(pool)
        offset = pool.storage_offset() - base.storage_offset()
        return cls(base, offset, tuple(pool.shape), pool.stride())  # type: ignore[arg-type]


def pack_views(pools: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    """For an opaque op: the pools' bases, and one list of every rank, offset, shape and strides."""
    views = [PoolView.of(pool) for pool in pools]
    geometry = [n for v in views for n in (len(v.shape), v.offset, *v.shape, *v.strides)]
    return [view.base for view in views], geometry


def unpack_views(bases: Sequence[Tensor], geometry: Sequence[int]) -> list[Tensor]:
    pools = []
    for base in bases:
        rank, offset, *rest = geometry
        shape, strides, geometry = rest[:rank], rest[rank : 2 * rank], rest[2 * rank :]
        pools.append(base.as_strided(shape, strides, base.storage_offset() + offset))
    return pools
