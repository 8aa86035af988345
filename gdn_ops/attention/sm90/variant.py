"""What the Hopper kernel is compiled for and what it is called with."""

import dataclasses
from typing import Any, NamedTuple

import torch

from gdn_ops._runtime.launch import next_power_of_2

GROUP_ROWS = 64  # the packed rows of one consumer warp group
SMALLEST_BOX = 8  # TMA fills a swizzled tile in multiples of this many rows


@dataclasses.dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    dim: int
    group: int  # the query heads of a KV head
    consumers: int  # warp groups: 1 or 2
    keys: int  # of a tile
    stages: int
    page_box: int  # the keys that one copy takes from a page; 0 if no sequence spans pages

    @property
    def columns(self) -> int:
        return padded_dim(self.dim)

    @property
    def rows(self) -> int:
        return self.consumers * GROUP_ROWS


def padded_dim(dim: int) -> int:
    return max(64, next_power_of_2(dim))


class Addresses(NamedTuple):
    """In bytes, and 0 for a tensor that is absent."""

    q: Any
    k: Any
    v: Any
    gate: Any
    cu_seqlens: Any
    key_starts: Any  # for packed keys, cu_seqlens from its first entry, and from its second
    key_ends: Any
    page_table: Any
    output: Any  # with several splits, fp32 copies of the output and of the log-sum-exp
    lse: Any


class Sizes(NamedTuple):
    sequences: Any
    batch: Any  # the first three sizes of q, with KV heads for its heads
    tokens: Any
    kv_heads: Any
    key_rows: Any  # the first two of k
    key_tokens: Any
    pages: Any  # of a sequence; 1 without a page table
    packed_keys: Any  # 0 or 1, like the next
    causal: Any
    wide_indices: Any  # bit i is set if the i-th of the four index tensors is int64
    tiles: Any  # of packed rows, for one KV head of one entry of the batch
    together: Any  # how many such heads are worked on side by side
    splits: Any


class Strides(NamedTuple):
    """In elements, by the first three dimensions."""

    q: Any
    k: Any
    v: Any
    gate: Any


class Call(NamedTuple):
    at: Addresses
    sizes: Sizes
    strides: Strides
    scale: Any  # times log2(e)
