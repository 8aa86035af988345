"""Lets an op mutate a view of a larger buffer correctly under Inductor.

Given a view made inside the graph, such as `buffer[layer]`, Inductor clones it or writes to the
wrong place. So a traced op mutates the view's base, and carries the view's geometry beside it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor


class PoolView(NamedTuple):
    base: Tensor
    offset: int  # elements from the first of `base` to the first of the pool
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, pool: Tensor) -> "PoolView":
        base = None
        if isinstance(pool, FunctionalTensor):
            base = pool._inference_mode_base if torch.is_inference_mode_enabled() else pool._base
        if base is None or base.dtype != pool.dtype:
            return cls(pool, 0, tuple(pool.shape), pool.stride())
        offset = pool.storage_offset() - base.storage_offset()
        return cls(base, offset, tuple(pool.shape), pool.stride())  # type: ignore[arg-type]

    def tensor(self) -> Tensor:
        """The pool itself, for the inside of an opaque op."""
        offset = self.base.storage_offset() + self.offset
        return self.base.as_strided(self.shape, self.strides, offset)
