"""What the Hopper kernels are compiled for and what they are called with."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import torch

CHUNK = 64
DIM = 128  # the keys and the columns of the state that a block has room for
STATE_BYTES = DIM * DIM * 4
OTHER_HEADS = (96, 192)  # K and V, as in OLMo

# A table starts with a record that holds the number of records after it.
RECORD_BYTES = 32
CHECKPOINT_BYTES = STEP_BYTES = 16
FLAG_BYTES = 4 * 8  # for each block: a word for each warp that holds state

# Fewer or shorter segments than these cost more than they save.
FEWEST_SEGMENTS = 3
SHORTEST_SEGMENT = 8  # chunks
SHORTEST_IN_SEGMENTS = 64  # chunks of a sequence


def slabs_of(V: int) -> int:
    """A *slab* is up to DIM columns of a value head. The plan takes each for a head of its own."""
    return -(-V // DIM)


@dataclasses.dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    g: torch.dtype
    beta: torch.dtype
    A_log: torch.dtype | None
    dt_bias: torch.dtype | None
    l2norm_qk: bool
    sigmoid_beta: bool
    pool: torch.dtype | None = None  # with one, states come from and go to its slots
    pool_layout: str = "V"  # as `gdn_ops._pools.layout.state_layout` names it
    K: int = DIM
    V: int = DIM

    # How `plan_cute` may divide a sequence, and the SMs that each of its heads must have for that.
    sms_for_segments: ClassVar[int] = FEWEST_SEGMENTS
    sms_for_parts: ClassVar[int] = 4
    segments_take_checkpoints: ClassVar[bool] = True

    @property
    def state_dtype(self) -> torch.dtype:
        return self.pool or torch.float32

    @property
    def slabs(self) -> int:
        return slabs_of(self.V)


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
    indices: Any  # these five as in `gdn_ops._pools.routing`, but a pooled call has sources
    sources: Any
    fresh: Any
    start_positions: Any
    checkpoints: Any
    output: Any
    final_state: Any
    maps: Any  # fp32 [segments, 2, HV, K, V]: each segment's entering state, and an M
    tasks: Any  # the tables that the planning kernel fills, for the first pass ...
    later_tasks: Any  # ... and for the second
    chains: Any
    flags: Any  # see `scheduler_cute.sync_with_other_part`
    sorted_checkpoints: Any
    steps: Any  # as `gdn_ops._pools.table_triton.Table.steps`


class Sizes(NamedTuple):
    sequences: Any
    length: Any  # of each sequence if dense, of all together if packed
    tokens: Any
    key_heads: Any
    value_heads: Any  # times their slabs
    blocks: Any
    segments: Any  # how many the scratch has room for; 0 forbids them
    slots: Any  # of the pool
    checkpoints: Any
    most_stepped: Any  # tokens of a sequence that is left to the steps' kernel; -1 for none


class Widths(NamedTuple):
    """The bytes of an entry."""

    cu_seqlens: Any
    indices: Any
    sources: Any
    start_positions: Any
    checkpoints: Any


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
    widths: Widths
    strides: Strides
    scale: Any
    beta_scale: Any
