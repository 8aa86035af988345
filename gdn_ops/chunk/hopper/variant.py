"""What the Hopper kernels are compiled for and what they are called with."""

import dataclasses
from typing import Any, NamedTuple

import torch

CHUNK = 64
DIM = 128  # K and V
STATE_BYTES = DIM * DIM * 4

# A table starts with a record that holds the number of records after it.
RECORD_BYTES = 32

# Fewer or shorter segments than these cost more than they save.
FEWEST_SEGMENTS = 3
SHORTEST_SEGMENT = 8  # chunks
SHORTEST_IN_SEGMENTS = 64  # chunks of a sequence


@dataclasses.dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    g: torch.dtype
    beta: torch.dtype
    A_log: torch.dtype | None
    dt_bias: torch.dtype | None
    l2norm_qk: bool
    sigmoid_beta: bool
    pool: torch.dtype | None = None  # with one, states come from and go to its slots, by `Routes`


class Routes(NamedTuple):
    """A pooled call's sequences, cut into *legs*, after each of which the state may be stored.

    All are int32. A slot lies in the pool or is -1, and an edge lies among the tokens.
    """

    records: Any  # [N, 4]: a sequence's source slot, its first and last leg, and whether to skip it
    edges: Any  # [legs + 1]
    targets: Any  # [legs]: slots


class Addresses(NamedTuple):
    """In bytes, and 0 for a tensor that is absent or empty."""

    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any
    A_log: Any
    dt_bias: Any
    cu_seqlens: Any
    initial_state: Any  # or the pool
    records: Any  # as in `Routes`
    edges: Any
    targets: Any
    output: Any
    final_state: Any
    tasks: Any  # the tables that the planning kernel fills
    segment_tasks: Any
    chains: Any
    maps: Any  # fp32 [segments, 2, HV, K, V]: each segment's entering state, and an M


class Sizes(NamedTuple):
    sequences: Any
    length: Any  # of each sequence if dense, of all together if packed
    tokens: Any
    key_heads: Any
    value_heads: Any
    edge_bytes: Any  # of an entry of cu_seqlens
    blocks: Any
    segments: Any  # how many the scratch has room for; 0 forbids them


class Strides(NamedTuple):
    """In elements."""

    q: Any  # by token and head, like k and v
    k: Any
    v: Any
    g: Any  # by token, like beta; both under 2^29
    beta: Any
    initial_state: Any  # all four


class Call(NamedTuple):
    at: Addresses
    sizes: Sizes
    strides: Strides
    scale: Any
    beta_scale: Any
