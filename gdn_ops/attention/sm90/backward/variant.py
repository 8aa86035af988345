"""What the Hopper backward is compiled for and what it is called with."""

import dataclasses
from typing import Any, NamedTuple

import torch

TILE = 64  # the tokens of one head in a matrix of q, k, v or dO
CONSUMERS = 2  # warp groups


@dataclasses.dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    dim: int  # 128 or 256
    group: int  # the query heads of a KV head
    adds_dq: bool  # blocks of keys add to dq, in no fixed order; else blocks of queries follow

    @property
    def is_wide(self) -> bool:
        """Then a warp group has registers for only one of dk and dv."""
        return self.dim > 128

    @property
    def block_keys(self) -> int:
        return TILE if self.is_wide else CONSUMERS * TILE

    @property
    def slot_queries(self) -> int:
        """The fewest tokens whose matrices, one for each head, fill whole blocks of queries."""
        return TILE * CONSUMERS if self.group % CONSUMERS else TILE

    @property
    def slot_blocks(self) -> int:
        return self.slot_queries // TILE * self.group // CONSUMERS


class Addresses(NamedTuple):
    """In bytes."""

    q: Any
    k: Any
    v: Any
    d_output: Any
    log2_sums: Any
    deltas: Any
    records: Any
    d_q: Any  # with `adds_dq`, fp32 sums in the layout that `sums_triton` describes
    d_k: Any  # with several splits, an fp32 copy for each, like the next
    d_v: Any


class Sizes(NamedTuple):
    batch: Any  # the first two sizes of q
    tokens: Any
    key_rows: Any  # the first three of k
    capacity: Any
    kv_heads: Any
    splits: Any  # how many blocks share the queries of a tile of keys
    key_slots: Any
    query_slots: Any
    wave: Any  # how many blocks run at once


class Strides(NamedTuple):
    """In elements, by the first three dimensions."""

    q: Any
    k: Any
    v: Any
    d_output: Any


class Call(NamedTuple):
    at: Addresses
    sizes: Sizes
    strides: Strides
    scale: Any
