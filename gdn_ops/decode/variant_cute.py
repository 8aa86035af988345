"""What the CuTe DSL kernel is compiled for and what it is called with. Needs no DSL to import."""

import dataclasses
import math
from typing import Any, NamedTuple

from gdn_ops.decode.steps import VECTOR_BYTES


class Addresses(NamedTuple):
    q: Any
    k: Any
    v: Any
    a: Any
    b: Any
    A_log: Any
    dt_bias: Any
    pool: Any
    indices: Any
    cu_seqlens: Any
    o: Any


class Geometry(NamedTuple):
    sequences: Any
    length: Any
    slots: Any
    pool_by_slot: Any
    pool_by_head: Any
    input_strides: Any  # of q, k, v, a and b, each by sequence, token and head


class Scalars(NamedTuple):
    scale: Any
    beta_scale: Any
    softplus_beta: Any
    softplus_threshold: Any


@dataclasses.dataclass(frozen=True)
class Tiling:
    key_threads: int  # threads that share a column
    value_threads: int
    columns: int  # of each thread

    @property
    def threads(self) -> int:
        return self.key_threads * self.value_threads


@dataclasses.dataclass(frozen=True)
class Variant:
    H: int
    HV: int
    K: int
    V: int
    dtypes: Addresses
    layout: str  # the pool's contiguous dimension: "K" or "V"
    tokens: str  # of each sequence: "one", "dense" (the same number) or "packed"
    l2norm_qk: bool
    tiling: Tiling
    overlap: int
    lookahead: int = 0
    min_blocks: int = 1
    fence: bool = True

    @property
    def blocks_per_head(self) -> int:
        return self.V // (self.tiling.value_threads * self.tiling.columns)

    @property
    def key_run(self) -> int:
        """How many of a thread's keys are neighbours: a vector's worth if the pool runs along K."""
        keys = self.K // self.tiling.key_threads
        if self.layout == "V":
            return keys
        return math.gcd(keys, VECTOR_BYTES // self.dtypes.pool.itemsize)


def choose_tiling(layout: str, element_size: int, K: int, V: int) -> Tiling:
    """A tiling that divides the head exactly, so the kernel needs no masks."""
    wide = 2 if K > 128 and K % 32 == 0 else 1
    if layout == "K":
        key_threads, columns = 8 * wide, 8 // element_size if K <= 128 * wide else 2
    else:
        key_threads, columns = 16 * wide, VECTOR_BYTES // element_size if K <= 128 * wide else 4
    return Tiling(key_threads, math.gcd(V // columns, 128 // key_threads), columns)
