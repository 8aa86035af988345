"""What the CuTe DSL kernels are compiled for and called with. Needs no DSL to import."""

import dataclasses
import math
from typing import Any, NamedTuple

from gdn_ops._runtime.launch import VECTOR_BYTES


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
    lookahead: Any  # a block prefetches for the one this many after it


class DraftAddresses(NamedTuple):
    """In a verification, `Addresses.pool` and `.indices` are the sources'."""

    token_pool: Any
    token_slots: Any
    parents: Any


class DraftGeometry(NamedTuple):
    width: Any  # of the two tables
    slots: Any  # of the token pool
    pool_by_slot: Any
    pool_by_head: Any
    slot_strides: Any
    parent_strides: Any
    has_one_pool: Any


class Scalars(NamedTuple):
    scale: Any
    beta_scale: Any
    softplus_beta: Any
    softplus_threshold: Any
    lower_bound: Any


@dataclasses.dataclass(frozen=True)
class Tiling:
    key_threads: int  # threads that share a column
    value_threads: int
    columns: int  # of each thread

    @property
    def threads(self) -> int:
        return self.key_threads * self.value_threads

    @property
    def warps(self) -> int:
        return self.threads // 32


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
    gate: str  # "softplus", "bounded" or "finished"
    tiling: Tiling
    prefetches: bool  # needs sm_90: programmatic dependent launch and bulk prefetch
    channel_gates: bool = False
    drafts: DraftAddresses | None = None  # a verification's dtypes. A chain has None for parents

    @property
    def is_tree(self) -> bool:
        return self.drafts is not None and self.drafts.parents is not None

    @property
    def is_chain(self) -> bool:
        return self.drafts is not None and self.drafts.parents is None

    @property
    def blocks_per_head(self) -> int:
        return self.V // (self.tiling.value_threads * self.tiling.columns)

    @property
    def blocks_per_sm(self) -> int:
        """They leave a thread 168 registers, or 128. A 16-bit chain hides its rounding in more."""
        is_small = self.K // self.tiling.key_threads * self.tiling.columns <= 32
        if self.is_chain and is_small and self.dtypes.pool.itemsize == 2 and not self.channel_gates:
            return 5
        return 3 if self.tiling.threads <= 128 else 2

    @property
    def key_run(self) -> int:
        """How many of a thread's keys are neighbours: a vector's worth if the pool runs along K."""
        keys = self.K // self.tiling.key_threads
        if self.layout == "V":
            return keys
        return math.gcd(keys, VECTOR_BYTES // self.dtypes.pool.itemsize)


def choose_tiling(layout: str, element_size: int, K: int, V: int, verifies: bool = False) -> Tiling:
    """A tiling that divides the head exactly, so the kernel needs no masks.

    A thread holds at most 64 elements. One that `verifies` may hold fewer, since the steps of small
    blocks end sooner. A V-contiguous pool wants rows of 128 bytes or more from a block, and reaches
    the speed of a plain pass at 256.
    """
    if (layout, element_size, K, V) == ("V", 2, 128, 128) and not verifies:
        return Tiling(8, 32, 4)  # whole rows, which outweighs its 8-byte accesses
    if layout == "K":
        key_threads = 16 if K > 128 and K % 32 == 0 else 8
        columns = 8 // element_size if K <= 16 * key_threads and not verifies else 2
    elif K > 128:
        key_threads, columns = 16, 4
    else:
        key_threads, columns = 32 // element_size, VECTOR_BYTES // element_size
    return Tiling(key_threads, math.gcd(V // columns, 128 // key_threads), columns)
