"""What the Hopper backward is compiled for and what it is called with."""

import dataclasses
from typing import Any, NamedTuple

import torch

# Value heads to a key head. dq and dk are rounded after each one's share, and that error grows.
LARGEST_GROUP = 16

# The scan kernel's passes, in order.
MAPS, REPLAY, GRADIENTS = range(3)
PASSES = 3

# In the first pass, a segment's blocks find the B and the M of its map, and the gradient's B.
FIND_OFFSET, FIND_TRANSITION, FIND_D_OFFSET = range(3)
FINDINGS = 3


@dataclasses.dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    l2norm_qk: bool

    @property
    def rescales_rows(self) -> bool:
        """An extreme factor of the l2norm would take operands out of fp16's range."""
        return self.l2norm_qk and self.dtype == torch.float16


class Addresses(NamedTuple):
    """In bytes, and 0 for a tensor that is absent. All but the first four are dense."""

    q: Any
    k: Any
    v: Any
    d_output: Any
    initial_state: Any  # fp32, like the next
    d_final: Any
    triangles: Any  # these four as `gdn_ops.delta_rule.chunked.prepare_triton` leaves them
    gains: Any
    is_split: Any
    factors: Any
    added: Any  # int32 [HV, max_chunks, 2], zero at first: whether dq and dk have a head's share
    tasks: Any
    entering: Any  # fp32 [segments, HV, K, V]: the state before each segment
    d_leaving: Any  # likewise: the gradient of the state after it
    snapshots: Any  # [HV, slots, V, K]. Until the replay, its room holds each segment's M
    terms: Any
    d_q: Any
    d_k: Any
    d_v: Any  # holds u from the replay until dv replaces it
    d_initial: Any  # fp32


class Sizes(NamedTuple):
    tokens: Any
    max_chunks: Any
    slots: Any  # of the snapshots, as in `Sequences.state_slots`
    skips_zeros: Any  # 0 or 1, likewise
    key_heads: Any
    value_heads: Any
    tasks: Any  # how many the table has room for
    segments: Any  # how many the scratch has room for
    chains: Any  # how many sequences can have maps to chain
    in_turn: Any  # 1 if the states between segments are found without maps
    side_by_side: Any  # 1 if each value head has a block of its own for the gradients


class Strides(NamedTuple):
    """In elements, by token and head."""

    q: Any
    k: Any
    v: Any
    d_output: Any


class Call(NamedTuple):
    at: Addresses
    sizes: Sizes
    strides: Strides
    scale: Any


@dataclasses.dataclass(frozen=True)
class PrepareVariant(Variant):
    g: torch.dtype
    beta: torch.dtype
    A_log: torch.dtype | None
    dt_bias: torch.dtype | None
    sigmoid_beta: bool


class PrepareAddresses(NamedTuple):
    q: Any
    k: Any
    g: Any
    beta: Any
    A_log: Any
    dt_bias: Any
    chunks: Any  # as `plan_triton` writes them
    triangles: Any
    gains: Any
    is_split: Any
    factors: Any
    added: Any  # which it zeroes


class PrepareSizes(NamedTuple):
    tokens: Any
    max_chunks: Any
    key_heads: Any
    group: Any  # value heads to a key head


class PrepareStrides(NamedTuple):
    """In elements."""

    q: Any  # by token and head, like k
    k: Any
    g: Any  # by token, like beta
    beta: Any


class PrepareCall(NamedTuple):
    at: PrepareAddresses
    sizes: PrepareSizes
    strides: PrepareStrides
    scale: Any
    beta_scale: Any
